"""What each class adds to a divergence. _primitives/divergence.py has the formulas, and
csrc/cpu/tokens/divergence_arithmetic.h says how they keep their digits."""

from typing import NamedTuple

import triton
import triton.language as tl

from fastctc.kernels.common.row_math import exp, log1p

_SERIES_END = tl.constexpr(0.5)
_LARGEST_RATIO = tl.constexpr(60.0)


class Parts(NamedTuple):
    loss: tl.tensor
    drift: tl.tensor
    pull: tl.tensor


@triton.jit
def _above_tangent(e: tl.tensor) -> tl.tensor:
    """exp(e) - 1 - e, where e is small."""
    series = e * (1 / 40320) + 1 / 5040
    series = series * e + 1 / 720
    series = series * e + 1 / 120
    series = series * e + 1 / 24
    series = series * e + 1 / 6
    series = series * e + 1 / 2
    return e * e * series


@triton.jit
def expm1(e: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(e) < _SERIES_END, e + _above_tangent(e), exp(e) - 1)


@triton.jit
def times(probability: tl.tensor, logarithm: tl.tensor) -> tl.tensor:
    """No probability makes zero, even of an infinite logarithm."""
    return tl.where(probability == 0, 0.0, probability * logarithm)


@triton.jit
def _bregman(own: tl.tensor, other: tl.tensor, e: tl.tensor) -> tl.tensor:
    """`e` is log(other / own), here and in the next function."""
    return tl.where(tl.abs(e) < _SERIES_END, own * _above_tangent(e), (other - own) - times(own, e))


@triton.jit
def _excess(own: tl.tensor, other: tl.tensor, e: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(e) < _SERIES_END, own * (e + _above_tangent(e)), other - own)


@triton.jit
def _mixed_parts(
    q: tl.tensor, p: tl.tensor, ratio: tl.tensor, beta: tl.tensor, one_minus_beta: tl.tensor
) -> Parts:
    """The mixture is measured from the side that has the larger weight, to which it is closer."""
    student_leads = beta < 0.5
    minor_weight = tl.where(student_leads, beta, one_minus_beta)
    major = tl.where(student_leads, q, p)
    minor = tl.where(student_leads, p, q)
    sign = tl.where(student_leads, -1.0, 1.0)
    e = sign * ratio
    e = tl.maximum(tl.where(e < _LARGEST_RATIO, e, _LARGEST_RATIO), -_LARGEST_RATIO)  # never NaN

    over_major = log1p(minor_weight * expm1(e))  # log(mixture / major)
    over_minor = over_major - e
    surplus = _excess(major, minor, e)
    mixture = major + minor_weight * surplus
    loss = (1 - minor_weight) * _bregman(major, mixture, over_major)
    loss += minor_weight * _bregman(minor, mixture, over_minor)
    pull = -one_minus_beta * q * tl.where(student_leads, over_major, over_minor)
    return Parts(loss, sign * surplus, pull)


@triton.jit
def parts_of(
    q: tl.tensor,
    p: tl.tensor,
    ratio: tl.tensor,
    beta: tl.tensor,
    one_minus_beta: tl.tensor,
    KIND: tl.constexpr,
) -> Parts:
    """`ratio` is log(q / p). It is NaN where both are zero, and then all parts are zero."""
    if KIND == "forward":
        drift = _excess(p, q, ratio)
        parts = Parts(_bregman(p, q, ratio), drift, drift)
    elif KIND == "reverse":
        parts = Parts(_bregman(q, p, -ratio), -_excess(q, p, -ratio), times(q, ratio))
    else:
        parts = _mixed_parts(q, p, ratio, beta, one_minus_beta)
    return parts
