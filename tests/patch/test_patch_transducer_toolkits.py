"""`patch` on the transducers of ESPnet, torchaudio and SpeechBrain."""

import copy
import pickle
import sys
import types

import pytest
import torch
from torch import nn

import fastctc
from devtools.cases.models import (
    assert_patch_changes_nothing,
    assert_same_step,
    owsm_batch,
    ran,
    step,
)
from devtools.cases.transducer import plain_rnnt
from devtools.cases.transducer_models import joiner_inputs, with_states

BATCH = {name: owsm_batch()[name] for name in ("speech", "speech_lengths", "text", "text_lengths")}
TOKENS = [*map(str, range(22)), "<sos/eos>"]


class WarpLoss(nn.Module):
    """In the place of warp-transducer's module, which has to be built from its source."""

    def __init__(self, blank=0, fastemit_lambda=0.001, reduction="mean"):
        super().__init__()
        self.blank, self.fastemit_lambda, self.reduction = blank, fastemit_lambda, reduction

    def forward(self, acts, labels, act_lens, label_lens):
        assert type(acts) is torch.Tensor  # its extension reads their memory
        if acts.shape[1] != act_lens.max():
            raise ValueError("the lengths do not match")
        options = dict(reduction=self.reduction, fastemit_lambda=self.fastemit_lambda)
        return plain_rnnt(acts, labels, act_lens, label_lens, self.blank, **options).view(-1)


@pytest.fixture
def warp(monkeypatch):
    package = types.ModuleType("warprnnt_pytorch")
    package.RNNTLoss = WarpLoss
    monkeypatch.setitem(sys.modules, package.__name__, package)


def espnet_joiner(*sizes, **options):
    home = pytest.importorskip("espnet2.asr_transducer.joint_network")
    torch.manual_seed(0)
    return home.JointNetwork(*sizes, joint_space_size=8, **options)


def asr_model(**options):
    asr = pytest.importorskip("espnet2.asr.espnet_model")
    from espnet2.asr.ctc import CTC
    from espnet2.asr.decoder.transducer_decoder import TransducerDecoder
    from espnet2.asr.encoder.transformer_encoder import TransformerEncoder

    no_dropout = dict(dropout_rate=0.0, positional_dropout_rate=0.0)
    return asr.ESPnetASRModel(
        23,
        TOKENS,
        joint_network=espnet_joiner(23, 16, 12),
        encoder=TransformerEncoder(20, 16, 2, 16, 1, **no_dropout),
        decoder=TransducerDecoder(23, hidden_size=12),
        ctc=CTC(23, 16),
        report_cer=False,
        report_wer=False,
        **dict.fromkeys(("frontend", "specaug", "normalize", "preencoder", "postencoder")),
        **options,
    )


def transducer_model():
    home = pytest.importorskip("espnet2.asr_transducer.espnet_transducer_model")
    from espnet2.asr_transducer.decoder.stateless_decoder import StatelessDecoder
    from espnet2.asr_transducer.encoder.encoder import Encoder

    joiner = espnet_joiner(23, 16, 12)
    block = dict(block_type="conv1d", output_size=16, kernel_size=1)
    encoder = Encoder(20, [block], input_conf=dict(conv_size=4))
    parts = (encoder, StatelessDecoder(23, 12), joiner)
    return home.ESPnetASRTransducerModel(23, TOKENS, None, None, None, *parts, fastemit_lambda=0.1)


@pytest.mark.usefixtures("warp")
@pytest.mark.filterwarnings("error:fastctc's ops did not run")
@pytest.mark.parametrize("build", [asr_model, transducer_model])
def test_espnets_models(build, calls, formed):
    wanted, model = step(build(), BATCH), build()
    report = fastctc.patch(model)  # before the second of them has made its criterion
    assert_same_step(step(model, BATCH), wanted, 1e-4)
    assert [report.calls[name].ran for name in ("joint_network", "criterion_transducer")] == [1, 1]
    assert "joiner_gradient" in ran(calls)
    assert not formed
    assert_same_step(step(pickle.loads(pickle.dumps(model)), BATCH), wanted, 1e-4)
    fastctc.unpatch(model)
    assert_same_step(step(model, BATCH), wanted, 1e-6)


@pytest.mark.filterwarnings("ignore:fastctc.patch found nothing")
def test_espnets_joiner_is_left_if_its_loss_cannot_be_swapped(monkeypatch):
    multi_blank = asr_model(transducer_multi_blank_durations=[2])
    assert "its loss was left" in fastctc.patch(multi_blank).left["joint_network"]
    monkeypatch.setitem(sys.modules, "warprnnt_pytorch", None)
    assert "ImportError" in fastctc.patch(transducer_model()).left["joint_network"]


def espnet_parts(**options):
    encoder, predictor, labels = joiner_inputs(4, dtype=torch.int32)
    parts = dict(joiner=espnet_joiner(7, 4, 4, **options), loss=WarpLoss(fastemit_lambda=0.1))
    model = with_states(parts, encoder, predictor)

    def objective(labels=labels):
        logits = model.joiner(model.encoder[:, :, None], model.predictor[:, None])
        return [model.loss(logits, *labels)]

    return model, objective, labels


@pytest.mark.usefixtures("warp")
@pytest.mark.parametrize(
    ("activation", "options", "is_fused"),
    [
        ("relu", {}, True),
        ("identity", {}, True),
        ("leaky_relu", {}, True),
        ("leaky_relu", dict(leakyrelu_neg_slope=0.2), False),
        ("swish", {}, False),
    ],
)
def test_espnets_activations(activation, options, is_fused):
    model, objective, _ = espnet_parts(joint_activation_type=activation, **options)
    wanted, report = step(model, {}, objective), fastctc.patch(model)
    assert_same_step(step(model, {}, objective), wanted)
    assert report.calls["loss"].ran == 1
    assert report.calls["joiner"].ran == 1 if is_fused else "activation" in report.left["joiner"]


@pytest.mark.usefixtures("warp")
def test_espnets_joiner_decodes_and_its_loss_refuses_wrong_lengths():
    model, objective, (targets, frames, lengths) = espnet_parts()
    stock = copy.deepcopy(model)
    fastctc.patch(model)
    states = (model.encoder[0, 0], model.predictor[:, 0])
    assert torch.equal(model.joiner(*states), stock.joiner(*states))
    with pytest.raises(ValueError, match="the lengths do not match"):
        objective((targets, frames - 1, lengths))


@pytest.mark.usefixtures("warp")
@pytest.mark.filterwarnings("ignore:fastctc.patch found nothing")
def test_a_fork_whose_loss_differs_is_left_with_its_joiner(monkeypatch):
    real = WarpLoss.forward
    monkeypatch.setattr(WarpLoss, "forward", lambda *arguments: 1.1 * real(*arguments))
    report = fastctc.patch(espnet_parts()[0])
    assert "a trial on a small copy" in report.left["loss"]
    assert "its loss was left" in report.left["joiner"]


class TorchaudioModel(nn.Module):
    def __init__(self, **options):
        super().__init__()
        torchaudio = pytest.importorskip("torchaudio")
        self.joiner = torchaudio.models.rnnt._Joiner(4, 7)
        self.loss = torchaudio.transforms.RNNTLoss(**options)
        encoder, predictor, self.labels = joiner_inputs(4, dtype=torch.int32)
        self.encoder, self.predictor = nn.Parameter(encoder), nn.Parameter(predictor)

    def forward(self, loss=None):
        targets, frames, lengths = self.labels
        logits, frames, lengths = self.joiner(self.encoder, frames, self.predictor, lengths)
        if not self.loss.fused_log_softmax:
            logits = logits.log_softmax(-1)
        return [(loss or self.loss)(logits, targets, frames, lengths)]


@pytest.mark.parametrize(
    "options",
    [{}, dict(reduction="sum", blank=0), dict(reduction="none", fused_log_softmax=False)],
    ids=str,
)
def test_torchaudios_joiner_and_loss(options, formed):
    report = assert_patch_changes_nothing(TorchaudioModel(**options), {})
    assert ([used.ran for used in report.calls.values()], formed) == ([1, 1], [])


def test_torchaudios_clamp_needs_the_logits():
    report = assert_patch_changes_nothing(TorchaudioModel(clamp=0.1), {})
    assert report.calls["loss"].ran == 1
    assert "clamps" in report.left["joiner"]


@pytest.mark.filterwarnings("ignore:fastctc's ops did not run")
def test_torchaudios_function_gets_the_logits_and_ours_is_fused(formed):
    model = TorchaudioModel()
    theirs = dict(loss=sys.modules["torchaudio"].functional.rnnt_loss)
    wanted = step(model, theirs)
    fastctc.patch(model)
    assert_same_step(step(model, dict(loss=fastctc.rnnt_loss)), wanted)
    assert not formed
    assert_same_step(step(model, theirs), wanted)


def test_torchaudios_error_for_wrong_lengths_stays():
    model = TorchaudioModel()
    fastctc.patch(model)
    model.labels[1].sub_(1)
    with pytest.raises(RuntimeError, match="length mismatch"):
        model()


def test_speechbrain_with_the_lines_in_the_manual():
    nnet = pytest.importorskip("speechbrain.nnet")
    from speechbrain.nnet.transducer.transducer_joint import Transducer_joint
    from torchaudio.functional import rnnt_loss

    encoder, predictor, (tokens, frames, lengths) = joiner_inputs(4, dtype=torch.int32)
    parts = dict(Tjoint=Transducer_joint(), transducer_lin=nnet.linear.Linear(7, input_size=4))
    modules = with_states(parts, encoder, predictor)
    x, h, wav_lens, token_lens = modules.encoder, modules.predictor, frames / 6, lengths / 3

    def stock():
        logits = modules.transducer_lin(modules.Tjoint(x.unsqueeze(2), h.unsqueeze(1)))
        return [rnnt_loss(logits, tokens, frames, lengths, blank=0)]

    def changed():
        layer = modules.transducer_lin.w
        frames = (wav_lens * x.shape[1]).round().long()
        sizes = (token_lens * tokens.shape[1]).round().long()
        options = dict(linear_bias=layer.bias, activation="leaky_relu", blank=0)
        return [fastctc.linear_rnnt_loss(x, h, layer.weight, tokens, frames, sizes, **options)]

    assert_same_step(step(modules, {}, changed), step(modules, {}, stock))
