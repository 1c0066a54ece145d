"""A transducer's joiner. A cell's *hidden row* is `dropout(activation(encoder + predictor))`, for
its frame of the one and its state of the other. cells.py says what a cell is."""

from collections.abc import Callable
from math import inf
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._primitives import frame_runs, widen
from fastctc._primitives.cells import (
    TOKEN_FIELDS,
    CellRows,
    Places,
    Transcripts,
    cell_scores,
    locate,
)
from fastctc._primitives.dropout import DropoutRule, draws_at

LEAKY_SLOPE = 0.01
ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "leaky_relu": F.leaky_relu,
    None: lambda x: x,
}


class Joiner(NamedTuple):
    encoder: Tensor  # real (B, T, H)
    predictor: Tensor  # real (B, S, H)
    activation: str | None  # one of ACTIVATIONS
    seed: Tensor | None  # int64 (), with dropout. A cell is drawn for as the frame t * S + u.
    dropout: DropoutRule


class JoinerCells(NamedTuple):
    joiner: Joiner
    transcripts: Transcripts
    cells: Tensor  # as in CellRows


class JoinerScores(NamedTuple):
    """The scores of every cell that counts, as if a sample's only tokens were its `columns`.

    That overstates the probability of every arc. The hidden rows never reach memory, and may be
    rounded to the weight's dtype.
    """

    joiner: Joiner
    transcripts: Transcripts  # whose labels are places in `columns`
    columns: Tensor  # int32 (B, C): the blank, the other distinct labels, and then -1
    weight: Tensor  # (V, H), with any strides. Its last D rows are the durations'.
    bias: Tensor | None  # real (V,)
    scores: Tensor  # real (B, T, S, 4 + D), to be filled


class JoinerGradient(NamedTuple):
    """Adds the cells' gradients to two sums, in a fixed order. Those that do not count add none."""

    rows: JoinerCells
    upstream: Tensor  # real (n, H): the gradient by the hidden rows
    by_encoder: Tensor  # real (B, T, H)
    by_predictor: Tensor  # real (B, S, H)


def joiner_rows(rows: JoinerCells, out: Tensor) -> None:
    """Fills `(n, H)` with the cells' hidden rows, and with zeros for those that do not count."""
    joiner = rows.joiner
    for run in frame_runs(out[None]):
        places = locate(rows.cells[run], rows.transcripts, joiner.encoder.shape[1])
        out[run] = _hidden(joiner, places).where(places.counts[:, None], 0)


def joiner_scores(problem: JoinerScores) -> None:
    joiner, transcripts, columns, weight, bias, scores = problem
    batch, time, states, fields = scores.shape
    classes = weight.shape[0]
    durations = torch.arange(classes + TOKEN_FIELDS - fields, classes, device=scores.device)
    for sample in range(batch):
        used = torch.cat([columns[sample].long(), durations])
        small_weight = widen(weight[used])
        small_bias = None if bias is None else widen(bias[used])
        cells = torch.arange(time * states, device=scores.device) + sample * time * states
        for run in frame_runs(cells[None, :, None].expand(-1, -1, max(small_weight.shape))):
            hidden = _hidden(joiner, locate(cells[run], transcripts, time))
            logits = F.linear(hidden, small_weight, small_bias).where(used >= 0, -inf)
            rows = CellRows(logits.to(scores.dtype), cells[run], transcripts, 0, from_logits=True)
            cell_scores(rows, scores)


def joiner_gradient(problem: JoinerGradient) -> None:
    joiner, transcripts, cells = problem.rows
    for run in frame_runs(problem.upstream[None]):
        places = locate(cells[run], transcripts, joiner.encoder.shape[1])
        by_sum = _through_activation(
            joiner.activation, _sums(joiner, places), problem.upstream[run] * _kept(joiner, places)
        )
        by_sum = by_sum.where(places.counts[:, None], 0).to(problem.by_encoder.dtype)
        # Unlike index_add_, index_put_ adds in a fixed order on a GPU.
        problem.by_encoder.index_put_((places.sample, places.frame), by_sum, accumulate=True)
        problem.by_predictor.index_put_((places.sample, places.state), by_sum, accumulate=True)


def _sums(joiner: Joiner, places: Places) -> Tensor:
    of_frames = joiner.encoder[places.sample, places.frame]
    return widen(of_frames) + joiner.predictor[places.sample, places.state]


def _hidden(joiner: Joiner, places: Places) -> Tensor:
    return ACTIVATIONS[joiner.activation](_sums(joiner, places)) * _kept(joiner, places)


def _kept(joiner: Joiner, places: Places) -> Tensor | float:
    """Dropout's factor for each element of the cells' rows."""
    if joiner.seed is None:
        return 1.0
    _, states, width = joiner.predictor.shape
    cell = places.frame * states + places.state
    channel = torch.arange(width, device=cell.device)
    draws = draws_at(joiner.seed, places.sample[:, None], cell[:, None], channel)
    return widen(draws >= joiner.dropout.threshold) * joiner.dropout.kept_scale


def _through_activation(activation: str | None, x: Tensor, upstream: Tensor) -> Tensor:
    if activation == "relu":
        return upstream.masked_fill(x <= 0, 0)
    if activation == "leaky_relu":
        return upstream.where(x > 0, LEAKY_SLOPE * upstream)
    if activation == "tanh":
        return upstream * (1 - x.tanh().square())
    if activation == "sigmoid":
        return upstream * x.sigmoid() * (-x).sigmoid()
    return upstream
