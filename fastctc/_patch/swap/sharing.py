"""What an enclosing module tells its parts during one call. Each thread has its own."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class _State(threading.local):
    def __init__(self) -> None:
        # torch.compile can follow changes to this list, but not to a thread's own attributes.
        self.calls: list[tuple[Sequence[Any], Any]] = []


_state = _State()


@contextmanager
def sharing(modules: Sequence[Any], call: object) -> Iterator[None]:
    _state.calls.append((modules, call))
    try:
        yield
    finally:
        _state.calls.pop()


def shared(module: Any) -> Any:
    """The innermost call that it is part of, or None."""
    for modules, call in reversed(_state.calls):
        if any(part is module for part in modules):
            return call
    return None
