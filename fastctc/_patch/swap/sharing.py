"""What an enclosing call tells the code that runs inside it. Each thread has its own."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class _State(threading.local):
    def __init__(self) -> None:
        # torch.compile can follow changes to this list, but not to a thread's own attributes.
        self.stack: list[tuple[Sequence[object], object]] = []


_state = _State()


@contextmanager
def sharing(keys: Sequence[object], value: object) -> Iterator[None]:
    """Within this, `shared` finds the value by any of the keys, which are often modules."""
    _state.stack.append((keys, value))
    try:
        yield
    finally:
        _state.stack.pop()


def shared(key: object) -> Any:
    """The innermost value that is shared under this key, or None."""
    for keys, value in reversed(_state.stack):
        if any(each is key for each in keys):
            return value
    return None
