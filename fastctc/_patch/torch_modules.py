"""torch's own modules, in any model."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

import fastctc
from fastctc._ops.conv_arguments import MAX_KERNEL_SIZE
from fastctc._patch.swap import Choice, Swap, why_not_stock

# From this width on, ours with a transposed copy each way measured no slower than torch on a CPU.
_MIN_KERNEL_FOR_CHANNELS_FIRST = 15


def is_ordinary(x: object) -> bool:
    """Whether the ops take it: not a DTensor, say, with which torch's own may work."""
    if not isinstance(x, Tensor) or hasattr(x, "device_mesh"):
        return False
    return x.is_floating_point() and x.layout == torch.strided and not x.is_nested


def _as_torch_returns(loss: Tensor, x: Tensor) -> Tensor:
    autocast = x.device.type != "meta" and torch.is_autocast_enabled(x.device.type)
    return loss if autocast else loss.to(x.dtype)


class CTCLoss(Swap):
    what = "ctc_loss"

    def forward(
        self: Any, log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any
    ) -> Any:
        labels = (targets, input_lengths, target_lengths)
        if not is_ordinary(log_probs):
            return super().forward(log_probs, *labels)
        return fastctc.ctc_loss(log_probs, *labels, self.blank, self.reduction, self.zero_infinity)


class CrossEntropyLoss(Swap):
    what = "cross_entropy"

    def forward(self: Any, input: Tensor, target: Tensor) -> Any:
        if not is_ordinary(input) or target.is_floating_point():
            return super().forward(input, target)
        loss = fastctc.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
        return _as_torch_returns(loss, input)


class DepthwiseConv1d(Swap):
    what = (
        "depthwise_conv1d, for input that is a transposed (B, T, C) tensor, and on a CPU for any "
        f"from width {_MIN_KERNEL_FOR_CHANNELS_FIRST}"
    )

    def forward(self: Any, input: Tensor) -> Any:
        if is_ordinary(input) and input.dim() == 3:
            wide = input.is_cpu and self.kernel_size[0] >= _MIN_KERNEL_FOR_CHANNELS_FIRST
            if wide or input.stride(1) == 1:
                # Contiguous as torch's result is, since the caller may take a `view` of it.
                return fastctc.depthwise_conv1d(input.mT, self.weight, self.bias).mT.contiguous()
        return super().forward(input)


def why_not_depthwise(conv: Any) -> str | None:
    """None if it is `depthwise_conv1d` with "same" padding."""
    if not isinstance(conv, nn.Conv1d) or not conv.groups == conv.in_channels == conv.out_channels:
        return "it is not a depthwise Conv1d with one filter a channel"
    (size,), padding = conv.kernel_size, conv.padding
    if (conv.stride, conv.dilation, conv.padding_mode) != ((1,), (1,), "zeros"):
        return "it has a stride, a dilation or padding other than zeros"
    if padding != "same" and (isinstance(padding, str) or 2 * padding[0] != size - 1):
        return "its output is not as long as its input"
    if size > MAX_KERNEL_SIZE:
        return f"its width is above {MAX_KERNEL_SIZE}"
    return why_not_stock(conv, nn.Conv1d, "_conv_forward")


def choose(module: nn.Module) -> Iterator[Choice]:
    if isinstance(module, (fastctc.CTCLoss, fastctc.CrossEntropyLoss)):
        return
    if isinstance(module, nn.CTCLoss):
        yield Choice(module, why_not_stock(module, nn.CTCLoss) or CTCLoss)
    elif isinstance(module, nn.CrossEntropyLoss):
        yield Choice(module, why_not_stock(module, nn.CrossEntropyLoss) or CrossEntropyLoss)
    elif isinstance(module, nn.Conv1d) and module.groups == module.in_channels > 1:
        yield Choice(module, why_not_depthwise(module) or DepthwiseConv1d)
