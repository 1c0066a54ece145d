"""A short check of each feature that leans on torch's private names, for `hidden_names`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fastctc
from devtools.cases.ops import AUTOGRAD_OPS
from devtools.cases.tokens import differentiate
from op_cases import assert_right, example

HEAD = "linear_cross_entropy"


def eager():
    for name in AUTOGRAD_OPS:
        case = example(name)
        for way in ("function", "apply"):
            leaves = case.leaves()
            loss = case.loss(way)(*leaves)
            for _ in range(2):
                case.check(loss, *torch.autograd.grad(loss, leaves, retain_graph=True))


def subclass_of_a_function():
    """Under a dispatch mode, which sends it to the registered op."""

    class Mine(fastctc.autograd.CrossEntropyFunction):
        pass

    logits = torch.randn(4, 5)
    target = torch.tensor([0, 1, 2, 3])
    with FlopCounterMode(display=False):
        found = differentiate(lambda x: Mine.apply(x, target), [logits])
    assert_right(found, differentiate(lambda x: F.cross_entropy(x, target), [logits.double()]))


def lazy_tensors():
    """Their memory does not have their values."""
    logits = torch.randn(4, 5)
    target = torch.tensor([0, 1, 2, 3])
    for x in (torch._neg_view(logits), torch._efficientzerotensor(4, 5)):
        torch.testing.assert_close(fastctc.cross_entropy(x, target), F.cross_entropy(x, target))


def autocast():
    case = example(HEAD)
    with torch.autocast("cpu", torch.bfloat16):
        found = differentiate(case.loss(), case.tensors)
    for actual, wanted in zip(found, case.exact(), strict=True):
        assert (actual - wanted).norm() < 0.02 * wanted.norm()


def logits_that_must_not_be_overwritten():
    weight = nn.Parameter(torch.randn(4, 5))
    target = torch.tensor([0, 1, 2, 3])
    before = weight.detach().clone()
    fastctc.cross_entropy(weight[:], target, inplace_backward=True).backward()
    logits = 1 * weight
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        fastctc.cross_entropy(logits, target, inplace_backward=True).backward()
    assert torch.equal(weight, before)
    assert torch.equal(logits, before)


def hooked_layer():
    head = fastctc.LinearCrossEntropyLoss(3, 5)
    head.linear.register_forward_hook(lambda module, given, logits: 0 * logits)
    loss = head(torch.randn(4, 3), torch.tensor([0, 1, 2, 3]))
    torch.testing.assert_close(loss, torch.tensor(5.0).log())


def _align(x):
    return fastctc.forced_align(x, torch.tensor([[1, 2]]))[0]


def alignment():
    x = torch.eye(3)[None, [1, 0, 2]].log_softmax(-1)
    assert _align(x).tolist() == [[1, 0, 2]]
    tools = [lambda: make_fx(_align)(x), lambda: torch.func.vmap(_align)(x[None])]
    if hasattr(torch.jit, "trace"):
        tools.append(lambda: torch.jit.trace(_align, x))
    for tool in tools:
        with pytest.raises(TypeError, match="cannot be traced"):
            tool()


def transforms():
    case = example("ctc_loss")
    (x,) = case.tensors
    grads, losses = torch.func.vmap(torch.func.grad_and_value(case.loss()))(x[None])
    case.check(losses[0], grads[0])
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode"):
        case.loss()(forward_ad.make_dual(x, x))


class _Loss(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.loss = case.loss()

    def forward(self, x):
        return self.loss(x)


def _check_traced(trace):
    """It is traced on other values than it then runs on."""
    case = example("ctc_loss")
    traced = trace(_Loss(case), (torch.zeros_like(case.tensors[0]),))
    case.check(*differentiate(traced, case.tensors))


def fx():
    _check_traced(lambda module, inputs: make_fx(module)(*inputs))


def export():
    _check_traced(lambda module, inputs: torch.export.export(module, inputs).module())


def jit():
    _check_traced(lambda module, inputs: torch.jit.trace(module, inputs, check_trace=False))


def compiled():
    _check_traced(lambda module, inputs: torch.compile(module, backend="eager", fullgraph=True))


def flops():
    case = example(HEAD)
    counts = []
    for way in ("function", "function", "plain"):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            case.loss(way)(*case.tensors)
        counts.append(counter.get_total_flops())
    _, ours, plain = counts
    assert 0.6 * plain <= ours <= 1.2 * plain


class _Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv1d(6, 6, 3, padding=1, groups=6)
        self.lm_head = nn.Linear(6, 5)
        self.loss = nn.CrossEntropyLoss()

    def forward(self, x, target):
        return self.loss(self.lm_head(self.conv(x.mT).mT).flatten(0, 1), target.flatten())


def patch():
    stock = _Model()
    model = _Model()
    report = fastctc.patch(model)
    x = torch.randn(2, 9, 6)
    target = torch.randint(5, (2, 9))

    def step(call, module):
        loss = call(x, target)
        return loss, torch.autograd.grad(loss, [*module.parameters()])

    def tangent(module):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(module(forward_ad.make_dual(x, x), target)).tangent

    def hooked(module):
        logits = module.lm_head(x)
        loss = torch.nn.functional.cross_entropy(logits.mT, target)
        logits.register_hook(torch.sin)
        return torch.autograd.grad(loss, module.lm_head.weight)

    uses = [
        lambda module: step(module, module),
        hooked,
        lambda module: step(lambda *given: checkpoint(module, *given, use_reentrant=False), module),
        lambda module: step(torch.compile(module, backend="eager"), module),
        lambda module: step(torch.compile(module, backend="eager", fullgraph=True), module),
        lambda module: torch.func.vmap(module)(x[:, None], target[:, None]),
        lambda module: make_fx(module)(0 * x, target)(x, target),
        tangent,
    ]
    for use in uses:
        torch.compiler.reset()
        torch.testing.assert_close(use(model), use(stock))
    assert "lm_head" in report.left or report.calls["lm_head"].ran


def gpu():
    """On the device that is not the current one."""
    for name in AUTOGRAD_OPS:
        case = example(name)
        moved = case.mapped(lambda x: x.to("cuda:1"))
        assert_right(differentiate(moved.loss(), moved.tensors, "cuda:1"), case.exact())


def gpu_weight_that_changes():
    """Heads share their copies of a weight within an autocast region, or a backward pass."""
    case = example("self_conditioned_ctc").mapped(lambda x: x.to("cuda:1"))
    weights = [nn.Parameter(x) for x in case.tensors]
    with torch.autocast("cuda", torch.bfloat16):
        case.loss()(*weights)
        with torch.no_grad():
            weights[1] *= 2
        loss = case.loss()(*weights)
    found = [loss, *torch.autograd.grad(loss, weights)]
    with torch.autocast("cuda", torch.bfloat16):
        wanted = differentiate(case.loss(), weights, "cuda:1")
    torch.testing.assert_close([x.cpu() for x in found], [x.cpu() for x in wanted])
