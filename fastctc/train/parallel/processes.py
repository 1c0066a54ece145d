"""Starts the processes' group, and lets them share work."""

import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple, ParamSpec, TypeVar, cast

import torch
import torch.distributed as dist
from tqdm import tqdm

from fastctc.train.errors import UserError, explaining
from fastctc.train.options import Strategy

Arguments = ParamSpec("Arguments")
Item = TypeVar("Item")
Result = TypeVar("Result")


class World(NamedTuple):
    """The processes of a run. One that torchrun did not start is alone, and has no group."""

    size: int
    device: torch.device
    strategy: Strategy
    shards: int  # How many shards FSDP makes of the model, or 0 without FSDP.


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def say(text: str) -> None:
    """Tells the user something once, however many ranks call this."""
    if rank() == 0:
        print(text, file=sys.stderr, flush=True)


def on_first_rank(action: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes a function that runs `action` on rank 0, and gives every rank its value or its error.

    Every rank must call that function, so one such function must not call another.
    """

    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        outcome: Result | UserError | None = None
        if rank() == 0:
            try:
                outcome = action(*arguments, **keywords)
            except (UserError, OSError) as error:
                outcome = UserError(str(error))
        if dist.is_initialized():
            message = [outcome]
            dist.broadcast_object_list(message)
            outcome = message[0]
        if isinstance(outcome, UserError):
            raise outcome
        return cast(Result, outcome)

    return call


def shared_map(work: Callable[[Item], Result], items: Sequence[Item], title: str) -> list[Result]:
    """Each rank does a part of the work, and gets all of the results. Every rank must call this."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    # The rounds are short, so that no rank waits in a collective for long.
    per_round = min(len(items) // ranks + 1, 32)
    results: list[Result] = []
    with tqdm(desc=title, total=len(items), delay=3, disable=rank() > 0) as progress:
        for start in range(0, len(items), per_round * ranks):
            first = start + per_round * rank()
            own_part = [work(item) for item in items[first : first + per_round]]
            parts = [own_part] * ranks
            if ranks > 1:
                dist.all_gather_object(parts, own_part)
            for part in parts:
                results += part
                progress.update(len(part))
    return results


@contextmanager
def start_world(strategy: Strategy, shard_size: int | None) -> Iterator[World]:
    """Uses the process group if there is one, and otherwise makes one if torchrun asks for it."""
    has_group = dist.is_initialized()
    size = dist.get_world_size() if has_group else int(os.environ.get("WORLD_SIZE", 1))
    ranks_per_copy = shard_size or int(os.environ.get("LOCAL_WORLD_SIZE", size))
    if size % ranks_per_copy and (shard_size or strategy == "hsdp"):
        raise UserError(f"--shard-size {ranks_per_copy} does not divide the world size, {size}")

    gpu = _take_gpu()
    makes_group = not has_group and "WORLD_SIZE" in os.environ
    if makes_group:
        if dist.is_torchelastic_launched():
            _end_with_launcher()
        dist.init_process_group("nccl" if gpu else "gloo", device_id=gpu)
    if shard_size and strategy != "hsdp":
        say("--shard-size has no effect without --parallel hsdp")
    shards = 0
    if dist.is_initialized():
        shards = {"ddp": 0, "fsdp": size, "hsdp": ranks_per_copy}[strategy]

    yield World(size, gpu or torch.device("cpu"), strategy, shards)

    # This is left out after an error, when it could wait for ranks that are in a collective.
    if makes_group:
        dist.barrier()
        dist.destroy_process_group()


def _take_gpu() -> torch.device | None:
    if not torch.cuda.is_available():
        return None
    index = int(os.environ.get("LOCAL_RANK", 0))
    count = torch.cuda.device_count()
    if index >= count:
        fix = "start fewer, or set CUDA_VISIBLE_DEVICES= to train on CPUs"
        raise UserError(f"this node has more processes than its {count} GPUs: {fix}")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _end_with_launcher() -> None:
    """`kill -9` of torchrun does not reach its workers, which would train on unseen."""
    launcher = os.getppid()
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        # torchrun may have gone while this process imported torch. Waiting for its store would
        # then join the next launch on that port. Other errors are for torch to retry and report.
        address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        with suppress(OSError), explaining("torchrun has ended", ConnectionRefusedError):
            socket.create_connection(address).close()

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
