"""`patch` on plain module trees, and its report."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

import fastctc
from devtools.cases.models import assert_patch_changes_nothing, assert_same_step, ran, step
from devtools.cases.tokens import assert_all_close


class Smoothed(nn.CrossEntropyLoss):
    def forward(self, x, target):
        return 0.5 * super().forward(x, target)


class Custom(nn.CrossEntropyLoss):
    def forward(self, x, target):
        return x.square().mean()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.convs = nn.ModuleList(
            [
                nn.Conv1d(6, 6, 3, padding=1, groups=6),
                nn.Conv1d(6, 6, 4, padding="same", groups=6, bias=False),
                nn.Conv1d(6, 6, 15, padding=7, groups=6),
                nn.Conv1d(6, 6, 3, padding=2, dilation=2, groups=6),
                nn.Conv1d(6, 6, 3, padding=1, groups=6, padding_mode="reflect"),
                nn.Conv1d(6, 6, 3, padding=2, groups=6),
                nn.Conv1d(6, 6, 3, padding=1),
            ]
        )
        self.ctc = nn.CTCLoss(blank=5, reduction="sum", zero_infinity=True)
        self.ce = nn.CrossEntropyLoss(torch.rand(6), ignore_index=2, label_smoothing=0.1)
        self.smoothed, self.custom = Smoothed(), Custom()

    def forward(self, x, target):
        y = sum(conv(x.mT).view(2, -1)[:, : 6 * 9] for conv in self.convs).view(2, 6, 9)
        ctc = self.ctc(y.permute(2, 0, 1).log_softmax(-1), target[:, :3], [9, 7], [3, 2])
        return [ctc + self.ce(y, target) + self.smoothed(y, target) + self.custom(y, target)]


BATCH = dict(x=torch.randn(2, 9, 6), target=torch.randint(5, (2, 9)))
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def test_torchs_modules_are_swapped_or_left_with_the_reason(calls):
    model = Model()
    parameters = list(model.parameters())
    report = assert_patch_changes_nothing(model, BATCH)
    assert isinstance(report, fastctc.PatchReport)
    assert list(report.swapped) == [
        "convs.0",
        "convs.1",
        "convs.2",
        "convs.5",
        "ctc",
        "ce",
        "smoothed",
    ]
    assert list(report.left) == ["convs.3", "convs.4", "custom"]
    assert "left custom: its forward is not that of CrossEntropyLoss" in str(report)
    assert str(report).startswith("fastctc swapped 7 modules and left 3\n")
    counts = [ran(calls).count(f) for f in ("conv_forward", "ctc_forward", "token_total")]
    assert counts == [4, 1, 2]
    assert [(used.ran, used.declined) for used in report.calls.values()] == [(1, None)] * 7
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert repr(model) == repr(Model())
    assert type(Model().ctc) is nn.CTCLoss


def test_a_narrow_convolution_of_channels_first_input_stays_torchs(calls):
    model = Model()
    fastctc.patch(model)
    model.convs[0](torch.randn(2, 6, 9))
    model.convs[0](torch.randn(9, 6).t())
    assert not calls
    model.convs[2](torch.randn(2, 6, 9))
    assert ran(calls) == ["conv_forward"]


class Causal(nn.Conv1d):
    def forward(self, x):
        return super().forward(nn.functional.pad(x, (self.kernel_size[0] - 1, 0)))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("frames", [1, 9, 20])
@pytest.mark.parametrize("padding", [0, 1, 4, 5, 8, "valid", "same", "causal"])
def test_padded_causal_and_trimmed_convolutions(padding, frames, channels_last, calls):
    cls, padding = (Causal, 0) if padding == "causal" else (nn.Conv1d, padding)
    stock = cls(6, 6, 9, padding=padding, groups=6)
    x = torch.randn(2, frames, 6).mT if channels_last else torch.randn(2, 6, frames)
    report = fastctc.patch(conv := copy.deepcopy(stock))

    def run(conv, x):
        y = conv(x := x.clone().requires_grad_())
        assert y.is_contiguous()
        return y, *torch.autograd.grad(y[..., :frames].sin().sum(), [x, *conv.parameters()])

    try:
        wanted = run(stock.double(), x.double())
    except RuntimeError:
        with pytest.raises(RuntimeError, match="Kernel size can't be greater"):
            conv(x)
    else:
        assert_all_close(run(conv, x), wanted, 1e-5)
        assert (report.calls[""].ran, ran(calls)) == (1, ["conv_forward", "conv_backward"])


def test_results_keep_torchs_dtypes():
    stock, model = Model().bfloat16(), Model().bfloat16()
    fastctc.patch(model)
    x, target = BATCH["x"].bfloat16().mT, BATCH["target"]
    for autocast in (False, True):
        with torch.autocast("cpu", torch.bfloat16, autocast):
            assert model.ce(x, target).dtype == stock.ce(x, target).dtype
            assert model.convs[0](x).dtype == stock.convs[0](x).dtype


def test_compiled(calls):
    torch._dynamo.reset()
    model = Model()
    wanted = step(model, BATCH)
    fastctc.patch(model)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same_step(step(model, BATCH, compiled), wanted)
    assert {"conv_backward", "row_gradient", "token_gradient"} <= set(ran(calls))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_trains_its_own_weights_and_unpatch_undoes_it(duplicate, calls):
    model = Model()
    wanted, classes = step(model, BATCH), [type(module) for module in model.modules()]
    model.zero_grad()
    assert fastctc.patch(model) == fastctc.patch(model)
    twin = duplicate(model)
    assert_same_step(step(twin, BATCH), wanted)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert ran(calls).count("conv_forward") == 4
    fastctc.unpatch(twin)
    assert [type(module) for module in twin.modules()] == classes


def test_parametrizations_can_still_be_removed():
    model = Model()
    nn.utils.parametrizations.weight_norm(model.convs[0])
    assert "parametrized" in fastctc.patch(model).left["convs.0"]
    nn.utils.parametrizations.weight_norm(model.convs[1])
    assert_patch_changes_nothing(model, BATCH)
    for conv in model.convs[:2]:
        nn.utils.parametrize.remove_parametrizations(conv, "weight")
    assert_patch_changes_nothing(model, BATCH)


def test_nothing_to_swap_is_a_warning():
    with pytest.warns(UserWarning, match="found nothing to swap in Linear"):
        assert fastctc.patch(nn.Linear(2, 2)) == fastctc.PatchReport({}, {})
    with pytest.raises(TypeError, match=r"model must be an nn\.Module or a Trainer.*, not dict"):
        fastctc.patch({})


def test_other_libraries_stay_optional():
    code = """if True:
        import sys, torch, fastctc
        assert "fastctc._patch" not in sys.modules
        assert fastctc.patch(torch.nn.CTCLoss()).swapped == {"": "ctc_loss"}
        assert not {"transformers", "peft", "espnet2"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], check=True)
