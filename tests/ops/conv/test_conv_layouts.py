"""`causal_conv1d_fn` on input with adjacent frames, whose results on a GPU keep that layout."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import fastctc
from devtools.cases.conv import (
    GPU,
    assert_matches,
    causal,
    depthwise_case,
    expected,
    packed,
    poisoned,
    run,
    upstream_for,
)
from fastctc._core.routes import ROUTES
from fastctc._ops.conv import convolution
from op_cases import slow
from torch_features import needs_jit_trace

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
ALONG_TIME = ["_time_forward_kernel", "_time_backward_kernel"]
on_triton = pytest.mark.parametrize("device", ["triton"], indirect=True)
on_gpu_backends = pytest.mark.parametrize(
    "device", sorted({"triton", "cuda-forward", "reference", *GPU}), indirect=True
)

# Each gives the values of a (B, T, C) tensor another place in memory.
LAYOUTS = {
    "contiguous": lambda x: x.mT.contiguous().mT,
    "half of the channels": lambda x: torch.cat([x.mT, x.mT], 1).contiguous().chunk(2, 1)[1].mT,
    "channels outermost": lambda x: x.permute(2, 0, 1).contiguous().permute(1, 2, 0),
    "later frames": lambda x: torch.cat([x.mT[..., :8], x.mT], 2).contiguous()[..., 8:].mT,
    "unaligned": lambda x: torch.cat([x.new_ones(1), x.mT.flatten()])[1:].view(x.mT.shape).mT,
    "channels last": lambda x: x.contiguous(),
}


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(convolution, "_is_on_gpu", lambda x: True)


@pytest.fixture
def launches(monkeypatch):
    """The name and the settings of each launch of the kernels that go along time."""
    pytest.importorskip("triton")
    from fastctc.kernels.common import launch
    from fastctc.kernels.conv import along_time as conv_time

    seen = {}

    def spy(kernel, *arguments, **settings):
        seen[kernel.__name__] = settings
        launch.launch(kernel, *arguments, **settings)

    monkeypatch.setattr(conv_time, "launch", spy)
    return seen


def run_in(layout, case, device, upstream_layout="contiguous", upstream=None, **options):
    upstream = upstream_for(case) if upstream is None else upstream
    case = case | {"x": LAYOUTS[layout](case["x"].to(device))}
    upstream = LAYOUTS[upstream_layout](upstream.to(device))
    return run(case, device, op=causal, upstream=upstream, **options)


def compare(layout, case, device, upstream_layout="contiguous", **options):
    actual = run_in(layout, case, device, upstream_layout, **options)
    assert_matches(actual, expected(case, padding="causal", **options))
    return actual


@on_gpu_backends
@pytest.mark.parametrize("size", [4, 6])
@pytest.mark.parametrize(
    ("layout", "strides"),
    [
        ("contiguous", (120, 1, 24)),
        ("half of the channels", (120, 1, 24)),
        ("later frames", (120, 1, 24)),
        ("channels outermost", (24, 1, 48)),
        ("channels last", (120, 5, 1)),
    ],
)
def test_results_have_one_layout_on_every_backend(device, as_on_a_gpu, layout, strides, size):
    actual = compare(layout, depthwise_case(2, 24, 5, size), device, activation="silu")
    assert actual["out"].stride() == actual["x"].stride() == strides


@pytest.mark.parametrize("place", ["cpu", "cuda"])
@pytest.mark.parametrize("follows_layout", [False, True])
def test_fake_results_have_that_layout(place, follows_layout):
    registered = ROUTES["depthwise_conv1d"].registered
    options = convolution.Options(3, follows_layout=follows_layout)
    with FakeTensorMode():
        x = torch.empty_strided((2, 24, 5), (120, 1, 24), device=place)
        weight = torch.empty(5, 1, 4, device=place)
        inputs = convolution.Inputs(x, None, None, None, weight, None, None, None, None)
        needs = [True] + [False] * 7
        (out,), saved = registered.forward("auto", inputs, options, needs)
        grad = registered.backward("auto", saved, options, needs, [out])[0]
    wanted = (120, 1, 24) if follows_layout and place == "cuda" else (120, 5, 1)
    assert out.stride() == grad.stride() == wanted


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("way", ["compile", "export", pytest.param("jit", marks=needs_jit_trace)])
def test_a_traced_result_can_be_viewed_as_an_eager_one(as_on_a_gpu, way):
    class Flat(torch.nn.Module):
        def forward(self, x, weight):
            return fastctc.causal_conv1d_fn(x, weight, activation="silu").view(-1)

    case = dict(x=torch.randn(2, 5, 24), weight=torch.randn(5, 4))
    if way == "compile":
        torch._dynamo.reset()
        traced = torch.compile(Flat(), fullgraph=True, dynamic=True, backend="aot_eager")
    elif way == "export":
        traced = torch.export.export(Flat(), (), case).module()
    else:
        traced = torch.jit.trace(Flat(), tuple(case.values()))
    upstream = torch.randn(240)
    assert_matches(run(case, op=traced, upstream=upstream), run(case, op=Flat(), upstream=upstream))


def test_on_a_cpu_the_results_have_their_channels_last():
    actual = compare("contiguous", depthwise_case(2, 24, 5, 4), "cpu")
    assert actual["out"].is_contiguous()
    assert actual["x"].is_contiguous()


@on_gpu_backends
@pytest.mark.parametrize("frozen", [(), ("x",)])
def test_depthwise_conv1d_stays_contiguous(device, as_on_a_gpu, frozen):
    case, options = depthwise_case(2, 24, 5, 4), dict(padding="causal", frozen=frozen)
    actual = run(case | {"x": LAYOUTS["contiguous"](case["x"])}, device, **options)
    assert_matches(actual, expected(case, **options))
    assert actual["out"].is_contiguous()


@on_triton
@pytest.mark.parametrize(
    ("layout", "time", "size", "dtype", "alignment"),
    [
        ("contiguous", 264, 4, BF16, 8),
        ("half of the channels", 264, 3, F16, 8),
        ("channels outermost", 136, 4, F32, 4),
        ("later frames", 24, 2, BF16, 8),
        ("contiguous", 260, 4, F16, 4),
        ("contiguous", 258, 4, BF16, 2),
        ("contiguous", 130, 3, F32, 2),
        ("contiguous", 257, 4, BF16, 1),
        ("unaligned", 16, 4, F16, 1),
        ("contiguous", 2, 4, F32, 2),
        ("contiguous", 9, 1, F32, 1),
    ],
    ids=str,
)
@pytest.mark.parametrize("upstream_layout", ["contiguous", slow("channels last")])
def test_each_alignment(
    device, as_on_a_gpu, launches, layout, time, size, dtype, alignment, upstream_layout
):
    case = depthwise_case(2, time, 9, size, dtype=dtype)
    compare(layout, case, device, upstream_layout, activation="silu")
    assert [launches[name]["ALIGNMENT"] for name in ALONG_TIME] == [alignment] * 2


@on_triton
@pytest.mark.parametrize("upstream_layout", ["channels last", "unaligned", "channels outermost"])
def test_an_upstream_gradient_in_another_layout(device, as_on_a_gpu, launches, upstream_layout):
    compare("contiguous", depthwise_case(3, 136, 17, 4, dtype=F16), device, upstream_layout)
    assert list(launches) == ALONG_TIME


@on_triton
def test_an_expanded_upstream_gradient(device, as_on_a_gpu, launches):
    case, upstream = depthwise_case(2, 24, 5, 4), torch.ones((), device=device).expand(2, 24, 5)
    given = case | {"x": LAYOUTS["contiguous"](case["x"])}
    actual = run(given, device, op=causal, upstream=upstream)
    assert_matches(actual, expected(case, padding="causal", upstream=upstream))
    assert list(launches) == ALONG_TIME


@on_triton
@pytest.mark.parametrize(("time", "size"), [(136, 4), (2, 4), (7, 2)])
def test_initial_states(device, as_on_a_gpu, launches, time, size):
    case = depthwise_case(2, time, 9, size, state=size - 1)
    compare("contiguous", case, device, activation="silu")
    assert list(launches) == ALONG_TIME


@on_triton
@pytest.mark.parametrize("frozen", [["x"], ["weight", "bias"], ["x", "weight"]], ids="+".join)
def test_only_some_gradients(device, as_on_a_gpu, launches, frozen):
    case = depthwise_case(2, 24, 5, 4, state=3)
    compare("contiguous", case, device, activation="silu", frozen=frozen)
    assert list(launches) == ALONG_TIME


@on_triton
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_nan_stays_in_its_document_and_out_of_padding(device, as_on_a_gpu, launches, dtype):
    """Documents end inside packs and tiles, and at their edges."""
    seq_idx = packed([7, 1, 2, -3, 115, 127, 2, -7], [-1, 127, 128, 1, 7])
    case = depthwise_case(2, 264, 3, 4, dtype=dtype)
    options = dict(activation="silu", seq_idx=seq_idx)
    wanted = expected(case, padding="causal", **options)
    case, padding = poisoned(case, seq_idx=seq_idx), seq_idx[..., None] < 0
    upstream = upstream_for(case).masked_fill(padding, torch.nan)
    assert_matches(run_in("contiguous", case, device, upstream=upstream, **options), wanted)

    spoiled = seq_idx[..., None] == 2
    case["x"] = case["x"].masked_fill(spoiled, torch.nan)
    upstream = upstream.masked_fill(spoiled, torch.nan)
    actual = run_in("contiguous", case, device, upstream=upstream, **options)
    for name in ("out", "x"):
        assert torch.equal(actual[name].isnan(), spoiled.expand(2, 264, 3))
        rest = [{name: results[name].masked_fill(spoiled, 0)} for results in (actual, wanted)]
        assert_matches(*rest)
    assert list(launches) == ALONG_TIME


@on_triton
@pytest.mark.parametrize("groups", [1, 2, 9])
def test_programs_begin_and_end_inside_samples(device, as_on_a_gpu, launches, monkeypatch, groups):
    from fastctc.kernels.conv import along_time as conv_time

    monkeypatch.setattr(conv_time, "_SHORTEST_SHARE", 1)
    monkeypatch.setattr(conv_time, "_MAX_GROUPS", groups)
    compare("contiguous", depthwise_case(3, 300, 3, 4), device, activation="silu")
    assert list(launches) == ALONG_TIME


@on_triton
@pytest.mark.parametrize("strides", [((1 << 31) + 8, 1, 8), (8, 1, 150_000_000)])
def test_offsets_past_two_to_the_31(device, as_on_a_gpu, launches, strides):
    case = depthwise_case(2, 8, 16, 4, dtype=F16)
    torch.use_deterministic_algorithms(False)  # which would touch all those pages
    x = torch.empty_strided(case["x"].shape, strides, dtype=F16, device=device)
    torch.use_deterministic_algorithms(True)
    x.copy_(case["x"])
    actual = run(case | {"x": x}, device, op=causal, upstream=x)
    assert_matches(actual, expected(case, padding="causal", upstream=case["x"]))
    assert list(launches) == ALONG_TIME


@on_gpu_backends
@pytest.mark.parametrize("frozen", [(), ("x",)])
@pytest.mark.parametrize("shape", [(0, 8, 3), (2, 0, 3), (2, 8, 0), (2, 1, 3), (1, 8, 1)], ids=str)
def test_slices_with_few_elements(device, as_on_a_gpu, shape, frozen):
    batch, time, channels = shape
    case = depthwise_case(*shape, 4)
    x = torch.empty(2, 3, 8, device=device).mT[:batch, :time, :channels].copy_(case["x"])
    actual = run(case | {"x": x}, device, op=causal, frozen=frozen)
    if x.numel():
        assert_matches(actual, expected(case, padding="causal", frozen=frozen))
    else:
        assert actual["out"].shape == shape
        assert not any(result.any() for result in actual.values())
