"""What the loop needs to know of a task."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.hooks import RemovableHandle


class UserError(Exception):
    """A fault in the flags or the files, which the command shows without a traceback."""


@dataclass(frozen=True)
class Recipe:
    """AdamW's settings. The rate follows `warm_up`, and is then constant or decays as 1/sqrt."""

    warm_up: tuple[float, ...]  # shares of the peak rate, at equal distances from the first step
    decays: bool
    betas: tuple[float, float]
    eps: float
    loss_scale: float  # the first one, in float16

    def share_of_peak(self, step: int, warm_up_steps: int) -> float:
        if step >= warm_up_steps:
            return (max(warm_up_steps, 1) / step) ** 0.5 if self.decays else 1.0
        piece, rest = divmod(step * (len(self.warm_up) - 1), warm_up_steps)
        low, high = self.warm_up[piece : piece + 2]
        return low + (high - low) * rest / warm_up_steps


class Task(Protocol):
    """An example has `totals`, its part of each loss's divisor, and `counts`, a dict to be added
    up and logged. Both are known without loading it.

    `model(batch, normalizers)` returns a dict of 0-d tensors. Those whose names start with "loss"
    are sums over the batch divided by a normalizer; any others are counts.
    """

    model: nn.Module
    blocks: list[nn.Module]  # what FSDP gathers one at a time
    recipe: Recipe
    examples: Sequence[Any]
    held_out: Sequence[Any]
    data: str  # a digest of the examples, which a resumed run must find unchanged
    once_misread: bool  # whether releases that wrote no `reading` took other data from the files
    notes: list[str]  # for the user, before training starts
    product: str  # the folder that `export` fills

    def weights(self) -> Iterator[tuple[Tensor, Tensor]]:
        """A task that is made for shards has its parameters on the meta device. Once they have
        memory, this gives each of them with its whole value, holding few values at a time."""

    def collate(self, examples: Sequence[Any], seeds: list[int] | None) -> Any:
        """A batch on the host, augmented if there are seeds. Without examples, a batch that runs
        every layer and adds nothing to the loss."""

    def check_model(self) -> None:
        """Raises a UserError if it cannot be trained. Every rank calls this, with the model on its
        device: some models' kernels run nowhere else."""
        return

    def has_unused_parameters(self) -> bool:
        """Whether a batch may leave some without a gradient, which DDP has to be told."""
        return False

    def summarize(self, sums: dict[str, float]) -> dict[str, float]:
        """An evaluation's results, from its losses and counts."""
        return sums

    def export(self, state: dict[str, Tensor], folder: Path) -> None:
        """Saves the trained model from its whole state dict, less the frozen parameters."""


def digest(parts: Iterable[object]) -> str:
    state = hashlib.sha256()
    for part in parts:
        state.update(repr(part).encode())
    return state.hexdigest()[:16]


def weights_on_meta() -> RemovableHandle:
    """In this context, new modules' parameters take no memory. Their buffers are made as usual."""

    def move(module: nn.Module, name: str, p: nn.Parameter) -> Any:
        return p if p.is_meta else nn.Parameter(p.to("meta"), p.requires_grad)  # ties stay

    return register_module_parameter_registration_hook(move)
