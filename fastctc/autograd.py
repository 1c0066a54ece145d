"""The ops as `torch.autograd.Function`s. `apply` takes an op's arguments positionally, in order."""

from typing import Any

from fastctc._core.op import TABLE

_functions = {op.function_name: op.Function for op in TABLE.values()}
__all__ = sorted(_functions)
globals().update(_functions)


def __getattr__(name: str) -> Any:  # for type checkers
    raise AttributeError(f"module 'fastctc.autograd' has no attribute {name!r}")
