"""How the classes of a head are split under tensor parallelism."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:  # these are slow to import
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor


class Shards(NamedTuple):
    """The head's projection has this rank's part of the weight, and all of the input. Its logits
    have all classes. Every method keeps the gradient."""

    mesh: "DeviceMesh"  # of one dimension
    classes: int

    def as_replicated(self, whole: Tensor) -> "DTensor":
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(whole, self.mesh)

    def as_sharded(self, part: Tensor, dim: int = 0) -> "DTensor":
        from torch.distributed.tensor import DTensor, Shard

        shape = list(part.shape)
        shape[dim] = self.classes
        like = torch.empty(shape, device="meta")
        placement = Shard(dim % part.dim())
        return DTensor.from_local(
            part, self.mesh, [placement], shape=like.shape, stride=like.stride()
        )

    def own_part(self, logits: Tensor) -> Tensor:
        """Of a plain tensor or a DTensor, whose classes come last."""
        from torch.distributed.tensor import DTensor, Shard

        spread = logits if isinstance(logits, DTensor) else self.as_replicated(logits)
        return spread.redistribute(placements=[Shard(logits.dim() - 1)]).to_local()

    def added_up(self, share: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor, Partial

        return DTensor.from_local(share, self.mesh, [Partial()]).full_tensor()


def whole(tensor: Tensor) -> Tensor:
    """A DTensor as a plain one, and any other as it is."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
