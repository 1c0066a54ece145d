"""The rows of shapes that the suites run. A workload is the rows that share a name."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pytest
import torch

# The slow workloads, in the order of a run. All others come before them.
_LONGEST_LAST = (
    "align-long",
    "align-hour",
    "ctc-bpe",
    "ctc-long",
    "ctc-owsm",
    "ce-gpt",
    "ce-llama",
    "conv-merge",
    "conv-gate",
    "glu-conv",
    "causal-conv",
    "conv-shapes",
    "subsample",
    "subsampling",
    "rnnt-logits",
    "distillation-logits",
    "memory",
    "scaling-ctc",
    "scaling-ce",
    "scaling-conv-gate",
    "scaling-linear-ctc",
    "linear-ctc",
    "owsm-step",
    "linear-ce-bf16",
    "linear-ce",
    "linear-ce-stats",
    "log-probs",
    "sharded-head",
    "distillation",
    "self-conditioned",
    "transducer",
    "transducer-untrained",
    "transducer-long",
    "transducer-trained",
    "conformer-module",
    "patch",
    "patch-memory",
    "wide",
    "steps",
)
FACTORS = (3, 10)
_TINY = dict(B=2, T=12, V=40, L=3, U=3, D=8, E=12, C=8, F=16, H=4, W=4)
_TINY |= dict(tokens=16, seconds=1, layers=3)


class Row(NamedTuple):
    """One shape of a workload. Only in a tiny run may the GPU's rows be on a CPU."""

    workload: str
    for_gpu: bool
    sizes: dict[str, int]
    dtype: torch.dtype
    scaled: tuple[str, int] | None = None  # a size, and its multiple of the usual one
    device: torch.device = torch.device("cpu")  # until `on` gives the real one
    tiny: bool = False

    def on(self, device: torch.device, tiny: bool) -> "Row":
        """The row as it runs."""
        sizes = dict(self.sizes)
        if tiny:
            sizes = {name: min(size, _TINY.get(name, size)) for name, size in sizes.items()}
        if self.scaled:
            axis, factor = self.scaled
            sizes[axis] *= factor
        return self._replace(sizes=sizes, device=device, tiny=tiny)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.sizes.values())

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def describe(self) -> str:
        sizes = (f"{name} {size:,}" for name, size in self.sizes.items())
        return ", ".join([*sizes, self.dtype_name])

    def identifier(self) -> str:
        sizes = (f"{name}{size}" for name, size in self.on(self.device, False).sizes.items())
        return "-".join([self.workload, "gpu" if self.for_gpu else "cpu", *sizes, self.dtype_name])


def turn_of(workload: str) -> int:
    return _LONGEST_LAST.index(workload) if workload in _LONGEST_LAST else -1


def cpu(workload: str, dtype: torch.dtype = torch.float32, /, **sizes: int) -> list[Row]:
    return [Row(workload, False, sizes, dtype)]


def gpu(
    workload: str, dtypes: Iterable[torch.dtype] = (torch.bfloat16, torch.float16), /, **sizes: int
) -> list[Row]:
    return [Row(workload, True, sizes, dtype) for dtype in dtypes]


def both(workload: str, **sizes: int) -> list[Row]:
    """In float32 on either device."""
    return cpu(workload, **sizes) + gpu(workload, [torch.float32], **sizes)


def scaling(rows: Sequence[Row], *axes: str) -> list[Row]:
    """The first of `rows`, and then that with each of `axes` multiplied in turn."""
    points = [(axes[0], 1), *((axis, factor) for axis in axes for factor in FACTORS)]
    return [rows[0]._replace(scaled=point) for point in points]


def on_rows(*groups: Iterable[Row]) -> pytest.MarkDecorator:
    """Runs a test once for each row, which it gets as the fixture `row`."""
    rows = [row for group in groups for row in group]
    return pytest.mark.parametrize("row", rows, ids=Row.identifier, indirect=True)
