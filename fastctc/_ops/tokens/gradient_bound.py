"""How large the gradient by a head's logits can be. In float16 it is scaled by that."""

import math

import torch
from torch import Tensor

from fastctc._linear.arguments import Layer
from fastctc._linear.loss_head import largest_size
from fastctc._primitives.tokens import TokenOptions, Tokens
from fastctc.backends.base import Backend


def largest_gradient(
    backend: Backend, layer: Layer, tokens: Tokens, options: TokenOptions, divisor: Tensor | None
) -> Tensor:
    """Of cross-entropy, whose derivative is in csrc/shared/tokens/arithmetic.h."""
    class_weight = layer.input.new_ones(1).float() if tokens.weight is None else tokens.weight
    bound = largest_size(class_weight)
    if options.z_loss:
        largest_logit = options.softcap or _largest_logit(layer, tokens, options)
        classes = backend.class_range(len(layer.linear_weight)).total
        bound = bound + 2 * options.z_loss * (largest_logit + math.log(classes))
    if tokens.token_weight is not None:
        bound = bound * largest_that_counts(tokens.token_weight, tokens)
    bound = backend.largest_of_shards(bound)
    return bound * abs(options.scale) / (1 if divisor is None else divisor)


def largest_that_counts(by_token: Tensor, tokens: Tokens) -> Tensor:
    return largest_size(by_token if tokens.mask is None else by_token.where(tokens.mask, 0))


def _largest_logit(layer: Layer, tokens: Tokens, options: TokenOptions) -> Tensor:
    """By the Cauchy-Schwarz inequality."""
    input_norms = torch.linalg.vector_norm(layer.input, dim=-1, dtype=torch.float32)
    weight_norms = torch.linalg.vector_norm(layer.linear_weight, dim=-1, dtype=torch.float32)
    bound = largest_that_counts(input_norms.flatten(), tokens) * largest_size(weight_norms)
    if layer.linear_bias is not None:
        bound = bound + largest_size(layer.linear_bias)
    return abs(options.scale) * bound
