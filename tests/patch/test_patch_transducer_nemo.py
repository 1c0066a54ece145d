"""`patch` on NeMo's joiner and transducer losses."""

import copy
import pickle
import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fastctc
from devtools.cases.models import (
    StepResult,
    assert_patch_changes_nothing,
    assert_same_step,
    ran,
    step,
)
from devtools.cases.transducer import joint_logits, next_seed
from devtools.cases.transducer_models import joiner_inputs

asr = pytest.importorskip("nemo.collections.asr")
pytestmark = [pytest.mark.release, pytest.mark.filterwarnings("error:fastctc's ops did not run")]

REDUCTIONS = ["mean_batch", "mean", "sum", "mean_volume", None]
DURATIONS = [0, 1, 2]
BLANK = 6


class Model(nn.Module):
    """Calls the joiner and the loss as NeMo's `training_step` does."""

    def __init__(self, reduction="mean_batch", name="default", loss=None, net=None, **joint):
        super().__init__()
        torch.manual_seed(0)
        sizes = dict(encoder_hidden=4, pred_hidden=4, joint_hidden=8, activation="relu")
        extra = len(DURATIONS) if name.startswith("tdt") else 0
        self.joint = asr.modules.RNNTJoint(sizes | (net or {}), BLANK, extra, **joint)
        self.loss = asr.losses.rnnt.RNNTLoss(BLANK, reduction, name, dict(loss or {}))
        if self.joint.fuse_loss_wer:
            self.joint.set_loss(self.loss)
            self.joint.set_wer(nn.Identity())
        encoder, predictor, self.labels = joiner_inputs(4)
        self.encoder = nn.Parameter(torch.cat([encoder, encoder[:, :2]], 1))  # with padding
        self.predictor = nn.Parameter(predictor)

    def logits(self):
        return self.joint(encoder_outputs=self.encoder.mT, decoder_outputs=self.predictor.mT)

    def loss_of(self, logits):
        targets, frames, lengths = self.labels
        labels = dict(targets=targets, input_lengths=frames, target_lengths=lengths)
        return self.loss(log_probs=logits, **labels)

    def forward(self):
        if not self.joint.fuse_loss_wer:
            return [self.loss_of(self.logits())]
        targets, frames, lengths = self.labels
        return self.joint(
            encoder_outputs=self.encoder.mT,
            decoder_outputs=self.predictor.mT,
            encoder_lengths=frames,
            transcripts=targets,
            transcript_lengths=lengths,
        )


@pytest.mark.parametrize("joint", [{}, dict(fuse_loss_wer=True, fused_batch_size=2)], ids=str)
@pytest.mark.parametrize("fastemit_lambda", [0.0, 0.3])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_rnnt(reduction, fastemit_lambda, joint, calls, formed):
    model = Model(reduction, loss=dict(fastemit_lambda=fastemit_lambda), **joint)
    report = assert_patch_changes_nothing(model, {})
    assert [used.ran for used in report.calls.values()] == [2 if joint else 1] * 2
    assert "joiner_gradient" in ran(calls)
    assert not formed


@pytest.mark.parametrize(
    "options",
    [
        dict(name="pytorch"),
        dict(log_softmax=False),  # as on a GPU
        dict(net=dict(activation="tanh")),
        dict(net=dict(activation="sigmoid")),
        dict(masking_prob=0.5),
    ],
    ids=str,
)
def test_other_configurations(options, formed):
    model = Model(**options)
    model.joint.temperature = 1.5
    torch.manual_seed(1)
    wanted, logits = step(model, {}), model.logits()
    report = fastctc.patch(model)
    torch.manual_seed(1)
    assert_same_step(step(model, {}), wanted)
    assert (report.calls["joint"].ran, formed) == (1, [])
    torch.testing.assert_close(model.logits(), logits)


@pytest.mark.parametrize("reduction", ["mean_volume", "sum"])
def test_clamp_runs_rnnt_loss_on_the_full_logits(reduction):
    report = assert_patch_changes_nothing(Model(reduction, loss=dict(clamp=0.05)), {})
    assert "clamps" in report.left["joint"]
    assert report.calls["loss._loss"].ran == 1


def test_dropout_is_drawn_for_each_cell_and_only_in_training(formed):
    stock = Model(net=dict(dropout=0.3))
    model = copy.deepcopy(stock)
    fastctc.patch(model)

    def with_our_mask():
        joint, output = stock.joint, stock.joint.joint_net[-1]
        states = (joint.enc(stock.encoder), joint.pred(stock.predictor))
        logits = joint_logits(*states, output.weight, output.bias, dropout=0.3, seed=next_seed())
        return [stock.loss_of(logits)]

    wanted = step(stock, {}, with_our_mask)
    assert_same_step(step(model, {}), wanted)
    assert step(model, {}).loss != wanted.loss
    assert_same_step(step(model.eval(), {}), step(stock.eval(), {}))
    assert not formed


def test_autocast(formed):
    model = Model()
    mixed = torch.autocast("cpu", torch.bfloat16)(model)
    wanted, report = step(model, {}), fastctc.patch(model)
    assert_same_step(step(model, {}, mixed), wanted, 0.05)
    assert (report.calls["joint"].ran, formed) == (1, [])


def test_torch_compile(formed):
    model = Model("mean_volume")
    wanted, report = step(model, {}), fastctc.patch(model)
    assert_same_step(step(model, {}, torch.compile(model, backend="aot_eager")), wanted)
    assert (report.calls["joint"].ran, formed) == (1, [])


@pytest.fixture
def launch(monkeypatch):
    """Runs one of NeMo's CUDA kernels as plain Python, with a thread for each of a block's."""
    from nemo.collections.asr.parts.numba.rnnt_loss.utils import rnnt_helper
    from nemo.collections.asr.parts.numba.rnnt_loss.utils.cuda_utils import gpu_rnnt_kernel

    cuda = threading.local()
    monkeypatch.setattr(gpu_rnnt_kernel, "cuda", cuda)
    for name in ("logp", "logp_duration"):
        monkeypatch.setattr(gpu_rnnt_kernel, name, getattr(gpu_rnnt_kernel, name).py_func)
    monkeypatch.setattr(rnnt_helper, "log_sum_exp", rnnt_helper.log_sum_exp.py_func)

    def run(name, blocks, threads, *arguments):
        barrier = threading.Barrier(threads, timeout=60)
        arrays = [each.numpy() if torch.is_tensor(each) else each for each in arguments]

        def thread(index):
            cuda.threadIdx, cuda.syncthreads = types.SimpleNamespace(x=index), barrier.wait
            for block in range(blocks):
                cuda.blockIdx = types.SimpleNamespace(x=block)
                getattr(gpu_rnnt_kernel, f"compute_{name}_kernel").py_func(*arrays)

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(thread, range(threads)))

    return run


def step_on_nemos_kernels(model, launch, as_rnnt):
    """What the stock model gives on a GPU. NeMo has no TDT loss for a CPU."""
    inner, (targets, frames, lengths) = model.loss._loss, model.labels
    model.zero_grad()
    tokens, durations = model.logits().double().split([BLANK + 1, len(DURATIONS)], -1)
    durations = durations.log_softmax(-1)
    batch, time, states, classes = tokens.shape
    cells = batch * time * states
    alphas, betas = torch.zeros(2, cells, dtype=torch.float64)
    total, backward_total = torch.zeros(2, batch, dtype=torch.float64)
    by_tokens, by_durations = torch.zeros(tokens.shape), torch.zeros(durations.shape)

    scores = [tokens.detach().flatten(), -tokens.detach().logsumexp(-1).flatten()]
    labels = [frames, lengths, targets, batch, time, states, classes, BLANK]
    gradients, kind = [by_tokens.view(-1)], ""
    if not as_rnnt:
        scores = [scores[0], durations.detach().flatten(), scores[1], inner.sigma]
        labels += [DURATIONS, len(DURATIONS)]
        gradients, kind = [*gradients, by_durations.view(-1)], "tdt_"
    launch(f"{kind}alphas", batch, states, *scores, alphas, total, *labels)
    launch(f"{kind}betas", batch, states, *scores, betas, backward_total, *labels)
    arguments = [*gradients, *scores, alphas, betas, total, *labels]
    launch(f"{kind}grad", cells, classes, *arguments, inner.fastemit_lambda, inner.clamp)

    linear = (tokens * by_tokens).sum((1, 2, 3)) + (durations * by_durations).sum((1, 2, 3))
    losses = -total * (1 + inner.fastemit_lambda) + linear - linear.detach()
    result = step(model, {}, lambda: [model.loss.reduce(losses, lengths)])
    return StepResult(result.loss.float(), result.grads)


@pytest.mark.parametrize("log_softmax", [None, False])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_tdt_with_omega_and_fastemit(reduction, log_softmax, launch, formed):
    loss = dict(durations=DURATIONS, sigma=0.05, omega=0.5, fastemit_lambda=0.3)
    model = Model(reduction, "tdt", loss, log_softmax=log_softmax)
    wanted = [step_on_nemos_kernels(model, launch, as_rnnt) for as_rnnt in (False, True)]
    report = fastctc.patch(model)
    random.seed(0)
    draws = [random.uniform(0, 1) for _ in range(4)]
    assert {draw < 0.5 for draw in draws} == {False, True}
    random.seed(0)
    for draw in draws:
        assert_same_step(step(model, {}), wanted[draw < 0.5])
    assert (report.calls["joint"].ran, formed) == (4, [])


@pytest.mark.parametrize("omega", [0, 1])
def test_tdt_with_clamp(omega, launch):
    model = Model("mean_volume", "tdt", dict(durations=DURATIONS, clamp=0.05, omega=omega))
    wanted = step_on_nemos_kernels(model, launch, as_rnnt=omega)
    fastctc.patch(model)
    assert_same_step(step(model, {}), wanted)


def test_tdt_in_plain_pytorch(monkeypatch, formed):
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    model = Model("mean", "tdt_pytorch", dict(durations=DURATIONS, sigma=0.05))
    report = assert_patch_changes_nothing(model, {})
    assert (report.calls["joint"].ran, formed) == (1, [])


@pytest.mark.filterwarnings("ignore:fastctc.patch found nothing")
def test_what_is_left():
    model = Model(name="tdt", loss=dict(durations=DURATIONS))
    model.loss._loss.smoothing = 0.1
    assert "smoothing" in fastctc.patch(model).left["loss._loss"]
    multi_blank = Model(name="multiblank_rnnt", loss=dict(big_blank_durations=[2]))
    assert fastctc.patch(multi_blank).left.keys() == {"joint", "loss._loss"}
    sizes = dict(encoder_hidden=4, pred_hidden=4, joint_hidden=8, activation="relu")
    hat = asr.modules.HATJoint(sizes, BLANK)
    assert "joint_after_projection is not" in fastctc.patch(hat).left[""]


def test_an_adapter_gets_every_cell():
    from nemo.collections.common.parts.adapter_modules import LinearAdapterConfig

    stock = Model()
    model = copy.deepcopy(stock)
    report = fastctc.patch(model)
    step(model, {})
    for each in (stock, model):
        torch.manual_seed(0)
        each.joint.add_adapter("new", LinearAdapterConfig(in_features=8, dim=2))
    assert_same_step(step(model, {}), step(stock, {}))
    assert "adapter" in report.calls["joint"].declined


def test_the_error_for_a_predictor_of_another_length_stays():
    model = Model()
    fastctc.patch(model)
    model.predictor = nn.Parameter(torch.randn(3, 5, 4))
    with pytest.raises(ValueError, match="Output length mismatch"):
        model()


def test_a_whole_model_trains_and_decodes(formed):
    from omegaconf import DictConfig

    def module(name, **settings):
        return dict(_target_=f"nemo.collections.asr.modules.{name}", **settings)

    no_dropout = dict(dropout=0.0, dropout_pre_encoder=0.0, dropout_emb=0.0, dropout_att=0.0)
    settings = dict(
        labels=list("abcdef"),
        model_defaults=dict(enc_hidden=16, pred_hidden=8),
        preprocessor=module("AudioToMelSpectrogramPreprocessor", features=16, dither=0.0),
        encoder=module("ConformerEncoder", feat_in=16, n_layers=1, d_model=16, **no_dropout),
        decoder=module("RNNTDecoder", prednet=dict(pred_hidden=8, pred_rnn_layers=1)),
        joint=module(
            "RNNTJoint",
            jointnet=dict(joint_hidden=8, activation="relu"),
            fuse_loss_wer=True,
            fused_batch_size=2,
        ),
        decoding=dict(strategy="greedy_batch", greedy=dict(max_symbols=2)),
    )
    stock, model = (asr.models.EncDecRNNTModel(DictConfig(settings)).train() for _ in range(2))
    model.load_state_dict(stock.state_dict())
    report = fastctc.patch(model)
    targets, _, lengths = joiner_inputs(4)[2]
    batch = (torch.randn(3, 4_000), torch.tensor([4_000, 3_000, 3_500]), targets, lengths)

    def training_step(each):
        logged = {}
        each._optimizer = torch.optim.SGD(each.parameters(), 0.1)
        each._trainer = types.SimpleNamespace(log_every_n_steps=1, global_step=0)
        each._optim_normalize_joint_txu, each.log_dict = False, logged.update
        return step(each, {}, lambda: each.training_step(batch, 0)), logged["training_batch_wer"]

    (actual, error_rate), (wanted, true_error_rate) = training_step(model), training_step(stock)
    assert_same_step(actual, wanted, 1e-3)
    assert error_rate == true_error_rate
    assert (report.calls["joint"].ran, formed) == (2, [])


@pytest.mark.parametrize("name", ["default", "pytorch", "tdt", "tdt_pytorch"])
def test_copies_are_patched_and_unpatch_undoes_it(name, calls):
    model = Model(name=name, loss=dict(durations=DURATIONS) if "tdt" in name else {})
    classes = list(map(type, model.modules()))
    fastctc.patch(model)
    wanted = step(model, {})
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        calls.clear()
        assert_same_step(step(other, {}), wanted)
        assert "joiner_gradient" in ran(calls)
    fastctc.unpatch(model)
    assert list(map(type, model.modules())) == classes
