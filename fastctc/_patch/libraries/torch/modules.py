"""torch's own modules, in any model."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastctc
from fastctc._ops.conv.arguments import MAX_KERNEL_SIZE
from fastctc._patch.logits import losses
from fastctc._patch.swap.base import (
    Choice,
    Swap,
    why_declined,
    why_not_plain_weights,
    why_not_stock,
)
from fastctc._patch.swap.proof import is_bypassed
from fastctc._patch.swap.usage import note

# From the first width on, ours measured faster than torch on a CPU even with a transposed copy each
# way. Without a backward pass it was only from the second, with at least "same" padding.
_WIDE_IN_TRAINING, _WIDE = 9, 15
_CHANNELS_FIRST = (
    "torch is as fast on this contiguous (B, C, T) tensor: call fastctc.depthwise_conv1d on "
    "(B, T, C) instead"
)


def _loss(module: Swap, func: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(args[1], losses.Targets):  # which bring their call's options, and then run our op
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
        "depthwise_conv1d, for input that is a transposed (B, T, C) tensor, and in training on a "
        f"CPU for any from width {_WIDE_IN_TRAINING}"
    )

    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        reason = why_declined(input, weight, bias) or _why_not_padded(self)
        if reason is None:
            size, (left, right) = self.kernel_size[0], own_padding(self)
            frames = input.shape[-1] + left + right - size + 1
            if input.dim() != 3 or frames < 1:
                reason = "its input had no batch dimension, or too few frames"
            elif input.stride(1) != 1 and not _is_faster_transposed(input, weight, left):
                reason = _CHANNELS_FIRST
        if not note(self, reason):
            return super()._conv_forward(input, weight, bias)  # type: ignore[misc]
        x, more = input.mT, frames - input.shape[2]
        if more > 0:  # in the layout that it has, which is the quicker copy
            x = F.pad(x, (0, 0, 0, more)) if x.stride(2) == 1 else F.pad(input, (0, more)).mT
        result = fastctc.depthwise_conv1d(x, weight, bias, padding=(left, size - 1 - left))
        # Contiguous as torch's result is, since the caller may take a `view` of it.
        return (result[:, :frames] if more < 0 else result).mT.contiguous()


def _is_faster_transposed(x: Tensor, weight: Tensor, left: int) -> bool:
    size = weight.shape[2]
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        return x.is_cpu and size >= _WIDE_IN_TRAINING
    return x.is_cpu and size >= _WIDE and left >= _WIDE // 2


def own_padding(conv: Any) -> tuple[int, int]:
    """The zero frames that it adds on the left and on the right."""
    if conv.padding == "same":
        return (conv.kernel_size[0] - 1) // 2, conv.kernel_size[0] // 2
    return (0, 0) if conv.padding == "valid" else (conv.padding[0], conv.padding[0])


def is_pointwise(conv: Any) -> bool:
    shape = (conv.kernel_size, conv.stride, conv.groups)
    return shape == ((1,), (1,), 1) and conv.padding in ((0,), "valid", "same")


def why_not_filters(conv: Any) -> str | None:
    """None if it is `depthwise_conv1d` but for its padding's size."""
    if not isinstance(conv, nn.Conv1d) or not conv.groups == conv.in_channels == conv.out_channels:
        return "it is not a depthwise Conv1d with one filter a channel"
    if (conv.stride, conv.dilation, conv.padding_mode) != ((1,), (1,), "zeros"):
        return "it has a stride, a dilation or padding other than zeros"
    too_wide = conv.kernel_size[0] > MAX_KERNEL_SIZE
    return f"its width is above {MAX_KERNEL_SIZE}" if too_wide else None


def _why_not_padded(conv: Any) -> str | None:
    if reason := why_not_filters(conv):
        return reason
    return None if own_padding(conv)[0] < conv.kernel_size[0] else "its padding exceeds its width"


def why_not_same(conv: Any) -> str | None:
    """None if its settings are those of `depthwise_conv1d` with "same" padding."""
    if reason := why_not_filters(conv):
        return reason
    same = sum(own_padding(conv)) == conv.kernel_size[0] - 1
    return None if same else "its output is not as long as its input"


def why_not_depthwise(conv: Any) -> str | None:
    return (
        why_not_same(conv)
        or why_not_stock(conv, nn.Conv1d, "forward", "_conv_forward")
        or why_not_plain_weights(conv)
    )


def _why_not_reached(
    module: nn.Module, cls: Any, chosen: type[Swap], example: Callable[[], tuple[Tensor, ...]]
) -> str | None:
    """A subclass, such as NeMo's loss or a causal convolution, may call torch's `forward`. The swap
    comes only before torch's own code, so it is right for any subclass, but may be of no use."""
    reason = why_not_stock(module, cls)
    if reason is None or "forward" in module.__dict__:
        return reason
    return reason if is_bypassed(module, chosen, example) else None


def _choose_ctc_loss(module: nn.CTCLoss) -> type[Swap] | str:
    def example() -> tuple[Tensor, ...]:
        lengths = torch.ones(1, dtype=torch.int64, device="cpu")
        return torch.empty(1, 1, module.blank + 2), torch.empty(1, 1).long(), lengths, lengths

    reason = _why_not_reached(module, nn.CTCLoss, CTCLoss, example)
    return CTCLoss if reason is None else f"{reason}: call fastctc.ctc_loss in it"


def _choose_cross_entropy(module: nn.CrossEntropyLoss) -> type[Swap] | str:
    def example() -> tuple[Tensor, ...]:
        classes = 2 if module.weight is None else len(module.weight)
        return torch.empty(1, classes), torch.empty(1).long()

    reason = _why_not_reached(module, nn.CrossEntropyLoss, CrossEntropyLoss, example)
    return CrossEntropyLoss if reason is None else f"{reason}: call fastctc.cross_entropy in it"


def _choose_convolution(module: nn.Conv1d) -> type[Swap] | str:
    def example() -> tuple[Tensor, ...]:
        return (torch.empty(1, module.in_channels, module.kernel_size[0]),)

    reason = _why_not_padded(module) or why_not_stock(module, nn.Conv1d, "_conv_forward")
    reason = reason or _why_not_reached(module, nn.Conv1d, DepthwiseConv1d, example)
    if module.kernel_size[0] < _WIDE_IN_TRAINING and own_padding(module) == (0, 0):
        reason = reason or _CHANNELS_FIRST  # `F.pad`, which comes before it, gives that layout
    return reason or why_not_plain_weights(module) or DepthwiseConv1d


def choose(module: Any) -> Iterator[Choice]:
    if isinstance(module, (fastctc.CTCLoss, fastctc.CrossEntropyLoss)):
        return
    if isinstance(module, nn.CTCLoss):
        yield Choice(module, _choose_ctc_loss(module))
    elif isinstance(module, nn.CrossEntropyLoss):
        yield Choice(module, _choose_cross_entropy(module))
    elif isinstance(module, nn.Conv1d) and module.groups == module.in_channels > 1:
        yield Choice(module, _choose_convolution(module))
