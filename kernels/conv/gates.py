"""The gates and the activation around a convolution without a norm. With f the input's activation
and d the upstream gradient:

    n   = x f(input_gate)    grad x = dn f(input_gate)    grad input_gate = dn x f'(input_gate)
    out = act(y) gate        dy = d act'(y) gate          grad gate = d act(y)

With an input gate the residual is not 1 more in a tap: it adds x to y, and so dy to x's gradient.
"""

import triton
import triton.language as tl

from fastctc.kernels.conv.arithmetic import LOG2_E, reciprocal, widen
from fastctc.kernels.conv.memory import read


@triton.jit
def logistic(x: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The value and the slope of the sigmoid, of SiLU or of no activation. No norm follows, so this
    can take fewer instructions than `activate` does."""
    value, slope = widen(x), 1.0
    if KIND is not None:
        share = reciprocal(1 + tl.exp2(value * -LOG2_E))
        value = share if KIND == "sigmoid" else value * share
        slope = value * (1 - share) if KIND == "sigmoid" else value * (1 - share) + share
    return value, slope


@triton.jit
def read_gate(rows: tl.tuple, place: tl.tuple, t: tl.tensor) -> tl.tensor:
    """An absent gate is 1, and the compiler drops a product with that."""
    return tl.full((), 1, tl.float32) if rows is None else read(rows, place, t)


@triton.jit
def gate_input(x: tl.tensor, gate: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, ...]:
    """n, and its slopes by x and by the gate."""
    x = widen(x)
    value, slope = logistic(gate, KIND)
    return x * value, value, x * slope


@triton.jit
def through_output(
    d: tl.tensor, y: tl.tensor, gate: tl.tensor, KIND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """dy, and the gate's gradient."""
    value, slope = logistic(y, KIND)
    return d * slope * widen(gate), d * value
