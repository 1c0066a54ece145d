"""The small steps of a fused CTC head, which cost little more than their launch."""

import triton
import triton.language as tl
from torch import Tensor

from fastctc._primitives.ctc_head import LabelLayer
from fastctc._primitives.lattice import CtcColumns
from fastctc.kernels.common.launch import ceil_div, launch
from fastctc.kernels.common.row_tools import VARYING, locate, step_of

_FRAMES = 8  # to a program


@triton.jit(do_not_specialize=["max_columns", "longest", "places_stride"])
def _label_layer_kernel(
    columns: tl.tensor,
    places: tl.tensor,
    sizes: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    weight_out: tl.tensor,
    offsets: tl.tensor,
    targets: tl.tensor,
    sizes_out: tl.tensor,
    max_columns: tl.tensor,
    longest: tl.tensor,
    places_stride: tl.tensor,
    classes: tl.tensor,
    width: tl.tensor,
    stride_v: tl.tensor,
    stride_d: tl.tensor,
    bias_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A program for each column. A sample's first also takes its target."""
    i = tl.program_id(0).to(tl.int64)
    b, column = i // max_columns, tl.load(columns + i).to(tl.int64)
    row = tl.where(column < 0, classes - 1, column)
    offset = 0.0 if bias is None else tl.load(bias + row * bias_stride).to(tl.float32)
    tl.store(offsets + i, tl.where(column < 0, float("-inf"), offset))
    for first in range(0, width, BLOCK):
        d = first + tl.arange(0, BLOCK)
        values = tl.load(weight + row * stride_v + d.to(tl.int64) * stride_d, mask=d < width)
        tl.store(weight_out + i * width + d, values.to(tl.float32), mask=d < width)
    if i == b * max_columns:
        tl.store(sizes_out + b, tl.load(sizes + b))
        for first in range(0, longest, BLOCK):
            j = first + tl.arange(0, BLOCK)
            place = tl.load(places + b * places_stride + 1 + j, mask=j < longest)
            place = tl.minimum(tl.maximum(place, 0), max_columns - 1)
            tl.store(targets + b * longest + j, place, mask=j < longest)


@triton.jit(do_not_specialize=[*VARYING, "upstream_stride"])
def _dead_frames_kernel(
    frames: tl.tensor,
    upstream: tl.tensor,
    fed: tl.tensor,
    dead: tl.tensor,
    batch: tl.tensor,
    time: tl.tensor,
    upstream_stride: tl.tensor,
    width: tl.tensor,
    stride_b: tl.tensor,
    stride_t: tl.tensor,
    stride_d: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, b, t = locate(time, ROWS)
    exists = b < batch
    live = t < tl.load(frames + b, mask=exists, other=0)
    if upstream is not None:
        live &= tl.load(upstream + b * upstream_stride, mask=exists, other=0.0) != 0
    if fed is not None:
        seen = tl.zeros((ROWS, BLOCK), tl.int32)
        for first in range(0, width, BLOCK):
            d = first + tl.arange(0, BLOCK)[None, :]
            at = fed + b * stride_b + t * stride_t + d.to(tl.int64) * stride_d
            values = tl.load(at, mask=exists & ~live & (d < width), other=0.0).to(tl.float32)
            seen |= (values != 0).to(tl.int32)
        live |= tl.max(seen, 1, keep_dims=True) != 0
    tl.store(dead + row, ~live, mask=exists)


def label_layer(found: CtcColumns, weight: Tensor, bias: Tensor | None, out: LabelLayer) -> None:
    batch, max_columns = found.columns.shape
    longest = out.targets.shape[1]
    launch(
        _label_layer_kernel,
        (batch * max_columns,),
        found.columns,
        found.places,
        found.sizes,
        weight,
        bias,
        out.weight,
        out.offsets,
        out.targets,
        out.sizes,
        max_columns,
        longest,
        found.places.stride(0),
        *weight.shape,
        *weight.stride(),
        step_of(bias),
        BLOCK=1024,
    )


def dead_frames(frames: Tensor, upstream: Tensor | None, fed: Tensor | None, dead: Tensor) -> None:
    batch, time = dead.shape
    width_and_strides = (0, 0, 0, 0) if fed is None else (fed.shape[2], *fed.stride())
    launch(
        _dead_frames_kernel,
        (ceil_div(batch * time, _FRAMES),),
        frames,
        upstream,
        fed,
        dead,
        batch,
        time,
        step_of(upstream),
        *width_and_strides,
        ROWS=_FRAMES,
        BLOCK=128,
    )
