"""torch's depthwise `Conv1d`, and what other libraries' swaps need to know of a `Conv1d`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastctc
from fastctc._ops.conv.arguments import MAX_KERNEL_SIZE
from fastctc._patch.swap.base import Swap
from fastctc._patch.swap.checks import why_not_plain_call, why_not_plain_weights, why_not_stock
from fastctc._patch.swap.proof import why_not_reached

# From this width on, ours measured faster than torch on a CPU even with a transposed copy each way.
_WIDE_IN_TRAINING = 9
# Without a backward pass it was only from this one, with at least "same" padding.
_WIDE = 15
_CHANNELS_FIRST = (
    "torch is as fast on this contiguous (B, C, T) tensor: call fastctc.depthwise_conv1d on "
    "(B, T, C) instead"
)


class DepthwiseConv1d(Swap[nn.Conv1d]):
    description = (
        "depthwise_conv1d, for input that is a transposed (B, T, C) tensor, and in training on a "
        f"CPU for any from width {_WIDE_IN_TRAINING}"
    )
    replaces = "_conv_forward"

    @classmethod
    def why_not_applicable(cls, conv: nn.Conv1d) -> str | None:
        def example() -> tuple[Tensor, ...]:
            return (torch.empty(1, conv.in_channels, conv.kernel_size[0]),)

        reason = (
            _why_not_padded(conv)
            or why_not_stock(conv, nn.Conv1d, "_conv_forward")
            or why_not_reached(cls, conv, nn.Conv1d, example)
        )
        if reason:
            return reason
        if conv.kernel_size[0] < _WIDE_IN_TRAINING and own_padding(conv) == (0, 0):
            return _CHANNELS_FIRST  # `F.pad`, which comes before it, gives that layout
        return why_not_plain_weights(conv)

    def why_declined(
        self, conv: nn.Conv1d, /, input: Tensor, weight: Tensor, bias: Tensor | None
    ) -> str | None:
        if reason := why_not_plain_call(input, weight, bias) or _why_not_padded(conv):
            return reason
        left, right = own_padding(conv)
        if input.dim() != 3 or left + input.shape[2] + right < conv.kernel_size[0]:
            return "its input had no batch dimension, or too few frames"
        if input.stride(1) != 1 and not _is_faster_transposed(input, weight, left):
            return _CHANNELS_FIRST
        return None

    def run(self, conv: nn.Conv1d, /, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # Our op gives as many frames as it takes, so any difference is added before or cut after.
        left, right = own_padding(conv)
        our_right = conv.kernel_size[0] - 1 - left
        added_frames = right - our_right
        x = input.mT
        if added_frames > 0:
            x = _with_zero_frames(x, added_frames)
        result = fastctc.depthwise_conv1d(x, weight, bias, padding=(left, our_right))
        if added_frames < 0:
            result = result[:, :added_frames]
        # It is contiguous as torch's result is, since the caller may take a `view` of it.
        return result.mT.contiguous()


def _with_zero_frames(x: Tensor, count: int) -> Tensor:
    """Extends a `(B, T, C)` tensor in the layout that it has, which is the quicker copy."""
    if x.stride(2) == 1:
        return F.pad(x, (0, 0, 0, count))
    return F.pad(x.mT, (0, count)).mT


def _is_faster_transposed(x: Tensor, weight: Tensor, left: int) -> bool:
    width = weight.shape[2]
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        return x.is_cpu and width >= _WIDE_IN_TRAINING
    return x.is_cpu and width >= _WIDE and left >= _WIDE // 2


def own_padding(conv: nn.Conv1d) -> tuple[int, int]:
    """The zero frames that it adds on the left and on the right."""
    if not isinstance(conv.padding, str):
        return conv.padding[0], conv.padding[0]
    if conv.padding == "same":
        width = conv.kernel_size[0]
        return (width - 1) // 2, width // 2
    return 0, 0


def is_pointwise(conv: nn.Conv1d) -> bool:
    is_product = conv.kernel_size == (1,) and conv.stride == (1,) and conv.groups == 1
    return is_product and conv.padding in ((0,), "valid", "same")


def why_not_filters(conv: nn.Module) -> str | None:
    """None if it is `depthwise_conv1d` but for its padding's size."""
    if not isinstance(conv, nn.Conv1d) or not conv.groups == conv.in_channels == conv.out_channels:
        return "it is not a depthwise Conv1d with one filter a channel"
    if conv.stride != (1,) or conv.dilation != (1,) or conv.padding_mode != "zeros":
        return "it has a stride, a dilation or padding other than zeros"
    if conv.kernel_size[0] > MAX_KERNEL_SIZE:
        return f"its width is above {MAX_KERNEL_SIZE}"
    return None


def _why_not_padded(conv: nn.Conv1d) -> str | None:
    if reason := why_not_filters(conv):
        return reason
    left, _ = own_padding(conv)
    return None if left < conv.kernel_size[0] else "its padding exceeds its width"


def why_not_same(conv: nn.Conv1d) -> str | None:
    """None if its settings are those of `depthwise_conv1d` with "same" padding."""
    return why_not_filters(conv) or why_length_changes(conv, own_padding(conv))


def why_length_changes(conv: nn.Conv1d, padding: tuple[int, int]) -> str | None:
    if sum(padding) != conv.kernel_size[0] - 1:
        return "its output is not as long as its input"
    return None


def why_not_depthwise(conv: nn.Conv1d) -> str | None:
    """None if `depthwise_conv1d` with "same" padding can take its place altogether."""
    return (
        why_not_same(conv)
        or why_not_stock(conv, nn.Conv1d, "forward", "_conv_forward")
        or why_not_plain_weights(conv)
    )
