"""`patch` on ESPnet's ASR model, on NeMo's and SpeechBrain's CTC, and the trial of a swap."""

import copy
import functools
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastctc
from devtools.cases.models import (
    assert_patch_changes_nothing,
    assert_same_step,
    owsm_batch,
    ran,
    step,
)

BATCH = {k: v for k, v in owsm_batch().items() if k.startswith(("speech", "text"))}


def asr_model(encoder="conformer", ctc=None, settings=None, **options):
    asr = pytest.importorskip("espnet2.asr.espnet_model")
    from espnet2.asr.ctc import CTC
    from espnet2.asr.decoder.transformer_decoder import TransformerDecoder

    kinds = dict(conformer="Conformer", transformer="Transformer", e_branchformer="EBranchformer")
    home = pytest.importorskip(f"espnet2.asr.encoder.{encoder}_encoder")
    torch.manual_seed(0)
    shape = dict(linear_units=16, dropout_rate=0.0, positional_dropout_rate=0.0, attention_heads=2)
    heads = dict(num_blocks=3, interctc_layer_idx=[1, 2], interctc_use_conditioning=True)
    heads |= dict(cgmlp_linear_units=16) if encoder == "e_branchformer" else {}
    parts = dict.fromkeys(("frontend", "specaug", "normalize", "preencoder", "postencoder"))
    return asr.ESPnetASRModel(
        23,
        [*map(str, range(22)), "<sos/eos>"],
        encoder=getattr(home, f"{kinds[encoder]}Encoder")(
            20, 16, **shape | heads | (settings or {})
        ),
        decoder=TransformerDecoder(23, 16, num_blocks=1, **shape),
        ctc=CTC(23, 16, **ctc or {}),
        joint_network=None,
        **parts | dict(interctc_weight=0.5, lsm_weight=0.1) | options,
    ).train()


@pytest.mark.filterwarnings("error:fastctc's ops did not run")
@pytest.mark.parametrize("encoder", ["conformer", "transformer", "e_branchformer"])
def test_espnet_asr_shares_each_heads_projection_and_fuses_the_attention_loss(encoder, calls):
    model = asr_model(encoder)
    stats = model(**copy.deepcopy(BATCH))[1]
    report = assert_patch_changes_nothing(model, BATCH, 1e-3)
    assert {"", "criterion_att", "encoder.conditioning_layer"} <= report.swapped.keys()
    assert all(used.ran for used in report.calls.values())
    assert [ran(calls).count(name) for name in ("ctc_forward", "token_total")] == [3, 1]
    torch.testing.assert_close(model(**copy.deepcopy(BATCH))[1], stats)


@pytest.mark.parametrize(
    "options",
    [
        dict(lsm_weight=0.0, length_normalized_loss=True),
        dict(aux_ctc={"2": "text_ctc"}),
        dict(ignore_id=-7),
        dict(ctc=dict(dropout_rate=0.3)),
        dict(settings=dict(ctc_trim=True), ctc_weight=1.0, interctc_weight=0.0),
    ],
    ids=str,
)
def test_espnet_asr_in_other_configurations(options):
    model = asr_model(**options)
    torch.manual_seed(1)
    wanted = step(model, BATCH)
    report = fastctc.patch(model)
    torch.manual_seed(1)
    assert_same_step(step(model, BATCH), wanted, 1e-3)
    assert ("ctc_trim" in report.left.get("", "")) == ("settings" in options)


@pytest.mark.filterwarnings("ignore:fastctc's ops did not run")
@pytest.mark.parametrize("how", ["without gradients", "checkpointed"])
def test_espnet_asr_whose_encoder_runs_in_another_mode(how):
    stock, model = asr_model(), asr_model()
    fastctc.patch(model)
    for each in (stock, model):
        checkpointed = functools.partial(checkpoint, each.encode, use_reentrant=False)
        each.encode = checkpointed if how == "checkpointed" else torch.no_grad()(each.encode)
    assert_same_step(step(model, BATCH), step(stock, BATCH), 1e-3)


def test_a_trial_moves_no_random_state_statistic_or_weight():
    model = asr_model("e_branchformer", ctc=dict(dropout_rate=0.3))
    before = copy.deepcopy((torch.get_rng_state(), model.state_dict())), random.getstate()
    with torch.inference_mode(), torch.autocast("cpu"):
        report = fastctc.patch(model)
    torch.testing.assert_close(
        (torch.get_rng_state(), model.state_dict()), before[0], rtol=0, atol=0
    )
    assert random.getstate() == before[1]
    assert not report.left
    assert not any(used.ran for used in report.calls.values())
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("name", ["ctc", "criterion_att", "encoder.encoders.0.cgmlp.csgu"])
def test_a_release_whose_forward_differs_is_left(name, monkeypatch):
    model = asr_model("e_branchformer")
    cls = type(model.get_submodule(name))
    stock = cls.forward

    def forward(*args, **kwargs):
        result = stock(*args, **kwargs)
        return 2 * result - result.detach()  # only the gradient differs

    monkeypatch.setattr(cls, "forward", functools.wraps(stock)(forward))
    report = assert_patch_changes_nothing(model, BATCH, 1e-3)
    assert "a trial on a small copy differs" in report.left[name]


@pytest.mark.parametrize("reduction", ["mean_batch", "mean_volume", "sum"])
def test_nemos_ctc_loss(reduction, calls):
    loss = pytest.importorskip("nemo.collections.asr.losses.ctc").CTCLoss(6, True, reduction)
    x, targets = torch.randn(2, 9, 7, requires_grad=True), torch.randint(6, (2, 3))
    lengths = dict(input_lengths=torch.tensor([9, 7]), target_lengths=torch.tensor([3, 2]))

    def run():
        total = loss(log_probs=x.log_softmax(-1), targets=targets, **lengths)
        return total, torch.autograd.grad(total, x)

    wanted, report = run(), fastctc.patch(loss)
    torch.testing.assert_close(run(), wanted)
    assert (report.calls[""].ran, ran(calls)) == (1, ["ctc_forward", "row_gradient"])


def test_speechbrains_ctc_loss(formed):
    nnet = pytest.importorskip("speechbrain.nnet")
    modules = nn.ModuleDict(dict(ctc_lin=nnet.linear.Linear(7, input_size=4)))
    x, targets, lengths = torch.randn(2, 10, 4), torch.randint(1, 7, (2, 4)), torch.tensor([1, 0.5])

    def objective():
        log_probs = nnet.activations.Softmax(apply_log=True)(modules["ctc_lin"](x))
        return [nnet.losses.ctc_loss(log_probs, targets, lengths, lengths, 0, "batchmean")]

    wanted, report = step(modules, {}, objective), fastctc.patch(modules)
    assert_same_step(step(modules, {}, objective), wanted)
    assert (report.calls["ctc_lin.w"].ran, formed) == (1, [])
