"""What the loop needs of a task: its data, its model, its objective and AdamW's settings."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor, nn


class Example(Protocol):
    """What is known of an example without loading it."""

    @property
    def totals(self) -> Sequence[float]:
        """For each mean in the loss, the total weight of this example's targets."""

    @property
    def counts(self) -> Mapping[str, int]:
        """Figures that are added up over a step's examples, and logged."""


ExampleT = TypeVar("ExampleT", bound=Example)
BatchT = TypeVar("BatchT")


class Data(ABC, Generic[ExampleT, BatchT]):
    """The examples to train and to evaluate on, and the making of batches from them."""

    examples: Sequence[ExampleT]
    held_out: Sequence[ExampleT]

    @abstractmethod
    def collate(self, examples: Sequence[ExampleT], seeds: list[int] | None) -> BatchT:
        """Makes a batch on the host, and augments it if there is a seed for each example.

        Without examples, it makes a batch that runs every layer and adds nothing to the loss.
        """

    @abstractmethod
    def digest(self) -> str:
        """A digest of the training examples, which a resumed run must find unchanged."""


class Model(ABC):
    """A module, with the knowledge of how to shard it, fill it with weights and save it."""

    module: nn.Module  # The names in its state dict are those in the checkpoints.
    blocks: Sequence[nn.Module]  # FSDP gathers these one at a time.
    product = "model"  # The name of the folder that `export` fills.

    @abstractmethod
    def weights(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Gives each of the module's tensors with its whole value, holding few values at a time.

        Only a model that was made for shards needs this, because it starts on the meta device.
        """

    @abstractmethod
    def export(self, state: dict[str, Tensor], folder: Path) -> None:
        """Saves the trained model. `state` is its whole state dict, less the frozen parameters."""

    def check(self) -> None:  # noqa: B027
        """Raises a UserError if the model cannot be trained.

        Every rank calls this with the module on its device, since some kernels run nowhere else.
        """

    def has_unused_parameters(self) -> bool:
        """Whether a batch may leave some parameters without a gradient, which DDP must be told."""
        return False


class Objective(ABC, Generic[BatchT]):
    """What is measured on a batch."""

    @abstractmethod
    def measure(
        self, module: nn.Module, batch: BatchT, normalizers: Sequence[float]
    ) -> dict[str, Tensor]:
        """Runs the model's module, which DDP may have wrapped, and returns 0-d tensors.

        Those whose names start with "loss" are sums over the batch, divided by a normalizer. Any
        others are counts. Training minimises the one that is called "loss".
        """

    def summarize(self, sums: dict[str, float]) -> dict[str, float]:
        """Makes an evaluation's results from the sums of its losses and counts."""
        return sums


class Recipe(NamedTuple):
    """The optimiser's settings that have no flag."""

    betas: tuple[float, float]
    eps: float
    first_loss_scale: float  # Only float16 uses it.
    # The learning rate as a share of its peak, given the step and the length of the warm-up.
    schedule: Callable[[int, int], float]


@dataclass(frozen=True)
class Task(Generic[ExampleT, BatchT]):
    data: Data[ExampleT, BatchT]
    model: Model
    objective: Objective[BatchT]
    recipe: Recipe
    settings: dict[str, object]  # The task's own flags that a resumed run must repeat.


# The loop hands batches from a task's data to its objective, and never looks into them.
AnyTask = Task[Any, Any]


def digest(parts: Iterable[object]) -> str:
    """Stored runs hold such digests, so the parts that go into one must keep their `repr`."""
    state = hashlib.sha256()
    for part in parts:
        state.update(repr(part).encode())
    return state.hexdigest()[:16]
