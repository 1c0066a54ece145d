"""Dropout's hash, for the samples `b`, the frames `t` and the channels `c` of a tile."""

import triton
import triton.language as tl

from fastctc._primitives.dropout import DRAW_BITS

_UNUSED_BITS = tl.constexpr(32 - DRAW_BITS)


@triton.jit
def _fold(x: tl.tensor) -> tl.tensor:
    """The hash's first step. It distributes over xor, so keys and frames can take it apart."""
    x = x.to(tl.uint32)
    return x ^ x >> 16


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x *= 0x85EBCA6B
    return (x ^ x >> 13) * 0xC2B2AE35


@triton.jit
def dropout_of(
    seed: tl.tensor, threshold: tl.tensor, kept: tl.tensor, b: tl.tensor, c: tl.tensor
) -> tl.tuple:
    """What `dropout_factor` needs for a sample. _primitives/dropout.py defines the draws."""
    if seed is None:
        state: tl.tuple = (kept,)
    else:
        word = tl.load(seed)
        keys = _scramble(_fold(_scramble(_fold(c ^ word)) + _scramble(_fold(b ^ word >> 32))))
        # The highest hash that drops. With a threshold of 0 it wraps, so dropping must keep.
        highest = (threshold.to(tl.uint32) << _UNUSED_BITS) - 1
        state = kept, tl.where(threshold > 0, kept * 0, kept), highest, _fold(keys)
    return state


@triton.jit
def dropout_factor(dropout: tl.tuple, t: tl.tensor) -> tl.tensor:
    """`kept`, or zero times it."""
    if len(dropout) == 1:
        factor = dropout[0]
    else:
        kept, dropped, highest, keys = dropout
        hashed = _scramble(keys ^ _fold(t.to(tl.uint32) * 0x9E3779B9))
        factor = tl.where(hashed > highest, kept, dropped)
    return factor
