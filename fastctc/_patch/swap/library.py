"""How a library offers its swaps to `patch`."""

from collections.abc import Iterable

from torch import nn

from fastctc._patch.swap.base import Choice
from fastctc._patch.swap.report import PatchReport


class Library:
    """Most libraries define only `choose`. Each call of `patch` or `unpatch` makes a new instance.

    The first choice that any library makes for a module is the one that holds.
    """

    def __init__(self, target: object, heads: list[str]) -> None:
        self.target = target  # the model or trainer that the user has passed
        self.heads = heads

    def models(self) -> dict[str, nn.Module]:
        """If the target is this library's trainer: its models, by their names in the report. The
        main one has the empty name."""
        return {}

    def choose_first(self, name: str, model: nn.Module) -> Iterable[Choice]:
        """Is called for each whole model, before any library's `choose`."""
        return ()

    def choose(self, module: nn.Module) -> Iterable[Choice]:
        """Is called for each module, parents first, so that they can decide for their children."""
        return ()

    def finish(self, report: PatchReport) -> None:
        """Changes whatever else it needs to, once the modules are swapped."""

    def undo(self, models: Iterable[nn.Module]) -> None:
        """Undoes `finish`, while the modules are still swapped."""
