"""The backend that the user has asked for, with `use_backend` or in the environment."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from fastctc.backends.availability import check_name

AUTOMATIC = "auto"

_lock = threading.Lock()
# The open `use_backend` blocks, oldest first. Those of different threads may end in any order.
_blocks: dict[object, str] = {}
# The name in the latest of them. It is a process global, since Dynamo cannot trace a ContextVar.
override: str | None = None


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs the ops in the block, and their backward passes, on the named backend.

    An op that the backend cannot run raises, with the reason. The choice holds for all threads, and
    comes before the variable `FASTCTC_BACKEND`. Where blocks overlap, the latest decides.
    """
    global override
    if not isinstance(name, str):
        raise TypeError(f"the backend's name must be a string, not {name!r}")
    check_name("backend", name)
    block = object()
    with _lock:
        _blocks[block] = name
        override = name
    try:
        yield
    finally:
        with _lock:
            del _blocks[block]
            override = next(reversed(_blocks.values()), None)


def requested_backend() -> str:
    """The user's choice right now. torch.compile can trace this, though not `resolve`."""
    return override or os.environ.get("FASTCTC_BACKEND") or AUTOMATIC
