"""Small tensors that stand in for a call's own.

What a kernel is compiled for survives in them: dtypes, absent arguments, the order of the strides,
and widths, strides and addresses modulo 16. They are made on the host, from a generator of their
own, and hold nothing of the call's values.
"""

from collections.abc import Sequence
from math import nan

import torch
from torch import Tensor

from fastctc._primitives import MaybeTensor

HOST = torch.device("cpu")
_ALIGNMENT = 16
_WIDE_STRIDE = 1 << 30  # from here on, a kernel may be compiled for offsets of 64 bits
_STEPS = 32  # to a unit. Every dtype holds these values exactly, so ties are ties in all of them.


class Miniature:
    """Makes a trial's sizes and tensors. `real` is always a size of the call, and `like` one of its
    tensors, where None gives None. If it `may_grow`, its sizes may exceed the call's, so as to take
    more code paths."""

    def __init__(self, may_grow: bool) -> None:
        self.may_grow = may_grow
        self._generator = torch.Generator().manual_seed(0)

    def count(self, real: int, wanted: int) -> int:
        return wanted if self.may_grow else min(max(real, 1), wanted)

    def batch(self, x: Tensor, wanted: int) -> int:
        """A single sample can keep any stride, at no cost in memory."""
        return 1 if x.stride(0) >= _WIDE_STRIDE else self.count(len(x), wanted)

    def length(self, real: int, wanted: int) -> int:
        return self.count(real, _congruent(wanted, real))

    def width(self, real: int, most: int) -> int:
        return min(real, _congruent(most, real))

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._generator, device=HOST)

    def distinct(self, high: int, count: int) -> Tensor:
        return torch.randperm(high, generator=self._generator, device=HOST)[:count]

    def lengths(self, batch: int, longest: int) -> Tensor:
        """The first is the longest, and the others have at least half of that."""
        lengths = self.integers((longest + 1) // 2, longest + 1, batch)
        lengths[0] = longest
        return lengths

    def normal(self, like: MaybeTensor, *shape: int, unit: float = 1.0) -> MaybeTensor:
        """Laid out as `like`. The mean is not zero, so that long sums do not cancel. `unit` is the
        standard deviation, and a power of two."""
        if like is None:
            return None
        strides = _strides(like, shape)
        size = _room(shape, strides)
        values = torch.randn(size, generator=self._generator, dtype=torch.float32, device=HOST)
        values.add_(0.25).mul_(_STEPS).round_().mul_(unit / _STEPS)
        return values.to(like.dtype).as_strided(shape, strides, _offset(like))

    def factors(self, like: MaybeTensor, *shape: int) -> MaybeTensor:
        """Contiguous, and between 1/2 and 3/2."""
        return self.holding(like, self.integers(_STEPS // 2, 3 * _STEPS // 2, *shape) / _STEPS)

    def signed_weights(self, like: MaybeTensor, count: int) -> MaybeTensor:
        """Factors, of which some are negative. Those are small, so that no sum cancels."""
        weights = self.factors(like, count)
        if weights is not None:
            weights[1::3] /= -8
        return weights

    def holding(self, like: MaybeTensor, values: Tensor) -> MaybeTensor:
        """Contiguous, with the dtype and the alignment of `like`."""
        if like is None:
            return None
        room = torch.zeros(values.numel() + _ALIGNMENT, dtype=like.dtype, device=HOST)
        return room.narrow(0, _offset(like), values.numel()).view(values.shape).copy_(values)

    def result(self, like: MaybeTensor, *shape: int) -> MaybeTensor:
        """Contiguous, and full of values that show where a kernel has not written."""
        if like is None:
            return None
        unwritten = nan if like.is_floating_point() else -7
        return self.holding(like, torch.full(shape, unwritten, device=HOST))

    def strided_result(self, like: MaybeTensor, *shape: int) -> MaybeTensor:
        return None if like is None else self.normal(like, *shape).fill_(nan)


def _congruent(least: int, real: int) -> int:
    """The first number from `least` on that is aligned as `real` is."""
    return least + (real - least) % _ALIGNMENT


def _offset(like: Tensor) -> int:
    return like.data_ptr() % _ALIGNMENT // like.itemsize


def _strides(like: Tensor, shape: Sequence[int]) -> list[int]:
    """A dimension in which `like` has one element may have any stride, so it goes outermost."""
    strides = list(like.stride())
    reach = 1
    for dim in sorted(range(like.dim()), key=lambda d: (like.shape[d] <= 1, strides[d], -d)):
        is_expanded = strides[dim] == 0 and like.shape[dim] > 1 and like.numel() > 0
        if is_expanded or shape[dim] == 1:
            continue
        least = reach if strides[dim] == 1 else max(reach, 2)
        strides[dim] = _congruent(least, strides[dim])
        reach = strides[dim] * shape[dim]
    return strides


def _room(shape: Sequence[int], strides: Sequence[int]) -> int:
    """With space for an offset, and for the padding of the last row."""
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return max(last, 0) + 3 * _ALIGNMENT


def copy_to(device: torch.device, arguments: tuple[object, ...]) -> tuple[object, ...]:
    """Every tensor keeps its layout, and one that is there twice stays one tensor."""
    copies: dict[int, Tensor] = {}

    def copy(value: object) -> object:
        if isinstance(value, tuple):
            return tuple.__new__(type(value), map(copy, value))
        if not isinstance(value, Tensor):
            return value
        if id(value) not in copies:
            size = value.untyped_storage().nbytes() // value.itemsize
            memory = value.as_strided((size,), (1,), 0).to(device, copy=True)
            copies[id(value)] = memory.as_strided(
                value.shape, value.stride(), value.storage_offset()
            )
        return copies[id(value)]

    return tuple(map(copy, arguments))
