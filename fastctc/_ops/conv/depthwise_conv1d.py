"""`depthwise_conv1d`: the conv primitive without a norm."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._core.checks import as_flag, product_dtype
from fastctc._core.modules import describe, settings
from fastctc._core.op import Maker, entry
from fastctc._ops.conv import arguments as conv_arguments
from fastctc._ops.conv.arguments import Padding, as_choice, left_padding, require_shape
from fastctc._ops.conv.convolution import Convolution, Filters, Inputs, Options, cast

_ACTIVATIONS = (None, "silu")


@entry(Tensor)
def depthwise_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    lengths: Tensor | Sequence[int] | None = None,
    padding: Padding = "same",
    residual: bool = False,
    gate: Tensor | None = None,
    input_gate: Tensor | None = None,
    activation: str | None = None,
    seq_idx: Tensor | None = None,
    initial_state: Tensor | None = None,
) -> Any:
    """`F.conv1d(x.mT, weight, bias, padding="same", groups=C).mT`, with no transposed copy. With
    all its options it is `activation(conv(x * input_gate) + bias + x) * gate`.

    Args:
        x: `(B, T, C)`, with any strides.
        weight: `(C, 1, K)`, as in `nn.Conv1d`. K is at most 255.
        bias: `(C,)`.
        lengths: each sample's frames. Later frames are never used, and their result is zero.
        padding: `"same"`, `"causal"`, or the zero frames `(left, right)`, which sum to K - 1.
        residual: add `x` to the convolution's result.
        gate: `(B, T, C)`, which multiplies the result last.
        input_gate: `(B, T, C)`, which multiplies the convolution's input, but not the residual.
        activation: `None` or `"silu"`, applied after the residual.
        seq_idx: `(B, T)` integers for packed rows. Each run of equal ones is a document, whose
            result is that of running it alone. Frames with a negative one are padding.
        initial_state: `(B, left, C)`, the convolution's input before frame 0, in place of zeros.

    Returns:
        A contiguous `(B, T, C)` tensor.
    """
    batch, time, channels = conv_arguments.frames_shape(x, "C")
    left = left_padding(padding, conv_arguments.kernel_size_of(weight, x, channels))
    if bias is not None:
        require_shape("bias", bias, (channels,))
    if seq_idx is not None:
        if lengths is not None:
            raise ValueError("seq_idx cannot go with lengths: give padding a negative index")
        if initial_state is not None:
            raise ValueError("seq_idx cannot go with initial_state: documents start from zeros")
        seq_idx = conv_arguments.as_seq_idx(seq_idx, batch, time)
    wide: dict[str, Tensor] = {}
    if gate is not None:
        wide["gate"] = require_shape("gate", gate, x.shape)
    if input_gate is not None:
        wide["input_gate"] = require_shape("input_gate", input_gate, x.shape)
    if initial_state is not None:
        shape = (batch, left, channels)
        wide["initial_state"] = require_shape("initial_state", initial_state, shape)
    lengths = conv_arguments.optional_lengths(lengths, batch)
    residual = as_flag("residual", residual)
    if activation is not None:
        as_choice("activation", activation, _ACTIVATIONS)
    dtype = product_dtype("x", x, weight=weight, bias=bias, **wide)
    if wide:
        gate, input_gate, initial_state = (
            None if v is None else cast(v, dtype) for v in (gate, input_gate, initial_state)
        )
    tensors = (cast(x, dtype), gate, None, None, weight, bias, input_gate, initial_state)
    inputs = Inputs(*tensors, lengths, None, seq_idx)
    return inputs, Options(left, residual, output_activation=activation)


class DepthwiseConv1d(Filters):
    """`fastctc.depthwise_conv1d` with the parameters, and the initial values, of
    `nn.Conv1d(channels, channels, kernel_size, groups=channels)`."""

    activation: str | None = None  # which older pickles lack

    def __init__(
        self,
        channels: int,
        kernel_size: int,
        *,
        bias: bool = True,
        padding: Padding = "same",
        residual: bool = False,
        activation: str | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, kernel_size, bias, padding, device=device, dtype=dtype)
        self.residual = as_flag("residual", residual)
        self.activation = as_choice("activation", activation, _ACTIVATIONS)

    def forward(
        self,
        x: Tensor,
        lengths: Tensor | Sequence[int] | None = None,
        *,
        gate: Tensor | None = None,
        input_gate: Tensor | None = None,
        seq_idx: Tensor | None = None,
        initial_state: Tensor | None = None,
    ) -> Tensor:
        given = settings(self, "weight bias padding residual activation")
        given.update(gate=gate, input_gate=input_gate, seq_idx=seq_idx, initial_state=initial_state)
        return depthwise_conv1d(x, lengths=lengths, **given)

    def extra_repr(self) -> str:
        names = "residual" if self.activation is None else "residual activation"
        return f"{super().extra_repr()}, {describe(self, names)}"


def past_the_end(x: Tensor, lengths: Any) -> Tensor:
    """`(B, T, 1)`: whether each frame is padding."""
    ends = torch.as_tensor(lengths, device=x.device)[:, None, None]
    return torch.arange(x.shape[1], device=x.device)[:, None] >= ends


def plain_depthwise_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    lengths: Any = None,
    padding: Padding = "same",
    residual: bool = False,
    gate: Tensor | None = None,
    input_gate: Tensor | None = None,
    activation: str | None = None,
    seq_idx: Tensor | None = None,
    initial_state: Tensor | None = None,
) -> Tensor:
    past = None if lengths is None else past_the_end(x, lengths)
    past = past if seq_idx is None else seq_idx.to(x.device)[..., None] < 0
    x = x if past is None else x.masked_fill(past, 0)
    n = x if input_gate is None else x * input_gate
    size = weight.shape[2]
    left = left_padding(padding, size)
    right = size - 1 - left
    if initial_state is not None:
        n, left = torch.cat([initial_state, n], 1), 0
    if seq_idx is None:
        source, both = (n.mT, left) if left == right else (F.pad(n.mT, (left, right)), 0)
        y = F.conv1d(source, weight, bias, padding=both, groups=len(weight)).mT
    else:
        runs = (seq_idx != seq_idx.roll(1, 1)).cumsum(1).to(x.device)
        same = F.pad(runs, (left, right), value=-1).unfold(1, size, 1) == runs[..., None]
        windows = F.pad(n, (0, 0, left, right)).unfold(1, size, 1).where(same[:, :, None], 0)
        y = torch.einsum("btck,ck->btc", windows, weight[:, 0])
        y = y if bias is None else y + bias
    y = y + x if residual else y
    y = y if activation is None else F.silu(y)
    y = y if past is None else y.masked_fill(past, 0)
    return y if gate is None else y * gate


class _Op(Convolution, of=depthwise_conv1d, plain=plain_depthwise_conv1d, named="DepthwiseConv1d"):
    differentiable = ("x", "gate", "", "", "weight", "bias", "input_gate", "initial_state")
    sizes = (
        dict(B=2, T=7, C=8, K=4),
        dict(B=4, T=200, C=512, K=31),
        dict(B=2, T=400, C=512, K=4, documents=6),
    )

    def example(self, make: Maker, *sizes: int) -> dict[str, Any]:
        batch, time, channels, size, *documents = sizes
        x, gate = make.normal(batch, time, channels), make.normal(batch, time, channels)
        weight, bias = make.normal(channels, 1, size, scale=size**-0.5), make.normal(channels)
        given: dict[str, Any] = dict(x=x, weight=weight, bias=bias)
        if not documents:
            return given | dict(lengths=make.lengths(batch, time), gate=gate)
        seq_idx = torch.arange(time, device=x.device).repeat(batch, 1) * documents[0] // time
        seq_idx[:, -1] = -1
        return given | dict(padding="causal", input_gate=gate, activation="silu", seq_idx=seq_idx)
