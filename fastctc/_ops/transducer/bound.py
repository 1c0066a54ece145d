"""Finds the cells that matter, and proves that the others do not.

A trained transducer's paths lie in a thin band of its cells. A softmax over only a sample's own
labels and the blank is cheap, and overstates the probability of every arc. So in a lattice with
such scores in some cells and the true ones in the others, the paths through the former are
overstated. If even then their share is too small for the loss's dtype to show, those cells need no
true scores. Until that holds, each round gives true scores to the cells with the largest shares.

The proof rests only on the last lattice. So it does not matter that a cell's label logits are
rounded differently in the small product and in the full one.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fastctc._ops.transducer.cell_layer import CellLayer
from fastctc._primitives.joiner import JoinerScores
from fastctc._primitives.lattice import (
    PLANES,
    ColumnsProblem,
    CtcColumns,
    CtcLabels,
    CtcOptions,
    max_columns,
)
from fastctc._primitives.transducer import TransducerProblem, TransducerResults
from fastctc.backends.base import Backend

ROUNDS = 3  # after these, a sample that still lacks its proof takes every cell

# Parts of a sample's allowance. The first two leave a quarter of it for rounding.
_FOR_UNKNOWN_CELLS = 1 / 2  # those that never get true scores
_FOR_BACKWARD = 1 / 4  # those that do, but get no gradient
_AIMED_AT = 1 / 32  # by a round, since the shares move once the scores are true

_SMALLEST_LOSS = 1e-6  # below this, the allowance shrinks no further
_BUCKET_SHIFT = 21  # of a float32's bits, which leaves four buckets to each power of two
_BUCKETS = 512  # up to a share of 2


class Measured(NamedTuple):
    nll: Tensor  # as in `TransducerResults`
    shares: Tensor  # as in `TransducerResults`
    allowance: Tensor  # (B,): what the shares of the cells that are left out may add up to


class Refined(NamedTuple):
    known: Tensor  # bool (B, T, S): the cells that have true scores
    rounds: int


def is_worth_a_bound(layer: CellLayer, durations: int) -> bool:
    """Whether the small product is at most half as wide as the full one."""
    classes = layer.weight.shape[0]
    return layer.may_skip and 2 * (layer.shape[2] + durations) <= classes


def refine(layer: CellLayer, problem: TransducerProblem) -> Refined:
    """Fills the problem's scores: with true ones where they matter, and elsewhere with a bound."""
    _write_bound(layer, problem)
    counts = layer.counting()
    known = torch.zeros_like(counts)
    for rounds in range(ROUNDS + 1):
        measured = measure(layer.products.backend, problem, with_terms=False)
        wanted = _next_cells(measured, known, counts, take_all=rounds == ROUNDS)
        # This is a round's one wait for a GPU. The first round runs in any case, so that a warm-up
        # call loads its kernels.
        cells = wanted.flatten().nonzero()[:, 0] if rounds else layer.cells_with(wanted)
        if len(cells) == 0:
            return Refined(known, rounds)
        layer.write_scores(cells, problem.scores)
        known |= wanted
    return Refined(known, ROUNDS + 1)


def measure(backend: Backend, problem: TransducerProblem, with_terms: bool) -> Measured:
    """Runs the lattice. `with_terms`, it turns the scores into terms."""
    scores, _, options = problem
    batch, time, states, _ = scores.shape
    nll = scores.new_empty(batch)

    # With scores that overstate the arcs, this is a lower bound on the loss.
    least_loss = nll
    if options.sigma or options.delay_penalty:
        least_loss = torch.empty_like(nll)
        plain = problem._replace(options=options._replace(sigma=0.0, delay_penalty=0.0))
        backend.transducer_lattice(plain, TransducerResults(least_loss, shares=None, terms=None))

    shares = scores.new_zeros(batch, time, states)
    found = TransducerResults(nll, shares, terms=scores if with_terms else None)
    backend.transducer_lattice(problem, found)
    rounding = torch.finfo(scores.dtype).eps / 2 / (1 + options.fastemit_lambda)
    return Measured(nll, shares, rounding * least_loss.nan_to_num().clamp(_SMALLEST_LOSS, 1))


def cells_for_backward(measured: Measured, known: Tensor | None) -> Tensor:
    """`(B, T, S)`: those of the `known` cells whose gradient matters. None stands for all cells."""
    shares = measured.shares if known is None else measured.shares.where(known, 0)
    return _all_but_a_sliver(shares, _FOR_BACKWARD * measured.allowance)


def _write_bound(layer: CellLayer, problem: TransducerProblem) -> None:
    backend = layer.products.backend
    transcripts = problem.transcripts
    batch, _, states = layer.shape
    tokens = layer.weight.shape[0] - len(problem.options.durations)

    # CTC's kernel finds the distinct labels. It wants a frame for each label, so it is told of S.
    sizes = transcripts.sizes.long()
    labels = CtcLabels(transcripts.labels.long(), torch.full_like(sizes, states), sizes, None, None)
    options = CtcOptions(layer.blank, states, "none", zero_infinity=False)
    found = CtcColumns(
        frames=torch.empty_like(transcripts.frames),
        sizes=torch.empty_like(transcripts.sizes),
        columns=transcripts.labels.new_empty(batch, max_columns(states, tokens, states)),
        places=transcripts.labels.new_empty(batch, PLANES, states + 1),
    )
    backend.ctc_labels(ColumnsProblem((batch, states, tokens), labels, options), found)

    in_columns = transcripts._replace(labels=found.places[:, 0, 1:].contiguous())
    bias = None if layer.bias is None else layer.bias.to(problem.scores.dtype).contiguous()
    backend.joiner_scores(
        JoinerScores(layer.joiner, in_columns, found.columns, layer.weight, bias, problem.scores)
    )


def _next_cells(measured: Measured, known: Tensor, counts: Tensor, take_all: bool) -> Tensor:
    """None for a sample that has its proof, or whose bound is not finite."""
    shares = measured.shares.masked_fill_(known, 0)
    is_unproven = shares.sum((1, 2)) > _FOR_UNKNOWN_CELLS * measured.allowance
    unknown = counts & ~known & is_unproven[:, None, None]
    if take_all:
        return unknown
    wanted = _all_but_a_sliver(shares, _AIMED_AT * measured.allowance)
    # An untrained joiner's bound is of no use. It shows in asking for most of the cells.
    is_hopeless = 2 * (known | wanted).sum((1, 2)) > counts.sum((1, 2))
    return unknown & (wanted | is_hopeless[:, None, None])


def _all_but_a_sliver(shares: Tensor, sliver: Tensor) -> Tensor:
    """The cells with the largest shares, so that a sample's others add up to at most its sliver.

    In place of a sort, it counts the shares in buckets by their leading bits, and charges each the
    most that its bucket holds.
    """
    buckets = (shares.flatten(1).float().view(torch.int32) >> _BUCKET_SHIFT).long()
    buckets.clamp_(0, _BUCKETS - 1)
    ones = buckets.new_ones(()).expand_as(buckets)
    counts = buckets.new_zeros(len(buckets), _BUCKETS).scatter_add_(1, buckets, ones)
    next_bucket = torch.arange(1, _BUCKETS + 1, dtype=torch.int32, device=shares.device)
    ceilings = (next_bucket << _BUCKET_SHIFT).view(torch.float32)
    fits = (counts * ceilings).cumsum(1) <= sliver[:, None]
    return (buckets >= fits.sum(1, keepdim=True)).view(shares.shape)
