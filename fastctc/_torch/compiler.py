"""Tells torch.compile, torch.export and torch.jit.trace what to do with a piece of our code."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from fastctc._torch import private

_Function = TypeVar("_Function", bound=Callable[..., Any])


def while_compiling(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without importing the compiler for it."""
    if "torch._dynamo" in sys.modules:
        return cast(_Function, torch.compiler.assume_constant_result(function))
    vars(function)["_dynamo_marked_constant"] = True
    return function


def never_compiled(function: _Function, recursive: bool = True) -> _Function:
    """`torch.compiler.disable`, which imports the compiler only at the first call."""
    return cast(_Function, private.disable_dynamo(function, recursive))


@while_compiling
def must_be_one_graph() -> bool:
    """Under torch.compile: whether a graph break would be an error."""
    return private.is_graph_break_an_error()


def pin_dtype(tensor: Tensor) -> None:
    """Makes an exported program refuse another dtype here. By itself it checks only shapes."""
    private.assert_metadata(tensor, dtype=tensor.dtype)


def hidden_from_jit(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Inside a Function, torch.jit.trace would make every size a tensor, for no use."""

    def hidden(*arguments: object) -> object:
        if not private.is_jit_tracing():
            return forward(*arguments)
        state = private.tracing_state()
        private.set_tracing_state(None)
        try:
            results = forward(*arguments)
        finally:
            private.set_tracing_state(state)
        # It has to see where the results come from.
        return private.tree_map_only(Tensor, torch.clone, results)

    return hidden
