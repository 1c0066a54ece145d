"""The processes of a run, and the model under DDP, FSDP or HSDP."""

import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from fastctc.train.task import Task, UserError

_T = TypeVar("_T")


@dataclass(frozen=True)
class World:
    """A process that torchrun did not start has no group, and its model is never wrapped."""

    rank: int
    size: int
    device: torch.device
    strategy: str
    shard_size: int

    @property
    def shards(self) -> int:
        """How many FSDP makes of the model, or 0 without FSDP."""
        return self.shard_size if dist.is_initialized() and self.strategy != "ddp" else 0

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(text, file=sys.stderr, flush=True)

    def on_first(self, action: Callable[[], _T]) -> _T:
        """Runs `action` on rank 0. Every rank waits for it, and gets its result or its error."""
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = action()
            except (UserError, OSError) as error:
                outcome[1] = str(error)
        if dist.is_initialized():
            dist.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise UserError(outcome[1])
        result: _T = outcome[0]
        return result

    def add_up(self, values: Tensor) -> Tensor:
        if dist.is_initialized():
            dist.all_reduce(values)
        return values

    def wrap(self, task: Task) -> nn.Module:
        model = task.model
        if not dist.is_initialized():
            return model.to(self.device)
        if self.strategy == "ddp":
            model.to(self.device)  # before the trial runs it
            return DistributedDataParallel(
                model,
                find_unused_parameters=task.has_unused_parameters(),
                gradient_as_bucket_view=True,
            )
        mesh = init_device_mesh(
            self.device.type,
            (self.size // self.shard_size, self.shard_size),
            mesh_dim_names=("replicate", "shard"),
        )
        # The heads stay in the root group, whose weights are whole throughout forward.
        for module in (*task.blocks, model):
            fully_shard(module, mesh=mesh if self.strategy == "hsdp" else mesh["shard"])
        buffers = dict(model.named_buffers(remove_duplicate=False))
        model.to_empty(device=self.device)
        empty = set(model.parameters())
        for name, value in buffers.items():
            model.get_buffer(name).copy_(value)
        for tensor, value in task.weights():
            if isinstance(tensor, DTensor):  # every rank has the value, so nothing is sent
                layout = tensor.device_mesh, tensor.placements
                value = distribute_tensor(value.detach(), *layout, src_data_rank=None)
            tensor.detach().copy_(value.detach())
            empty.discard(tensor)
        assert not empty, "a parameter got no value"
        return model


@contextmanager
def accumulating(model: nn.Module, last: bool) -> Iterator[None]:
    """Replicas exchange gradients after the last microbatch only. Shards do after each, so that no
    rank holds whole gradients."""
    if isinstance(model, FSDPModule):
        model.set_requires_all_reduce(last)
    if isinstance(model, DistributedDataParallel) and not last:
        with model.no_sync():
            yield
    else:
        yield


def reshard(model: nn.Module) -> None:
    """After a forward pass without a backward one, FSDP's root would keep its gathered weights,
    and miss a checkpoint that is loaded into the shards."""
    if isinstance(model, FSDPModule):
        model.reshard()


def whole(tensor: Tensor) -> Tensor:
    """Every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _end_with_launcher() -> None:
    """`kill -9` of torchrun does not reach its workers, which would train on unseen."""
    launcher = os.getppid()
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        # It may have gone while this process imported torch. Waiting for its store would then
        # join the next launch on that port.
        try:
            address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            socket.create_connection(address).close()
        except ConnectionRefusedError:
            raise UserError("torchrun has ended") from None
        except OSError:
            pass  # for torch to retry and report

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= count:
        raise UserError(
            f"process {index} of this node has no GPU, as there are {count}: start fewer, or set "
            "CUDA_VISIBLE_DEVICES= to train on CPUs"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextmanager
def start_world(strategy: str, shard_size: int | None) -> Iterator[World]:
    """Uses the process group if there is one, and otherwise makes one if torchrun asks for it."""
    joined = dist.is_initialized()
    size = dist.get_world_size() if joined else int(os.environ.get("WORLD_SIZE", 1))
    per_copy = shard_size or int(os.environ.get("LOCAL_WORLD_SIZE", size))
    if size % per_copy and (shard_size or strategy == "hsdp"):
        raise UserError(f"--shard-size {per_copy} does not divide the world size, {size}")

    device, launched = _device(), not joined and "WORLD_SIZE" in os.environ
    if launched:
        if dist.is_torchelastic_launched():
            _end_with_launcher()
        gpu = device.type == "cuda"
        dist.init_process_group("nccl" if gpu else "gloo", device_id=device if gpu else None)
    rank = dist.get_rank() if dist.is_initialized() else 0
    world = World(rank, size, device, strategy, per_copy if strategy == "hsdp" else size)
    if shard_size and strategy != "hsdp":
        world.say("--shard-size has no effect without --parallel hsdp")
    yield world
    if launched:  # not after an error, when it could wait for ranks that are in a collective
        dist.barrier()
        dist.destroy_process_group()
