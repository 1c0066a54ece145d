"""Convolution inputs and float64 oracles, for the tests and the benchmarks.

A case is a dict of an op's tensor arguments. It is for `conv_gate` if it has `norm_weight`, and
otherwise for `glu_conv1d` if `x` has twice the weight's channels.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import pytest
import torch
from torch import Tensor

import fastctc
from devtools.cases.ctc import Device, beyond_rounding, bfloat16_roundings, plain_op
from fastctc.backends import cpu

Case: TypeAlias = dict[str, Tensor]
Results: TypeAlias = dict[str, Tensor]  # the result, as "out", and gradients by argument
Lengths: TypeAlias = Tensor | Sequence[int]

FRAMES = ("x", "gate", "input_gate")  # the arguments that are (B, T, ...), if they are tensors
HALVES = [torch.bfloat16, torch.float16]
# For many shapes, which Triton's interpreter is too slow for.
NATIVE = [*(f"cpu-{isa}" for isa in cpu.SUPPORTED), "cuda-forward", "cuda-reverse"]
GPU = ["triton", "cuda-gpu"] if torch.cuda.is_available() else []
on_native = pytest.mark.parametrize("device", NATIVE + GPU, indirect=True)


def _random(shapes: Mapping[str, Sequence[int]], dtype: torch.dtype, seed: int) -> Case:
    generator = torch.Generator().manual_seed(seed)
    return {
        name: torch.randn(shape, generator=generator).to(dtype) for name, shape in shapes.items()
    }


def depthwise_case(
    batch: int,
    time: int,
    channels: int,
    size: int,
    *,
    gate: bool = False,
    input_gate: bool = False,
    state: int | None = None,
    dtype: torch.dtype = torch.float32,
    seed: int = 0,
) -> Case:
    """N(0, 1) throughout: weights near zero, as models start with, would hide a wrong tap.

    `state` is the number of frames in the initial state.
    """
    shapes = {"x": (batch, time, channels), "weight": (channels, 1, size), "bias": (channels,)}
    if gate:
        shapes["gate"] = shapes["x"]
    if input_gate:
        shapes["input_gate"] = shapes["x"]
    if state is not None:
        shapes["initial_state"] = (batch, state, channels)
    return _random(shapes, dtype, seed)


def glu_case(
    batch: int,
    time: int,
    channels: int,
    size: int,
    *,
    dtype: torch.dtype = torch.float32,
    seed: int = 0,
) -> Case:
    shapes = {"x": (batch, time, 2 * channels), "weight": (channels, 1, size), "bias": (channels,)}
    return _random(shapes, dtype, seed)


def gate_case(
    batch: int,
    time: int,
    channels: int,
    size: int,
    *,
    dtype: torch.dtype = torch.float32,
    seed: int = 0,
) -> Case:
    shapes = {
        "x": (batch, time, 2 * channels),
        "norm_weight": (channels,),
        "norm_bias": (channels,),
        "weight": (channels, 1, size),
        "bias": (channels,),
    }
    return _random(shapes, dtype, seed)


def packed(*rows: Sequence[int]) -> Tensor:
    """`seq_idx` from the lengths of each row's documents. A negative one is that much padding."""

    def indices(lengths: Sequence[int]) -> list[int]:
        row = []
        for document, length in enumerate(lengths):
            row += [document if length > 0 else -1] * abs(length)
        return row

    return torch.tensor([indices(lengths) for lengths in rows])


def upstream_for(case: Case) -> Tensor:
    shape = (*case["x"].shape[:2], len(case["weight"]))
    generator = torch.Generator().manual_seed(99)
    return torch.randn(shape, generator=generator).to(case["x"].dtype)


def padding_mask(x: Tensor, lengths: Lengths) -> Tensor:
    return (torch.arange(x.shape[1]) >= torch.as_tensor(lengths)[:, None])[..., None]


def poisoned(case: Case, lengths: Lengths | None = None, seq_idx: Tensor | None = None) -> Case:
    """The case, with NaN in the padding frames."""
    if seq_idx is None:
        assert lengths is not None
        mask = padding_mask(case["x"], lengths)
    else:
        mask = seq_idx[..., None] < 0
    return case | {name: case[name].masked_fill(mask, torch.nan) for name in FRAMES if name in case}


def op_name(arguments: Mapping[str, object]) -> str:
    """The op that takes these arguments. They may be bad ones, and so need not be tensors."""
    if "norm_weight" in arguments:
        return "conv_gate"
    x_shape = getattr(arguments["x"], "shape", ())
    weight_shape = getattr(arguments["weight"], "shape", ())
    has_halves = x_shape and weight_shape and x_shape[-1] == 2 * weight_shape[0] > 0
    if has_halves or isinstance(arguments.get("gate"), str):
        return "glu_conv1d"
    return "depthwise_conv1d"


def ours(**arguments: object) -> Tensor:
    op: Callable[..., Tensor] = getattr(fastctc, op_name(arguments))
    return op(**arguments)


def causal(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    initial_state: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """`causal_conv1d_fn`, with the arguments and the result of `depthwise_conv1d`."""
    states = None if initial_state is None else initial_state.mT
    out = fastctc.causal_conv1d_fn(x.mT, weight[:, 0], bias, initial_states=states, **options)
    assert isinstance(out, Tensor)
    return out.mT


def _documents(lengths: Lengths | None, seq_idx: Tensor | None) -> Iterator[tuple[int, slice]]:
    """The row and the frames of each document."""
    if seq_idx is None:
        assert lengths is not None
        for row, length in enumerate(lengths):
            if length:
                yield row, slice(0, int(length))
        return
    for row, indices in enumerate(seq_idx.tolist()):
        start = 0
        for index, frames in itertools.groupby(indices):
            end = start + len(list(frames))
            if index >= 0:
                yield row, slice(start, end)
            start = end


def torchs(
    lengths: Lengths | None = None, seq_idx: Tensor | None = None, **arguments: Any
) -> Tensor:
    """Plain PyTorch. It runs each sample or document alone, if the op's result is that."""
    name = op_name(arguments)
    op: Callable[..., Tensor] = plain_op(name)
    if name == "glu_conv1d":
        return op(lengths=lengths, **arguments)
    if lengths is None and seq_idx is None:
        return op(**arguments)
    x: Tensor = arguments["x"]
    out = x.new_zeros(*x.shape[:2], len(arguments["weight"]))
    for row, frames in _documents(lengths, seq_idx):
        sample = slice(row, row + 1)
        clip = {key: arguments[key][sample, frames] for key in FRAMES if key in arguments}
        if "initial_state" in arguments:
            clip["initial_state"] = arguments["initial_state"][sample]
        out[sample, frames] = op(**arguments | clip)
    return out


def run(
    case: Case,
    device: Device = "cpu",
    *,
    upstream: Tensor | None = None,
    op: Callable[..., Tensor] = ours,
    frozen: Collection[str] = (),
    **options: object,
) -> Results:
    """The result, as "out", and the gradient of each tensor that is not frozen; on the CPU."""
    tensors = {
        name: tensor.to(device).detach().requires_grad_(name not in frozen)
        for name, tensor in case.items()
    }
    out = op(**tensors, **options)
    if upstream is None:
        upstream = upstream_for(case)
    leaves = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    grads = torch.autograd.grad(out, list(leaves.values()), upstream.to(out))
    results = {"out": out, **dict(zip(leaves, grads, strict=True))}
    return {name: tensor.detach().cpu() for name, tensor in results.items()}


def expected(
    case: Case,
    *,
    upstream: Tensor | None = None,
    op: Callable[..., Tensor] = torchs,
    **options: Any,
) -> Results:
    """What torch gives in float64."""
    if upstream is None:
        upstream = upstream_for(case)
    exact = {name: tensor.double() for name, tensor in case.items()}
    return run(exact, upstream=upstream, op=op, **options)


def assert_matches(actual: Results, wanted: Results, *, tolerance: float = 2e-6) -> None:
    """Compares each result with float64's, by its norm and by its largest error.

    A half-precision result may be off by one rounding in each entry.
    """
    assert actual.keys() == wanted.keys()
    for name, exact in wanted.items():
        assert actual[name].shape == exact.shape, name
        error = (actual[name].double() - exact).abs()
        error = beyond_rounding(error, exact, actual[name].dtype, bfloat16_roundings())
        assert error.norm() <= tolerance * exact.norm() + 1e-12, name
        assert error.max() <= 2 * tolerance * exact.abs().max() + 1e-12, name


def check(case: Case, device: Device, **options: Any) -> None:
    assert_matches(run(case, device, **options), expected(case, **options))


def check_bad_lengths(case: Case, device: Device, **options: Any) -> None:
    """Of three samples, the outer two get a length that only the kernel can find wrong."""
    options["lengths"] = [-1, 4, 2**32 + 3]
    actual = run(case, device, **options)
    options["lengths"] = [1, 4, 1]
    wanted = expected(case, **options)
    for name in ("out", "x"):
        assert actual[name][::2].isnan().all()
        assert_matches({name: actual[name][1]}, {name: wanted[name][1]})


def assert_same_bits(actual: object, wanted: object) -> None:
    torch.testing.assert_close(actual, wanted, rtol=0, atol=0)
