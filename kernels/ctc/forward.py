"""CTC's forward pass: all of its launches, in order."""

import torch

from fastctc._primitives.lattice import PLANES, ColumnsProblem, CtcColumns, CtcProblem, CtcResults
from fastctc._torch.memory import allocator
from fastctc.kernels.common.rows import row_stats
from fastctc.kernels.ctc.labels import ctc_labels
from fastctc.kernels.ctc.lattice import ctc_lattice
from fastctc.kernels.ctc.reduce import ctc_reduce


def ctc_forward(p: CtcProblem, out: CtcResults) -> bool:
    shape, new, span = p.x.shape, allocator(p.x), p.options.longest + 1
    # The reduction writes `out.frames` while the posterior's programs still read these.
    frames, sizes = new((shape[0],), (1,), torch.int32), new((shape[0],), (1,), torch.int32)
    places = new((shape[0], PLANES, span), (PLANES * span, span, 1), torch.int32)
    columns = CtcColumns(frames, sizes, out.columns, places)
    ctc_labels(ColumnsProblem(shape, p.labels, p.options), columns)
    if out.stats is not None:
        row_stats(p.x, frames, out.stats)
    nll = ctc_lattice(p, columns, out, new)
    if out.posterior is None:
        ctc_reduce(p, nll, columns, out)
    return False
