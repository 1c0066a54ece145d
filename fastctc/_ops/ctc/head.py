"""What `linear_ctc_loss` and `self_conditioned_ctc` share: CTC on the label columns alone, and then
the chunks.

A small product gives each frame's logits for the blank and the distinct labels. With a softmax over
only those, the usual kernels give the true posterior, which depends on no per-frame constant. The
loss lacks only each frame's "excess": how much the other classes add to its log-sum-exp. Neither
part is negative, so a confident model's small loss is no difference of large numbers.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from fastctc._core.examples import Maker
from fastctc._core.op import Arguments
from fastctc._linear.arguments import Dtypes, GradientDtypes, Layer, LayerNames, check_layer
from fastctc._linear.layer import Chunk, output_layer
from fastctc._linear.memory import WHOLE, part, with_padding
from fastctc._linear.products import Products
from fastctc._linear.selection import Selection
from fastctc._ops.ctc.label_values import check_values, labels_on, load_for_capture
from fastctc._ops.ctc.labels import MAX_TARGET_LENGTH, Names, example_labels
from fastctc._primitives import contiguous, result_dtype
from fastctc._primitives.chunks import CtcChunk, Lattice
from fastctc._primitives.lattice import (
    ColumnsProblem,
    CtcLabels,
    CtcOptions,
    CtcProblem,
    CtcResults,
    empty_ctc_results,
    max_columns,
)

NAMES = Names("hidden", "linear_weight", "B comes first")
_LAYER_NAMES = LayerNames(input="hidden")
# A model has several such heads, and each keeps its own logits.
_MOST_KEPT_BYTES = 16 << 20
EXAMPLE_SIZES = (dict(B=2, T=7, D=4, V=53, L=2), dict(B=4, T=200, D=128, V=5002, L=50))


class Options(NamedTuple):
    dtypes: Dtypes
    ctc: CtcOptions


class FrameLayer:
    """An output layer on the selected frames, whose chunks go through CTC's kernel.

    Args:
        dtypes: those of the gradients that it is to form.
        loss: what `run_lattice` found, if `complete_loss` is to add the excess to it.
        kept: what `copy_to_keep` gave in the forward pass. It is overwritten.
    """

    def __init__(
        self,
        products: Products,
        layer: Layer,
        dtypes: GradientDtypes,
        selection: Selection,
        lattice: Lattice,
        loss: Tensor | None = None,
        kept: Tensor | None = None,
    ) -> None:
        self.output = output_layer(products, layer, dtypes, selection, defer_bias=True)
        self._picked = selection.picked
        self._has_all_frames = selection.picked is None and selection.zeroed is None
        self._kept = None
        if kept is not None and selection.zeroed is None and self.output.plan.chunks == 1:
            self._kept = kept.contiguous()[:, : len(layer.linear_weight)]
        self._lattice = lattice
        self._loss = loss
        self._excess = None
        if loss is not None:
            new = lattice.scale.new_empty if self._picked is None else lattice.scale.new_zeros
            self._excess = new(lattice.stats.shape[:2])

    def chunks(self) -> Iterable[Chunk]:
        if self._kept is None:
            return self.output.chunks()
        logits = self._kept
        if self._picked is not None:
            logits = self.output.empty_chunk().copy_(logits.index_select(0, self._picked))
        return [self.output.lone_chunk(logits)]

    def copy_to_keep(self, chunk: Chunk) -> Tensor | None:
        """Before `rewrite`: the logits of all frames, if they are small and on a CPU."""
        is_whole = chunk.span is WHOLE and self._has_all_frames
        if not (is_whole and chunk.logits.is_cpu and chunk.logits.nbytes <= _MOST_KEPT_BYTES):
            return None
        return with_padding(chunk.logits).clone()

    def run(self, mode: str, upstream: Tensor | None = None) -> None:
        """The chunk loop. `mode` and `upstream` are as in `CtcChunk`."""
        for chunk in self.chunks():
            self.rewrite(chunk, mode, upstream)
            self.output.backpropagate(chunk)
        self.complete_loss()

    def rewrite(
        self,
        chunk: Chunk,
        mode: str,
        upstream: Tensor | None = None,
        feedback: Tensor | None = None,
    ) -> None:
        """Runs the kernel on one chunk."""
        lattice = self._lattice
        rows = (chunk.span.start or 0) if self._picked is None else part(self._picked, chunk.span)
        scratch = None
        if feedback is not None:
            scratch = lattice.scale.new_empty(feedback.shape[0], lattice.columns.shape[1])
        bias = self.output.deferred_bias
        problem = CtcChunk(
            chunk.logits, mode, rows, bias, lattice, upstream, self._excess, feedback, scratch
        )
        self.output.products.backend.ctc_chunk(problem)

    def complete_loss(self) -> None:
        """After the last chunk."""
        if self._loss is None or self._excess is None:
            return
        is_by_sample = self._loss.dim() > 0
        self._loss.add_(self._excess.sum(1) if is_by_sample else self._excess.sum())


def check_hidden(layer: Layer, **others: Tensor | None) -> Dtypes:
    """The products also take `others`."""
    if isinstance(layer.input, Tensor) and layer.input.dim() != 3:
        raise ValueError(f"hidden must have shape (B, T, D), not {tuple(layer.input.shape)}")
    return check_layer(layer, _LAYER_NAMES, **others)


def logits_shape(layer: Layer) -> tuple[int, int, int]:
    batch, time, _ = layer.input.shape
    return batch, time, layer.linear_weight.shape[0]


def example_head(
    make: Maker, batch: int, time: int, width: int, classes: int, longest: int
) -> Arguments:
    return dict(
        hidden=make.normal(batch, time, width),
        linear_weight=make.normal(classes, width, scale=width**-0.5),
        linear_bias=make.normal(classes),
        **example_labels(make, batch, time, classes, longest),
    )


def run_lattice(
    products: Products, layer: Layer, given: CtcLabels, options: CtcOptions, with_gradient: bool
) -> tuple[Lattice, Tensor]:
    """CTC on the label columns. The loss that it returns still lacks the excess."""
    backend = products.backend
    hidden, weight, bias = layer
    shape = logits_shape(layer)
    labels = labels_on(hidden.device, given)
    if options.longest == MAX_TARGET_LENGTH:
        # A longer target is refused before memory is taken for it.
        check_values(given, hidden, shape, NAMES)
    label_layer, all_valid = backend.label_columns(
        ColumnsProblem(shape, labels, options), weight, bias, products.operand_dtype
    )
    if not all_valid:
        check_values(given, hidden, shape, NAMES)

    frames = products.zero_padded(products.operand(hidden))
    label_weight = products.zero_padded(products.operand(label_layer.weight))
    label_logits = torch.baddbmm(products.operand(label_layer.offsets), frames, label_weight.mT)
    if products.working_dtype is not products.sum_dtype:
        label_logits = label_logits.float()

    # Among the label columns, the blank is the first.
    problem = CtcProblem(
        label_logits,
        labels._replace(targets=label_layer.targets, target_lengths=label_layer.sizes),
        CtcOptions(0, options.longest, options.reduction, options.zero_infinity),
        from_logits=True,
        need_grad=with_gradient,
    )
    found = empty_ctc_results(problem)
    backend.ctc_forward(problem, found)
    if given.target_lengths.is_cuda:
        load_for_capture(backend, problem, given.targets.shape[-1], weight.shape[0])
    return _as_lattice(found, label_layer.columns, label_logits), found.loss


def lattice_shapes(
    layer: Layer, labels: CtcLabels, options: CtcOptions, with_gradient: bool
) -> tuple[Lattice, Tensor]:
    """What `run_lattice` gives, without values."""
    batch, time, classes = logits_shape(layer)
    columns = max_columns(time, classes, options.longest)
    label_logits = layer.input.new_empty(batch, time, columns, dtype=result_dtype(layer.input))
    problem = CtcProblem(label_logits, labels, options, from_logits=True, need_grad=with_gradient)
    found = empty_ctc_results(problem)
    return _as_lattice(found, found.columns, label_logits), found.loss


def saved_lattice(saved: object) -> Lattice:
    """From a head's saved tensors, which include its fields by name."""
    return Lattice._make([contiguous(getattr(saved, name)) for name in Lattice._fields])


def _as_lattice(found: CtcResults, columns: Tensor, label_logits: Tensor) -> Lattice:
    assert found.stats is not None  # it ran on logits
    return Lattice(found.frames, found.scale, columns, label_logits, found.stats, found.posterior)
