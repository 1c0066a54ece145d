"""Both convolutions against float64, on every backend."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastctc
from devtools.cases.conv import (
    HALVES,
    assert_matches,
    assert_same_bits,
    check,
    check_bad_lengths,
    depthwise_case,
    expected,
    gate_case,
    on_native,
    padding_mask,
    poisoned,
    run,
    torchs,
    upstream_for,
)


def one_of_each(*shape, **options):
    return [depthwise_case(*shape, gate=True, **options), gate_case(*shape, **options)]


@pytest.mark.parametrize(
    ("size", "padding"),
    [(1, "same"), (3, "same"), (4, "causal"), (7, (1, 5)), (9, (0, 8)), (15, "same"), (31, "same")],
)
def test_depthwise(device, size, padding):
    case = depthwise_case(1, 37, 19, size, gate=size in (1, 4, 9))
    check(case, device, padding=padding, residual=size in (1, 7, 31))


@pytest.mark.parametrize(
    ("activation", "size", "padding"),
    [(None, 4, "same"), ("gelu", 31, "same"), ("silu", 7, "causal")],
)
def test_gate(device, activation, size, padding):
    check(gate_case(1, 37, 29, size), device, activation=activation, padding=padding, eps=1e-3)


def test_without_a_bias(device):
    for case in one_of_each(1, 9, 16, 3):
        del case["bias"]
        check(case, device)


@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision_is_rounded_once(device, dtype):
    depthwise, gate = one_of_each(1, 21, 27, 5, dtype=dtype)
    for case, options in [(depthwise, {"residual": True}), (gate, {"activation": "gelu"})]:
        actual = run(case, device, **options)
        assert {result.dtype for result in actual.values()} == {dtype}
        assert_matches(actual, expected(case, **options))


def test_several_tiles_and_strips_with_nan_in_the_padding(device):
    """The lengths end inside a tile, on the edge of one, and before the first."""
    lengths = [135, 128, 0]
    for case in one_of_each(3, 140, 40, 6):
        upstream = upstream_for(case).masked_fill(padding_mask(case["x"], lengths), torch.nan)
        options = {"lengths": lengths} | ({"activation": "gelu"} if "norm_weight" in case else {})
        actual = run(poisoned(case, lengths), device, upstream=upstream, **options)
        assert_matches(actual, expected(case, **options))
        for name in actual.keys() & {"out", "x", "gate"}:
            assert not actual[name].masked_select(padding_mask(case["x"], lengths)).any(), name


@on_native
def test_wide_frames(device):
    """More channels than a kernel of the norm takes in one step."""
    case = gate_case(1, 2, 2100, 1)
    case["x"][..., -1000:] += 3
    check(case, device, frozen=("weight",))


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(lambda x: torch.cat([x, x], -1).chunk(2, -1)[1], id="chunk"),
        pytest.param(lambda x: x.transpose(0, 1).contiguous().transpose(0, 1), id="time-major"),
        pytest.param(lambda x: x.mT.contiguous().mT, id="channels-first"),
        pytest.param(lambda x: torch.cat([x[..., :1], x], -1)[..., 1:], id="misaligned"),
        pytest.param(lambda x: x[:1, :, :1].expand_as(x), id="expanded"),
    ],
)
def test_any_strides(device, layout):
    for case in one_of_each(2, 5, 16, 3):
        case = {k: layout(v.to(device)) if v.dim() == 3 else v for k, v in case.items()}
        case["bias"] = case["bias"].repeat_interleave(2).to(device)[::2]
        before = {k: v.cpu().clone() for k, v in case.items()}
        upstream = layout(upstream_for(case).to(device))
        actual = run(case, device, upstream=upstream)
        assert_matches(actual, expected(before, upstream=upstream.cpu()))
        assert_same_bits({k: v.cpu() for k, v in case.items()}, before)


@pytest.mark.parametrize("strides", [(1 << 31, 16, 1), (16, 1 << 30, 1), (3, 1, 150_000_000)])
def test_offsets_past_two_to_the_31(device, strides):
    case = gate_case(2, 3, 8, 3, dtype=torch.float16)
    with torch.device(device):
        torch.use_deterministic_algorithms(False)  # which would touch all those pages
        x = torch.empty_strided(case["x"].shape, strides, dtype=torch.float16).copy_(case["x"])
        torch.use_deterministic_algorithms(True)
    assert_matches(run(case | {"x": x}, device), expected(case))


@pytest.mark.parametrize("shape", [(0, 5, 4, 3), (2, 0, 4, 3), (2, 5, 0, 3)])
def test_empty_input(device, shape):
    for case in one_of_each(*shape):
        wanted = {k: torch.zeros_like(v) for k, v in case.items()} | {"out": torch.zeros(shape[:3])}
        assert_same_bits(run(case, device, lengths=[0] * shape[0]), wanted)


def test_each_gradient_alone(device):
    for case in one_of_each(1, 6, 8, 2):
        for name in case:
            check(case, device, frozen=case.keys() - {name}, lengths=[5])


@pytest.mark.parametrize("activation", [None, "gelu", "silu"])
def test_a_constant_frame_with_a_tiny_eps_in_float16(device, activation):
    case = gate_case(1, 6, 27, 3, dtype=torch.float16)
    case["x"][0, 1:4] = torch.tensor([0.0, 1.7, -0.3])[:, None]
    # Such a frame's gradient is a million times the upstream one, which float16 must have room for.
    options = dict(eps=1e-12, activation=activation, upstream=upstream_for(case) / 4096)
    actual = run(case, device, **options)
    assert all(result.isfinite().all() for result in actual.values())
    assert_matches(actual, expected(case, **options))


def test_a_large_mean_does_not_cancel_the_variance(device):
    case = gate_case(1, 4, 32, 3)
    case["x"][..., 32:] += 1000  # float32 holds that mean to 3e-5
    assert_matches(run(case, device), expected(case), tolerance=5e-5)


@pytest.mark.parametrize(
    ("scale", "activation", "dtype"),
    [(1e-3, None, torch.float32), (1e-5, "gelu", torch.float32), (1e-5, "silu", torch.bfloat16)],
)
def test_a_norm_weight_far_below_its_bias(device, scale, activation, dtype):
    """The norm's result then keeps few digits of its input, so backward must not work from it."""

    def by_halves(results):  # the gate's gradient is far larger, and would hide the other half
        gate, x = results["x"].chunk(2, -1)
        return results | {"gate": gate, "x": x}

    case = gate_case(2, 21, 40, 5, dtype=dtype)
    case["norm_weight"] *= scale
    case["norm_bias"].fill_(1)
    options = dict(activation=activation, lengths=[21, 13])
    assert_matches(by_halves(run(case, device, **options)), by_halves(expected(case, **options)))


@pytest.mark.parametrize("activation", ["gelu", "silu"])
def test_activations_over_their_whole_range(device, activation):
    """With a zero weight and a bias of 1 the result is act(a), and its gradient act'(a)."""
    a = torch.cat([torch.linspace(-12, 12, 3194), torch.tensor([0, 1e-30, 90, -90, 1e30, -1e30])])
    case = gate_case(1, 100, 32, 1) | {"weight": torch.zeros(32, 1, 1), "bias": torch.ones(32)}
    case["x"][..., :32] = a.view(100, 32)
    options = dict(activation=activation, upstream=torch.ones(1, 100, 32))
    actual, wanted = run(case, device, **options), expected(case, **options)
    for name, atol in [("out", 1e-12), ("x", 3e-7)]:
        torch.testing.assert_close(actual[name].double(), wanted[name], rtol=5e-6, atol=atol)


def test_nan_that_counts_reaches_what_it_does_in_torch(device):
    for case in one_of_each(1, 20, 8, 5):
        case["x"][0, 9, -1] = torch.nan
        options = {"activation": "gelu"} if "norm_weight" in case else {}
        actual, wanted = run(case, device, **options), expected(case, **options)
        assert 0 < wanted["out"].isnan().sum() < wanted["out"].numel()
        for name, exact in wanted.items():
            assert torch.equal(actual[name].isnan(), exact.isnan()), name


def test_a_zero_upstream_gradient_gives_zeros(device):
    for case in one_of_each(1, 9, 8, 3):
        actual = run(case, device, upstream=torch.zeros(1, 9, 8))
        assert not any(actual[name].any() for name in case)


def test_an_unchecked_bad_length_makes_its_sample_nan(device, monkeypatch):
    """What happens on a GPU, where lengths are not copied to the host."""
    monkeypatch.setattr("fastctc._ops.conv.convolution.check_lengths", lambda *args: None)
    check_bad_lengths(gate_case(3, 6, 8, 3), device)


@on_native
def test_every_vector_tail(device):
    for channels in [*range(3, 18), 31, 33]:
        dtype = [torch.float32, *HALVES][channels % 3]
        for case in one_of_each(1, 9, channels, 3, dtype=dtype):
            assert_matches(run(case, device), expected(case), tolerance=1e-5)


@on_native
def test_random_shapes_and_options(device):
    @settings(max_examples=25)
    @given(st.data())
    def one(data):
        batch, time = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 300))
        size = data.draw(st.integers(1, 40) | st.integers(41, 255))
        left = data.draw(st.integers(0, size - 1))
        rest = data.draw(st.lists(st.integers(0, time), min_size=batch - 1, max_size=batch - 1))
        options = dict(lengths=[*rest, time], padding=(left, size - 1 - left))
        shape = (batch, time, data.draw(st.integers(8, 40)), size)
        if data.draw(st.booleans()):
            case = gate_case(*shape)
            options["activation"] = data.draw(st.sampled_from([None, "gelu", "silu"]))
        else:
            case = depthwise_case(*shape, gate=data.draw(st.booleans()))
            options["residual"] = data.draw(st.booleans())
        actual = run(poisoned(case, options["lengths"]), device, **options)
        assert_matches(actual, expected(case, **options))

    one()


@on_native
def test_more_tiles_than_partial_sums(device):
    case, lengths = depthwise_case(260, 3, 8, 3, gate=True), torch.arange(260) % 4
    live = ~padding_mask(case["x"], lengths)
    wanted = expected(case, op=lambda x, **rest: torchs(x=x * live, **rest) * live)
    assert_matches(run(case, device, lengths=lengths), wanted)


@pytest.mark.parametrize("device", ["triton"], indirect=True)
def test_a_triton_program_that_takes_several_tiles(device, monkeypatch):
    from fastctc.kernels.conv import launchers as conv
    from fastctc.kernels.conv import norm as conv_norm

    monkeypatch.setattr(conv, "_MAX_GROUPS", 2)
    check(gate_case(3, 130, 8, 3), device, lengths=[3, 130, 129])
    monkeypatch.setattr(conv_norm, "_TILE", 32)  # and a frame that takes several blocks
    monkeypatch.setattr(conv_norm, "_BACKWARD_TILE", 32)
    monkeypatch.setattr(conv_norm, "_MAX_STRIPS", 2)
    check(gate_case(1, 2, 70, 1), device)


@pytest.mark.parametrize("device", ["triton"], indirect=True)
@pytest.mark.parametrize(
    ("size", "padding", "groups"),
    [(31, "same", 2), (8, "causal", 1), (8, (0, 7), 4), (70, (9, 60), 2)],
)
def test_a_triton_program_carries_its_halo(device, monkeypatch, size, padding, groups):
    """Programs start and stop inside samples, which end inside a halo and on a tile's edge."""
    from fastctc.kernels.conv import launchers as conv

    monkeypatch.setattr(conv, "_MAX_GROUPS", groups)
    lengths = [300, 258, 128]
    for case in one_of_each(3, 300, 8, size):
        options = dict(lengths=lengths, padding=padding)
        actual = run(poisoned(case, lengths), device, **options)
        assert_matches(actual, expected(case, **options))


@pytest.mark.parametrize("shape", [(1, 700, 40, 31), (3, 150, 600, 9)])
def test_any_number_of_threads(threads, shape):
    """Only the order in which the parameters' gradients add up may depend on it."""
    case, lengths = gate_case(*shape), [shape[1] - 70 * b for b in range(shape[0])]
    options = dict(activation="gelu", lengths=lengths)
    wanted, results = expected(case, **options), []
    for count in (1, 2, 5):
        threads(count)
        results.append(run(case, **options))
        assert_matches(results[-1], wanted)
        assert_same_bits(run(case, **options), results[-1])
        assert all(torch.equal(results[-1][name], results[0][name]) for name in ("out", "x"))


def test_float64_runs_on_the_reference(calls):
    case = gate_case(2, 9, 5, 4, dtype=torch.float64)
    options = dict(activation="gelu", lengths=[9, 4])
    assert_matches(run(case, **options), expected(case, **options), tolerance=1e-13)
    assert calls == [("reference", "conv_forward"), ("reference", "conv_backward")]
    with fastctc.use_backend("cpu"), pytest.raises(RuntimeError, match="only the reference"):
        run(case)
