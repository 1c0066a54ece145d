"""The trials of the transducer's primitives."""

from collections.abc import Iterator
from math import inf, isqrt

import torch
from torch import Tensor

from fastctc._primitives import frame_mask
from fastctc._primitives.cells import (
    BLANK,
    LABEL,
    REST,
    TOKEN_FIELDS,
    TOP,
    CellGradient,
    CellRows,
    Transcripts,
)
from fastctc._primitives.dropout import dropout_rule
from fastctc._primitives.joiner import Joiner, JoinerCells, JoinerGradient, JoinerScores
from fastctc._primitives.transducer import ArcOptions, TransducerProblem, TransducerResults
from fastctc._verify.miniature import Miniature
from fastctc._verify.trials import trial
from fastctc._verify.trials.trial import Trial

_SHORT_DIAGONAL = 128  # cells, beyond which a sweep has more threads
_MOST_DURATION = 16
_MOST_CLASSES = 320  # several blocks of a row, as are the next two
_MOST_CHANNELS = 272
_MOST_COLUMNS = 150
_FRAMES = 19  # two tiles of the first pass
_STATES = 9
_FAR_FROM_ZERO = 8


def _transcripts(
    make: Miniature, like: Transcripts, shape: tuple[int, int, int], tokens: int
) -> Transcripts:
    batch, time, states = shape
    return Transcripts(
        frames=make.holding(like.frames, make.lengths(batch, time)),
        sizes=make.holding(like.sizes, make.lengths(batch, states - 1)),
        labels=make.holding(like.labels, make.integers(0, tokens, batch, states)),
    )


def _fields(
    make: Miniature, like: Tensor, shape: tuple[int, ...], transcripts: Transcripts, blank: int
) -> Tensor:
    """Scores or terms, in which a label that is the blank has the blank's value."""
    fields = make.factors(like, *shape)
    fields[..., REST] += 1  # which includes the top's own term
    is_blank = (transcripts.labels == blank)[:, None]
    fields[..., LABEL] = fields[..., BLANK].where(is_blank, fields[..., LABEL])
    return fields


def _few_cells(make: Miniature, real: torch.Size) -> tuple[int, int, int]:
    """B, T and S. The last two are aligned as the call's are, so that the strides are too."""
    return make.count(real[0], 2), make.length(real[1], 3), make.length(real[2], 3)


def _most_cells(make: Miniature, like: Tensor, shape: tuple[int, int, int]) -> Tensor:
    """A chunk's, of which some do not count."""
    batch, time, states = shape
    total = batch * time * states
    return make.holding(like, make.distinct(total, total - total // 4).sort().values)


def _cell_rows(make: Miniature, real: CellRows, fields: Tensor) -> tuple[CellRows, tuple[int, ...]]:
    """Also returns the shape of their scores or terms, for which the call has `fields`."""
    shape = _few_cells(make, fields.shape)
    classes = make.width(real.x.shape[-1], _MOST_CLASSES)
    tokens = classes + TOKEN_FIELDS - fields.shape[3]
    if real.cells is None:
        cells = None
        x = make.normal(real.x, *shape, classes)
    else:
        cells = _most_cells(make, real.cells, shape)
        x = make.normal(real.x, len(cells), classes)
    transcripts = _transcripts(make, real.transcripts, shape, tokens)
    rows = CellRows(x, cells, transcripts, min(real.blank, tokens - 1), real.from_logits)
    return rows, (*shape, fields.shape[3])


def cell_scores(make: Miniature, real: CellRows, real_scores: Tensor) -> Iterator[Trial]:
    def results(rows: CellRows, scores: Tensor, _: None) -> tuple[Tensor, ...]:
        return scores.unbind(3)

    rows, shape = _cell_rows(make, real, real_scores)
    yield Trial((rows, make.factors(real_scores, *shape)), results)


def cell_gradient(make: Miniature, real: CellGradient) -> Iterator[Trial]:
    rows, shape = _cell_rows(make, real.rows, real.terms)
    terms = _fields(make, real.terms, shape, rows.transcripts, rows.blank)
    terms[..., TOP] = rows.x.max()
    terms[..., REST] *= 16
    terms[:, ::3, :, REST] = 0
    is_in_place = real.grad is real.rows.x
    problem = CellGradient(
        rows=rows,
        terms=terms,
        factor=make.factors(real.factor, shape[0]),
        clamp=1.25 if real.clamp > 0 else 0.0,
        grad=rows.x if is_in_place else make.result(real.grad, *rows.x.shape),
    )
    yield Trial((problem,), lambda problem, _: [problem.grad])


def _with_paths(transcripts: Transcripts, durations: tuple[int, ...]) -> None:
    """Shortens the samples until the durations can add up to their frames."""
    if not durations:
        return
    frames, sizes, _ = transcripts
    of_blank = min(duration for duration in durations if duration > 0)
    of_label = min(durations)
    if of_label:
        sizes.clamp_(max=frames // (2 * of_label))
    frames -= (frames - sizes * of_label) % of_blank


def transducer_lattice(
    make: Miniature, real: TransducerProblem, real_out: TransducerResults
) -> Iterator[Trial]:
    def results(problem: TransducerProblem, out: TransducerResults, _: None) -> list[Tensor | None]:
        has_terms = problem.transcripts.counting(time) & out.nll.isfinite()[:, None, None]
        return [out.nll, out.shares, *(() if out.terms is None else out.terms[has_terms].unbind(1))]

    _, real_time, real_states, fields = real.scores.shape
    durations = tuple(make.width(frames, _MOST_DURATION) for frames in real.options.durations)
    if min(real_time, real_states) > _SHORT_DIAGONAL:
        side = max(isqrt(trial.ELEMENTS // fields), _SHORT_DIAGONAL + 1)
        shape = (1, make.count(real_time, side), make.count(real_states, side))
    else:
        shape = (3, make.count(real_time, _FRAMES + 2 * max(durations, default=0)), _STATES)
    batch, time, states = shape
    transcripts = _transcripts(make, real.transcripts, shape, tokens=7)
    _with_paths(transcripts, durations)

    scores = _fields(make, real.scores, (*shape, fields), transcripts, blank=0)
    scores[..., LABEL].masked_fill_(~frame_mask(transcripts.sizes, states)[:, None], -inf)
    options = ArcOptions(
        blank=0,
        durations=durations,
        from_logits=real.options.from_logits,
        sigma=0.0625,
        delay_penalty=2**-10,
        fastemit_lambda=0.125,
    )
    out = TransducerResults(
        nll=make.result(real_out.nll, batch),
        shares=make.holding(real_out.shares, torch.zeros(shape, device=scores.device)),
        terms=None if real_out.terms is None else scores,
    )
    yield Trial((TransducerProblem(scores, transcripts, options), out), results)


def _joiner(make: Miniature, real: Joiner, shape: tuple[int, int, int]) -> Joiner:
    batch, time, states = shape
    width = make.width(real.encoder.shape[2], _MOST_CHANNELS)
    return real._replace(
        encoder=make.normal(real.encoder, batch, time, width).contiguous(),
        predictor=make.normal(real.predictor, batch, states, width).contiguous(),
        seed=make.holding(real.seed, make.integers(0, 1 << 62)),
        dropout=dropout_rule(0.0 if real.seed is None else 0.5),
    )


def _joiner_cells(make: Miniature, real: JoinerCells) -> JoinerCells:
    shape = (2, _FRAMES, _STATES)
    return JoinerCells(
        joiner=_joiner(make, real.joiner, shape),
        transcripts=_transcripts(make, real.transcripts, shape, tokens=1),
        cells=_most_cells(make, real.cells, shape),
    )


def joiner_rows(make: Miniature, real: JoinerCells, real_out: Tensor) -> Iterator[Trial]:
    rows = _joiner_cells(make, real)
    out = make.result(real_out, len(rows.cells), rows.joiner.encoder.shape[2])
    yield Trial((rows, out), lambda rows, out, _: [out])


def joiner_gradient(make: Miniature, real: JoinerGradient) -> Iterator[Trial]:
    rows = _joiner_cells(make, real.rows)
    encoder, predictor = rows.joiner[:2]
    problem = JoinerGradient(
        rows=rows,
        upstream=make.factors(real.upstream, len(rows.cells), encoder.shape[2]),
        by_encoder=make.factors(real.by_encoder, *encoder.shape),
        by_predictor=make.factors(real.by_predictor, *predictor.shape),
    )
    yield Trial((problem,), lambda problem, _: [problem.by_encoder, problem.by_predictor])


def joiner_scores(make: Miniature, real: JoinerScores) -> Iterator[Trial]:
    def results(problem: JoinerScores, _: None) -> tuple[Tensor, ...]:
        scores = problem.scores.clone()
        scores[..., REST].log_()
        if problem.weight.itemsize == 2:
            # The hidden rows may have been rounded, which gives each logit an absolute error.
            scores = (scores + _FAR_FROM_ZERO).half()
        return scores.unbind(3)

    fields = real.scores.shape[3]
    classes = make.width(len(real.weight), _MOST_CLASSES)
    tokens = classes + TOKEN_FIELDS - fields
    states = min(real.columns.shape[1], _MOST_COLUMNS)
    shape = (2, _FRAMES, states)
    joiner = _joiner(make, real.joiner, shape)
    transcripts = _transcripts(make, real.transcripts, shape, tokens)
    transcripts.labels.remainder_(transcripts.sizes[:, None] + 1)
    columns = torch.stack([make.distinct(tokens, states) for _ in transcripts.sizes])
    columns.masked_fill_(~frame_mask(transcripts.sizes + 1, states), -1)

    width = joiner.encoder.shape[2]
    problem = JoinerScores(
        joiner=joiner,
        transcripts=transcripts,
        columns=make.holding(real.columns, columns),
        weight=make.normal(real.weight, classes, width, unit=0.5 ** (width.bit_length() // 2 + 1)),
        bias=make.factors(real.bias, classes),
        scores=make.factors(real.scores, *shape, fields),
    )
    yield Trial((problem,), results)
