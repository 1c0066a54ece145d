"""What a trial is, and the sizes that trials have."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor

ELEMENTS = 1_100_000  # of a trial's largest tensor; enough for a program to take several tiles
MOST_ROWS = 40_000  # more than one program adds up
LEAST_ROWS = 9  # rows of an odd width then start at every offset modulo 8
MOST_CLASSES = 1 << 18  # far more than a kernel keeps on the chip
MOST_CHANNELS = 2_048
CONVOLVED_FRAMES = 288  # three tiles, so that halos pass between them
LONG_FRAMES = 2_100  # two segments of an alignment
LONG_LABELS = 1_100  # two tiles of the widest sweep


class Trial(NamedTuple):
    arguments: tuple[object, ...]  # for the primitive, on the host
    # From the arguments after a run, and then what it returned, to the values that are defined.
    results: Callable[..., Iterable[Tensor | None]]


def rows_for(classes: int) -> int:
    return min(max(ELEMENTS // classes, LEAST_ROWS), MOST_ROWS)
