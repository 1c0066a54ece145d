"""The trials of cross-entropy's primitives."""

from collections.abc import Iterator
from math import prod

from torch import Tensor

from fastctc._primitives import MaybeTensor
from fastctc._primitives.tokens import (
    TokenChunk,
    TokenGradient,
    TokenOptions,
    TokenProblem,
    TokenResults,
    Tokens,
    TokenStats,
    TokenTotal,
)
from fastctc._verify.miniature import Miniature
from fastctc._verify.trials import trial
from fastctc._verify.trials.trial import Trial

_FEW_CLASSES = 16


def logits_like(make: Miniature, x: Tensor, most_classes: int = trial.MOST_CLASSES) -> Tensor:
    """`(B, T, V)`, or a chunk's `(n, V)`."""
    classes = make.width(x.shape[-1], most_classes)
    rows = trial.rows_for(classes)
    if x.dim() == 2:
        return make.normal(x, make.count(len(x), rows), classes)
    batch = make.batch(x, 3)
    return make.normal(x, batch, make.count(x.shape[1], rows // batch), classes)


def upstream_like(make: Miniature, upstream: MaybeTensor, count: int) -> MaybeTensor:
    """One number, or one for each of `count`."""
    if upstream is None or upstream.dim() == 0:
        return make.factors(upstream)
    return make.normal(upstream, count)


def _options(real: TokenOptions, of_stats: bool) -> TokenOptions:
    """The same options are on, with values that are well conditioned. The z-loss makes no variant
    of its own, so it is on wherever it may be."""
    return TokenOptions(
        scale=1.0 if real.scale == 1 else 0.75,
        softcap=5.0 if real.softcap else 0.0,
        smoothing=0.125 if real.smoothing else 0.0,
        z_loss=0.0 if of_stats else 0.03125,
    )


def _problem(
    make: Miniature, real: TokenProblem, most_classes: int = trial.MOST_CLASSES
) -> TokenProblem:
    x = logits_like(make, real.x, most_classes)
    count = prod(x.shape[:-1])
    classes = x.shape[-1]
    target = make.integers(0, classes, count)
    target[1::7] = real.ignore_index
    mask = target.new_ones(count)
    mask[2::7] = 0
    tokens = Tokens(
        target=make.holding(real.tokens.target, target),
        mask=make.holding(real.tokens.mask, mask),
        token_weight=make.signed_weights(real.tokens.token_weight, count),
        weight=make.factors(real.tokens.weight, classes),
    )
    stats = None
    if real.stats is not None:
        stats = TokenStats._make(make.result(field, count) for field in real.stats)
    stats_upstream = make.factors(real.stats_upstream, count, 3)
    options = _options(real.options, of_stats=stats_upstream is not None)
    return TokenProblem(x, tokens, real.ignore_index, options, stats, stats_upstream)


def _found(problem: TokenProblem, labels: Tensor, terms: Tensor) -> list[Tensor | None]:
    """The four terms differ in size, so each is a result of its own."""
    return [labels, *terms[labels >= 0].unbind(1), *(problem.stats or ())]


def token_loss(make: Miniature, real: TokenProblem, real_out: TokenResults) -> Iterator[Trial]:
    def results(problem: TokenProblem, out: TokenResults, _: None) -> list[Tensor | None]:
        return [out.loss, out.weight, *_found(problem, out.labels, out.terms)]

    problem = _problem(make, real)
    count = len(problem.tokens.target)
    out = TokenResults._make(make.result(field, count, *field.shape[1:]) for field in real_out)
    yield Trial((problem, out), results)


def token_total(
    make: Miniature, real: TokenProblem, normalizer: Tensor | None, reduction: str
) -> Iterator[Trial]:
    def results(
        problem: TokenProblem, normalizer: Tensor | None, reduction: str, total: TokenTotal
    ) -> list[Tensor | None]:
        return [total.loss, total.divisor, *_found(problem, total.labels, total.terms)]

    yield Trial((_problem(make, real), make.factors(normalizer), reduction), results)
    if reduction != "none" and real.x.shape[-1] >= 2 * _FEW_CLASSES:
        many_tokens = _problem(make, real, _FEW_CLASSES)  # for the long sums
        yield Trial((many_tokens, make.factors(normalizer), reduction), results)


def total(make: Miniature, losses: Tensor, divisor: Tensor | None) -> Iterator[Trial]:
    count = make.length(len(losses), trial.MOST_ROWS)
    arguments = (make.factors(losses, count), make.factors(divisor))
    yield Trial(arguments, lambda losses, divisor, total: [total])


def token_chunk(make: Miniature, real: TokenChunk) -> Iterator[Trial]:
    def results(chunk: TokenChunk, _: None) -> list[Tensor | None]:
        return [chunk.problem.x, chunk.losses, *(chunk.problem.stats or ())]

    problem = _problem(make, real.problem)
    count = len(problem.x)
    chunk = real._replace(
        problem=problem,
        losses=make.result(real.losses, count),
        upstream=upstream_like(make, real.upstream, count),
        divisor=make.factors(real.divisor),
    )
    yield Trial((chunk,), results)


def token_gradient(make: Miniature, real: TokenGradient) -> Iterator[Trial]:
    x = logits_like(make, real.x)
    count = prod(x.shape[:-1])
    classes = x.shape[-1]
    labels = make.integers(0, classes, count)
    labels[1::7] = -1
    problem = real._replace(
        x=x,
        grad=x if real.grad is real.x else make.strided_result(real.grad, *x.shape),
        labels=make.holding(real.labels, labels),
        terms=make.factors(real.terms, count, 4),
        class_weight=make.factors(real.class_weight, classes),
        upstream=upstream_like(make, real.upstream, count),
        divisor=make.factors(real.divisor),
        options=_options(real.options, real.of_stats),
    )
    if not (real.options.smoothing or real.of_stats):
        problem.terms[:, 2] = 0
    yield Trial((problem,), lambda problem, _: [problem.grad])


def rescale(make: Miniature, source: Tensor, factor: Tensor, sink: Tensor) -> Iterator[Trial]:
    count = make.length(source.numel(), trial.ELEMENTS)
    values = make.factors(source, count)
    out = values if sink is source else make.result(sink, count)
    scale = make.holding(factor, values.new_full((), 0.75))
    yield Trial((values, scale, out), lambda source, factor, sink, _: [sink])
