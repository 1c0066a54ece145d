"""The ops as `torch.autograd.Function`s. `apply` takes an op's arguments positionally, in order."""

from typing import Any

from fastctc._core.routes import ROUTES

_functions = {routes.op.function_name: routes.Function for routes in ROUTES.values()}
__all__ = sorted(_functions)
globals().update(_functions)


def __getattr__(name: str) -> Any:  # for type checkers
    raise AttributeError(f"module 'fastctc.autograd' has no attribute {name!r}")
