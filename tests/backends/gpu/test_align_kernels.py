"""Forced alignment on a GPU, at sizes where a missing barrier would show."""

import pytest
import torch

import fastctc
from devtools.cases.align import random_case
from gpu_cases import capture

release = pytest.mark.release


@pytest.mark.parametrize("backend", ["triton", "cuda"])
@pytest.mark.parametrize(
    "shape",
    [(300, 90, 5, 40), (3, 4_500, 32, 2_500), pytest.param((1, 60_000, 32, 17_000), marks=release)],
)
def test_every_run_gives_the_cpus_path(gpu, calls, backend, shape):
    if backend not in fastctc.available_backends(gpu):
        pytest.skip(f"the {backend} backend cannot run")
    x, targets = random_case(*shape, dtype=torch.bfloat16)
    lengths = [size - torch.arange(len(x)) * size // (2 * len(x)) for size in shape[1::2]]
    wanted = fastctc.forced_align(x, targets, *lengths)
    calls.clear()
    with fastctc.use_backend(backend):
        for _ in range(3):
            results = fastctc.forced_align(x.to(gpu), targets, *lengths)
            assert all(torch.equal(a.cpu(), b) for a, b in zip(results, wanted, strict=True))
    assert calls == [("triton", "align")] * 3  # which serves the cuda backend too


def test_a_capture_is_refused(gpu):
    x, targets = (part.to(gpu) for part in random_case(2, 9, 5, 3))
    with pytest.raises(RuntimeError, match="a CUDA graph cannot capture it"):
        capture(lambda: (x + 1, fastctc.forced_align(x, targets)), gpu)
