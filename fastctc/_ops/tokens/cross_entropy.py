"""`cross_entropy`: one scan of each row in forward, and one map over it in backward."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastctc._core import checks
from fastctc._core.checks import as_flag, require_floats, require_tensor
from fastctc._core.entry import entry
from fastctc._core.examples import Maker
from fastctc._core.modules import describe
from fastctc._core.op import Arguments, AutogradOp, Needs, Tensors
from fastctc._core.routes import Call, Routes, register
from fastctc._ops.tokens import sharded
from fastctc._ops.tokens.arguments import (
    as_ignore_index,
    as_token_options,
    as_tokens,
    check_labels,
    flat_on,
    token_shape,
)
from fastctc._ops.tokens.logits import as_rows, class_dimension, from_rows, room_for_gradient
from fastctc._ops.tokens.soft import on_logits
from fastctc._ops.tokens.soft.arguments import as_probabilities, as_soft_tokens, of_probabilities
from fastctc._ops.tokens.soft.plain import needs_gradient, plain_soft_cross_entropy
from fastctc._ops.tokens.statistics import empty_stats, plain_stats, tensors_of
from fastctc._primitives import result_dtype
from fastctc._primitives.tokens import TokenGradient, TokenOptions, TokenProblem, Tokens, TokenStats
from fastctc._torch.autograd import has_version_check
from fastctc._torch.devices import to_device
from fastctc._torch.tensors import is_parameter
from fastctc.backends.base import Backend

_DIM_HINT = ": if the classes come last, pass dim=-1"


@entry(Tensor, on_dtensors=sharded.run)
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
) -> Call | Tensor:
    """`token_weight * (F.cross_entropy(z, target, weight, reduction="none", ...) + z_loss *
    z.logsumexp(dim) ** 2)`, reduced, where `z` is `input` after the softcap.

    Args:
        input: logits, with any strides.
        target: class indices, shaped like `input` without `dim`. Labels are not shifted.
            Or probabilities, shaped like `input`.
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
    shape = require_floats("input", input).shape
    target_shape = require_tensor("target", target).shape
    dim = class_dimension(shape, dim)
    is_unbatched = len(shape) == 1
    options = _as_options(
        dim, is_unbatched, ignore_index, reduction, softcap, label_smoothing, z_loss
    )
    if as_flag("inplace_backward", inplace_backward):
        options = options._replace(in_place=_may_overwrite(input))
    classes = shape[dim]
    divisor = checks.as_normalizer(normalizer, reduction, input)
    return_stats = as_flag("return_stats", return_stats)
    tokens_shape = token_shape(shape, dim)

    if target_shape == shape and target.is_floating_point():
        loss = of_probabilities(
            options.logits, options.ignore_index, options.reduction, return_stats
        )
        tokens = as_soft_tokens(None, weight, token_weight, mask, input, tokens_shape, classes)
        if needs_gradient(target):
            logits = input.movedim(dim, -1)
            return plain_soft_cross_entropy(logits, target.movedim(dim, -1), tokens, divisor, loss)
        inputs = on_logits.Inputs(input, as_probabilities(target, input), tokens, divisor)
        return _ROUTES_OF_PROBABILITIES.call_with(inputs, on_logits.Options(loss, dim))

    if target_shape != tokens_shape and not (is_unbatched and target_shape == (1,)):
        hint = _DIM_HINT if dim != len(shape) - 1 else ""
        raise ValueError(
            f"target must have shape {tokens_shape}, for input of shape {tuple(shape)} with its "
            f"classes in dimension {dim}, not {tuple(target_shape)}{hint}"
        )
    tokens = as_tokens(target, weight, token_weight, mask, input, classes)
    routes = _ROUTES_WITH_STATS if return_stats else _ROUTES
    return routes.call_with(Inputs(input, tokens, divisor), options)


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
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            dim=self.dim,
            token_weight=token_weight,
            mask=mask,
            normalizer=normalizer,
            z_loss=self.z_loss,
            softcap=self.softcap,
            inplace_backward=self.inplace_backward,
            return_stats=return_stats,
        )

    def extra_repr(self) -> str:
        of_torch = ["ignore_index", "reduction", "label_smoothing"]
        return describe(self, [*of_torch, "dim", "z_loss", "softcap", "inplace_backward"])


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
    logits = input.movedim(dim, -1).to(result_dtype(input))
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    if weight is not None:
        weight = weight.to(logits)
    has_probabilities = target.is_floating_point()
    if has_probabilities:
        target = target.movedim(dim, -1).reshape(-1, logits.shape[-1]).to(logits)
        factor = logits.new_ones(logits.shape[:-1]) if mask is None else mask.to(logits)
    else:
        if mask is not None:
            target = target.where(mask, ignore_index)
        factor = (target != ignore_index).to(logits)
    if token_weight is not None:
        factor = factor * token_weight.to(logits)

    losses = F.cross_entropy(
        logits.reshape(-1, logits.shape[-1]),
        target if has_probabilities else target.flatten(),
        weight,
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    ).view_as(factor)
    if z_loss:
        losses = losses + z_loss * logits.logsumexp(-1) ** 2
    loss = factor * losses

    if normalizer is None and reduction == "mean":
        class_weight = 1 if weight is None or has_probabilities else weight[target.clamp(min=0)]
        normalizer = (factor.abs() * class_weight).sum()
    if reduction != "none":
        loss = loss.sum() / (1 if normalizer is None else normalizer)
    if return_stats:
        return loss, plain_stats(logits.detach(), target, factor != 0)
    return loss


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


class CrossEntropyOp(AutogradOp[Inputs, Options, Saved]):
    function_name = "CrossEntropyFunction"
    inputs_type = Inputs
    options_type = Options
    saved_type = Saved
    differentiable = ("input",)
    sizes = (dict(N=8, V=100), dict(N=512, V=16_000), dict(N=65_536, V=4))
    with_stats = False

    def example(self, make: Maker, *sizes: int) -> Arguments:
        count, classes = sizes
        return dict(input=make.normal(count, classes), target=make.target(classes, count))

    def forward(
        self, backend: Backend, inputs: Inputs, options: Options, needs: Needs
    ) -> tuple[Tensors, Saved]:
        input, tokens, normalizer = inputs
        device = input.device
        rows = _as_rows(input, options.dim, backend)
        stats = empty_stats(rows, tokens.target.numel()) if self.with_stats else None
        flat_tokens = flat_on(device, tokens)
        problem = TokenProblem(rows, flat_tokens, options.ignore_index, options.logits, stats)
        if normalizer is not None:
            normalizer = to_device("normalizer", normalizer, device)

        loss, divisor, labels, terms, all_valid = backend.token_total(
            problem, normalizer, options.reduction
        )
        if not all_valid:
            hint = "" if options.dim == input.dim() - 1 else _DIM_HINT
            classes = backend.class_range(rows.shape[-1]).total
            check_labels(tokens, options.ignore_index, classes, "input", hint)

        # Unlike views, resized results may be changed in place by the caller.
        results = [loss]
        if options.reduction == "none":
            loss.resize_(tokens.target.shape)
        if stats is not None:
            results += [tensor.resize_(tokens.target.shape) for tensor in tensors_of(stats)]
        weight = tokens.weight if options.logits.smoothing else None
        return results, Saved(input, weight, divisor, labels, terms)

    def backward(
        self,
        backend: Backend,
        saved: Saved,
        options: Options,
        needs: Needs,
        upstream: Sequence[Tensor],
        may_overwrite: bool,
    ) -> Tensors:
        input, weight, divisor, labels, terms = saved
        in_place = may_overwrite and options.in_place
        rows = _as_rows(input.detach() if in_place else input, options.dim, backend)
        gradient = rows if in_place else room_for_gradient(rows)
        factor = upstream[0]
        if factor.dim() > 1:
            factor = factor.reshape(-1)
        if weight is not None:
            weight = to_device("weight", weight, rows.device)
        labels = labels.contiguous()
        terms = terms.contiguous()

        backend.token_gradient(
            TokenGradient(rows, gradient, labels, terms, weight, factor, divisor, options.logits)
        )
        if in_place:
            torch.autograd.graph.increment_version(input)
        if rows is input:
            return (gradient,)
        return (from_rows(gradient, input.shape, options.dim),)


class CrossEntropyWithStatsOp(CrossEntropyOp):
    chosen_by = "return_stats"
    name_suffix = "_with_stats"
    with_stats = True
    constants = len(TokenStats._fields)

    def public_results(self, results: Tensors, options: Options) -> object:
        return results[0], TokenStats._make(results[1:])


class CrossEntropyOfProbabilitiesOp(on_logits.SoftLossOp):
    function_name = CrossEntropyOp.function_name
    chosen_by = "a target of probabilities"
    name_suffix = "_of_probabilities"


_ROUTES_OF_PROBABILITIES = Routes(CrossEntropyOfProbabilitiesOp(cross_entropy, plain_cross_entropy))
_ROUTES = register(CrossEntropyOp(cross_entropy, plain_cross_entropy))
_ROUTES_WITH_STATS = Routes(CrossEntropyWithStatsOp(cross_entropy, plain_cross_entropy))


@checks.remembered
def _as_options(
    dim: int,
    is_unbatched: bool,
    ignore_index: int,
    reduction: str,
    softcap: float | None,
    label_smoothing: float,
    z_loss: float,
) -> Options:
    logits = as_token_options(1.0, softcap, label_smoothing, z_loss)
    ignore_index = as_ignore_index(ignore_index)
    reduction = checks.as_reduction(reduction)
    if is_unbatched and reduction == "none":  # the one token's loss has no dimensions
        reduction = "sum"
    return Options(logits, ignore_index, reduction, dim, in_place=False)


def _as_rows(input: Tensor, dim: int, backend: Backend) -> Tensor:
    if dim == 1 and backend.takes_one_sample and input.dim() == 2:
        return input
    return as_rows(input, dim)


def _may_overwrite(input: Tensor) -> bool:
    """False where writing the gradient over `input` is known to do harm that nothing reports."""
    if torch.compiler.is_compiling():  # the compiler plans its own buffers
        return False
    if is_parameter(input) or not has_version_check():
        return False
    reach = 1
    for stride, size in sorted(zip(input.stride(), input.shape, strict=True)):
        if size > 1 and stride < reach:  # elements may share memory, as after `expand`
            return False
        reach += stride * (size - 1)
    return True
