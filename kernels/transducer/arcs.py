"""The lattice's steps for each cell: from its scores to its arcs, and from the sweeps to its terms.

    an arc's score = log p(token) + log p(duration) - sigma, and for a label the delay penalty
    an arc's share = exp(alpha(its start) + its score + beta(its end) - beta(0, 0))
    a logit's term = its probability * the shares of its softmax's arcs - the shares of its own

All is in float64. With A arcs, the first kernel reads a cell's scores and writes 8 A bytes. The
second reads those and as much of beta, and computes the softmax again, which costs less than
planes for it would. A tile has a column for each cell, and a row for each duration.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastctc.kernels.transducer.places import (
    BLANK,
    INF,
    LABEL,
    REST,
    TOKEN_FIELDS,
    TOP,
    Places,
    extent_of,
    fields_of,
)
from fastctc.kernels.transducer.planes import (
    ALPHA,
    BETA,
    FIRST_ARC,
    arc_count,
    count_of,
    frames_taken,
    locate_in_plane,
    log_sum_exp,
    plane_at,
    row_of,
)


class _Softmax(NamedTuple):
    """Log-probabilities."""

    blank: tl.tensor
    label: tl.tensor
    top: tl.tensor  # that of the likeliest other token
    durations: tl.tensor  # zero if there are none
    is_sound: tl.tensor  # whether no score is NaN or +inf


@triton.jit
def _score(at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(at, mask=mask, other=-INF).to(tl.float64)


@triton.jit
def _softmax(
    scores: tl.tensor,
    places: Places,
    durations: tl.tuple,
    blank: tl.tensor,
    FROM_LOGITS: tl.constexpr,
    DURATIONS: tl.constexpr,
) -> _Softmax:
    fields = fields_of(scores, places, count_of(durations))
    of_blank = _score(fields + BLANK, places.counts)
    of_label = _score(fields + LABEL, places.counts)
    top = _score(fields + TOP, places.counts)
    rest = _score(fields + REST, places.counts)
    is_sound = (of_blank < INF) & (of_label < INF) & (top < INF) & (rest < INF)
    if FROM_LOGITS:
        highest = tl.maximum(tl.maximum(of_blank, of_label), top)
        total = tl.exp(of_blank - highest) + rest * tl.exp(top - highest)
        total += tl.where(places.label == blank, 0.0, tl.exp(of_label - highest))  # not twice
        log_total = tl.where(total > 0, tl.log(total), INF)
        of_blank = of_blank - highest - log_total
        of_label = of_label - highest - log_total
        top = top - highest - log_total

    of_durations = tl.zeros_like(top)
    if durations is not None:
        duration = tl.arange(0, DURATIONS)[:, None]
        is_wanted = places.counts & (duration < len(durations))
        of_durations = _score(fields + TOKEN_FIELDS + duration, is_wanted)
        is_sound &= tl.min((of_durations < INF).to(tl.int32), 0, keep_dims=True) != 0
        if FROM_LOGITS:
            normalised = of_durations - log_sum_exp(of_durations)
            of_durations = tl.where(of_durations > -INF, normalised, -INF)
    return _Softmax(of_blank, of_label, top, of_durations, is_sound)


@triton.jit(do_not_specialize=["time", "states", "blank"])
def arcs_kernel(
    scores: tl.tensor,
    scratch: tl.tensor,
    transcripts: tl.tuple,
    durations: tl.tuple,
    time: tl.tensor,
    states: tl.tensor,
    blank: tl.tensor,
    sigma: tl.float64,
    delay_penalty: tl.float64,
    FROM_LOGITS: tl.constexpr,
    DURATIONS: tl.constexpr,
    CELLS: tl.constexpr,
) -> None:
    """A cell with a score of NaN or +inf gets NaN in all of its arcs, for the sweep to find."""
    offset, places = locate_in_plane(transcripts, time, states, CELLS)
    frames, size = extent_of(transcripts, places.sample)
    softmax = _softmax(scores, places, durations, blank, FROM_LOGITS, DURATIONS)
    earliness = (frames - 1 - 2 * places.frame).to(tl.float64) * 0.5

    for LABELS in tl.static_range(2):
        arc = 2 * tl.arange(0, DURATIONS)[:, None] + LABELS
        landing = places.frame + frames_taken(durations, arc)
        if LABELS:
            score = softmax.label + earliness * delay_penalty
            is_allowed = (landing < frames) & (places.state < size)
        else:
            score = softmax.blank
            ends = (landing == frames) & (places.state == size)
            is_allowed = (landing > places.frame) & ((landing < frames) | ends)
        score = tl.where(is_allowed, score - sigma + softmax.durations, -INF)
        score = tl.where(softmax.is_sound, score, float("nan"))
        plane = plane_at(scratch, places.sample, FIRST_ARC + arc, durations, time, states)
        tl.store(plane + offset, score, mask=places.counts & (arc < arc_count(durations)))


@triton.jit
def _leaving(
    scratch: tl.tensor,
    offset: tl.tensor,
    places: Places,
    frames: tl.tensor,
    durations: tl.tuple,
    time: tl.tensor,
    states: tl.tensor,
    arc: tl.tensor,
) -> tl.tensor:
    """Each arc's score, plus beta where it leads. That is zero at the end."""
    plane = plane_at(scratch, places.sample, FIRST_ARC + arc, durations, time, states)
    score = tl.load(plane + offset, mask=places.counts & (arc < arc_count(durations)), other=-INF)
    frame = places.frame + frames_taken(durations, arc)
    state = places.state + arc % 2
    beta = plane_at(scratch, places.sample, BETA, durations, time, states)
    at = beta + row_of(frame + state, time, states) + state
    return score + tl.load(at, mask=(score > -INF) & (frame < frames), other=0.0)


@triton.jit(do_not_specialize=["time", "states", "blank"])
def terms_kernel(
    scores: tl.tensor,
    scratch: tl.tensor,
    transcripts: tl.tuple,
    durations: tl.tuple,
    time: tl.tensor,
    states: tl.tensor,
    blank: tl.tensor,
    fastemit_lambda: tl.float64,
    nll: tl.tensor,
    shares: tl.tensor,
    terms: tl.tensor,
    FROM_LOGITS: tl.constexpr,
    DURATIONS: tl.constexpr,
    CELLS: tl.constexpr,
) -> None:
    """Writes the `shares` and the `terms`, of which either may be None."""
    offset, places = locate_in_plane(transcripts, time, states, CELLS)
    frames, _ = extent_of(transcripts, places.sample)
    # Triton's interpreter cannot combine a mask with a comparison of scalar floats.
    loss = tl.where(places.counts, tl.load(nll + places.sample), INF)
    is_written = tl.abs(loss) < INF
    alpha = plane_at(scratch, places.sample, ALPHA, durations, time, states)
    beta = plane_at(scratch, places.sample, BETA, durations, time, states)
    before = tl.load(alpha + offset, mask=is_written, other=-INF)
    before -= tl.load(beta, mask=frames > 0, other=0.0)
    if shares is not None:
        share = _share(before + tl.load(beta + offset, mask=is_written, other=-INF))
        tl.store(shares + places.cell, share, mask=is_written)

    if terms is not None:
        duration = tl.arange(0, DURATIONS)[:, None]
        arc = 2 * duration
        by_blank = _leaving(scratch, offset, places, frames, durations, time, states, arc)
        by_label = _leaving(scratch, offset, places, frames, durations, time, states, arc + 1)
        by_blank = _share(before + by_blank)
        by_label = _share(before + by_label)

        of_blank = tl.sum(by_blank, 0, keep_dims=True)
        of_label = tl.sum(by_label, 0, keep_dims=True)
        passing = of_blank + of_label
        of_label += of_label * fastemit_lambda
        of_tokens = of_blank + of_label
        blank_term = -tl.where(places.label == blank, of_tokens, of_blank)
        label_term = -tl.where(places.label == blank, of_tokens, of_label)
        rest_term = tl.zeros_like(of_tokens)
        duration_terms = -(by_blank + by_label)
        if FROM_LOGITS:
            softmax = _softmax(scores, places, durations, blank, FROM_LOGITS, DURATIONS)
            blank_term += of_tokens * tl.exp(softmax.blank)
            label_term += of_tokens * tl.exp(softmax.label)
            rest_term = of_tokens * tl.exp(softmax.top)
            duration_terms += passing * tl.exp(softmax.durations)

        tl.debug_barrier()  # the terms replace scores that other threads may be reading
        fields = fields_of(terms, places, count_of(durations))
        tl.store(fields + BLANK, blank_term, mask=is_written)
        tl.store(fields + LABEL, label_term, mask=is_written)
        tl.store(fields + REST, rest_term, mask=is_written)
        if durations is not None:
            is_wanted = is_written & (duration < len(durations))
            tl.store(fields + TOKEN_FIELDS + duration, duration_terms, mask=is_wanted)


@triton.jit
def _share(logarithm: tl.tensor) -> tl.tensor:
    """Logits such as -1e30 can round its logarithm to far above zero."""
    return tl.exp(tl.minimum(logarithm, 0.0))
