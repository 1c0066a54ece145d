"""A swap runs the module's own code wherever ours could differ, and the report says so."""

import copy
import io
import types
import warnings

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import fastctc
from devtools.cases.models import assert_same_step, language_model, ran, step, text_batch
from torch_features import needs_jit_script, needs_jit_trace

X, Y = torch.randn(2, 9, 6), torch.randint(5, (2, 9))
quiet = pytest.mark.filterwarnings("ignore:fastctc's ops did not run")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv1d(6, 6, 3, padding=1, groups=6)
        self.lm_head, self.loss = nn.Linear(6, 5), nn.CrossEntropyLoss()

    def forward(self, x, y):
        return self.loss(
            self.lm_head(self.conv(x.transpose(1, 2)).transpose(1, 2)).transpose(1, 2), y
        )


def tangent(model):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(X, X.cos()), Y)).tangent


def onnx_operators(model):
    onnx = pytest.importorskip("onnx")
    torch.onnx.export(model, (X, Y), file := io.BytesIO(), dynamo=False)
    return torch.tensor(len(onnx.load_from_string(file.getvalue()).graph.node))


def onnx_by_export(model):
    pytest.importorskip("onnxscript")
    return torch.tensor(len(torch.onnx.export(model, (X, Y), verbose=False).model.graph))


def scripted(model):
    torch.jit.save(torch.jit.script(model), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))(X, Y)


TOOLS = {
    "export": lambda m: torch.export.export(m, (X, Y)).module()(X, Y),
    "tracing": lambda m: torch.jit.trace(m, (X, Y), check_trace=False)(X, Y),
    "tracing, by make_fx": lambda m: make_fx(m)(X, Y)(X, Y),
    "fx": lambda m: torch.fx.symbolic_trace(m)(X, Y),
    "torch.func": lambda m: torch.func.vmap(m)(X[:, None], Y[:, None]),
    "torch.func, twice": lambda m: torch.func.hessian(m)(X, Y),
    "forward-mode AD": tangent,
    "TwoTensor": lambda m: m(TwoTensor(X, X + 1), Y).b,
    "meta": lambda m: torch.tensor(m.to("meta")(X.to("meta"), Y.to("meta")).dim()),
    "torch.jit.script": scripted,
    "tracing, for ONNX": onnx_operators,
}
SLOW = {
    "strict": lambda m: torch.export.export(m, (X, Y), strict=True).module()(X, Y),
    "export, for ONNX": onnx_by_export,
}
MARKS = {
    "tracing": needs_jit_trace,
    "torch.jit.script": needs_jit_script,
    **dict.fromkeys(SLOW, pytest.mark.release),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=MARKS.get(name, ())) for name in TOOLS | SLOW]
)
def test_another_tool_sees_the_stock_model(name, calls):
    use = (TOOLS | SLOW)[name]
    wanted, report = use(Model()), fastctc.patch(model := Model())
    torch.testing.assert_close(use(model), wanted)
    assert bool(calls) == (name == "fx")  # whose graph calls the modules themselves
    if name not in ("fx", "strict"):
        assert all(name.split(",")[0] in used.declined for used in report.calls.values())


@quiet
@pytest.mark.parametrize(
    "change", [dict(dilation=(2,), padding=(2,)), dict(padding_mode="circular")], ids=str
)
def test_settings_that_change_after_patch_are_followed(change):
    stock, report = Model(), fastctc.patch(model := Model())
    for each in (stock, model):
        vars(each.conv).update(change)
    torch.testing.assert_close(model(X, Y), stock(X, Y))
    assert "a dilation or padding" in report.calls["conv"].declined
    assert "conv" in fastctc.patch(model).left
    assert type(model.conv) is nn.Conv1d


def test_a_swap_that_did_not_run_warns_once():
    model = nn.ModuleDict(dict(model=Model(), unused=nn.CTCLoss()))
    report = fastctc.patch(model)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(2):
            model["model"](X.mT.contiguous().mT, Y).backward()
    (lines,) = (str(warning.message).splitlines() for warning in seen)
    assert [line.split(":")[0].strip() for line in lines[1:]] == ["model.conv", "unused"]
    assert "contiguous (B, C, T)" in report.calls["model.conv"].declined
    assert [used.ran for used in report.calls.values()] == [0, 2, 2, 0]
    assert not any(p._backward_hooks for p in model.parameters())


@pytest.mark.filterwarnings("error")
def test_no_warning_after_unpatch_or_for_a_dropped_layer():
    model = nn.ModuleList([Model(), Model()])
    fastctc.patch(model)
    model[0](X, Y).backward()
    fastctc.patch(model := Model())
    fastctc.unpatch(model)
    model(X, Y).backward()
    assert model.conv.weight.grad.any()


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_torchs_quantisation_and_fusion_are_as_stock_or_say_why_not():
    from torch.ao import quantization

    fastctc.patch(model := Model().eval())
    with pytest.warns(UserWarning, match=r"passes over a .* call fastctc.unpatch\(model\) first"):
        quantization.quantize_dynamic(model, {nn.Linear})
    named = quantization.quantize_dynamic(model, {"lm_head"})
    assert torch.equal(named(X, Y), quantization.quantize_dynamic(Model(), {"lm_head"})(X, Y))

    fastctc.patch(block := nn.Sequential(model.conv, nn.BatchNorm1d(6)).eval())
    with pytest.raises(AssertionError, match=r"call fastctc.unpatch\(model\) first"):
        quantization.fuse_modules(block, [["0", "1"]])


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_quantize_dynamic_takes_a_language_models_head():
    pytest.importorskip("transformers")
    stock, model, ids = language_model().eval(), language_model().eval(), text_batch()["input_ids"]
    fastctc.patch(model)
    small = [torch.ao.quantization.quantize_dynamic(m, {nn.Linear}) for m in (model, stock)]
    assert type(small[0].lm_head) is type(small[1].lm_head) is not nn.Linear
    assert torch.equal(small[0](ids).logits, small[1](ids).logits)


@quiet
@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("recipe", ["bitnet_training", "int8_weight_only_quantized_training"])
def test_a_head_that_torchao_has_quantised(recipe, patch_first, calls):
    torchao = pytest.importorskip("torchao")
    training = pytest.importorskip("torchao.prototype.quantized_training")
    stock, model = language_model(), language_model()
    report = fastctc.patch(model) if patch_first else None
    for each in (stock, model):
        config = getattr(training, recipe)()
        torchao.quantize_(each, config, lambda _, name: name == "lm_head")
    report = report or fastctc.patch(model)
    assert_same_step(step(model, text_batch()), step(stock, text_batch()))
    assert "Weight" in (report.calls["lm_head"].declined if patch_first else report.left["lm_head"])
    assert ran(calls) == ["token_total", "token_gradient"]


@quiet
def test_lora_on_a_swapped_convolution():
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["conv"], r=6, init_lora_weights=False)
        return peft.inject_adapter_in_model(config, model)

    fastctc.patch(model := Model())
    stock, model = adapted(Model()), adapted(model)
    assert type(model.conv.lora_A["default"]) is nn.Conv1d
    assert_same_step(*(step(m, {}, lambda m=m: [m(X, Y)]) for m in (model, stock)))


@quiet
@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_opacus_gets_each_samples_gradient():
    opacus = pytest.importorskip("opacus")
    fastctc.patch(model := Model())
    found = []
    for each in (model, Model()):
        opacus.GradSampleModule(each)(X, Y).backward()
        found.append([p.grad_sample for p in each.parameters()])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("where", ["instance", "class"])
def test_a_model_that_liger_has_patched_is_left(where, monkeypatch):
    pytest.importorskip("transformers")
    forward = pytest.importorskip("liger_kernel.transformers.model.llama").lce_forward
    model = language_model()
    if where == "class":
        monkeypatch.setattr(type(model), "forward", forward)
    else:
        model.forward = types.MethodType(forward, model)
    with pytest.warns(UserWarning, match="Liger has replaced"):
        assert list(fastctc.patch(model).left) == ["", "lm_head"]


@quiet
def test_a_language_model_under_torch_func_and_export(calls):
    pytest.importorskip("transformers")
    batch = text_batch() | dict(use_cache=False)
    stock = language_model(attn_implementation="eager")
    fastctc.patch(model := copy.deepcopy(stock))

    def gradients(model, **more):
        run = lambda weights: torch.func.functional_call(model, weights, (), batch | more).loss  # noqa: E731
        return torch.func.grad(run)(dict(model.named_parameters()))

    torch.testing.assert_close(gradients(model), gradients(stock))
    exported = torch.export.export(model, (), batch).module()
    torch.testing.assert_close(exported(**batch).loss, stock(**batch).loss)
    assert not calls
    weight = torch.rand(2, 9)  # which only our op has
    wanted = step(model, batch | dict(token_weight=weight))[1]
    torch.testing.assert_close(gradients(model, token_weight=weight), wanted)
