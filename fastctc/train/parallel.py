"""The processes of a run, and the model under DDP, FSDP or HSDP."""

import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from tqdm import tqdm

from fastctc.train.task import Task, UserError, explaining

Item = TypeVar("Item")
Result = TypeVar("Result")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def say(text: str) -> None:
    if rank() == 0:
        print(text, file=sys.stderr, flush=True)


def on_first(action: Callable[..., Any]) -> Callable[..., Any]:
    """Every rank calls the result, which runs `action` on rank 0 and gives all of them its value
    or its error. So one such function must not call another."""

    def call(*arguments: Any) -> Any:
        try:
            outcome = [action(*arguments) if rank() == 0 else None]
        except (UserError, OSError) as error:
            outcome = [UserError(str(error))]
        if dist.is_initialized():
            dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], UserError):
            raise outcome[0]
        return outcome[0]

    return call


def shared_map(work: Callable[[Item], Result], items: Sequence[Item], title: str) -> list[Result]:
    """Every rank must call this. Each does a part of the work, and gets all of the results."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    each = min(len(items) // ranks + 1, 32)  # so few that no rank waits in a collective for long
    results: list[Result] = []
    with tqdm(desc=title, total=len(items), delay=3, disable=rank() > 0) as bar:
        for start in range(0, len(items), each * ranks):
            first = start + each * rank()
            mine = [work(item) for item in items[first : first + each]]
            parts = [mine] * ranks
            if ranks > 1:
                dist.all_gather_object(parts, mine)
            for part in parts:
                results += part
                bar.update(len(part))
    return results


def whole(tensor: Tensor) -> Tensor:
    """Every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class World(NamedTuple):
    """A process that torchrun did not start has no group, and its model is never wrapped."""

    size: int
    device: torch.device
    strategy: str
    shards: int  # how many FSDP makes of the model, or 0 without FSDP

    def wrap(self, task: Task) -> Any:
        if not self.shards:
            task.to(self.device)  # before the trial runs it
            if not dist.is_initialized():
                return task
            unused = task.has_unused_parameters()
            return nn.parallel.DistributedDataParallel(
                task, find_unused_parameters=unused, gradient_as_bucket_view=True
            )
        shape = self.size // self.shards, self.shards
        mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=("replicate", "shard"))
        # The heads stay in the root group, whose weights are whole throughout forward.
        for module in (*task.blocks, task):
            fully_shard(module, mesh=mesh if self.strategy == "hsdp" else mesh["shard"])
        empty = {*task.to_empty(device=self.device).parameters(), *task.buffers()}
        for tensor, value in task.weights():
            if isinstance(tensor, DTensor):  # every rank has the value, so nothing is sent
                layout = tensor.device_mesh, tensor.placements
                value = distribute_tensor(value.detach(), *layout, src_data_rank=None)
            tensor.detach().copy_(value.detach())
            empty.discard(tensor)
        assert not empty, "a tensor got no value"
        return task


def _end_with_launcher() -> None:
    """`kill -9` of torchrun does not reach its workers, which would train on unseen."""
    launcher = os.getppid()
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        # It may have gone while this process imported torch. Waiting for its store would then
        # join the next launch on that port. Other errors are for torch to retry and report.
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        with suppress(OSError), explaining("torchrun has ended", ConnectionRefusedError):
            socket.create_connection(address).close()

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def start_world(strategy: str, shard_size: int | None) -> Iterator[World]:
    """Uses the process group if there is one, and otherwise makes one if torchrun asks for it."""
    joined = dist.is_initialized()
    size = dist.get_world_size() if joined else int(os.environ.get("WORLD_SIZE", 1))
    per_copy = shard_size or int(os.environ.get("LOCAL_WORLD_SIZE", size))
    if size % per_copy and (shard_size or strategy == "hsdp"):
        raise UserError(f"--shard-size {per_copy} does not divide the world size, {size}")

    gpu = None
    if torch.cuda.is_available():
        gpu = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if gpu.index >= (count := torch.cuda.device_count()):
            fix = "start fewer, or set CUDA_VISIBLE_DEVICES= to train on CPUs"
            raise UserError(f"this node has more processes than its {count} GPUs: {fix}")
        torch.cuda.set_device(gpu.index)
    if launched := not joined and "WORLD_SIZE" in os.environ:
        if dist.is_torchelastic_launched():
            _end_with_launcher()
        dist.init_process_group("nccl" if gpu else "gloo", device_id=gpu)
    if shard_size and strategy != "hsdp":
        say("--shard-size has no effect without --parallel hsdp")
    shards = dict(ddp=0, fsdp=size, hsdp=per_copy)[strategy] if dist.is_initialized() else 0
    yield World(size, gpu or torch.device("cpu"), strategy, shards)
    if launched:  # not after an error, when it could wait for ranks that are in a collective
        dist.barrier()
        dist.destroy_process_group()
