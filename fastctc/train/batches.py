"""Which examples make a step, and which process runs them.

All of it follows from the seed and the step's number, so a checkpoint needs no state for it, and
every layout of the processes trains on the same batches.
"""

import functools
import random
from collections.abc import Iterable, Sequence
from typing import Any

from fastctc.train.parallel import rank
from fastctc.train.task import Task, digest


def seed_for(*keys: object) -> int:
    return int(digest([keys]), 16) >> 1


@functools.lru_cache(2)
def _order(seed: int, epoch: int, count: int) -> list[int]:
    return random.Random(seed_for("order", seed, epoch)).sample(range(count), count)


def global_batch(examples: Sequence[Any], seed: int, step: int, size: int) -> list[Any]:
    """Step 1 starts an endless run of shuffled epochs, from which no example is dropped."""
    places = (divmod(place, len(examples)) for place in range((step - 1) * size, step * size))
    return [examples[_order(seed, epoch, len(examples))[index]] for epoch, index in places]


class Share:
    """One rank's part of some examples. All ranks get equally many microbatches, the last ones
    empty if need be, because each forward pass may hold collectives."""

    def __init__(
        self, task: Task, examples: Sequence[Any], ranks: int, size: int, seed: int | None = None
    ) -> None:
        """`size` is a microbatch's. With a seed the examples are augmented."""
        mine, longest = range(rank(), len(examples), ranks), -(-len(examples) // ranks)
        kinds, names = range(len(examples[0].totals)), examples[0].counts
        self.totals = [sum(examples[place].totals[kind] for place in mine) for kind in kinds]
        self.counts = {name: sum(e.counts[name] for e in examples) for name in names}  # all ranks'

        def collate(places: range) -> Any:
            seeds = None if seed is None else [seed_for(seed, place) for place in places]
            return task.collate([examples[place] for place in places], seeds)

        self.places = [mine[start : start + size] for start in range(0, longest, size)]
        self.microbatches: Iterable[Any] = map(collate, self.places)  # lazy, and for one pass
