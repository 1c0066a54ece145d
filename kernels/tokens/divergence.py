"""A student's rows beside a teacher's. divergence_arithmetic.py has each class's formulas.

Forward reads both rows to scan them, and then again for the sums. The gradient reads both and
writes one. Each of these three passes takes two exponentials for a class, and the mixed kind adds a
third and a logarithm to the last two. A row that is not live is never read.

A kernel takes the options' numbers as one plain tuple, `numbers`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastctc._primitives import divergence as primitive
from fastctc._primitives.divergence import DivergenceGradient, DivergenceProblem, DivergenceRows
from fastctc.kernels.common.launch import Settings, launch
from fastctc.kernels.common.row_math import exp, log1p, transform
from fastctc.kernels.common.row_scan import rest_of, scan
from fastctc.kernels.common.row_tools import (
    VARYING,
    aligned,
    by_pack,
    cut,
    in_step,
    locate,
    read,
    row_sum,
    tiling,
    weights_at,
)
from fastctc.kernels.tokens.divergence_arithmetic import Parts, expm1, parts_of, times

_TOP = tl.constexpr(primitive.TOP)
_LOG_SUM = tl.constexpr(primitive.LOG_SUM)
_TEACHER_TOP = tl.constexpr(primitive.TEACHER_TOP)
_TEACHER_LOG_SUM = tl.constexpr(primitive.TEACHER_LOG_SUM)
_LOSS = tl.constexpr(primitive.LOSS)
_PULL = tl.constexpr(primitive.PULL)
_PULL_BELOW = tl.constexpr(primitive.PULL_BELOW)
_FIELDS = tl.constexpr(primitive.FIELDS)
_VARYING = [*VARYING, "teacher_b", "teacher_t"]
_BY_TOKEN = ["live", "summary", "factor", "labels", "terms"]  # as in arithmetic.py
_TILE = 2048  # elements, of which each takes a dozen registers


class _Normalisers(NamedTuple):
    top: tl.tensor
    log_sum: tl.tensor
    teacher_top: tl.tensor
    teacher_log_sum: tl.tensor


class _Classes(NamedTuple):
    below_top: tl.tensor  # z - top
    slope: tl.tensor
    q: tl.tensor
    parts: Parts


@triton.jit
def _is_live(live: tl.tensor, row: tl.tensor, exists: tl.tensor) -> tl.tensor:
    if live is not None:
        exists &= tl.load(live + row, mask=exists, other=0) != 0
    return exists


@triton.jit
def _normalisers(fields: tl.tensor, is_live: tl.tensor) -> _Normalisers:
    return _Normalisers(
        tl.load(fields + _TOP, mask=is_live, other=0.0),
        tl.load(fields + _LOG_SUM, mask=is_live, other=0.0),
        tl.load(fields + _TEACHER_TOP, mask=is_live, other=0.0),
        tl.load(fields + _TEACHER_LOG_SUM, mask=is_live, other=0.0),
    )


@triton.jit
def _classes(
    x: tl.tensor,
    teacher: tl.tensor,
    class_weight: tl.tensor,
    classes: tl.tensor,
    present: tl.tensor,
    normalisers: _Normalisers,
    numbers: tl.tuple,
    KIND: tl.constexpr,
    CAPPED: tl.constexpr,
    TEACHER_CAPPED: tl.constexpr,
) -> _Classes:
    """From the addresses of some classes in both rows."""
    scale, softcap, teacher_scale, teacher_softcap, floor, beta, one_minus_beta = numbers
    top, log_sum, teacher_top, teacher_log_sum = normalisers
    own = read(x, present)
    other = read(teacher, present)
    z, slope = transform(own, scale, softcap, True, CAPPED, present)
    below_top = z - top
    q = exp(below_top) * exp(-log_sum)

    if KIND == "probabilities":
        target = (other * teacher_scale + floor) * weights_at(class_weight, classes, present)
        target = tl.where(present, target, 0.0)
        parts = Parts(times(target, log_sum - below_top), tl.zeros_like(q), -target)
    else:
        y = transform(other, teacher_scale, teacher_softcap, True, TEACHER_CAPPED, present)[0]
        p = exp(y - teacher_top) * exp(-teacher_log_sum)
        # The difference between two close logits is exact, which that of their depths is not.
        log_sum_gap = log_sum - teacher_log_sum
        offset = (top - teacher_top) + log_sum_gap
        is_close = tl.abs(offset) < 1
        if CAPPED or TEACHER_CAPPED:
            gap = z - y
        else:
            gap = (own - other) * scale
            is_close &= scale == teacher_scale
        ratio = tl.where(is_close, gap - offset, (below_top - (y - teacher_top)) - log_sum_gap)
        parts = parts_of(q, p, ratio, beta, one_minus_beta, KIND)
    return _Classes(below_top, slope, q, parts)


@triton.jit
def _summands(classes: _Classes) -> tl.tuple:
    """In the order of the summary's fields."""
    loss, drift, pull = classes.parts
    return loss, drift, pull, tl.where(classes.below_top == 0, 0.0, pull)


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=_BY_TOKEN[:2])
def _divergence_kernel(
    x: tl.tensor,
    teacher: tl.tensor,
    live: tl.tensor,
    class_weight: tl.tensor,
    numbers: tl.tuple,
    batch: tl.tensor,
    time: tl.tensor,
    width: tl.tensor,
    stride_b: tl.tensor,
    stride_t: tl.tensor,
    stride_v: tl.tensor,
    teacher_b: tl.tensor,
    teacher_t: tl.tensor,
    teacher_v: tl.tensor,
    summary: tl.tensor,
    KIND: tl.constexpr,
    CAPPED: tl.constexpr,
    TEACHER_CAPPED: tl.constexpr,
    WITH_SCAN: tl.constexpr,
    WITH_SUMS: tl.constexpr,
    CONTIGUOUS: tl.constexpr,
    TEACHER_CONTIGUOUS: tl.constexpr,
    IN_STEP: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, b, t = locate(time, ROWS)
    exists = b < batch
    is_live = _is_live(live, row, exists)
    start = b * stride_b + t * stride_t
    teacher_start = b * teacher_b + t * teacher_t
    fields = summary + row * _FIELDS

    if WITH_SCAN:
        scale, softcap, teacher_scale, teacher_softcap = numbers[:4]
        sums = scan(
            x, start, stride_v, width, is_live, CONTIGUOUS, BLOCK, scale, softcap, True, CAPPED
        )
        top = tl.where(is_live, sums.top, 0.0)
        log_sum = tl.where(is_live, log1p(rest_of(sums)), 0.0)
        teacher_top = tl.zeros_like(top)
        teacher_log_sum = tl.zeros_like(top)
        if KIND != "probabilities":
            sums = scan(
                teacher, teacher_start, teacher_v, width, is_live, TEACHER_CONTIGUOUS, BLOCK,
                teacher_scale, teacher_softcap, True, TEACHER_CAPPED,
            )  # fmt: skip
            teacher_top = tl.where(is_live, sums.top, 0.0)
            teacher_log_sum = tl.where(is_live, log1p(rest_of(sums)), 0.0)
        normalisers = _Normalisers(top, log_sum, teacher_top, teacher_log_sum)
        for field in tl.static_range(_LOSS):
            tl.store(fields + field, normalisers[field], mask=exists)
    else:
        normalisers = _normalisers(fields, is_live)

    if WITH_SUMS:
        head, body, edge, on_edge = cut(start if CONTIGUOUS else start * 0, width)
        x_body = x + aligned(start + head.to(tl.int64) * stride_v, CONTIGUOUS)
        teacher_body = teacher + aligned(teacher_start + head.to(tl.int64) * teacher_v, IN_STEP)
        body = tl.where(is_live, body // 8, 0) * 8
        loss = tl.zeros((ROWS, BLOCK // 8), tl.float32)
        drift = tl.zeros_like(loss)
        pull = tl.zeros_like(loss)
        pull_below = tl.zeros_like(loss)
        for first in range(0, tl.max(body) if ROWS == 1 else width, BLOCK):
            v = first + tl.arange(0, BLOCK)[None, :]
            classes = _classes(
                x_body + v.to(tl.int64) * stride_v, teacher_body + v.to(tl.int64) * teacher_v,
                class_weight, head + v, v < body, normalisers, numbers, KIND, CAPPED,
                TEACHER_CAPPED,
            )  # fmt: skip
            summands = _summands(classes)
            loss += tl.sum(by_pack(summands[0]), 2)
            drift += tl.sum(by_pack(summands[1]), 2)
            pull += tl.sum(by_pack(summands[2]), 2)
            pull_below += tl.sum(by_pack(summands[3]), 2)

        ends = _classes(
            x + start + edge * stride_v, teacher + teacher_start + edge * teacher_v, class_weight,
            edge, on_edge & is_live, normalisers, numbers, KIND, CAPPED, TEACHER_CAPPED,
        )  # fmt: skip
        of_body = (loss, drift, pull, pull_below)
        of_ends = _summands(ends)
        for field in tl.static_range(_FIELDS - _LOSS):
            total = row_sum(of_body[field]) + row_sum(of_ends[field])
            tl.store(fields + _LOSS + field, total, mask=exists)


class _Row(NamedTuple):
    """What a row's gradient takes, beside its classes."""

    factor: tl.tensor
    level: tl.tensor  # the factor of -q
    sure_top: tl.tensor  # zero if the top has most of the probability, and otherwise NaN
    at_sure_top: tl.tensor
    # Of a hard loss:
    label: tl.tensor
    dense: tl.tensor
    at_label: tl.tensor


@triton.jit
def _gradient(classes: _Classes, at: tl.tensor, row: _Row, hard: tl.tuple) -> tl.tensor:
    by_z = classes.parts.pull - classes.q * row.level
    grad = tl.where(classes.below_top == row.sure_top, row.at_sure_top, by_z) * classes.slope
    if hard is not None:
        temperature, hard_weight = hard
        of_hard = exp(classes.below_top * temperature) * (row.dense * temperature) * classes.slope
        of_hard = tl.where(at == row.label, row.at_label, of_hard)
        grad = tl.where(hard_weight == 1, 0.0, (1 - hard_weight) * grad) + hard_weight * of_hard
    return tl.where(row.factor != 0, row.factor * grad, 0.0)


@triton.jit(
    do_not_specialize=[*_VARYING, "grad_b", "grad_t"], do_not_specialize_on_alignment=_BY_TOKEN
)
def _divergence_gradient_kernel(
    x: tl.tensor,
    teacher: tl.tensor,
    live: tl.tensor,
    class_weight: tl.tensor,
    numbers: tl.tuple,
    batch: tl.tensor,
    time: tl.tensor,
    width: tl.tensor,
    stride_b: tl.tensor,
    stride_t: tl.tensor,
    stride_v: tl.tensor,
    teacher_b: tl.tensor,
    teacher_t: tl.tensor,
    teacher_v: tl.tensor,
    summary: tl.tensor,
    factor: tl.tensor,
    z_loss: tl.tensor,
    labels: tl.tensor,
    terms: tl.tensor,
    hard: tl.tuple,
    grad: tl.tensor,
    grad_b: tl.tensor,
    grad_t: tl.tensor,
    grad_v: tl.tensor,
    KIND: tl.constexpr,
    CAPPED: tl.constexpr,
    TEACHER_CAPPED: tl.constexpr,
    IN_STEP: tl.constexpr,
    TEACHER_IN_STEP: tl.constexpr,
    GRAD_CONTIGUOUS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, b, t = locate(time, ROWS)
    exists = b < batch
    own_factor = tl.load(factor + token, mask=_is_live(live, token, exists), other=0.0)
    is_live = own_factor != 0
    fields = summary + token * _FIELDS
    normalisers = _normalisers(fields, is_live)
    penalty = tl.where(z_loss == 0, 0.0, 2 * z_loss * (normalisers.top + normalisers.log_sum))
    level = tl.load(fields + _PULL, mask=is_live, other=0.0) - penalty
    loss = tl.load(fields + _LOSS, mask=is_live, other=0.0)
    level = tl.where(loss == loss, level, float("nan"))
    pull_below = tl.load(fields + _PULL_BELOW, mask=is_live, other=0.0)
    # At a top that has most of the probability, pull - q * level would cancel.
    sure_top = tl.where(normalisers.log_sum < 0.5, 0.0, float("nan"))
    at_sure_top = penalty - level * expm1(-normalisers.log_sum) - pull_below
    label = -1 if hard is None else tl.load(labels + token, mask=is_live, other=-1)
    dense = 0.0 if hard is None else tl.load(terms + 4 * token + 1, mask=is_live, other=0.0)
    at_label = 0.0 if hard is None else tl.load(terms + 4 * token + 3, mask=is_live, other=0.0)
    row = _Row(own_factor, level, sure_top, at_sure_top, label, dense, at_label)

    start = b * stride_b + t * stride_t
    teacher_start = b * teacher_b + t * teacher_t
    sink = b * grad_b + t * grad_t
    head, body, edge, on_edge = cut(sink, width)
    x_body = x + aligned(start + head.to(tl.int64) * stride_v, IN_STEP)
    teacher_body = teacher + aligned(teacher_start + head.to(tl.int64) * teacher_v, TEACHER_IN_STEP)
    grad_body = grad + aligned(sink + head.to(tl.int64) * grad_v, GRAD_CONTIGUOUS)
    for first in range(0, width, BLOCK):
        v = first + tl.arange(0, BLOCK)[None, :]
        classes = _classes(
            x_body + v.to(tl.int64) * stride_v, teacher_body + v.to(tl.int64) * teacher_v,
            class_weight, head + v, is_live & (v < body), normalisers, numbers, KIND, CAPPED,
            TEACHER_CAPPED,
        )  # fmt: skip
        block = _gradient(classes, head + v, row, hard)
        tl.store(grad_body + v.to(tl.int64) * grad_v, block, mask=exists & (v < body))

    ends = _classes(
        x + start + edge * stride_v, teacher + teacher_start + edge * teacher_v, class_weight, edge,
        is_live & on_edge, normalisers, numbers, KIND, CAPPED, TEACHER_CAPPED,
    )  # fmt: skip
    of_ends = _gradient(ends, edge, row, hard)
    # grad may be x, and the edges' tile is so small that several threads read each element.
    tl.debug_barrier()
    tl.store(grad + sink + edge * grad_v, of_ends, mask=exists & on_edge)


def _described(rows: DivergenceRows) -> tuple[object, ...]:
    """The arguments that both kernels start with."""
    options = rows.options
    transforms = (options.scale, options.softcap, options.teacher_scale, options.teacher_softcap)
    numbers = tuple(map(float, (*transforms, options.floor, options.beta, 1 - options.beta)))
    tensors = (rows.x, rows.teacher, rows.live, rows.class_weight)
    return *tensors, numbers, *rows.x.shape, *rows.x.stride(), *rows.teacher.stride()


def _grid_and_settings(rows: DivergenceRows) -> tuple[tuple[int], Settings]:
    batch, time, width = rows.x.shape
    grid, tile = tiling(batch, time, width, _TILE)
    return grid, {
        "KIND": rows.options.kind,
        "CAPPED": rows.options.softcap != 0,
        "TEACHER_CAPPED": rows.options.teacher_softcap != 0,
        "maxnreg": 255,  # or ptxas spills, to fit one more program on an SM
        **tile,
    }


def divergence(problem: DivergenceProblem) -> None:
    rows = problem.rows
    grid, settings = _grid_and_settings(rows)
    launch(
        _divergence_kernel,
        grid,
        *_described(rows),
        problem.summary,
        WITH_SCAN=problem.with_scan,
        WITH_SUMS=problem.with_sums,
        CONTIGUOUS=rows.x.stride(2) == 1,
        TEACHER_CONTIGUOUS=rows.teacher.stride(2) == 1,
        IN_STEP=in_step(rows.teacher, rows.x),
        **settings,
    )


def divergence_gradient(problem: DivergenceGradient) -> None:
    rows, summary, factor, z_loss, hard, grad = problem
    grid, settings = _grid_and_settings(rows)
    of_hard: tuple[object, ...] = (None, None, None)
    if hard is not None:
        of_hard = (hard.labels, hard.terms, (float(hard.temperature), float(hard.hard_weight)))
    launch(
        _divergence_gradient_kernel,
        grid,
        *_described(rows),
        summary,
        factor,
        float(z_loss),
        *of_hard,
        grad,
        *grad.stride(),
        IN_STEP=in_step(rows.x, grad),
        TEACHER_IN_STEP=in_step(rows.teacher, grad),
        GRAD_CONTIGUOUS=grad.stride(2) == 1,
        **settings,
    )
