"""The Triton backend."""

import torch
import triton
from torch import Tensor

from fastctc._primitives.tokens import TokenChunk, TokenProblem
from fastctc.backends.base import Backend, KernelError
from fastctc.kernels.align import viterbi as align
from fastctc.kernels.common import launch, rescale, rows
from fastctc.kernels.conv import launchers as conv
from fastctc.kernels.ctc import chunk as ctc_chunk
from fastctc.kernels.ctc import forward as ctc
from fastctc.kernels.ctc import head as ctc_head
from fastctc.kernels.ctc import labels as ctc_labels
from fastctc.kernels.tokens import chunk as token_chunk
from fastctc.kernels.tokens import cross_entropy
from fastctc.kernels.tokens import total as token_total

_OLDEST = (3, 6)


class Triton(Backend):
    align = staticmethod(align.align)
    conv_forward = staticmethod(conv.conv_forward)
    conv_backward = staticmethod(conv.conv_backward)
    ctc_forward = staticmethod(ctc.ctc_forward)
    ctc_labels = staticmethod(ctc_labels.ctc_labels)
    label_layer = staticmethod(ctc_head.label_layer)
    dead_frames = staticmethod(ctc_head.dead_frames)
    ctc_chunk = staticmethod(ctc_chunk.ctc_chunk)
    row_gradient = staticmethod(rows.row_gradient)
    token_loss = staticmethod(cross_entropy.token_loss)
    token_gradient = staticmethod(cross_entropy.token_gradient)
    rescale = staticmethod(rescale.rescale)

    def token_total(
        self, p: TokenProblem, normalizer: Tensor | None, reduction: str
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, bool]:
        if reduction == "none":
            return super().token_total(p, normalizer, reduction)
        found = self._by_token(p)
        weights = found.weight if reduction == "mean" and normalizer is None else None
        divisor = None if weights is None and normalizer is None else found.loss.new_empty(())
        loss = token_total.total(found.loss, weights, normalizer, divisor)
        return loss, divisor, found.labels, found.terms, False

    def total(self, losses: Tensor, divisor: Tensor | None) -> Tensor:
        return token_total.total(losses, None, divisor, None)

    def token_chunk(self, chunk: TokenChunk) -> None:
        if chunk.with_gradient:
            token_chunk.token_chunk(chunk.problem, chunk.losses, chunk.upstream, chunk.divisor)
        else:  # one read, for which no row has to be held
            super().token_chunk(chunk)


backend = Triton()


def why_unavailable(device: torch.device) -> str | None:
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST:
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
        rescale.probe(device)
    except KernelError as error:
        return str(error)
    return None
