"""A copy of a mixer's `forward` in which `causal_conv1d_fn` means another function.

Mixers never call their `Conv1d`, but that function of their file. Rebinding it there would change
every model in the process. So the copy looks the name up in a namespace of its own.
"""

import inspect
import operator
from collections.abc import Callable, Mapping
from types import CellType
from typing import Any

from torch import Tensor, nn

from fastctc._patch.swap.functions import copy_of

Convolution = Callable[..., Tensor]

FUNCTION = "causal_conv1d_fn"
_HELPER = "causal_conv1d_forward"  # which calls that function, in the releases that have it
UNKNOWN_CODE = (KeyError, ValueError, AttributeError)  # what code of another shape makes us raise


class Redirected:
    """`forward` is the copy. `wrap` is given the file's function, and returns the one to use."""

    def __init__(self, cls: type[nn.Module], wrap: Callable[[Convolution], Convolution]) -> None:
        self._cls = cls
        self._wrap = wrap
        self._build()

    def refresh(self) -> bool:
        """Follows any change to the class or its file. Returns whether it could."""
        if self._is_current():
            return True
        try:
            self._build()
        except UNKNOWN_CODE:
            return False
        return True

    def _is_current(self) -> bool:
        if self._cls.forward is not self._original:
            return False
        # This runs in every call, for each name of the file, so it has no loop in Python.
        values_now = map(self._namespace.get, self._seen)
        return all(map(operator.is_, values_now, self._seen.values()))

    def _build(self) -> None:
        original = self._cls.forward
        namespace = inspect.unwrap(original).__globals__
        names = {FUNCTION: self._wrap(namespace[FUNCTION])}
        if _HELPER in namespace:
            names[_HELPER] = _with_globals(undecorated(namespace[_HELPER]), names)
        self.forward = _with_globals(original, names)
        self._original = original
        self._namespace = namespace
        # torch.compile puts names of its own there, which begin with two underscores.
        self._seen = {name: value for name, value in namespace.items() if not name.startswith("__")}


def undecorated(function: Callable[..., Any]) -> Any:
    """One of its decorators may have made a module of it, for the hub's kernels."""
    if isinstance(function, nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)


def _with_globals(function: Any, names: Mapping[str, object]) -> Callable[..., Any]:
    """A copy of it and of its decorators, in which the innermost function has these globals."""
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        return copy_of(function, new_globals=names)
    cells = function.__closure__ or ()
    if not any(cell.cell_contents is inner for cell in cells):
        raise ValueError("a decorator hides it")
    new_cell = CellType(_with_globals(inner, names))
    closure = tuple(new_cell if cell.cell_contents is inner else cell for cell in cells)
    return copy_of(function, closure=closure)
