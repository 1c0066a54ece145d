"""Inputs and float64 oracles of the fused CTC head, and tools for all the fused ops."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

import fastctc
from devtools.cases.ctc import Device, make_case, plain_op
from devtools.cases.tokens import Function, differentiate, make_layer, make_tokens
from fastctc._check.runs import differentiable

NAMES = ("targets", "input_lengths", "target_lengths")


def make_head(
    batch: int,
    time: int,
    width: int,
    classes: int,
    size: int,
    out: int | None = None,
    *,
    dtype: torch.dtype = torch.float32,
    spread: float = 1.0,
    ragged: bool = True,
    **options: object,
) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
    """The hidden states, weight and bias; and by name, the labels and `options`.

    With `out`, the weight and bias of a conditioning layer of that width follow the first three.
    """
    case = make_case(batch, time, 1, size, ragged=ragged)
    generator = torch.Generator().manual_seed(1)
    targets = torch.randint(1, classes, (batch, size), generator=generator)
    targets[:, 1::4] = targets[:, :-1:4]  # repeats
    head: tuple[Tensor, ...] = make_layer((batch, time), width, classes, dtype, spread)
    if out is not None:
        cond_weight = torch.randn(out, classes, generator=generator)
        cond_bias = torch.randn(out, generator=generator)
        head += (cond_weight.to(dtype), cond_bias.to(dtype))
    labels = zip(NAMES, (targets, case.input_lengths, case.target_lengths), strict=True)
    return head, {**dict(labels), **options}


def fused(*head: Tensor, **options: Any) -> Tensor | tuple[Tensor, ...]:
    return _apply(lambda name: getattr(fastctc, name), *head, **options)


def unfused(*head: Tensor, **options: Any) -> Tensor | tuple[Tensor, ...]:
    return _apply(plain_op, *head, **options)


def _apply(
    op_named: Callable[[str], Function],
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cond_weight: Tensor | None = None,
    cond_bias: Tensor | None = None,
    **options: object,
) -> Tensor | tuple[Tensor, ...]:
    if cond_weight is None:
        return op_named("linear_ctc_loss")(hidden, weight, linear_bias=bias, **options)
    op = op_named("self_conditioned_ctc")
    return op(hidden, weight, cond_weight, linear_bias=bias, cond_bias=cond_bias, **options)


def run_head(
    head: Iterable[Tensor], device: Device = "cpu", op: Function = fused, **options: Any
) -> list[Tensor]:
    return differentiate(op, head, device, **options)


def expected_head(head: Iterable[Tensor], **options: Any) -> list[Tensor]:
    return run_head([tensor.double() for tensor in head], op=unfused, **options)


TOKEN_OPTIONS = ["weight", "token_weight", "mask", "label_smoothing", "z_loss", "softcap"]


class Call(NamedTuple):
    """An op with its arguments. Calling it gives a number that depends on all its results."""

    op: Function
    inputs: tuple[Tensor, ...]
    options: dict[str, object]

    def __call__(self, *inputs: Tensor) -> Tensor | int:
        results = differentiable(self.op(*inputs, **self.options))
        return sum(result.square().sum() for result in results)

    def leaves(self) -> list[Tensor]:
        return [x.clone().requires_grad_() for x in self.inputs]


def linear_ce(x: Tensor, matrix: Tensor, bias: Tensor | None, **options: Any) -> Any:
    return fastctc.linear_cross_entropy(x, matrix, linear_bias=bias, **options)


# An op and its reduction, as `make_call` takes them.
KINDS = [
    "ce-mean",
    "ce-none",
    "linear-mean",
    "linear-none",
    "ctc-mean",
    "ctc-none",
    "conditioned-mean",
]


def make_call(kind: str, batch: int = 2, time: int = 5, dtype: torch.dtype = torch.float32) -> Call:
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


class Watcher(TorchDispatchMode):
    """Counts the multiplications of matrix products, and notes the size of every new tensor, also
    inside fastctc's ops."""

    def __init__(self) -> None:
        super().__init__()
        self.multiplications = 0
        self.tensors: list[tuple[int, torch.dtype]] = []

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func.namespace == "fastctc":
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__.rstrip("_")
        if name in ("mm", "addmm", "bmm", "baddbmm"):
            left, right = args[-2:]
            self.multiplications += math.prod(left.shape) * right.shape[-1]
        has_memory = type(result) is Tensor and not result.is_meta
        if has_memory and not any(returned.alias_info for returned in func._schema.returns):
            self.tensors.append((result.numel(), result.dtype))
        return result
