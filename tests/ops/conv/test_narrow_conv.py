"""The CPU's kernel for a few channels, which takes long samples a segment at a time."""

import pytest
import torch
from cpu_builds import on_each_cpu_build

from devtools.cases.conv import (
    HALVES,
    assert_matches,
    assert_same_bits,
    check,
    check_bad_lengths,
    depthwise_case,
    expected,
    poisoned,
    run,
    upstream_for,
)

pytestmark = on_each_cpu_build


@pytest.mark.parametrize("channels", [1, 3, 8, 17, 48])
@pytest.mark.parametrize(("size", "padding"), [(1, "same"), (4, "causal"), (9, (1, 7))])
def test_every_remainder_of_a_vector(device, channels, size, padding):
    check(depthwise_case(2, 131, channels, size), device, padding=padding, residual=size == 9)


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("gate", [False, True])
@pytest.mark.parametrize("size", [3, 255])
def test_segments_with_nan_in_the_padding(device, threads, size, gate, activation):
    case = depthwise_case(4, 1_100, 5, size, gate=gate)
    case["weight"] /= size**0.5
    options = dict(lengths=[1_100, 0, 513, 2], activation=activation)
    wanted = expected(case, **options)
    for count in (1, 2):
        threads(count)
        assert_matches(run(poisoned(case, options["lengths"]), device, **options), wanted)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (1, 0, 2)])
def test_layouts_and_dtypes(device, order, dtype):
    case = depthwise_case(2, 150, 6, 4, gate=True, dtype=dtype)
    for name in ("x", "gate"):
        case[name] = case[name].permute(order).contiguous().permute(order)
    check(case, device, activation="silu", lengths=[150, 77])


@pytest.mark.parametrize("frame", [0, 70, 139])
def test_nan_in_a_frame_reaches_what_it_does_in_torch(device, frame):
    case = depthwise_case(1, 140, 3, 5)
    case["x"][0, frame, 1] = torch.nan
    found = run(case, device)
    for name, wanted in expected(case).items():
        assert torch.equal(found[name].isnan(), wanted.isnan()), name


@pytest.mark.parametrize("size", [1, 3, 31])
@pytest.mark.parametrize("gate", [False, True])
def test_a_padded_clip_has_the_bits_that_it_has_alone(device, size, gate):
    case = depthwise_case(1, 140, 5, size, gate=gate)
    upstream = upstream_for(case)
    padded = run(case, device, upstream=upstream, lengths=[20])
    cut = {name: case[name][:, :20] for name in ("x", "gate") if name in case}
    alone = run(case | cut, device, upstream=upstream[:, :20])
    for name in ("out", *cut):
        assert_same_bits(padded[name][:, :20], alone[name])


def test_bad_lengths(device, monkeypatch):
    monkeypatch.setattr("fastctc._ops.conv.convolution.check_lengths", lambda *_: None)
    check_bad_lengths(depthwise_case(3, 130, 4, 3), device)
