"""Packed rows in hybrid language models.

transformers refuses `seq_idx` unless it has a convolution that keeps the documents apart. Ours
does, but the refusal also protects every other layer that mixes tokens. So it is lifted only in a
model that has been shown to keep them apart, and only for calls in which its attention does.
"""

import copy
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fastctc._patch.swap import base as swap
from fastctc._patch.swap.base import Swap, forward_like, why_not_stock
from fastctc._patch.swap.proof import why_failed
from fastctc._patch.swap.usage import note

# The models that are worth a trial, and the settings that make a small one of each.
_CANDIDATES = {"lfm2": "Lfm2Model", "lfm2_moe": "Lfm2MoeModel", "lfm3": "Lfm3Model"}
_SMALL = dict(
    vocab_size=4,
    pad_token_id=None,
    hidden_size=8,
    intermediate_size=8,
    moe_intermediate_size=8,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=4,
    _attn_implementation="eager",
    _experts_implementation="eager",
)


class Backbone(Swap):
    what = "its own code, after a check that attention keeps packed documents apart"
    _argument_names: tuple[str, ...]

    @classmethod
    def members_for(cls, original: type[Any]) -> dict[str, Any]:
        names = tuple(inspect.signature(original.forward).parameters)[1:]
        return forward_like(original, cls) | {"_argument_names": names}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        note(self, None)
        given = dict(zip(self._argument_names, args, strict=False)) | kwargs
        if (documents := given.get("seq_idx")) is not None:
            _check_attention(documents, given.get("position_ids"), given.get("attention_mask"))
        return super().forward(*args, **kwargs)


def _check_attention(documents: Tensor, positions: Tensor | None, mask: object) -> None:
    """transformers finds the documents from the positions, unless it is given a mask. One of
    four dimensions, or a dict of those, is the caller's own account of them."""
    is_padding_mask = isinstance(mask, Tensor) and mask.dim() == 2
    if mask is not None and not is_padding_mask:
        return
    goes_by_positions = mask is None and positions is not None
    if is_dynamo_compiling():  # which cannot read values
        are_mixed = not goes_by_positions
    else:
        starts = (documents.diff() != 0) & (documents[:, 1:] >= 0)
        if goes_by_positions and positions is not None:
            starts &= positions.diff().to(starts.device) == 1
        are_mixed = bool(starts.any())
    if are_mixed:
        raise ValueError(
            "seq_idx keeps packed documents apart in the convolutions, but attention would mix "
            "them: pass position_ids that start again at each document, and no attention_mask"
        )


def _library_class(module: nn.Module) -> Any:
    for family, name in _CANDIDATES.items():
        home = sys.modules.get(f"transformers.models.{family}.modeling_{family}")
        if isinstance(module, cls := getattr(home, name, ())):
            return cls
    return None


def proven_mixers(
    backbone: Any, is_mixer: Callable[[nn.Module], bool], mixer_swap: type[Swap]
) -> set[type[nn.Module]]:
    """The classes of its mixers, if with that swap no gradient passes from one document to another
    in a small model of its kind. Otherwise none."""
    cls = _library_class(backbone)
    if cls is None or why_not_stock(backbone, cls):
        return set()
    classes: set[type[nn.Module]] = set()

    def try_two_documents() -> None:
        config = copy.deepcopy(backbone.config)
        for name, value in _SMALL.items():
            setattr(config, name, value)
        small = cls(config).float().eval()
        for mixer in filter(is_mixer, small.modules()):
            classes.add(type(mixer))
            swap.apply(mixer, mixer_swap)
        states = torch.randn(1, 7, config.hidden_size, dtype=torch.float32, requires_grad=True)
        result = small(
            inputs_embeds=states,
            seq_idx=torch.tensor([[0, 0, 0, 1, 1, 1, 1]], dtype=torch.int32),
            position_ids=torch.tensor([[0, 1, 2, 0, 1, 2, 3]]),
            use_cache=False,
        )
        second = result[0][:, 3:]
        (grad,) = torch.autograd.grad(second, states, torch.randn_like(second))
        torch.testing.assert_close(grad[0].ne(0).any(1), torch.arange(7) >= 3)

    return set() if why_failed(try_two_documents) else classes
