"""For the ops' modules, which keep some of their function's arguments as attributes."""

from collections.abc import Iterable

from torch import nn


def describe(module: nn.Module, names: Iterable[str]) -> str:
    """For `extra_repr`."""
    return ", ".join(f"{name}={getattr(module, name)!r}" for name in names)
