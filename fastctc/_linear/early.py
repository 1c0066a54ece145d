"""Gradients that a scalar loss forms in the forward pass, before the upstream gradient is known.

They are kept in float32, and backward only has to scale them. Those from float16 products are kept
times a `unit`; for the others that tensor is empty, and stands for 1.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastctc._library import define
from fastctc._linear.products import Products
from fastctc.backends import resolve
from fastctc.backends.interface import result_dtype

_FLOAT16_PEAK = 12  # as an exponent of two


def keeps_bfloat16(device: torch.device) -> bool:
    """On a GPU a bfloat16 weight's gradient is kept as it is, so that a single chunk needs no
    accumulator. An upstream gradient that is no power of two then rounds it again."""
    return device.type != "cpu"


def early_dtypes(
    hidden: Tensor, weight: Tensor, dtype: torch.dtype, needs: Sequence[bool]
) -> list[torch.dtype | None]:
    real = result_dtype(hidden)
    narrow = weight.dtype == dtype == torch.bfloat16 and keeps_bfloat16(weight.device)
    kept = (real, weight.dtype if narrow else real, real)
    return [choice if need else None for choice, need in zip(kept, needs, strict=True)]


def chunk_unit(products: Products, like: Tensor, largest: Callable[[], Tensor] | None) -> Tensor:
    """The factor for a chunk's gradient, if there is one; no entry of it exceeds `largest()`.

    In float16 `softmax / N` would underflow before a loss scaler could act, so the factor is the
    power of two that brings that bound near the top of the range.
    """
    if products.dtype != torch.float16:
        return empty_unit(like, products.dtype)
    if products.working != torch.float16 or largest is None:
        return like.new_ones((), dtype=products.real)
    exponent = torch.frexp(largest()).exponent.clamp(-100, 100)
    return torch.exp2((_FLOAT16_PEAK - exponent).float())


def empty_unit(like: Tensor, dtype: torch.dtype) -> Tensor:
    return like.new_empty(() if dtype == torch.float16 else 0, dtype=result_dtype(like))


def largest_size(values: Tensor) -> Tensor:
    """Of the finite entries, of which there may be none."""
    sizes = values.abs().nan_to_num(0, 0)
    return sizes.max() if sizes.numel() else sizes.new_zeros(())


def finish(
    backend: str,
    upstream: Tensor,
    unit: Tensor,
    early: Sequence[Tensor],
    dtypes: Sequence[torch.dtype | None],
) -> list[Tensor | None]:
    """The gradients in `dtypes`, None where that is None."""
    factor = upstream / unit if unit.numel() else upstream
    # Unless backward may run again, nothing else will read what was saved.
    last_use = not (
        torch.compiler.is_compiling() or torch._C._autograd._get_current_graph_task_keep_graph()
    )
    grads: list[Tensor | None] = []
    for saved, dtype in zip(early, dtypes, strict=True):
        if dtype is None:
            grads.append(None)
        elif last_use and saved.dtype == dtype and saved.is_contiguous():
            _rescale_in_place(backend, saved, factor)
            grads.append(saved)
        else:
            grads.append(_rescale(backend, saved, factor, dtype))
    return grads


def _new(requested_backend: str, saved: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    grad = saved.new_empty(saved.shape, dtype=dtype)
    resolve(requested_backend, saved.device, dtype).rescale(saved.contiguous(), factor, grad)
    return grad


def _in_place(requested_backend: str, saved: Tensor, factor: Tensor) -> None:
    resolve(requested_backend, saved.device, saved.dtype).rescale(saved, factor, saved)


_rescale = define(
    "_rescale(str backend, Tensor saved, Tensor factor, ScalarType dtype) -> Tensor",
    _new,
    lambda _, saved, factor, dtype: saved.new_empty(saved.shape, dtype=dtype),
)
_rescale_in_place = define(
    "_rescale_in_place(str backend, Tensor(a!) saved, Tensor factor) -> ()",
    _in_place,
    lambda *_: None,
)
