"""What the ops on the conv primitive share: all but their checks."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastctc._core.devices import check_lengths, debugging, to_device
from fastctc._core.op import SHAPES_ONLY, Backend, Needs, Op, Tensors
from fastctc._primitives import contiguous, empty_gradient, result_dtype
from fastctc._primitives.conv import ConvGradients, ConvProblem, ConvResults

_dense_like = partial(torch.empty_like, memory_format=torch.contiguous_format)
_NEW_GRADIENT: list[Any] = [empty_gradient] * 2 + [_dense_like] * 4  # for each field of `Inputs`


class Inputs(NamedTuple):
    """As in `ConvProblem`, except that with a norm `x` is the gate and the input side by side."""

    x: Tensor
    gate: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    weight: Tensor
    bias: Tensor | None
    lengths: Tensor | None
    seed: Tensor | None
    stats: Tensor | None = None  # only among the saved ones


class Options(NamedTuple):
    left: int
    residual: bool = False
    activation: str | None = None
    eps: float = 0.0
    dropout_p: float = 0.0


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """For autocast. Parameters need no cast: the kernels read each in its own dtype."""
    return x if x.dtype is dtype else x.to(dtype)


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    """The input, which is the second half, and the gate."""
    gate, source = x.split_with_sizes([x.shape[2] // 2] * 2, 2)
    return source, gate


def _problem(t: Inputs, o: Options) -> ConvProblem:
    x, gate, scale, shift, weight, bias, lengths, seed, _ = t
    if scale is not None:
        (x, gate), scale, shift = _halves(x), scale.contiguous(), contiguous(shift)
    lengths = None if lengths is None else to_device("lengths", lengths, x.device)
    weight, bias = weight.contiguous(), contiguous(bias)
    return ConvProblem(x, gate, scale, shift, weight, bias, lengths, seed, *o)


class Convolution(Op):
    types, rounds_inside = (Inputs, Options, Inputs), True

    def forward(self, backend: Backend, t: Inputs, o: Options, needs: Needs) -> Any:
        x, (batch, time, _), stats, lengths = t.x, t.x.shape, None, None
        if t.gate is not None and t.gate.dtype is not x.dtype:  # only in an exported program
            t = t._replace(gate=t.gate.to(x.dtype))
        if t.lengths is not None:
            if backend is not SHAPES_ONLY and (t.lengths.is_cpu or x.is_cpu or debugging()):
                check_lengths("lengths", t.lengths.tolist(), time, "the frames of x")
            lengths = x.new_empty(batch, dtype=torch.int64)
        if t.norm_weight is not None:
            stats = x.new_empty(batch, time, 2, dtype=result_dtype(x))
        out = x.new_empty(batch, time, t.weight.shape[0])
        backend.conv_forward(_problem(t, o), ConvResults(out, stats, lengths))
        return (out,), (*t[: self.count], lengths, t.seed, stats)

    def backward(
        self, backend: Backend, s: Inputs, o: Options, needs: Needs, upstream: Any, owned: bool
    ) -> Tensors:
        grads = [
            new(x) if on else None for new, x, on in zip(_NEW_GRADIENT, s, needs, strict=False)
        ]
        x, gate, *parameters = grads
        wide = (x, gate) if s.norm_weight is None or x is None else _halves(x)
        wanted = ConvGradients(*wide, *parameters)
        backend.conv_backward(_problem(s, o), contiguous(s.stats), upstream[0], wanted)
        return grads

    def flops(self, backend: Backend, t: Inputs, o: Options, needs: Needs, upstream: Any) -> int:
        """Backward convolves for the input, for the weight, and again for a gate's gradient."""
        # With empty input no kernel has run, so the saved lengths were never written.
        known = t.lengths is not None and backend is not SHAPES_ONLY and t.x.numel() > 0
        frames = int(t.lengths.sum()) if known and t.lengths is not None else t.x.shape[:2].numel()
        x, gate, norm_weight, norm_bias, weight, _ = needs
        passes = (x or norm_weight or norm_bias) + weight + (gate if t.norm_weight is None else x)
        return 2 * frames * t.weight.numel() * (1 if upstream is None else passes)
