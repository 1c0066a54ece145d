"""The trials of the divergence's primitives."""

from collections.abc import Iterator

from torch import Tensor

from fastctc._primitives import divergence as reference
from fastctc._primitives.divergence import (
    DRIFT,
    FIELDS,
    DivergenceGradient,
    DivergenceProblem,
    DivergenceRows,
    HardTerms,
)
from fastctc._verify.miniature import Miniature
from fastctc._verify.trials.tokens import logits_like
from fastctc._verify.trials.trial import Trial

_MOST_CLASSES = 10_000  # several tiles; no row stays on the chip


def _rows(make: Miniature, real: DivergenceRows) -> DivergenceRows:
    """The same options are on, with values that are well conditioned."""
    x = logits_like(make, real.x, _MOST_CLASSES)
    batch, time, classes = x.shape
    live = make.integers(0, 7, batch * time) > 0
    options = real.options._replace(
        beta=0.25 if real.options.beta < 0.5 else 0.75,
        scale=0.75,
        softcap=5.0 if real.options.softcap else 0.0,
        teacher_scale=0.75,
        teacher_softcap=4.0 if real.options.teacher_softcap else 0.0,
        floor=4.0,  # which makes probabilities positive
    )
    return DivergenceRows(
        x=x,
        teacher=make.normal(real.teacher, batch, time, classes),
        live=make.holding(real.live, live),
        class_weight=make.factors(real.class_weight, classes),
        options=options,
    )


def _summary(make: Miniature, like: Tensor, rows: DivergenceRows) -> Tensor:
    summary = make.result(like, rows.x.shape[:2].numel(), FIELDS)
    reference.divergence(DivergenceProblem(rows, summary))
    return summary


def divergence(make: Miniature, real: DivergenceProblem) -> Iterator[Trial]:
    def results(problem: DivergenceProblem, _: None) -> list[Tensor]:
        # The drift is only rounding, as is the forward kind's pull. So their errors are absolute.
        return [*problem.summary[:, :DRIFT].unbind(1), 1 + problem.summary[:, DRIFT:].abs()]

    rows = _rows(make, real.rows)
    summary = _summary(make, real.summary, rows)
    if real.with_scan:
        summary[:, : reference.LOSS] = -7
    summary[:, reference.LOSS :] = -7
    yield Trial((real._replace(rows=rows, summary=summary),), results)


def divergence_gradient(make: Miniature, real: DivergenceGradient) -> Iterator[Trial]:
    rows = _rows(make, real.rows)
    batch, time, classes = rows.x.shape
    count = batch * time
    hard = None
    if real.hard is not None:
        labels = make.holding(real.hard.labels, make.integers(0, classes, count))
        terms = make.factors(real.hard.terms, count, 4)
        hard = HardTerms(labels, terms, temperature=1.5, hard_weight=0.25)
    factor = make.factors(real.factor, count)
    factor[3::7] = 0
    is_in_place = real.grad is real.rows.x
    problem = DivergenceGradient(
        rows=rows,
        summary=_summary(make, real.summary, rows),
        factor=factor,
        z_loss=0.03125,
        hard=hard,
        grad=rows.x if is_in_place else make.strided_result(real.grad, *rows.x.shape),
    )
    yield Trial((problem,), lambda problem, _: [problem.grad])
