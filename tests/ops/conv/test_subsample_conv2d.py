"""`subsample_conv2d` beside torch's convolutions in float64."""

import os
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastctc
from devtools import simulated_gpu
from devtools.cases.tokens import assert_all_close, differentiate
from fastctc._ops.conv.subsample_conv2d import plain_subsample_conv2d


def make(batch, time, bins, channels, dtype=torch.float32):
    """Multiples of 1/8, whose first sums are exact. So ReLU's kink, which some of them meet, is at
    the same entries in every dtype."""
    filters, bias = (channels, 1, 3, 3), (channels,)
    shapes = [(batch, time, bins), filters, bias, filters, bias]
    return [(torch.randint(-8, 9, shape) / 8).to(dtype) for shape in shapes]


def run(tensors, device="cpu", op=fastctc.subsample_conv2d, **options):
    def weighted(*tensors, **options):
        out = op(*tensors, **options)
        return out * (torch.arange(out.numel(), device=out.device) % 7 - 2).view(out.shape)

    return differentiate(weighted, tensors, device, **options)


def exact(tensors, **options):
    return run([x.double() for x in tensors], op=plain_subsample_conv2d, **options)


@pytest.mark.parametrize("padding", ["same", "causal"])
@pytest.mark.parametrize(("time", "bins"), [(1, 1), (2, 4), (3, 3), (4, 6), (5, 2), (6, 5)])
def test_every_remainder_of_the_sizes(device, calls, time, bins, padding):
    tensors = make(1, time, bins, 3)
    assert_all_close(run(tensors, device, padding=padding), exact(tensors, padding=padding))
    assert [name for _, name in calls] == ["subsample_forward", "subsample_backward"]


@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize("padding", ["same", "causal"])
def test_every_remainder_of_the_lengths(device, activation, padding):
    tensors = make(6, 7, 3, 17)
    options = dict(lengths=[7, 0, 1, 2, 4, 5], activation=activation, padding=padding)
    assert_all_close(run(tensors, device, **options), exact(tensors, **options))


def test_several_tasks_and_blocks_of_channels(device):
    tensors = make(2, 70, 2, 133)
    assert_all_close(run(tensors, device, lengths=[70, 33]), exact(tensors, lengths=[70, 33]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_rounds_only_the_results(device, dtype):
    tensors = make(2, 9, 6, 24, dtype)
    found = run(tensors, device)
    assert {x.dtype for x in found} == {dtype}
    assert_all_close(found, exact(tensors), torch.finfo(dtype).eps)


def test_nan_past_the_frame_after_a_sample_reaches_nothing(device):
    tensors = make(2, 14, 4, 5)
    wanted = exact(tensors, lengths=[14, 5])
    tensors[0][1, 6:] = torch.nan
    assert_all_close(run(tensors, device, lengths=[14, 5]), wanted)


@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_nan_in_a_frame_that_counts_is_not_hidden(device, activation):
    tensors = make(1, 12, 4, 5)
    tensors[0][0, 0, 0] = torch.nan
    found = run(tensors, device, activation=activation)[0]
    assert torch.equal(found.isnan(), exact(tensors, activation=activation)[0].isnan())
    assert found[0, 0, 0].isnan().all()


# The simulated GPU's values come from the CPU's kernel, whose lengths the host always checks.
WITH_UNCHECKED_LENGTHS = (
    ["reference"] if os.getenv(simulated_gpu.VARIABLE) else ["reference", "triton"]
)


@pytest.mark.parametrize("device", WITH_UNCHECKED_LENGTHS, indirect=True)
@pytest.mark.parametrize("length", [-1, 10, 1 << 32])
def test_a_bad_length_that_the_host_cannot_see_gives_nan(device, monkeypatch, length):
    monkeypatch.setattr("fastctc._ops.conv.subsample_conv2d.check_lengths", lambda *_: None)
    out, by_x, by_weight, *_ = run(make(2, 9, 4, 3), device, lengths=[9, length])
    assert all(x.isnan().all() for x in (out[1], by_x[1], by_weight))
    assert not any(x[0].isnan().any() for x in (out, by_x))


@pytest.mark.parametrize("shape", [(0, 5, 4, 3), (2, 5, 4, 0)])
def test_no_samples_or_no_channels(device, shape):
    out, *gradients = run(make(*shape), device)
    assert out.shape == (shape[0], 2, 1, shape[3])
    assert not any(gradient.any() for gradient in gradients)


def test_the_result_does_not_depend_on_the_threads(request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    tensors = [x + torch.rand_like(x) for x in make(3, 150, 20, 70)]
    results = []
    for count in (1, 3):
        torch.set_num_threads(count)
        results.append(run(tensors, lengths=[150, 77, 3]))
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("bias", [True, False])
def test_the_module_starts_as_torchs_layers_do(bias):
    torch.manual_seed(0)
    first = nn.Conv2d(1, 4, 3, stride=2, padding=1, bias=bias)
    depthwise = nn.Conv2d(4, 4, 3, stride=2, padding=1, groups=4, bias=bias)
    torch.manual_seed(0)
    module = pickle.loads(pickle.dumps(fastctc.SubsampleConv2d(4, bias=bias, activation="silu")))
    x = torch.randn(2, 11, 8)
    wanted = depthwise(F.silu(first(x[:, None]))).permute(0, 2, 3, 1)
    torch.testing.assert_close(module(x), wanted)
    assert repr(module) == "SubsampleConv2d(4, activation='silu', padding='same')"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(x=torch.ones(2, 1, 9, 4)), r"x must have shape \(B, T, F\)"),
        (dict(x=torch.ones(2, 0, 4)), "at least one frame"),
        (dict(x=torch.ones(1).expand(2, 9, 1 << 23)), "above the limit"),
        (dict(weight=torch.ones(3, 1, 5, 5)), r"weight must have shape \(C, 1, 3, 3\)"),
        (dict(depthwise_weight=torch.ones(3, 3, 3, 3)), "depthwise_weight must have shape"),
        (dict(depthwise_bias=torch.ones(4)), "depthwise_bias must have shape"),
        (dict(lengths=[9]), "lengths must have shape"),
        (dict(lengths=[9, 10]), "lengths"),
        (dict(activation="gelu"), "activation must be 'relu' or 'silu'"),
        (dict(padding="valid"), "padding must be 'same' or 'causal'"),
    ],
)
def test_bad_arguments_are_named(change, message):
    names = ["x", "weight", "bias", "depthwise_weight", "depthwise_bias"]
    with pytest.raises(ValueError, match=message):
        fastctc.subsample_conv2d(**dict(zip(names, make(2, 9, 4, 3), strict=True)) | change)
