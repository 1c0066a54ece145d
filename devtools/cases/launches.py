"""Calls that reach each variant of the Triton kernels, for devtools/compile_triton.py.

They are never run, so most of their tensors are empty, and one may stand for several.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias
from unittest import mock

import torch
from torch import Tensor

import fastctc
from devtools.cases.conv import Case, causal, depthwise_case, gate_case, glu_case, run
from fastctc._linear.memory import padded_stride
from fastctc._primitives import empty_gradient
from fastctc._primitives.align import Alignment, AlignProblem
from fastctc._primitives.cells import TOKEN_FIELDS, CellGradient, CellRows, Transcripts
from fastctc._primitives.chunks import CHUNK_MODES, CtcChunk, Lattice
from fastctc._primitives.ctc_head import LabelLayer
from fastctc._primitives.divergence import (
    DivergenceGradient,
    DivergenceOptions,
    DivergenceProblem,
    DivergenceRows,
    HardTerms,
)
from fastctc._primitives.dropout import dropout_rule
from fastctc._primitives.joiner import Joiner, JoinerCells, JoinerGradient, JoinerScores
from fastctc._primitives.lattice import (
    CtcColumns,
    CtcLabels,
    CtcOptions,
    CtcProblem,
    empty_ctc_results,
)
from fastctc._primitives.rows import RowGradient
from fastctc._primitives.tokens import (
    TokenChunk,
    TokenGradient,
    TokenOptions,
    TokenProblem,
    Tokens,
    TokenStats,
)
from fastctc._primitives.transducer import ArcOptions, TransducerProblem, TransducerResults
from fastctc.backends.triton import backend

Cases: TypeAlias = dict[str, Callable[[], object]]

F32 = torch.float32
BF16 = torch.bfloat16
F16 = torch.float16
PLAIN = TokenOptions(scale=1.0, softcap=0.0, smoothing=0.0, z_loss=0.0)
EVERY_OPTION = TokenOptions(scale=0.5, softcap=30.0, smoothing=0.1, z_loss=1e-4)


def call_ctc(
    batch: int,
    time: int,
    width: int,
    size: int,
    *,
    dtype: torch.dtype = F32,
    padded: bool = True,
    weighted: bool = False,
    normalized: bool = False,
    reduction: str = "mean",
    from_logits: bool = True,
    dense: str = "all",
    grad: bool = True,
    strides: Sequence[int] | None = None,
) -> None:
    x = torch.empty(time, batch, width, dtype=dtype).transpose(0, 1)
    if strides:
        x = torch.empty_strided(x.shape, strides, dtype=dtype)
    lengths = torch.empty(batch, dtype=torch.int64)
    labels = CtcLabels(
        targets=torch.empty((batch, size) if padded else (batch * size,), dtype=torch.int64),
        input_lengths=lengths,
        target_lengths=lengths,
        sample_weight=torch.empty(batch) if weighted else None,
        normalizer=torch.empty(()) if normalized else None,
    )
    options = CtcOptions(blank=0, longest=size, reduction=reduction, zero_infinity=weighted)
    problem = CtcProblem(x, labels, options, from_logits, need_grad=grad)
    results = empty_ctc_results(problem)
    backend.ctc_forward(problem, results)
    gradient = RowGradient(
        x=x,
        grad=empty_gradient(x),
        stats=results.stats,
        frames=results.frames,
        scale=results.scale,
        upstream=results.loss,
        columns=results.columns,
        posterior=results.posterior if grad and results.posterior is not None else results.scale,
        dense=dense,
    )
    backend.row_gradient(gradient)


CTC_CASES: Cases = {
    "char": lambda: call_ctc(2, 300, 32, 200),
    "owsm": lambda: call_ctc(2, 9, 50_002, 5, dtype=BF16, padded=False, weighted=True),
    "ones": lambda: call_ctc(1, 1, 1, 1, dtype=F16, reduction="none", from_logits=False),
    "tiled": lambda: call_ctc(2, 5_001, 5, 5_000, dense="none", from_logits=False, reduction="sum"),
    "log-probs": lambda: call_ctc(
        2, 9, 50_002, 5, dtype=BF16, from_logits=False, dense="normalised"
    ),
    "char log-probs": lambda: call_ctc(2, 300, 32, 200, from_logits=False),
    "widest": lambda: call_ctc(2, 1_600, 500, 1_500, dtype=F16, normalized=True),
    "strided": lambda: call_ctc(2, 40, 77, 9, strides=(1 << 31, 1, 40), grad=False),
}


def call_tokens(
    shape: Sequence[int],
    dtype: torch.dtype,
    *,
    options: TokenOptions = PLAIN,
    weighted: bool = False,
    transposed: bool = False,
) -> None:
    """As `cross_entropy` does."""
    x = torch.empty(shape, dtype=dtype)
    if transposed:
        x = x.transpose(1, 2)
    by_token = torch.empty(x.shape[0] * x.shape[1])
    if weighted:
        tokens = Tokens(by_token.long(), by_token.bool(), by_token, torch.empty(x.shape[2]))
    else:
        tokens = Tokens(by_token.long(), mask=None, token_weight=None, weight=None)
    problem = TokenProblem(x, tokens, -100, options)
    reduction = "sum" if weighted else "mean"
    _, divisor, labels, terms, _ = backend.token_total(problem, None, reduction)
    grad = x if transposed else empty_gradient(x)
    for upstream in (by_token, None):
        gradient = TokenGradient(x, grad, labels, terms, tokens.weight, upstream, divisor, options)
        backend.token_gradient(gradient)


def empty_chunk(width: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(3, padded_stride(width), dtype=dtype)[:, :width]


def empty_stats(by_token: Tensor) -> TokenStats:
    return TokenStats(
        log_probs=by_token,
        entropy=by_token,
        argmax=by_token.long(),
        logsumexp=by_token,
        mean_logit=by_token,
    )


def call_chunk(
    width: int,
    dtype: torch.dtype,
    *,
    options: TokenOptions = PLAIN,
    weighted: bool = False,
    stats: bool = False,
) -> None:
    """As `linear_cross_entropy` does."""
    x = empty_chunk(width, dtype)
    by_token = torch.empty(len(x))
    tokens = Tokens(
        target=by_token.long(),
        mask=by_token.bool(),
        token_weight=by_token if weighted else None,
        weight=torch.empty(width) if weighted else None,
    )
    chunk = TokenChunk(
        TokenProblem(x, tokens, -100, options, empty_stats(by_token) if stats else None),
        losses=by_token,
        with_gradient=True,
        upstream=by_token if weighted else None,
        divisor=torch.empty(()),
    )
    backend.token_chunk(chunk)
    backend.total(by_token, torch.empty(()))


def call_stats(width: int, dtype: torch.dtype, options: TokenOptions = PLAIN) -> None:
    """With the statistics in forward, and with their gradients in backward."""
    x = empty_chunk(width, dtype)
    by_token = torch.empty(len(x))
    tokens = Tokens(by_token.long(), by_token.bool(), token_weight=None, weight=None)
    forward = TokenProblem(x, tokens, -100, options, stats=empty_stats(by_token))
    backend.token_chunk(TokenChunk(forward, by_token, with_gradient=False))
    backward = TokenProblem(x, tokens, -100, options, stats_upstream=torch.empty(len(x), 3))
    backend.token_chunk(TokenChunk(backward, by_token, with_gradient=True))


def call_divergence(
    width: int,
    dtype: torch.dtype,
    kind: str,
    *,
    softcap: float = 0.0,
    hard: bool = False,
    transposed: bool = False,
) -> None:
    """As the soft losses do, on whole rows and on a shard's."""
    x = torch.empty(1, width, 3, dtype=dtype).mT if transposed else empty_chunk(width, dtype)[None]
    by_token = torch.empty(3)
    is_soft = kind == "probabilities"
    rows = DivergenceRows(
        x=x,
        teacher=torch.empty(x.shape) if is_soft else x,
        live=by_token.bool(),
        class_weight=torch.empty(width) if is_soft else None,
        options=DivergenceOptions(kind, 0.5, 1.0, softcap, 1.0, 0.0 if is_soft else softcap, 0.0),
    )
    for with_scan, with_sums in [(True, True), (True, False), (False, True)]:
        backend.divergence(DivergenceProblem(rows, by_token, with_scan, with_sums))
    terms = HardTerms(by_token.int(), by_token, 2.0, 0.5) if hard else None
    backend.divergence_gradient(DivergenceGradient(rows, by_token, by_token, 0.0, terms, x))


def call_head(width: int, dtype: torch.dtype, modes: Sequence[str]) -> None:
    """The kernels of the fused CTC heads."""
    logits = empty_chunk(width, dtype)
    floats = torch.empty(2, 5, 4)
    integers = torch.empty(2, 4, dtype=torch.int32)
    for mode in modes:
        lattice = Lattice(
            frames=integers,
            scale=floats,
            columns=integers,
            label_logits=floats,
            stats=floats,
            posterior=floats if mode in ("gradient", "feedback") else None,
        )
        chunk = CtcChunk(logits, mode, rows=0, bias=logits[0], lattice=lattice, upstream=floats)
        if mode == "feedback":
            chunk = chunk._replace(feedback=logits, scratch=floats)
        else:
            chunk = chunk._replace(excess=floats)
        backend.ctc_chunk(chunk)
        if mode == "gradient":
            backend.ctc_chunk(chunk._replace(bias=None, upstream=None))

    hidden = torch.empty(2, 5, 64, dtype=dtype)
    sizes = integers.long()
    columns = CtcColumns(frames=integers, sizes=integers, columns=integers, places=integers)
    out = LabelLayer(columns=integers, weight=hidden, offsets=hidden, targets=sizes, sizes=sizes)
    backend.label_layer(columns, torch.empty(width, 64), logits[0], out)
    backend.dead_frames(integers, floats, hidden, integers.bool())

    grad = torch.empty(width, 16, dtype=dtype)
    backend.rescale(grad.float(), floats, grad)
    backend.rescale(grad[:1, :1], floats, grad[:1, :1])
    backend.rescale(grad, floats, grad)


def call_align(
    time: int,
    size: int,
    dtype: torch.dtype,
    from_logits: bool = False,
    wildcard: int | None = None,
) -> None:
    integers = torch.empty(2, time, dtype=torch.int64)
    problem = AlignProblem(
        x=torch.empty(2, time, 32, dtype=dtype),
        targets=integers,
        input_lengths=integers,
        target_lengths=integers,
        blank=0,
        longest=size,
        from_logits=from_logits,
        wildcard=wildcard,
    )
    backend.align(problem, Alignment(integers, integers.float(), integers.bool()))


HEAD_CASES: Cases = {
    "gpt": lambda: call_tokens((1, 9, 50_257), BF16),
    "capped": lambda: call_tokens((2, 3, 50_257), BF16, options=EVERY_OPTION, weighted=True),
    "pixels": lambda: call_tokens(
        (2, 21, 64), F32, transposed=True, options=EVERY_OPTION, weighted=True
    ),
    "one token": lambda: call_tokens(
        (1, 1, 1), F16, options=PLAIN._replace(scale=2.0, smoothing=0.1)
    ),
    "stats": lambda: call_stats(128_256, BF16),
    "capped stats": lambda: call_stats(50_257, F32, EVERY_OPTION._replace(z_loss=0.0)),
    "narrow stats": lambda: call_stats(20, F16),
    "gpt head": lambda: call_chunk(50_257, BF16),
    "llama head": lambda: call_chunk(128_256, BF16),
    "bpe token head": lambda: call_chunk(16_001, BF16, stats=True),
    "widest token head": lambda: call_chunk(65_536, F16, stats=True),
    "widest with options": lambda: call_chunk(
        57_344, F16, stats=True, options=EVERY_OPTION, weighted=True
    ),
    "gemma head": lambda: call_chunk(
        256_000, BF16, stats=True, options=EVERY_OPTION, weighted=True
    ),
    "float32 token head": lambda: call_chunk(32_000, F32),
    "narrow token head": lambda: call_chunk(300, BF16, options=EVERY_OPTION, weighted=True),
    "one token class": lambda: call_chunk(1, F32),
    "distillation": lambda: call_divergence(128_256, BF16, "forward"),
    "reverse distillation": lambda: call_divergence(50_257, F32, "reverse", hard=True),
    "mixed distillation": lambda: call_divergence(256_000, F16, "mixed", softcap=30.0, hard=True),
    "probabilities": lambda: call_divergence(1_000, BF16, "probabilities", softcap=30.0),
    "distilled pixels": lambda: call_divergence(21, F32, "mixed", transposed=True),
    "owsm head": lambda: call_head(50_002, BF16, CHUNK_MODES),
    "widest held": lambda: call_head(65_536, F16, ["gradient", "feedback"]),
    "wide head": lambda: call_head(128_256, F16, ["gradient", "feedback"]),
    "bpe head": lambda: call_head(16_001, BF16, ["gradient", "feedback"]),
    "float32 head": lambda: call_head(32_000, F32, ["gradient", "feedback"]),
    "char head": lambda: call_head(32, F32, ["feedback"]),
    "one class": lambda: call_head(1, F16, ["gradient"]),
    "align": lambda: call_align(750, 200, BF16, from_logits=True),
    "align long": lambda: call_align(2_100, 1_500, F32),
    "wildcard": lambda: call_align(750, 200, F16, wildcard=-1),
    "wildcard long": lambda: call_align(2_100, 1_500, F32, from_logits=True, wildcard=32),
}


def empty_transcripts(batch: int, states: int) -> Transcripts:
    labels = torch.empty(batch, states, dtype=torch.int32)
    return Transcripts(frames=labels, sizes=labels, labels=labels)


def call_rnnt(
    shape: tuple[int, int, int, int],
    dtype: torch.dtype,
    durations: Sequence[int] = (),
    *,
    from_logits: bool = True,
    strides: Sequence[int] | None = None,
) -> None:
    """As `rnnt_loss` does, and then the lattice as a bound needs it."""
    batch, time, states, _ = shape
    grad = torch.empty(shape, dtype=dtype)
    x = torch.empty_strided(shape, strides, dtype=dtype) if strides else grad
    transcripts = empty_transcripts(batch, states)
    scores = torch.empty(batch, time, states, TOKEN_FIELDS + len(durations))
    rows = CellRows(x, None, transcripts, 0, from_logits)
    backend.cell_scores(rows, scores)
    backend.cell_gradient(CellGradient(rows, scores, factor=scores, clamp=0.0, grad=grad))

    problem = TransducerProblem(
        scores, transcripts, ArcOptions(0, tuple(durations), from_logits, 0.0, 0.0, 0.0)
    )
    for shares, terms in [(None, scores), (scores, None), (scores, scores)]:
        backend.transducer_lattice(problem, TransducerResults(scores, shares, terms))


def call_joiner(
    shape: tuple[int, int, int, int, int],
    dtype: torch.dtype,
    activation: str | None = "relu",
    *,
    durations: int = 0,
    dropout: float = 0.0,
    transposed: bool = False,
    count: int = 3,
) -> None:
    """As `linear_rnnt_loss` does, on a chunk of `count` cells. `shape` is (B, T, S, H, V)."""
    batch, time, states, width, classes = shape
    transcripts = empty_transcripts(batch, states)
    joiner = Joiner(
        encoder=torch.empty(batch, time, width),
        predictor=torch.empty(batch, states, width),
        activation=activation,
        seed=torch.empty((), dtype=torch.int64) if dropout else None,
        dropout=dropout_rule(dropout),
    )
    weight = torch.empty(classes, width, dtype=dtype)
    bias = None if transposed else torch.empty(classes)
    if transposed:
        weight = weight.t().contiguous().t()
    scores = torch.empty(batch, time, states, TOKEN_FIELDS + durations)
    columns = transcripts.labels
    backend.joiner_scores(JoinerScores(joiner, transcripts, columns, weight, bias, scores))

    cells = torch.empty(2 * count, dtype=torch.int64)[count:]
    chosen = JoinerCells(joiner, transcripts, cells)
    backend.joiner_rows(chosen, torch.empty(count, width, dtype=dtype))
    logits = torch.empty(count, padded_stride(classes), dtype=dtype)[:, :classes]
    rows = CellRows(logits, cells, transcripts, classes - durations - 1, from_logits=True)
    backend.cell_scores(rows, scores)
    backend.cell_gradient(CellGradient(rows, scores, factor=scores, clamp=0.0, grad=logits))
    upstream = torch.empty(count, width)
    backend.joiner_gradient(JoinerGradient(chosen, upstream, joiner.encoder, joiner.predictor))


def transducer_at_other_shapes() -> None:
    call_joiner((1, 1, 80, 640, 1_024), BF16, count=1)
    call_joiner((16, 64, 400, 640, 4_096), BF16, count=32)


TRANSDUCER_CASES: Cases = {
    "rnnt": lambda: call_rnnt((2, 9, 5, 1_025), BF16),
    "tdt": lambda: call_rnnt((2, 9, 5, 1_030), F32, range(5)),
    "rnnt long": lambda: call_rnnt((1, 4_000, 1_001, 3), F16, from_logits=False),
    "tdt long": lambda: call_rnnt((1, 600, 600, 70), F16, range(8)),
    "most durations": lambda: call_rnnt((1, 4, 3, 77), F32, range(32), strides=(1 << 31, 1, 4, 12)),
    "transducer": lambda: call_joiner((2, 235, 76, 640, 1_024), BF16),
    "transducer shapes": transducer_at_other_shapes,
    "parakeet": lambda: call_joiner((2, 235, 76, 640, 8_198), BF16, durations=5, dropout=0.2),
    "tanh joiner": lambda: call_joiner((2, 9, 200, 320, 500), F32, "tanh", dropout=0.1),
    "odd joiner": lambda: call_joiner(
        (2, 9, 20, 77, 301), F16, "sigmoid", durations=32, dropout=0.1, transposed=True
    ),
    "one channel": lambda: call_joiner((1, 1, 1, 1, 2), F32, "leaky_relu"),
    "linear joiner": lambda: call_joiner((2, 9, 90, 100, 301), F32, None, durations=2),
}

GELU: dict[str, Any] = {"activation": "gelu", "dropout_p": 0.1}
MAMBA: dict[str, Any] = {"activation": "silu", "padding": "causal"}
PACKED: dict[str, Any] = {"seq_idx": torch.zeros(2, 9, dtype=torch.int64)}
GATES: dict[str, Any] = {"gate": True, "input_gate": True}


def channels_first(case: Case) -> Case:
    return case | {"x": case["x"].mT.contiguous().mT}


def with_everything(channels: int, size: int, dtype: torch.dtype) -> None:
    """One call has an initial state, and the other has packed documents."""
    with_state = depthwise_case(2, 9, channels, size, dtype=dtype, state=size - 1, **GATES)
    run(with_state, residual=True, **MAMBA)
    without_state = depthwise_case(2, 9, channels, size, dtype=dtype, **GATES)
    run(without_state, residual=True, **MAMBA, **PACKED)


def along_time(
    batch: int,
    time: int,
    size: int,
    dtype: torch.dtype,
    *,
    state: int | None = None,
    is_packed: bool = False,
    mixed: bool = False,
) -> None:
    """`causal_conv1d_fn` on a contiguous input. If `mixed`, the upstream gradient is not."""
    case = channels_first(depthwise_case(batch, time, 2048, size, dtype=dtype, state=state))
    upstream = case["x"].contiguous() if mixed else case["x"]
    seq_idx = torch.zeros(batch, time, dtype=torch.int64) if is_packed else None
    with mock.patch("fastctc._ops.conv.convolution._is_on_gpu", return_value=True):
        run(case, op=causal, upstream=upstream, seq_idx=seq_idx, activation="silu")


def along_time_at_other_shapes() -> None:
    along_time(1, 8, 4, BF16)
    along_time(16, 704, 4, BF16)


def call_subsample(
    shape: Sequence[int], dtype: torch.dtype, trains_input: bool = False, **options: Any
) -> None:
    *sizes, channels = shape
    x = torch.empty(sizes, dtype=dtype, requires_grad=trains_input)
    module = fastctc.SubsampleConv2d(channels, dtype=dtype)
    out = fastctc.subsample_conv2d(x, *module.parameters(), **options)
    out.backward(torch.empty_like(out))


def subsample_at_other_shapes() -> None:
    call_subsample((1, 1, 1, 256), BF16, lengths=[1])
    call_subsample((16, 64, 80, 256), BF16, lengths=[1] * 16, padding="causal")


CONV_CASES: Cases = {
    "conv-gate": lambda: run(gate_case(2, 9, 2048, 31, dtype=BF16), lengths=[9, 4], **GELU),
    "conv-shapes": lambda: [
        run(gate_case(*shape, 2048, 31, dtype=BF16), **GELU) for shape in [(1, 1), (16, 16), (3, 7)]
    ],
    "conv-float32": lambda: run(gate_case(2, 9, 2048, 31), lengths=[9, 4], **GELU),
    "conv-merge": lambda: run(depthwise_case(2, 9, 2048, 31, dtype=F16), residual=True),
    "conv-ones": lambda: run(gate_case(1, 1, 1, 1), activation="silu", frozen=["x", "bias"]),
    "conv-longest": lambda: run(depthwise_case(2, 9, 77, 255, gate=True), lengths=[9, 4]),
    "glu": lambda: run(glu_case(2, 9, 1024, 31, dtype=BF16), lengths=[9, 4]),
    "glu-float32": lambda: run(glu_case(2, 9, 1024, 31), gate="silu", padding="causal"),
    "causal": lambda: run(depthwise_case(2, 9, 2048, 4, dtype=BF16), **MAMBA),
    "causal-shapes": lambda: [
        run(depthwise_case(*shape, 2048, 4, dtype=BF16), lengths=[1] * shape[0], **MAMBA)
        for shape in [(1, 1), (16, 16), (3, 700)]
    ],
    "causal-packed": lambda: run(depthwise_case(2, 9, 2048, 4, dtype=BF16), **MAMBA, **PACKED),
    "causal-transposed": lambda: run(
        channels_first(depthwise_case(2, 9, 2048, 4, dtype=BF16)), **MAMBA
    ),
    "along-time": lambda: along_time(2, 16, 4, BF16),
    "along-time-shapes": along_time_at_other_shapes,
    "along-time-float32": lambda: along_time(2, 16, 4, F32, state=3),
    "along-time-packed": lambda: along_time(2, 16, 4, BF16, is_packed=True),
    "along-time-odd": lambda: along_time(2, 9, 4, F16, is_packed=True),
    "along-time-mixed": lambda: along_time(2, 10, 4, BF16, state=3, mixed=True),
    "along-time-long": lambda: along_time(2, 16, 31, BF16, state=30),
    "subsample": lambda: call_subsample((2, 40, 128, 256), BF16, lengths=[40, 9]),
    "subsample-shapes": subsample_at_other_shapes,
    "subsample-input": lambda: call_subsample((2, 9, 5, 77), F32, True, activation="silu"),
    "lfm2": lambda: run(depthwise_case(2, 9, 2048, 3, dtype=BF16, **GATES), padding="causal"),
    "short-everything": lambda: with_everything(2048, 4, F16),
    "short-unaligned": lambda: with_everything(77, 4, F32),
    "long-everything": lambda: with_everything(2048, 31, BF16),
}
