"""CTC's primitives in plain PyTorch: the textbook recursion, in log space.

The 2L + 1 states of a target are its labels with a blank before, between and after them.
"""

from math import inf, nan

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc.backends.interface import Labels, column_count, result_dtype
from fastctc.reference.rows import counts, widen


def ctc_labels(
    x: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    weight: Tensor | None,
    blank: int,
    longest: int,
) -> Labels:
    batch, time, width = x.shape
    room = targets.shape[-1]
    sizes, frames = target_lengths.clamp(0, room), input_lengths.clamp(0, time)
    good = (sizes == target_lengths) & (sizes <= longest) & (frames == input_lengths)
    position = torch.arange(longest + 1, device=x.device)
    if targets.dim() == 1:
        ends = sizes.cumsum(0)
        good &= ends <= room
        targets = targets[((ends - sizes)[:, None] + position[:-1]).clamp(max=room - 1)]
    sequence = F.pad(targets[:, :longest], (1, 0), value=blank)
    sequence = sequence.where(position <= sizes[:, None], blank)
    good &= ((sequence >= 0) & (sequence < width)).all(1)
    masked = torch.zeros_like(good) if weight is None else weight == 0
    sequence = sequence.where((good & ~masked)[:, None], blank)

    ordered, order = sequence.sort(stable=True)
    first = order.gather(1, torch.searchsorted(ordered, sequence))  # where each label first appears
    places = ((first == position).cumsum(1) - 1).gather(1, first)
    columns = sequence.new_full((batch, column_count(width, longest)), -1)
    columns.scatter_(1, places, sequence)
    return Labels(
        frames.where(~masked, 0).int(),
        sizes.where(good, -1).where(~masked, 0).int(),
        columns.int(),
        places.int(),
    )


def ctc_lattice(
    x: Tensor, stats: Tensor | None, labels: Labels, need_posterior: bool
) -> tuple[Tensor, Tensor | None]:
    batch, time, _ = x.shape
    columns = labels.columns.where(labels.columns >= 0, labels.columns[:, :1]).long()
    log_y = widen(x.gather(2, columns[:, None].expand(-1, time, -1)))  # (B, T, U)
    if stats is not None:
        top, log_sum = stats[..., :1], stats[..., 1:]
        log_y = (log_y - top - log_sum).where(log_sum != -inf, -inf)
    live = counts(labels.frames, time)
    invalid = (~(log_y < inf) & live[..., None]).flatten(1).any(1) | (labels.sizes < 0)

    column = columns.new_zeros(batch, 2 * labels.places.shape[1] - 1)  # of each state
    column[:, 1::2] = labels.places[:, 1:]
    state = torch.arange(column.shape[1], device=x.device)
    last = 2 * labels.sizes[:, None]
    zero = log_y.new_zeros(column.shape)
    skip = zero.where(column != column.roll(2, 1), -inf)  # 0 where state s may follow s - 2

    # alpha is kept near zero and the rest goes to log_scale, for devices that have only float32.
    alpha, log_scale, alphas = zero.where(state == 0, -inf), zero[:, 0], []
    for t in range(time):
        arriving = alpha.logaddexp(_shift(alpha, 1)).logaddexp(_shift(alpha, 2) + skip)
        moved, peak = _centre((arriving + log_y[:, t].gather(1, column)).where(state <= last, -inf))
        alpha = moved.where(live[:, t, None], alpha)
        log_scale = log_scale + peak.where(live[:, t], 0)
        if need_posterior:
            alphas.append(alpha)
    ends = zero.where((state == last) | (state == last - 1), -inf)
    nll = (0 - (alpha + ends).logsumexp(1) - log_scale).where(~invalid, nan)
    if not need_posterior:
        return nll, None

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
    return nll, posterior.to(result_dtype(x)).contiguous()


def _shift(states: Tensor, by: int) -> Tensor:
    """Entry s of the result is entry s - by of `states`."""
    return F.pad(states, (2, 2), value=-inf).narrow(1, 2 - by, states.shape[1])


def _centre(states: Tensor) -> tuple[Tensor, Tensor]:
    peak = states.amax(1).nan_to_num(neginf=0)
    return states - peak[:, None], peak


def ctc_reduce(
    nll: Tensor,
    sizes: Tensor,
    weight: Tensor | None,
    normalizer: Tensor | None,
    reduction: str,
    zero_infinity: bool,
    real: torch.dtype,
) -> tuple[Tensor, Tensor]:
    weight = torch.ones_like(nll) if weight is None else widen(weight)
    divisor = weight.sum() if reduction == "mean" else nll.new_ones(())
    divisor = divisor if normalizer is None else widen(normalizer)
    scale = weight / divisor / (sizes.clamp(min=1) if reduction == "mean" else 1)
    rounded = nll.to(real)
    kept = (weight != 0) & (divisor != 0) & ~((rounded == inf) & zero_infinity)
    losses = (scale * nll).where(kept, 0)
    loss = losses if reduction == "none" else losses.sum()
    return loss.to(real), scale.where(rounded.isfinite(), nan).where(kept, 0).to(real)
