"""`distillation_loss`: the divergence between a student's logits and a teacher's."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastctc._core import checks
from fastctc._core.entry import entry
from fastctc._core.examples import Maker
from fastctc._core.modules import describe
from fastctc._core.op import Arguments
from fastctc._core.routes import Call, register
from fastctc._ops.tokens import sharded
from fastctc._ops.tokens.arguments import token_shape
from fastctc._ops.tokens.logits import class_dimension
from fastctc._ops.tokens.soft.arguments import as_soft_tokens, as_teacher, of_distillation
from fastctc._ops.tokens.soft.on_logits import Inputs, Options, SoftLossOp
from fastctc._primitives import result_dtype


@entry(Tensor, on_dtensors=sharded.run)
def distillation_loss(
    input: Tensor,
    teacher: Tensor,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    dim: int = -1,
    target: Tensor | None = None,
    hard_weight: float = 0.0,
    ignore_index: int | None = -100,
    mask: Tensor | None = None,
    token_weight: Tensor | None = None,
    reduction: str = "mean",
    normalizer: Tensor | float | None = None,
) -> Call:
    """`(p * (p / q).log()).sum(dim)`, reduced, where q is the softmax of `input / temperature` and
    p is that of `teacher / temperature`. There is no factor of the temperature's square.

    Args:
        input: the student's logits, with any strides.
        teacher: the teacher's, of the same shape. They get no gradient. A class that is `-inf` in
            both is left out.
        beta: 0 gives KL(p || q), and 1 gives KL(q || p). In between the divergence is
            `beta * KL(p || m) + (1 - beta) * KL(q || m)`, with `m = beta * p + (1 - beta) * q`.
        temperature: divides both logits.
        dim: the class dimension.
        target: class indices, shaped like `input` without `dim`. Labels are not shifted.
        hard_weight: a token's loss is `(1 - hard_weight) * divergence + hard_weight *
            cross_entropy`, the latter with `target` and without the temperature.
        ignore_index: the target of a token that does not count.
        mask: false, or zero, for a token that does not count. Its logits are not used.
        token_weight: a factor for each token's loss. A zero masks its token.
        reduction: `"none"`, `"sum"`, or `"mean"`, which divides by the tokens' total weight.
        normalizer: the divisor, in place of the total weight (`"mean"`) or of 1 (`"sum"`).

    Returns:
        The loss in float32, or in float64 for float64 input. It is zero if the divisor is.
    """
    shape = checks.require_floats("input", input).shape
    dim = class_dimension(shape, dim)
    teacher = as_teacher("teacher", teacher, input, shape)
    has_target = target is not None
    loss = of_distillation(beta, temperature, has_target, hard_weight, ignore_index, reduction)
    tokens_shape = token_shape(shape, dim)
    tokens = as_soft_tokens(target, None, token_weight, mask, input, tokens_shape, shape[dim])
    divisor = checks.as_normalizer(normalizer, reduction, input)
    return _ROUTES.call_with(Inputs(input, teacher, tokens, divisor), Options(loss, dim))


class DistillationLoss(nn.Module):
    """`fastctc.distillation_loss`, which describes the arguments."""

    def __init__(
        self,
        *,
        beta: float = 0.0,
        temperature: float = 1.0,
        dim: int = -1,
        hard_weight: float = 0.0,
        ignore_index: int | None = -100,
        reduction: str = "mean",
    ) -> None:
        super().__init__()
        of_distillation(beta, temperature, True, hard_weight, ignore_index, reduction)
        self.beta = beta
        self.temperature = temperature
        self.dim = dim
        self.hard_weight = hard_weight
        self.ignore_index = ignore_index
        self.reduction = reduction

    def forward(
        self,
        input: Tensor,
        teacher: Tensor,
        *,
        target: Tensor | None = None,
        mask: Tensor | None = None,
        token_weight: Tensor | None = None,
        normalizer: Tensor | float | None = None,
    ) -> Tensor:
        return distillation_loss(
            input,
            teacher,
            beta=self.beta,
            temperature=self.temperature,
            dim=self.dim,
            target=target,
            hard_weight=self.hard_weight,
            ignore_index=self.ignore_index,
            mask=mask,
            token_weight=token_weight,
            reduction=self.reduction,
            normalizer=normalizer,
        )

    def extra_repr(self) -> str:
        of_divergence = ["beta", "temperature", "dim"]
        return describe(self, [*of_divergence, "hard_weight", "ignore_index", "reduction"])


def plain_distillation_loss(
    input: Tensor,
    teacher: Tensor,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    dim: int = -1,
    target: Tensor | None = None,
    hard_weight: float = 0.0,
    ignore_index: int = -100,
    mask: Tensor | None = None,
    token_weight: Tensor | None = None,
    reduction: str = "mean",
    normalizer: Tensor | float | None = None,
) -> Tensor:
    logits = input.movedim(dim, -1).to(result_dtype(input))
    teacher = teacher.detach().movedim(dim, -1).to(logits.dtype)
    log_q = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    log_p = (teacher if temperature == 1 else teacher / temperature).log_softmax(-1)
    if beta == 0:
        losses = _kl(log_p, log_q)
    elif beta == 1:
        losses = _kl(log_q, log_p)
    else:
        log_m = torch.logaddexp(log_p + math.log(beta), log_q + math.log1p(-beta))
        losses = beta * _kl(log_p, log_m) + (1 - beta) * _kl(log_q, log_m)

    factor = torch.ones_like(losses) if token_weight is None else token_weight.to(losses)
    if mask is not None:
        factor = factor * mask
    if target is not None:
        factor = factor * (target != ignore_index)
    if target is not None and hard_weight:
        labels = target.where(factor != 0, 0).flatten()
        hard = F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels, reduction="none")
        losses = (1 - hard_weight) * losses + hard_weight * hard.view_as(losses)

    losses = factor * losses
    if reduction == "none":
        return losses
    if normalizer is None:
        normalizer = factor.abs().sum() if reduction == "mean" else 1
    return losses.sum() / normalizer


def _kl(log_first: Tensor, log_second: Tensor) -> Tensor:
    return F.kl_div(log_second, log_first, reduction="none", log_target=True).sum(-1)


class DistillationLossOp(SoftLossOp):
    function_name = "DistillationLossFunction"
    sizes = (dict(N=8, V=100), dict(N=512, V=16_000))

    def example(self, make: Maker, *sizes: int) -> Arguments:
        count, classes = sizes
        return dict(
            input=make.normal(count, classes),
            teacher=make.normal(count, classes),
            target=make.target(classes, count),
        )


_ROUTES = register(DistillationLossOp(distillation_loss, plain_distillation_loss))
