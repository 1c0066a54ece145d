"""The transducer's lattice: the sum over all paths through the cells, from their scores.

Every backend computes it in float64, from the softmax on. Long inputs then keep their digits, and
so does a loss near zero, which is the little that many uncertain cells fail to add up to.
"""

from math import inf, nan
from typing import NamedTuple

import torch
from torch import Tensor

from fastctc._primitives import frame_mask, widen
from fastctc._primitives.cells import BLANK, LABEL, REST, TOKEN_FIELDS, TOP, Transcripts


class ArcOptions(NamedTuple):
    """Without durations, a blank takes one frame and a label none. With them, either takes any of
    the durations, but a blank at least one frame. A label must land before the sample's last frame
    is over. A path starts in cell (0, 0), and ends where all frames and labels are used up."""

    blank: int
    durations: tuple[int, ...]  # distinct, and at most MAX_DURATIONS
    from_logits: bool  # if not, the scores are log-probabilities, and no softmax is taken
    sigma: float  # is taken from every arc's log-probability
    delay_penalty: float  # times `(frames - 1) / 2 - t`, is added to that of a label's arc
    fastemit_lambda: float  # 1 + this multiplies the gradient through the labels' probabilities


class TransducerProblem(NamedTuple):
    scores: Tensor  # real (B, T, S, 4 + D), as cells.py describes them
    transcripts: Transcripts
    options: ArcOptions


class TransducerResults(NamedTuple):
    """A backend may give zero for a share or a term whose size is below 1e-30."""

    # Real (B,): the negative log of the sum over paths. It is NaN if a cell that counts has a score
    # of NaN or +inf. Tokens or durations that are all -inf have no probability.
    nll: Tensor
    # Real (B, T, S), and zero so far: the share of that sum whose paths pass through each cell. It
    # stays zero for a sample whose nll is not finite.
    shares: Tensor | None
    # The scores' own tensor, which then gets the terms of the nll's gradient, or None. They are
    # undefined for a sample whose nll is not finite.
    terms: Tensor | None


class _Arc(NamedTuple):
    """One way to leave a cell."""

    frames: int
    labels: int  # 0 for the blank, 1 for the label
    duration: int | None  # which of the durations it takes
    score: Tensor  # (B, T, S); -inf where it is not allowed


class _Softmax(NamedTuple):
    """Log-probabilities, of shape `(B, T, S)` or `(B, T, S, D)`."""

    blank: Tensor
    label: Tensor
    top: Tensor  # that of the likeliest other token
    durations: Tensor


def transducer_lattice(problem: TransducerProblem, out: TransducerResults) -> None:
    scores, transcripts, options = problem
    batch, time, states, _ = scores.shape
    counts = transcripts.counting(time)
    is_spoilt = (counts & ~(scores < inf).all(3)).flatten(1).any(1)
    counts &= ~is_spoilt[:, None, None]
    is_label = frame_mask(transcripts.sizes, states)[:, None]
    is_blank = is_label & (transcripts.labels == options.blank)[:, None]
    softmax = _softmax(widen(scores), is_blank, options.from_logits)
    arcs = _arcs(softmax, counts, is_label, transcripts.frames, options)

    # Both have a row and a column more than there are cells, for arcs to land in.
    beta = softmax.blank.new_full((batch, time + 1, states + 1), -inf)
    sample = torch.arange(batch, device=scores.device)
    beta[sample, transcripts.frames, transcripts.sizes] = 0
    _sweep_backward(beta, arcs)
    total = beta[:, 0, 0]
    out.nll.copy_((0 - total).where(~is_spoilt, nan))
    if out.shares is None and out.terms is None:
        return

    alpha = torch.full_like(beta, -inf)
    alpha[:, 0, 0] = (0 - total).where(out.nll.isfinite(), -inf)
    _sweep_forward(alpha, arcs)
    frame = torch.arange(time, device=scores.device)[:, None]
    state = torch.arange(states, device=scores.device)
    taken = [
        (alpha[:, :time, :states] + arc.score + beta[_landing(arc, frame, state)]).exp()
        for arc in arcs
    ]
    if out.shares is not None:
        out.shares.copy_(torch.stack(taken).sum(0))
    if out.terms is not None:
        terms = _terms(softmax, arcs, taken, is_blank, options)
        terms[..., TOP] = scores[..., TOP]
        out.terms.copy_(terms)


def _softmax(scores: Tensor, is_blank: Tensor, from_logits: bool) -> _Softmax:
    """`is_blank` says where the label is the blank, which must not count twice."""
    blank = scores[..., BLANK]
    label = scores[..., LABEL]
    top = scores[..., TOP]
    durations = scores[..., TOKEN_FIELDS:]
    if not from_logits:
        return _Softmax(blank, label, top, durations)
    highest = blank.maximum(label).maximum(top)
    total = (blank - highest).exp() + (label - highest).exp().where(~is_blank, 0)
    total += scores[..., REST] * (top - highest).exp()
    log_total = total.log().where(total > 0, inf)
    durations = durations.log_softmax(3).where(durations > -inf, -inf)
    blank, label, top = (x - highest - log_total for x in (blank, label, top))
    return _Softmax(blank, label, top, durations)


def _arcs(
    softmax: _Softmax, counts: Tensor, is_label: Tensor, frames: Tensor, options: ArcOptions
) -> list[_Arc]:
    frames = frames[:, None, None].to(softmax.blank.dtype)
    frame = torch.arange(counts.shape[1], device=counts.device)[:, None]
    blank = softmax.blank - options.sigma
    label = softmax.label - options.sigma + options.delay_penalty * ((frames - 1) / 2 - frame)

    arcs = [] if options.durations else [_Arc(1, 0, None, blank), _Arc(0, 1, None, label)]
    for index, duration in enumerate(options.durations):
        if duration > 0:
            arcs.append(_Arc(duration, 0, index, blank + softmax.durations[..., index]))
        arcs.append(_Arc(duration, 1, index, label + softmax.durations[..., index]))

    def restricted(arc: _Arc) -> _Arc:
        is_allowed = counts & (frame + arc.frames + arc.labels <= frames)
        if arc.labels:
            is_allowed &= is_label
        return arc._replace(score=arc.score.where(is_allowed, -inf))

    return [restricted(arc) for arc in arcs]


def _diagonals(score: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The frames and states of the cells with each t + u. No arc stays within one diagonal."""
    _, time, states = score.shape
    diagonals = []
    for steps in range(time + states - 1 if time else 0):
        state = torch.arange(max(0, steps - time + 1), min(steps + 1, states), device=score.device)
        diagonals.append((steps - state, state))
    return diagonals


def _landing(arc: _Arc, frame: Tensor, state: Tensor) -> tuple[slice, Tensor, Tensor]:
    """Where the arc leads. One that would leave the array is not allowed, so any place will do."""
    time = arc.score.shape[1]
    return slice(None), (frame + arc.frames).clamp(max=time), state + arc.labels


def _sweep_forward(alpha: Tensor, arcs: list[_Arc]) -> None:
    for frame, state in _diagonals(arcs[0].score):
        for arc in arcs:
            landing = _landing(arc, frame, state)
            arriving = alpha[:, frame, state] + arc.score[:, frame, state]
            alpha[landing] = alpha[landing].logaddexp(arriving)


def _sweep_backward(beta: Tensor, arcs: list[_Arc]) -> None:
    for frame, state in reversed(_diagonals(arcs[0].score)):
        for arc in arcs:
            leaving = arc.score[:, frame, state] + beta[_landing(arc, frame, state)]
            beta[:, frame, state] = beta[:, frame, state].logaddexp(leaving)


def _terms(
    softmax: _Softmax, arcs: list[_Arc], taken: list[Tensor], is_blank: Tensor, options: ArcOptions
) -> Tensor:
    """`taken` has the share of the paths that take each arc."""
    terms = taken[0].new_zeros(*taken[0].shape, TOKEN_FIELDS + len(options.durations))
    for arc, share in zip(arcs, taken, strict=True):
        if arc.labels:
            terms[..., LABEL] -= (1 + options.fastemit_lambda) * share
        else:
            terms[..., BLANK] -= share
        if arc.duration is not None:
            terms[..., TOKEN_FIELDS + arc.duration] -= share

    of_tokens = -terms[..., BLANK] - terms[..., LABEL]
    terms[..., BLANK] = terms[..., BLANK].where(~is_blank, -of_tokens)
    terms[..., LABEL] = terms[..., LABEL].where(~is_blank, -of_tokens)
    if options.from_logits:
        of_durations = -terms[..., TOKEN_FIELDS:].sum(3, keepdim=True)
        terms[..., BLANK] += of_tokens * softmax.blank.exp()
        terms[..., LABEL] += of_tokens * softmax.label.exp()
        terms[..., REST] = of_tokens * softmax.top.exp()
        terms[..., TOKEN_FIELDS:] += of_durations * softmax.durations.exp()
    return terms
