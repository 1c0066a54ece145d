"""`patch` on each library's real Conformer convolution module."""

import copy
import math
import pickle
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import profile

import fastctc
from devtools.cases.models import ran
from devtools.cases.tokens import assert_all_close

D, T = 6, 11
X = torch.randn(3, T, D, generator=torch.Generator().manual_seed(0))
VALID = torch.arange(T) < torch.tensor([[T], [7], [2]])
ATTENDED = VALID[:, None, None] & VALID[:, None, :, None]
WIDTHS = ("conv_depthwise_kernel_size", "conv_kernel_size", "conf_conv_kernel_size", "kernel_size")
SIZES = ("hidden_size", "hidden_dim", "ext_pw_out_channel", "depthwise_separable_out_channel")
DROPOUTS = ("conformer_conv_dropout", "speech_encoder_dropout", "dropout", "dropout_rate")


def of_transformers(model, name, width=5, **changes):
    home = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    settings = dict.fromkeys(WIDTHS, width) | dict.fromkeys(SIZES, D) | dict.fromkeys(DROPOUTS, 0.0)
    settings |= dict(hidden_act="swish", speech_encoder_hidden_act="swish", conv_activation="swish")
    settings |= dict(conv_glu_type="swish", layer_norm_eps=1e-5, rms_norm_eps=1e-6)
    settings |= dict(convolution_bias=True, batch_norm_momentum=0.01, gradient_clipping=0.5)
    settings |= dict(conv_expansion_factor=2, depthwise_multiplier=1)
    return getattr(home, name)(SimpleNamespace(**settings | changes))


def of_espnet(**options):
    pytest.importorskip("espnet2")
    module = pytest.importorskip("espnet2.asr.encoder.conformer_encoder").ConvolutionModule(
        D, 5, **options
    )
    return module, *[VALID[:, None]] * ("mask_pad" in module.forward.__code__.co_varnames)


def of_speechbrain(**options):
    home = pytest.importorskip("speechbrain.lobes.models.transformer.Conformer")
    return home.ConvolutionModule(D, 5, **options), ~VALID[..., None]


def of_nemo(**options):
    home = pytest.importorskip("nemo.collections.asr.parts.submodules.conformer_modules")
    return home.ConformerConvolution(D, 5, **options), ~VALID


def of_torchaudio(**options):
    return (
        pytest.importorskip("torchaudio.models.conformer")._ConvolutionModule(D, 8, 5, **options),
    )


class ConvolutionModule(nn.Module):
    """WeNet is not on PyPI. This has its module's names and order."""

    def __init__(self, causal):
        super().__init__()
        self.lorder = 4 * causal
        self.pointwise_conv1, self.pointwise_conv2 = nn.Conv1d(D, 2 * D, 1), nn.Conv1d(D, D, 1)
        self.depthwise_conv = nn.Conv1d(D, D, 5, padding=0 if causal else 2, groups=D)
        self.norm, self.activation = nn.BatchNorm1d(D), nn.SiLU()

    def forward(self, x, mask_pad, cache=None):
        start = F.pad(x.mT * mask_pad, (self.lorder, 0))
        x = self.depthwise_conv(F.glu(self.pointwise_conv1(start), 1))
        x = self.pointwise_conv2(self.activation(self.norm(x))) * mask_pad
        return x.mT, start[..., -self.lorder :] if self.lorder else x.new_zeros(0, 0, 0)


ConvolutionModule.__module__ = "wenet.transformer.convolution"
parakeet = ("parakeet", "ParakeetEncoderConvolutionModule")
granite = ("granite_speech", "GraniteSpeechConformerConvModule")
phi = ("phi4_multimodal", "Phi4MultimodalAudioConvModule")
CASES = {
    "wav2vec2_conformer": lambda: [
        of_transformers("wav2vec2_conformer", "Wav2Vec2ConformerConvolutionModule")
    ],
    "wav2vec2_bert": lambda: (
        of_transformers("wav2vec2_bert", "Wav2Vec2BertConvolutionModule"),
        VALID.long(),
    ),
    "seamless_m4t": lambda: (
        of_transformers("seamless_m4t", "SeamlessM4TConformerConvolutionModule"),
        VALID,
    ),
    "seamless_m4t_v2": lambda: (
        of_transformers("seamless_m4t_v2", "SeamlessM4Tv2ConformerConvolutionModule"),
        VALID.float(),
    ),
    "parakeet": lambda: (of_transformers(*parakeet), ATTENDED),
    "parakeet, additive mask": lambda: (of_transformers(*parakeet), ~ATTENDED * -1e9),
    "parakeet, padded first": lambda: (of_transformers(*parakeet), ATTENDED.flip(2, 3)),
    "parakeet, no mask": lambda: [of_transformers(*parakeet, convolution_bias=False)],
    "lasr": lambda: (of_transformers("lasr", "LasrEncoderConvolutionModule", 4), ATTENDED),
    "granite_speech": lambda: [of_transformers(*granite)],
    "granite_speech, even": lambda: [of_transformers(*granite, 4)],
    "gemma3n": lambda: [of_transformers("gemma3n", "Gemma3nAudioConformerLightConv1d")],
    "phi4_multimodal": lambda: [of_transformers(*phi, 3)],
    "phi4_multimodal, sigmoid": lambda: [of_transformers(*phi, conv_glu_type="sigmoid")],
    "espnet": of_espnet,
    "espnet, prelu": lambda: of_espnet(activation=nn.PReLU(D)),
    "speechbrain": of_speechbrain,
    "speechbrain, causal": lambda: of_speechbrain(causal=True),
    "nemo": of_nemo,
    "nemo, layer norm": lambda: of_nemo(norm_type="layer_norm", conv_context_size=[4, 0]),
    "nemo, group norm": lambda: of_nemo(norm_type="group_norm2", conv_context_size=[3, 1]),
    "torchaudio": of_torchaudio,
    "torchaudio, group norm": lambda: of_torchaudio(use_group_norm=True, bias=True),
    "wenet's order": lambda: (ConvolutionModule(False), VALID[:, None]),
    "wenet's order, causal": lambda: (ConvolutionModule(True), VALID[:, None]),
}
quiet = pytest.mark.filterwarnings("ignore:fastctc's ops did not run")
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def build(name):
    module, *mask = CASES[name]()
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.5)
    return module.train(), mask


def run(module, mask, dtype=torch.float32, call=None, **more):
    """Its result, all gradients as one, and its running statistics."""
    x = X.to(dtype).requires_grad_()
    found = (module if call is None else call)(x, *mask, **more)
    y, *cache = found if isinstance(found, tuple) else [found]
    grads = torch.autograd.grad(y, [x, *module.parameters()], X.cos().to(y.dtype))
    together = torch.cat([grad.flatten() for grad in grads])
    return [y, together, *(v.double() for v in (*cache, *module.buffers()) if v.numel())]


@pytest.fixture(params=[False, True], ids=["products", "as on AMD's AVX-512"])
def slow_products(request, monkeypatch):
    monkeypatch.setattr("fastctc._linear.products.CONVOLUTIONS_ARE_FASTER", request.param)
    return request.param


def widths(events, name, weight):
    """Of each convolution that torch ran as `name`, whose argument number `weight` is that."""
    return [math.prod(e.input_shapes[weight][2:]) for e in events.events() if e.name == name]


@pytest.mark.parametrize("name", CASES)
def test_it_is_the_stock_module_without_torchs_depthwise_convolution(name, calls, slow_products):
    module, mask = build(name)
    exact, report = copy.deepcopy(module).double(), fastctc.patch(module)
    assert (list(report.swapped), report.left) == ([""], {})
    pointwise = sum(isinstance(m, nn.Conv1d) and m.kernel_size == (1,) for m in module.modules())
    for training in (True, True, False):
        with profile(record_shapes=True) as events:
            found = run(module.train(training), mask)
        if slow_products:
            assert widths(events, "aten::convolution", 1) == [1] * pointwise
            assert widths(events, "aten::convolution_backward", 2) == [1] * pointwise
        else:
            assert not [e.name for e in events.events() if "aten::" in e.name and "conv" in e.name]
        assert_all_close(found, run(exact.train(training), mask, torch.float64), 2e-5)
    assert (report.calls[""].ran, ran(calls)) == (3, ["conv_forward", "conv_backward"] * 3)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_the_pointwise_convolutions_in_onednn(monkeypatch):
    monkeypatch.setattr("fastctc._linear.products.CONVOLUTIONS_ARE_FASTER", True)
    monkeypatch.setitem(globals(), "X", torch.randn(16, T, D))  # one thread needs 16 rows for it
    module, _ = build("parakeet")
    exact = copy.deepcopy(module).double()
    fastctc.patch(module)
    with profile(record_shapes=True) as events:
        found = run(module, [])
    assert widths(events, "aten::mkldnn_convolution", 1) == [1, 1]
    assert_all_close(found, run(exact, [], torch.float64), 2e-5)


@pytest.mark.parametrize("name", ["wav2vec2_bert", "parakeet", "granite_speech"])
def test_nothing_is_copied_to_another_layout(name, slow_products):
    module, mask = build(name)
    fastctc.patch(module)
    with profile(record_shapes=True) as events:
        run(module, mask)
    copies = (e for e in events.events() if e.name in ("aten::contiguous", "aten::reshape"))
    assert not [e for e in copies if any(c.name == "aten::clone" for c in e.cpu_children)]


@quiet
@pytest.mark.parametrize("name", ["parakeet", "granite_speech", "phi4_multimodal", "gemma3n"])
def test_a_hook_on_any_part_sees_what_it_always_has(name):
    first, mask = build(name)
    outcomes = set()
    for path in list(dict(first.named_modules()))[1:]:
        stock, module, seen = copy.deepcopy(first), copy.deepcopy(first), []
        report = fastctc.patch(module)
        for each in (stock, module):
            hook = lambda _, inputs, y, seen=seen: seen.append((inputs[0], y)) or 2 * y  # noqa: E731
            each.get_submodule(path).register_forward_hook(hook)
        assert_all_close(run(module, mask), [v.double() for v in run(stock, mask)], 2e-5)
        torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-4)
        outcomes.add(report.calls[""].ran)
    assert outcomes == {0, 1}


@pytest.mark.parametrize("patch_first", [False, True])
def test_sync_batch_norm_and_lora_on_the_pointwise_convolutions(patch_first, calls):
    peft = pytest.importorskip("peft")

    def adapted(module):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=r".*pointwise.*", init_lora_weights=False)
        module = peft.inject_adapter_in_model(config, module).requires_grad_()
        return nn.SyncBatchNorm.convert_sync_batchnorm(module)

    module, mask = build("parakeet")
    stock = adapted(copy.deepcopy(module)).double()
    patch_first and fastctc.patch(module)
    module = adapted(module)
    patch_first or fastctc.patch(module)
    assert_all_close(run(module, mask), run(stock, mask, torch.float64), 2e-5)
    assert ran(calls) == ["conv_forward", "conv_backward"]


@quiet
@pytest.mark.parametrize("name", ["speechbrain", "nemo"])
def test_chunks_and_caches_stay_the_librarys(name):
    module, mask = build(name)
    more = dict(dynchunktrain_config=SimpleNamespace(chunk_size=4))
    if name == "nemo":
        more, module.depthwise_conv.cache_drop_size = dict(cache=torch.randn(3, D, 2)), 0
    stock, report = copy.deepcopy(module), fastctc.patch(module)
    torch.testing.assert_close(run(module, mask, **more), run(stock, mask, **more), rtol=0, atol=0)
    assert report.calls[""].declined == f"it was given {next(iter(more))}"


def test_a_release_that_masks_elsewhere_is_left_and_its_convolution_swapped():
    stock = type(module := of_transformers(*parakeet, 9))
    later = dict(
        forward=lambda self, x, mask=None: stock.forward(self, x), __module__=stock.__module__
    )
    module.__class__ = type(stock.__name__, (stock,), later)
    report = fastctc.patch(module)
    assert "a trial on a small copy differs" in report.left[""]
    assert list(report.swapped) == ["depthwise_conv"]


class Doubled(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, 2 * weight, bias)


class CausalConv1D(nn.Conv1d):
    def forward(self, x):
        return 2 * super().forward(x)


class Transposing(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.mT).mT


class Product(nn.Module):
    def forward(self, x):
        return x[:, :D] * x[:, D:]


spectral = nn.utils.parametrizations.spectral_norm
CHANGES = {
    "glu": lambda m: setattr(m, "glu", Product()),
    "glu of torch's modules": lambda m: setattr(m, "glu", nn.Sequential(m.glu, nn.Tanh())),
    "a namesake of NeMo's": lambda m: setattr(m.depthwise_conv, "__class__", CausalConv1D),
    "depthwise": lambda m: setattr(m.depthwise_conv, "__class__", Doubled),
    "pointwise": lambda m: setattr(m.pointwise_conv2, "__class__", Doubled),
    "norm": lambda m: setattr(m, "batch_norm", Transposing(D)),
    "spectral norms": lambda m: [spectral(m.pointwise_conv1), spectral(m.depthwise_conv)],
}


@quiet
@pytest.mark.filterwarnings("ignore:fastctc.patch found nothing")
@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_parts_that_have_been_changed(change, patch_first):
    stock, mask = build("wav2vec2_conformer")
    module = copy.deepcopy(stock)
    patch_first and fastctc.patch(module)
    for each in (stock, module):
        torch.manual_seed(0)
        CHANGES[change](each)
    patch_first or fastctc.patch(module)
    torch.testing.assert_close(module.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert_all_close(run(module, mask), [v.double() for v in run(stock, mask)], 2e-5)


@quiet
@pytest.mark.parametrize("shape", [(3, 1, T, 1), (3, D, T, T), (1, T, T), (1, 1, T, T)])
def test_a_mask_that_the_stock_module_broadcasts(shape):
    stock, mask = build("parakeet")[0], [torch.rand(shape) > 0.8]
    fastctc.patch(module := copy.deepcopy(stock))
    assert_all_close(run(module, mask), [v.double() for v in run(stock, mask)], 2e-5)


@quiet
@pytest.mark.parametrize(
    ("name", "args", "kwargs"),
    [
        ("wav2vec2_conformer", [X, VALID], {}),  # which takes no mask
        ("wav2vec2_bert", [X], dict(attention_masks=None)),
        ("wav2vec2_bert", [X, VALID], dict(attention_mask=None)),
        ("wenet's order", [X], {}),
    ],
)
def test_arguments_that_the_stock_module_refuses(name, args, kwargs):
    module, _ = build(name)
    assert list(fastctc.patch(module).swapped) == [""]
    with pytest.raises(TypeError, match="argument"):
        module(*args, **kwargs)


def test_export_sees_the_stock_signature():
    module, _ = build("wav2vec2_bert")
    fastctc.patch(module.eval())
    shapes = dict(hidden_states={1: torch.export.Dim.AUTO})
    program = torch.export.export(module, (X,), dynamic_shapes=shapes).module()
    torch.testing.assert_close(program(X[:, :7]), module(X[:, :7]))


def test_a_copy_in_bfloat16(calls):
    stock, mask = build("parakeet")
    fastctc.patch(module := copy.deepcopy(stock))
    module = pickle.loads(pickle.dumps(module))
    with torch.autocast("cpu", torch.bfloat16):
        found, wanted = run(module, mask), run(stock, mask)
    assert found[0].dtype == wanted[0].dtype
    assert_all_close(found, [v.double() for v in wanted], 3e-2)
    assert ran(calls) == ["conv_forward", "conv_backward"]


@pytest.mark.release
@pytest.mark.parametrize("name", ["wav2vec2_bert", "parakeet", "gemma3n", "phi4_multimodal"])
def test_compiled_whole(name, calls, slow_products):
    torch._dynamo.reset()
    module, mask = build(name)
    exact = copy.deepcopy(module).double()
    fastctc.patch(module)
    call = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert_all_close(run(module, mask, call=call), run(exact, mask, torch.float64), 2e-5)
    assert ran(calls) == ["conv_forward", "conv_backward"]
