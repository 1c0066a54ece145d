"""The backend in plain PyTorch."""

from fastctc._primitives import (
    align,
    cells,
    chunks,
    conv,
    ctc_head,
    divergence,
    joiner,
    lattice,
    rows,
    subsample,
    tokens,
    transducer,
)
from fastctc.backends.base import Backend


class Reference(Backend):
    align = staticmethod(align.align)
    conv_forward = staticmethod(conv.conv_forward)
    conv_backward = staticmethod(conv.conv_backward)
    subsample_forward = staticmethod(subsample.subsample_forward)
    subsample_backward = staticmethod(subsample.subsample_backward)
    ctc_forward = staticmethod(lattice.ctc_forward)
    ctc_labels = staticmethod(lattice.ctc_labels)
    label_layer = staticmethod(ctc_head.label_layer)
    dead_frames = staticmethod(ctc_head.dead_frames)
    ctc_chunk = staticmethod(chunks.ctc_chunk)
    row_gradient = staticmethod(rows.row_gradient)
    token_loss = staticmethod(tokens.token_loss)
    token_gradient = staticmethod(tokens.token_gradient)
    divergence_gradient = staticmethod(divergence.divergence_gradient)
    divergence = staticmethod(divergence.divergence)
    rescale = staticmethod(chunks.rescale)
    cell_scores = staticmethod(cells.cell_scores)
    cell_gradient = staticmethod(cells.cell_gradient)
    transducer_lattice = staticmethod(transducer.transducer_lattice)
    joiner_rows = staticmethod(joiner.joiner_rows)
    joiner_scores = staticmethod(joiner.joiner_scores)
    joiner_gradient = staticmethod(joiner.joiner_gradient)


backend = Reference()
