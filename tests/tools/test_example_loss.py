"""The loss that docs/contributing.md tells people to copy is right. Importing it changes the table
of ops, so it runs in a process of its own."""

import subprocess
import sys

import torch

from fastctc._core.examples import Maker
from fastctc._core.op import TABLE
from fastctc._linear import plan, selection
from subprocesses import environment


def test_the_example_loss_matches_float64():
    subprocess.run([sys.executable, __file__], env=environment(), check=True)


def step(function, arguments, dtype):
    names = TABLE["linear_logsumexp"].differentiable
    leaves = {name: arguments[name].detach().to(dtype).requires_grad_() for name in names}
    loss = function(**arguments | leaves)
    return loss, *torch.autograd.grad(3 * loss, list(leaves.values()))


def compare(function, dtype, tolerance):
    op = TABLE["linear_logsumexp"]
    arguments = op.example(Maker("cpu", dtype), 40, 8, 50)
    arguments["input"][~arguments["mask"]] = torch.nan
    exact = step(op.plain, arguments, torch.float64)
    for found, expected in zip(step(function, arguments, dtype), exact, strict=True):
        assert (found - expected).norm() < tolerance * expected.norm()


if __name__ == "__main__":
    from devtools.example_loss import linear_logsumexp

    plan.CPU_ROWS, plan.CPU_BYTES = 16, 0
    compare(linear_logsumexp, torch.float32, 1e-5)
    compare(linear_logsumexp, torch.float16, 2e-3)
    compare(
        torch.compile(linear_logsumexp, backend="aot_eager", fullgraph=True), torch.float32, 1e-5
    )
    selection.can_skip = lambda *_: False  # as in a small call on a GPU
    compare(linear_logsumexp, torch.float32, 1e-5)
