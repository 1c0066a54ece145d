"""A transducer's cells on the rows primitive: what the lattice needs of a row, and its gradient.

A sample has a cell (t, u) for each of its frames t, and each number u of labels emitted so far. S
is the room for u in a padded batch. A cell's row has V logits: K tokens, and then D durations.

To the lattice, a cell's tokens are only three: the blank, the next label, and all the others. So a
row comes down to 4 + D numbers, its *scores*, and so does its gradient, as *terms*:

    field   scores                                terms
    BLANK   the blank's logit                     the gradient by it
    LABEL   the label's logit, or -inf if none    the gradient by it
    TOP     the other tokens' largest logit       the same
    REST    their sum of exp(logit - top)         their gradient, over exp(logit - top)
    4...    the durations' logits                 the gradient by them

The top is at least the lowest finite number. If the label is the blank, both fields have the
same value.
"""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from fastctc._primitives import frame_mask, frame_runs, widen

# The same as in csrc/shared/transducer/params.h.
BLANK = 0
LABEL = 1
TOP = 2
REST = 3
TOKEN_FIELDS = 4
MAX_DURATIONS = 32


class Transcripts(NamedTuple):
    """Which cells count, and their labels. All values are in range."""

    frames: Tensor  # int32 (B,)
    sizes: Tensor  # int32 (B,): the number of labels, which is below S
    labels: Tensor  # int32 (B, S); undefined from `sizes` on

    def counting(self, time: int) -> Tensor:
        """`(B, T, S)`: whether each cell counts."""
        has_state = frame_mask(self.sizes + 1, self.labels.shape[1])
        return frame_mask(self.frames, time)[:, :, None] & has_state[:, None]


class CellRows(NamedTuple):
    """The rows of all cells, or a chunk with the rows of some."""

    x: Tensor  # (B, T, S, V) with any strides, or (n, V) with contiguous rows
    cells: Tensor | None  # int64 (n,), for a chunk: each row's (b * T + t) * S + u, in rising order
    transcripts: Transcripts
    blank: int
    # If not, the rows are log-probabilities, and the other tokens are not read. The top is then the
    # lowest finite number, and the rest is zero.
    from_logits: bool


class CellGradient(NamedTuple):
    """`grad = factor * gradient`, from the terms. Cells that do not count get zeros.

    Where `REST` is zero, so is the other tokens' gradient, whatever their logits are. A factor of
    NaN gives NaN whatever is in the terms.
    """

    rows: CellRows
    terms: Tensor  # real (B, T, S, 4 + D)
    factor: Tensor  # real (B,)
    clamp: float  # if above zero, a bound on the size of the tokens' gradient before the factor
    grad: Tensor  # contiguous and shaped like `rows.x`, or for a chunk, `rows.x` itself


class Places(NamedTuple):
    """Of some cells. Each field has shape `(n,)`."""

    sample: Tensor
    frame: Tensor
    state: Tensor
    counts: Tensor
    label: Tensor  # -1 if there is none


def locate(cells: Tensor, transcripts: Transcripts, time: int) -> Places:
    states = transcripts.labels.shape[1]
    sample = cells // (time * states)
    frame = cells // states % time
    state = cells % states
    size = transcripts.sizes[sample]
    counts = (frame < transcripts.frames[sample]) & (state <= size)
    label = transcripts.labels[sample, state].long().where(state < size, -1)
    return Places(sample, frame, state, counts, label)


def cell_scores(rows: CellRows, scores: Tensor) -> None:
    """Fills the real `(B, T, S, 4 + D)` scores of those of the rows' cells that count."""
    tokens = rows.x.shape[-1] + TOKEN_FIELDS - scores.shape[3]
    classes = torch.arange(tokens, device=scores.device)
    for _, places, x in _runs(rows, scores.shape[1]):
        label = places.label[:, None]
        of_blank = x[:, rows.blank, None]
        of_label = x.gather(1, label.clamp(min=0)).where(label >= 0, -inf)
        is_other = (classes != rows.blank) & (classes != label) & rows.from_logits
        others = x[:, :tokens].where(is_other, -inf)
        top = others.amax(1, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)
        rest = (others - top).exp().sum(1, keepdim=True)

        found = torch.cat([of_blank, of_label, top, rest, x[:, tokens:]], 1).to(scores.dtype)
        where = (places.sample, places.frame, places.state)
        scores[where] = found.where(places.counts[:, None], scores[where])


def cell_gradient(problem: CellGradient) -> None:
    rows = problem.rows
    classes = rows.x.shape[-1]
    tokens = classes + TOKEN_FIELDS - problem.terms.shape[3]
    token = torch.arange(tokens, device=rows.x.device)
    grad = problem.grad.flatten(0, -2)
    for run, places, x in _runs(rows, problem.terms.shape[1]):
        terms = widen(problem.terms[places.sample, places.frame, places.state])
        rest = terms[:, REST, None]
        by_token = (rest * (x[:, :tokens] - terms[:, TOP, None]).exp()).where(rest != 0, 0)
        by_token = by_token.where(token != places.label[:, None], terms[:, LABEL, None])
        by_token = by_token.where(token != rows.blank, terms[:, BLANK, None])
        if problem.clamp > 0:
            by_token = by_token.clamp(-problem.clamp, problem.clamp)
        by_class = torch.cat([by_token, terms[:, TOKEN_FIELDS:]], 1)
        scaled = problem.factor[places.sample, None] * by_class
        grad[run] = scaled.where(places.counts[:, None], 0)


def _runs(rows: CellRows, time: int) -> Iterator[tuple[slice, Places, Tensor]]:
    """A few of the rows at a time: which they are, their places and their logits."""
    x = rows.x
    cells = rows.cells
    if cells is None:
        cells = torch.arange(x.shape[:3].numel(), device=x.device)
    for run in frame_runs(cells[None, :, None].expand(-1, -1, x.shape[-1])):
        places = locate(cells[run], rows.transcripts, time)
        logits = x[places.sample, places.frame, places.state] if rows.cells is None else x[run]
        yield run, places, widen(logits)
