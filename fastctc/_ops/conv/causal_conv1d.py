"""`causal_conv1d_fn`: `depthwise_conv1d` with the causal-conv1d package's arguments and layout."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._core.checks import as_flag, require_floats
from fastctc._core.entry import entry
from fastctc._core.examples import Maker
from fastctc._core.op import Arguments, Op, add_to_table
from fastctc._core.routes import Call
from fastctc._ops.conv import depthwise_conv1d as depthwise
from fastctc._ops.conv.arguments import as_choice, check_kernel_size, require_shape
from fastctc._ops.conv.convolution import keeps_frames_adjacent
from fastctc._torch.private import is_jit_tracing

_check_depthwise = inspect.unwrap(depthwise.depthwise_conv1d)


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`activation(F.conv1d(F.pad(x, (K - 1, 0)), weight[:, None], bias, groups=C))`.

    Args:
        x: `(B, C, T)`, with any strides. On a CPU it is fastest with its channels adjacent.
        weight: `(C, K)`. K is at most 255. Its dtype, and the bias's, need not be that of `x`.
        bias: `(C,)`.
        seq_idx: `(B, T)` integers that name each frame's document, as in `depthwise_conv1d`.
        initial_states: `(B, C, K - 1)`, the input before frame 0.
        return_final_states: also return the last K - 1 frames of the input, to start the next call.
        final_states_out: `(B, C, K - 1)`, into which those are then copied.
        activation: `None`, or `"silu"` or its other name `"swish"`.

    Returns:
        `(B, C, T)` in the dtype of `x`, under autocast too. On a GPU its frames are adjacent in
        memory if those of `x` are. Otherwise its channels are.
    """
    if require_floats("x", x).dim() != 3:
        raise ValueError(f"x must have shape (B, C, T), not {tuple(x.shape)}")
    channels = x.shape[1]
    if require_floats("weight", weight).dim() != 2 or weight.shape[0] != channels:
        raise ValueError(
            f"weight must have shape ({channels}, K) for x of shape (B, C, T) = {tuple(x.shape)}, "
            f"not {tuple(weight.shape)}"
        )
    halo = check_kernel_size("weight's kernel size", weight.shape[1]) - 1
    return_final_states = as_flag("return_final_states", return_final_states)
    if seq_idx is not None and (initial_states is not None or return_final_states):
        raise ValueError("seq_idx cannot go with initial_states or return_final_states")
    _check_states("initial_states", initial_states, x, halo)
    _check_states("final_states_out", final_states_out, x, halo)
    if as_choice("activation", activation, (None, "silu", "swish")) == "swish":
        activation = "silu"

    frames = x.mT
    state = None if initial_states is None else initial_states.mT
    if state is not None and return_final_states and final_states_out is not None:
        state = state.clone()  # backward needs it, and the two may be one buffer
    out = _in_dtype_of_x(frames, weight[:, None], bias, activation, seq_idx, state).mT
    if is_jit_tracing() and keeps_frames_adjacent(frames):  # it records the public op instead
        out = out.contiguous()
    if not return_final_states:
        return out
    final_states = _last_frames(frames, state, halo).mT
    if final_states_out is None:
        return out, final_states.clone()
    return out, final_states_out.copy_(final_states)


def plain_causal_conv1d_fn(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None
) -> Tensor:
    """Without documents and states, which `plain_depthwise_conv1d` has."""
    padded = F.pad(x, (weight.shape[1] - 1, 0))
    out = F.conv1d(padded, weight[:, None], bias, groups=len(weight))
    return out if activation is None else F.silu(out)


class CausalConv1dOp(Op):
    """Its passes are those of `depthwise_conv1d`."""

    differentiable = ("x", "weight", "bias")
    rounds_inside = True
    sizes = (dict(B=2, T=8, C=8, K=4),)

    def example(self, make: Maker, *sizes: int) -> Arguments:
        batch, time, channels, kernel_size = sizes
        return dict(
            x=make.normal(batch, channels, time),
            weight=make.normal(channels, kernel_size, scale=kernel_size**-0.5),
            bias=make.normal(channels),
            activation="silu",
        )


add_to_table(CausalConv1dOp(causal_conv1d_fn, plain_causal_conv1d_fn))


@entry(Tensor)
def depthwise_conv1d(x: Tensor, weight: Tensor, bias: Tensor | None, **keywords: Any) -> Call:
    """The op of this name, but its results follow the layout of `x`."""
    routes, inputs, options = _check_depthwise(x, weight, bias, **keywords)
    return routes, inputs, options._replace(follows_layout=True)


def _check_states(name: str, states: Tensor | None, x: Tensor, halo: int) -> None:
    if states is None:
        return
    batch, channels, _ = x.shape
    require_shape(name, states, (batch, channels, halo))
    if states.dtype != x.dtype:
        raise TypeError(f"{name} is {states.dtype}, but x is {x.dtype}: they must match")


def _last_frames(frames: Tensor, state: Tensor | None, count: int) -> Tensor:
    """Where there are fewer, the state or zeros come before them."""
    last = frames[:, max(frames.shape[1] - count, 0) :]
    extended = F.pad(last, (0, 0, count, 0)) if state is None else torch.cat([state, last], 1)
    return extended[:, last.shape[1] :]


def _in_dtype_of_x(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    seq_idx: Tensor | None,
    state: Tensor | None,
) -> Tensor:
    def convolve(weight: Tensor, bias: Tensor | None) -> Tensor:
        return depthwise_conv1d(
            x,
            weight,
            bias,
            padding="causal",
            activation=activation,
            seq_idx=seq_idx,
            initial_state=state,
        )

    if bias is not None:
        require_floats("bias", bias)
    device_type = x.device.type
    has_autocast = device_type != "meta"
    is_one_dtype = weight.dtype == x.dtype and (bias is None or bias.dtype == x.dtype)
    if is_one_dtype and not (has_autocast and torch.is_autocast_enabled(device_type)):
        return convolve(weight, bias)

    # Autocast is what lets the op take float32 parameters unrounded beside half-precision input.
    is_mixed = has_autocast and x.dtype.itemsize == 2
    parameter_dtype = torch.float32 if is_mixed else x.dtype
    weight = weight.to(parameter_dtype)
    if bias is not None:
        bias = bias.to(parameter_dtype)
    if not has_autocast:
        return convolve(weight, bias)
    with torch.autocast(device_type, x.dtype if is_mixed else None, enabled=is_mixed):
        return convolve(weight, bias)
