"""What each library's subsampling module does around its layers."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fastctc._patch.libraries.subsampling import layers
from fastctc._patch.swap.base import Swap
from fastctc._patch.swap.checks import why_not_plain_weights
from fastctc._patch.swap.known import Known
from fastctc._patch.swap.miniature import miniature
from fastctc._patch.swap.proof import Trial, why_unproven
from fastctc._patch.swap.signature import Signature
from fastctc._primitives import frame_mask

_TRIAL_LENGTHS = (21, 11)


class Subsampling(Swap[Any]):
    """The replaced `forward` takes features, and then a mask or lengths."""

    description = "subsample_conv2d, with its channels last throughout"
    known: ClassVar[Known[nn.Module]]

    def __init__(self, original: type[Any]) -> None:
        super().__init__(original)
        self.signature = Signature(original.forward)
        self.tried_forward = original.forward

    @staticmethod
    def layers_of(module: Any) -> layers.Layers:
        raise NotImplementedError

    @classmethod
    def trial(cls, module: Any) -> Trial:
        raise NotImplementedError

    def why_unusual(self, x: Tensor, other: Tensor | None) -> str | None:
        raise NotImplementedError

    @classmethod
    def why_not_applicable(cls, module: Any) -> str | None:
        try:
            return (
                cls.known.why_not_stock(module)
                or layers.why_not_fused(cls.layers_of(module))
                or why_not_plain_weights(cls.layers_of(module)[0])
                or why_unproven(cls, lambda: cls.trial(module))
            )
        except AttributeError as error:
            return f"this release of the library is not supported: {error}"

    def why_declined(self, module: Any, /, *args: Any, **kwargs: Any) -> str | None:
        if self.stock is not self.tried_forward:
            return "the forward of its class has been replaced"
        if reason := self.signature.why_unusual(args, kwargs, self.signature.names[1]):
            return reason
        x, other = self.arguments(args, kwargs)
        return layers.why_declined(self.layers_of(module), x, other) or self.why_unusual(x, other)

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Any]:
        given = self.signature.by_name(args, kwargs)
        return given[self.signature.names[0]], given.get(self.signature.names[1])


class ParakeetSubsampling(Subsampling):
    known = Known(
        ("transformers.models.parakeet.modeling_parakeet", "ParakeetEncoderSubsamplingConv2D")
    )
    masks_input: ClassVar[bool] = False

    @staticmethod
    def layers_of(module: Any) -> layers.Layers:
        return list(module.layers)

    @classmethod
    def trial(cls, module: Any) -> Trial:
        bins = module.linear.in_features // module.channels * 2**module.num_layers
        # The real one may have been quantised or wrapped. The swap only calls it.
        linear = nn.Linear(module.linear.in_features, 3)
        x = torch.randn(len(_TRIAL_LENGTHS), _TRIAL_LENGTHS[0], bins)
        mask = frame_mask(torch.tensor(_TRIAL_LENGTHS), _TRIAL_LENGTHS[0])
        return Trial(miniature(module, linear=linear), x, (mask,))

    def why_unusual(self, x: Tensor, other: Tensor | None) -> str | None:
        if other is not None and other.shape != x.shape[:2]:
            return "its mask had an unusual shape"
        return None

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        x, mask = self.arguments(args, kwargs)
        lengths = None if mask is None else mask.sum(-1).long()
        if self.masks_input and mask is not None:
            x = x * mask[..., None].to(x.dtype)
        x = layers.subsample(self.layers_of(module), x, lengths)
        return module.linear(x.transpose(1, 2).flatten(2))


class CohereSubsampling(ParakeetSubsampling):
    known = Known(
        (
            "transformers.models.cohere_asr_v2.modeling_cohere_asr_v2",
            "CohereAsrV2EncoderSubsamplingConv2D",
        )
    )
    masks_input = True


class NemoSubsampling(Subsampling):
    """For the `conv` of a `ConvSubsampling`, which then flattens and projects its result."""

    known = Known(("nemo.collections.asr.parts.submodules.subsampling", "MaskedConvSequential"))

    @staticmethod
    def layers_of(module: Any) -> layers.Layers:
        return list(module)

    @classmethod
    def trial(cls, module: Any) -> Trial:
        x = torch.randn(len(_TRIAL_LENGTHS), _TRIAL_LENGTHS[0], 9)
        return Trial(miniature(module), x, (torch.tensor(_TRIAL_LENGTHS),))

    def why_unusual(self, x: Tensor, other: Tensor | None) -> str | None:
        if other is None or other.is_floating_point() or other.shape != x.shape[:1]:
            return "its lengths were not an integer for each sample"
        return None

    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        x, lengths = self.arguments(args, kwargs)
        lengths = lengths.long()
        x = x * frame_mask(lengths, x.shape[1])[..., None]
        own = self.layers_of(module)
        return layers.subsample(own, x, lengths), layers.lengths_after(own, lengths)
