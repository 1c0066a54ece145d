"""Small arguments, such as labels and lengths, that may be on another device than the input."""

import os
from typing import TypeVar

import torch
from torch import Tensor

_Small = TypeVar("_Small", Tensor, Tensor | None)
# The encoded names that are set. `os.environ` is as slow as a small kernel to say that one is not.
VARIABLES, _DEBUG = vars(os.environ)["_data"], os.environ.encodekey("FASTCTC_DEBUG")


def to_device(name: str, value: _Small, device: torch.device) -> _Small:
    """`value`, contiguous and on `device`. An upload does not make the host wait."""
    if value is None:
        return None
    if value.device == device:
        return value.contiguous()
    if not (type(value) is Tensor and value.is_cpu and device.type == "cuda"):
        return value.to(device).contiguous()
    if is_capturing(device):
        raise ValueError(f"{name} must be a tensor on {device} during CUDA graph capture")
    # Only pinned memory uploads without waiting. The copy leaves the caller free to change theirs.
    staged = torch.empty(value.shape, dtype=value.dtype, device="cpu", pin_memory=True)
    return staged.copy_(value).to(device, non_blocking=True)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_out_of_memory(error: BaseException) -> bool:
    """torch, Triton and the driver each have an error of their own for it."""
    phrases = ("out of memory", "can't allocate memory")
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in phrases)


def debugging() -> bool:
    """Whether values on a GPU are copied to the host to be checked."""
    return _DEBUG in VARIABLES and os.environ["FASTCTC_DEBUG"] not in ("", "0")


def check_lengths(name: str, lengths: list[int], bound: int, bound_name: str) -> None:
    if lengths and not 0 <= min(lengths) <= max(lengths) <= bound:
        b, n = next((b, n) for b, n in enumerate(lengths) if not 0 <= n <= bound)
        raise ValueError(
            f"{name} is {n} for sample {b}, but must be between 0 and {bound} ({bound_name})"
        )
