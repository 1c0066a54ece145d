"""The cells that `linear_rnnt_loss` leaves out really hold as little as it promises."""

import pytest
import torch
import torch.nn.functional as F

from devtools.cases.tokens import assert_all_close
from devtools.cases.transducer import (
    as_mask,
    banded_joiner,
    count_cells,
    expected_joiner,
    fused,
    joint_logits,
    next_seed,
    one_sample,
    parakeet_joiner,
    plain_rnnt,
    recording_work,
    run_joiner,
    untrained_joiner,
)
from fastctc._ops.transducer import bound

pytestmark = pytest.mark.usefixtures("skipping")
each_kind = pytest.mark.parametrize("durations", [(), (0, 1, 2)], ids=["rnnt", "tdt"])


def true_shares(joiner, *, input_lengths, dropout=0, seed=None, fastemit_lambda=0, **options):
    """In float64: each cell's share of the paths, and what those that are left out may hold."""
    logits = joint_logits(*(x.double() for x in joiner), dropout=dropout, seed=seed)
    tokens = logits.shape[3] - len(options["durations"])
    toll = torch.zeros_like(logits[..., :1]).requires_grad_()  # paid by the paths through a cell
    of_tokens = logits[..., :tokens].log_softmax(-1) - toll
    log_probs = torch.cat([of_tokens, logits[..., tokens:].log_softmax(-1)], -1)
    options |= dict(logit_lengths=input_lengths, fused_log_softmax=False, reduction="none")
    (shares,) = torch.autograd.grad(plain_rnnt(log_probs, **options).sum(), toll)
    loss = plain_rnnt(log_probs.detach(), **options | dict(sigma=0, delay_penalty=0))
    return shares[..., 0], 2**-24 * loss.clamp(1e-6, 1) / (1 + fastemit_lambda)


def check_the_promise(joiner, device="cpu", **options):
    """Returns the work that the call did."""
    seed = dict(seed=next_seed(device)) if "dropout" in options else {}
    with recording_work() as work:
        found = run_joiner(joiner, device, **options)
    shares, allowed = true_shares(joiner, **options, **seed)
    computed = as_mask(work.backward, shares.shape)
    assert not (computed & ~as_mask(work.rounds, shares.shape)).any()
    assert (shares.masked_fill(computed, 0).sum((1, 2)) <= allowed).all()
    assert_all_close(found, expected_joiner(joiner, **options, **seed), 1e-5)
    return work


def misleading_joiner(durations, reach, batch=2, time=48, longest=24):
    """A class that is in no transcript takes the cells within `reach` labels of the diagonal, which
    look best without it, in the middle third of the frames."""
    joiner, labels = banded_joiner(batch, time, longest, 64, 72, durations, ragged=False)
    encoder, predictor, weight, bias = joiner
    intruder = 72 - len(durations) - 2
    encoder[..., 2] = 8 * reach * ((torch.arange(time) - time / 2).abs() > time / 6)
    predictor[..., 2] = 0
    weight[:, 2] = 0
    weight[intruder] = 0
    weight[intruder, :3] = -40
    bias[intruder] = 40 * reach
    return joiner, labels


@each_kind
@pytest.mark.parametrize(
    "options",
    [dict(), dict(dropout=0.05), dict(sigma=0.05, delay_penalty=0.05, fastemit_lambda=1.0)],
    ids=["plain", "dropout", "regularised"],
)
def test_a_thin_band_takes_few_cells(device, durations, options):
    joiner, labels = banded_joiner(2, 24, 14, 48, 40, durations, steepness=24)
    work = check_the_promise(joiner, device, **labels, **options)
    assert work.backward_cells() <= work.forward_cells() < 0.6 * count_cells(labels)


@pytest.mark.parametrize("device", ["triton"], indirect=True)
def test_the_smaller_tiles_of_other_gpus(device, monkeypatch):
    monkeypatch.setattr("fastctc.kernels.transducer.first_pass._frames_of_a_program", lambda: 8)
    joiner, labels = banded_joiner(2, 24, 14, 48, 40, steepness=24)
    assert check_the_promise(joiner, device, **labels).forward_cells() < 0.6 * count_cells(labels)


@each_kind
@pytest.mark.parametrize("reach", [1, 2, 4])
def test_a_class_outside_the_transcript_takes_the_cells_that_look_best(durations, reach):
    joiner, labels = misleading_joiner(durations, reach)
    assert len(check_the_promise(joiner, **labels).rounds) > 1


def test_each_backend_refines_a_misleading_bound(device):
    joiner, labels = misleading_joiner((), 2, batch=1, time=30, longest=20)
    assert len(check_the_promise(joiner, device, **labels).rounds) > 1


@each_kind
def test_one_round_would_be_wrong_there(monkeypatch, durations):
    real = bound._next_cells

    def only_once(measured, known, counts, take_all):
        return real(measured, known, counts, take_all) & ~known.any()

    monkeypatch.setattr(bound, "_next_cells", only_once)
    joiner, labels = misleading_joiner(durations, 4)
    wanted = expected_joiner(joiner, **labels)[0]
    assert wanted - fused(*joiner, **labels) > 1
    with pytest.raises(AssertionError):
        check_the_promise(joiner, **labels)


def test_a_sample_that_lacks_its_proof_after_three_rounds_takes_every_cell():
    """Its true paths avoid every cell that has been looked at, so each round finds new ones."""
    joiner, labels = misleading_joiner((), 12, batch=1, time=120, longest=33)
    work = check_the_promise(joiner, **labels)
    assert len(work.rounds) == bound.ROUNDS + 1
    assert work.forward_cells() == count_cells(labels)


def test_an_untrained_joiner_goes_straight_to_every_cell():
    joiner, labels = untrained_joiner(2, 100, 25, 16, 257)
    work = check_the_promise(joiner, **labels)
    assert list(map(len, work.rounds)) == [count_cells(labels)]
    assert work.backward_cells() < 0.9 * count_cells(labels)


@each_kind
def test_a_joiner_from_untrained_to_overfitted(durations):
    joiner, labels = untrained_joiner(2, 80, 31, 64, 72, durations)
    parameters = [x.requires_grad_() for x in joiner]
    optimizer = torch.optim.Adam(parameters, 0.05, betas=(0.9, 0.9), eps=1e-15)
    losses = []
    for step in range(241):
        if step % 40 == 0:
            work = check_the_promise([x.detach() for x in joiner], **labels)
            assert work.backward_cells() < 0.7 * count_cells(labels)
        optimizer.zero_grad()
        losses.append(fused(*parameters, **labels))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 1e-5 < 50 < losses[0]


def test_float64_leaves_out_only_what_float64_cannot_see():
    joiner, labels = banded_joiner(2, 40, 20, 48, 64)
    with recording_work() as work:
        found = run_joiner([x.double() for x in joiner], **labels)
    assert_all_close(found, expected_joiner(joiner, **labels), 1e-12)
    assert work.forward_cells() < count_cells(labels)


@pytest.mark.parametrize("sliver", [0, 1e-13, 1e-7, 0.3])
def test_the_cells_that_are_left_out_hold_at_most_the_sliver(sliver):
    shares = F.dropout(torch.rand(3, 50, 20) ** 40, 0.2) * 0.8
    chosen = bound._all_but_a_sliver(shares, torch.full((3,), sliver + 1e-30))
    assert (shares.masked_fill(chosen, 0).sum((1, 2)) <= sliver + 1e-30).all()
    ordered = shares.flatten(1).sort().values.double()
    fewest = (ordered.cumsum(1) > sliver + 1e-30).sum(1)
    assert (chosen.sum((1, 2)) <= 1.05 * fewest + 10).all()


@pytest.mark.release
@pytest.mark.parametrize("as_tdt", [False, True], ids=["rnnt", "tdt"])
@pytest.mark.parametrize("transcripts", ["own", "lower"])
def test_a_real_parakeet(data_folder, transcripts, as_tdt):
    joiner, labels = parakeet_joiner(data_folder, transcripts, as_tdt)
    joiner, labels = one_sample(joiner, labels, int(labels["input_lengths"].argmin()))
    work = check_the_promise(joiner, **labels)
    assert work.forward_cells() < 0.15 * count_cells(labels)
