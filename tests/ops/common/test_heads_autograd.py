"""Cross-entropy and the fused output layers among torch's other machinery."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastctc
from devtools.cases.heads import KINDS, Call, fused, make_call, make_head
from devtools.cases.tokens import assert_all_close, differentiate, torch_ce

every_op = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


@every_op
def test_gradcheck(kind):
    call = make_call(kind, dtype=torch.float64)
    assert torch.autograd.gradcheck(call, call.leaves(), fast_mode=True)


@every_op
def test_any_number_of_threads_gives_the_same_bits_twice(kind, threads):
    call = make_call(kind, 4, 700)
    for count in (1, 3):
        threads(count)
        first, second = (differentiate(call, call.inputs) for _ in range(2))
        assert all(map(torch.equal, first, second))


@pytest.mark.release
@every_op
def test_one_compiled_graph_serves_all_shapes(kind):
    def step(*inputs, **options):
        return Call(op, inputs, options)(*(2 * x for x in inputs))

    op = make_call(kind).op
    backend = "inductor" if kind in ("linear-mean", "conditioned-mean") else "aot_eager"
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=backend)
    for turn, (batch, time) in enumerate([(2, 15), (5, 21), (6, 26)]):
        _, inputs, options = make_call(kind, batch, time)
        if "mean" in kind:
            options["normalizer"] = 1.5 + turn
        with torch._dynamo.config.patch(error_on_recompile=turn > 0):
            actual = differentiate(compiled, inputs, **options)
        assert_all_close(actual, differentiate(step, inputs, **options))


def test_compiled_modules_and_divisors():
    (hidden, matrix, bias, *conditioning), labels = make_head(2, 5, 4, 9, 2, 3)
    by_token, by_frame = fastctc.LinearCrossEntropyLoss(4, 9), fastctc.LinearCTCLoss(4, 9)
    plain = fastctc.CrossEntropyLoss(dim=-1, inplace_backward=True)
    target, weight = torch.randint(4, (2, 5)), torch.rand(4)

    def step(x):
        total = fastctc.global_normalizer(fastctc.total_weight(target, weight=weight))
        _, fed = fastctc.self_conditioned_ctc(x, matrix, conditioning[0], None, None, None)
        loss = by_token(x, target, normalizer=total) + by_frame(x, **labels) + fed.square().sum()
        loss = loss + plain(x * 2, target) + plain(x, x.softmax(-1))
        return loss + fused(x, matrix, bias, *conditioning, **labels)[0]

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert_all_close(differentiate(compiled, [hidden]), differentiate(step, [hidden]))


@pytest.mark.release
@pytest.mark.parametrize("dynamic", [None, True])
def test_compiled_calls_may_share_numbers_and_tensors(dynamic):
    (hidden, matrix, bias), labels = make_head(2, 5, 4, 9, 2)
    target, weight = torch.randint(4, (2, 5)), torch.rand(2, 5)

    def step(x, normalizer):
        loss, by_token = (
            0,
            dict(token_weight=weight, mask=weight, normalizer=normalizer, z_loss=0.1),
        )
        for y in (x, 2 * x):
            loss += fastctc.cross_entropy(y, target, dim=-1, **by_token)
            loss += fastctc.linear_cross_entropy(y, matrix, target, **by_token)
            loss += fused(y, matrix, bias, **labels, normalizer=normalizer)
            by_frame = dict(from_logits=True, batch_first=True, normalizer=normalizer)
            loss += fastctc.ctc_loss(y @ matrix.t(), *labels.values(), **by_frame)
        return loss

    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for normalizer in (1.5, 2.5, 3.5):
        actual = differentiate(compiled, [hidden], normalizer=normalizer)
        assert_all_close(actual, differentiate(step, [hidden], normalizer=normalizer))


def test_logits_are_untouched_unless_the_caller_opts_in(device):
    leaf, target = torch.randn(3, 900, device=device, requires_grad=True), torch.arange(3)
    logits = leaf * 1
    loss = fastctc.cross_entropy(logits, target)
    assert sum(t.numel() for t in loss.grad_fn.saved_tensors[1:] if t is not None) < 20
    (wanted,) = torch.autograd.grad(loss, logits)
    assert torch.equal(logits, leaf)

    penalty = logits.square().sum()
    loss = fastctc.cross_entropy(logits, target, inplace_backward=True)
    assert torch.equal(logits, leaf)
    (grad,) = torch.autograd.grad(loss, logits, retain_graph=True)
    assert grad.data_ptr() == logits.data_ptr()
    assert torch.equal(grad, wanted)
    for again in (penalty, loss):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            again.backward()


def test_inplace_backward_spares_a_parameter():
    table = torch.nn.Parameter(torch.ones(4, 5))
    for logits in (table, table[:4]):
        fastctc.cross_entropy(logits, torch.arange(4), inplace_backward=True).backward()
        assert (table == 1).all()


def test_inplace_backward_is_safe_where_autograd_cannot_check_versions():
    """tanh keeps its result for backward, and under checkpointing nothing would notice a change."""
    x, target = torch.randn(3, 5), torch.arange(3)

    def step(x):
        return fastctc.cross_entropy(x.tanh(), target, inplace_backward=True)

    actual = differentiate(lambda x: checkpoint(step, x, use_reentrant=False), [x])
    assert_all_close(actual, differentiate(lambda x: torch_ce(x.tanh(), target), [x.double()]))


def test_a_loss_scaler():
    head = fastctc.LinearCrossEntropyLoss(8, 500)
    optimiser, scaler = torch.optim.SGD(head.parameters(), 1), torch.amp.GradScaler("cpu")
    x, target = torch.randn(64, 8), torch.randint(500, (64,))
    (wanted,) = torch.autograd.grad(torch_ce(head.linear(x), target), head.linear.weight)
    with torch.autocast("cpu", torch.float16):
        scaler.scale(head(x, target)).backward()
    scaler.unscale_(optimiser)
    assert_all_close([head.linear.weight.grad], [wanted], 1e-3)
