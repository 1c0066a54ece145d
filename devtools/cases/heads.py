"""Inputs and float64 oracles of the fused CTC head, and tools for all the fused ops."""

import math
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fastctc
from devtools.cases.ctc import make_case
from devtools.cases.tokens import differentiate, make_layer, make_tokens
from fastctc._check import differentiable
from fastctc._core.op import TABLE

NAMES = ("targets", "input_lengths", "target_lengths")


def make_head(batch, time, width, classes, size, out=None, *, dtype=torch.float32, **options):
    """Hidden states, weight and bias, with `out` the conditioning's two, and the labels by name."""
    spread = options.pop("spread", 1.0)
    _, *labels = make_case(batch, time, 1, size, ragged=options.pop("ragged", True))
    generator = torch.Generator().manual_seed(1)
    labels[0] = torch.randint(1, classes, (batch, size), generator=generator)
    labels[0][:, 1::4] = labels[0][:, :-1:4]  # repeats
    head = make_layer((batch, time), width, classes, dtype, spread)
    if out is not None:
        sizes = ((out, classes), out)
        head += tuple(torch.randn(size, generator=generator).to(dtype) for size in sizes)
    return head, dict(zip(NAMES, labels, strict=True)) | options


def fused(*head, **options):
    return _apply(lambda name: getattr(fastctc, name), *head, **options)


def unfused(*head, **options):
    return _apply(lambda name: TABLE[name].plain, *head, **options)


def _apply(find, hidden, weight, bias, cond_weight=None, cond_bias=None, **options):
    if cond_weight is None:
        return find("linear_ctc_loss")(hidden, weight, linear_bias=bias, **options)
    biases = dict(linear_bias=bias, cond_bias=cond_bias)
    return find("self_conditioned_ctc")(hidden, weight, cond_weight, **biases, **options)


def run_head(head, device="cpu", op=fused, **options):
    return differentiate(op, head, device, **options)


def expected_head(head, **options):
    return run_head([tensor.double() for tensor in head], op=unfused, **options)


TOKEN_OPTIONS = ["weight", "token_weight", "mask", "label_smoothing", "z_loss", "softcap"]


class Call(NamedTuple):
    """An op with its arguments. Calling it gives a number that depends on all its results."""

    op: Any
    inputs: tuple
    options: dict

    def __call__(self, *inputs):
        return sum(r.square().sum() for r in differentiable(self.op(*inputs, **self.options)))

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


KINDS = [
    "ce-mean",
    "ce-none",
    "linear-mean",
    "linear-none",
    "ctc-mean",
    "ctc-none",
    "conditioned-mean",
]


class Watcher(TorchDispatchMode):
    """Counts the multiplications of matrix products, and notes the size of every new tensor, also
    inside fastctc's ops."""

    def __init__(self):
        super().__init__()
        self.multiplications, self.tensors = 0, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "fastctc":
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__.rstrip("_")
        if name in ("mm", "addmm", "bmm", "baddbmm"):
            a, b = args[-2:]
            self.multiplications += math.prod(a.shape) * b.shape[-1]
        has_memory = type(result) is torch.Tensor and not result.is_meta
        if has_memory and not any(r.alias_info for r in func._schema.returns):
            self.tensors.append((result.numel(), result.dtype))
        return result
