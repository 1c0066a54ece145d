"""The passes of a soft loss on an output layer. A scalar loss takes three of the student's products
and one of the teacher's."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastctc._core.op import Needs, Tensors
from fastctc._linear.arguments import NO_GRADIENTS, Dtypes, GradientDtypes, Layer
from fastctc._linear.head import TrainsOneLayer, gradient_dtypes
from fastctc._linear.layer import output_layer
from fastctc._linear.loss_head import LossAndGradients, LossHead, gradient_scale_for
from fastctc._linear.plan import logits_bytes, plan_chunks
from fastctc._linear.products import Products
from fastctc._linear.selection import ALL_ROWS, select_for_kernel
from fastctc._ops.tokens.gradient_bound import largest_gradient, largest_that_counts
from fastctc._ops.tokens.picking import at, by_token, stats_at, tokens_at
from fastctc._ops.tokens.soft import rows as soft
from fastctc._ops.tokens.soft import teacher as teachers
from fastctc._ops.tokens.soft.arguments import SoftLoss
from fastctc._ops.tokens.soft.teacher import Teacher
from fastctc._ops.tokens.statistics import empty_stats, tensors_of
from fastctc._primitives import result_dtype
from fastctc._primitives.tokens import Tokens, TokenStats

# The reverse divergence's gradient grows with log(q / p). This leaves float16 room for 4,000.
_USUAL_LOG_RATIO = 64


class Inputs(NamedTuple):
    layer: Layer
    teacher: Teacher
    tokens: Tokens
    normalizer: Tensor | None


class Options(NamedTuple):
    dtypes: Dtypes
    teacher_dtype: torch.dtype  # that of its product's operands
    loss: SoftLoss


class Saved(NamedTuple):
    """A `Layer`, its `Teacher` and its `Tokens`. But a scalar loss saves only its three gradients,
    in the layer's place, and their scale: see `LossHead`."""

    input: Tensor
    linear_weight: Tensor
    linear_bias: Tensor | None
    gradient_scale: Tensor | None
    teacher_input: Tensor | None = None
    teacher_weight: Tensor | None = None
    teacher_bias: Tensor | None = None
    target: Tensor | None = None
    mask: Tensor | None = None
    token_weight: Tensor | None = None
    weight: Tensor | None = None


class _Passed(NamedTuple):
    """What the chunk loop gives."""

    results: list[Tensor]  # each token's loss, and any statistics
    gradients: Tensors


class SoftHead(TrainsOneLayer, LossHead[Inputs, Options, Saved]):
    inputs_type = Inputs
    options_type = Options
    saved_type = Saved
    differentiable = Layer._fields
    with_stats = False

    def is_scalar(self, options: Options) -> bool:
        return options.loss.reduction != "none"

    def compute_loss_and_gradients(
        self, products: Products, inputs: Inputs, options: Options, dtypes: GradientDtypes
    ) -> LossAndGradients:
        tokens, divisor = _count_tokens(products, inputs, options)
        factors = None
        gradient_scale = None
        if any(dtypes):
            factors = soft.factors(tokens, divisor, inputs.layer.input)
            gradient_scale = gradient_scale_for(
                products,
                inputs.layer.input,
                lambda: _largest_gradient(products, inputs, tokens, options.loss, divisor),
            )
            if gradient_scale is not None:
                factors *= gradient_scale
        passed = _run(products, inputs, tokens, options, dtypes, factors, self.with_stats)
        losses, *stats = passed.results
        loss = products.backend.total(losses.view(-1), divisor)
        return LossAndGradients([loss, *stats], passed.gradients, gradient_scale)

    def compute_results(
        self, products: Products, inputs: Inputs, options: Options, needs: Needs
    ) -> tuple[Tensors, Saved]:
        tokens, _ = _count_tokens(products, inputs, options)
        passed = _run(products, inputs, tokens, options, NO_GRADIENTS, None, self.with_stats)
        return passed.results, _save(inputs)

    def compute_gradients(
        self,
        products: Products,
        saved: Saved,
        options: Options,
        needs: Needs,
        upstream: Sequence[Tensor],
    ) -> Tensors:
        inputs = _restore(saved)
        tokens, _ = _count_tokens(products, inputs, options)
        by_loss = upstream[0].reshape(-1)
        factors = soft.factors(tokens, None, saved.input) * by_loss
        counts = tokens.counting(options.loss.ignore_index).logical_and_(by_loss)
        dtypes = gradient_dtypes(saved, needs)
        tokens = tokens._replace(mask=counts)
        return _run(products, inputs, tokens, options, dtypes, factors, with_stats=False).gradients

    def unreduced_shapes(
        self, inputs: Inputs, options: Options, needs: Needs
    ) -> tuple[Tensors, Saved]:
        input = inputs.layer.input
        losses = input.new_empty(input.shape[:-1], dtype=result_dtype(input))
        return (losses, *self.constant_shapes(inputs)), _save(inputs)


def _run(
    products: Products,
    inputs: Inputs,
    tokens: Tokens,
    options: Options,
    dtypes: GradientDtypes,
    factors: Tensor | None,
    with_stats: bool,
) -> _Passed:
    """The chunk loop. `tokens` have been counted, and `factors` are there if any gradient is."""
    backend = products.backend
    selection = ALL_ROWS
    if tokens.mask is not None:
        selection = select_for_kernel(products, inputs.layer, dtypes, tokens.mask)
    tokens = tokens_at(tokens, selection.picked)
    factors = at(factors, selection.picked)
    count = tokens.target.shape[0]

    teachers_products = Products(backend, tokens.target.device, options.teacher_dtype)
    classes = backend.class_range(inputs.layer.linear_weight.shape[0]).widest
    row_bytes = logits_bytes(products, classes)
    row_bytes += teachers.row_bytes(teachers_products, inputs.teacher, classes)
    plan = plan_chunks(count, row_bytes, tokens.target.is_cpu, layers=2)
    layer = output_layer(products, inputs.layer, dtypes, selection, plan)
    teachers_chunks = teachers.chunks(teachers_products, inputs.teacher, selection, plan)

    losses = tokens.target.new_empty(count, dtype=products.sum_dtype)
    stats = empty_stats(losses, count) if with_stats else None
    for chunk, teacher in zip(layer.chunks(), teachers_chunks, strict=False):
        own = tokens_at(tokens, chunk.span)
        x = chunk.logits[None]
        rows = soft.rows_of(backend, x, teacher[None], own.mask, own.weight, options.loss)
        found, scanned = soft.scan(backend, rows, own, options.loss, stats_at(stats, chunk.span))
        at(losses, chunk.span).copy_(found)
        if factors is not None:
            soft.write_gradient(backend, rows, scanned, at(factors, chunk.span), options.loss, x)
            layer.backpropagate(chunk)

    shape = inputs.tokens.target.shape
    results = by_token([losses, *tensors_of(stats)], selection.picked, shape)
    return _Passed(results, layer.gradients())


class SoftHeadWithStats(SoftHead):
    chosen_by = "return_stats"
    name_suffix = "_with_stats"
    with_stats = True
    constants = len(TokenStats._fields)

    def constant_shapes(self, inputs: Inputs) -> Tensors:
        return empty_stats(inputs.layer.input, *inputs.tokens.target.shape)

    def public_results(self, results: Tensors, options: Options) -> object:
        loss, log_probs, *others = results
        return loss, TokenStats._make([log_probs if options.loss.has_target else None, *others])


def _count_tokens(
    products: Products, inputs: Inputs, options: Options
) -> tuple[Tokens, Tensor | None]:
    layer, _, given, normalizer = inputs
    classes = layer.linear_weight.shape[0]
    return soft.count_tokens(
        products.backend, layer.input, given, normalizer, options.loss, classes, "linear_weight"
    )


def _largest_gradient(
    products: Products, inputs: Inputs, tokens: Tokens, loss: SoftLoss, divisor: Tensor | None
) -> Tensor:
    bound = largest_gradient(products.backend, inputs.layer, tokens, loss.logits, divisor)
    if loss.kind == "probabilities":  # which need not add up to 1
        target = inputs.teacher.teacher_input
        sizes = torch.linalg.vector_norm(target, 1, dim=-1, dtype=torch.float32).flatten()
        sizes = products.backend.sum_of_shards(sizes)
        return bound * largest_that_counts(sizes, tokens).clamp(min=1)
    by_logit = (_USUAL_LOG_RATIO if loss.kind == "reverse" else 1) / loss.temperature
    return bound * max(by_logit, loss.hard_weight)


def _save(inputs: Inputs) -> Saved:
    return Saved(*inputs.layer, None, *inputs.teacher, *inputs.tokens)


def _restore(saved: Saved) -> Inputs:
    assert saved.teacher_input is not None
    assert saved.target is not None
    return Inputs(
        Layer(saved.input, saved.linear_weight, saved.linear_bias),
        Teacher(saved.teacher_input, saved.teacher_weight, saved.teacher_bias),
        Tokens(saved.target, saved.mask, saved.token_weight, saved.weight),
        normalizer=None,
    )
