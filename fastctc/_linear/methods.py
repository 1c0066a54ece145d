"""Which kind of matrix product a device has for a dtype."""

import contextlib
import enum
import functools
import threading
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

_settings_lock = threading.Lock()


class Method(enum.Enum):
    PLAIN = "float32 or float64 throughout"
    WIDE = "half-precision operands, with float32 results where they are gradients"
    ROUNDED = "bfloat16 operands and results, which add up in float32"
    UPCAST = "half-precision operands, turned into float32 a tile at a time"


@functools.cache
def method_for(device: torch.device, dtype: torch.dtype) -> Method:
    if dtype in (torch.float32, torch.float64):
        return Method.PLAIN
    if device.type == "cuda" and _has_wide_products(device, dtype):
        return Method.WIDE
    features = torch.cpu.get_capabilities()
    is_native = device.type != "cpu" or features.get("avx512_bf16") or features.get("amx_bf16")
    # float16 results would overflow or underflow before the upstream gradient is known.
    if is_native and dtype == torch.bfloat16:
        return Method.ROUNDED
    if device.type == "cuda":
        warnings.warn(
            f"fastctc's fused output layers take slower float32 products on {device}, because its "
            f"products of {dtype} with float32 results are missing or wrong",
            RuntimeWarning,
            stacklevel=1,
        )
    return Method.UPCAST


def product(total: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    """`total = left @ right`, or with `add`, `total += left @ right`, all in one dtype."""
    if add:
        torch.addmm(total, left, right, out=total)
    else:
        torch.mm(left, right, out=total)


def wide_product(total: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    """The same for a float32 `total` and half-precision operands."""
    if add:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        torch.mm(left, right, out_dtype=total.dtype, out=total)


@contextlib.contextmanager
def float32_sums(dtype: torch.dtype) -> Iterator[None]:
    """torch refuses a float32 result of float16 operands while it may add them in float16. That is
    a setting of the whole process, so another thread's product may meanwhile be more accurate."""
    if dtype is not torch.float16:
        yield
        return
    settings = torch.backends.cuda.matmul
    with _settings_lock:
        was_allowed = settings.allow_fp16_accumulation
        settings.allow_fp16_accumulation = False
        try:
            yield
        finally:
            settings.allow_fp16_accumulation = was_allowed


def _has_wide_products(device: torch.device, dtype: torch.dtype) -> bool:
    """That depends on the GPU, its BLAS and torch's version, and some give wrong values without an
    error. So it is tried, on integers whose sums float32 holds exactly and half precision does not.
    """
    numbers = torch.arange(32 * 40, device=device).view(32, 40) * 7 % 61
    left = numbers[:, :16].t()
    right = numbers[:, 16:]
    exact = (left[:, :, None] * right).sum(1)
    replaced = torch.full(exact.shape, torch.nan, dtype=torch.float32, device=device)
    doubled = exact.float()
    try:
        with float32_sums(dtype):
            wide_product(replaced, left.to(dtype), right.to(dtype), add=False)
            wide_product(doubled, left.to(dtype), right.to(dtype), add=True)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError):
        return False
    return bool(((replaced == exact) & (doubled == 2 * exact)).all())
