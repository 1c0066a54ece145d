"""ESPnet's cgMLP gating unit and E-Branchformer's merge convolution."""

import inspect
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastctc
from fastctc._patch.libraries.espnet.classes import MLP, UNIT, Mlp, Unit
from fastctc._patch.libraries.torch.convolution import why_not_depthwise, why_not_same
from fastctc._patch.swap.base import Swap
from fastctc._patch.swap.checks import why_not_plain_call, why_not_stock
from fastctc._patch.swap.miniature import miniature
from fastctc._patch.swap.proof import Trial, why_unproven
from fastctc._patch.swap.sharing import shared, sharing
from fastctc._patch.swap.signature import Signature
from fastctc._patch.swap.swapped import own_method
from fastctc._patch.swap.usage import note
from fastctc._torch.hooks import is_unhooked
from fastctc._torch.watchers import is_readable

_MASK = "mask_pad"  # releases with this argument keep padding out of the convolution
_CHANGED = "its parts have been changed, wrapped or hooked"


class GatingUnit(Swap[Unit]):
    """`GatingMlp` may share with it the activation that comes before it."""

    description = "conv_gate, or where ESPnet masks padding, its own code on depthwise_conv1d"
    # Whether nothing in training reads the result's padding frames.
    ignores_padding: ClassVar[bool] = False

    def __init__(self, original: type[Any]) -> None:
        super().__init__(original)
        self.signature = Signature(original.forward)

    @classmethod
    def why_not_applicable(cls, unit: Unit) -> str | None:
        return (
            UNIT.why_not_stock(unit)
            or _why_not_fused(unit)
            or why_not_depthwise(unit.conv)
            or why_unproven(GatingUnitOfRecogniser, lambda: _trial(unit))
        )

    def why_declined(self, unit: Unit, /, x: Tensor, *args: Any, **kwargs: Any) -> str | None:
        if reason := _why_not_fused(unit) or self.signature.why_unusual((x, *args), kwargs, _MASK):
            return reason
        weights = (unit.norm.weight, unit.norm.bias, unit.conv.weight, unit.conv.bias)
        if reason := why_not_plain_call(x, *weights):
            return reason
        mask = self.signature.by_name((x, *args), kwargs).get(_MASK)
        if mask is None:
            return None
        batch, frames = x.shape[:2]
        if mask.shape not in ((batch, 1, frames), (1, 1, frames)):
            return "its mask had an unusual shape"
        # Ours is zero in the padding, where ESPnet's is not, and its error rates read that.
        if not (self.ignores_padding and unit.training):
            return "ESPnet's values in padding frames might be read"
        if mask.is_cpu and is_readable(mask) and (_lengths(mask[:, 0] != 0) < 0).any():
            return "its padding was not at the end"
        return None

    def decline(self, unit: Unit, reason: str, /, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if shared(unit):
            x = F.gelu(x)
        return super().decline(unit, reason, x, *args, **kwargs)

    def run(self, unit: Unit, /, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        mask = self.signature.by_name((x, *args), kwargs).get(_MASK)
        lengths = None
        if mask is not None:
            lengths = _lengths((mask[:, 0] != 0).expand(x.shape[:2]))
        note(unit.conv, None)
        return fastctc.conv_gate(
            x,
            unit.norm.weight,
            unit.norm.bias,
            unit.conv.weight,
            unit.conv.bias,
            eps=unit.norm.eps,
            lengths=lengths,
            activation=shared(unit),
            dropout_p=unit.dropout.p if unit.dropout.training else 0.0,
        )


class GatingUnitOfRecogniser(GatingUnit):
    description = "conv_gate"
    ignores_padding = True


def _why_not_fused(unit: Unit) -> str | None:
    if unit.linear is not None or not isinstance(unit.act, nn.Identity):
        return "it has a linear layer or an activation after its convolution"
    norm = unit.norm
    if not isinstance(norm, nn.LayerNorm) or getattr(norm, "dim", -1) != -1 or norm.bias is None:
        return "its norm is not a LayerNorm over channels"
    parts = (unit.norm, unit.conv, unit.act, unit.dropout)
    if not isinstance(unit.dropout, nn.Dropout) or not all(is_unhooked(part) for part in parts):
        return "its parts have been wrapped or hooked"
    return why_not_same(unit.conv)


def _lengths(is_valid: Tensor) -> Tensor:
    """Of a `(B, T)` mask. A sample whose padding is not at its end gets -1, for which `conv_gate`
    gives NaN. On a GPU, finding such a sample any sooner would make the host wait in each layer."""
    is_scattered = (is_valid[:, 1:] > is_valid[:, :-1]).any(1)
    return is_valid.sum(1).masked_fill(is_scattered, -1)


def _trial(unit: Unit) -> Trial:
    channels = 4
    norm = miniature(
        unit.norm,
        normalized_shape=(channels,),
        weight=nn.Parameter(torch.randn(channels)),
        bias=nn.Parameter(torch.randn(channels)),
    )
    padding: Any = unit.conv.padding
    conv = nn.Conv1d(channels, channels, unit.conv.kernel_size[0], padding=padding, groups=channels)
    small = miniature(unit, norm=norm, conv=conv, dropout=nn.Dropout(0.0))
    if _MASK in inspect.signature(own_method(unit)).parameters:
        # It is given a mask, and only the frames that count are compared.
        is_valid = torch.arange(9) < torch.tensor([[9], [6]])
        small.register_forward_pre_hook(
            lambda module, args, kwargs: (args, {_MASK: is_valid[:, None]}), with_kwargs=True
        )
        small.register_forward_hook(lambda module, args, result: result * is_valid[..., None])
    return Trial(small, torch.randn(2, 9, 2 * channels, dtype=torch.float64))


class GatingMlp(Swap[Mlp]):
    description = "its own code, with the GELU left to conv_gate"

    @classmethod
    def why_not_applicable(cls, mlp: Mlp) -> str | None:
        if reason := MLP.why_not_stock(mlp):
            return reason
        gelu = activation_of(mlp)
        if not (_is_exact_gelu(gelu) and UNIT.includes(mlp.csgu)):
            return _CHANGED
        return why_not_stock(gelu, nn.GELU) or GatingUnit.why_not_applicable(mlp.csgu)

    def why_declined(self, mlp: Mlp, /, *args: Any, **kwargs: Any) -> str | None:
        gelu = activation_of(mlp)
        is_fused = (
            isinstance(mlp.channel_proj1, nn.Sequential)
            and Gelu.is_on(gelu)
            and _is_exact_gelu(gelu)
            and GatingUnit.is_on(mlp.csgu)
            and all(is_unhooked(part) for part in (mlp.channel_proj1, gelu, mlp.csgu))
        )
        return None if is_fused else _CHANGED

    def run(self, mlp: Mlp, /, *args: Any, **kwargs: Any) -> Any:
        with sharing([activation_of(mlp), mlp.csgu], "gelu"):
            return self.stock(mlp, *args, **kwargs)


def activation_of(mlp: Mlp) -> nn.Module:
    first = mlp.channel_proj1
    return first[-1] if isinstance(first, nn.Sequential) else first


def _is_exact_gelu(module: nn.Module) -> bool:
    return isinstance(module, nn.GELU) and module.approximate == "none"


class Gelu(Swap[nn.GELU]):
    description = "nothing, where conv_gate takes it in"

    def why_declined(self, gelu: nn.GELU, /, input: Tensor) -> str | None:
        return None if shared(gelu) else "conv_gate could not take it in"

    def run(self, gelu: nn.GELU, /, input: Tensor) -> Tensor:
        return input


class TransposedConv(Swap[nn.Conv1d]):
    """A depthwise convolution whose caller transposes its input, and then its result."""

    description = "depthwise_conv1d"
    replaces = "_conv_forward"

    @classmethod
    def why_not_applicable(cls, conv: nn.Conv1d) -> str | None:
        return why_not_depthwise(conv)

    def why_declined(
        self, conv: nn.Conv1d, /, input: Tensor, weight: Tensor, bias: Tensor | None
    ) -> str | None:
        if reason := why_not_plain_call(input, weight, bias) or why_not_same(conv):
            return reason
        return None if input.dim() == 3 else "its input had no batch"

    def run(self, conv: nn.Conv1d, /, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return fastctc.depthwise_conv1d(input.mT, weight, bias).mT
