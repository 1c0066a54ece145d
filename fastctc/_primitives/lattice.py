"""The lattice primitive. Its reference is the textbook recursion, in log space, whose 2L + 1
states are a target's labels with a blank before, between and after them."""

import functools
from math import inf, isqrt, nan
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._primitives import frame_mask, result_dtype, widen
from fastctc._primitives.rows import row_stats
from fastctc._torch.memory import allocator

PLANES = 4  # kPlanes in csrc/shared/ctc/params.h
_WHOLE_BYTES = 256 << 20  # up to here, a GPU keeps every frame's states
_SEGMENTED_BYTES = 64 << 20  # beyond, what two segments and the posterior should fit in
_LEAST_SEGMENT = 64  # frames; launching a shorter one would take longer than sweeping it


class CtcLabels(NamedTuple):
    """Shapes have been checked, values not: a sample with a bad length or label gets NaN."""

    targets: Tensor  # int64 (B, S), or (S,) if concatenated
    input_lengths: Tensor  # int64 (B,)
    target_lengths: Tensor  # int64 (B,)
    sample_weight: Tensor | None  # real (B,)
    normalizer: Tensor | None  # real ()


class CtcOptions(NamedTuple):
    blank: int
    longest: int  # no valid target is longer; at most S
    reduction: str
    zero_infinity: bool


class CtcProblem(NamedTuple):
    x: Tensor
    labels: CtcLabels
    options: CtcOptions
    from_logits: bool
    need_grad: bool
    # The frames that a GPU sweeps at once. None leaves that to `segment_frames`.
    segment: int | None = None


class CtcResults(NamedTuple):
    """The loss, and what `row_gradient` needs. U is `min(V, longest + 1, T + 1)`."""

    # Real (B,) or ().
    loss: Tensor
    # Real (B,): the loss's derivative by each negative log-likelihood. Zero for a sample that is
    # masked or dropped, and otherwise NaN for one whose loss is not finite.
    scale: Tensor
    # int32 (B,): the frames that count: none for a masked sample or a divisor of zero, and all T
    # for a bad length.
    frames: Tensor
    # Real (B, T, 2), with from_logits: each row's maximum m (at least the lowest finite
    # number) and log(sum(exp(x - m))). Their sum would lose the digits of a small loss.
    stats: Tensor | None
    # int32 (B, U): the blank, the other distinct labels as they first appear, then -1. A target
    # longer than its frames has only the blank.
    columns: Tensor
    # Real (B, T, U), with need_grad: the posterior of each column, where scale is a number.
    posterior: Tensor | None


class ColumnsProblem(NamedTuple):
    """The first step of a `CtcProblem`, which needs no logits."""

    shape: tuple[int, ...]  # (B, T, V)
    labels: CtcLabels
    options: CtcOptions


class CtcColumns(NamedTuple):
    frames: Tensor  # as in CtcResults
    sizes: Tensor  # int32 (B,): target lengths; 0 for a masked sample, -1 for one with a bad value
    columns: Tensor  # as in CtcResults
    # int32 (B, PLANES, longest + 1). Plane 0 has the column of each of blank, label 0, label 1, ...
    # where the target fits its frames. The rest is the backend's own.
    places: Tensor


def max_columns(time: int, width: int, longest: int) -> int:
    sizes = (width, longest + 1, time + 1)
    if torch.SymInt not in map(type, sizes):
        return min(sizes)
    return functools.reduce(torch.sym_min, sizes)  # min() would make torch.compile pick a side


def segment_frames(problem: CtcProblem, columns: int) -> int:
    """How many frames a GPU sweeps at once: all of them, unless that takes too much memory."""
    if problem.segment is not None:
        return problem.segment
    batch, time, _ = problem.x.shape
    kept_slots = min(problem.options.longest, time) + 1 if problem.need_grad else 0
    frame_bytes = batch * (8 * columns + 32 * kept_slots)
    if frame_bytes * time > _WHOLE_BYTES:
        room = _SEGMENTED_BYTES - 4 * batch * time * columns
        frames = max(_LEAST_SEGMENT, isqrt(time), room // (2 * frame_bytes))
        if 2 * frames < time:  # two segments are held at a time
            return frames
    return time or 1


def empty_ctc_results(problem: CtcProblem) -> CtcResults:
    x = problem.x
    options = problem.options
    batch, time, classes = x.shape
    width = max_columns(time, classes, options.longest)
    new = allocator(x)
    real = result_dtype(x)
    loss = new((batch,), (1,), real) if options.reduction == "none" else new((), (), real)
    scale = new((batch,), (1,), real)
    frames = new((batch,), (1,), torch.int32)
    stats = new((batch, time, 2), (time * 2, 2, 1), real) if problem.from_logits else None
    columns = new((batch, width), (width, 1), torch.int32)
    posterior = None
    if problem.need_grad:
        posterior = new((batch, time, width), (time * width, width, 1), real)
    return CtcResults(loss, scale, frames, stats, columns, posterior)


def ctc_forward(problem: CtcProblem, out: CtcResults) -> bool:
    sizes, places = _labels(ColumnsProblem(problem.x.shape, problem.labels, problem.options), out)
    if out.stats is not None:
        row_stats(problem.x, out.stats)
    nll = _lattice(problem, out, sizes, places)
    _reduce(problem, out, nll, sizes)
    return False


def ctc_labels(problem: ColumnsProblem, out: CtcColumns) -> None:
    sizes, places = _labels(problem, out)
    out.sizes[:] = sizes
    out.places[:, 0] = places


def _labels(problem: ColumnsProblem, out: CtcResults | CtcColumns) -> tuple[Tensor, Tensor]:
    """Fills frames and columns, and returns the sizes and places of `CtcColumns`."""
    targets, input_lengths, target_lengths, weight, _ = problem.labels
    _, time, classes = problem.shape
    blank = problem.options.blank
    longest = problem.options.longest
    room = targets.shape[-1]

    sizes = target_lengths.clamp(0, longest)
    frames = input_lengths.where((input_lengths >= 0) & (input_lengths <= time), time)
    good = (sizes == target_lengths) & (frames == input_lengths)
    position = torch.arange(longest + 1, device=targets.device)
    if targets.dim() == 1:
        # One wrong length moves the labels of other samples, so it spoils them all.
        shares = target_lengths.clamp(0, room)
        good &= (shares == target_lengths).all() & (shares.sum() == room)
        starts = shares.cumsum(0) - shares
        targets = targets[(starts[:, None] + position[:-1]).clamp(max=room - 1)]
    sequence = F.pad(targets[:, :longest], (1, 0), value=blank)
    sequence = sequence.where(position <= sizes[:, None], blank)
    good &= ((sequence >= 0) & (sequence < classes)).all(1)
    masked = torch.zeros_like(good) if weight is None else weight == 0
    sequence = sequence.where((good & ~masked & (sizes <= frames))[:, None], blank)

    ordered, order = sequence.sort(stable=True)
    first = order.gather(1, torch.searchsorted(ordered, sequence))  # where each label first appears
    places = ((first == position).cumsum(1) - 1).gather(1, first)
    out.columns.fill_(-1).scatter_(1, places, sequence.int())
    out.frames.copy_(frames.where(~masked, 0))
    return sizes.where(good, -1).where(~masked, 0), places


def _lattice(problem: CtcProblem, out: CtcResults, sizes: Tensor, places: Tensor) -> Tensor:
    """Fills the posterior, and returns each sample's negative log-likelihood."""
    x = problem.x
    batch, time, _ = x.shape
    columns = out.columns.where(out.columns >= 0, problem.options.blank).long()
    log_y = widen(x.gather(2, columns[:, None].expand(-1, time, -1)))  # (B, T, U)
    if out.stats is not None:
        top, log_sum = out.stats.split(1, -1)
        log_y = (log_y - top - log_sum).where(log_sum != -inf, -inf)
    live = frame_mask(out.frames, time)
    invalid = (~(log_y < inf) & live[..., None]).flatten(1).any(1) | (sizes < 0)

    column = columns.new_zeros(batch, 2 * places.shape[1] - 1)  # of each state
    column[:, 1::2] = places[:, 1:]
    state = torch.arange(column.shape[1], device=x.device)
    last = 2 * sizes[:, None]
    zero = log_y.new_zeros(column.shape)
    skip = zero.where(column != column.roll(2, 1), -inf)  # 0 where state s may follow s - 2

    # alpha is kept near zero and the rest goes to log_scale, for devices that have only float32.
    alpha = zero.where(state == 0, -inf)
    log_scale = zero[:, 0]
    alphas = []
    for t in range(time):
        arriving = alpha.logaddexp(_shift(alpha, 1)).logaddexp(_shift(alpha, 2) + skip)
        moved, peak = _centre((arriving + log_y[:, t].gather(1, column)).where(state <= last, -inf))
        alpha = moved.where(live[:, t, None], alpha)
        log_scale = log_scale + peak.where(live[:, t], 0)
        if problem.need_grad:
            alphas.append(alpha)
    ends = zero.where((state == last) | (state == last - 1), -inf)
    nll = (0 - (alpha + ends).logsumexp(1) - log_scale).where(~invalid, nan)
    if out.posterior is None:
        return nll

    posterior = torch.zeros_like(log_y)
    sample = torch.arange(batch, device=x.device)[:, None]
    beta = ends  # of the frames after t
    for t in reversed(range(time)):
        # Unlike scatter_add_, index_put_ adds in a fixed order on a GPU.
        occupancy = (alphas.pop() + beta).softmax(1)
        posterior[:, t].index_put_((sample, column), occupancy, accumulate=True)
        here = beta + log_y[:, t].gather(1, column)
        moved, _ = _centre(here.logaddexp(_shift(here, -1)).logaddexp(_shift(here + skip, -2)))
        beta = moved.where(live[:, t, None], beta)
    out.posterior.copy_(posterior)
    return nll


def _shift(states: Tensor, by: int) -> Tensor:
    """Entry s of the result is entry s - by of `states`."""
    return F.pad(states, (2, 2), value=-inf).narrow(1, 2 - by, states.shape[1])


def _centre(states: Tensor) -> tuple[Tensor, Tensor]:
    peak = states.amax(1).nan_to_num(neginf=0)
    return states - peak[:, None], peak


def _reduce(problem: CtcProblem, out: CtcResults, nll: Tensor, sizes: Tensor) -> None:
    labels = problem.labels
    options = problem.options
    weight = torch.ones_like(nll) if labels.sample_weight is None else widen(labels.sample_weight)
    if labels.normalizer is not None:
        divisor = widen(labels.normalizer)
    elif options.reduction == "mean":
        divisor = weight.abs().sum()
    else:
        divisor = nll.new_ones(())
    scale = weight / divisor
    if options.reduction == "mean":
        scale = scale / sizes.clamp(min=1)
    rounded = nll.to(out.loss.dtype)
    kept = (weight != 0) & (divisor != 0) & ~((rounded == inf) & options.zero_infinity)
    losses = (scale * nll).where(kept, 0)
    out.loss.copy_(losses if options.reduction == "none" else losses.sum())
    out.scale.copy_(scale.where(rounded.isfinite(), nan).where(kept, 0))
    out.frames.masked_fill_(divisor == 0, 0)
