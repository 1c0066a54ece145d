"""torch's own modules, in any model."""

from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

import fastctc
from fastctc._ops.conv_arguments import MAX_KERNEL_SIZE
from fastctc._patch import losses
from fastctc._patch.labels import Labels
from fastctc._patch.swap import (
    Choice,
    Swap,
    names_in,
    why_declined,
    why_not_plain_weights,
    why_not_stock,
)
from fastctc._patch.usage import note

# From this width on, ours with a transposed copy each way measured no slower than torch on a CPU.
_MIN_KERNEL_FOR_CHANNELS_FIRST = 15
_CHANNELS_FIRST = (
    "torch is as fast on a contiguous (B, C, T) tensor, on a GPU or below width "
    f"{_MIN_KERNEL_FOR_CHANNELS_FIRST}: call fastctc.depthwise_conv1d on (B, T, C) instead"
)


def _loss(module: Swap, func: Any, *args: Any, **kwargs: Any) -> Any:
    if type(args[1]) is Labels:  # which bring their call's options, and then run our op
        note(module, None)
        return func(*args, **kwargs)
    loss = losses.attempt(func, args, kwargs)
    return loss if note(module, loss if isinstance(loss, str) else None) else func(*args, **kwargs)


class CTCLoss(Swap):
    what = "ctc_loss"
    beneath = nn.CTCLoss

    def forward(
        self: Any, log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any
    ) -> Any:
        given = (log_probs, targets, input_lengths, target_lengths)
        return _loss(self, F.ctc_loss, *given, self.blank, self.reduction, self.zero_infinity)


class CrossEntropyLoss(Swap):
    what = "cross_entropy"
    beneath = nn.CrossEntropyLoss

    def forward(self: Any, input: Tensor, target: Tensor) -> Any:
        options = dict(ignore_index=self.ignore_index, label_smoothing=self.label_smoothing)
        given = (input, target, self.weight)
        return _loss(self, F.cross_entropy, *given, reduction=self.reduction, **options)


class DepthwiseConv1d(Swap):
    what = (
        "depthwise_conv1d, for input that is a transposed (B, T, C) tensor, and on a CPU for any "
        f"from width {_MIN_KERNEL_FOR_CHANNELS_FIRST}"
    )

    def forward(self: Any, input: Tensor) -> Any:
        weight, bias = self.weight, self.bias
        reason = why_conv_declines(self, input, weight, bias)
        if reason is None and input.stride(1) != 1:
            wide = input.is_cpu and self.kernel_size[0] >= _MIN_KERNEL_FOR_CHANNELS_FIRST
            reason = None if wide else _CHANNELS_FIRST
        if not note(self, reason):
            return super().forward(input)
        # Contiguous as torch's result is, since the caller may take a `view` of it.
        return fastctc.depthwise_conv1d(input.mT, weight, bias).mT.contiguous()


def why_conv_declines(conv: Any, input: Any, weight: Tensor, bias: Tensor | None) -> str | None:
    if reason := why_declined(input, weight, bias) or why_not_same(conv):
        return reason
    return None if input.dim() == 3 else "its input had no batch dimension"


def why_not_same(conv: Any) -> str | None:
    """None if its settings are those of `depthwise_conv1d` with "same" padding."""
    if not isinstance(conv, nn.Conv1d) or not conv.groups == conv.in_channels == conv.out_channels:
        return "it is not a depthwise Conv1d with one filter a channel"
    (size,), padding = conv.kernel_size, conv.padding
    if (conv.stride, conv.dilation, conv.padding_mode) != ((1,), (1,), "zeros"):
        return "it has a stride, a dilation or padding other than zeros"
    if padding != "same" and (isinstance(padding, str) or 2 * padding[0] != size - 1):
        return "its output is not as long as its input"
    return f"its width is above {MAX_KERNEL_SIZE}" if size > MAX_KERNEL_SIZE else None


def why_not_depthwise(conv: Any) -> str | None:
    return (
        why_not_same(conv)
        or why_not_stock(conv, nn.Conv1d, "forward", "_conv_forward")
        or why_not_plain_weights(conv)
    )


def _why_not_loss(module: nn.Module, cls: Any, line: str) -> str | None:
    """A subclass, such as NeMo's, may call torch's `forward` from its own."""
    calls_torchs = "forward" not in module.__dict__ and {"super", "forward"} <= {*names_in(module)}
    reason = why_not_stock(module, cls)
    return None if reason is None or calls_torchs else f"{reason}: call {line} in it"


def choose(module: Any) -> Iterator[Choice]:
    if isinstance(module, (fastctc.CTCLoss, fastctc.CrossEntropyLoss)):
        return
    if isinstance(module, nn.CTCLoss):
        yield Choice(module, _why_not_loss(module, nn.CTCLoss, "fastctc.ctc_loss") or CTCLoss)
    elif isinstance(module, nn.CrossEntropyLoss):
        reason = _why_not_loss(module, nn.CrossEntropyLoss, "fastctc.cross_entropy")
        yield Choice(module, reason or CrossEntropyLoss)
    elif isinstance(module, nn.Conv1d) and module.groups == module.in_channels > 1:
        yield Choice(module, why_not_depthwise(module) or DepthwiseConv1d)
    elif isinstance(getattr(module, "pointwise_conv1", None), nn.Conv1d):
        # A Conformer's module, whose depthwise convolution gets that one's contiguous result.
        for conv in module.children():
            if not why_not_depthwise(conv) and conv.kernel_size[0] < _MIN_KERNEL_FOR_CHANNELS_FIRST:
                yield Choice(conv, _CHANNELS_FIRST)
