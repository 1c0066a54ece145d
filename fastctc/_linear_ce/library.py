"""The `torch.library` ops of `linear_cross_entropy`, which run the chunks.

They are opaque to torch.compile, and private: `LinearCrossEntropyFunction` checks their shapes.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastctc._ce.arguments import Tokens
from fastctc._ce.library import OPTIONS_SCHEMA, TOKENS_SCHEMA
from fastctc._ce.tokens import (
    check_labels,
    counting,
    divided,
    flat_on,
    refuse_meta_tokens,
    sum_of_weights,
)
from fastctc._devices import to_device
from fastctc._library import define, without_autocast
from fastctc._linear.early import chunk_unit, early_dtypes, empty_unit, largest_size
from fastctc._linear.layer import OutputLayer, empty_gradients, own_dtypes
from fastctc._linear.products import Products
from fastctc.backends import resolve
from fastctc.backends.heads import TokenGradient, TokenOptions, TokenProblem, TokenResults
from fastctc.backends.interface import Backend, empty_token_results, result_dtype


def _run(
    backend: Backend,
    layer: OutputLayer,
    tokens: Tokens,
    live: Tensor,
    options: TokenOptions,
    upstream: Tensor | None,
    divisor: Tensor | None,
) -> Tensor:
    """The losses of `layer.rows`. With `upstream`, () or (N,), it backpropagates them too."""
    rows, weight = layer.rows, tokens.class_weight
    # Graph capture needs the mask. Without it here, a warm-up would compile another Triton kernel.
    by_row = [tokens.target, live, tokens.token_weight, upstream]
    if layer.skips:
        by_row = [t if t is None or t.dim() == 0 else t.index_select(0, rows) for t in by_row]
    results = empty_token_results(rows.new_empty(1, len(rows), 0, dtype=layer.products.real))
    for chunk in layer.chunks():
        x, out = chunk.logits[None], TokenResults(*(field[chunk.span] for field in results))
        target, mask, token_weight, factor = (
            t if t is None or t.dim() == 0 else t[chunk.span] for t in by_row
        )
        assert target is not None
        problem = TokenProblem(x, target, mask, token_weight, weight, tokens.ignore_index, options)
        backend.token_loss(problem, out)
        if factor is not None:
            smoothed = weight if options.smoothing else None
            backend.token_gradient(
                TokenGradient(x, x, out.labels, out.terms, smoothed, factor, divisor, options)
            )
            layer.backpropagate(chunk)
    return results.loss


def _largest_gradient(
    parameters: Sequence[Any], tokens: Tokens, live: Tensor, options: TokenOptions
) -> Tensor:
    """A bound on the derivative of a token's loss by a logit; csrc/token.h has the formula."""
    hidden, weight, bias = parameters
    bound = live.new_ones((), dtype=torch.float32)
    if tokens.class_weight is not None:
        bound = largest_size(tokens.class_weight)
    if options.z_loss:
        logit: Tensor | float = options.softcap
        if not options.softcap:  # Cauchy-Schwarz
            lengths = [
                torch.linalg.vector_norm(t, dim=-1, dtype=torch.float32) for t in (hidden, weight)
            ]
            logit = largest_size(lengths[0].flatten().where(live, 0)) * largest_size(lengths[1])
            logit = abs(options.scale) * (logit if bias is None else logit + largest_size(bias))
        bound = bound + 2 * options.z_loss * (logit + math.log(len(weight)))
    if tokens.token_weight is not None:
        bound = bound * largest_size(tokens.token_weight.where(live, 0))
    return bound * abs(options.scale)


@without_autocast
def _forward(
    requested_backend: str,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    needs: list[bool],
    normalizer: Tensor | None,
    reduction: str,
    *fields: Any,
) -> tuple[Tensor, ...]:
    """Returns the loss, and for `finish` a unit and the three early gradients of `needs`."""
    tokens, options = Tokens._make(fields[:5]), TokenOptions._make(fields[5:])
    backend, products = (
        resolve(requested_backend, hidden.device, dtype),
        Products(hidden.device, dtype),
    )
    check_labels(tokens, len(weight), "linear_weight")
    tokens = flat_on(hidden.device, tokens)
    live = counting(tokens)
    divisor = to_device("normalizer", normalizer, hidden.device)
    if divisor is None and reduction == "mean":
        divisor = sum_of_weights(tokens, live, products.real)
    if divisor is not None:
        live.logical_and_(divisor)

    def largest() -> Tensor:
        bound = _largest_gradient((hidden, weight, bias), tokens, live, options)
        return bound if divisor is None else bound / divisor

    unit = chunk_unit(products, hidden, largest if any(needs) else None)
    dtypes = early_dtypes(hidden, weight, dtype, needs)
    layer = OutputLayer(products, hidden, weight, bias, dtypes, live)
    upstream = None if not any(needs) else unit if unit.numel() else unit.new_ones(())
    losses = _run(backend, layer, tokens, live, options, upstream, divisor)
    if reduction == "none":
        loss = losses.new_zeros(hidden.shape[:-1])
        loss.view(-1).index_copy_(0, layer.rows, losses)
    else:
        loss = divided(losses.sum(), divisor)
    return loss, unit, *layer.gradients()


def _forward_shapes(
    _: str,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    needs: list[bool],
    normalizer: Tensor | None,
    reduction: str,
    *fields: Any,
) -> tuple[Tensor, ...]:
    refuse_meta_tokens(Tokens._make(fields[:5]), normalizer, hidden)
    shape = hidden.shape[:-1] if reduction == "none" else ()
    loss = hidden.new_empty(shape, dtype=result_dtype(hidden))
    dtypes = early_dtypes(hidden, weight, dtype, needs)
    return loss, empty_unit(hidden, dtype), *empty_gradients((hidden, weight, bias), dtypes, hidden)


@without_autocast
def _backward(
    requested_backend: str,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    needs: list[bool],
    upstream: Tensor,
    *fields: Any,
) -> tuple[Tensor, ...]:
    """For the reduction "none": computes the logits again, now that the factors are known."""
    tokens = flat_on(hidden.device, Tokens._make(fields[:5]))
    upstream = upstream.reshape(-1)
    live = counting(tokens).logical_and_(upstream)
    dtypes = own_dtypes((hidden, weight, bias), needs)
    layer = OutputLayer(Products(hidden.device, dtype), hidden, weight, bias, dtypes, live)
    backend = resolve(requested_backend, hidden.device, dtype)
    _run(backend, layer, tokens, live, TokenOptions._make(fields[5:]), upstream, None)
    return layer.gradients()


def _backward_shapes(
    _: str, hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: Any, needs: Any, *rest: Any
) -> tuple[Tensor, ...]:
    parameters = (hidden, weight, bias)
    return empty_gradients(parameters, own_dtypes(parameters, needs), hidden)


_LAYER = "str backend, Tensor hidden, Tensor weight, Tensor? bias, ScalarType dtype, bool[] needs"
linear_ce_forward = define(
    f"_linear_ce_forward({_LAYER}, Tensor? normalizer, str reduction, {TOKENS_SCHEMA},"
    f" {OPTIONS_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _forward,
    _forward_shapes,
)
linear_ce_backward = define(
    f"_linear_ce_backward({_LAYER}, Tensor upstream, {TOKENS_SCHEMA}, {OPTIONS_SCHEMA})"
    " -> (Tensor, Tensor, Tensor)",
    _backward,
    _backward_shapes,
)
