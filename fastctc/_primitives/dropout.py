"""Dropout's random numbers, which every backend computes in the same way.

A draw is a hash of the seed and of an element's sample, frame and channel. So no mask is stored,
and none depends on strides, tiles or threads. Arithmetic is modulo 2^32.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

DRAW_BITS = 24
_WORD = (1 << 32) - 1


class DropoutRule(NamedTuple):
    threshold: int  # the lowest draw that keeps an element
    kept_scale: float  # the factor of those that are kept


@functools.lru_cache(64)
def dropout_rule(probability: float) -> DropoutRule:
    return DropoutRule(
        threshold=round(probability * (1 << DRAW_BITS)),
        kept_scale=1 / (1 - probability) if probability < 1 else 0.0,
    )


def _mix(x: Tensor) -> Tensor:
    """The two multiplying rounds of MurmurHash3's finaliser. The high bits are the good ones."""
    x = x & _WORD
    x = (x ^ x >> 16) * (0x85EBCA6B - (1 << 32)) & _WORD  # negative, to stay within int64
    return (x ^ x >> 13) * (0xC2B2AE35 - (1 << 32)) & _WORD


def draws(seed: Tensor, shape: torch.Size) -> Tensor:
    """`(B, T, C)` integers, uniform below `2 ** DRAW_BITS`."""
    sample, frame, channel = (torch.arange(size, device=seed.device) for size in shape)
    return draws_at(seed, sample[:, None, None], frame[:, None], channel)


def draws_at(seed: Tensor, sample: Tensor, frame: Tensor, channel: Tensor) -> Tensor:
    """Those of some elements, whose three indices are broadcast."""
    key = _mix(_mix(channel ^ seed) + _mix(sample ^ seed >> 32))
    return _mix(key ^ frame * 0x9E3779B9) >> (32 - DRAW_BITS)
