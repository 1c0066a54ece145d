"""Packed rows in hybrid language models.

transformers refuses `seq_idx` unless it has a convolution that keeps the documents apart. Ours
does, but the refusal also protects every other layer that mixes tokens. So it is lifted only in a
model that has been shown to keep them apart, and only for calls in which its attention does.
"""

import copy
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fastctc._patch.libraries.transformers.hybrid.mixer import PackingMixer, is_mixer
from fastctc._patch.libraries.transformers.inspection import Model, is_model
from fastctc._patch.swap.base import Swap
from fastctc._patch.swap.checks import why_not_stock
from fastctc._patch.swap.proof import why_failed
from fastctc._patch.swap.signature import Signature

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


class Backbone(Swap[Model]):
    description = "its own code, after a check that attention keeps packed documents apart"

    def __init__(self, original: type[Any]) -> None:
        super().__init__(original)
        self.signature = Signature(original.forward)

    def run(self, model: Model, /, *args: Any, **kwargs: Any) -> Any:
        given = self.signature.by_name(args, kwargs)
        documents = given.get("seq_idx")
        if documents is not None and _attention_mixes(
            documents, given.get("position_ids"), given.get("attention_mask")
        ):
            raise ValueError(
                "seq_idx keeps packed documents apart in the convolutions, but attention would mix "
                "them: pass position_ids that start again at each document, and no attention_mask"
            )
        return self.stock(model, *args, **kwargs)


def _attention_mixes(documents: Tensor, positions: Tensor | None, mask: object) -> bool:
    """transformers finds the documents from the positions, unless it is given a mask. One of
    four dimensions, or a dict of those, is the caller's own account of them."""
    if mask is not None:
        is_padding_mask = isinstance(mask, Tensor) and mask.dim() == 2
        if not is_padding_mask:
            return False
        positions = None  # attention then does not go by them
    if is_dynamo_compiling():  # which cannot read values
        return positions is None
    unseen_starts = (documents.diff() != 0) & (documents[:, 1:] >= 0)
    if positions is not None:
        unseen_starts &= positions.diff().to(unseen_starts.device) == 1
    return bool(unseen_starts.any())


def mixers_that_can_pack(backbone: nn.Module) -> set[type[nn.Module]]:
    """The classes of its mixers, if with `PackingMixer` no gradient passes from one document to
    another in a small model of its kind. Otherwise none."""
    cls = _candidate_class(backbone)
    if cls is None or not is_model(backbone) or why_not_stock(backbone, cls):
        return set()
    classes: set[type[nn.Module]] = set()

    def try_two_documents() -> None:
        config = copy.deepcopy(backbone.config)
        for name, value in _SMALL.items():
            setattr(config, name, value)
        small = cls(config).float().eval()
        for mixer in filter(is_mixer, small.modules()):
            classes.add(type(mixer))
            PackingMixer.apply(mixer)
        states = torch.randn(1, 7, config.hidden_size, dtype=torch.float32, requires_grad=True)
        outputs = small(
            inputs_embeds=states,
            seq_idx=torch.tensor([[0, 0, 0, 1, 1, 1, 1]], dtype=torch.int32),
            position_ids=torch.tensor([[0, 1, 2, 0, 1, 2, 3]]),
            use_cache=False,
        )
        second_document = outputs[0][:, 3:]
        (grad,) = torch.autograd.grad(second_document, states, torch.randn_like(second_document))
        has_gradient = grad[0].ne(0).any(1)
        torch.testing.assert_close(has_gradient, torch.arange(7) >= 3)

    if why_failed(try_two_documents):
        return set()
    return classes


def _candidate_class(module: nn.Module) -> type[Any] | None:
    for family, name in _CANDIDATES.items():
        home = sys.modules.get(f"transformers.models.{family}.modeling_{family}")
        cls: type[Any] | None = getattr(home, name, None)
        if cls is not None and isinstance(module, cls):
            return cls
    return None
