"""What the loop needs to know of a task, and what the tasks share."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn


class UserError(Exception):
    """A fault in the flags or the files, which the command shows without a traceback."""


@contextmanager
def explaining(failure: str, kinds: Any = Exception) -> Iterator[None]:
    """Makes a UserError of one line. Libraries raise all kinds for a bad file or a full disk."""
    try:
        yield
    except kinds as error:
        named = isinstance(error, OSError) and error.filename and str(error.filename) in failure
        terse = isinstance(error, KeyError) or not str(error)
        cause = str(error.strerror if named else repr(error) if terse else error)
        raise UserError(f"{failure}: " + re.sub(r"\s*\n\s*", " ", cause)[:600]) from None


class Task(nn.Module):
    """A model with its data. An example has `totals`, its part of each loss's divisor, and
    `counts`, a dict to be added up and logged. Both are known without loading it.

    `forward(batch, normalizers)` returns a dict of 0-d tensors. Those whose names start with "loss"
    are sums over the batch divided by a normalizer; any others are counts.
    """

    adam: Any  # AdamW's options
    loss_scale: float  # the first one, in float16
    share_of_peak: Callable[[int, int], float]  # the rate, for a step and the steps of warm-up
    blocks: list[nn.Module]  # what FSDP gathers one at a time
    examples: Sequence[Any]
    held_out: Sequence[Any]
    data: str  # a digest of the examples, which a resumed run must find unchanged
    reading: int  # the earliest version of the rules for input files that gives that digest
    product = "model"  # the folder that `export` fills

    # A task that is made for shards has tensors on the meta device. Once they have memory, this
    # gives each of them with its whole value, holding few values at a time.
    weights: Callable[[], Iterator[tuple[Tensor, Tensor]]]
    # A batch of these examples on the host, augmented if there are seeds. Without examples, it is
    # a batch that runs every layer and adds nothing to the loss.
    collate: Callable[[Sequence[Any], list[int] | None], Any]
    # Saves the trained model from its whole state dict, less the frozen parameters.
    export: Callable[[dict[str, Tensor], Path], None]

    def check_model(self) -> None:
        """Raises a UserError if it cannot be trained. Every rank calls this, with the model on its
        device: some models' kernels run nowhere else."""

    def has_unused_parameters(self) -> bool:
        """Whether a batch may leave some without a gradient, which DDP has to be told."""
        return False

    def summarize(self, sums: dict[str, float]) -> dict[str, float]:
        """An evaluation's results, from its losses and counts."""
        return sums


def digest(parts: Iterable[object]) -> str:
    state = hashlib.sha256()
    for part in parts:
        state.update(repr(part).encode())
    return state.hexdigest()[:16]
