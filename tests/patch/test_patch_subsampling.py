"""`patch` on each library's real subsampling module."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fastctc
from devtools.cases.models import ran
from devtools.cases.tokens import assert_all_close

T, F = 27, 16
X = torch.randn(4, T, F, generator=torch.Generator().manual_seed(0))
LENGTHS = torch.tensor([T, 18, 9, 1])
MASK = torch.arange(T) < LENGTHS[:, None]
BOTH_PASSES = ["subsample_forward", "subsample_backward"]


def of_transformers(model="parakeet", name="Parakeet", mask=MASK, **changes):
    home = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    settings = dict(subsampling_conv_kernel_size=3, subsampling_conv_stride=2, num_mel_bins=F)
    settings |= dict(subsampling_conv_channels=6, subsampling_factor=8, hidden_size=5)
    config = SimpleNamespace(**settings | dict(subsampler_hidden_act="relu") | changes)
    return getattr(home, f"{name}EncoderSubsamplingConv2D")(config), mask


def of_nemo(kind="dw_striding", factor=8, lengths=LENGTHS, **options):
    home = pytest.importorskip("nemo.collections.asr.parts.submodules.subsampling")
    return home.ConvSubsampling(kind, factor, F, 5, 6, **options), lengths


MODULES = {
    "parakeet": of_transformers,
    "no mask": lambda: of_transformers(mask=None),
    "a mask of floats": lambda: of_transformers(mask=MASK.float()),
    "silu": lambda: of_transformers(subsampler_hidden_act="silu"),
    "by four": lambda: of_transformers(subsampling_factor=4),
    "by sixteen": lambda: of_transformers(subsampling_factor=16),
    "cohere": lambda: of_transformers("cohere_asr_v2", "CohereAsrV2"),
    "nemo": lambda: of_nemo(activation=nn.ReLU(inplace=True)),
    "nemo, causal": lambda: of_nemo(is_causal=True),
    "nemo, by four": lambda: of_nemo(factor=4, activation=nn.SiLU()),
    "nemo, in pieces": lambda: of_nemo(subsampling_conv_chunking_factor=2),
    "nemo, too long": lambda: of_nemo(lengths=LENGTHS.int() + 5),
}


def step(module, other, dtype=torch.float32):
    x = X.to(dtype, copy=True).requires_grad_()
    results = module(x, other)
    first, *others = results if isinstance(results, tuple) else [results]
    gradients = torch.autograd.grad(first.square().sum(), [x, *module.parameters()])
    return [first.detach(), *(each.double() for each in others), *gradients]


def stock_step(module, other):
    return step(copy.deepcopy(module).double(), other, torch.float64)


@pytest.mark.parametrize("name", MODULES)
def test_it_gives_stocks_results_on_our_op(name, calls):
    module, other = MODULES[name]()
    wanted = stock_step(module, other)
    assert "subsample_conv2d" in str(fastctc.patch(module))
    assert_all_close(step(module, other), wanted, 1e-5)
    assert sorted(set(ran(calls))) == sorted(BOTH_PASSES)


def test_it_can_be_pickled_and_unpatched(calls):
    module, mask = of_transformers()
    wanted = stock_step(module, mask)
    fastctc.patch(module)
    loaded = pickle.loads(pickle.dumps(module))
    assert_all_close(step(loaded, mask), wanted, 1e-5)
    fastctc.unpatch(loaded)
    assert_all_close(step(loaded, mask), wanted, 1e-5)
    assert ran(calls) == BOTH_PASSES


def test_under_autocast_it_has_stocks_dtype(calls):
    module, mask = of_transformers()
    with torch.autocast("cpu"):
        wanted = module(X, mask)
        fastctc.patch(module)
        found = module(X, mask)
    torch.testing.assert_close(found, wanted, atol=0.02, rtol=0.02)
    assert ran(calls) == ["subsample_forward"]


@pytest.mark.parametrize("name", ["parakeet", "nemo, causal"])
def test_it_compiles_into_one_graph(name, calls):
    module, other = MODULES[name]()
    module = getattr(module, "conv", module)
    wanted = stock_step(module, other)
    fastctc.patch(module)
    module.compile(backend="aot_eager", fullgraph=True)
    assert_all_close(step(module, other), wanted, 1e-5)
    assert ran(calls) == BOTH_PASSES


@pytest.mark.parametrize("index", [0, 1, 2, 5])
def test_a_hook_on_a_layer_sees_what_it_always_did(index, calls):
    module, mask = of_transformers()
    stock = copy.deepcopy(module)
    fastctc.patch(module)
    seen = []
    for each in (module, stock):
        each.layers[index].register_forward_hook(lambda _, __, out: seen.append(out.clone()))
        each(X, mask)
    assert torch.equal(*seen)
    assert not ran(calls)


@pytest.mark.parametrize(
    "make",
    [
        lambda: of_transformers(subsampling_conv_kernel_size=5),
        lambda: of_transformers(subsampling_factor=2),
        lambda: of_nemo("striding"),
        lambda: of_nemo(activation=nn.GELU()),
    ],
)
def test_other_layers_are_left(make):
    with pytest.warns(UserWarning, match="its layers are not a FastConformer's"):
        fastctc.patch(make()[0])


def test_a_release_that_masks_differently_is_left(monkeypatch):
    stock = type(of_transformers()[0])

    class Changed(stock):
        def forward(self, input_features, attention_mask=None):
            return super().forward(input_features * attention_mask[..., None], attention_mask)

    monkeypatch.setattr(f"{stock.__module__}.{stock.__name__}", Changed)
    with pytest.warns(UserWarning, match="a trial on a small copy differs"):
        fastctc.patch(of_transformers()[0])
