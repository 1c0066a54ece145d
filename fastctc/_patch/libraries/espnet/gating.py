"""ESPnet's cgMLP gating unit and E-Branchformer's merge convolution."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastctc
from fastctc._core.internals import is_readable, is_unhooked
from fastctc._patch.libraries.torch.modules import why_not_depthwise, why_not_same
from fastctc._patch.swap.base import Choice, Swap, own, why_declined, why_not_stock
from fastctc._patch.swap.proof import miniature, why_unproven
from fastctc._patch.swap.sharing import shared, sharing
from fastctc._patch.swap.signature import Signature
from fastctc._patch.swap.usage import note

_RECOGNISERS = (
    ("asr.espnet_model", "ESPnetASRModel"),
    ("s2t.espnet_model", "ESPnetS2TModel"),
    ("s2t.espnet_ctc_model", "ESPnetS2TCTCModel"),
)


def loaded(module: str, name: str) -> Any:
    """An ESPnet class; or, if nobody has imported it, no class, which nothing is an instance of."""
    return getattr(sys.modules.get(f"espnet2.{module}"), name, ())


def _why_not_fused(unit: Any) -> str | None:
    if unit.linear is not None or not isinstance(unit.act, nn.Identity):
        return "it has a linear layer or an activation after its convolution"
    norm, parts = unit.norm, (unit.norm, unit.conv, unit.act, unit.dropout)
    if not isinstance(norm, nn.LayerNorm) or getattr(norm, "dim", -1) != -1 or norm.bias is None:
        return "its norm is not a LayerNorm over channels"
    if not isinstance(unit.dropout, nn.Dropout) or not all(is_unhooked(part) for part in parts):
        return "its parts have been wrapped or hooked"
    return why_not_same(unit.conv)


def _lengths(counts: Tensor) -> Tensor:
    """Of a `(B, T)` mask. A sample whose padding is not at its end gets -1, for which `conv_gate`
    gives NaN. On a GPU, finding such a sample any sooner would make the host wait in each layer."""
    is_scattered = (counts[:, 1:] > counts[:, :-1]).any(1)
    return counts.sum(1).masked_fill(is_scattered, -1)


class GatingUnit(Swap):
    what = "conv_gate, or where ESPnet masks padding, its own code on depthwise_conv1d"
    ignores_padding = False  # whether nothing in training reads the result's padding frames
    _signature: Signature

    @classmethod
    def members_for(cls, original: type[Any]) -> dict[str, Any]:
        return {"_signature": Signature(original.forward)}

    def _why_not_masked(self, x: Tensor, mask: Tensor) -> str | None:
        if mask.shape not in ((len(x), 1, x.shape[1]), (1, 1, x.shape[1])):
            return "its mask had an unusual shape"
        # Ours is zero in the padding, where ESPnet's is not, and its error rates read that.
        if not (self.ignores_padding and self.training):
            return "ESPnet's values in padding frames might be read"
        if mask.is_cpu and is_readable(mask) and (_lengths(mask[:, 0] != 0) < 0).any():
            return "its padding was not at the end"
        return None

    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        activation = shared(self)  # which the GELU before this has left to it
        given = self._signature.named((x, *args), kwargs)
        reason = _why_not_fused(self) or self._signature.why_unusual(given, "mask_pad")
        parts = () if reason else (self.norm, self.conv)
        weights = [weight for part in parts for weight in (part.weight, part.bias)]
        reason = reason or why_declined(x, *weights)
        # Releases with `mask_pad` keep padding out of the convolution.
        mask = None if reason else given.get("mask_pad")
        if mask is not None:
            reason = self._why_not_masked(x, mask)
        if not note(self, reason):
            return super().forward(F.gelu(x) if activation else x, *args, **kwargs)
        lengths = None if mask is None else _lengths((mask[:, 0] != 0).expand(x.shape[:2]))
        note(self.conv, None)
        return fastctc.conv_gate(
            x,
            self.norm.weight,
            self.norm.bias,
            self.conv.weight,
            self.conv.bias,
            eps=self.norm.eps,
            lengths=lengths,
            activation=activation,
            dropout_p=self.dropout.p if self.dropout.training else 0.0,
        )


class GatingUnitOfRecogniser(GatingUnit):
    what = "conv_gate"
    ignores_padding = True


class Gelu(Swap):
    what = "nothing, where conv_gate takes it in"

    def forward(self, input: Tensor) -> Any:
        taken = note(self, None if shared(self) else "conv_gate could not take it in")
        return input if taken else super().forward(input)


class GatingMlp(Swap):
    what = "its own code, with the GELU left to conv_gate"

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        first, unit = self.channel_proj1, self.csgu
        parts = [first[-1], unit] if isinstance(first, nn.Sequential) else []
        ours = len(parts) == 2 and isinstance(parts[0], Gelu) and isinstance(unit, GatingUnit)
        ours = ours and parts[0].approximate == "none"
        ours = ours and all(is_unhooked(part) for part in (first, *parts))
        if not note(self, None if ours else "its parts have been changed, wrapped or hooked"):
            return super().forward(*args, **kwargs)
        with sharing(parts, "gelu"):
            return super().forward(*args, **kwargs)


class TransposedConv(Swap):
    what = "depthwise_conv1d"

    def forward(self: Any, input: Tensor) -> Any:
        weight, bias = self.weight, self.bias
        reason = why_declined(input, weight, bias) or why_not_same(self)
        if not note(self, reason or (None if input.dim() == 3 else "its input had no batch")):
            return super().forward(input)
        return fastctc.depthwise_conv1d(input.mT, weight, bias).mT  # the layer turns it back


def _trial(unit: Any) -> Any:
    size, masked = unit.conv.kernel_size[0], "mask_pad" in inspect.signature(own(unit)).parameters
    weights = {name: nn.Parameter(torch.randn(4)) for name in ("weight", "bias")}
    norm = miniature(unit.norm, normalized_shape=(4,), **weights)
    conv = nn.Conv1d(4, 4, size, padding=unit.conv.padding, groups=4)
    small = miniature(unit, norm=norm, conv=conv, dropout=nn.Dropout(0.0))
    x = torch.randn(2, 9, 8, dtype=torch.float64)
    if not masked:
        return small, (x,)
    mask = torch.arange(9) < torch.tensor([[9], [6]])
    small.register_forward_hook(lambda _, inputs, result: result * mask[..., None])
    small.register_forward_pre_hook(
        lambda _, inputs, __: (inputs, dict(mask_pad=mask[:, None])), with_kwargs=True
    )
    return small, (x,)


def _why_not_swapped(unit: Any) -> str | None:
    cls = loaded("asr.layers.cgmlp", "ConvolutionalSpatialGatingUnit")
    if reason := why_not_stock(unit, cls) or _why_not_fused(unit) or why_not_depthwise(unit.conv):
        return reason
    return why_unproven(GatingUnitOfRecogniser, lambda: _trial(unit))


def choose(module: Any) -> Iterator[Choice]:
    mlp = loaded("asr.layers.cgmlp", "ConvolutionalGatingMLP")
    unit = loaded("asr.layers.cgmlp", "ConvolutionalSpatialGatingUnit")
    if any(isinstance(module, loaded(*name)) for name in _RECOGNISERS):
        for part in module.modules():
            if isinstance(part, unit) and not _why_not_swapped(part):
                yield Choice(part, GatingUnitOfRecogniser)
    elif isinstance(module, unit):
        yield Choice(module, _why_not_swapped(module) or GatingUnit)
        yield Choice(module.conv, why_not_depthwise(module.conv) or TransposedConv)
    elif isinstance(module, mlp) and not why_not_stock(module, mlp):
        first = module.channel_proj1
        gelu = first[-1] if isinstance(first, nn.Sequential) else first
        exact = isinstance(gelu, nn.GELU) and gelu.approximate == "none"
        fusable = isinstance(module.csgu, unit) and not _why_not_swapped(module.csgu)
        if exact and fusable and not why_not_stock(gelu, nn.GELU):
            yield from (Choice(module, GatingMlp), Choice(gelu, Gelu))


def choose_merge(module: Any) -> Iterator[Choice]:
    for encoder in ("e_branchformer_encoder", "e_branchformer_ctc_encoder"):
        layer = loaded(f"asr.encoder.{encoder}", "EBranchformerEncoderLayer")
        if isinstance(module, layer) and not why_not_stock(module, layer):
            conv = module.depthwise_conv_fusion
            yield Choice(conv, why_not_depthwise(conv) or TransposedConv)
