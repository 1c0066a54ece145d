"""The rows of CTC's sweeps, which are found by what grows with T and not by their names."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from benchmarks.counts.calls import call_of, executed, mix_of, ours
from benchmarks.counts.targets import AHEAD, Counts
from devtools.machine_code.code import INSTRUCTION_BYTES
from devtools.machine_code.machine import Execution

_MORE_FRAMES = 128
_SERIAL = 8 * _MORE_FRAMES  # what grows by more instructions than this is serial in time


class _Loop(NamedTuple):
    """Its figures are for a frame."""

    instructions: float
    barriers: float
    lead: float
    lines: list[str]


def _growing_loops(before: Execution, after: Execution) -> list[slice]:
    """The outermost of those that the first warp goes round more often."""
    more = after.first_visits - before.first_visits
    spans: list[slice] = []
    for place, now in enumerate(after.launch.kernel.instructions):
        if now.opcode == "BRA" and more[place] > 0:
            start = int(now.operands[-1], 16) // INSTRUCTION_BYTES
            if start <= place and more[start] > 0:
                while spans and spans[-1].stop > start:
                    start = min(start, spans.pop().start)
                spans.append(slice(start, place + 1))
    return [span for span in spans if more[span].sum() > _SERIAL]


def _loop(name: str, before: Execution, after: Execution, span: slice, frames: float) -> _Loop:
    """It has the same part of what the busiest warp gains as of what the first warp does."""
    more = after.first_visits - before.first_visits
    mix: Counter[str] = Counter()
    for now, visits in zip(after.launch.kernel.instructions[span], more[span], strict=True):
        mix[now.opcode] += visits
    busiest = after.instructions.max() - before.instructions.max()
    each = busiest * mix.total() / more.sum() / frames
    added = Counter(after.leads) - Counter(before.leads)
    leads = [lead for place, lead in added.elements() if span.start <= place < span.stop]
    lead = np.quantile(leads or [0], 0.1) * frames / mix.total()
    loop = _Loop(round(each, 1), round(mix["BAR"] / frames, 2), round(lead, 1), [])
    summary = "{:g} instructions, {:g} barriers, loads {:g} frames ahead".format(*loop)
    where = f"{name}, {after.launch.block[0]} threads, at {span.start * INSTRUCTION_BYTES:#x}"
    return loop._replace(lines=[f"{where}: {summary}", mix_of(mix, frames)])


def _sweeps(backend: str, labels: int) -> list[_Loop]:
    least = labels + -labels % 64 + 128
    short, long = (
        ours(executed(backend, call_of("ctc_loss", True, B=1, T=time, V=512, L=labels)))
        for time in (least, least + _MORE_FRAMES)
    )
    found = []
    for (name, before), (_, after) in zip(short, long, strict=True):
        if after.instructions.max() - before.instructions.max() > _SERIAL:
            assert before.launch.kernel == after.launch.kernel, f"{name} changes with T"
            spans = _growing_loops(before, after)
            assert spans, f"the first warp of {name} does not sweep"
            found += [(f"L {labels}, {name}", before, after, span) for span in spans]
    assert found, "no launch is serial in time"
    return [_loop(*loop, _MORE_FRAMES / min(len(found), 2)) for loop in found]


def instructions(backend: str) -> Counts:
    """What the busiest warp of a sweep executes for a frame: the difference between T 256 and 384,
    in `ctc_loss` at B 1, V 512 and L 100. The halves are the loops that grow with T, in one launch
    or two, each over half of the frames. A lone loop is over them all."""
    loops = _sweeps(backend, 100)
    each = {f"instructions a frame, loop {i}": loop.instructions for i, loop in enumerate(loops, 1)}
    each["instructions a frame, in the dearer half"] = max(each.values())
    return Counts(each, [line for loop in loops for line in loop.lines])


def barriers(backend: str) -> Counts:
    """The worst of the loops at L 256 and L 600, which are found as for the row `sweep`. A load's
    lead is the instructions from its issue until the first warp waits on its scoreboard, in frames.
    Nine in ten of the loads from global memory have at least the lead that is given."""
    loops = _sweeps(backend, 256) + _sweeps(backend, 600)
    values = {
        "barriers a frame": max(loop.barriers for loop in loops),
        AHEAD: min(loop.lead for loop in loops),
    }
    return Counts(values, [line for loop in loops for line in loop.lines])
