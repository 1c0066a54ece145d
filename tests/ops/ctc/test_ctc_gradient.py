"""Which gradient `ctc_loss` gives by default: torch's, or the true derivative."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fastctc
from devtools.cases.ctc import (
    assert_matches,
    bfloat16_roundings,
    expected,
    make_case,
    relative_error,
    run,
)
from fastctc.autograd import CTCLossFunction
from torch_features import needs_jit_trace

SIZE = 4  # of every dimension, so that no shape tells which has the classes
CASE = make_case(SIZE, SIZE, SIZE, 2)
LABELS = tuple(CASE)[1:]
LOG_PRIOR = torch.tensor([0.8, 0.1, 0.06, 0.04]).log()


def true_loss(scores, targets, frames, sizes):
    """The mean loss, in a form that torch differentiates correctly."""
    counted = torch.arange(len(scores))[:, None] < frames
    losses = F.ctc_loss(scores.log_softmax(-1), targets, frames, sizes, reduction="none")
    losses = losses - scores.logsumexp(-1).where(counted, 0).sum(0)
    return (losses / sizes.clamp(min=1)).mean()


def true_result(case):
    return run(case.with_x(case.x.double()), op=true_loss)


def behind(prepare, op=fastctc.ctc_loss, **options):
    return lambda x, *labels: op(prepare(x), *labels, **options)


def with_prior(x):
    return x.log_softmax(-1) - 0.3 * LOG_PRIOR.to(x)


def with_prior_in_place(x):
    scores = x.log_softmax(-1).clone()
    scores[..., 0] -= 0.01
    return scores


class LogSoftmax(torch.autograd.Function):
    """Not what it says."""

    @staticmethod
    def forward(ctx, x):
        ctx._saved_dim = 2
        return x.clone()

    @staticmethod
    def backward(ctx, upstream):
        return upstream


LogSoftmax._backward_cls.__name__ = "LogSoftmaxBackward0"


def twice(x):
    return torch.cat([x, x], 2)


CHANGED = {
    "prior": with_prior,
    "slight penalty": lambda x: x.log_softmax(-1) - 0.01 * torch.eye(SIZE)[0].to(x),
    "penalty in place": with_prior_in_place,
    "temperature": lambda x: x.log_softmax(-1) / 1.01,
    "over frames": lambda x: x.log_softmax(0),
    "over samples": lambda x: x.log_softmax(-2),
    "classes transposed away": lambda x: x.log_softmax(-1).mT,
    "classes permuted away": lambda x: x.log_softmax(-1).permute(2, 0, 1),
    "some classes": lambda x: twice(x).log_softmax(-1)[..., :SIZE],
    "every other class": lambda x: twice(x).log_softmax(-1)[..., ::2],
    "a chunk of classes": lambda x: twice(x).log_softmax(-1).chunk(2, -1)[1],
    "rows split": lambda x: x.flatten(1).log_softmax(-1).view(x.shape),
    "rows joined": lambda x: x.reshape(-1, 2).log_softmax(-1).view(x.shape),
    "rows reshaped across": lambda x: x.reshape(SIZE, -1).log_softmax(0).view(x.shape),
    "one class selected": lambda x: torch.stack([x, x.flip(0)], -1).log_softmax(-1)[..., 0],
    "one class expanded": lambda x: x.log_softmax(-1)[..., :1].expand(x.shape),
    "a namesake": lambda x: LogSoftmax.apply(x.log_softmax(-1) * 1.01),
}
WHOLE_ROWS = {
    "directly": lambda x: x.log_softmax(2),
    "from the end": lambda x: F.log_softmax(x, -1),
    "cast": lambda x: x.double().log_softmax(-1).float(),
    "batch first": lambda x: x.log_softmax(-1).transpose(0, 1),
    "contiguous": lambda x: x.log_softmax(-1).transpose(-3, 1).contiguous(),
    "classes first": lambda x: x.log_softmax(0).permute(1, -1, 0),
    "classes second": lambda x: x.log_softmax(1).mT,
    "a matrix": lambda x: x.flatten(1).log_softmax(0).t().view(x.shape),
    "flat": lambda x: x.flatten(0, 1).log_softmax(1).view(x.shape),
    "reshaped": lambda x: x.log_softmax(-1).transpose(0, 1).reshape(-1, SIZE).view(x.shape),
    "some frames": lambda x: x.repeat(2, 1, 1).log_softmax(-1)[1 : SIZE + 1, :, :],
    "a chunk of samples": lambda x: x.repeat(1, 2, 1).log_softmax(-1).chunk(2, 1)[1],
    "split": lambda x: x.repeat(1, 2, 1).log_softmax(-1).split([1, SIZE, 3], 1)[1],
    "selected": lambda x: torch.stack([x, x]).log_softmax(-1)[1],
    "selected last": lambda x: torch.stack([x, x], -1).log_softmax(2).unbind(-1)[1],
    "squeezed": lambda x: x.log_softmax(-1)[..., None].squeeze(-1)[None].squeeze(),
    "expanded": lambda x: x[:, :1].log_softmax(-1).expand(x.shape),
}


@pytest.mark.parametrize("prepare", CHANGED.values(), ids=CHANGED)
def test_changed_scores_get_the_true_derivative(prepare):
    case = CASE.with_x(prepare(CASE.x.detach().requires_grad_()))
    loss = fastctc.ctc_loss(*case)
    (grad,) = torch.autograd.grad(loss, case.x)
    assert_matches((loss.detach(), grad), true_result(case))


@pytest.mark.parametrize("prepare", WHOLE_ROWS.values(), ids=WHOLE_ROWS)
def test_a_log_softmax_gets_torchs_gradient(prepare):
    case = CASE.with_x(prepare(CASE.x.detach().requires_grad_()))
    loss = fastctc.ctc_loss(*case)
    (grad,) = torch.autograd.grad(loss, case.x)
    assert_matches((loss.detach(), grad), expected(case))


def test_a_prior_on_every_backend(device):
    wanted = run(CASE.with_x(CASE.x.double()), op=behind(with_prior, true_loss))
    assert_matches(run(CASE, device, op=behind(with_prior)), wanted)
    torchs = run(CASE, op=behind(with_prior, F.ctc_loss))
    assert relative_error(torchs[1], wanted[1]) > 0.1
    forced = run(CASE, device, op=behind(with_prior, exact_grad=False))
    torch.testing.assert_close(forced, torchs)


def test_the_true_derivative_can_be_forced_behind_a_log_softmax():
    case = CASE.with_x(CASE.x.detach().requires_grad_().log_softmax(-1))
    loss = fastctc.ctc_loss(*case, exact_grad=True)
    assert_matches((loss.detach(), *torch.autograd.grad(loss, case.x)), true_result(case))


def test_torchs_gradient_is_the_more_accurate_behind_a_bfloat16_log_softmax():
    case = make_case(2, 20, 500, 4, dtype=torch.bfloat16)
    _, wanted = expected(case, from_logits=True)
    _, default = run(case, op=behind(lambda x: x.log_softmax(-1)))
    _, torchs = run(case, op=behind(lambda x: x.log_softmax(-1), exact_grad=False))
    assert torch.equal(default, torchs)
    assert relative_error(default, wanted) < 2**-5


def partly_normalised(classes, dtype=torch.float32):
    """A case whose frames add up to various totals, and its loss and gradient as a leaf."""
    case = make_case(2, 8, classes, 2)
    totals = torch.tensor([1, 1.02, 0.98, 1.05, 0.95, 1e-3, 1e30, 1])
    totals = torch.stack([totals, totals.roll(1)], 1)[..., None]
    case = case.with_x((case.x.log_softmax(-1) + totals.log()).to(dtype))
    normalised = (case.x.double().exp().sum(-1, keepdim=True) - 1).abs() <= 2**-5
    assert 0 < normalised.sum() < normalised.numel()
    (loss, true_grad), (_, torchs) = true_result(case), expected(case)
    return case, (loss, torchs.where(normalised, true_grad))


@pytest.mark.parametrize(
    ("classes", "dtype"),
    [(3, torch.float32), (77, torch.float16), (601, torch.bfloat16), (4_500, torch.float32)],
)
def test_a_leaf_gets_torchs_gradient_in_its_normalised_frames(device, classes, dtype):
    case, wanted = partly_normalised(classes, dtype)
    assert_matches(run(case.poisoned(), device), wanted, roundings=bfloat16_roundings())


def test_a_float64_leaf_and_a_view_of_a_leaf():
    case, wanted = partly_normalised(5, torch.float64)
    assert_matches(run(case), wanted, tolerance=1e-12)
    assert_matches(run(case, op=behind(lambda x: x.mT.contiguous().mT.float())), wanted)


def test_scores_whose_probabilities_overflow(device):
    case = CASE.with_x(CASE.x + 100)
    assert_matches(run(case, device), true_result(case), tolerance=1e-5)


class Step(torch.nn.Module):
    def __init__(self, prepare):
        super().__init__()
        self.prepare = prepare

    def forward(self, x, *labels):
        return fastctc.ctc_loss(self.prepare(x), *labels)


def counting_flops(step, example):
    def call(*arguments):
        with FlopCounterMode(display=False):
            return step(*arguments)

    return call


def checkpointed(reentrant):
    return lambda step, _: lambda *arguments: checkpoint(step, *arguments, use_reentrant=reentrant)


EAGER = {
    "module": lambda step, _: behind(step.prepare, fastctc.CTCLoss()),
    "function": lambda step, _: behind(step.prepare, CTCLossFunction.apply),
    "mode": counting_flops,
    "checkpoint": checkpointed(False),
    "reentrant checkpoint": checkpointed(True),
}
TRACED = {
    "compile": lambda step, _: torch.compile(step, fullgraph=True, backend="aot_eager"),
    "export": lambda step, example: torch.export.export(step, example, strict=False).module(),
    "strict export": lambda step, example: torch.export.export(step, example, strict=True).module(),
    "make_fx": lambda step, example: make_fx(step, pre_dispatch=True)(*example),
}


def result_of(step, case):
    x = case.x.detach().requires_grad_()
    loss = step(x, *tuple(case)[1:])
    loss.backward()
    return loss.detach(), x.grad


@pytest.mark.parametrize("wrap", EAGER.values(), ids=EAGER)
def test_every_eager_route_sees_the_graph(wrap):
    """The penalty is too slight for the frames' sums to show it."""
    prepare = CHANGED["slight penalty"]
    wanted = run(CASE.with_x(CASE.x.double()), op=behind(prepare, true_loss))
    assert_matches(result_of(wrap(Step(prepare), None), CASE), wanted)


def test_torch_func_sees_the_graph():
    prepare = CHANGED["slight penalty"]
    wanted = run(CASE.with_x(CASE.x.double()), op=behind(prepare, true_loss))
    step = torch.func.grad_and_value(lambda x: Step(prepare)(x, *LABELS))
    grads, losses = torch.func.vmap(step)(CASE.x.detach()[None])
    assert_matches((losses[0], grads[0]), wanted)


@pytest.mark.parametrize("trace", TRACED.values(), ids=TRACED)
def test_a_trace_goes_by_the_frames_and_not_by_its_example(trace):
    torch._dynamo.reset()
    case, wanted = partly_normalised(5)
    example = case.with_x(case.x.clone().requires_grad_().log_softmax(-1))
    assert_matches(result_of(trace(Step(lambda x: x), tuple(example)), case), wanted)


@pytest.mark.parametrize("trace", TRACED.values(), ids=TRACED)
def test_a_traced_prior_gets_the_true_derivative(trace):
    torch._dynamo.reset()
    wanted = run(CASE.with_x(CASE.x.double()), op=behind(with_prior, true_loss))
    assert_matches(result_of(trace(Step(with_prior), tuple(CASE)), CASE), wanted)


@needs_jit_trace
@pytest.mark.filterwarnings("ignore")
def test_a_jit_trace_does_not_go_by_its_example():
    example = CASE.with_x(CASE.x.detach().requires_grad_().log_softmax(-1))
    traced = torch.jit.trace(Step(lambda x: x), tuple(example), check_trace=False)
    wanted = run(CASE.with_x(CASE.x.double()), op=behind(with_prior, true_loss))
    assert_matches(result_of(behind(with_prior, traced), CASE), wanted)


@pytest.mark.parametrize("exact_grad", [None, False, True])
def test_a_pickled_module_keeps_its_choice(exact_grad):
    module = pickle.loads(pickle.dumps(fastctc.CTCLoss(exact_grad=exact_grad)))
    wanted = run(CASE, op=behind(with_prior, exact_grad=exact_grad))
    torch.testing.assert_close(run(CASE, op=behind(with_prior, module)), wanted, rtol=0, atol=0)
