"""Which rows a head computes. Those that do not count are skipped, or else zeroed."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastctc._linear.arguments import GradientDtypes, Layer
from fastctc._linear.products import Products
from fastctc._torch.devices import is_capturing

# To skip rows, the host waits for a GPU, which then idles until it gets the next launches. That is
# taken to cost 0.1 ms, and a third of the rows to be skipped. So skipping pays from this many
# multiply-adds on, which an H100 makes in about 0.3 ms in half precision.
WORTH_A_WAIT = 10**11
_SLOWER_IN_FULL_PRECISION = 8
# What skipping costs a CPU for each product, in multiply-adds: copying an element of the rows, and
# the calls that pick the rows and put their results back.
COPY_COST = 25
PICKING_COST = 2_000_000


class Selection(NamedTuple):
    """The gradient by the logits of the rows that are skipped or zeroed must be zero."""

    picked: Tensor | None = None  # int64 (n,): the numbers of the rows that are not skipped
    zeroed: Tensor | None = None  # bool (n, 1): those among them that are zeroed instead


ALL_ROWS = Selection()


def select_rows(counts: Tensor, worth_a_wait: bool) -> Selection:
    """Skips the rows where `counts` is false. Finding them makes the host wait for a GPU, so they
    are zeroed instead during graph capture, and where that is not `worth_a_wait`."""
    if not can_skip(counts.device, worth_a_wait):
        return Selection(zeroed=~counts.reshape(-1, 1))
    total = counts.numel()
    picked = counts.flatten().nonzero()[:, 0]
    zeroed = None
    if total and not counts.is_cpu and len(picked) == 0:
        # This may be a capture's warm-up, so one zeroed row loads the kernels and cuBLAS.
        picked = picked.new_zeros(1)
        zeroed = counts.new_ones(1, 1)
    return Selection(picked if picked.shape[0] < total else None, zeroed)


def select_for_kernel(
    products: Products, layer: Layer, dtypes: GradientDtypes, counts: Tensor
) -> Selection:
    """`select_rows` for a head whose kernel itself gives zeros where `counts` is false. A CPU then
    computes all rows as they are, if that is cheaper than skipping some and does no harm."""
    classes = layer.linear_weight.shape[0]
    # Ranks that share the classes must pick the same rows, whatever their own weights hold.
    if counts.is_cpu and products.backend.class_range(classes).total == classes:
        count = counts.numel()
        unused = count - int(counts.count_nonzero())
        if unused == 0:
            return ALL_ROWS
        width = layer.input.shape[-1]
        pays = unused * width * classes > COPY_COST * count * width + PICKING_COST
        if not pays and zeros_stay_zero(products, layer, dtypes):
            return ALL_ROWS
    return select_rows(counts, is_worth_a_wait(products, layer, dtypes))


def zeros_stay_zero(products: Products, layer: Layer, dtypes: GradientDtypes) -> bool:
    """Whether all is finite that a row's zero gradient gets multiplied by. For a CPU."""
    input_dtype, weight_dtype, _ = dtypes
    if weight_dtype is not None and not _is_finite(products, layer.input):
        return False
    return input_dtype is None or _is_finite(products, layer.linear_weight)


def _is_finite(products: Products, tensor: Tensor) -> bool:
    may_overflow = products.operand_dtype is not tensor.dtype
    return not may_overflow and math.isfinite(tensor.sum())


def is_worth_a_wait(products: Products, layer: Layer, dtypes: GradientDtypes) -> bool:
    """Whether the products that skipped rows would save can outweigh a wait for a GPU."""
    input_dtype, weight_dtype, _ = dtypes
    product_count = 1 + (input_dtype is not None) + (weight_dtype is not None)
    classes = products.backend.class_range(layer.linear_weight.shape[0]).widest
    return outweighs_a_wait(products, product_count * layer.input.numel() * classes)


def outweighs_a_wait(products: Products, multiply_adds: int) -> bool:
    if products.working_dtype.itemsize > 2:
        multiply_adds *= _SLOWER_IN_FULL_PRECISION
    return multiply_adds >= WORTH_A_WAIT


def can_skip(device: torch.device, worth_a_wait: bool) -> bool:
    if device.type == "cpu":
        return True
    return worth_a_wait and device.type != "meta" and not is_capturing(device)
