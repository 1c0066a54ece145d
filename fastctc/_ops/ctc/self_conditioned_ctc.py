"""`self_conditioned_ctc`. ctc_head.py says how its loss is found."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._core.checks import require_floats
from fastctc._core.op import Maker, Needs, Tensors, entry
from fastctc._linear.arguments import Layer, check_bias
from fastctc._linear.head import Head, own_dtypes
from fastctc._linear.layer import NO_GRADIENTS, Chunk, OutputLayer, Rows
from fastctc._linear.products import Accumulator, Products, part
from fastctc._ops.ctc import head as ctc_head
from fastctc._ops.ctc.ctc_loss import plain_ctc_loss
from fastctc._ops.ctc.head import Options, Saved, frame_rows, run_chunks, run_lattice
from fastctc._ops.ctc.labels import Lengths
from fastctc._primitives import result_dtype
from fastctc._primitives.chunks import CtcChunk, Lattice
from fastctc._primitives.lattice import CtcLabels, CtcOptions

_NO_TARGETS = CtcLabels._make([None] * len(CtcLabels._fields)), CtcOptions(0, 0, "none", False)


@entry(tuple[Tensor | None, Tensor])
def self_conditioned_ctc(
    hidden: Tensor,
    linear_weight: Tensor,
    cond_weight: Tensor,
    targets: Tensor | None,
    input_lengths: Lengths | None,
    target_lengths: Lengths | None,
    *,
    linear_bias: Tensor | None = None,
    cond_bias: Tensor | None = None,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    sample_weight: Tensor | None = None,
    normalizer: Tensor | float | None = None,
) -> Any:
    """`linear_ctc_loss(...), F.linear(logits.softmax(-1), cond_weight, cond_bias)` for
    `logits = F.linear(hidden, linear_weight, linear_bias)`, which are not kept for backward.

    Args:
        cond_weight: `(D_out, V)`.
        targets: None for inference: the loss is then None, and the lengths are not used.
        cond_bias: `(D_out,)`.

    `linear_ctc_loss` describes the other arguments.

    Returns:
        The loss, and the `(B, T, D_out)` conditioning, which covers padding frames too.
    """
    layer = Layer(hidden, linear_weight, linear_bias)
    require_floats("cond_weight", cond_weight)
    bias = None if cond_bias is None else require_floats("cond_bias", cond_bias)
    dtypes = ctc_head.check_hidden(layer, cond_weight=cond_weight, cond_bias=bias)
    if cond_weight.dim() != 2 or cond_weight.shape[1] != linear_weight.shape[0]:
        raise ValueError(
            f"cond_weight must have shape (D_out, {linear_weight.shape[0]}), with one column a "
            f"class, not {tuple(cond_weight.shape)}"
        )
    check_bias("cond_bias", cond_bias, cond_weight)
    labels, ctc = _NO_TARGETS
    if targets is not None:
        given = (targets, input_lengths, target_lengths, sample_weight, normalizer)
        labels, ctc = ctc_head.check_labels(layer, given, blank, reduction, zero_infinity)
    return Inputs(layer, cond_weight, cond_bias, labels), Options(dtypes, ctc)


def plain_self_conditioned_ctc(
    hidden: Tensor,
    linear_weight: Tensor,
    cond_weight: Tensor,
    *labels: Any,
    linear_bias: Tensor | None = None,
    cond_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    logits = F.linear(hidden, linear_weight, linear_bias)  # once, where ESPnet projects twice
    loss = plain_ctc_loss(logits, *labels, from_logits=True, batch_first=True, **options)
    return loss, F.linear(logits.softmax(-1), cond_weight, cond_bias)


class Inputs(NamedTuple):
    layer: Layer
    cond_weight: Tensor
    cond_bias: Tensor | None
    labels: CtcLabels  # all None for inference


def _no_lattice(x: Tensor) -> Lattice:
    """In which no frame counts."""
    batch, time, _ = x.shape
    frames, scale = (x.new_zeros(batch, dtype=dtype) for dtype in (torch.int32, result_dtype(x)))
    label_logits, stats, posterior = (scale.new_empty(batch, time, 0) for _ in range(3))
    return Lattice(frames, scale, frames.new_empty(batch, 0), label_logits, stats, posterior)


def _empty_conditioning(t: Inputs, o: Options) -> Tensor:
    (batch, time, _), width = t.layer.input.shape, t.cond_weight.shape[0]
    return t.layer.input.new_empty(batch, time, width, dtype=o.dtypes.operand_dtype)


def _needed(needs: Needs, cond_upstream: Tensor | None) -> tuple[bool, bool, bool]:
    """Any of the layer's gradients, that of cond_weight, and that of cond_bias."""
    (*of_layer, of_weight, of_bias), used = needs, cond_upstream is not None
    return any(of_layer), of_weight and used, of_bias and used


def _through_conditioning(
    layer: OutputLayer,
    lattice: Lattice,
    cond_weight: Tensor,
    upstream: Any,
    cond_total: Accumulator | None,
    into_layer: bool,
) -> None:
    of_loss, of_conditioning = upstream[0], upstream[1].flatten(0, 1)
    matrix = layer.products.matrix(cond_weight, transposed=True)
    room = layer.empty_chunk() if into_layer else None
    for chunk in layer.chunks():
        rows = layer.gather(of_conditioning, chunk.span)
        numbers = layer.row_numbers(chunk.span)
        problem = CtcChunk(chunk.logits, "softmax", numbers, layer.deferred_bias, lattice, of_loss)
        if room is not None:
            feedback = room if layer.chunk_count == 1 else room[: rows.shape[0]]
            layer.products.widen(rows, matrix, None, feedback)
            scratch = lattice.scale.new_empty(rows.shape[0], lattice.columns.shape[1])
            problem = problem._replace(mode="feedback", feedback=feedback, scratch=scratch)
        layer.products.backend.ctc_chunk(problem)
        if cond_total is not None:
            cond_total.add(rows.t(), chunk.logits)
        if room is not None:
            del problem  # with the next line, frees a lone chunk before the next gradient
            chunk = Chunk(chunk.span, chunk.x, feedback)
            layer.backpropagate(chunk)


class _Op(
    Head, of=self_conditioned_ctc, plain=plain_self_conditioned_ctc, named="SelfConditionedCTC"
):
    types, results, repeats = (Inputs, Options, Saved), 2, True
    differentiable = ("hidden", "linear_weight", "linear_bias", "cond_weight", "cond_bias")
    sizes = (dict(B=2, T=7, D=4, V=29, L=2), dict(B=4, T=200, D=128, V=5002, L=50))

    def example(self, make: Maker, *sizes: int) -> Any:
        _, _, width, classes, _ = sizes
        conditioning = dict(cond_weight=make.normal(width, classes), cond_bias=make.normal(width))
        return ctc_head.example_head(make, *sizes) | conditioning

    def is_early(self, o: Options) -> bool:
        return False

    def late(self, products: Products, t: Inputs, o: Options, needs: Needs) -> Any:
        if not isinstance(t.labels.targets, Tensor):
            lattice, found = _no_lattice(t.layer.input), None
        else:
            need_grad, _, _ = _needed(needs, None)
            lattice, found = run_lattice(products, t.layer, t.labels, o.ctc, need_grad)
        conditioning = _empty_conditioning(t, o)
        matrix = products.matrix(t.cond_weight, transposed=True)

        def project(chunk: Chunk) -> None:
            out = part(conditioning.flatten(0, 1), chunk.span)
            rows = products.narrow(chunk.logits, matrix, out)
            if t.cond_bias is not None:
                torch.add(rows, products.operand(t.cond_bias), out=out)
            elif rows is not out:
                out.copy_(rows)

        layer = OutputLayer(products, t.layer, NO_GRADIENTS, Rows(), defer_bias=True)
        run_chunks(layer, lattice, "softmax", None, found, project)
        saved = Saved(*t.layer, None, *lattice, None, t.cond_weight, t.cond_bias)
        return (None if found is None else found.loss, conditioning), saved

    def late_shapes(self, t: Inputs, o: Options, needs: Needs) -> Any:
        lattice, loss = _no_lattice(t.layer.input), None
        if isinstance(t.labels.targets, Tensor):
            lattice, loss = ctc_head.lattice_shapes(t.layer, o.ctc, _needed(needs, None)[0])
        saved = Saved(*t.layer, None, *lattice, None, t.cond_weight, t.cond_bias)
        return (loss, _empty_conditioning(t, o)), saved

    def recompute(self, products: Products, s: Any, o: Options, needs: Needs, upstream: Any) -> Any:
        (of_loss, of_conditioning), lattice = upstream, s.lattice()
        into_layer, into_weight, into_bias = _needed(needs, of_conditioning)
        bias_grad = None
        if into_bias:
            dtype = s.cond_bias.dtype
            summed_as = dtype if dtype is of_conditioning.dtype else products.real
            bias_grad = of_conditioning.sum((0, 1), dtype=summed_as).to(dtype)
        if not (into_layer or into_weight):
            return [*NO_GRADIENTS, None, bias_grad]
        of_loss = lattice.scale.new_zeros(()) if of_loss is None else of_loss
        rows = frame_rows(products.backend, lattice, of_loss, of_conditioning, may_wait=False)
        layer = OutputLayer(products, s.layer(), own_dtypes(o.dtypes, needs), rows, defer_bias=True)
        if of_conditioning is None:
            run_chunks(layer, lattice, "gradient", of_loss)
            return [*layer.gradients(), None, None]
        weight, terms = s.cond_weight, layer.chunk_count
        total = Accumulator(products, weight, weight.dtype, terms) if into_weight else None
        _through_conditioning(layer, lattice, weight, (of_loss, of_conditioning), total, into_layer)
        return [*layer.gradients(), None if total is None else total.result(), bias_grad]

    def backward_shapes(self, s: Any, o: Options, needs: Needs, upstream: Any) -> Tensors:
        pairs = zip((s.cond_weight, s.cond_bias), _needed(needs, upstream[1])[1:], strict=True)
        more = [x.new_empty(x.shape) if need else None for x, need in pairs]
        return [*super().backward_shapes(s, o, needs, upstream), *more]
