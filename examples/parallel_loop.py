"""A plain training loop under FSDP and tensor parallelism, whose loss is the mean over all tokens.

    torchrun --nproc-per-node 4 examples/parallel_loop.py --tensor-parallel 2

A small model learns the bytes of this file's lines. The lines differ in length, so a mean of each
rank's or each microbatch's mean would be wrong. Here any layout prints the same losses.
"""

import argparse
import os
import random
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import fastctc

DEVICE = "cuda" if torch.cuda.device_count() >= int(os.getenv("LOCAL_WORLD_SIZE", "1")) else "cpu"
BYTES = 256
WIDTH = 64
LINES_IN_A_STEP = 24
MICROBATCHES = 2


class ByteModel(nn.Module):
    """Its output layer is split by classes over the ranks of `mesh`."""

    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        self.mesh = mesh
        self.embedding = nn.Embedding(BYTES, WIDTH, device=DEVICE)
        self.mixer = nn.Linear(WIDTH, WIDTH, device=DEVICE)
        weight = torch.randn(BYTES, WIDTH, device=DEVICE) / WIDTH
        self.head = nn.Parameter(distribute_tensor(weight, mesh, [Shard(0)]))

    def forward(self, tokens: Tensor, labels: Tensor, normalizer: Tensor) -> Tensor:
        # The loss is computed in here, because only here has FSDP gathered the parameters.
        hidden = self.mixer(self.embedding(tokens)).tanh()
        replicated = DTensor.from_local(hidden, self.mesh, [Replicate()])
        loss = fastctc.linear_cross_entropy(replicated, self.head, labels, normalizer=normalizer)
        assert isinstance(loss, DTensor)
        return loss.to_local()


def collate(lines: list[bytes]) -> tuple[Tensor, Tensor]:
    """The tokens, and as their labels the next ones. Padding has the label -100."""
    rows = [torch.tensor(list(line), device=DEVICE) for line in lines]
    padded = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return padded[:, :-1].clamp(min=0), padded[:, 1:]


def train(mesh: DeviceMesh, steps: int) -> None:
    data_mesh = mesh["data"]
    torch.manual_seed(0)
    model = ByteModel(mesh["classes"])
    fully_shard(model, mesh=data_mesh)
    # One update of all parameters at once would need them all on one mesh.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)

    lines = [line for line in Path(__file__).read_bytes().splitlines() if len(line) > 1]
    for step in range(1, steps + 1):
        chosen = random.Random(step).sample(lines, LINES_IN_A_STEP)
        own = chosen[data_mesh.get_local_rank() :: data_mesh.size()]
        microbatches = [collate(own[first::MICROBATCHES]) for first in range(MICROBATCHES)]

        # Every microbatch of every rank divides its sum by this one number.
        totals = [fastctc.total_weight(labels) for _, labels in microbatches]
        normalizer = fastctc.global_normalizer(torch.stack(totals).sum(), data_mesh)
        mean = torch.zeros((), device=DEVICE)
        for tokens, labels in microbatches:
            loss = model(tokens, labels, normalizer)
            loss.backward()
            mean += loss.detach() / data_mesh.size()  # as FSDP averages the gradients
        optimizer.step()
        optimizer.zero_grad()

        dist.all_reduce(mean, group=data_mesh.get_group())
        if dist.get_rank() == 0:
            print(f"step {step}: loss {mean.item():.5f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensor-parallel", type=int, default=1, help="ranks that share a head")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start this with torchrun")
    data_ranks, surplus = divmod(int(os.environ["WORLD_SIZE"]), options.tensor_parallel)
    if surplus:
        parser.error("--tensor-parallel must divide the number of processes")
    if data_ranks * MICROBATCHES > LINES_IN_A_STEP:
        parser.error("there are too few lines in a step for so many processes")

    shape = (data_ranks, options.tensor_parallel)
    train(init_device_mesh(DEVICE, shape, mesh_dim_names=("data", "classes")), options.steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
