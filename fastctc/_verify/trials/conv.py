"""The trials of the convolution."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastctc._primitives import conv, frame_mask
from fastctc._primitives.conv import ConvGradients, ConvProblem, ConvResults
from fastctc._verify.miniature import Miniature
from fastctc._verify.trials import trial
from fastctc._verify.trials.trial import Trial

_NARROWEST_STRIP = 32  # channels; fewer make no fewer programs


def _problem(make: Miniature, real: ConvProblem, most_channels: int) -> ConvProblem:
    channels = make.width(real.x.shape[2], most_channels)
    time = make.length(real.x.shape[1], trial.CONVOLVED_FRAMES)
    sample_size = trial.CONVOLVED_FRAMES * max(channels, _NARROWEST_STRIP)
    batch = make.batch(real.x, trial.ELEMENTS // sample_size + 1)
    # Lengths add code paths to the same variant, except where the kernels take none.
    takes_lengths = real.seq_idx is None and not conv.has_adjacent_frames(real.x)
    lengths = make.holding(real.lengths, make.lengths(batch, time))
    if lengths is None and takes_lengths and make.may_grow:
        lengths = make.lengths(batch, time)
    documents = (make.integers(0, 40, batch, time) == 0).cumsum(1)
    documents[1:, -3:] = -1
    return real._replace(
        x=make.normal(real.x, batch, time, channels),
        gate=make.normal(real.gate, batch, time, channels),
        input_gate=make.normal(real.input_gate, batch, time, channels),
        initial_state=make.normal(real.initial_state, batch, real.left, channels),
        norm_weight=make.factors(real.norm_weight, channels),
        norm_bias=make.factors(real.norm_bias, channels),
        weight=_taps(make, real.weight, channels),
        bias=make.factors(real.bias, channels),
        lengths=lengths,
        seq_idx=make.holding(real.seq_idx, documents),
        seed=make.holding(real.seed, make.integers(0, 1 << 62)),
        eps=0.125,
        dropout_p=0.0 if real.seed is None else 0.25,
    )


def _taps(make: Miniature, weight: Tensor, channels: int) -> Tensor:
    """Of both signs, and so small that the result stays where an activation bends."""
    size = weight.shape[2]
    return make.holding(weight, make.integers(-16, 17, channels, 1, size) / (16 * size**0.5))


def conv_forward(make: Miniature, real: ConvProblem, real_out: ConvResults) -> Iterator[Trial]:
    def results(problem: ConvProblem, out: ConvResults, _: None) -> list[Tensor | None]:
        stats = out.stats
        if stats is not None and problem.lengths is not None:
            stats = stats[frame_mask(problem.lengths, time)]
        return [out.out, stats, out.lengths]

    problem = _problem(make, real, trial.MOST_CHANNELS)
    batch, time, channels = problem.x.shape
    out = ConvResults(
        out=make.strided_result(real_out.out, batch, time, channels),
        stats=make.result(real_out.stats, batch, time, 2),
        lengths=make.result(problem.lengths, batch),
    )
    yield Trial((problem, out), results)


def conv_backward(
    make: Miniature, real: ConvProblem, stats: Tensor | None, upstream: Tensor, grads: ConvGradients
) -> Iterator[Trial]:
    yield _backward(make, _problem(make, real, trial.MOST_CHANNELS), stats, upstream, grads)
    if not make.may_grow:
        # Only few channels leave room for as many partial sums as a long input has.
        many_frames = _problem(Miniature(may_grow=True), real, _NARROWEST_STRIP)
        yield _backward(make, many_frames, stats, upstream, grads)


def _backward(
    make: Miniature,
    problem: ConvProblem,
    stats: Tensor | None,
    upstream: Tensor,
    grads: ConvGradients,
) -> Trial:
    def results(
        problem: ConvProblem, stats: Tensor | None, upstream: Tensor, grads: ConvGradients, _: None
    ) -> ConvGradients:
        return grads

    shape = problem.x.shape
    batch, _, channels = shape
    wanted = ConvGradients(
        x=make.strided_result(grads.x, *shape),
        gate=make.strided_result(grads.gate, *shape),
        norm_weight=make.result(grads.norm_weight, channels),
        norm_bias=make.result(grads.norm_bias, channels),
        weight=make.result(grads.weight, *problem.weight.shape),
        bias=make.result(grads.bias, channels),
        input_gate=make.strided_result(grads.input_gate, *shape),
        initial_state=make.result(grads.initial_state, batch, problem.left, channels),
    )
    if stats is not None:
        stats = make.holding(stats, _norm_stats(problem))
    arguments = (problem, stats, make.normal(upstream, *shape), wanted)
    return Trial(arguments, results)


def _norm_stats(problem: ConvProblem) -> Tensor:
    """They do not depend on the taps, so one will do."""
    one_tap = problem._replace(weight=problem.weight[..., :1], left=0, gate=None, seed=None)
    stats = problem.x.new_empty(*problem.x.shape[:2], 2, dtype=torch.float32)
    conv.conv_forward(one_tap, ConvResults(torch.empty_like(problem.x), stats, None))
    return stats
