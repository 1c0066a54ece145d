"""Long inputs on the GPU backends, which sweep them a segment at a time, from checkpoints."""

import math

import pytest
import torch

import fastctc
from devtools import cuda_host
from devtools.cases.ctc import assert_matches, by_hand, expected, run
from fastctc import backends
from fastctc._torch.memory import allocator
from fastctc.backends import availability, cuda

pytest.importorskip("triton")
from fastctc.kernels.ctc import forward as ctc
from fastctc.kernels.ctc import lattice as ctc_lattice
from gpu_cases import kernel_modules

BACKENDS = ["triton", "cuda-forward", "cuda-reverse", *["cuda-gpu"] * torch.cuda.is_available()]
OPTIONS = dict(reduction="none", from_logits=True)


@pytest.fixture
def scratch(monkeypatch):
    """The bytes of each scratch allocation."""
    sizes = []

    def watched(like):
        def new(shape, strides, dtype):
            sizes.append(math.prod(shape) * dtype.itemsize)
            return allocator(like)(shape, strides, dtype)

        return new

    for module in (ctc, cuda):
        monkeypatch.setattr(module, "allocator", watched)
    return sizes


@pytest.fixture
def cut(device, monkeypatch):
    """Makes the backend take segments of this many frames."""

    def force(frames):
        for module in (ctc_lattice, cuda):
            monkeypatch.setattr(module, "segment_frames", lambda *_: frames)

    return force


def check(case, device, scratch, cut, spans):
    """Segments change no bit, with or without a gradient, and do save memory."""
    whole = run(case, device, **OPTIONS)
    assert_matches(whole, expected(case, **OPTIONS))
    whole_bytes = sum(scratch)
    for span in spans:
        cut(span)
        scratch.clear()
        torch.testing.assert_close(
            run(case, device, **OPTIONS), whole, rtol=0, atol=0, equal_nan=True
        )
        assert 0 < sum(scratch) < whole_bytes
    loss = fastctc.ctc_loss(*case.to(device), **OPTIONS)
    torch.testing.assert_close(loss.cpu(), whole[0], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("device", BACKENDS, indirect=True)
def test_uneven_lengths(device, scratch, cut):
    """Samples end before, at and after the end of a segment, of which there are 3, 4 and 7."""
    targets = [[1, 2, 2, 3, 1, 4], [3, 1, 3], [], [2, 4], [1, 1, 1], [1, 2, 3]]
    case = by_hand(torch.randn(26, 6, 5), targets, [26, 14, 9, 8, 4, 2])  # two are impossible
    check(case, device, scratch, cut, [9, 7, 4])


@pytest.mark.parametrize("device", BACKENDS, indirect=True)
def test_a_sample_without_frames_or_with_a_bad_value(device, cut):
    x = torch.randn(7, 4, 3)
    x[5, 2, 1] = math.nan
    case = by_hand(x, [[], [1], [1], [2, 1]], [0, 0, 7, 7])
    cut(2)
    loss, grad = run(case, device, **OPTIONS)
    assert loss[:2].tolist() == [0, math.inf]
    assert loss[2].isnan()
    assert_matches((loss[3:], grad[:, 3:]), expected(by_hand(x[:, 3:], [[2, 1]]), **OPTIONS))


@pytest.mark.parametrize("device", BACKENDS, indirect=True)
def test_several_tiles_of_labels(device, scratch, cut, monkeypatch):
    """Three tiles, two with a repeat across their edge, and a target that ends at the edge."""
    if backends.requested_backend() == "triton":
        block = 32 if device.type == "cuda" else 8  # a compiled block is at least a warp
        monkeypatch.setattr(ctc_lattice, "MIN_BLOCK", block)
        monkeypatch.setattr(ctc_lattice, "MAX_BLOCK", block)
        tile, spans = block - 1, [7]
    else:
        tile, spans = 512, [203]
    first = [1 + i % 4 for i in range(2 * tile + 1)]
    targets = [first, [*first[: tile - 1], 2, 2], first[:tile]]
    time = 2 * tile + 11
    case = by_hand(torch.randn(time, 3, 5), targets, [time, tile + 9, tile + 2])
    check(case, device, scratch, cut, spans)


@pytest.mark.parametrize(
    ("shape", "segmented"),
    [
        ((2, 6_000, 32, 1_500), True),
        ((2, 6_000, 5_000, 1_500), True),
        ((2, 9_000, 500, 2_500), True),
        ((32, 750, 32, 200), False),
    ],
)
def test_both_backends_cut_only_long_inputs(fresh_choice, monkeypatch, scratch, shape, segmented):
    """Nothing is launched. torch keeps a float32 alpha and beta for each frame and state."""
    batch, time, width, size = shape
    totals = []
    monkeypatch.setattr(availability, "why_unavailable", lambda *_: None)
    monkeypatch.setattr(cuda.Cuda, "call", cuda_host.caller())
    for module in kernel_modules():
        monkeypatch.setattr(module, "launch", lambda *_, **__: None)
    x = torch.zeros((), requires_grad=True).expand(time, batch, width)
    targets = torch.ones(batch, size, dtype=torch.int64)
    for backend in ("triton", "cuda"):
        scratch.clear()
        with fastctc.use_backend(backend), cuda_host.ignoring_launches():
            fastctc.ctc_loss(x, targets, [time] * batch, [size] * batch, from_logits=True)
        totals.append(sum(scratch) + 4 * batch * time * min(width, size + 1))  # with the posterior
    assert totals[0] == pytest.approx(totals[1], rel=0.005)
    assert (3 * max(totals) <= 8 * batch * time * (2 * size + 1)) == segmented
