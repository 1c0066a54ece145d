"""Cross-entropy and the fused output layers among torch's other machinery."""

from typing import Any, NamedTuple

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastctc
from ce_cases import assert_all_close, differentiate, make_layer, make_tokens, torch_ce
from head_cases import fused, make_head

TOKEN_OPTIONS = ["weight", "token_weight", "mask", "label_smoothing", "z_loss", "softcap"]


class Call(NamedTuple):
    op: Any
    inputs: tuple
    options: dict

    def __call__(self, *inputs):
        results = self.op(*inputs, **self.options)
        return sum(r.square().sum() for r in (results if isinstance(results, tuple) else [results]))

    def leaves(self):
        return [x.clone().requires_grad_() for x in self.inputs]


def linear_ce(x, matrix, bias, **options):
    return fastctc.linear_cross_entropy(x, matrix, linear_bias=bias, **options)


def make_call(kind, batch=2, time=5, dtype=torch.float32):
    name, _, reduction = kind.partition("-")
    if name in ("ctc", "conditioned"):
        out = 3 if name == "conditioned" else None
        head, labels = make_head(batch, time, 4, 29, time // 3 + 1, out, dtype=dtype, ragged=False)
        return Call(fused, head, labels | dict(reduction=reduction))
    target, options = make_tokens((batch, time), 7, *TOKEN_OPTIONS)
    options |= dict(target=target, reduction=reduction)
    if name == "ce":
        x = torch.randn(batch, time, 7, dtype=dtype)
        return Call(fastctc.cross_entropy, (x,), options | dict(dim=-1))
    return Call(linear_ce, make_layer((batch, time), 4, 7, dtype), options | dict(logit_scale=0.5))


KINDS = ["ce-mean", "ce-none", "linear-mean", "linear-none", "ctc-mean", "ctc-none"]
every_op = pytest.mark.parametrize("kind", [*KINDS, "conditioned-mean"])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


@every_op
def test_gradcheck(kind):
    call = make_call(kind, dtype=torch.float64)
    assert torch.autograd.gradcheck(call, call.leaves(), fast_mode=True)


@every_op
def test_backward_twice(kind):
    call = make_call(kind)
    leaves = call.leaves()
    loss = call(*leaves)
    (0.25 * loss).backward(retain_graph=True)
    (0.75 * loss).backward()
    assert_all_close([x.grad for x in leaves], differentiate(call, call.inputs)[1:])


@every_op
def test_results_may_be_changed_in_place_and_inputs_are_not(kind):
    call = make_call(kind)
    leaves, before = (
        call.leaves(),
        {k: v.clone() for k, v in call.options.items() if torch.is_tensor(v)},
    )
    results = call.op(*leaves, **call.options)
    for result in results if isinstance(results, tuple) else [results]:
        result *= 0.5
        result.sum().backward(retain_graph=True)
    assert_all_close(
        [2 * x.grad for x in leaves],
        differentiate(call.op, call.inputs, **call.options)[-len(leaves) :],
    )
    assert all(map(torch.equal, leaves, call.inputs))
    assert all(torch.equal(call.options[name], value) for name, value in before.items())


@every_op
def test_without_grad_and_without_a_second_derivative(kind):
    call = make_call(kind)
    leaves = call.leaves()
    loss = call(*leaves)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert call(*leaves) == loss
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, leaves, create_graph=True)


@every_op
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(kind, reentrant, calls):
    call = make_call(kind)
    leaves = call.leaves()
    with fastctc.use_backend("reference"):
        loss = checkpoint(call, *leaves, use_reentrant=reentrant)
    loss.backward()  # which computes the forward pass again, on another backend
    assert {backend for backend, _ in calls} == {"reference", "cpu"}
    assert_all_close([loss.detach(), *(x.grad for x in leaves)], differentiate(call, call.inputs))


@every_op
def test_saved_tensors_may_come_back_with_other_strides(kind):
    def spread(tensor):
        return torch.stack([tensor, tensor], -1)[..., 0]

    call = make_call(kind)
    with torch.autograd.graph.saved_tensors_hooks(spread, lambda tensor: tensor):
        actual = differentiate(call, call.inputs)
    assert_all_close(actual, differentiate(call, call.inputs))


@every_op
def test_any_number_of_threads_gives_the_same_bits_twice(kind, threads):
    call = make_call(kind, 4, 700)
    for count in (1, 3):
        threads(count)
        first, second = (differentiate(call, call.inputs) for _ in range(2))
        assert all(map(torch.equal, first, second))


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


@every_op
def test_compiled_under_autocast_and_without_grad(kind):
    call = make_call(kind)
    compiled = torch.compile(lambda *inputs: call(*inputs), fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16):
        wanted = differentiate(call, call.inputs)
        assert_all_close(differentiate(compiled, call.inputs), wanted)
        with torch.no_grad():
            assert_all_close([compiled(*call.leaves())], wanted[:1])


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


@every_op
def test_the_meta_device(kind):
    op, inputs, options = make_call(kind)
    options = {k: v.to("meta") if torch.is_tensor(v) else v for k, v in options.items()}
    leaves = [x.to("meta").requires_grad_() for x in inputs]
    grads = torch.autograd.grad(Call(op, inputs, options)(*leaves), leaves)
    assert [grad.shape for grad in grads] == [x.shape for x in inputs]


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
