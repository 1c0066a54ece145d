"""The trainer's OWSM-CTC is ESPnet's."""

import dataclasses

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from devtools.cases.models import assert_same_step, owsm_model, ran
from fastctc.train.owsm import PRESETS, Batch, Labels, OwsmCTC
from fastctc.train.owsm.features import spec_augment

CLASSES, NA = 23, 1
SMALL = dataclasses.replace(
    PRESETS["tiny"],
    classes=CLASSES,
    width=16,
    hidden=64,
    prompt_width=8,
    prompt_hidden=16,
    dropout=0.0,
)


def clips(samples, untranscribed=()):
    """A dict for each clip, under ESPnet's names."""

    def tokens(count):
        return torch.randint(5, CLASSES, (count,))

    return [
        dict(
            speech=torch.randn(count) * torch.linspace(0, 0.3, count),
            text=tokens(5 - i),
            text_ctc=torch.tensor([NA]) if i in untranscribed else tokens(2 + i),
            text_prev=tokens(1 + 2 * i),
            prefix=tokens(2),
        )
        for i, count in enumerate(samples)
    ]


def our_step(model, rows):
    def labels(name):
        weight = torch.tensor([float(NA not in row[name]) for row in rows])
        lengths = torch.tensor([len(row[name]) for row in rows]) * weight.long()
        return Labels(pad_sequence([row[name] for row in rows], True), lengths, weight)

    dtype = model.embed.weight.dtype
    audio, prompts = [row["speech"].to(dtype) for row in rows], [row["text_prev"] for row in rows]
    prefix = torch.stack([row["prefix"] for row in rows])
    batch = Batch(audio, prefix, prompts, labels("text"), labels("text_ctc"))
    model.zero_grad()
    losses, _ = model(batch, [float(t.weight.sum()) for t in (batch.text, batch.text_ctc)])
    losses.mean().backward()
    return losses.mean().detach(), {name: p.grad for name, p in model.named_parameters()}


def espnet_step(model, groups):
    """The mean over these batches."""
    model.zero_grad()
    total = 0
    for rows in groups:
        fields = {name: pad_sequence([row[name] for row in rows], True, -1) for name in rows[0]}
        fields |= {f"{n}_lengths": torch.tensor([len(row[n]) for row in rows]) for n in rows[0]}
        total = total + model(**fields)[0].sum() / len(groups)
    total.backward()
    return total.detach(), {name: p.grad for name, p in model.named_parameters()}


class Frontend(torch.nn.Module):
    """The two stages of ESPnet's default frontend, which itself would need torchaudio."""

    def __init__(self, hop):
        super().__init__()
        self.stft = pytest.importorskip("espnet2.layers.stft").Stft(512, 400, hop)
        self.logmel = pytest.importorskip("espnet2.layers.log_mel").LogMel(16_000, 512, 80)

    def forward(self, speech, lengths):
        spectrum, lengths = self.stft(speech, lengths)
        return self.logmel(spectrum.square().sum(-1), lengths)


def espnet_pair(tmp_path, hop, ops):
    frontend = Frontend(hop)
    import numpy as np
    from espnet2.layers.global_mvn import GlobalMVN

    theirs = owsm_model(CLASSES, bins=80, interctc_weight=2 / 3)
    theirs.frontend = frontend
    mean = np.linspace(-9, -3, 80)
    np.savez(tmp_path / "stats.npz", count=1, sum=mean, sum_square=mean**2 - mean)
    theirs.normalize = GlobalMVN(tmp_path / "stats.npz")
    ours = OwsmCTC(dataclasses.replace(SMALL, hop=hop), ops)
    filters = ours.frontend.logmel.melmat
    torch.testing.assert_close(filters, theirs.frontend.logmel.melmat, rtol=1e-5, atol=1e-8)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@pytest.mark.parametrize("ops", ["fastctc", "torch"])
@pytest.mark.parametrize("hop", [80, 160])
def test_espnets_weights_give_espnets_loss_and_gradients(tmp_path, calls, hop, ops):
    ours, theirs = espnet_pair(tmp_path, hop, ops)
    rows = clips([20_000] * 3, untranscribed=[1])
    assert_same_step(our_step(ours, rows), espnet_step(theirs, [rows]), 1e-4)
    # ESPnet lets padding into a clip's results, so clips of several lengths go in one by one.
    rows = clips([20_000, 13_001, 17_279])
    assert_same_step(our_step(ours, rows), espnet_step(theirs, [[row] for row in rows]), 1e-4)
    assert {backend for backend, _ in calls} == ({"cpu"} if ops == "fastctc" else set())


def test_the_real_model_has_espnets_parameters():
    with torch.device("meta"):
        model = OwsmCTC(PRESETS["owsm"])
    assert sum(p.numel() for p in model.parameters()) == 1_005_050_706
    assert PRESETS["owsm"].frames(16_000) == PRESETS["owsm"].frames(30 * 16_000) == 376


def test_both_kinds_of_ops_match_float64(calls):
    model, exact = OwsmCTC(SMALL), OwsmCTC(SMALL, "torch").double()
    exact.load_state_dict(model.state_dict())
    rows = clips([9_000, 20_000, 13_001], untranscribed=[0])
    loss, grads = our_step(exact, rows)
    assert not calls
    wanted = loss.float(), {name: grad.float() for name, grad in grads.items()}
    assert_same_step(our_step(model, rows), wanted, 1e-4)
    assert {"conv_forward", "conv_backward"} <= set(ran(calls))


@pytest.mark.parametrize("hop", [80, 160])
@pytest.mark.parametrize("samples", [0, 1, 1_119, 1_120, 1_759, 1_760, 2_240, 3_519, 3_520])
def test_the_frames_are_known_beforehand(hop, samples):
    config = dataclasses.replace(SMALL, hop=hop)
    model = OwsmCTC(config)
    states = model.encoder.embed(model.log_mel(torch.zeros(samples))[None])
    assert 2 + states.size(1) == config.frames(samples) >= 3


def test_spec_augment_hides_whole_bands_and_stretches():
    hidden = spec_augment(torch.ones(400, 80), 3) == 0
    bands, stretches = hidden.all(0), hidden.all(1)
    assert 0 < bands.sum() <= 52
    assert 0 < stretches.sum() <= 190
    assert torch.equal(hidden, stretches[:, None] | bands)
    assert torch.equal(hidden, spec_augment(torch.ones(400, 80), 3) == 0)
    assert not torch.equal(hidden, spec_augment(torch.ones(400, 80), 4) == 0)
