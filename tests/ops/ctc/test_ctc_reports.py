"""Faults that people have reported against other CTC losses, ruled out on every backend."""

import math

import pytest
import torch
import torch.nn.functional as F

import fastctc
from devtools.cases.ctc import (
    assert_matches,
    bfloat16_roundings,
    by_hand,
    expected,
    make_case,
    relative_error,
    run,
)


def finite_differences(loss, x, step=1e-5):
    """Of a float64 function that torch can evaluate but does not differentiate correctly."""
    steps = step * torch.eye(x.numel(), dtype=torch.float64).view(-1, *x.shape)
    return torch.stack([(loss(x + h) - loss(x - h)) / (2 * step) for h in steps]).view(x.shape)


@pytest.mark.parametrize("label", [5, 10**8, 2**32 + 1, -1])
def test_a_label_out_of_range_is_an_error(device, label):
    x, *rest = by_hand(torch.randn(6, 2, 5), [[1, 2], [1, label]])
    with pytest.raises(ValueError, match=rf"targets has label {label} in sample 1 at position 1"):
        fastctc.ctc_loss(x.to(device), *rest)


def test_label_priors_get_the_true_gradient(device):
    case = make_case(1, 7, 4, 2)
    log_prior = torch.tensor([0.7, 0.1, 0.15, 0.05]).log()

    def with_priors(op, x, *rest, **options):
        return op(x.log_softmax(-1) - 0.3 * log_prior.to(x), *rest, **options)

    x, *rest = case
    wanted = finite_differences(lambda x: with_priors(F.ctc_loss, x, *rest), x.double())
    _, grad = run(case, device, op=lambda *a: with_priors(fastctc.ctc_loss, *a))
    assert relative_error(grad, wanted) < 2e-6
    _, forced = run(case, device, op=lambda *a: with_priors(fastctc.ctc_loss, *a, exact_grad=False))
    _, torchs = run(case, op=lambda *a: with_priors(F.ctc_loss, *a))
    assert relative_error(forced, torchs.double()) < 1e-5 < 0.1 < relative_error(torchs, wanted)


@pytest.mark.parametrize("from_logits", [False, True])
def test_an_unused_class_at_minus_infinity(device, from_logits):
    case = make_case(2, 8, 5, 3).normalised()
    wider = case.with_x(F.pad(case.x, (0, 1), value=-math.inf))
    loss, grad = run(wider, device, from_logits=from_logits)
    assert_matches((loss, grad[..., :5]), expected(case, from_logits=from_logits))
    assert (grad[..., 5] == 0).all()


def test_an_impossible_sample_that_is_not_used(device):
    case = by_hand(torch.randn(6, 2, 5).log_softmax(-1), [[1, 2], [1, 2, 3]], [6, 2])
    loss, grad = run(case, device, op=lambda *a: fastctc.ctc_loss(*a, reduction="none")[0])
    assert (grad[:, 1] == 0).all()
    assert_matches((loss, grad[:, :1]), expected(by_hand(case.x[:, :1], [[1, 2]]), reduction="sum"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("from_logits", [False, True])
def test_half_precision(device, dtype, from_logits):
    case = make_case(2, 20, 33, 6, dtype=dtype).normalised()
    loss, grad = run(case, device, from_logits=from_logits)
    assert (loss.dtype, grad.dtype) == (torch.float32, dtype)
    wanted = expected(case, from_logits=from_logits)
    assert_matches((loss, grad), wanted, roundings=bfloat16_roundings())


@pytest.mark.parametrize(
    ("time", "size"),
    [
        (400, 80),
        pytest.param(10_000, 2_000, marks=[pytest.mark.long, pytest.mark.release]),
        pytest.param(1_500, 1_200, marks=pytest.mark.long),
        pytest.param(5_400, 5_000, marks=[pytest.mark.long, pytest.mark.release]),
    ],
)
def test_long_inputs_and_targets(device, time, size):
    case = make_case(1, time, 32, size)
    actual, wanted = run(case, device, from_logits=True), expected(case, from_logits=True)
    assert wanted[0].isfinite()
    print(f"gradient error {relative_error(actual[1], wanted[1]):.1e}")
    assert_matches(actual, wanted, tolerance=1e-5)


@pytest.mark.parametrize("target", [[1, 2, 0], [0], [0, 0, 1], [1, 0, 1]])
def test_the_blank_as_a_label(device, target):
    case = by_hand(torch.randn(7, 1, 3), [target])
    x, *rest = case

    def torchs(x):
        return F.ctc_loss(x.log_softmax(-1), *rest)

    wanted = torchs(x.double()), finite_differences(torchs, x.double())
    assert_matches(run(case, device, from_logits=True), wanted)


def test_one_compiled_graph_serves_new_lengths(device):
    graphs = []

    def count(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    compiled = torch.compile(fastctc.ctc_loss, fullgraph=True, dynamic=True, backend=count)
    for batch, time, size in [(2, 11, 3), (3, 13, 4), (4, 17, 7)]:  # the last has L + 1 above V
        case = make_case(batch, time, 6, size)
        actual = run(case, device, op=compiled, from_logits=True, zero_infinity=True)
        assert_matches(actual, expected(case, from_logits=True, zero_infinity=True))
    assert len(graphs) == 1


def test_repeated_labels_give_the_same_bits(device):
    case = make_case(2, 30, 3, 10)
    first, second = (run(case, device, from_logits=True) for _ in range(2))
    assert first[0].isfinite()
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("dimension", [0, 1, 2])
def test_offsets_past_two_to_the_31(device, dimension):
    """Each stride fits in 32 bits, but twice the large one does not. Few pages are touched."""
    case = make_case(3, 3, 3, 1, dtype=torch.float16)
    strides = [9, 3, 1]
    strides[dimension] = (1 << 30) + 8
    torch.use_deterministic_algorithms(False)  # which would fill them all
    x = torch.empty_strided(case.x.shape, strides, dtype=torch.float16, device=device).copy_(case.x)
    torch.use_deterministic_algorithms(True)
    assert_matches(run(case.with_x(x), device, from_logits=True), expected(case, from_logits=True))


def test_empty_targets_and_inputs(device):
    x = torch.randn(4, 3, 5).log_softmax(-1)
    loss, grad = run(by_hand(x, [[], [], [1]], [4, 0, 0]), device, reduction="none")
    assert loss.tolist() == [pytest.approx(-x[:, 0, 0].sum().item()), 0, math.inf]
    assert (grad[:, 1:] == 0).all()
    loss, grad = run(by_hand(x[:0, 1:], [[], [1]]), device, reduction="none", from_logits=True)
    assert loss.tolist() == [0, math.inf]
    assert grad.shape == (0, 2, 5)


def transformers_call(ctc, x, targets, frames, sizes):
    labels = targets.masked_fill(torch.arange(3).to(sizes) >= sizes[:, None], -100)
    flat = labels.masked_select(labels >= 0)
    return ctc.functional(x, flat, frames, sizes, blank=0, reduction="sum", zero_infinity=False)


def nemo_call(ctc, x, targets, frames, sizes):
    class Loss(ctc.module):
        def __init__(self, classes):
            super().__init__(blank=classes, reduction="none", zero_infinity=True)

        def forward(self, x, targets, frames, sizes):
            keywords = dict(targets=targets, input_lengths=frames, target_lengths=sizes)
            return super().forward(log_probs=x, **keywords).mean()

    return Loss(5)(x, targets - 1, frames, sizes)


def speechbrain_call(ctc, x, targets, frames, sizes):
    return ctc.functional(x, targets, frames.int(), sizes.int(), 0, zero_infinity=True)


def icefall_call(ctc, x, targets, frames, sizes):
    lengths = dict(input_lengths=frames.cpu(), target_lengths=sizes.cpu())
    return ctc.functional(log_probs=x, targets=targets.cpu(), **lengths, reduction="sum")


def espnet_call(ctc, x, targets, frames, sizes):
    padded = targets.masked_fill(torch.arange(3).to(sizes) >= sizes[:, None], -1)
    return ctc.module(reduction="none", zero_infinity=True)(x, padded, frames, sizes).sum() / 3


class Ours:
    functional, module = staticmethod(fastctc.ctc_loss), fastctc.CTCLoss


class Torchs:
    functional, module = staticmethod(F.ctc_loss), torch.nn.CTCLoss


@pytest.mark.parametrize(
    "call", [transformers_call, nemo_call, speechbrain_call, icefall_call, espnet_call]
)
def test_the_toolkits_calls(device, call):
    case = make_case(3, 9, 6, 3)
    case = case.with_x(case.x.transpose(0, 1).contiguous())

    def through(ctc):
        return lambda x, *rest: call(ctc, x.log_softmax(-1).transpose(0, 1), *rest)

    wanted = run(case.with_x(case.x.double()), op=through(Torchs))
    assert_matches(run(case, device, op=through(Ours)), wanted)
