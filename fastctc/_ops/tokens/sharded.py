"""The token losses on DTensors. Each rank runs the op on its own parts of them.

Each dimension of the mesh splits the classes, splits one dimension of the tokens, or splits
nothing. The arguments are redistributed to agree with that, but none that is split over its classes
is ever gathered. The ranks that share a row exchange a few numbers for it, in backends/sharded.py.
"""

import inspect
from collections.abc import Callable
from typing import Any

from fastctc._core.op import Arguments
from fastctc._torch.compiler import never_compiled


@never_compiled
def run(check: Callable[..., Any], args: tuple[Any, ...], kwargs: Arguments) -> object:
    """What the op returns, or NotImplemented if its input is no DTensor."""
    from fastctc._ops.tokens.dtensors import run_on_parts  # DTensor is slow to import

    bound = inspect.signature(check).bind(*args, **kwargs)
    bound.apply_defaults()
    return run_on_parts(check, bound.arguments)
