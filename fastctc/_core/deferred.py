"""Lets a tensor that has no values yet decide how an op runs on it."""

from torch import Tensor

from fastctc._core.op import Arguments


class Deferred(Tensor):
    """An op whose first argument is one of these hands it the whole call."""

    def run_op(self, name: str, arguments: Arguments) -> Tensor:
        """The result of the table's op `name` on this tensor and the other `arguments`."""
        raise NotImplementedError
