"""The model under DDP, FSDP or HSDP."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from fastctc.train.parallel.processes import World
from fastctc.train.task import Model


def parallelize(model: Model, world: World) -> nn.Module:
    """Puts the model on this rank's device, and returns the module to call."""
    if world.shards:
        _shard(model, world)
        _fill(model, world)
        return model.module

    model.module.to(world.device)  # The search for unused parameters runs it there.
    if not dist.is_initialized():
        return model.module
    return DistributedDataParallel(
        model.module,
        find_unused_parameters=model.has_unused_parameters(),
        gradient_as_bucket_view=True,
    )


def _shard(model: Model, world: World) -> None:
    shape = (world.size // world.shards, world.shards)
    mesh = init_device_mesh(world.device.type, shape, mesh_dim_names=("replicate", "shard"))
    if world.strategy == "fsdp":
        mesh = mesh["shard"]
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    # The heads stay in the root's group, whose weights are whole throughout the forward pass.
    fully_shard(model.module, mesh=mesh)


def _fill(model: Model, world: World) -> None:
    """Gives memory and values to this rank's shards, which were on the meta device."""
    module = model.module.to_empty(device=world.device)
    unfilled = {*module.parameters(), *module.buffers()}
    for tensor, value in model.weights():
        if isinstance(tensor, DTensor):
            # Every rank has the whole value and takes its own shard, so nothing is sent.
            value = distribute_tensor(
                value.detach(), tensor.device_mesh, tensor.placements, src_data_rank=None
            )
        tensor.detach().copy_(value.detach())
        unfilled.discard(tensor)
    assert not unfilled, "a tensor got no value"


@contextmanager
def accumulating(module: nn.Module, is_last: bool) -> Iterator[None]:
    """Surrounds a microbatch's forward and backward pass.

    Replicas exchange gradients only after the last microbatch. Shards exchange them after each
    one, so that no rank ever holds whole gradients.
    """
    if isinstance(module, FSDPModule):
        module.set_requires_all_reduce(is_last)
    if isinstance(module, DistributedDataParallel) and not is_last:
        with module.no_sync():
            yield
    else:
        yield


def reshard(module: nn.Module) -> None:
    """Frees the whole weights that FSDP keeps after a forward pass without a backward pass."""
    if isinstance(module, FSDPModule):
        module.reshard()


def whole(tensor: Tensor) -> Tensor:
    """Gathers the tensor if it is sharded. Every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
