"""What the ops on the conv primitive share: all but their checks."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastctc._core.checks import as_flag, as_integer
from fastctc._core.op import SHAPES_ONLY, Backend, Needs, Op, Tensors
from fastctc._ops.conv.arguments import Padding, check_kernel_size, left_padding
from fastctc._primitives import contiguous, empty_gradient, result_dtype
from fastctc._primitives.conv import ConvGradients, ConvProblem, ConvResults, has_adjacent_frames
from fastctc._torch.devices import check_lengths, debugging, to_device
from fastctc._torch.memory import allocator

_dense_like = partial(torch.empty_like, memory_format=torch.contiguous_format)
_zeros_like = partial(torch.zeros_like, memory_format=torch.contiguous_format)
# For each field of `Inputs` that has a gradient.
_NEW_GRADIENT: list[Any] = [*[empty_gradient] * 2, *[_dense_like] * 4, empty_gradient, _zeros_like]
_GRADIENTS = len(_NEW_GRADIENT)


class Inputs(NamedTuple):
    """As in `ConvProblem`, except that `x` may be two tensors side by side: with a norm the gate
    and the input, and with an `input_activation` the input and its gate."""

    x: Tensor
    gate: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    weight: Tensor
    bias: Tensor | None
    input_gate: Tensor | None
    initial_state: Tensor | None
    lengths: Tensor | None
    seed: Tensor | None = None
    seq_idx: Tensor | None = None
    stats: Tensor | None = None  # only among the saved ones


class Options(NamedTuple):
    left: int
    residual: bool = False
    activation: str | None = None
    eps: float = 0.0
    dropout_p: float = 0.0
    input_activation: str | None = None
    output_activation: str | None = None
    full_output: bool = False
    follows_layout: bool = False  # see `keeps_frames_adjacent`; it is no part of the problem


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """For autocast. Parameters need no cast: the kernels read each in its own dtype."""
    return x if x.dtype is dtype else x.to(dtype)


def _in_one_dtype(t: Inputs) -> Inputs:
    """The dtypes can differ only in an exported program, which does not repeat the checks."""
    for name in ("gate", "input_gate", "initial_state"):
        if (other := getattr(t, name)) is not None and other.dtype is not t.x.dtype:
            t = t._replace(**{name: other.to(t.x.dtype)})
    return t


def _is_on_gpu(x: Tensor) -> bool:
    return x.is_cuda


def keeps_frames_adjacent(x: Tensor) -> bool:
    """Whether, with `follows_layout`, the result and the gradient of `x` have adjacent frames. This
    must not depend on the backend, which may change in the middle of a run, or be only traced."""
    return _is_on_gpu(x) and x.shape[1] > 1 and has_adjacent_frames(x)


def _empty_with_adjacent_frames(x: Tensor) -> Tensor:
    """Dense, with its samples and channels in the order of `x`'s."""
    batch, time, width = x.shape
    channels_outermost = x.stride(0) < x.stride(2)
    strides = (time, 1, batch * time) if channels_outermost else (width * time, 1, time)
    empty: Tensor = allocator(x)((batch, time, width), strides, x.dtype)
    return empty


def _halves(x: Tensor) -> Sequence[Tensor]:
    return x.split_with_sizes([x.shape[2] // 2] * 2, 2)


def _problem(t: Inputs, o: Options) -> ConvProblem:
    x, gate, scale, shift, weight, bias, input_gate, state, lengths, seed, seq_idx, _ = t
    if scale is not None:
        (gate, x), scale, shift = _halves(x), scale.contiguous(), contiguous(shift)
    elif o.input_activation is not None:
        x, input_gate = _halves(x)
    lengths = None if lengths is None else to_device("lengths", lengths, x.device)
    seq_idx = None if seq_idx is None else to_device("seq_idx", seq_idx, x.device)
    tensors = (x, gate, scale, shift, weight.contiguous(), contiguous(bias), lengths, seed)
    return ConvProblem(*tensors, input_gate, state if o.left else None, seq_idx, *o[:-1])


class Convolution(Op):
    types, rounds_inside = (Inputs, Options, Inputs), True

    def forward(self, backend: Backend, t: Inputs, o: Options, needs: Needs) -> Any:
        x, (batch, time, _), stats, lengths = t.x, t.x.shape, None, None
        if not (t.gate is t.input_gate is t.initial_state is None):
            t = _in_one_dtype(t)
        if t.lengths is not None:
            if backend is not SHAPES_ONLY and (t.lengths.is_cpu or x.is_cpu or debugging()):
                check_lengths("lengths", t.lengths.tolist(), time, "the frames of x")
            lengths = x.new_empty(batch, dtype=torch.int64)
        if t.norm_weight is not None:
            stats = x.new_empty(batch, time, 2, dtype=result_dtype(x))
        if o.follows_layout and keeps_frames_adjacent(x):
            out = _empty_with_adjacent_frames(x)
        else:
            out = x.new_empty(batch, time, t.weight.shape[0])
        p = _problem(t, o)
        backend.conv_forward(p, ConvResults(out, stats, lengths))
        return (out,), (*t[:_GRADIENTS], lengths, t.seed, p.seq_idx, stats)

    def backward(
        self, backend: Backend, s: Inputs, o: Options, needs: Needs, upstream: Any, owned: bool
    ) -> Tensors:
        makers = _NEW_GRADIENT
        if o.follows_layout and keeps_frames_adjacent(s.x):
            makers = [_empty_with_adjacent_frames, *makers[1:]]
        grads = [new(x) if on else None for new, x, on in zip(makers, s, needs, strict=False)]
        x, gate, scale, shift, weight, bias, *others = grads
        input_gate, state = others or (None, None)
        if x is not None and s.norm_weight is not None:
            gate, x = _halves(x)
        elif x is not None and o.input_activation is not None:
            x, input_gate = _halves(x)
        state = state if o.left else None
        wanted = ConvGradients(x, gate, scale, shift, weight, bias, input_gate, state)
        backend.conv_backward(_problem(s, o), contiguous(s.stats), upstream[0], wanted)
        return grads

    def flops(self, backend: Backend, t: Inputs, o: Options, needs: Needs, upstream: Any) -> int:
        """Backward convolves for the input, for the weight, and again for a gate's gradient or an
        activation's slope."""
        frames = t.x.shape[:2].numel()
        # With empty input no kernel has run, so the saved lengths were never written.
        if backend is not SHAPES_ONLY and t.x.numel() > 0:
            if t.seq_idx is not None:
                frames = int((t.seq_idx >= 0).sum())
            elif t.lengths is not None and not (o.full_output and upstream is None):
                frames = int(t.lengths.sum())
        x, gate, norm_weight, norm_bias, weight, _, *before = needs
        again = o.output_activation is not None or (gate if t.norm_weight is None else x)
        passes = any((x, norm_weight, norm_bias, *before)) + weight + again
        return 2 * frames * t.weight.numel() * (1 if upstream is None else passes)


class Filters(nn.Module):
    """The parameters, and the initial values, of `nn.Conv1d(C, C, K, groups=C)`."""

    def __init__(
        self, channels: int, kernel_size: int, bias: bool, padding: Padding, **where: Any
    ) -> None:
        super().__init__()
        self.channels = as_integer("channels", channels)
        if self.channels < 1:
            raise ValueError(f"channels must be positive, not {channels}")
        self.kernel_size = check_kernel_size("kernel_size", as_integer("kernel_size", kernel_size))
        left_padding(padding, self.kernel_size)
        self.padding = padding
        weight = torch.empty(self.channels, 1, self.kernel_size, **where)
        self.weight = nn.Parameter(weight)
        self.bias: nn.Parameter | None
        shift = nn.Parameter(weight.new_empty(self.channels)) if as_flag("bias", bias) else None
        self.register_parameter("bias", shift)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.kernel_size**-0.5
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        sizes = f"{self.channels}, {self.kernel_size}"
        return f"{sizes}, bias={self.bias is not None}, padding={self.padding!r}"
