"""Builds contenders: functions that each run one forward and backward pass, or a ceiling."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeAlias, TypeVar

import torch
from torch import Tensor

import fastctc
from benchmarks.workloads import Row

T = TypeVar("T")
Op: TypeAlias = Callable[..., Tensor]
# A step may have the attributes `copies`, from `rotating`, and `work`, if it is a ceiling.
Step: TypeAlias = Callable[[], object]

CEILINGS = ("copy", "products")
REFERENCE = "fastctc reference"
_BACKENDS = {"cpu": ("cpu", "reference"), "cuda": ("triton", "cuda", "reference")}


class Missing(Exception):
    """Why a contender cannot run here."""


def missing(reason: str) -> Callable[[], NoReturn]:
    def step() -> NoReturn:
        raise Missing(reason)

    return step


def gradients(
    loss_of: Op, inputs: Sequence[Tensor], upstream: Tensor | None = None
) -> list[Tensor]:
    """The result of `loss_of(*inputs)`, and then the gradients."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    loss = loss_of(*leaves)
    return [loss.detach(), *torch.autograd.grad(loss, leaves, upstream)]


def rotating(run: Callable[..., T], tensors: Sequence[Tensor]) -> Callable[[], T]:
    """A step that calls `run(*tensors)`. On a GPU it takes turns on enough copies of them that
    none is still in the L2 cache when its turn comes."""
    copies = 1
    if tensors[0].is_cuda:
        cache = torch.cuda.get_device_properties(tensors[0].device).L2_cache_size
        copies += 2 * cache // sum(x.nbytes for x in tensors)
    clones = [[x.detach().clone() for x in tensors] for _ in range(copies - 1)]
    turns = itertools.cycle([tensors, *clones])

    def step() -> T:
        return run(*next(turns))

    vars(step)["copies"] = copies
    return step


def gradient_step(
    loss_of: Op, inputs: Sequence[Tensor], upstream: Tensor | None = None
) -> Callable[[], list[Tensor]]:
    """A step that gives `gradients`."""
    if upstream is None:
        return rotating(lambda *inputs: gradients(loss_of, inputs), inputs)
    return rotating(lambda given, *inputs: gradients(loss_of, inputs, given), [upstream, *inputs])


def compiled(row: Row, function: Op) -> Op:
    """Under `torch.compile`, but for a tiny run."""
    return function if row.tiny else torch.compile(function, dynamic=False)


def on_backend(name: str, step: Callable[[], T]) -> Callable[[], T]:
    @functools.wraps(step)
    def run() -> T:
        with fastctc.use_backend(name):
            return step()

    return run


def usable_backends(device: torch.device) -> list[str]:
    return [name for name in fastctc.available_backends(device) if name in _BACKENDS[device.type]]


def on_each_backend(row: Row, step: Step) -> dict[str, Step]:
    """`step` as "fastctc", which is the automatic choice, and on the device's other backends.
    Scaling curves leave the reference out."""
    automatic = fastctc.available_backends(row.device)[0]
    assert automatic != "reference", "fastctc has no kernels here: see `fastctc check`"
    steps = {"fastctc": step}
    for name in _BACKENDS[row.device.type]:
        if name != automatic and not (name == "reference" and row.scaled):
            reason = fastctc.backends.why_unavailable(name, row.device)
            steps[f"fastctc {name}"] = missing(reason) if reason else on_backend(name, step)
    return steps


def copy_ceiling(traffic: int, device: torch.device) -> Step:
    """A copy that reads and writes `traffic` bytes in all, into memory that is in use already."""
    buffers = [torch.full((traffic // 8,), 1.0, device=device) for _ in range(2)]
    step = rotating(torch.Tensor.copy_, buffers)
    vars(step)["work"] = (traffic / 1e9, "GB/s")
    return step


def products_ceiling(hidden: Tensor, weight: Tensor, count: int = 3) -> Step:
    """Products of the whole batch, into preallocated outputs whose rows are aligned: with an odd
    stride they would be slower, and easier to beat. Every operand is random, since a GPU
    multiplies zeros faster."""
    x = hidden.flatten(0, -2)
    classes = len(weight)
    logits = x.new_zeros(len(x), classes + -classes % 32)[:, :classes]
    grad_x = torch.zeros_like(x)
    grad_weight = torch.zeros_like(weight)
    products = [(x, weight.t(), logits), (logits, weight, grad_x), (logits.t(), x, grad_weight)]
    in_turn = list(itertools.islice(itertools.cycle(products), count))

    def step() -> None:
        for left, right, out in in_turn:
            torch.mm(left, right, out=out)

    vars(step)["work"] = (2 * count * len(x) * weight.numel() / 1e9, "GFLOP/s")
    return step
