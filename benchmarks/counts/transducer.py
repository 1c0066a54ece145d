"""The counts of `linear_rnnt_loss`."""

from unittest import mock

import torch

from benchmarks.counts.calls import Call, executed
from benchmarks.counts.targets import FIRST_PASS, Counts
from devtools.cases.transducer import banded_joiner, count_cells
from devtools.recorder import GPU, computing

_FIRST_PASS_KERNELS = ["_small_layer_kernel", "_joiner_scores_kernel"]
_WIDTH = 640


def first_pass(backend: str) -> Counts:
    """The two launches that bound every cell, for one sample of T 235, U 75, H 640 and V 1,024,
    whose band is as wide as Parakeet's. Bytes are counted as in the row `conv-gate`, over those of
    a hidden row in bfloat16. The requested bytes also have what programs share through the cache.
    The launches are those of the whole forward pass."""
    names = ("encoder", "predictor", "linear_weight", "linear_bias")
    with computing():
        joiner, labels = banded_joiner(1, 235, 75, _WIDTH, 1_024)
        leaves = {name: x.to(GPU, torch.bfloat16) for name, x in zip(names, joiner, strict=True)}
    call = Call("linear_rnnt_loss", leaves, labels, upstream=[])
    # One sample is too small a call to skip cells, but it has the counts of each one in a batch.
    with mock.patch("fastctc._ops.transducer.cell_layer.outweighs_a_wait", return_value=True):
        launches = executed(backend, call)

    events = [event for event in launches if event.name in _FIRST_PASS_KERNELS]
    assert [event.name for event in events] == _FIRST_PASS_KERNELS
    accesses = [access for event in events for access in event.reads + event.writes]
    rows = count_cells(labels) * _WIDTH * torch.bfloat16.itemsize
    values = {
        FIRST_PASS: round(sum(access.distinct for access in accesses) / rows, 3),
        "the same, requested": round(sum(access.size for access in accesses) / rows, 2),
        "launches in forward": len(launches),
    }
    return Counts(values, [", ".join(event.name for event in launches)])
