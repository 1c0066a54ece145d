"""How the GPU backends share out a convolution without a norm: programs that take several tiles,
and that begin and end inside samples and documents."""

import pytest
import torch

from devtools import cuda_host
from devtools.cases.conv import (
    FRAMES,
    assert_matches,
    depthwise_case,
    expected,
    gate_case,
    glu_case,
    packed,
    poisoned,
    run,
    upstream_for,
)

HOST = ["cuda-forward", "cuda-reverse"]
CUDA = HOST + ["cuda-gpu"] * torch.cuda.is_available()
GATES = dict(gate=True, input_gate=True)
LENGTHS = [300, 130, 0]
# Tiles end at frames 128 and 256. Documents end there, just before and just after, and span them.
ROWS = packed([127, 2, 126, -3, 42], [-1, 127, 128, 1, 43], [300])


def compare(kind, device, size, left, repeats=1, channels=8, dtype=torch.float32):
    shape, options = (3 * repeats, 300, channels, size), dict(padding=(left, size - 1 - left))
    masks = dict(lengths=LENGTHS * repeats)
    if kind == "glu":
        case = glu_case(*shape, dtype=dtype)
    elif kind == "stream":
        case = depthwise_case(*shape, **GATES, state=left, dtype=dtype)
        options |= dict(residual=True, activation="silu")
    else:
        case = depthwise_case(*shape, gate=kind == "packed, gated", dtype=dtype)
        masks = dict(seq_idx=ROWS.repeat(repeats, 1))
    actual = run(poisoned(case, **masks), device, **options, **masks)
    assert_matches(actual, expected(case, **options, **masks), tolerance=4e-6)


@pytest.mark.parametrize("device", ["triton"], indirect=True)
@pytest.mark.parametrize(
    ("kind", "size", "left", "groups"),
    [
        ("glu", 6, 5, 2),
        ("stream", 6, 2, 5),
        ("packed", 6, 2, 2),
        ("packed, gated", 9, 8, 5),
        ("stream", 3, 1, 2),
        ("packed", 4, 1, 2),
        pytest.param("stream", 200, 150, 5, marks=pytest.mark.release),
        pytest.param("packed", 200, 50, 5, marks=pytest.mark.release),
    ],
)
def test_tritons_programs(device, monkeypatch, kind, size, left, groups):
    from fastctc.kernels.conv import launchers, short

    for module in (launchers, short):
        monkeypatch.setattr(module, "_MAX_GROUPS", groups)
    compare(kind, device, size, left)


@pytest.mark.parametrize("device", CUDA, indirect=True)
@pytest.mark.parametrize(("size", "left"), [(3, 1), (6, 2)])
@pytest.mark.parametrize("kind", ["glu", "stream", "packed", "packed, gated"])
def test_cudas_blocks(device, kind, size, left):
    """There are more tiles than groups of blocks."""
    compare(kind, device, size, left, repeats=30, dtype=torch.bfloat16)


@pytest.mark.parametrize("device", HOST, indirect=True)
def test_long_kernels_on_a_gpu_with_little_shared_memory(device):
    """The tiles are then shorter than the halo and than the state."""
    with cuda_host.with_shared_memory(64 << 10):
        for kind in ("glu", "stream", "packed, gated"):
            compare(kind, device, 255, 200)
        for size in (31, 255):
            case, options = gate_case(3, 300, 12, size), dict(lengths=LENGTHS, activation="gelu")
            assert_matches(run(case, device, **options), expected(case, **options))


@pytest.mark.parametrize("device", ["triton", *CUDA], indirect=True)
@pytest.mark.parametrize("size", [4, 5])
@pytest.mark.parametrize("strides", [(1 << 31, 16, 1), (16, 1 << 30, 1), (3, 1, 150_000_000)])
def test_offsets_past_two_to_the_31(device, size, strides):
    """All the `(B, T, C)` inputs are one tensor, whose last frame is a document of its own."""
    case = depthwise_case(2, 3, 16, size, dtype=torch.float16)
    torch.use_deterministic_algorithms(False)  # which would touch all those pages
    x = torch.empty_strided(case["x"].shape, strides, dtype=torch.float16, device=device)
    torch.use_deterministic_algorithms(True)
    x.copy_(upstream_for(case))
    case |= dict.fromkeys(FRAMES, x)
    options = dict(upstream=x, padding=(3, size - 4), residual=True, activation="silu")
    for more, masks in [({}, dict(seq_idx=packed([2, 1], [2, 1]))), (dict(initial_state=x), {})]:
        actual = run(case | more, device, **options, **masks)
        assert_matches(actual, expected(case | more, **options, **masks))
