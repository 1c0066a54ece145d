"""Input gates, activations, packed rows and initial states against float64, on every backend."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import fastctc
from devtools.cases.conv import (
    FRAMES,
    HALVES,
    NATIVE,
    assert_matches,
    assert_same_bits,
    check,
    check_bad_lengths,
    depthwise_case,
    expected,
    glu_case,
    on_native,
    ours,
    packed,
    padding_mask,
    poisoned,
    run,
    upstream_for,
)

BOTH_GATES = dict(gate=True, input_gate=True)
SILU = dict(activation="silu")


def one_of_each(batch, time, channels, size, **how):
    """Cases and their options, which between them have every prologue and epilogue."""
    shape, lengths = (batch, time, channels, size), [max(time - b - 1, 0) for b in range(batch)]
    seq_idx = (torch.arange(time) // 3 - 1).expand(batch, time)
    stream = depthwise_case(*shape, **BOTH_GATES, state=size - 1, **how)
    return [
        (glu_case(*shape, **how), dict(lengths=lengths)),
        (stream, dict(padding="causal", residual=True, lengths=lengths, **SILU)),
        (depthwise_case(*shape, **how), dict(seq_idx=seq_idx, **SILU)),
    ]


@pytest.mark.parametrize(
    ("gate", "size", "padding"),
    [("sigmoid", 31, "same"), ("silu", 3, "causal"), ("sigmoid", 8, (4, 3))],
)
def test_glu(device, gate, size, padding):
    check(glu_case(1, 37, 19, size), device, gate=gate, padding=padding)


@pytest.mark.parametrize(("size", "padding"), [(9, "causal"), (4, "same")])
def test_glu_masks_its_input_but_not_its_result(device, size, padding):
    case, lengths = glu_case(3, 140, 8, size), [135, 126, 0]
    actual = run(poisoned(case, lengths), device, lengths=lengths, padding=padding)
    assert_matches(actual, expected(case, lengths=lengths, padding=padding))
    assert not actual["x"].masked_select(padding_mask(case["x"], lengths)).any()
    assert torch.equal(actual["out"][2], case["bias"].expand(140, 8))


@pytest.mark.parametrize(
    ("size", "tensors", "options"),
    [
        pytest.param(4, {}, dict(padding="causal", **SILU), id="mamba"),
        pytest.param(3, BOTH_GATES, dict(padding="causal"), id="lfm2"),
        pytest.param(2, dict(gate=True), dict(residual=True, **SILU), id="2"),
        pytest.param(4, dict(input_gate=True), dict(residual=True), id="residual-is-ungated"),
        pytest.param(1, BOTH_GATES, SILU, id="1"),
        pytest.param(7, BOTH_GATES, dict(padding=(1, 5), residual=True, **SILU), id="7"),
        pytest.param(31, {}, SILU, id="31"),
    ],
)
def test_gates_and_activation(device, size, tensors, options):
    case, lengths = depthwise_case(2, 140, 19, size, **tensors), [140, 127]
    upstream = upstream_for(case).masked_fill(padding_mask(case["x"], lengths), torch.nan)
    actual = run(poisoned(case, lengths), device, upstream=upstream, lengths=lengths, **options)
    assert_matches(actual, expected(case, lengths=lengths, **options))


# Documents are shorter than the kernel, end on the edge of a tile, and have padding between them.
ROWS = packed([1, 1, 2, 28, 3, -2, 91, 5, -7], [-3, 60, 1, 76])
PACKED = [
    pytest.param(4, {}, dict(padding="causal", **SILU), id="mamba"),
    pytest.param(3, BOTH_GATES, dict(padding="same", residual=True), id="3"),
    pytest.param(2, {}, dict(padding=(0, 1)), id="2"),
    pytest.param(6, BOTH_GATES, dict(padding=(1, 4), residual=True, **SILU), id="6"),
    pytest.param(31, {}, dict(padding="same"), id="31"),
]


@pytest.mark.parametrize(("size", "tensors", "options"), PACKED)
def test_each_document_is_as_if_alone_and_nan_stays_in_it(device, size, tensors, options):
    case, options = depthwise_case(2, 140, 8, size, **tensors), options | {"seq_idx": ROWS}
    padding = ROWS[..., None] < 0
    upstream = upstream_for(case).masked_fill(padding, torch.nan)
    clean = run(poisoned(case, seq_idx=ROWS), device, upstream=upstream, **options)
    assert_matches(clean, expected(case, **options))

    bad = (ROWS % 2 == 1)[..., None]  # every other document, and the padding
    case |= {k: case[k].masked_fill(bad, torch.nan) for k in FRAMES if k in case}
    actual = run(case, device, upstream=upstream.masked_fill(bad, torch.inf), **options)
    for name in actual.keys() & {"out", *FRAMES}:
        assert_same_bits(actual[name].masked_fill(bad, 0), clean[name].masked_fill(bad, 0))
        assert not actual[name].masked_select(padding).any(), name
    assert actual["out"].masked_select(bad & ~padding).isnan().all()


def test_a_document_is_a_run_of_equal_indices(device):
    """An index may come again, and two may differ only in their high bits."""
    seq_idx = torch.tensor([[5, 5, 0, 5, 5, -1, 5, 5 + 2**32, 2**31, 2**31, -(2**32), 3]])
    for size in (4, 7):
        check(depthwise_case(1, 12, 8, size), device, seq_idx=seq_idx, padding="causal")


@pytest.mark.parametrize(
    ("size", "left", "tensors", "options"),
    [
        (4, 3, {}, SILU),
        (3, 1, BOTH_GATES, dict(residual=True)),
        (9, 6, BOTH_GATES, SILU),
        (41, 40, {}, {}),
        (3, 0, {}, {}),
    ],
)
def test_an_initial_state(device, size, left, tensors, options):
    """One sample is shorter than the state, and one has no frames, so its state does not count."""
    case, lengths = depthwise_case(3, 37, 8, size, state=left, **tensors), [37, 2, 0]
    options = dict(padding=(left, size - 1 - left), lengths=lengths, **options)
    wanted, case = expected(case, **options), poisoned(case, lengths)
    case["initial_state"][2] = torch.nan
    actual = run(case, device, **options)
    if left == 0:
        assert actual.pop("initial_state").shape == wanted.pop("initial_state").shape
    assert_matches(actual, wanted)


@pytest.mark.parametrize("size", [4, 6])
def test_a_stream_in_pieces_equals_the_whole(device, size):
    def in_pieces(x, gate, input_gate, **rest):
        state, results = x.new_zeros(len(x), size - 1, x.shape[2]), []
        for x_, gate_, input_gate_ in zip(
            *(v.split([9, 1, 2, 8], 1) for v in (x, gate, input_gate)), strict=True
        ):
            results.append(
                ours(x=x_, gate=gate_, input_gate=input_gate_, initial_state=state, **rest)
            )
            state = torch.cat([state, x_ * input_gate_], 1)[:, 1 - size :]
        return torch.cat(results, 1)

    case, options = depthwise_case(1, 20, 8, size, **BOTH_GATES), dict(padding="causal", **SILU)
    assert_matches(run(case, device, op=in_pieces, **options), expected(case, **options))


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 4), (torch.float16, 5)])
def test_half_precision_is_rounded_once(device, dtype, size):
    for case, options in one_of_each(1, 21, 27, size, dtype=dtype):
        actual = run(case, device, **options)
        assert {result.dtype for result in actual.values()} == {dtype}
        assert_matches(actual, expected(case, **options))


@on_native
@pytest.mark.parametrize("size", [3, 5])
def test_each_gradient_alone_and_without_a_bias(device, size):
    for case, options in one_of_each(1, 9, 16, size):
        for name in case:
            check(case, device, frozen=case.keys() - {name}, **options)
        check({k: v for k, v in case.items() if k != "bias"}, device, **options)


@on_native
@pytest.mark.parametrize("size", [4, 5])
@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(lambda x: x.transpose(0, 1).contiguous().transpose(0, 1), id="time-major"),
        pytest.param(lambda x: x.mT.contiguous().mT, id="channels-first"),
        pytest.param(lambda x: torch.cat([x[..., :1], x], -1)[..., 1:], id="misaligned"),
        pytest.param(lambda x: x[:1, :, :1].expand_as(x), id="expanded"),
    ],
)
def test_any_strides(device, layout, size):
    for case, options in one_of_each(2, 41, 32, size):
        case = {k: layout(v.to(device)) if v.dim() == 3 else v for k, v in case.items()}
        before = {k: v.cpu().clone() for k, v in case.items()}
        upstream = layout(upstream_for(case).to(device))
        actual = run(case, device, upstream=upstream, **options)
        assert_matches(actual, expected(before, upstream=upstream.cpu(), **options))
        assert_same_bits({k: v.cpu() for k, v in case.items()}, before)


@pytest.mark.parametrize("shape", [(0, 5, 4, 3), (2, 0, 4, 3), (2, 5, 0, 3)])
def test_empty_input(device, shape):
    for case, options in one_of_each(*shape):
        wanted = {k: torch.zeros_like(v) for k, v in case.items()} | {"out": torch.zeros(shape[:3])}
        assert_same_bits(run(case, device, **options), wanted)


@pytest.mark.parametrize("kind", ["sigmoid", "silu", "result"])
def test_activations_over_their_whole_range(device, kind):
    """Only the last tap is not zero, so the result is act(v) and the gradient act'(v)."""
    v = torch.cat([torch.linspace(-30, 30, 3194), torch.tensor([0, 1e-30, 90, -90, 1e30, -1e30])])
    v, weight = v.view(1, 100, 32), torch.tensor([0.0, 1]).repeat(32, 1, 1)
    x, options = (v, SILU) if kind == "result" else (torch.cat([v**0, v], -1), {"gate": kind})
    options = dict(padding="causal", upstream=v**0, frozen=["weight"], **options)
    case = {"x": x, "weight": weight}
    actual, wanted = run(case, device, **options), expected(case, **options)
    for name, atol in [("out", 1e-12), ("x", 3e-7)]:
        torch.testing.assert_close(actual[name].double(), wanted[name], rtol=5e-6, atol=atol)


@pytest.mark.parametrize("size", [4, 5])
def test_nan_that_counts_reaches_what_it_does_in_torch(device, size):
    for case, options in one_of_each(1, 20, 8, size):
        case["x"][0, 10, -1] = torch.nan
        actual, wanted = run(case, device, **options), expected(case, **options)
        assert 0 < wanted["out"].isnan().sum() < wanted["out"].numel()
        for name in wanted.keys() - {"weight"}:
            assert torch.equal(actual[name].isnan(), wanted[name].isnan()), name
        assert actual["weight"][wanted["weight"].isnan()].isnan().all()
        assert actual["weight"][:-1].isfinite().all()


@pytest.mark.parametrize("size", [3, 5])
def test_an_unchecked_bad_length_makes_its_sample_nan(device, monkeypatch, size):
    monkeypatch.setattr("fastctc._ops.conv.convolution.check_lengths", lambda *args: None)
    for case, options in one_of_each(3, 6, 8, size)[:2]:
        check_bad_lengths(case, device, **options)


@on_native
def test_every_vector_tail(device):
    for channels in [*range(3, 18), 31, 33]:
        dtype = [torch.float32, *HALVES][channels % 3]
        for case, options in one_of_each(1, 9, channels, 2 + channels % 4, dtype=dtype):
            actual = run(case, device, **options)
            assert_matches(actual, expected(case, **options), tolerance=1e-5)


@st.composite
def random_calls(draw, channels):
    """A case with NaN in its padding, the same without, and the options."""
    batch, time = draw(st.integers(1, 3)), draw(st.integers(1, 300))
    size = draw(st.integers(2, 4) | st.integers(1, 40) | st.integers(41, 255))
    left = draw(st.just(size - 1) | st.integers(0, size - 1))
    shape, options = (
        (batch, time, draw(st.integers(*channels)), size),
        dict(padding=(left, size - 1 - left)),
    )
    kind = draw(st.sampled_from(["packed", "stream", "glu", "padded"]))
    if kind == "packed":
        steps = torch.zeros(batch * time, dtype=torch.int64)
        steps[draw(st.lists(st.integers(0, batch * time - 1), max_size=12))] = 1
        runs = steps.cumsum(0).view(batch, time) - steps[0]
        masks = dict(seq_idx=runs.masked_fill(runs % 4 == 2, -1))
    else:
        rest = draw(st.lists(st.integers(0, time), min_size=batch - 1, max_size=batch - 1))
        masks = dict(lengths=[*rest, time])
    if kind == "glu":
        case, options["gate"] = glu_case(*shape), draw(st.sampled_from(["sigmoid", "silu"]))
    else:
        gates = {name: draw(st.booleans()) for name in BOTH_GATES}
        case = depthwise_case(*shape, **gates, state=left if kind == "stream" and left else None)
        options["activation"] = draw(st.sampled_from(["silu", None]))
        options["residual"] = draw(st.booleans())
    return poisoned(case, **masks), case, options | masks


@on_native
def test_random_shapes_and_options(device):
    @settings(max_examples=30)
    @given(random_calls(channels=(8, 40)))
    def one(call):
        given, case, options = call
        assert_matches(run(given, device, **options), expected(case, **options), tolerance=4e-6)

    one()


@pytest.mark.parametrize("examples", [20, pytest.param(400, marks=pytest.mark.release)])
def test_threads_that_start_and_stop_inside_documents(threads, examples):
    """Only the order in which the parameters' gradients add up may depend on their number."""

    @settings(max_examples=examples)
    @given(random_calls(channels=(505, 530)), st.booleans())
    def one(call, channels_first):
        given, case, options = call
        assume(case["weight"].shape[2] * case["x"].shape[1] < 6000)
        if channels_first:
            given |= {k: v.mT.contiguous().mT for k, v in given.items() if k in FRAMES}
        threads(1)
        wanted, alone = expected(case, **options), run(given, **options)
        threads(3)
        shared = run(given, **options)
        assert_matches(shared, wanted, tolerance=4e-6)
        for name in alone.keys() - {"weight", "bias"}:
            assert torch.equal(alone[name], shared[name]), name

    one()


@pytest.mark.parametrize("device", [name for name in NATIVE if "cpu" in name], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_channels_first_with_partial_blocks_of_frames_and_channels(device, dtype):
    for size, channels in [(4, 21), (6, 515)]:
        for case, options in one_of_each(2, 75, channels, size, dtype=dtype):
            upstream = upstream_for(case).mT.contiguous().mT
            given = {k: v.mT.contiguous().mT if k in FRAMES else v for k, v in case.items()}
            actual = run(given, device, upstream=upstream, **options)
            assert_matches(actual, expected(case, **options))


def test_the_parameters_gradients_keep_their_digits_over_a_long_row(threads):
    threads(1)
    case = depthwise_case(1, 200_000, 4, 4)
    case["x"] += 1  # with an upstream gradient of one sign, no rounding error is hidden
    check(case, "cpu", padding="causal", upstream=upstream_for(case).abs(), **SILU)


def test_only_the_inputs_are_saved(device):
    for case, options in one_of_each(2, 7, 8, 4):
        tensors = {k: v.to(device).requires_grad_() for k, v in case.items()}
        result = ours(**tensors, **options)  # without which torch 2.11 frees them
        saved = result.grad_fn.saved_tensors
        inputs = {tensor.data_ptr() for tensor in tensors.values()}
        others = [v.dtype for v in saved if v is not None and v.data_ptr() not in inputs]
        assert others == [torch.int64]


def test_flops():
    """A pass is two operations for each tap, channel and frame that is computed."""

    def count(case, **options):
        with FlopCounterMode(display=False) as counter:
            run(case, **options)
        return counter.get_total_flops() / (2 * 8 * 4)

    assert count(glu_case(2, 10, 8, 4), lengths=[10, 3]) == 20 + 2 * 13
    case, seq_idx = depthwise_case(1, 10, 8, 4, input_gate=True), packed([3, -4, 3])
    assert count(case, seq_idx=seq_idx) == 3 * 6
    assert count(case, seq_idx=seq_idx, **SILU) == 4 * 6
    assert count(case, frozen=["x", "weight"]) == 2 * 10


def test_the_modules_are_their_functions_on_the_parameters_of_a_conv1d():
    conv = torch.nn.Conv1d(8, 8, 4, groups=8)
    glu = fastctc.GluConv1d(8, 4, padding="causal", gate="silu")
    short = fastctc.DepthwiseConv1d(8, 4, padding="causal", activation="silu")
    assert repr(glu) == "GluConv1d(8, 4, bias=True, padding='causal', gate='silu')"
    assert repr(short).endswith("padding='causal', residual=False, activation='silu')")
    assert repr(fastctc.DepthwiseConv1d(8, 4)).endswith("padding='same', residual=False)")
    for module, case, masks, options in [
        (glu, glu_case(2, 7, 8, 4), dict(lengths=[7, 3]), dict(gate="silu")),
        (short, depthwise_case(2, 7, 8, 4, **BOTH_GATES, state=3), {}, SILU),
        (short, depthwise_case(2, 7, 8, 4), dict(seq_idx=packed([3, 4], [6, -1])), SILU),
    ]:
        module.load_state_dict(conv.state_dict())
        del case["weight"], case["bias"]
        wanted = ours(**case, **conv.state_dict(), padding="causal", **masks, **options)
        assert torch.equal(module(**case, **masks), wanted)
