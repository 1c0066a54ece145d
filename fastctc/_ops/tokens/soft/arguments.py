"""The options and the tokens of the losses with soft targets."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastctc._core import checks
from fastctc._ops.tokens.arguments import (
    as_ignore_index,
    as_temperature,
    as_token_options,
    as_tokens,
    tempered,
)
from fastctc._primitives import result_dtype
from fastctc._primitives.divergence import DivergenceOptions
from fastctc._primitives.tokens import TokenOptions, Tokens

_NO_CLASS = -1  # the ignored label of a call that has no labels


class SoftLoss(NamedTuple):
    kind: str  # as in `DivergenceOptions`
    beta: float
    logits: TokenOptions  # without the temperature. Only probabilities have smoothing or a z-loss.
    teacher_scale: float
    teacher_softcap: float
    temperature: float
    has_target: bool  # if not, every token's label is 0
    hard_weight: float
    ignore_index: int
    reduction: str

    def divergence(self, classes: int) -> DivergenceOptions:
        scale, softcap, smoothing, _ = tempered(self.logits, self.temperature)
        return DivergenceOptions(
            kind=self.kind,
            beta=self.beta,
            scale=scale,
            softcap=softcap,
            teacher_scale=(1 - smoothing) * self.teacher_scale / self.temperature,
            teacher_softcap=self.teacher_softcap / self.temperature,
            floor=smoothing / classes,
        )


def of_probabilities(
    logits: TokenOptions, ignore_index: int, reduction: str, return_stats: bool
) -> SoftLoss:
    if return_stats:
        raise ValueError("return_stats needs class indices, but target holds probabilities")
    if ignore_index >= 0:
        raise ValueError(
            f"ignore_index is {ignore_index}, but target holds probabilities: pass a mask instead"
        )
    return SoftLoss(
        kind="probabilities",
        beta=0.0,
        logits=logits,
        teacher_scale=1.0,
        teacher_softcap=0.0,
        temperature=1.0,
        has_target=False,
        hard_weight=0.0,
        ignore_index=_NO_CLASS,
        reduction=reduction,
    )


@checks.remembered
def of_distillation(
    beta: float,
    temperature: float,
    has_target: bool,
    hard_weight: float,
    ignore_index: int | None,
    reduction: str,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
) -> SoftLoss:
    beta = _as_share("beta", beta)
    hard_weight = _as_share("hard_weight", hard_weight)
    if hard_weight and not has_target:
        raise ValueError(f"hard_weight is {hard_weight}, which needs a target")
    logits = as_token_options(logit_scale, softcap, 0.0, 0.0)
    teacher = as_token_options(teacher_logit_scale, teacher_softcap, 0.0, 0.0, prefix="teacher_")
    ignore_index = as_ignore_index(ignore_index)
    return SoftLoss(
        kind="forward" if beta == 0 else "reverse" if beta == 1 else "mixed",
        beta=beta,
        logits=logits,
        teacher_scale=teacher.scale,
        teacher_softcap=teacher.softcap,
        temperature=as_temperature(temperature, logits, teacher),
        has_target=has_target,
        hard_weight=hard_weight,
        ignore_index=ignore_index if has_target else _NO_CLASS,
        reduction=checks.as_reduction(reduction),
    )


def as_soft_tokens(
    target: Tensor | None,
    weight: Tensor | None,
    token_weight: Tensor | None,
    mask: Tensor | None,
    like: Tensor,
    shape: tuple[int, ...],
    classes: int,
) -> Tokens:
    """`shape` is that of the tokens."""
    if target is None:
        target = like.new_zeros(shape, dtype=torch.int64)
    elif checks.require_tensor("target", target).shape != shape:
        raise ValueError(
            f"target must have a label for each token, shape {shape}, not {tuple(target.shape)}"
        )
    return as_tokens(target, weight, token_weight, mask, like, classes)


def as_teacher(name: str, value: object, like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Logits or probabilities of this shape, as a constant that the kernels for `like` can read."""
    teacher = checks.require_floats(name, value)
    if teacher.shape != shape:
        raise ValueError(
            f"{name} must have the shape of the student's logits, {tuple(shape)}, not "
            f"{tuple(teacher.shape)}"
        )
    if teacher.device != like.device:
        raise ValueError(f"{name} is on {teacher.device}, but input on {like.device}")
    teacher = teacher.detach()
    return teacher.to(result_dtype(like)) if teacher.dtype is torch.float64 else teacher


def as_probabilities(target: Tensor, like: Tensor) -> Tensor:
    """Like labels, they are moved to the device of `like`, if they have values to move."""
    if not target.is_meta:
        target = target.to(like.device)
    return as_teacher("target", target, like, target.shape)


def _as_share(name: str, value: float) -> float:
    share = checks.as_number(name, value)
    if not 0 <= share <= 1:
        raise ValueError(f"{name} must be between 0 and 1, not {value}")
    return share
