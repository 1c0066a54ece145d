"""The calls that `fastctc check` makes."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import bfloat16, float16, float32

from fastctc._core.op import TABLE
from fastctc._linear.head import Head


class Case(NamedTuple):
    op: str
    sizes: dict[str, int]  # for the op's example
    dtype: torch.dtype
    dropout_p: float = 0.0

    def label(self) -> str:
        words = [self.op, *(f"{name}={size}" for name, size in self.sizes.items())]
        if self.dropout_p:
            words.append("dropout")
        return " ".join(words)

    def tiny(self) -> "Case":
        """For Triton's interpreter."""
        return self._replace(sizes=TABLE[self.op].sizes[0])


# Training takes paths that the ops' usual sizes do not reach.
_EVERYWHERE = [
    Case("cross_entropy", dict(N=128, V=50_257), float16),  # wide rows at every alignment
    Case("cross_entropy", dict(N=64, V=128_256), bfloat16),
    Case("distillation_loss", dict(N=64, V=50_257), float16),
    Case("ctc_loss", dict(B=2, T=100, V=50_002, L=20), float16),
    Case("conv_gate", dict(B=4, T=600, C=512, K=31), float16, dropout_p=0.1),
    Case("causal_conv1d_fn", dict(B=2, T=1_024, C=512, K=4), bfloat16),  # with adjacent frames
    Case("subsample_conv2d", dict(B=2, T=301, F=128, C=176), float16),
    Case("linear_ctc_loss", dict(B=4, T=200, D=256, V=32, L=50), float32),  # which forms its logits
    Case("forced_align", dict(B=1, T=2_100, V=32, L=1_100), float32),  # tiles and segments
    Case("forced_align", dict(B=4, T=300, V=32, L=80), bfloat16),
    Case("rnnt_loss", dict(B=2, T=60, U=20, V=8_193, durations=5), float16),
]
_ON_A_CPU = [
    Case("ctc_loss", dict(B=32, T=64, V=37, L=31), float32),  # a sample in each lane
    Case("depthwise_conv1d", dict(B=4, T=1_100, C=12, K=15), float32),  # frames end to end
    # These take a second chunk.
    Case("linear_cross_entropy", dict(N=1_200, D=32, V=20_011), float32),
    Case("linear_ctc_loss", dict(B=4, T=300, D=32, V=20_011, L=50), float32),
    Case("linear_rnnt_loss", dict(B=2, T=100, U=25, H=64, V=4_099, durations=0), float32, 0.1),
]
_ON_A_GPU = [
    Case("ctc_loss", dict(B=2, T=6_000, V=32, L=1_500), float32),  # tiles and segments
    # These take a second chunk.
    Case("linear_cross_entropy", dict(N=3_200, D=64, V=50_257), bfloat16),
    Case("linear_ctc_loss", dict(B=8, T=376, D=64, V=50_002, L=100), bfloat16),
    # Rows that stay on the chip, and rows that are too wide for it.
    Case("linear_cross_entropy", dict(N=256, D=64, V=128_256), float16),
    Case("linear_log_probs", dict(N=256, D=64, V=50_257), float16),
    Case("linear_distillation_loss", dict(N=256, D=64, V=128_256), float16),
    Case("linear_ctc_loss", dict(B=2, T=100, D=64, V=128_256, L=20), float16),
    Case("self_conditioned_ctc", dict(B=2, T=200, D=64, V=50_002, L=50), float16),
    # Large enough for the bound, and for a second chunk.
    Case("linear_rnnt_loss", dict(B=4, T=200, U=50, H=640, V=4_097, durations=5), float16, 0.1),
    # A program takes several tiles, and carries a halo between them.
    Case("conv_gate", dict(B=8, T=376, C=2_048, K=31), bfloat16, dropout_p=0.1),
    Case("glu_conv1d", dict(B=8, T=600, C=1_024, K=31), float16),
    Case("depthwise_conv1d", dict(B=8, T=376, C=2_048, K=31), float16),
]


def cases(device: torch.device, tiny: bool) -> Iterator[Case]:
    """Tiny ones that have become equal come once."""
    names = list(TABLE)
    seen: list[Case] = []
    for case in sorted(_full_cases(device), key=lambda case: names.index(case.op)):
        if tiny:
            case = case.tiny()
        if case not in seen:
            seen.append(case)
            yield case


def _full_cases(device: torch.device) -> Iterator[Case]:
    on_cpu = device.type == "cpu"
    for name, op in TABLE.items():
        # On many CPUs torch's own half-precision products would take minutes.
        dtypes = [float32] if on_cpu and isinstance(op, Head) else [float32, bfloat16]
        for dtype in dtypes:
            for sizes in op.sizes[1:]:
                yield Case(name, sizes, dtype)
    yield from _EVERYWHERE
    yield from _ON_A_CPU if on_cpu else _ON_A_GPU
