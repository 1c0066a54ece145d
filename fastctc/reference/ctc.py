"""CTC's primitives in plain PyTorch: the textbook recursion, in log space.

The 2L + 1 states of a target are its labels with a blank before, between and after them.
"""

from math import inf, nan

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc.backends.interface import CtcColumns, CtcProblem, CtcResults, empty_ctc_columns
from fastctc.reference.rows import counts, row_stats, widen


def ctc_forward(p: CtcProblem, out: CtcResults) -> bool:
    sizes, places = _labels(p, out)
    if p.from_logits:
        row_stats(p.x, out.stats)
    _reduce(p, out, _lattice(p, out, sizes, places), sizes)
    return False


def ctc_columns(p: CtcProblem) -> tuple[CtcColumns, bool]:
    out = empty_ctc_columns(p, planes=1)
    sizes, places = _labels(p, out)
    out.sizes.copy_(sizes)
    out.places[:, 0] = places
    return out, False


def _labels(p: CtcProblem, out: CtcResults | CtcColumns) -> tuple[Tensor, Tensor]:
    """Fills frames and columns. Returns the target lengths (0 if masked, -1 with a bad value), and
    the column of each of blank, label 0, label 1, ..."""
    x, targets, input_lengths, target_lengths, weight, _, blank, longest = p[:8]
    _, time, width = x.shape
    room = targets.shape[-1]
    sizes = target_lengths.clamp(0, longest)
    frames = input_lengths.where((input_lengths >= 0) & (input_lengths <= time), time)
    good = (sizes == target_lengths) & (frames == input_lengths)
    position = torch.arange(longest + 1, device=x.device)
    if targets.dim() == 1:
        # One wrong length moves the labels of other samples, so it spoils them all.
        shares = target_lengths.clamp(0, room)
        good &= (shares == target_lengths).all() & (shares.sum() == room)
        starts = shares.cumsum(0) - shares
        targets = targets[(starts[:, None] + position[:-1]).clamp(max=room - 1)]
    sequence = F.pad(targets[:, :longest], (1, 0), value=blank)
    sequence = sequence.where(position <= sizes[:, None], blank)
    good &= ((sequence >= 0) & (sequence < width)).all(1)
    masked = torch.zeros_like(good) if weight is None else weight == 0
    sequence = sequence.where((good & ~masked & (sizes <= frames))[:, None], blank)

    ordered, order = sequence.sort(stable=True)
    first = order.gather(1, torch.searchsorted(ordered, sequence))  # where each label first appears
    places = ((first == position).cumsum(1) - 1).gather(1, first)
    out.columns.fill_(-1).scatter_(1, places, sequence.int())
    out.frames.copy_(frames.where(~masked, 0))
    return sizes.where(good, -1).where(~masked, 0), places


def _lattice(p: CtcProblem, out: CtcResults, sizes: Tensor, places: Tensor) -> Tensor:
    """Fills the posterior, and returns each sample's negative log-likelihood."""
    x = p.x
    batch, time, _ = x.shape
    columns = out.columns.where(out.columns >= 0, p.blank).long()
    log_y = widen(x.gather(2, columns[:, None].expand(-1, time, -1)))  # (B, T, U)
    if p.from_logits:
        top, log_sum = out.stats[..., :1], out.stats[..., 1:]
        log_y = (log_y - top - log_sum).where(log_sum != -inf, -inf)
    live = counts(out.frames, time)
    invalid = (~(log_y < inf) & live[..., None]).flatten(1).any(1) | (sizes < 0)

    column = columns.new_zeros(batch, 2 * places.shape[1] - 1)  # of each state
    column[:, 1::2] = places[:, 1:]
    state = torch.arange(column.shape[1], device=x.device)
    last = 2 * sizes[:, None]
    zero = log_y.new_zeros(column.shape)
    skip = zero.where(column != column.roll(2, 1), -inf)  # 0 where state s may follow s - 2

    # alpha is kept near zero and the rest goes to log_scale, for devices that have only float32.
    alpha, log_scale, alphas = zero.where(state == 0, -inf), zero[:, 0], []
    for t in range(time):
        arriving = alpha.logaddexp(_shift(alpha, 1)).logaddexp(_shift(alpha, 2) + skip)
        moved, peak = _centre((arriving + log_y[:, t].gather(1, column)).where(state <= last, -inf))
        alpha = moved.where(live[:, t, None], alpha)
        log_scale = log_scale + peak.where(live[:, t], 0)
        if p.need_grad:
            alphas.append(alpha)
    ends = zero.where((state == last) | (state == last - 1), -inf)
    nll = (0 - (alpha + ends).logsumexp(1) - log_scale).where(~invalid, nan)
    if not p.need_grad:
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


def _reduce(p: CtcProblem, out: CtcResults, nll: Tensor, sizes: Tensor) -> None:
    mean = p.reduction == "mean"
    weight = torch.ones_like(nll) if p.weight is None else widen(p.weight)
    divisor = weight.sum() if mean else nll.new_ones(())
    divisor = divisor if p.normalizer is None else widen(p.normalizer)
    scale = weight / divisor / (sizes.clamp(min=1) if mean else 1)
    rounded = nll.to(out.loss.dtype)
    kept = (weight != 0) & (divisor != 0) & ~((rounded == inf) & p.zero_infinity)
    losses = (scale * nll).where(kept, 0)
    out.loss.copy_(losses if p.reduction == "none" else losses.sum())
    out.scale.copy_(scale.where(rounded.isfinite(), nan).where(kept, 0))
