"""An output layer whose weight is split over its classes, by torch's or transformers' plan.

Those wrap the layer, to move its input and its result between layouts. The swap replaces the whole
call, and learns from a call on one token what the wrappers would have returned.
"""

import weakref
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.distributed.tensor import DTensor, Shard

from fastctc._linear.arguments import Layer
from fastctc._patch.libraries import heads
from fastctc._patch.logits.for_dtensor import LogitsForDTensor
from fastctc._patch.logits.projection import Projection
from fastctc._patch.logits.shards import Shards, whole
from fastctc._patch.swap.review import review_after
from fastctc._patch.swap.swapped import own_class
from fastctc._patch.swap.usage import NO_LOSS
from fastctc._torch.hooks import has_global_hooks, is_under_fsdp, is_wrapped_only_for_dtensors

_OTHER_WRAPPERS = "it has hooks beside those of tensor parallelism, which may need its logits"


class _Wrapping(NamedTuple):
    """What the wrappers do."""

    split_dim: int | None  # in which each rank has its own part of a plain input's tokens
    returns_dtensor: bool


# For each head, by its input's type and dimensions. A string is a reason to decline.
_wrappings: weakref.WeakKeyDictionary[nn.Module, dict[tuple[type, int], _Wrapping | str]] = (
    weakref.WeakKeyDictionary()
)


class ShardedHead(heads.Head[nn.Linear]):
    description = "linear_cross_entropy on its own classes, in training, if its logits go to a loss"
    replaces = "__call__"

    @classmethod
    def why_not_applicable(cls, head: nn.Linear) -> str | None:
        if own_class(head).forward is not nn.Linear.forward:
            return f"its forward is not that of Linear, {heads.FULL_LOGITS}"
        return None if is_wrapped_only_for_dtensors(head) else _OTHER_WRAPPERS

    def why_declined(self, head: nn.Linear, /, *args: Any, **kwargs: Any) -> str | None:
        if is_dynamo_compiling():
            return "it was compiled, and its weight is sharded"
        if len(args) != 1 or kwargs or not isinstance(args[0], Tensor):
            return "it was not given one tensor, by position"
        if has_global_hooks() or not is_wrapped_only_for_dtensors(head):
            return _OTHER_WRAPPERS
        weight = head.weight
        if not all(_is_split_by_class(each) for each in head.parameters()):
            return "its weight was not a DTensor that is split over its classes, on one dimension"
        assert isinstance(weight, DTensor)
        if isinstance(args[0], DTensor) and args[0].device_mesh != weight.device_mesh:
            return "its input was on another mesh"
        if weight.device_mesh.size() ** 2 > len(weight):
            return "it has too few classes for so many ranks"
        return heads.why_not_for_a_loss(head, Layer(*map(_own, (args[0], weight, head.bias))))

    def run(self, head: nn.Linear, /, input: Tensor) -> Any:
        weight = head.weight
        assert isinstance(weight, DTensor)
        shards = Shards(weight.device_mesh, len(weight))
        known = _wrappings.setdefault(head, {})
        kind = (type(input), input.dim())
        if kind not in known:
            known[kind] = self._observe(head, input, shards)
        wrapping = known[kind]
        if isinstance(wrapping, str):
            return self.decline(head, wrapping, input)

        if wrapping.split_dim is not None:
            input = DTensor.from_local(input, shards.mesh, [Shard(wrapping.split_dim)])
        layer = Layer(whole(input), _own(weight), _own(head.bias))
        projection = Projection(*layer, borrowed=is_under_fsdp(head), shards=shards)
        if wrapping.returns_dtensor:
            projection.logits_type = LogitsForDTensor
        review_after(head, layer.input)
        return heads.logits_for(head, projection, between_graphs=False, until_fused=NO_LOSS)

    @torch.no_grad()
    def _observe(self, head: nn.Linear, like: Tensor, shards: Shards) -> _Wrapping | str:
        """All ranks come here together, with the same token."""
        token = torch.arange(like.shape[-1], device=like.device).cos().to(like.dtype)
        token = token.view(*[1] * (like.dim() - 1), -1)
        found = self.stock(head, shards.as_replicated(token) if type(like) is DTensor else token)
        if not isinstance(found, Tensor) or found.shape[-1] != shards.classes:
            return "it returns only its own rank's logits: give it use_local_output=False"

        own = F.linear(token, _own(head.weight), _own(head.bias))
        wanted = shards.as_sharded(own, -1).full_tensor()
        is_same = found.dim() == like.dim() and found.dtype == wanted.dtype
        if not (is_same and torch.allclose(whole(found), wanted, 1e-2, 1e-5, equal_nan=True)):
            return "what wraps it changes its logits"
        if isinstance(found, DTensor) and found.placements[0].is_partial():
            return "what wraps it leaves a part of its logits on each rank"
        grown = [dim for dim, size in enumerate(found.shape[:-1]) if size > 1]
        return _Wrapping(grown[0] if grown else None, isinstance(found, DTensor))


def _is_split_by_class(parameter: Tensor) -> bool:
    return isinstance(parameter, DTensor) and parameter.placements == (Shard(0),)


def _own(tensor: Any) -> Any:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
