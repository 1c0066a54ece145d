"""A joiner's arithmetic: `dropout(activation(encoder + predictor))`, and its slope."""

import triton
import triton.language as tl

from fastctc._primitives import joiner as primitive
from fastctc._primitives.joiner import Joiner
from fastctc.kernels.common.row_math import exp, reciprocal, transform

_LEAKY_SLOPE = tl.constexpr(primitive.LEAKY_SLOPE)
VARYING = ["threshold", "time", "states"]


def as_arguments(joiner: Joiner) -> tuple[object, ...]:
    """A kernel's first arguments: the encoder, the predictor, the seed, dropout's threshold and
    scale, T, S and H."""
    encoder, predictor, _, seed, rule = joiner
    _, time, width = encoder.shape
    return encoder, predictor, seed, *rule, time, predictor.shape[1], width


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """NaN stays NaN."""
    if ACTIVATION == "relu":
        x = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif ACTIVATION == "leaky_relu":
        x = tl.maximum(x, x * _LEAKY_SLOPE)
    elif ACTIVATION == "tanh":
        x = transform(x, scale=1.0, softcap=1.0, SCALED=False, CAPPED=True)[0]
    elif ACTIVATION == "sigmoid":
        x = reciprocal(1 + exp(-x))
    return x


@triton.jit
def through_activation(x: tl.tensor, upstream: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The gradient by x, from that by `activated(x)`."""
    if ACTIVATION == "relu":
        upstream = tl.where(x <= 0, 0.0, upstream)
    elif ACTIVATION == "leaky_relu":
        upstream = tl.where(x > 0, upstream, upstream * _LEAKY_SLOPE)
    elif ACTIVATION is not None:
        # In this form, neither slope cancels where the activation saturates.
        RATE: tl.constexpr = 2.0 if ACTIVATION == "tanh" else 1.0
        small = exp(-RATE * tl.abs(x))
        root = RATE * reciprocal(1 + small)
        upstream *= small * root * root
    return upstream
