"""Convolution inputs and float64 oracles, for the tests and the benchmarks.

A case is a dict of an op's tensor arguments. It is for `conv_gate` if it has `norm_weight`, and
otherwise for `glu_conv1d` if `x` has twice the weight's channels.
"""

import itertools

import pytest
import torch

import fastctc
from devtools.cases.ctc import UNIT_ROUNDOFF, bfloat16_roundings
from fastctc._core.op import TABLE
from fastctc.backends import cpu

FRAMES = ("x", "gate", "input_gate")  # the arguments that are (B, T, ...), if they are tensors
HALVES = [torch.bfloat16, torch.float16]
# For many shapes, which Triton's interpreter is too slow for.
NATIVE = [*(f"cpu-{isa}" for isa in cpu.SUPPORTED), "cuda-forward", "cuda-reverse"]
GPU = ["triton", "cuda-gpu"] * torch.cuda.is_available()
on_native = pytest.mark.parametrize("device", NATIVE + GPU, indirect=True)


def _random(shapes, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    return {k: torch.randn(shape, generator=generator).to(dtype) for k, shape in shapes.items()}


def depthwise_case(
    batch,
    time,
    channels,
    size,
    *,
    gate=False,
    input_gate=False,
    state=None,
    dtype=torch.float32,
    seed=0,
):
    """N(0, 1) throughout: weights near zero, as models start with, would hide a wrong tap. `state`
    is the number of frames in the initial state."""
    shapes = {"x": (batch, time, channels), "weight": (channels, 1, size), "bias": (channels,)}
    shapes |= {k: shapes["x"] for k, on in [("gate", gate), ("input_gate", input_gate)] if on}
    shapes |= {} if state is None else {"initial_state": (batch, state, channels)}
    return _random(shapes, dtype, seed)


def glu_case(batch, time, channels, size, *, dtype=torch.float32, seed=0):
    shapes = {"x": (batch, time, 2 * channels), "weight": (channels, 1, size), "bias": (channels,)}
    return _random(shapes, dtype, seed)


def packed(*rows):
    """`seq_idx` from the lengths of each row's documents. A negative one is that much padding."""
    return torch.tensor(
        [[i if n > 0 else -1 for i, n in enumerate(row) for _ in range(abs(n))] for row in rows]
    )


def gate_case(batch, time, channels, size, *, dtype=torch.float32, seed=0):
    shapes = {"x": (batch, time, 2 * channels), "norm_weight": (channels,)}
    shapes |= {"norm_bias": (channels,), "weight": (channels, 1, size), "bias": (channels,)}
    return _random(shapes, dtype, seed)


def upstream_for(case):
    shape = (*case["x"].shape[:2], len(case["weight"]))
    return _random({"": shape}, case["x"].dtype, 99)[""]


def padding_mask(x, lengths):
    return (torch.arange(x.shape[1]) >= torch.as_tensor(lengths)[:, None])[..., None]


def poisoned(case, lengths=None, seq_idx=None):
    """With NaN in the padding frames."""
    mask = padding_mask(case["x"], lengths) if seq_idx is None else seq_idx[..., None] < 0
    return case | {k: case[k].masked_fill(mask, torch.nan) for k in FRAMES if k in case}


def op_name(arguments):
    if "norm_weight" in arguments:
        return "conv_gate"
    x, weight = (getattr(arguments[k], "shape", ()) for k in ("x", "weight"))
    halves = x and weight and x[-1] == 2 * weight[0] > 0
    return "glu_conv1d" if halves or isinstance(arguments.get("gate"), str) else "depthwise_conv1d"


def ours(**arguments):
    return getattr(fastctc, op_name(arguments))(**arguments)


def causal(x, weight, bias=None, initial_state=None, **options):
    """`causal_conv1d_fn`, with the arguments and the result of `depthwise_conv1d`."""
    states = None if initial_state is None else initial_state.mT
    return fastctc.causal_conv1d_fn(x.mT, weight[:, 0], bias, initial_states=states, **options).mT


def _documents(lengths, seq_idx):
    """The row and the frames of each."""
    if seq_idx is None:
        yield from ((b, slice(0, int(n))) for b, n in enumerate(lengths) if n)
        return
    for b, row in enumerate(seq_idx.tolist()):
        end = 0
        for index, run in itertools.groupby(row):
            start, end = end, end + len(list(run))
            if index >= 0:
                yield b, slice(start, end)


def torchs(lengths=None, seq_idx=None, **arguments):
    """Plain PyTorch. It runs each sample or document alone, if the op's result is that."""
    op = TABLE[name := op_name(arguments)].plain
    if name == "glu_conv1d":
        return op(lengths=lengths, **arguments)
    if lengths is None and seq_idx is None:
        return op(**arguments)
    x, channels = arguments["x"], len(arguments["weight"])
    out = x.new_zeros(*x.shape[:2], channels)
    for b, frames in _documents(lengths, seq_idx):
        clip = {k: v[b : b + 1, frames] for k, v in arguments.items() if k in FRAMES}
        clip |= {k: v[b : b + 1] for k, v in arguments.items() if k == "initial_state"}
        out[b : b + 1, frames] = op(**arguments | clip)
    return out


def run(case, device="cpu", *, upstream=None, op=ours, frozen=(), **options):
    """The result, as "out", and the gradient of each tensor that is not frozen; on the CPU."""
    tensors = {k: v.to(device).detach().requires_grad_(k not in frozen) for k, v in case.items()}
    out = op(**tensors, **options)
    upstream = upstream_for(case) if upstream is None else upstream
    leaves = {k: v for k, v in tensors.items() if v.requires_grad}
    grads = torch.autograd.grad(out, list(leaves.values()), upstream.to(out))
    return {k: v.detach().cpu() for k, v in zip(["out", *leaves], [out, *grads], strict=True)}


def expected(case, *, upstream=None, op=torchs, **options):
    """What torch gives in float64."""
    upstream = upstream_for(case) if upstream is None else upstream
    return run({k: v.double() for k, v in case.items()}, upstream=upstream, op=op, **options)


def assert_matches(actual, wanted, *, tolerance=2e-6):
    """Compares each result with float64's, by its norm and by its largest error.

    A half-precision result may be off by one rounding in each entry.
    """
    assert actual.keys() == wanted.keys()
    for name, exact in wanted.items():
        assert actual[name].shape == exact.shape, name
        error, dtype = (actual[name].double() - exact).abs(), actual[name].dtype
        if dtype in UNIT_ROUNDOFF:
            rounding = bfloat16_roundings() * UNIT_ROUNDOFF[dtype]
            error = (error - rounding * exact.abs().clamp(min=torch.finfo(dtype).tiny)).clamp(min=0)
        assert error.norm() <= tolerance * exact.norm() + 1e-12, name
        assert error.max() <= 2 * tolerance * exact.abs().max() + 1e-12, name


def check(case, device, **options):
    assert_matches(run(case, device, **options), expected(case, **options))


def check_bad_lengths(case, device, **options):
    """Of three samples, the outer two get a length that only the kernel can find wrong."""
    actual = run(case, device, **options | {"lengths": [-1, 4, 2**32 + 3]})
    wanted = expected(case, **options | {"lengths": [1, 4, 1]})
    for name in ("out", "x"):
        assert actual[name][::2].isnan().all()
        assert_matches({name: actual[name][1]}, {name: wanted[name][1]})


def assert_same_bits(actual, wanted):
    torch.testing.assert_close(actual, wanted, rtol=0, atol=0)
