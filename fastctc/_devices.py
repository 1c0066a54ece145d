"""Small arguments, such as labels and lengths, that may be on another device than the input."""

import os

import torch
from torch import Tensor


def to_device(name: str, value: Tensor | None, device: torch.device) -> Tensor | None:
    """`value`, contiguous and on `device`. An upload does not make the host wait."""
    if value is None:
        return None
    if value.device == device:
        return value.contiguous()
    if not (value.is_cpu and device.type == "cuda"):
        return value.to(device).contiguous()
    if is_capturing(device):
        raise ValueError(f"{name} must be a tensor on {device} during CUDA graph capture")
    # Only pinned memory uploads without waiting. The copy leaves the caller free to change theirs.
    staged = torch.empty(value.shape, dtype=value.dtype, device="cpu", pin_memory=True)
    return staged.copy_(value).to(device, non_blocking=True)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def debugging() -> bool:
    """Whether values on a GPU are copied to the host to be checked."""
    return os.environ.get("FASTCTC_DEBUG", "0") not in ("", "0")


def check_lengths(name: str, lengths: list[int], bound: int, bound_name: str) -> None:
    if lengths and not 0 <= min(lengths) <= max(lengths) <= bound:
        b, n = next((b, n) for b, n in enumerate(lengths) if not 0 <= n <= bound)
        raise ValueError(
            f"{name} is {n} for sample {b}, but must be between 0 and {bound} ({bound_name})"
        )


def refuse_meta(name: str, value: Tensor | None, input_name: str, x: Tensor) -> None:
    """Any meta tensor sends a call to an op's `shapes`, whose unfilled results real input must
    not get."""
    if value is not None and value.device.type == "meta" != x.device.type:
        raise ValueError(f"{name} is on the meta device, but {input_name} is not")
