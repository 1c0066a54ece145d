"""Copies of functions, which can differ from the original without changing it for anyone else."""

from collections.abc import Mapping
from types import CellType, FunctionType
from typing import Any


def copy_of(
    function: Any,
    *,
    new_globals: Mapping[str, object] | None = None,
    closure: tuple[CellType, ...] | None = None,
) -> FunctionType:
    """In the copy, the names in `new_globals` mean something else."""
    namespace = function.__globals__
    if new_globals is not None:
        namespace = {**namespace, **new_globals}
        # With this name, torch.compile would look the others up in the original's file.
        namespace.pop("__name__", None)
    copy = FunctionType(
        function.__code__.replace(),  # torch.compile keeps its graphs on the code object
        namespace,
        function.__name__,
        function.__defaults__,
        closure or function.__closure__,
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
