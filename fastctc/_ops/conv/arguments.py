"""Checks the types and shapes of the convolutions' arguments, and brings them into one form."""

from typing import TypeAlias, TypeVar

from torch import Tensor

from fastctc._core.checks import (
    MAX_FRAMES,
    as_int64,
    as_integer,
    as_lengths,
    as_number,
    require_floats,
    require_tensor,
)

Padding: TypeAlias = str | tuple[int, int]

MAX_KERNEL_SIZE = 255
_Choice = TypeVar("_Choice", bound=str | None)


def frames_shape(x: object, width: str) -> tuple[int, ...]:
    """`width` is what an error calls the last size."""
    shape = require_floats("x", x).shape
    if len(shape) != 3:
        raise ValueError(f"x must have shape (B, T, {width}), not {tuple(shape)}")
    if shape[1] > MAX_FRAMES:
        raise ValueError(f"x has {shape[1]} frames, above the limit of {MAX_FRAMES}")
    return shape


def halved_shape(x: object) -> tuple[int, int]:
    """B and C of a `(B, T, 2C)` tensor."""
    batch, _, size = frames_shape(x, "2C")
    if size % 2:
        raise ValueError(
            f"x has {size} channels, but needs an even number to split in two "
            "(its channels must come last)"
        )
    return batch, size // 2


def require_shape(name: str, value: object, shape: tuple[int, ...]) -> Tensor:
    tensor = require_floats(name, value)
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(tensor.shape)}")
    return tensor


def kernel_size_of(weight: object, x: Tensor, channels: int) -> int:
    shape = require_floats("weight", weight).shape
    if len(shape) != 3 or shape[0] != channels or shape[1] != 1:
        # That many channels would fit the weight, or twice as many for an op that halves them.
        seems_transposed = (
            len(shape) == 3 and shape[0] != channels and x.shape[1] in (shape[0], 2 * shape[0])
        )
        hint = ": x must have its channels last" if seems_transposed else ""
        raise ValueError(
            f"weight must have shape ({channels}, 1, K) for x of shape {tuple(x.shape)}, not "
            f"{tuple(shape)}{hint}"
        )
    return check_kernel_size("weight's kernel size", shape[2])


def check_kernel_size(name: str, size: int) -> int:
    if not 1 <= size <= MAX_KERNEL_SIZE:
        raise ValueError(f"{name} is {size}, but must be between 1 and {MAX_KERNEL_SIZE}")
    return size


def left_padding(padding: object, size: int) -> int:
    forms = "padding must be 'same', 'causal' or (left, right)"
    if isinstance(padding, str):
        if padding not in ("same", "causal"):
            raise ValueError(f"{forms}, not {padding!r}")
        return (size - 1) // 2 if padding == "same" else size - 1
    if not isinstance(padding, (tuple, list)):
        raise TypeError(f"{forms}, not {padding!r}")
    if len(padding) != 2:
        raise ValueError(f"{forms}, not {padding!r}")
    left = as_integer("padding[0]", padding[0])
    right = as_integer("padding[1]", padding[1])
    if left < 0 or right < 0 or left + right != size - 1:
        raise ValueError(
            f"padding is ({left}, {right}), but must be two non-negative numbers that sum to "
            f"{size - 1}, the kernel size minus 1"
        )
    return left


def optional_lengths(value: object, batch: int) -> Tensor | None:
    if value is None:
        return None
    lengths = as_lengths("lengths", value)
    if lengths.shape != (batch,):
        raise ValueError(
            f"lengths must have shape ({batch},), an entry for each sample of x, not "
            f"{tuple(lengths.shape)}"
        )
    return lengths


def as_seq_idx(value: object, batch: int, time: int) -> Tensor:
    seq_idx = as_int64("seq_idx", require_tensor("seq_idx", value), "integers")
    if seq_idx.shape != (batch, time):
        raise ValueError(
            f"seq_idx must have shape ({batch}, {time}), an entry for each frame of x, not "
            f"{tuple(seq_idx.shape)}"
        )
    return seq_idx


def as_choice(name: str, value: _Choice, choices: tuple[str | None, ...]) -> _Choice:
    if not (value is None or isinstance(value, str)) or value not in choices:
        error = ValueError if isinstance(value, str) else TypeError
        listed = ", ".join([repr(choice) for choice in choices[:-1]])
        raise error(f"{name} must be {listed} or {choices[-1]!r}, not {value!r}")
    return value


def as_eps(value: object) -> float:
    eps = as_number("eps", value)
    if eps < 0:
        raise ValueError(f"eps is {eps}, but must not be negative")
    return max(eps, 1.2e-38) if eps else eps  # float32 would round a smaller one to zero


def as_dropout_p(value: object) -> float:
    probability = as_number("dropout_p", value)
    if not 0 <= probability <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, not {probability}")
    return probability
