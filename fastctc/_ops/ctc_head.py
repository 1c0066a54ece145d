"""What `linear_ctc_loss` and `self_conditioned_ctc` share: CTC on the label columns alone, and then
the chunks.

A small product gives each frame's logits for the blank and the distinct labels. With a softmax over
only those, the usual kernels give the true posterior, which depends on no per-frame constant. The
loss lacks only each frame's "excess": how much the other classes add to its log-sum-exp. Neither
part is negative, so a confident model's small loss is no difference of large numbers.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastctc._core.examples import Maker
from fastctc._linear.arguments import Dtypes, Layer, check_layer
from fastctc._linear.layer import OutputLayer
from fastctc._linear.products import Products, part
from fastctc._ops.label_values import check_values, labels_on, load_for_capture
from fastctc._ops.labels import MAX_TARGET_LENGTH, Names, as_labels, example_labels
from fastctc._primitives import contiguous, counts, result_dtype
from fastctc._primitives import lattice as primitive
from fastctc._primitives.chunks import CtcChunk, Lattice
from fastctc._primitives.lattice import ColumnsProblem, CtcOptions, CtcProblem, CtcResults, Labels

_NAMES = Names("hidden", "linear_weight", "B comes first")


class Options(NamedTuple):
    dtypes: Dtypes
    ctc: CtcOptions


class Saved(NamedTuple):
    """What `Head` asks for, a `Lattice`, and the conditioning's layer."""

    input: Tensor
    linear_weight: Tensor
    linear_bias: Tensor | None
    unit: Tensor | None
    frames: Tensor | None = None
    scale: Tensor | None = None
    columns: Tensor | None = None
    label_logits: Tensor | None = None
    posterior: Tensor | None = None
    cond_weight: Tensor | None = None
    cond_bias: Tensor | None = None

    def layer(self) -> Layer:
        return Layer(self.input, self.linear_weight, self.linear_bias)

    def lattice(self) -> Lattice:
        fields = (self.frames, self.scale, self.columns, self.label_logits, self.posterior)
        return Lattice._make(map(contiguous, fields))


def check_hidden(layer: Layer, **others: Tensor | None) -> Dtypes:
    if isinstance(layer.input, Tensor) and layer.input.dim() != 3:
        raise ValueError(f"hidden must have shape (B, T, D), not {tuple(layer.input.shape)}")
    return check_layer("hidden", layer, **others)


def _logits_shape(layer: Layer) -> tuple[int, ...]:
    return *layer.input.shape[:2], layer.linear_weight.shape[0]


def check_labels(layer: Layer, labels: Any, *options: Any) -> Any:
    return as_labels(layer.input, _logits_shape(layer), _NAMES, labels, options)


def example_head(make: Maker, batch: int, time: int, width: int, classes: int, size: int) -> Any:
    x, weight = make.normal(batch, time, width), make.normal(classes, width, scale=width**-0.5)
    layer = dict(hidden=x, linear_weight=weight, linear_bias=make.normal(classes))
    return layer | example_labels(make, batch, time, classes, size)


def run_lattice(
    products: Products, layer: Layer, given: Labels, o: CtcOptions, need_grad: bool
) -> tuple[Lattice, CtcResults]:
    (x, weight, bias), shape = layer, _logits_shape(layer)
    labels = labels_on(x.device, given)
    if o.longest == MAX_TARGET_LENGTH:  # refuse a longer one before allocating for it
        check_values(given, x, shape, _NAMES)
    found, valid = products.backend.label_columns(ColumnsProblem(shape, labels, o), x, bias)
    if not valid:
        check_values(given, x, shape, _NAMES)

    picked = weight[found.columns]  # an unused column's -1 picks the last class, which is masked
    a, b = products.zero_padded(products.operand(x)), products.zero_padded(products.operand(picked))
    label_logits = torch.baddbmm(products.operand(found.offsets), a, b.mT)
    label_logits = label_logits if products.working is products.real else label_logits.float()
    labels = labels._replace(targets=found.targets, target_lengths=found.sizes)
    options = CtcOptions(0, o.longest, o.reduction, o.zero_infinity)
    problem = CtcProblem(label_logits, labels, options, True, need_grad)
    out = primitive.empty_ctc_results(problem)
    products.backend.ctc_forward(problem, out)
    if given.target_lengths.is_cuda:
        load_for_capture(products.backend, problem, given.targets.shape[-1], shape[2])
    return Lattice(out.frames, out.scale, found.columns, label_logits, out.posterior), out


def lattice_shapes(layer: Layer, o: CtcOptions, need_grad: bool) -> tuple[Lattice, Tensor]:
    """With the loss."""
    batch, time, classes = _logits_shape(layer)
    width, real = primitive.max_columns(time, classes, o.longest), result_dtype(layer.input)
    label_logits = layer.input.new_empty(batch, time, width, dtype=real)
    unused: Any = None
    out = primitive.empty_ctc_results(CtcProblem(label_logits, unused, o, True, need_grad))
    return Lattice(out.frames, out.scale, out.columns, label_logits, out.posterior), out.loss


def live_frames(lattice: Lattice, upstream: Tensor | None = None) -> Tensor | None:
    """`(B, T)`: which frames count, or None where it is cheap to see that all do."""
    frames = lattice.frames if upstream is None else lattice.frames * upstream.bool()
    time = lattice.label_logits.shape[1]
    if frames.is_cpu and min(frames.tolist(), default=time) == time:
        return None
    return counts(frames, time)


def run_chunks(
    layer: OutputLayer,
    lattice: Lattice,
    mode: str,
    upstream: Tensor | None,
    found: CtcResults | None = None,
    visit: Any = None,
) -> None:
    """Rewrites each chunk, and hands it to `visit`, or else backpropagates it. It completes the
    loss that the lattice has `found`, if that is given."""
    rows, stats = layer.row_numbers(), None if found is None else found.stats
    excess = None if stats is None else stats.new_zeros(*stats.shape[:2])
    for chunk in layer.chunks():
        p = CtcChunk(chunk.logits, mode, part(rows, chunk.span), lattice, upstream, stats, excess)
        layer.products.backend.ctc_chunk(p)
        (visit or layer.backpropagate)(chunk)
    if found is not None and excess is not None:
        found.loss.add_(excess.sum(1) if found.loss.dim() else excess.sum())
