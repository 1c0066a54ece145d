"""For modules, which keep some of their function's arguments as attributes."""

from typing import Any

from torch import nn


def settings(module: nn.Module, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


def describe(module: nn.Module, names: str) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in settings(module, names).items())
