"""Compiles what the Triton launchers launch, for a GPU that need not be there.

    python -m devtools.compile_triton cuda:90 [case ...]

prints a JSON record of each launch. Nothing runs: the tensors are on the CPU, and Triton
specialises on them exactly as it would in a launch.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import fastctc
from devtools.cases.conv import causal, depthwise_case, gate_case, glu_case, run
from devtools.triton_modules import kernel_modules
from fastctc._linear.memory import padded_stride
from fastctc._primitives import empty_gradient
from fastctc._primitives.align import Alignment, AlignProblem
from fastctc._primitives.chunks import CHUNK_MODES, CtcChunk, Lattice
from fastctc._primitives.ctc_head import LabelLayer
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
from fastctc.backends import availability
from fastctc.backends.triton import backend
from fastctc.kernels.common.launch import options_for

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
# B, T, V, L, and how the call differs from a padded float32 "mean" from logits
CASES = {
    "char": (2, 300, 32, 200, {}),
    "owsm": (2, 9, 50_002, 5, {"dtype": BF16, "padded": False, "weighted": True}),
    "ones": (1, 1, 1, 1, {"dtype": F16, "reduction": "none", "from_logits": False}),
    "tiled": (2, 5_001, 5, 5_000, {"dense": "none", "from_logits": False, "reduction": "sum"}),
    "log-probs": (2, 9, 50_002, 5, {"dtype": BF16, "from_logits": False, "dense": "normalised"}),
    "char log-probs": (2, 300, 32, 200, {"from_logits": False}),
    "widest": (2, 1_600, 500, 1_500, {"dtype": F16, "normalized": True}),
    "strided": (2, 40, 77, 9, {"strides": (1 << 31, 1, 40), "grad": False}),
}


def call(
    batch,
    time,
    width,
    size,
    *,
    dtype=F32,
    padded=True,
    weighted=False,
    normalized=False,
    reduction="mean",
    from_logits=True,
    dense="all",
    grad=True,
    strides=None,
):
    x = torch.empty(time, batch, width, dtype=dtype).transpose(0, 1)
    if strides:
        x = torch.empty_strided(x.shape, strides, dtype=dtype)
    targets = torch.empty((batch, size) if padded else (batch * size,), dtype=torch.int64)
    lengths = torch.empty(batch, dtype=torch.int64)
    weight = torch.empty(batch) if weighted else None
    normalizer = torch.empty(()) if normalized else None
    labels = CtcLabels(targets, lengths, lengths, weight, normalizer)
    problem = CtcProblem(x, labels, CtcOptions(0, size, reduction, weighted), from_logits, grad)
    loss, scale, frames, stats, columns, posterior = results = empty_ctc_results(problem)
    backend.ctc_forward(problem, results)
    saved = (frames, scale, loss, columns, posterior if grad else scale)
    backend.row_gradient(RowGradient(x, empty_gradient(x), stats, *saved, dense))


def call_tokens(shape, dtype, *, options=(1.0, 0.0, 0.0, 0.0), weighted=False, transposed=False):
    x = torch.empty(shape, dtype=dtype)
    x = x.transpose(1, 2) if transposed else x
    real, options = torch.empty(x.shape[0] * x.shape[1]), TokenOptions(*options)
    weights = (real.bool(), real, torch.empty(x.shape[2])) if weighted else [None] * 3
    problem = TokenProblem(x, Tokens(real.long(), *weights), -100, options)
    reduction = "sum" if weighted else "mean"
    _, divisor, labels, terms, _ = backend.token_total(problem, None, reduction)
    grad = x if transposed else empty_gradient(x)
    for upstream in (real, None):
        saved = (labels, terms, weights[2], upstream, divisor)
        backend.token_gradient(TokenGradient(x, grad, *saved, options))


def empty_chunk(width, dtype):
    return torch.empty(3, padded_stride(width), dtype=dtype)[:, :width]


def call_chunk(width, dtype, *, options=(1.0, 0.0, 0.0, 0.0), weighted=False, stats=False):
    """As `linear_cross_entropy` does."""
    x, real = empty_chunk(width, dtype), torch.empty(3)
    weights = (real, torch.empty(width)) if weighted else (None, None)
    found = TokenStats(real, real, real.long(), real, real) if stats else None
    tokens = Tokens(real.long(), real.bool(), *weights)
    problem = TokenProblem(x, tokens, -100, TokenOptions(*options), found)
    backend.token_chunk(
        TokenChunk(problem, real, True, real if weighted else None, torch.empty(()))
    )
    backend.total(real, torch.empty(()))


def call_stats(width, dtype, options=(1.0, 0.0, 0.0, 0.0)):
    """With the statistics in forward, and with their gradients in backward."""
    x, real = empty_chunk(width, dtype), torch.empty(3)
    tokens = Tokens(real.long(), real.bool(), None, None)
    problem = TokenProblem(x, tokens, -100, TokenOptions(*options))
    stats = TokenStats(real, real, real.long(), real, real)
    backend.token_chunk(TokenChunk(problem._replace(stats=stats), real, with_gradient=False))
    of_stats = problem._replace(stats_upstream=torch.empty(len(x), 3))
    backend.token_chunk(TokenChunk(of_stats, real, with_gradient=True))


def call_head(width, dtype, modes):
    logits = empty_chunk(width, dtype)
    real, columns = torch.empty(2, 5, 4), torch.empty(2, 4, dtype=torch.int32)
    for mode in modes:
        feedback, scratch = (logits, real) if mode == "feedback" else (None, None)
        excess, posterior = (
            real if feedback is None else None,
            real if mode in CHUNK_MODES[2:] else None,
        )
        lattice = Lattice(columns, real, columns, real, real, posterior)
        for upstream, bias in [(real, logits[0]), *[(None, None)] * (mode == "gradient")]:
            rest = (upstream, excess, feedback, scratch)
            backend.ctc_chunk(CtcChunk(logits, mode, 0, bias, lattice, *rest))
    hidden, sizes = torch.empty(2, 5, 64, dtype=dtype), columns.long()
    out = LabelLayer(columns, hidden, hidden, sizes, sizes)
    backend.label_layer(CtcColumns(*[columns] * 4), torch.empty(width, 64), logits[0], out)
    backend.dead_frames(columns, real, hidden, columns.bool())
    grad = torch.empty(width, 16, dtype=dtype)
    backend.rescale(grad.float(), real, grad)
    backend.rescale(grad[:1, :1], real, grad[:1, :1])
    backend.rescale(grad, real, grad)


def call_align(time, size, dtype, from_logits=False, wildcard=None):
    x, labels = torch.empty(2, time, 32, dtype=dtype), torch.empty(2, time, dtype=torch.int64)
    problem = AlignProblem(x, labels, labels, labels, 0, size, from_logits, wildcard)
    backend.align(problem, Alignment(labels, labels.float(), labels.bool()))


EVERYTHING = dict(options=(0.5, 30.0, 0.1, 1e-4), weighted=True)
HEAD_CASES = {
    "gpt": lambda: call_tokens((1, 9, 50_257), BF16),
    "capped": lambda: call_tokens((2, 3, 50_257), BF16, **EVERYTHING),
    "pixels": lambda: call_tokens((2, 21, 64), F32, transposed=True, **EVERYTHING),
    "one token": lambda: call_tokens((1, 1, 1), F16, options=(2.0, 0.0, 0.1, 0.0)),
    "stats": lambda: call_stats(128_256, BF16),
    "capped stats": lambda: call_stats(50_257, F32, (0.5, 30.0, 0.1, 0.0)),
    "narrow stats": lambda: call_stats(20, F16),
    "gpt head": lambda: call_chunk(50_257, BF16),
    "llama head": lambda: call_chunk(128_256, BF16),
    "bpe token head": lambda: call_chunk(16_001, BF16, stats=True),
    "widest token head": lambda: call_chunk(65_536, F16, stats=True),
    "widest with options": lambda: call_chunk(57_344, F16, stats=True, **EVERYTHING),
    "gemma head": lambda: call_chunk(256_000, BF16, stats=True, **EVERYTHING),
    "float32 token head": lambda: call_chunk(32_000, F32),
    "narrow token head": lambda: call_chunk(300, BF16, **EVERYTHING),
    "one token class": lambda: call_chunk(1, F32),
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
GELU = {"activation": "gelu", "dropout_p": 0.1}
MAMBA = {"activation": "silu", "padding": "causal"}
PACKED = {"seq_idx": torch.zeros(2, 9, dtype=torch.int64)}
GATES = {"gate": True, "input_gate": True}


def channels_first(case):
    return case | {"x": case["x"].mT.contiguous().mT}


def with_everything(channels, size, dtype):
    for state, options in [(size - 1, {}), (None, PACKED)]:
        case = depthwise_case(2, 9, channels, size, dtype=dtype, state=state, **GATES)
        run(case, residual=True, **MAMBA, **options)


def along_time(batch, time, size, dtype, *, state=None, is_packed=False, mixed=False):
    """`causal_conv1d_fn` on a contiguous input. If `mixed`, the upstream gradient is not."""
    case = channels_first(depthwise_case(batch, time, 2048, size, dtype=dtype, state=state))
    upstream = case["x"].contiguous() if mixed else case["x"]
    seq_idx = torch.zeros(batch, time, dtype=torch.int64) if is_packed else None
    with mock.patch("fastctc._ops.conv.convolution._is_on_gpu", return_value=True):
        run(case, op=causal, upstream=upstream, seq_idx=seq_idx, activation="silu")


CONV_CASES = {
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
    "along-time-shapes": lambda: [along_time(*shape, 4, BF16) for shape in [(1, 8), (16, 704)]],
    "along-time-float32": lambda: along_time(2, 16, 4, F32, state=3),
    "along-time-packed": lambda: along_time(2, 16, 4, BF16, is_packed=True),
    "along-time-odd": lambda: along_time(2, 9, 4, F16, is_packed=True),
    "along-time-mixed": lambda: along_time(2, 10, 4, BF16, state=3, mixed=True),
    "along-time-long": lambda: along_time(2, 16, 31, BF16, state=30),
    "lfm2": lambda: run(depthwise_case(2, 9, 2048, 3, dtype=BF16, **GATES), padding="causal"),
    "short-everything": lambda: with_everything(2048, 4, F16),
    "short-unaligned": lambda: with_everything(77, 4, F32),
    "long-everything": lambda: with_everything(2048, 31, BF16),
}
EVERYWHERE = ["conv-gate", "glu", "causal", "causal-packed", "along-time"]


def describe(kernel):
    if "ptx" not in kernel.asm:
        code = kernel.asm["amdgcn"]
        return {
            "spilled": int(re.search(r"vgpr_spill_count:\s*(\d+)", code)[1]),
            "atomics": "atomic" in code,
        }
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = kernel.asm["ptx"]
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": sum(map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", usage))),
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
        "wide_loads": bool(re.search(r"ld\.global\S*\.v4\.b32", ptx)),
        "wide_stores": bool(re.search(r"st\.global\S*\.v4\.b32", ptx)),
    }


def main(target, *cases):
    vendor, arch = target.split(":")
    gpu = GPUTarget("cuda", int(arch), 32) if vendor == "cuda" else GPUTarget("hip", arch, 64)
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: gpu
    )
    triton.runtime.driver.set_active(driver)
    torch.version.hip = "7.0" if vendor == "hip" else None
    records = []

    def compile_only(kernel, grid, *args, **settings):
        compiled = kernel.warmup(*args, grid=grid, **options_for(settings, rocm=vendor == "hip"))
        threads = compiled.metadata.num_warps * gpu.warp_size
        launch = {"threads": threads, "shared": compiled.metadata.shared, "hash": compiled.hash}
        records.append({"case": case, "kernel": compiled.name, **launch, **describe(compiled)})

    for module in kernel_modules():
        module.launch = compile_only
    availability.why_unavailable = lambda *_: None
    # A convolution takes seconds to compile, so by default only one GPU gets all of them.
    for case in cases or [*CASES, *HEAD_CASES, *(CONV_CASES if arch == "90" else EVERYWHERE)]:
        if case in HEAD_CASES | CONV_CASES:
            with fastctc.use_backend("triton"):
                (HEAD_CASES | CONV_CASES)[case]()
            continue
        *shape, options = CASES[case]
        call(*shape, **options)
    print(json.dumps(records))


if __name__ == "__main__":
    main(*sys.argv[1:])
