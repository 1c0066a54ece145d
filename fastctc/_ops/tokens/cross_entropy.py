"""`cross_entropy`: one scan of each row in forward, and one map over it in backward."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastctc._core import checks, internals
from fastctc._core.checks import (
    MAX_CLASSES,
    as_integer,
    as_normalizer,
    require_floats,
    require_tensor,
)
from fastctc._core.modules import describe, settings
from fastctc._core.op import Backend, Maker, Needs, Op, Tensors, entry
from fastctc._ops.tokens.arguments import (
    as_settings,
    as_tokens,
    check_labels,
    empty_stats,
    flat_on,
    plain_stats,
    shaped,
    token_shape,
)
from fastctc._ops.tokens.soft_targets import soft_cross_entropy
from fastctc._primitives import empty_gradient, result_dtype
from fastctc._primitives.tokens import TokenGradient, TokenOptions, TokenProblem, Tokens, TokenStats
from fastctc._torch.devices import to_device

_SETTINGS = "ignore_index reduction label_smoothing dim z_loss softcap inplace_backward"
_DIM_HINT = ": if the classes come last, pass dim=-1"


@entry(Tensor)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dim: int = 1,
    token_weight: Tensor | None = None,
    mask: Tensor | None = None,
    normalizer: Tensor | float | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    inplace_backward: bool = False,
    return_stats: bool = False,
) -> Any:
    """`token_weight * (F.cross_entropy(z, target, weight, reduction="none", ...) + z_loss *
    z.logsumexp(dim) ** 2)`, reduced, where `z` is `input` after the softcap.

    Args:
        input: logits, with any strides.
        target: class indices, shaped like `input` without `dim`. Labels are not shifted.
            Probabilities, shaped like `input`, run in plain PyTorch.
        weight: `(V,)` class weights.
        ignore_index: the target of a token that does not count.
        reduction: `"none"`, `"sum"`, or `"mean"`, which divides by `total_weight`.
        label_smoothing: as in torch.
        dim: the class dimension: -1 for `(B, T, V)`.
        token_weight: a factor for each token's loss. A zero masks its token.
        mask: false, or zero, for a token that does not count. Its logits and target are not used.
        normalizer: the divisor, in place of the total weight (`"mean"`) or of 1 (`"sum"`).
        z_loss: the coefficient of the penalty on the log-sum-exp.
        softcap: caps the logits as `softcap * tanh(input / softcap)`.
        inplace_backward: lets backward write the gradient over `input`.
        return_stats: whether to return each token's `TokenStats` too, without a gradient.

    Returns:
        The loss in float32, or in float64 for float64 input. It is zero if the divisor is.
        With `return_stats`, a pair of that and the statistics.
    """
    shape, given = require_floats("input", input).shape, require_tensor("target", target).shape
    if not shape:
        raise ValueError("input must have a class dimension, but has shape ()")
    count, dim = len(shape), dim if type(dim) is int else as_integer("dim", dim)
    if not -count <= dim < (count if count > 1 else 2):  # unbatched input has only its classes
        raise ValueError(f"dim is {dim}, but input has shape {tuple(shape)}")
    dim %= count
    of_logits = (1.0, softcap, label_smoothing, z_loss)
    options = _as_options(count == 1, dim, ignore_index, reduction, *of_logits)
    if inplace_backward is not False and checks.as_flag("inplace_backward", inplace_backward):
        options = options._replace(in_place=_may_overwrite(input))
    if not 0 < shape[dim] <= MAX_CLASSES:
        raise ValueError(
            f"input must have between 1 and {MAX_CLASSES} classes, but has shape {tuple(shape)} "
            f"with dim={dim}"
        )
    divisor = None if normalizer is None else as_normalizer(normalizer, reduction, input)
    with_stats = return_stats is not False and checks.as_flag("return_stats", return_stats)
    if given == shape and target.is_floating_point():
        if with_stats:
            raise ValueError("return_stats needs class indices, but target holds probabilities")
        return soft_cross_entropy(input, target, weight, token_weight, mask, divisor, options)
    if given != token_shape(shape, dim) and not (count == 1 and given == (1,)):
        hint = _DIM_HINT if dim != count - 1 else ""
        raise ValueError(
            f"target must have shape {token_shape(shape, dim)}, for input of shape "
            f"{tuple(shape)} with its classes in dimension {dim}, not {tuple(given)}{hint}"
        )
    tokens = as_tokens(target, weight, token_weight, mask, input, shape[dim])
    return Inputs(input, tokens, divisor), options


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """`nn.CrossEntropyLoss` on `fastctc.cross_entropy`, which describes the arguments."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        dim: int = 1,
        z_loss: float = 0.0,
        softcap: float | None = None,
        inplace_backward: bool = False,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, reduction, label_smoothing)
        self.dim = dim
        self.z_loss = z_loss
        self.softcap = softcap
        self.inplace_backward = inplace_backward

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        *,
        token_weight: Tensor | None = None,
        mask: Tensor | None = None,
        normalizer: Tensor | float | None = None,
        return_stats: bool = False,
    ) -> Any:
        given: Any = dict(token_weight=token_weight, mask=mask, normalizer=normalizer)
        given |= settings(self, _SETTINGS)
        return cross_entropy(input, target, self.weight, **given, return_stats=return_stats)

    def extra_repr(self) -> str:
        return describe(self, _SETTINGS)


def plain_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dim: int = 1,
    token_weight: Tensor | None = None,
    mask: Tensor | None = None,
    normalizer: Tensor | float | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    inplace_backward: bool = False,
    return_stats: bool = False,
) -> Any:
    z = input.movedim(dim, -1).to(result_dtype(input))
    z = softcap * torch.tanh(z / softcap) if softcap else z
    weight = None if weight is None else weight.to(z)
    target = target if mask is None else target.where(mask, ignore_index)
    factor = (target != ignore_index).to(z) * (1 if token_weight is None else token_weight.to(z))
    options: dict[str, Any] = dict(ignore_index=ignore_index, label_smoothing=label_smoothing)
    rows = z.reshape(-1, z.shape[-1])
    losses = F.cross_entropy(rows, target.flatten(), weight, reduction="none", **options)
    losses = factor * (losses.view_as(target) + (z_loss * z.logsumexp(-1) ** 2 if z_loss else 0))
    if normalizer is None and reduction == "mean":
        class_weight = 1 if weight is None else weight[target.clamp(min=0)]
        normalizer = (factor.abs() * class_weight).sum()
    divisor = 1 if normalizer is None else normalizer
    loss = losses if reduction == "none" else losses.sum() / divisor
    return (loss, plain_stats(z.detach(), target, factor != 0)) if return_stats else loss


class Inputs(NamedTuple):
    input: Tensor
    tokens: Tokens
    normalizer: Tensor | None


class Options(NamedTuple):
    logits: TokenOptions
    ignore_index: int
    reduction: str
    dim: int
    in_place: bool


class Saved(NamedTuple):
    """Two inputs, and results of `token_total`."""

    input: Tensor
    weight: Tensor | None
    divisor: Tensor | None
    labels: Tensor
    terms: Tensor


@checks.remembered
def _as_options(unbatched: bool, dim: int, *given: Any) -> Options:
    logits, ignore_index, reduction = as_settings(*given)
    reduction = "sum" if unbatched and reduction == "none" else reduction
    return Options(logits, ignore_index, reduction, dim, False)


def _as_rows(input: Tensor, dim: int, backend: Backend) -> Tensor:
    """`(B, T, V)`, with the tokens in order. It is a view, unless more than two dimensions of
    tokens have strides that do not merge."""
    count = input.dim()
    if count == 2 and dim == 1 and backend.takes_one_sample:
        return input
    x = input if dim == count - 1 else input.movedim(dim, -1)
    if count <= 3:
        return x if count == 3 else x.unsqueeze(0) if count == 2 else x[None, None]
    split = dim if 0 < dim < count - 1 else 1
    return x.reshape(math.prod(x.shape[:split]), math.prod(x.shape[split:-1]), x.shape[-1])


def _may_overwrite(input: Tensor) -> bool:
    """False where writing the gradient over `input` is known to do harm that nothing reports."""
    if torch.compiler.is_compiling():  # the compiler plans its own buffers
        return False
    if internals.is_parameter(input) or not internals.has_version_check():
        return False
    reach = 1
    for stride, size in sorted(zip(input.stride(), input.shape, strict=True)):
        if size > 1 and stride < reach:  # elements may share memory, as after `expand`
            return False
        reach += stride * (size - 1)
    return True


class _Op(Op, of=cross_entropy, plain=plain_cross_entropy, named="CrossEntropy"):
    types, differentiable = (Inputs, Options, Saved), ("input",)
    sizes = (dict(N=8, V=100), dict(N=512, V=16_000), dict(N=65_536, V=4))

    def example(self, make: Maker, *sizes: int) -> dict[str, Any]:
        return dict(input=make.normal(*sizes), target=make.target(sizes[1], sizes[0]))

    def forward(self, backend: Backend, t: Inputs, o: Options, needs: Needs) -> Any:
        input, tokens, normalizer = t
        x, device = _as_rows(input, o.dim, backend), input.device
        stats = empty_stats(x, tokens.target.numel()) if self.constants else None
        problem = TokenProblem(x, flat_on(device, tokens), o.ignore_index, o.logits, stats)
        normalizer = None if normalizer is None else to_device("normalizer", normalizer, device)
        loss, divisor, labels, terms, valid = backend.token_total(problem, normalizer, o.reduction)
        if not valid:
            hint = "" if o.dim == input.dim() - 1 else _DIM_HINT
            check_labels(tokens, o.ignore_index, x.shape[-1], "input", hint)
        if o.reduction == "none":
            loss.resize_(tokens.target.shape)  # not a view, so that callers may change it
        weight = tokens.weight if o.logits.smoothing else None
        results = (loss,) if stats is None else (loss, *shaped(stats, tokens.target.shape))
        return results, (input, weight, divisor, labels, terms)

    def backward(
        self, backend: Backend, s: Saved, o: Options, needs: Needs, upstream: Any, owned: bool
    ) -> Tensors:
        (input, weight, divisor, labels, terms), in_place = s, owned and o.in_place
        x = _as_rows(input.detach() if in_place else input, o.dim, backend)
        # The C++ kernels are as fast in the input's own layout, which saves autograd a copy.
        grad = x if in_place else torch.empty_like(x) if x.is_cpu else empty_gradient(x)
        outer = upstream[0] if upstream[0].dim() <= 1 else upstream[0].reshape(-1)
        weight = None if weight is None else to_device("weight", weight, x.device)
        saved = (labels.contiguous(), terms.contiguous(), weight)
        backend.token_gradient(TokenGradient(x, grad, *saved, outer, divisor, o.logits))
        if in_place:
            torch.autograd.graph.increment_version(input)
        if x is input:
            return [grad]
        return [grad.view(*token_shape(input.shape, o.dim), x.shape[-1]).movedim(-1, o.dim)]


class _WithStats(_Op, of=cross_entropy):
    constants = len(TokenStats._fields)

    def public(self, results: Any, o: Options) -> Any:
        return results[0], TokenStats(*results[1:])
