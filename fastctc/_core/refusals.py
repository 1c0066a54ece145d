"""The errors for the derivatives that no op has."""

from collections.abc import Iterable
from typing import NoReturn

from torch import Tensor

from fastctc._torch.watchers import has_tangent


def refuse_second_derivative(name: str, *unused: object) -> NoReturn:
    raise RuntimeError(
        f"fastctc.{name} has no second derivative: run backward without create_graph=True, and do "
        "not differentiate its gradient"
    )


def refuse_forward_mode(name: str) -> NoReturn:
    raise NotImplementedError(f"fastctc.{name} has no forward-mode derivative")


def refuse_tangents(name: str, arguments: Iterable[object]) -> None:
    """torch would drop them without a word."""
    if any(isinstance(value, Tensor) and has_tangent(value) for value in arguments):
        refuse_forward_mode(name)
