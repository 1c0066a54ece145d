"""`self_conditioned_ctc`. head.py says how its loss is found."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._core.checks import require_floats
from fastctc._core.entry import entry
from fastctc._core.examples import Maker
from fastctc._core.op import Arguments, Needs, Tensors
from fastctc._core.routes import Call, register
from fastctc._linear.accumulator import Accumulator
from fastctc._linear.arguments import NO_GRADIENTS, Layer, check_bias
from fastctc._linear.head import Head, gradient_dtypes
from fastctc._linear.memory import part
from fastctc._linear.products import Products
from fastctc._linear.rows import TensorRows
from fastctc._linear.selection import ALL_ROWS, Selection
from fastctc._ops.ctc import head
from fastctc._ops.ctc.ctc_loss import plain_ctc_loss
from fastctc._ops.ctc.frames import select_frames
from fastctc._ops.ctc.head import FrameLayer, Options
from fastctc._ops.ctc.labels import Lengths, as_labels
from fastctc._primitives import result_dtype
from fastctc._primitives.chunks import Lattice
from fastctc._primitives.lattice import CtcLabels, CtcOptions

# For inference.
_NO_LABELS = CtcLabels._make([None] * len(CtcLabels._fields))
_NO_OPTIONS = CtcOptions(blank=0, longest=0, reduction="none", zero_infinity=False)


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
) -> Call:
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
    if cond_bias is not None:
        require_floats("cond_bias", cond_bias)
    dtypes = head.check_hidden(layer, cond_weight=cond_weight, cond_bias=cond_bias)
    if cond_weight.dim() != 2 or cond_weight.shape[1] != linear_weight.shape[0]:
        raise ValueError(
            f"cond_weight must have shape (D_out, {linear_weight.shape[0]}), with one column a "
            f"class, not {tuple(cond_weight.shape)}"
        )
    check_bias("cond_bias", cond_bias, cond_weight)
    if targets is None:
        inputs = Inputs(layer, cond_weight, cond_bias, _NO_LABELS)
        return _ROUTES.call_with(inputs, Options(dtypes, _NO_OPTIONS))
    labels, ctc = as_labels(
        hidden,
        head.logits_shape(layer),
        head.NAMES,
        targets,
        input_lengths,
        target_lengths,
        blank,
        reduction,
        zero_infinity,
        sample_weight,
        normalizer,
    )
    return _ROUTES.call_with(Inputs(layer, cond_weight, cond_bias, labels), Options(dtypes, ctc))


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


class Saved(NamedTuple):
    """The differentiable tensors, and a `Lattice`."""

    input: Tensor
    linear_weight: Tensor
    linear_bias: Tensor | None
    cond_weight: Tensor
    cond_bias: Tensor | None
    frames: Tensor
    scale: Tensor
    columns: Tensor
    label_logits: Tensor
    stats: Tensor
    posterior: Tensor | None
    kept_logits: Tensor | None


class _Needs(NamedTuple):
    """Which gradients are formed."""

    hidden: bool
    linear_weight: bool
    linear_bias: bool
    cond_weight: bool
    cond_bias: bool

    def of_layer(self) -> bool:
        return self.hidden or self.linear_weight or self.linear_bias


class SelfConditionedCtcOp(Head[Inputs, Options, Saved]):
    function_name = "SelfConditionedCTCFunction"
    inputs_type = Inputs
    options_type = Options
    saved_type = Saved
    shortcuts = ("kept_logits",)
    differentiable = _Needs._fields
    results = 2
    repeats = True
    sizes = head.EXAMPLE_SIZES

    def example(self, make: Maker, *sizes: int) -> Arguments:
        _, _, width, classes, _ = sizes
        conditioning = dict(cond_weight=make.normal(width, classes), cond_bias=make.normal(width))
        return head.example_head(make, *sizes) | conditioning

    def differentiable_tensors(self, inputs: Inputs) -> Tensors:
        return *inputs.layer, inputs.cond_weight, inputs.cond_bias

    def operand_dtype(self, options: Options) -> torch.dtype:
        return options.dtypes.operand_dtype

    def compute_results(
        self, products: Products, inputs: Inputs, options: Options, needs: Needs
    ) -> tuple[Tensors, Saved]:
        given, cond_weight, cond_bias, labels = inputs
        loss = None
        if _has_targets(labels):
            trains = _Needs(*needs).of_layer()
            lattice, loss = head.run_lattice(products, given, labels, options.ctc, trains)
        else:
            lattice = _no_lattice(given.input)
        conditioning = _empty_conditioning(inputs, options)
        matrix = products.matrix(cond_weight, transposed=True)

        layer = FrameLayer(products, given, NO_GRADIENTS, ALL_ROWS, lattice, loss)
        kept = None
        for chunk in layer.chunks():
            kept = layer.copy_to_keep(chunk) if any(needs) else None
            layer.rewrite(chunk, "softmax")
            out = part(conditioning.flatten(0, 1), chunk.span)
            _condition(products, chunk.logits, matrix, cond_bias, out)
        layer.complete_loss()
        return (loss, conditioning), Saved._make([*given, cond_weight, cond_bias, *lattice, kept])

    def compute_gradients(
        self,
        products: Products,
        saved: Saved,
        options: Options,
        needs: Needs,
        upstream: Sequence[Tensor | None],
    ) -> Tensors:
        of_loss, of_conditioning = upstream
        needs = _needs_in_backward(needs, of_conditioning)
        bias_gradient = None
        if needs.cond_bias and of_conditioning is not None and saved.cond_bias is not None:
            bias_gradient = _sum_over_frames(products, of_conditioning, saved.cond_bias.dtype)
        if not (needs.of_layer() or needs.cond_weight):
            return *NO_GRADIENTS, None, bias_gradient

        lattice = head.saved_lattice(saved)
        if of_loss is None:
            of_loss = lattice.scale.new_zeros(())
        given = Layer(saved.input, saved.linear_weight, saved.linear_bias)
        dtypes = gradient_dtypes(given, needs)
        selection = select_frames(
            products,
            given,
            dtypes,
            lattice,
            may_wait=False,
            upstream=of_loss,
            other_upstream=of_conditioning,
        )
        layer = FrameLayer(products, given, dtypes, selection, lattice, kept=saved.kept_logits)
        if of_conditioning is None:
            layer.run("gradient", of_loss)
            return *layer.output.gradients(), None, None

        upstream_rows = TensorRows(products, of_conditioning, Selection(selection.picked))
        weight_sum = _through_conditioning(layer, saved.cond_weight, of_loss, upstream_rows, needs)
        layer_gradients = layer.output.gradients()
        weight_gradient = None if weight_sum is None else weight_sum.result()
        return *layer_gradients, weight_gradient, bias_gradient

    def forward_shapes(
        self, inputs: Inputs, options: Options, needs: Needs
    ) -> tuple[Tensors, Saved]:
        given, cond_weight, cond_bias, labels = inputs
        loss = None
        if _has_targets(labels):
            trains = _Needs(*needs).of_layer()
            lattice, loss = head.lattice_shapes(given, labels, options.ctc, trains)
        else:
            lattice = _no_lattice(given.input)
        conditioning = _empty_conditioning(inputs, options)
        return (loss, conditioning), Saved._make([*given, cond_weight, cond_bias, *lattice, None])

    def backward_shapes(
        self, saved: Saved, options: Options, needs: Needs, upstream: Sequence[Tensor]
    ) -> Tensors:
        needs = _needs_in_backward(needs, upstream[1])
        return super().backward_shapes(saved, options, needs, upstream)


_ROUTES = register(SelfConditionedCtcOp(self_conditioned_ctc, plain_self_conditioned_ctc))


def _condition(
    products: Products, softmax: Tensor, matrix: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    """`out = softmax @ matrix + bias`, rounded only once."""
    projected = products.project_back(softmax, matrix, out)
    if bias is not None:
        torch.add(projected, products.operand(bias), out=out)
    elif projected is not out:
        out.copy_(projected)


def _through_conditioning(
    layer: FrameLayer,
    cond_weight: Tensor,
    of_loss: Tensor,
    of_conditioning: TensorRows,
    needs: _Needs,
) -> Accumulator | None:
    """The chunk loop of backward where the conditioning was used. It leaves the layer's gradients
    in `layer`, and returns that of `cond_weight`."""
    output = layer.output
    products = output.products
    weight_sum = None
    if needs.cond_weight:
        weight_sum = Accumulator(products, cond_weight, cond_weight.dtype, output.plan.chunks)
    matrix = products.matrix(cond_weight, transposed=True)
    room = output.empty_chunk() if needs.of_layer() else None

    for chunk in layer.chunks():
        upstream = of_conditioning.produce(chunk.span)
        if room is None:
            layer.rewrite(chunk, "softmax", of_loss)
        else:
            # It is the gradient by the softmax, and the kernel makes it that by the logits.
            gradient = room if output.plan.chunks == 1 else room[: upstream.shape[0]]
            products.project(upstream, matrix, None, gradient)
            layer.rewrite(chunk, "feedback", of_loss, gradient)
        if weight_sum is not None:
            weight_sum.add(upstream.t(), chunk.logits)
        if room is not None:
            # This frees a lone chunk's softmax before the weight's gradient takes its memory.
            chunk = chunk._replace(logits=gradient)
            output.backpropagate(chunk)
    return weight_sum


def _needs_in_backward(needs: Needs, of_conditioning: Tensor | None) -> _Needs:
    """If the conditioning was not used, its parameters get no gradients."""
    asked = _Needs(*needs)
    if of_conditioning is None:
        return asked._replace(cond_weight=False, cond_bias=False)
    return asked


def _sum_over_frames(products: Products, gradient: Tensor, dtype: torch.dtype) -> Tensor:
    sum_dtype = dtype if dtype is gradient.dtype else products.sum_dtype
    return gradient.sum((0, 1), dtype=sum_dtype).to(dtype)


def _has_targets(labels: CtcLabels) -> bool:
    return isinstance(labels.targets, Tensor)


def _no_lattice(hidden: Tensor) -> Lattice:
    """One in which no frame counts."""
    batch, time, _ = hidden.shape
    dtype = result_dtype(hidden)
    return Lattice(
        frames=hidden.new_zeros(batch, dtype=torch.int32),
        scale=hidden.new_zeros(batch, dtype=dtype),
        columns=hidden.new_empty(batch, 0, dtype=torch.int32),
        label_logits=hidden.new_empty(batch, time, 0, dtype=dtype),
        stats=hidden.new_empty(batch, time, 0, dtype=dtype),
        posterior=hidden.new_empty(batch, time, 0, dtype=dtype),
    )


def _empty_conditioning(inputs: Inputs, options: Options) -> Tensor:
    hidden = inputs.layer.input
    batch, time, _ = hidden.shape
    width = inputs.cond_weight.shape[0]
    return hidden.new_empty(batch, time, width, dtype=options.dtypes.operand_dtype)
