"""The backend in plain PyTorch."""

from fastctc._primitives import align, chunks, conv, ctc_head, lattice, rows, tokens
from fastctc.backends.base import Backend


class Reference(Backend):
    align = staticmethod(align.align)
    conv_forward = staticmethod(conv.conv_forward)
    conv_backward = staticmethod(conv.conv_backward)
    ctc_forward = staticmethod(lattice.ctc_forward)
    ctc_labels = staticmethod(lattice.ctc_labels)
    label_layer = staticmethod(ctc_head.label_layer)
    dead_frames = staticmethod(ctc_head.dead_frames)
    ctc_chunk = staticmethod(chunks.ctc_chunk)
    row_gradient = staticmethod(rows.row_gradient)
    token_loss = staticmethod(tokens.token_loss)
    token_gradient = staticmethod(tokens.token_gradient)
    rescale = staticmethod(chunks.rescale)


backend = Reference()
