"""`depthwise_conv1d`: the conv primitive without a norm."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._core.checks import as_flag, product_dtype
from fastctc._core.entry import entry
from fastctc._core.examples import Maker
from fastctc._core.modules import describe
from fastctc._core.op import Arguments
from fastctc._core.routes import Call, register
from fastctc._ops.conv import arguments
from fastctc._ops.conv.arguments import Padding, as_choice, left_padding, require_shape
from fastctc._ops.conv.convolution import Convolution, Inputs, Options, cast
from fastctc._ops.conv.filters import Filters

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
) -> Call:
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
    batch, time, channels = arguments.frames_shape(x, "C")
    left = left_padding(padding, arguments.kernel_size_of(weight, x, channels))
    if bias is not None:
        require_shape("bias", bias, (channels,))
    if seq_idx is not None:
        if lengths is not None:
            raise ValueError("seq_idx cannot go with lengths: give padding a negative index")
        if initial_state is not None:
            raise ValueError("seq_idx cannot go with initial_state: documents start from zeros")
        seq_idx = arguments.as_seq_idx(seq_idx, batch, time)
    if gate is not None:
        require_shape("gate", gate, x.shape)
    if input_gate is not None:
        require_shape("input_gate", input_gate, x.shape)
    if initial_state is not None:
        require_shape("initial_state", initial_state, (batch, left, channels))
    lengths = arguments.optional_lengths(lengths, batch)
    residual = as_flag("residual", residual)
    if activation is not None:
        as_choice("activation", activation, _ACTIVATIONS)
    dtype = product_dtype(
        "x",
        x,
        weight=weight,
        bias=bias,
        gate=gate,
        input_gate=input_gate,
        initial_state=initial_state,
    )
    inputs = Inputs(
        x=cast(x, dtype),
        gate=None if gate is None else cast(gate, dtype),
        norm_weight=None,
        norm_bias=None,
        weight=weight,
        bias=bias,
        input_gate=None if input_gate is None else cast(input_gate, dtype),
        initial_state=None if initial_state is None else cast(initial_state, dtype),
        lengths=lengths,
        seq_idx=seq_idx,
    )
    return _ROUTES.call_with(inputs, Options(left, residual, output_activation=activation))


class DepthwiseConv1d(Filters):
    """`fastctc.depthwise_conv1d` with the parameters, and the initial values, of
    `nn.Conv1d(channels, channels, kernel_size, groups=channels)`."""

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
        super().__init__(channels, kernel_size, bias, padding, device, dtype)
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
        return depthwise_conv1d(
            x,
            self.weight,
            self.bias,
            lengths=lengths,
            padding=self.padding,
            residual=self.residual,
            gate=gate,
            input_gate=input_gate,
            activation=self.activation,
            seq_idx=seq_idx,
            initial_state=initial_state,
        )

    def extra_repr(self) -> str:
        names = ["residual"] if self.activation is None else ["residual", "activation"]
        return f"{super().extra_repr()}, {describe(self, names)}"


def past_the_end(x: Tensor, lengths: Tensor | Sequence[int]) -> Tensor:
    """`(B, T, 1)`: whether each frame is padding."""
    ends = torch.as_tensor(lengths, device=x.device)[:, None, None]
    return torch.arange(x.shape[1], device=x.device)[:, None] >= ends


def plain_depthwise_conv1d(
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
) -> Tensor:
    is_padding = None
    if seq_idx is not None:
        is_padding = seq_idx.to(x.device)[..., None] < 0
    elif lengths is not None:
        is_padding = past_the_end(x, lengths)
    if is_padding is not None:
        x = x.masked_fill(is_padding, 0)

    source = x if input_gate is None else x * input_gate
    kernel_size = weight.shape[2]
    left = left_padding(padding, kernel_size)
    right = kernel_size - 1 - left
    if initial_state is not None:
        source = torch.cat([initial_state, source], 1)
        left = 0
    if seq_idx is not None:
        y = _plain_by_document(source, weight, bias, seq_idx, left, right)
    elif left == right:
        y = F.conv1d(source.mT, weight, bias, padding=left, groups=len(weight)).mT
    else:
        y = F.conv1d(F.pad(source.mT, (left, right)), weight, bias, groups=len(weight)).mT

    if residual:
        y = y + x
    if activation is not None:
        y = F.silu(y)
    if is_padding is not None:
        y = y.masked_fill(is_padding, 0)
    return y if gate is None else y * gate


def _plain_by_document(
    source: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor, left: int, right: int
) -> Tensor:
    """Each frame's window has zeros in place of other documents' frames."""
    kernel_size = weight.shape[2]
    documents = (seq_idx != seq_idx.roll(1, 1)).cumsum(1).to(source.device)
    neighbours = F.pad(documents, (left, right), value=-1).unfold(1, kernel_size, 1)
    is_own = neighbours == documents[..., None]
    windows = F.pad(source, (0, 0, left, right)).unfold(1, kernel_size, 1)
    y = torch.einsum("btck,ck->btc", windows.where(is_own[:, :, None], 0), weight[:, 0])
    return y if bias is None else y + bias


class DepthwiseConv1dOp(Convolution):
    function_name = "DepthwiseConv1dFunction"
    differentiable = ("x", "gate", "", "", "weight", "bias", "input_gate", "initial_state")
    sizes = (
        dict(B=2, T=7, C=8, K=4),
        dict(B=4, T=200, C=512, K=31),
        dict(B=2, T=400, C=512, K=4, documents=6),
    )

    def example(self, make: Maker, *sizes: int) -> Arguments:
        batch, time, channels, kernel_size, *documents = sizes
        x = make.normal(batch, time, channels)
        gate = make.normal(batch, time, channels)
        weight = make.normal(channels, 1, kernel_size, scale=kernel_size**-0.5)
        given: Arguments = dict(x=x, weight=weight, bias=make.normal(channels))
        if not documents:
            return given | dict(lengths=make.lengths(batch, time), gate=gate)
        seq_idx = torch.arange(time, device=x.device).repeat(batch, 1) * documents[0] // time
        seq_idx[:, -1] = -1
        return given | dict(padding="causal", input_gate=gate, activation="silu", seq_idx=seq_idx)


_ROUTES = register(DepthwiseConv1dOp(depthwise_conv1d, plain_depthwise_conv1d))
