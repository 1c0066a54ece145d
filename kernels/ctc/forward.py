"""CTC's forward pass: all of its launches, in order."""

import torch

from fastctc._primitives.lattice import PLANES, ColumnsProblem, CtcColumns, CtcProblem, CtcResults
from fastctc._torch.memory import allocator
from fastctc.kernels.common.rows import row_stats
from fastctc.kernels.ctc.labels import ctc_labels
from fastctc.kernels.ctc.lattice import ctc_lattice
from fastctc.kernels.ctc.reduce import ctc_reduce


def ctc_forward(problem: CtcProblem, out: CtcResults) -> bool:
    shape = problem.x.shape
    batch = shape[0]
    positions = problem.options.longest + 1
    new = allocator(problem.x)
    # The reduction writes `out.frames` while the posterior's programs still read these.
    frames = new((batch,), (1,), torch.int32)
    sizes = new((batch,), (1,), torch.int32)
    places = new((batch, PLANES, positions), (PLANES * positions, positions, 1), torch.int32)
    found = CtcColumns(frames, sizes, out.columns, places)
    ctc_labels(ColumnsProblem(shape, problem.labels, problem.options), found)
    if out.stats is not None:
        row_stats(problem.x, frames, out.stats)
    nll = ctc_lattice(problem, found, out, new)
    if out.posterior is None:  # or else the posterior's launch has reduced the losses too
        ctc_reduce(problem, nll, found, out)
    return False  # the host has not seen whether the lengths and labels are valid
