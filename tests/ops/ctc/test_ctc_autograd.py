"""`ctc_loss` among torch's other machinery."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastctc
from devtools.cases.ctc import assert_matches, expected, make_case, relative_error, run
from fastctc.autograd import CTCLossFunction
from fastctc.backends import cpu

CASE = make_case(2, 9, 6, 3)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


@pytest.fixture
def need_grad(monkeypatch):
    """Whether each forward pass computed a posterior."""
    seen, real = [], cpu.backend.ctc_forward
    monkeypatch.setitem(
        vars(cpu.backend), "ctc_forward", lambda p, out: seen.append(p.need_grad) or real(p, out)
    )
    return seen


@pytest.mark.parametrize("options", [{"from_logits": True}, {"exact_grad": True}])
def test_gradcheck(options):
    x, *rest = make_case(2, 5, 3, 2, dtype=torch.float64)
    assert torch.autograd.gradcheck(
        lambda x: fastctc.ctc_loss(x, *rest, reduction="none", **options), x.requires_grad_()
    )


@pytest.mark.parametrize(
    ("op", "compiled"),
    [(fastctc.ctc_loss, False), (fastctc.ctc_loss, True), (CTCLossFunction.apply, False)],
)
def test_no_gradient_is_computed_that_nobody_needs(need_grad, op, compiled):
    x, *rest = CASE
    leaf = x.clone().requires_grad_()

    def call(x):
        return op(x, *rest)

    call = torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call
    with torch.no_grad():
        assert not call(leaf).requires_grad
    with torch.inference_mode():
        assert not call(leaf).requires_grad
    assert not call(x).requires_grad
    assert call(leaf).requires_grad
    assert need_grad == [False, False, False, True]


def test_backward_twice_after_the_lengths_changed(device):
    x, targets, frames, sizes = (tensor.clone() for tensor in CASE.to(device))
    loss = fastctc.ctc_loss(x.requires_grad_(), targets, frames, sizes, from_logits=True)
    for buffer in (targets, frames, sizes):
        buffer.fill_(10**6)
    loss *= 0.5
    loss.backward(retain_graph=True)
    loss.backward()
    assert_matches((2 * loss.detach().cpu(), x.grad.cpu()), expected(CASE, from_logits=True))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    x, *rest = CASE.to(device)
    x = x.clone().requires_grad_()
    loss = checkpoint(
        lambda x: fastctc.ctc_loss(x, *rest, from_logits=True), x, use_reentrant=reentrant
    )
    loss.backward()
    assert_matches((loss.detach().cpu(), x.grad.cpu()), expected(CASE, from_logits=True))


def test_nothing_vocabulary_wide_is_saved(device):
    x, *rest = make_case(2, 4, 1000, 2).concatenated().to(device)
    loss = fastctc.ctc_loss(x.requires_grad_(), *rest, from_logits=True)
    first, *others = loss.grad_fn.saved_tensors
    assert first.data_ptr() == x.data_ptr()
    assert sum(tensor.numel() for tensor in others) < 100


def test_autocast_and_a_loss_scaler(device):
    """The scale reaches the gradient before it is rounded: unscaled, float16 could not hold it."""
    head = torch.nn.Linear(4, 6).to(device)
    hidden, (_, *rest) = torch.randn(9, 2, 4).to(device), CASE.to(device)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**30)
    with torch.autocast(device.type, torch.float16):
        logits = head(hidden)
        logits.retain_grad()
        loss = fastctc.ctc_loss(logits, *rest, from_logits=True, normalizer=2.0**31)
    scaler.scale(loss).backward()
    assert (logits.dtype, loss.dtype) == (torch.float16, torch.float32)
    assert head.weight.grad.dtype == torch.float32
    wanted = expected(CASE.with_x(logits.detach().cpu()), from_logits=True)
    assert_matches((loss.detach().cpu() * 2**30, logits.grad.cpu()), wanted)


@pytest.mark.release
@pytest.mark.parametrize("concatenated", [False, True])
def test_inductor_with_everything_changing(concatenated):
    def step(x, targets, frames, sizes, weight, normalizer):
        criterion = fastctc.CTCLoss(from_logits=True)
        x = (2 * x.transpose(0, 1).contiguous()).transpose(0, 1)
        return criterion(x, targets, frames, sizes, sample_weight=weight, normalizer=normalizer)

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for turn, (batch, time, size) in enumerate([(2, 11, 3), (3, 30, 9), (4, 17, 5)]):
        case = make_case(batch, time, 7, size)
        case = case.concatenated() if concatenated else case
        options = dict(weight=torch.rand(batch), normalizer=1.5 + turn)
        with torch._dynamo.config.patch(error_on_recompile=turn > 0):
            actual = run(case, op=compiled, **options)
        torch.testing.assert_close(actual, run(case, op=step, **options))


def test_compiled_lists_unbatched_input_and_errors():
    compiled = torch.compile(fastctc.ctc_loss, fullgraph=True, backend="aot_eager")
    x = CASE.x[:, 0].clone().requires_grad_()
    losses = [op(x, CASE.targets[0], [9], [3]) for op in (compiled, fastctc.ctc_loss)]
    ours, eager = (torch.autograd.grad(loss, x)[0] for loss in losses)
    assert relative_error(ours, eager) == 0
    with pytest.raises(ValueError, match="label 77 in sample 0"):
        compiled(x, torch.tensor([1, 77, 1]), [9], [3])
