"""`causal_conv1d_fn`: `depthwise_conv1d` with the causal-conv1d package's arguments and layout."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._core.checks import as_flag, require_floats
from fastctc._core.internals import is_jit_tracing
from fastctc._core.op import entry
from fastctc._ops.conv import depthwise_conv1d as depthwise
from fastctc._ops.conv.arguments import as_choice, check_kernel_size, require_shape
from fastctc._ops.conv.convolution import keeps_frames_adjacent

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
    batch, channels, _ = x.shape
    if require_floats("weight", weight).dim() != 2 or weight.shape[0] != channels:
        raise ValueError(
            f"weight must have shape ({channels}, K) for x of shape (B, C, T) = {tuple(x.shape)}, "
            f"not {tuple(weight.shape)}"
        )
    halo = check_kernel_size("weight's kernel size", weight.shape[1]) - 1
    return_final_states = as_flag("return_final_states", return_final_states)
    if seq_idx is not None and (initial_states is not None or return_final_states):
        raise ValueError("seq_idx cannot go with initial_states or return_final_states")
    for name, states in (
        ("initial_states", initial_states),
        ("final_states_out", final_states_out),
    ):
        if (
            states is not None
            and require_shape(name, states, (batch, channels, halo)).dtype != x.dtype
        ):
            raise TypeError(f"{name} is {states.dtype}, but x is {x.dtype}: they must match")
    activation = as_choice("activation", activation, (None, "silu", "swish")) and "silu"

    state = None if initial_states is None else initial_states.mT
    if state is not None and return_final_states and final_states_out is not None:
        state = state.clone()  # backward needs it, and the two may be one buffer
    out = _in_dtype_of_x(x.mT, weight[:, None], bias, activation, seq_idx, state).mT
    if is_jit_tracing() and keeps_frames_adjacent(x.mT):  # it records the public op instead
        out = out.contiguous()
    if not return_final_states:
        return out
    last = x.mT[:, max(x.shape[2] - halo, 0) :]
    frames = F.pad(last, (0, 0, halo, 0)) if state is None else torch.cat([state, last], 1)
    final = frames[:, last.shape[1] :].mT
    return out, final.clone() if final_states_out is None else final_states_out.copy_(final)


@entry(Tensor)
def depthwise_conv1d(x: Tensor, weight: Tensor, bias: Tensor | None, **keywords: Any) -> Any:
    """The op of this name, but its results follow the layout of `x`."""
    inputs, options = _check_depthwise(x, weight, bias, **keywords)
    return inputs, options._replace(follows_layout=True)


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

    kind = x.device.type
    same = weight.dtype == x.dtype and (
        bias is None or require_floats("bias", bias).dtype == x.dtype
    )
    if same and (kind == "meta" or not torch.is_autocast_enabled(kind)):
        return convolve(weight, bias)
    # Autocast is what lets the op take float32 parameters unrounded beside half-precision input.
    half = x.dtype.itemsize == 2 and kind != "meta"
    dtype = torch.float32 if half else x.dtype
    weight, bias = (
        weight.to(dtype),
        None if bias is None else require_floats("bias", bias).to(dtype),
    )
    if kind == "meta":
        return convolve(weight, bias)
    with torch.autocast(kind, x.dtype if half else None, enabled=half):
        return convolve(weight, bias)
