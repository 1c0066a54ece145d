"""The trials of CTC's primitives, of its fused heads' and of alignment."""

from collections.abc import Iterator
from math import inf

import torch
from torch import Tensor

from fastctc._primitives import frame_mask, lattice, rows
from fastctc._primitives.align import Alignment, AlignProblem
from fastctc._primitives.chunks import CtcChunk, Lattice
from fastctc._primitives.ctc_head import LabelLayer
from fastctc._primitives.lattice import (
    PLANES,
    ColumnsProblem,
    CtcColumns,
    CtcLabels,
    CtcOptions,
    CtcProblem,
    CtcResults,
)
from fastctc._primitives.rows import DENSE_FRAMES, RowGradient
from fastctc._verify.miniature import Miniature
from fastctc._verify.trials import trial
from fastctc._verify.trials.tokens import logits_like, upstream_like
from fastctc._verify.trials.trial import Trial

_FEW_LABELS = 40
_WIDEST_SWEEP = 511  # labels, from which on a sweep has its largest block
_SWEPT_CLASSES = 4_224  # more than a tile of a row, and few enough for many frames
_SPARE_FRAMES = 24
_MOST_COLUMNS = 300


def _target_size(make: Miniature, longest: int, time: int) -> int:
    """A number of labels that takes the same block of the sweep."""
    real = min(longest, time)
    if real >= _WIDEST_SWEEP:
        return make.count(real, trial.LONG_LABELS)
    return make.count(real, max(real, _FEW_LABELS))


def _targets(make: Miniature, batch: int, size: int, classes: int, blank: int) -> Tensor:
    """With some equal neighbours. If the blank is the only class, it is all that they have."""
    labels = make.integers(0, max(classes - 1, 1), batch, size)
    labels[:, 5::11] = labels[:, 4:-1:11]
    return (labels + (labels >= blank)).clamp(max=classes - 1)


def _frames_for(targets: Tensor) -> int:
    """Enough to align any of them in many ways."""
    repeats = (targets[:, 1:] == targets[:, :-1]).sum(1)
    return targets.shape[1] + int(repeats.max()) + _SPARE_FRAMES


def _labelled(
    make: Miniature, shape: tuple[int, ...], real: CtcLabels, options: CtcOptions, batch: int
) -> ColumnsProblem:
    size = _target_size(make, options.longest, shape[1])
    classes = make.width(shape[2], _SWEPT_CLASSES)
    blank = min(options.blank, classes - 1)
    targets = _targets(make, batch, size, classes, blank)
    time = _frames_for(targets)
    frames = time - make.lengths(batch, _SPARE_FRAMES // 2).flip(0)
    sizes = make.lengths(batch, size)
    if real.targets.dim() == 1:
        targets = targets[frame_mask(sizes, size)]
    labels = CtcLabels(
        targets=make.holding(real.targets, targets),
        input_lengths=make.holding(real.input_lengths, frames),
        target_lengths=make.holding(real.target_lengths, sizes),
        sample_weight=make.signed_weights(real.sample_weight, batch),
        normalizer=make.factors(real.normalizer),
    )
    options = options._replace(blank=blank, longest=size)
    return ColumnsProblem((batch, time, classes), labels, options)


def ctc_forward(make: Miniature, real: CtcProblem, _: CtcResults) -> Iterator[Trial]:
    def results(problem: CtcProblem, out: CtcResults, _: bool) -> list[Tensor | None]:
        live = frame_mask(out.frames, problem.x.shape[1])
        stats = None if out.stats is None else out.stats[live]
        used = live[:, :, None] & (out.columns >= 0)[:, None]
        posterior = None if out.posterior is None else out.posterior[used]
        return [out.loss, out.scale, out.frames, out.columns, stats, posterior]

    batch = make.batch(real.x, 2)
    shape, labels, options = _labelled(make, real.x.shape, real.labels, real.options, batch)
    whole = real._replace(x=make.normal(real.x, *shape), labels=labels, options=options)
    # The sweep is one variant with and without a gradient, so both of its halves always run.
    training = whole._replace(need_grad=True)
    problems = [training, training._replace(segment=shape[1] // 5 + 1)]
    if not real.need_grad or len(real.x) == 0:  # an empty posterior may be taken for none
        problems.append(whole._replace(need_grad=False))
    for problem in problems:
        fresh = lattice.empty_ctc_results(problem)
        out = CtcResults._make(x if x is None else make.result(x, *x.shape) for x in fresh)
        yield Trial((problem, out), results)


def ctc_labels(make: Miniature, real: ColumnsProblem, real_out: CtcColumns) -> Iterator[Trial]:
    def results(problem: ColumnsProblem, out: CtcColumns, _: None) -> list[Tensor]:
        places = out.places[:, 0][frame_mask(problem.labels.target_lengths + 1, size + 1)]
        return [out.frames, out.sizes, out.columns, places]

    problem = _labelled(make, real.shape, real.labels, real.options, batch=3)
    batch, time, classes = problem.shape
    size = problem.options.longest
    out = CtcColumns(
        frames=make.result(real_out.frames, batch),
        sizes=make.result(real_out.sizes, batch),
        columns=make.result(real_out.columns, batch, lattice.max_columns(time, classes, size)),
        places=make.result(real_out.places, batch, PLANES, size + 1),
    )
    yield Trial((problem, out), results)


def _columns(make: Miniature, like: Tensor, batch: int, classes: int) -> Tensor:
    """Distinct classes for each sample, of which all but the first leave some columns unused."""
    width = make.count(like.shape[1], min(classes, _MOST_COLUMNS))
    columns = torch.stack([make.distinct(classes, width) for _ in range(batch)])
    return make.holding(like, columns.where(frame_mask(make.lengths(batch, width), width), -1))


def _stats_of(make: Miniature, like: Tensor, logits: Tensor) -> Tensor:
    stats = make.result(like, *logits.shape[:2], 2)
    rows.row_stats(logits, stats)
    return stats


def _posterior(make: Miniature, like: Tensor, *shape: int) -> Tensor:
    """No softmax comes near these values, so no difference between the two cancels."""
    return make.factors(like, *shape).add_(1)


def _normalise_some(x: Tensor) -> None:
    """In place, although `x` may have been expanded."""
    own = x[tuple(slice(None if stride else 1) for stride in x.stride())]
    whole_rows = own.expand(-1, -1, x.shape[2])
    own[::2, ::2] -= whole_rows[::2, ::2].float().logsumexp(2, keepdim=True)


def row_gradient(make: Miniature, real: RowGradient) -> Iterator[Trial]:
    x = logits_like(make, real.x)
    if real.stats is None:
        _normalise_some(x)
    by_sample = x.transpose(0, 1) if real.time_major else x
    batch, time, classes = by_sample.shape
    columns = _columns(make, real.columns, batch, classes)
    problem = real._replace(
        x=x,
        grad=make.strided_result(real.grad, *x.shape),
        stats=None if real.stats is None else _stats_of(make, real.stats, by_sample),
        frames=make.holding(real.frames, make.lengths(batch, time)),
        scale=make.factors(real.scale, batch),
        upstream=upstream_like(make, real.upstream, batch),
        columns=columns,
        posterior=_posterior(make, real.posterior, batch, time, columns.shape[1]),
    )
    # Without stats, all of these share a variant.
    choices = DENSE_FRAMES if real.stats is None else [real.dense]
    for dense in choices:
        yield Trial((problem._replace(dense=dense),), lambda problem, _: [problem.grad])


def ctc_chunk(make: Miniature, real: CtcChunk) -> Iterator[Trial]:
    def results(chunk: CtcChunk, _: None) -> list[Tensor | None]:
        numbers = list(range(1, count + 1)) if isinstance(chunk.rows, int) else chunk.rows
        # Where every class is a label, the excess is only rounding. So its error is absolute.
        excess = None if chunk.excess is None else 1 + chunk.excess.flatten()[numbers]
        return [None if chunk.mode == "loss" else chunk.logits, chunk.feedback, excess]

    logits = logits_like(make, real.logits)
    count, classes = logits.shape
    batch = 2
    given = real.lattice
    time = count // batch + 2
    columns = _columns(make, given.columns, batch, classes)
    shape = (batch, time, columns.shape[1])
    label_logits = make.factors(given.label_logits, *shape).masked_fill_(columns[:, None] < 0, -inf)
    found = Lattice(
        frames=make.holding(given.frames, make.lengths(batch, time)),
        scale=make.factors(given.scale, batch),
        columns=columns,
        label_logits=label_logits,
        stats=_stats_of(make, given.stats, label_logits),
        posterior=None if given.posterior is None else _posterior(make, given.posterior, *shape),
    )
    chunk = real._replace(
        logits=logits,
        bias=make.factors(real.bias, classes),
        lattice=found,
        upstream=upstream_like(make, real.upstream, batch),
        excess=make.result(real.excess, batch, time),
        feedback=make.normal(real.feedback, count, classes),
        scratch=make.result(real.scratch, count, columns.shape[1]),
    )
    for first_or_picked in (1, make.distinct(batch * time, count)):
        yield Trial((chunk._replace(rows=first_or_picked),), results)


def label_layer(
    make: Miniature, real: CtcColumns, weight: Tensor, bias: Tensor | None, real_out: LabelLayer
) -> Iterator[Trial]:
    def results(
        found: CtcColumns, weight: Tensor, bias: Tensor | None, out: LabelLayer, _: None
    ) -> LabelLayer:
        return out

    classes = make.width(len(weight), _MOST_COLUMNS)
    width = make.width(weight.shape[1], trial.MOST_CHANNELS)
    batch = 2
    size = make.count(real_out.targets.shape[1], trial.LONG_LABELS)
    columns = _columns(make, real.columns, batch, classes)
    found = CtcColumns(
        frames=make.result(real.frames, batch),
        sizes=make.holding(real.sizes, make.lengths(batch, size)),
        columns=columns,
        places=make.holding(real.places, make.integers(0, classes, batch, PLANES, size + 1)),
    )
    out = LabelLayer(
        columns=columns,
        weight=make.result(real_out.weight, *columns.shape, width),
        offsets=make.result(real_out.offsets, batch, 1, columns.shape[1]),
        targets=make.result(real_out.targets, batch, size),
        sizes=make.result(real_out.sizes, batch),
    )
    arguments = (found, make.normal(weight, classes, width), make.normal(bias, classes), out)
    yield Trial(arguments, results)


def dead_frames(
    make: Miniature, frames: Tensor, upstream: Tensor | None, fed: Tensor | None, dead: Tensor
) -> Iterator[Trial]:
    def results(
        frames: Tensor, upstream: Tensor | None, fed: Tensor | None, dead: Tensor, _: None
    ) -> list[Tensor]:
        return [dead]

    batch = 3 if fed is None else make.batch(fed, 3)
    time = 37
    if fed is not None:
        fed = make.normal(fed, batch, time, make.width(fed.shape[2], trial.MOST_CHANNELS))
        if fed.stride(1):  # or all of its frames are one
            fed[:, 1::2].zero_()
    lengths = make.holding(frames, make.lengths(batch, time // 2))
    arguments = (lengths, upstream_like(make, upstream, batch), fed, make.result(dead, batch, time))
    yield Trial(arguments, results)


def align(make: Miniature, real: AlignProblem, real_out: Alignment) -> Iterator[Trial]:
    batch = make.batch(real.x, 2)
    size = _target_size(make, real.longest, real.x.shape[1])
    classes = make.width(real.x.shape[2], _SWEPT_CLASSES)
    blank = min(real.blank, classes - 1)
    targets = _targets(make, batch, size, classes, blank)
    wildcard = -1 if real.wildcard == blank else real.wildcard
    if wildcard is not None:
        targets[:, 1::97] = wildcard
    time = max(_frames_for(targets), make.count(real.x.shape[1], trial.LONG_FRAMES))
    frames = time - make.lengths(batch, _SPARE_FRAMES // 2).flip(0)
    sizes = make.lengths(batch, size if classes > 1 else 0)
    problem = real._replace(
        x=make.normal(real.x, batch, time, classes),
        targets=make.holding(real.targets, targets),
        input_lengths=make.holding(real.input_lengths, frames),
        target_lengths=make.holding(real.target_lengths, sizes),
        blank=blank,
        longest=size,
        wildcard=wildcard,
    )
    out = Alignment(
        labels=make.result(real_out.labels, batch, time),
        scores=make.result(real_out.scores, batch, time),
        found=make.holding(real_out.found, torch.zeros_like(frames)),
    )
    yield Trial((problem, out), lambda problem, out, _: out)
