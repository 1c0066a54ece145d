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
from fastctc._linear.layer import OutputLayer, Rows, rows_where
from fastctc._linear.products import Products
from fastctc._ops.ctc.label_values import check_values, labels_on, load_for_capture
from fastctc._ops.ctc.labels import MAX_TARGET_LENGTH, Names, as_labels, example_labels
from fastctc._primitives import contiguous, frame_mask, result_dtype
from fastctc._primitives import lattice as primitive
from fastctc._primitives.chunks import CtcChunk, Lattice
from fastctc._primitives.lattice import (
    ColumnsProblem,
    CtcLabels,
    CtcOptions,
    CtcProblem,
    CtcResults,
)
from fastctc._torch.devices import is_capturing, to_device
from fastctc.backends.base import Backend

_NAMES = Names("hidden", "linear_weight", "B comes first")


class Options(NamedTuple):
    dtypes: Dtypes
    ctc: CtcOptions


class Saved(NamedTuple):
    """What `Head` asks for, a `Lattice`, what `host_lengths` gave, and the conditioning's layer."""

    input: Tensor
    linear_weight: Tensor
    linear_bias: Tensor | None
    unit: Tensor | None
    frames: Tensor | None = None
    scale: Tensor | None = None
    columns: Tensor | None = None
    label_logits: Tensor | None = None
    stats: Tensor | None = None
    posterior: Tensor | None = None
    host_lengths: Tensor | None = None
    cond_weight: Tensor | None = None
    cond_bias: Tensor | None = None

    def layer(self) -> Layer:
        return Layer(self.input, self.linear_weight, self.linear_bias)

    def lattice(self) -> Lattice:
        return Lattice._make(map(contiguous, self[4:10]))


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
    products: Products, layer: Layer, given: CtcLabels, o: CtcOptions, need_grad: bool
) -> tuple[Lattice, CtcResults]:
    (x, weight, bias), shape = layer, _logits_shape(layer)
    labels = labels_on(x.device, given)
    if o.longest == MAX_TARGET_LENGTH:  # refuse a longer one before allocating for it
        check_values(given, x, shape, _NAMES)
    columns = ColumnsProblem(shape, labels, o)
    found, valid = products.backend.label_columns(columns, weight, bias, products.dtype)
    if not valid:
        check_values(given, x, shape, _NAMES)

    a, b = map(products.zero_padded, map(products.operand, (x, found.weight)))
    label_logits = torch.baddbmm(products.operand(found.offsets), a, b.mT)
    label_logits = label_logits if products.working is products.real else label_logits.float()
    labels = labels._replace(targets=found.targets, target_lengths=found.sizes)
    options = CtcOptions(0, o.longest, o.reduction, o.zero_infinity)
    problem = CtcProblem(label_logits, labels, options, True, need_grad)
    out = primitive.empty_ctc_results(problem)
    products.backend.ctc_forward(problem, out)
    if given.target_lengths.is_cuda:
        load_for_capture(products.backend, problem, given.targets.shape[-1], shape[2])
    return _lattice(out, found.columns, label_logits), out


def lattice_shapes(layer: Layer, o: CtcOptions, need_grad: bool) -> tuple[Lattice, Tensor]:
    """With the loss."""
    batch, time, classes = _logits_shape(layer)
    width, real = primitive.max_columns(time, classes, o.longest), result_dtype(layer.input)
    label_logits = layer.input.new_empty(batch, time, width, dtype=real)
    unused: Any = None
    out = primitive.empty_ctc_results(CtcProblem(label_logits, unused, o, True, need_grad))
    return _lattice(out, out.columns, label_logits), out.loss


def _lattice(out: Any, columns: Tensor, label_logits: Tensor) -> Lattice:
    return Lattice(out.frames, out.scale, columns, label_logits, out.stats, out.posterior)


def host_lengths(x: Tensor, labels: CtcLabels) -> Tensor | None:
    """The input lengths, if the host has them while `x` is elsewhere."""
    return labels.input_lengths if labels.input_lengths.is_cpu and not x.is_cpu else None


def frame_rows(
    backend: Backend,
    lattice: Lattice,
    upstream: Tensor | None = None,
    fed: Tensor | None = None,
    lengths: Tensor | None = None,
    only_padding: bool = False,
    *,
    may_wait: bool,
) -> Rows:
    """The frames that get a gradient: those that count, and those that are `fed` one.

    `lengths` on the host say which to skip, without a wait. The other dead frames are then zeroed,
    unless there is `only_padding`. Without lengths all are skipped, or zeroed unless it `may_wait`.
    """
    frames, (batch, time, _) = lattice.frames, lattice.label_logits.shape
    if frames.is_cpu:
        counting = frames if upstream is None else frames * upstream.bool()
        if min(counting.tolist(), default=time) == time:
            return Rows()
    picked, known = None, lengths is not None and not is_capturing(frames.device)
    if known and lengths is not None and min(lengths.tolist(), default=time) < time:
        picked = to_device(
            "rows", frame_mask(lengths, time).flatten().nonzero()[:, 0], frames.device
        )
    if known and only_padding:
        return Rows(picked)
    backend.dead_frames(
        frames, upstream, fed, dead := frames.new_empty(batch, time, dtype=torch.bool)
    )
    if frames.is_cpu or (may_wait and not known):
        return rows_where(~dead, may_wait)
    dead = dead.view(-1, 1)
    return Rows(picked, dead if picked is None else dead.index_select(0, picked))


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
    excess, scale = None, lattice.scale
    if found is not None:
        excess = (scale.new_empty if layer.picked is None else scale.new_zeros)(
            lattice.stats.shape[:2]
        )
    for chunk in layer.chunks():
        rows = (layer.row_numbers(chunk.span), layer.deferred_bias)
        layer.products.backend.ctc_chunk(
            CtcChunk(chunk.logits, mode, *rows, lattice, upstream, excess)
        )
        (visit or layer.backpropagate)(chunk)
    if found is not None and excess is not None:
        found.loss.add_(excess.sum(1) if found.loss.dim() else excess.sum())
