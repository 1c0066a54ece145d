"""`rnnt_loss` beside every path of tiny cases, the closed form and float64."""

import math

import pytest
import torch
import torch.nn.functional as F

import fastctc
from devtools.cases.ctc import UNIT_ROUNDOFF
from devtools.cases.tokens import assert_all_close, differentiate
from devtools.cases.transducer import make_labels, plain_rnnt

DURATIONS = [(), (0, 1, 2), (1, 2), (0, 2), (3, 0, 1), (2,)]
each_kind = pytest.mark.parametrize("durations", [(), (0, 1, 2)], ids=["rnnt", "tdt"])


def make_case(batch, time, longest, tokens, durations=(), spread=1.5, **options):
    labels = make_labels(batch, time, longest, tokens, **options)
    labels["logit_lengths"] = labels.pop("input_lengths")
    logits = spread * torch.randn(batch, time, longest + 1, tokens + len(durations))
    return logits, labels | dict(durations=durations)


def run(logits, device="cpu", **options):
    return differentiate(fastctc.rnnt_loss, [logits], device, **options)


def expected(logits, **options):
    return differentiate(plain_rnnt, [logits.double()], **options)


def check(device, logits, tolerance=2e-6, **options):
    assert_all_close(run(logits, device, **options), expected(logits, **options), tolerance)


def every_path(logits, labels, durations, sigma, penalty):
    """The score of each path through one sample's `(T, U + 1, V)`, whose blank is token 0."""
    time = len(logits)
    tokens = logits.shape[2] - len(durations)
    of_token = logits[..., :tokens].log_softmax(-1) - sigma
    of_duration = logits[..., tokens:].log_softmax(-1)

    def arcs(t, u, is_label):
        if not durations:
            return [(0 if is_label else 1, 0)]
        return [(d, of_duration[t, u, i]) for i, d in enumerate(durations) if d or is_label]

    def onward(t, u, score):
        for frames, extra in arcs(t, u, is_label=False):
            if t + frames == time and u == len(labels):
                yield score + of_token[t, u, 0] + extra
            elif t + frames < time:
                yield from onward(t + frames, u, score + of_token[t, u, 0] + extra)
        for frames, extra in arcs(t, u, is_label=True) if u < len(labels) else ():
            if t + frames < time:
                arc = of_token[t, u, labels[u]] + extra + penalty * ((time - 1) / 2 - t)
                yield from onward(t + frames, u + 1, score + arc)

    return list(onward(0, 0, 0))


@pytest.mark.parametrize("durations", DURATIONS, ids=str)
def test_every_path_of_tiny_cases(device, durations):
    """With no labels, one frame, more labels than frames, no path, and the blank as a label."""
    samples = [(4, [1, 2]), (1, []), (1, [3]), (4, []), (2, [2, 2, 1]), (3, [0, 1]), (4, [3])]
    logits = 2 * torch.randn(len(samples), 4, 4, 4 + len(durations))
    exact = logits.double().requires_grad_()
    losses = []
    for sample, (frames, labels) in enumerate(samples):
        paths = every_path(exact[sample, :frames], labels, durations, sigma=0.05, penalty=0.1)
        losses.append(-torch.stack(paths).logsumexp(0) if paths else exact.new_zeros(()))
    losses = torch.stack(losses)

    options = dict(
        targets=torch.tensor([[*labels, -1, -1, -1][:3] for _, labels in samples]),
        logit_lengths=torch.tensor([frames for frames, _ in samples]),
        target_lengths=torch.tensor([len(labels) for _, labels in samples]),
        blank=0,
        reduction="none",
        durations=durations,
        sigma=0.05,
        delay_penalty=0.1,
        zero_infinity=True,
    )
    wanted = [losses.detach(), *torch.autograd.grad(losses.sum(), exact)]
    assert_all_close(run(logits, device, **options), wanted, 1e-6)
    assert_all_close(expected(logits, **options), wanted, 1e-12)


@pytest.mark.parametrize(("time", "size"), [(1, 0), (1, 5), (7, 0), (23, 9), (6, 19)])
def test_the_closed_form_of_zero_logits(device, time, size):
    logits = torch.zeros(1, time, size + 1, 6, device=device)
    targets = torch.ones(1, size, dtype=torch.int32, device=device)
    wanted = (time + size) * math.log(6) - math.log(math.comb(time + size - 1, size))
    assert fastctc.rnnt_loss(logits, targets, [time], [size]).item() == pytest.approx(wanted, 2e-7)


@pytest.mark.parametrize("durations", [(0, 1, 2, 3, 4), (1, 2), (0, 2)], ids=str)
def test_the_tdt_loss_of_transformers(durations):
    tdt_loss = pytest.importorskip("transformers.loss.loss_tdt").tdt_loss
    logits, labels = make_case(3, 16, 4, 9, durations)
    theirs = tdt_loss(
        *logits.split([9, len(durations)], -1),
        labels["targets"],
        labels["logit_lengths"],
        labels["target_lengths"],
        8,
        list(durations),
        sigma=0.02,
        reduction="none",
    )
    ours = fastctc.rnnt_loss(logits, **labels, sigma=0.02, reduction="none")
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)


@each_kind
@pytest.mark.parametrize(
    "options",
    [
        dict(),
        dict(reduction="none", blank=2, upstream=torch.tensor([0.5, 0, -2])),
        dict(reduction="sum", normalizer=2.5, sample_weight=torch.tensor([0.3, 0, 2])),
        dict(sample_weight=torch.tensor([-0.3, 0.1, 1]), blank=-3),
        dict(fastemit_lambda=0.3, delay_penalty=0.05, sigma=0.1),
        dict(fused_log_softmax=False, fastemit_lambda=0.3),
    ],
    ids=["mean", "none", "sum", "weighted", "regularised", "log-probs"],
)
def test_options(device, durations, options):
    logits, labels = make_case(3, 11, 9, 7, durations)
    check(device, logits, **labels, **options)


@each_kind
@pytest.mark.parametrize("tokens", [2, 16, 511, 1_025, 5_003])
def test_rows_of_any_width(device, durations, tokens):
    logits, labels = make_case(2, 3, 2, tokens, durations, ragged=False)
    labels["targets"][0] = torch.tensor([0, min(512, tokens - 2)])
    check(device, logits + 100, **labels)


@pytest.mark.parametrize("order", [(1, 0, 2, 3), (3, 2, 1, 0), (0, 2, 1, 3)], ids=str)
def test_any_strides(device, order):
    logits, labels = make_case(2, 4, 2, 37, (0, 1))
    strided = logits.permute(order).contiguous().permute(order)
    check(device, strided, **labels)


@each_kind
def test_padding_is_never_used(device, durations):
    logits, labels = make_case(3, 9, 6, 7, durations)
    labels["sample_weight"] = torch.tensor([1.0, 1, 0])
    wanted = expected(logits, **labels)
    logits[1, labels["logit_lengths"][1] :] = torch.nan
    logits[1, :, labels["target_lengths"][1] + 1 :] = torch.inf
    logits[2] = torch.nan
    labels["targets"][1, labels["target_lengths"][1] :] = -(1 << 40)
    found = run(logits, device, **labels)
    assert_all_close(found, wanted)
    assert not found[1][~logits.isfinite()].any()


def test_targets_may_be_wider_or_narrower_than_the_logits(device):
    logits, labels = make_case(2, 4, 2, 7)
    check(device, logits, **labels | dict(targets=F.pad(labels["targets"], (0, 3))))
    check(device, F.pad(logits, (0, 0, 0, 3)), **labels)


@each_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_rounded_once(device, durations, dtype):
    logits, labels = make_case(2, 6, 3, 45, durations)
    loss, gradient = run(logits.to(dtype), device, **labels)
    wanted = expected(logits.to(dtype), **labels)
    assert (loss.dtype, gradient.dtype) == (torch.float32, dtype)
    assert_all_close([loss], wanted[:1], 1e-6)
    assert_all_close([gradient], wanted[1:], UNIT_ROUNDOFF[dtype])


def test_a_loss_near_zero_keeps_its_digits_although_its_alignment_is_uncertain(device):
    logits, labels = make_case(1, 12, 5, 9, ragged=False)
    labels["targets"][0] = torch.arange(5)
    logits[..., -1] += 22
    logits[:, :, range(5), range(5)] += 22
    logits[:, -1, :5, -1] -= 22  # in the last frame, the labels that are left must come
    assert 1e-9 < expected(logits, **labels)[0] < 1e-5
    both = (run(logits, device, **labels), expected(logits, **labels))
    assert_all_close(*([1e9 * x for x in results] for results in both), 1e-5)
    check(device, logits, 1e-5, **labels)


@each_kind
def test_clamp_bounds_each_sample_s_gradient_by_the_tokens(device, durations):
    logits, labels = make_case(2, 6, 3, 7, durations, spread=3)
    loss, gradient = expected(logits, **labels, reduction="sum")
    assert gradient[..., :7].abs().max() > 0.5
    gradient[..., :7].clamp_(-0.05, 0.05)
    assert_all_close(run(logits, device, **labels, clamp=0.05), [loss / 2, gradient / 2])


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_a_sample_without_a_path(device, zero_infinity):
    logits, labels = make_case(3, 4, 1, 5, (2,), ragged=False)
    labels["logit_lengths"] = torch.tensor([4, 3, 0])
    options = labels | dict(reduction="none", zero_infinity=zero_infinity)
    loss, gradient = run(logits, device, **options)
    wanted = expected(logits, **options)
    assert_all_close([loss, gradient[0]], [wanted[0], wanted[1][0]])
    assert loss[1:].tolist() == [0 if zero_infinity else math.inf] * 2
    assert not gradient[1].any() if zero_infinity else gradient[1, :3].isnan().all()
    assert not gradient[1, 3].any()
    assert not gradient[2].any()


def test_logits_of_minus_infinity_forbid_their_arcs(device):
    logits, labels = make_case(2, 6, 3, 7, (0, 1, 2))
    logits[:, 1::2, :, :6] = -1e4
    logits[:, 2, 1, 6] = -1e4
    logits[:, :, 1, 8] = -1e4
    wanted = expected(logits, **labels)
    assert_all_close(run(logits.where(logits > -1e4, -torch.inf), device, **labels), wanted)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("column", [0, 5, 6, 8], ids=["label", "other", "blank", "duration"])
def test_nan_in_any_cell_that_counts_spoils_its_sample(device, value, column):
    logits, labels = make_case(2, 4, 1, 7, (0, 2), ragged=False)
    labels["targets"][:] = 0
    wanted = expected(logits, **labels, reduction="none")
    logits[1, 1, 0, column] = value  # which no path reaches
    loss, gradient = run(logits, device, **labels, reduction="none", zero_infinity=True)
    assert_all_close([loss[0], gradient[0]], [wanted[0][0], wanted[1][0]])
    assert loss[1].isnan()
    assert gradient[1].isnan().all()


@pytest.mark.parametrize("shape", [(0, 3, 2, 5), (2, 0, 1, 5)], ids=["no samples", "no frames"])
def test_empty_input(device, shape):
    lengths = torch.zeros(shape[0], dtype=torch.int64)
    targets = torch.zeros(shape[0], shape[2] - 1, dtype=torch.int64)
    labels = dict(targets=targets, logit_lengths=lengths, target_lengths=lengths)
    loss, gradient = run(torch.zeros(shape), device, **labels)
    assert (loss.item(), gradient.shape) == (0, shape)


@pytest.mark.long
@each_kind
def test_a_long_input_keeps_its_digits(device, durations):
    logits, labels = make_case(2, 300, 70, 5, durations)
    check(device, logits, **labels)


@each_kind
def test_threads_do_not_change_the_bits(threads, durations):
    logits, labels = make_case(3, 70, 20, 33, durations)
    results = []
    for count in (1, 3):
        threads(count)
        results.append(run(logits, **labels))
    assert all(map(torch.equal, *results))


def test_the_module(calls):
    logits, labels = make_case(2, 6, 3, 7, (0, 1))
    options = dict(durations=labels.pop("durations"), sigma=0.1, delay_penalty=0.1)
    found = fastctc.RNNTLoss(0, reduction="sum", **options)(logits, **labels)
    wanted = plain_rnnt(logits.double(), **labels, blank=0, reduction="sum", **options)
    assert_all_close([found], [wanted])
    assert ("cpu", "transducer_lattice") in calls


@pytest.mark.release
def test_more_than_two_billion_logits():
    """The second sample starts at element 2^31."""
    memory = torch.empty((1 << 31) + 64, dtype=torch.bfloat16)  # of which few pages are touched
    logits, labels = make_case(2, 2, 1, 5, ragged=False)
    far_apart = memory.as_strided(logits.shape, (1 << 31, 10, 5, 1)).copy_(logits)
    assert_all_close(run(far_apart, **labels), expected(far_apart, **labels), 2**-8)
