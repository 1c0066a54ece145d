"""The forward and backward passes of the ops on the conv primitive. Those differ only in their
checks, and in which fields of `Inputs` and `Options` they use."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastctc._core.op import AutogradOp, Needs, Tensors
from fastctc._primitives import contiguous, empty_gradient, result_dtype
from fastctc._primitives.conv import ConvGradients, ConvProblem, ConvResults, has_adjacent_frames
from fastctc._torch.devices import check_lengths, debugging, to_device
from fastctc._torch.memory import allocator
from fastctc.backends.base import SHAPES_ONLY, Backend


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


class Convolution(AutogradOp[Inputs, Options, Inputs]):
    inputs_type = Inputs
    options_type = Options
    saved_type = Inputs
    rounds_inside = True

    def forward(
        self, backend: Backend, inputs: Inputs, options: Options, needs: Needs
    ) -> tuple[Tensors, Inputs]:
        x = inputs.x
        batch, time, _ = x.shape
        inputs = _in_one_dtype(inputs)

        lengths_copy = None  # for backward, since the caller is free to change theirs
        if inputs.lengths is not None:
            can_check = inputs.lengths.is_cpu or x.is_cpu or debugging()
            if can_check and backend is not SHAPES_ONLY:
                check_lengths("lengths", inputs.lengths.tolist(), time, "the frames of x")
            lengths_copy = x.new_empty(batch, dtype=torch.int64)
        stats = None
        if inputs.norm_weight is not None:
            stats = x.new_empty(batch, time, 2, dtype=result_dtype(x))
        if options.follows_layout and keeps_frames_adjacent(x):
            out = _empty_with_adjacent_frames(x)
        else:
            out = x.new_empty(batch, time, inputs.weight.shape[0])

        problem = _as_problem(inputs, options)
        backend.conv_forward(problem, ConvResults(out, stats, lengths_copy))
        *differentiable, _, seed, _, _ = inputs
        return (out,), Inputs._make([*differentiable, lengths_copy, seed, problem.seq_idx, stats])

    def backward(
        self,
        backend: Backend,
        saved: Inputs,
        options: Options,
        needs: Needs,
        upstream: Sequence[Tensor],
        may_overwrite: bool,
    ) -> Tensors:
        gradients = _empty_gradients(saved, options, needs)
        problem = _as_problem(saved, options)
        in_halves = _as_kernel_gradients(gradients, saved, options)
        backend.conv_backward(problem, contiguous(saved.stats), upstream[0], in_halves)
        return gradients[: len(needs)]

    def forward_flops(
        self, backend: Backend, inputs: Inputs, options: Options, needs: Needs
    ) -> int:
        return _flops(backend, inputs, skips_padding=not options.full_output)

    def backward_flops(
        self,
        backend: Backend,
        saved: Inputs,
        options: Options,
        needs: Needs,
        upstream: Sequence[Tensor],
    ) -> int:
        """Backward convolves for the input, for the weight, and again for a gate's gradient or an
        activation's slope."""
        needed = {name for name, is_needed in zip(Inputs._fields, needs, strict=False) if is_needed}
        for_input = bool(needed - {"gate", "weight", "bias"})
        gate = "gate" if saved.norm_weight is None else "x"
        again = gate in needed or options.output_activation is not None
        convolutions = for_input + ("weight" in needed) + again
        return convolutions * _flops(backend, saved, skips_padding=True)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """For autocast. Parameters need no cast: the kernels read each in its own dtype."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def keeps_frames_adjacent(x: Tensor) -> bool:
    """Whether, with `follows_layout`, the result and the gradient of `x` have adjacent frames. This
    must not depend on the backend, which may change in the middle of a run, or be only traced."""
    return _is_on_gpu(x) and x.shape[1] > 1 and has_adjacent_frames(x)


def _is_on_gpu(x: Tensor) -> bool:
    return x.is_cuda


def _in_one_dtype(inputs: Inputs) -> Inputs:
    """The dtypes can differ only in an exported program, which does not repeat the checks."""
    if inputs.gate is None and inputs.input_gate is None and inputs.initial_state is None:
        return inputs
    dtype = inputs.x.dtype
    for name in ("gate", "input_gate", "initial_state"):
        tensor = getattr(inputs, name)
        if tensor is not None and tensor.dtype is not dtype:
            inputs = inputs._replace(**{name: tensor.to(dtype)})
    return inputs


def _halves(x: Tensor) -> Sequence[Tensor]:
    half = x.shape[2] // 2
    return x.split_with_sizes([half, half], 2)


def _as_problem(inputs: Inputs, options: Options) -> ConvProblem:
    x, gate, norm_weight, norm_bias, weight, bias, input_gate, state, lengths, seed, seq_idx, _ = (
        inputs
    )
    if norm_weight is not None:
        gate, x = _halves(x)
        norm_weight = norm_weight.contiguous()
        norm_bias = contiguous(norm_bias)
    elif options.input_activation is not None:
        x, input_gate = _halves(x)
    if lengths is not None:
        lengths = to_device("lengths", lengths, x.device)
    if seq_idx is not None:
        seq_idx = to_device("seq_idx", seq_idx, x.device)
    return ConvProblem(
        x,
        gate,
        norm_weight,
        norm_bias,
        weight.contiguous(),
        contiguous(bias),
        lengths,
        seed,
        input_gate,
        state if options.left else None,
        seq_idx,
        options.left,
        options.residual,
        options.activation,
        options.eps,
        options.dropout_p,
        options.input_activation,
        options.output_activation,
        options.full_output,
    )


def _empty_gradients(saved: Inputs, options: Options, needs: Needs) -> list[Tensor | None]:
    """One for each field of `ConvGradients`, which `Inputs` starts with too."""
    gradients: list[Tensor | None] = [None] * len(ConvGradients._fields)
    for index, is_needed in enumerate(needs):
        tensor = saved[index]
        if not is_needed or tensor is None:
            continue
        name = Inputs._fields[index]
        if name == "x" and options.follows_layout and keeps_frames_adjacent(tensor):
            gradient = _empty_with_adjacent_frames(tensor)
        elif name in ("x", "gate", "input_gate"):
            gradient = empty_gradient(tensor)
        elif name == "initial_state":
            gradient = torch.zeros_like(tensor, memory_format=torch.contiguous_format)
        else:
            gradient = torch.empty_like(tensor, memory_format=torch.contiguous_format)
        gradients[index] = gradient
    return gradients


def _as_kernel_gradients(gradients: Tensors, saved: Inputs, options: Options) -> ConvGradients:
    """Splits that of `x` as `_as_problem` splits `x`."""
    x, gate, norm_weight, norm_bias, weight, bias, input_gate, state = gradients
    if x is not None and saved.norm_weight is not None:
        gate, x = _halves(x)
    elif x is not None and options.input_activation is not None:
        x, input_gate = _halves(x)
    if not options.left:
        state = None
    return ConvGradients(x, gate, norm_weight, norm_bias, weight, bias, input_gate, state)


def _empty_with_adjacent_frames(x: Tensor) -> Tensor:
    """Dense, with its samples and channels in the order of `x`'s."""
    batch, time, width = x.shape
    channels_outermost = x.stride(0) < x.stride(2)
    strides = (time, 1, batch * time) if channels_outermost else (width * time, 1, time)
    return allocator(x)((batch, time, width), strides, x.dtype)


def _flops(backend: Backend, inputs: Inputs, skips_padding: bool) -> int:
    """Of one convolution."""
    frames = inputs.x.shape[:2].numel()
    # With empty input no kernel has run, so the saved lengths were never written.
    if backend is not SHAPES_ONLY and inputs.x.numel() > 0:
        if inputs.seq_idx is not None:
            frames = int((inputs.seq_idx >= 0).sum())
        elif inputs.lengths is not None and skips_padding:
            frames = int(inputs.lengths.sum())
    return 2 * frames * inputs.weight.numel()
