"""A gradient formed in the forward pass, times the upstream gradient: one read and one write, or
neither where it stays in place and the factor is 1."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastctc._verify import gate
from fastctc.kernels.common.launch import ceil_div, launch

_BLOCK = 4096
_MAX_PROGRAMS = 2048  # enough to fill a GPU, and few to start for nothing


@triton.jit
def _rescale_kernel(
    source: tl.tensor,
    sink: tl.tensor,
    factor: tl.tensor,
    count: tl.tensor,
    IN_PLACE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    scale = tl.load(factor)
    blocks = (count - 1) // BLOCK + 1
    if IN_PLACE:
        blocks = tl.where(scale == 1, 0, blocks)
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        i = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(source + i, mask=i < count).to(tl.float32)
        tl.store(sink + i, tl.where(scale == 0, 0.0, values * scale), mask=i < count)


def rescale(source: Tensor, factor: Tensor, sink: Tensor) -> None:
    count = source.numel()
    launch(
        _rescale_kernel,
        (min(ceil_div(count, _BLOCK), _MAX_PROGRAMS),),
        source,
        sink,
        factor,
        count,
        IN_PLACE=sink is source,
        BLOCK=_BLOCK,
        num_warps=8,
    )


def probe(device: torch.device) -> None:
    """Compiles and loads this, the smallest kernel, and launches nothing."""
    nothing = torch.empty(0, dtype=torch.float32, device=device)
    with gate.opened():
        rescale(nothing, nothing, nothing)
