"""The Triton backend."""

import torch
import triton
from torch import Tensor

from fastctc._primitives.tokens import TokenChunk, TokenProblem, TokenTotal
from fastctc._verify.gate import KernelError
from fastctc.backends.base import Backend
from fastctc.kernels.align.viterbi import align
from fastctc.kernels.common import launch
from fastctc.kernels.common.rescale import probe, rescale
from fastctc.kernels.common.rows import row_gradient
from fastctc.kernels.conv.launchers import conv_backward, conv_forward
from fastctc.kernels.conv.subsample import subsample_backward, subsample_forward
from fastctc.kernels.ctc.chunk import ctc_chunk
from fastctc.kernels.ctc.forward import ctc_forward
from fastctc.kernels.ctc.head import dead_frames, label_layer
from fastctc.kernels.ctc.labels import ctc_labels
from fastctc.kernels.tokens.chunk import token_chunk
from fastctc.kernels.tokens.cross_entropy import token_gradient, token_loss
from fastctc.kernels.tokens.divergence import divergence, divergence_gradient
from fastctc.kernels.tokens.total import total
from fastctc.kernels.transducer.cells import cell_gradient, cell_scores
from fastctc.kernels.transducer.first_pass import joiner_scores
from fastctc.kernels.transducer.joiner import joiner_gradient, joiner_rows
from fastctc.kernels.transducer.lattice import transducer_lattice

_OLDEST = (3, 6)


class Triton(Backend):
    align = staticmethod(align)
    conv_forward = staticmethod(conv_forward)
    conv_backward = staticmethod(conv_backward)
    subsample_forward = staticmethod(subsample_forward)
    subsample_backward = staticmethod(subsample_backward)
    ctc_forward = staticmethod(ctc_forward)
    ctc_labels = staticmethod(ctc_labels)
    label_layer = staticmethod(label_layer)
    dead_frames = staticmethod(dead_frames)
    ctc_chunk = staticmethod(ctc_chunk)
    row_gradient = staticmethod(row_gradient)
    token_loss = staticmethod(token_loss)
    token_gradient = staticmethod(token_gradient)
    divergence = staticmethod(divergence)
    divergence_gradient = staticmethod(divergence_gradient)
    rescale = staticmethod(rescale)
    cell_scores = staticmethod(cell_scores)
    cell_gradient = staticmethod(cell_gradient)
    transducer_lattice = staticmethod(transducer_lattice)
    joiner_rows = staticmethod(joiner_rows)
    joiner_scores = staticmethod(joiner_scores)
    joiner_gradient = staticmethod(joiner_gradient)

    def token_total(
        self, problem: TokenProblem, normalizer: Tensor | None, reduction: str
    ) -> TokenTotal:
        if reduction == "none":
            return super().token_total(problem, normalizer, reduction)
        each = self.by_token(problem)
        weights = each.weight if reduction == "mean" and normalizer is None else None
        has_divisor = weights is not None or normalizer is not None
        divisor = each.loss.new_empty(()) if has_divisor else None
        loss = total(each.loss, weights, normalizer, divisor)
        return TokenTotal(loss, divisor, each.labels, each.terms, all_valid=False)

    def total(self, losses: Tensor, divisor: Tensor | None) -> Tensor:
        return total(losses, weights=None, normalizer=divisor, divisor=None)

    def token_chunk(self, chunk: TokenChunk) -> None:
        if chunk.with_gradient:
            token_chunk(chunk)
        else:  # The logits are then read only once, so no row has to stay in registers.
            super().token_chunk(chunk)


backend = Triton()


def why_unavailable(device: torch.device) -> str | None:
    if launch.triton_version() < _OLDEST:
        return f"Triton {triton.__version__} is older than {_OLDEST[0]}.{_OLDEST[1]}"
    if device.type == "cpu" and not launch.INTERPRETED:
        return "TRITON_INTERPRET=1 must be set before Triton is imported"
    return None if launch.INTERPRETED else _why_no_launch(device)


def _why_no_launch(device: torch.device) -> str | None:
    try:  # the first use compiles Triton's module for the driver, which needs a C compiler
        with torch.cuda.device(device.index):
            target = triton.runtime.driver.active.get_current_target()
    except Exception as error:
        return f"Triton cannot start ({type(error).__name__}: {error})"
    if target.backend == "cuda" and target.arch < 70:
        return f"Triton does not support sm_{target.arch}"
    # That module may have come from a cache, so only loading a kernel shows that all works.
    try:
        probe(device)
    except KernelError as error:
        return str(error)
    return None
