"""A student's rows beside a teacher's: the divergence between them, and its gradient.

q is the softmax of the student's transformed logits z, p that of the teacher's, and d is
`log q - log p`. Each *kind* of loss is a sum over the classes:

    kind           a class's part of the loss           its pull
    forward        B(p, q)                              q - p
    reverse        B(q, p)                              q * d
    mixed          beta B(p, m) + (1 - beta) B(q, m)    (1 - beta) q log(q / m)
    probabilities  -t log q                             -t

Here `m = beta p + (1 - beta) q`, and `B(p, q) = p log(p / q) - p + q`, which adds up to KL(p || q).
No B is negative, so nothing cancels in the sum when the student is close to the teacher. A class
with no probability in the first argument of B, or with t = 0, adds no logarithm.

The loss's derivative by z is `pull - q * sum(pull)` for every kind. That is a difference from a
mean, so it does not notice that the normalisers have been rounded. The loss does, by the square of
the *drift* `sum(q - p)`, which `losses_from` takes away.

A row's *summary* has eight numbers. The first four are the normalisers, which a scan finds. The
others are plain sums, so those of several shards of a row add up.
"""

from math import inf, nan
from typing import NamedTuple

import torch
from torch import Tensor

from fastctc._primitives import frame_runs, widen
from fastctc._primitives.tokens import TokenOptions, transform

# The same as in csrc/shared/tokens/divergence.h.
TOP = 0  # the largest z, and at least the lowest finite number
LOG_SUM = 1  # of exp(z - top)
TEACHER_TOP = 2  # zero for probabilities, as is the next
TEACHER_LOG_SUM = 3
LOSS = 4
DRIFT = 5
PULL = 6
PULL_BELOW = 7  # that of the classes below the top, from which a confident row's gradient follows
FIELDS = 8
KINDS = ("forward", "reverse", "mixed", "probabilities")


class DivergenceOptions(NamedTuple):
    """Both rows of logits are transformed as in `TokenOptions`. But probabilities become
    `t = (teacher_scale * teacher + floor) * class_weight`."""

    kind: str
    beta: float
    scale: float
    softcap: float
    teacher_scale: float
    teacher_softcap: float
    floor: float


class DivergenceRows(NamedTuple):
    x: Tensor  # (B, T, V)
    teacher: Tensor  # the same shape, with any strides and any dtype that x may have
    live: Tensor | None  # bool (N,): the rows that are read; None for all
    class_weight: Tensor | None  # real (V,), only for probabilities
    options: DivergenceOptions


class DivergenceProblem(NamedTuple):
    """A row that is not live gets zeros in the fields that a step fills."""

    rows: DivergenceRows
    summary: Tensor  # real (N, 8)
    with_scan: bool = True  # whether to fill the normalisers, which are otherwise there already
    with_sums: bool = True  # whether to fill the sums


class HardTerms(NamedTuple):
    """From `token_loss`, without smoothing, on logits that are `temperature` times z."""

    labels: Tensor
    terms: Tensor
    temperature: float
    hard_weight: float  # its gradient's part of the whole


class DivergenceGradient(NamedTuple):
    """`grad` is `factor` times the derivative by x of the loss plus `z_loss * logsumexp(z) ** 2`,
    mixed with that of a hard loss. It is zero where the factor is, or the row is not live.
    Otherwise a loss of NaN gives NaN."""

    rows: DivergenceRows
    summary: Tensor
    factor: Tensor  # real (N,)
    z_loss: float
    hard: HardTerms | None
    grad: Tensor  # shaped like x, or x itself


def losses_from(summary: Tensor, options: DivergenceOptions) -> Tensor:
    """`(N,)`, in a new tensor."""
    loss = summary[:, LOSS]
    if options.kind == "probabilities":
        return loss.clone(memory_format=torch.contiguous_format)
    curvature = options.beta * (1 - options.beta) if options.kind == "mixed" else 1
    drift = summary[:, DRIFT]
    return loss.addcmul(drift, drift, value=-curvature / 2).clamp_(min=0)


def divergence(problem: DivergenceProblem) -> None:
    rows = problem.rows
    batch, time, _ = rows.x.shape
    summaries = problem.summary.view(batch, time, FIELDS)
    for run in frame_runs(rows.x):
        summary = summaries[:, run]
        z, _, teacher = _transformed(rows, run)
        if problem.with_scan:
            summary[..., :LOSS] = 0
            summary[..., TOP:TEACHER_TOP] = _normalisers(z, summary.dtype)
            if rows.options.kind != "probabilities":
                summary[..., TEACHER_TOP:LOSS] = _normalisers(teacher, summary.dtype)
        if problem.with_sums:
            classes = _classes(z, teacher, summary, rows.options)
            below = classes.pull.where(classes.depth != 0, 0)
            parts = (classes.loss, classes.drift, classes.pull, below)
            summary[..., LOSS:] = torch.stack([part.sum(-1) for part in parts], -1)
    if rows.live is not None:
        filled = slice(TOP if problem.with_scan else LOSS, FIELDS if problem.with_sums else LOSS)
        problem.summary[:, filled].masked_fill_(~rows.live[:, None], 0)


def divergence_gradient(problem: DivergenceGradient) -> None:
    rows = problem.rows
    batch, time, _ = rows.x.shape
    factors = problem.factor if rows.live is None else problem.factor.where(rows.live, 0)
    for run in frame_runs(rows.x):
        summary = problem.summary.view(batch, time, FIELDS)[:, run]
        z, slope, teacher = _transformed(rows, run)
        classes = _classes(z, teacher, summary, rows.options)
        top, log_sum, _, _, loss, _, pull, pull_below = widen(summary).split(1, -1)
        pull = pull.where(~loss.isnan(), nan)

        by_z = classes.pull - classes.q * pull
        at_a_sure_top = (classes.depth == 0) & (log_sum < 0.5)
        by_z = by_z.where(~at_a_sure_top, -pull * (-log_sum).expm1() - pull_below)
        if problem.z_loss:
            by_z += 2 * problem.z_loss * (top + log_sum) * classes.q
        grad = slope * by_z
        if problem.hard is not None:
            grad = _mixed_with_hard(grad, classes.depth, slope, problem.hard, (batch, time), run)
        factor = factors.view(batch, time, 1)[:, run]
        problem.grad[:, run] = (factor * grad).where(factor != 0, 0)


class _Classes(NamedTuple):
    """Each has an entry for every class."""

    depth: Tensor  # top - z
    q: Tensor
    loss: Tensor
    drift: Tensor
    pull: Tensor


def _transformed(rows: DivergenceRows, run: slice) -> tuple[Tensor, Tensor, Tensor]:
    """z, dz/dx, and the teacher's logits or t."""
    options = rows.options
    z, slope = transform(widen(rows.x[:, run]), TokenOptions(options.scale, options.softcap, 0, 0))
    teacher = widen(rows.teacher[:, run])
    if options.kind == "probabilities":
        teacher = options.teacher_scale * teacher + options.floor
        return z, slope, teacher if rows.class_weight is None else teacher * rows.class_weight
    of_teacher = TokenOptions(options.teacher_scale, options.teacher_softcap, 0, 0)
    return z, slope, transform(teacher, of_teacher)[0]


def _normalisers(z: Tensor, dtype: torch.dtype) -> Tensor:
    top = z.amax(-1, keepdim=True).clamp(min=torch.finfo(dtype).min)
    terms = (z - top).exp()
    # The top's own term of 1 would swallow those of a confident row.
    rest = terms.where(z != top, 0).sum(-1, keepdim=True) + ((z == top).sum(-1, keepdim=True) - 1)
    return torch.cat([top, rest.log1p().where(top < inf, nan)], -1)


def _classes(z: Tensor, teacher: Tensor, summary: Tensor, options: DivergenceOptions) -> _Classes:
    top, log_sum, teacher_top, teacher_log_sum = summary[..., :LOSS].split(1, -1)
    depth = _depth(z, top)
    log_q = -depth - log_sum
    q = log_q.exp()
    if options.kind == "probabilities":
        return _Classes(depth, q, -_times(teacher, log_q), torch.zeros_like(q), -teacher)

    p = (-_depth(teacher, teacher_top) - teacher_log_sum).exp()
    ratio = (z - top - log_sum) - (teacher - teacher_top - teacher_log_sum)
    drift = (p * ratio.expm1()).where(ratio.abs() < 1, q - p)
    if options.kind == "forward":
        return _Classes(depth, q, _bregman(p, q, ratio), drift, drift)
    if options.kind == "reverse":
        return _Classes(depth, q, _bregman(q, p, -ratio), drift, _times(q, ratio))

    beta = options.beta
    mixture = beta * p + (1 - beta) * q
    over_p = _log_mixture(1 - beta, ratio)
    over_q = _log_mixture(beta, -ratio)
    loss = beta * _bregman(p, mixture, over_p) + (1 - beta) * _bregman(q, mixture, over_q)
    return _Classes(depth, q, loss, drift, (beta - 1) * q * over_q)


def _bregman(own: Tensor, other: Tensor, ratio: Tensor) -> Tensor:
    """B(own, other), with `ratio` for `log(other / own)`."""
    return (own * (ratio.expm1() - ratio)).where(ratio.abs() < 1, other - own - _times(own, ratio))


def _depth(z: Tensor, top: Tensor) -> Tensor:
    """Below a top that has been rounded, and which has to stay at depth zero."""
    return (top - z).where(z.to(top.dtype) != top, 0)


def _log_mixture(share: float, ratio: Tensor) -> Tensor:
    """`log(1 - share + share * exp(ratio))`, for a ratio that is bounded where it cannot matter."""
    return (share * ratio.nan_to_num(0, inf, -inf).clamp(max=80).expm1()).log1p()


def _times(probability: Tensor, logarithm: Tensor) -> Tensor:
    return (probability * logarithm).where(probability != 0, 0)


def _mixed_with_hard(
    grad: Tensor, depth: Tensor, slope: Tensor, hard: HardTerms, shape: tuple[int, int], run: slice
) -> Tensor:
    _, dense, _, at_label = widen(hard.terms.view(*shape, 4)[:, run]).split(1, -1)
    labels = hard.labels.view(*shape, 1)[:, run].clamp(min=0).long()
    of_hard = dense * (-hard.temperature * depth).exp() * hard.temperature * slope
    of_hard.scatter_(2, labels, at_label)
    mixed: Tensor = hard.hard_weight * of_hard
    if hard.hard_weight < 1:  # the divergence may be infinite
        mixed += (1 - hard.hard_weight) * grad
    return mixed
