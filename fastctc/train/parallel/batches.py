"""Which examples make a step, and which process runs them.

All of it follows from the seed and the step's number, so a checkpoint needs no state for it, and
every layout of the processes trains on the same batches.
"""

import functools
import math
import random
from collections.abc import Sequence
from typing import NamedTuple

from fastctc.train.parallel.processes import rank
from fastctc.train.task import Example, digest


class Part(NamedTuple):
    """The examples of one microbatch."""

    examples: list[Example]
    seeds: list[int] | None  # One for each example, if they are to be augmented.


class Share(NamedTuple):
    """What one rank does of a step."""

    parts: list[Part]
    totals: list[float]  # The sums of the totals of this rank's examples.
    counts: dict[str, int]  # The sums of the counts of all ranks' examples.


def seed_for(*keys: object) -> int:
    """A seed of 63 bits, which is unrelated to the seed for any other keys."""
    return int(digest([keys]), 16) >> 1


@functools.lru_cache(2)
def _shuffled(seed: int, epoch: int, count: int) -> list[int]:
    return random.Random(seed_for("order", seed, epoch)).sample(range(count), count)


def global_batch(examples: Sequence[Example], seed: int, step: int, size: int) -> list[Example]:
    """Step 1 starts an endless run of shuffled epochs, from which no example is dropped."""
    batch = []
    for place in range((step - 1) * size, step * size):
        epoch, place_in_epoch = divmod(place, len(examples))
        order = _shuffled(seed, epoch, len(examples))
        batch.append(examples[order[place_in_epoch]])
    return batch


def share_of(
    examples: Sequence[Example], ranks: int, microbatch_size: int, seed: int | None = None
) -> Share:
    """Deals the examples out to the ranks, and returns this rank's. A seed is for augmentation.

    All ranks get equally many microbatches, the last ones empty if need be. A forward pass may
    hold collectives, so a rank that left one out would keep the others waiting.
    """
    own_places = range(rank(), len(examples), ranks)
    largest_share = math.ceil(len(examples) / ranks)
    parts = []
    for start in range(0, largest_share, microbatch_size):
        places = own_places[start : start + microbatch_size]
        seeds = None if seed is None else [seed_for(seed, place) for place in places]
        parts.append(Part([examples[place] for place in places], seeds))

    totals = []
    for mean in range(len(examples[0].totals)):
        totals.append(sum(examples[place].totals[mean] for place in own_places))
    counts = {}
    for name in examples[0].counts:
        counts[name] = sum(example.counts[name] for example in examples)
    return Share(parts, totals, counts)
