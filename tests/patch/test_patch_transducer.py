"""`patch` on transformers' transducers."""

import copy
import functools
import pickle
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastctc
from devtools.cases.models import (
    StepResult,
    assert_patch_changes_nothing,
    assert_same_step,
    ran,
    step,
)
from devtools.cases.transducer import plain_rnnt
from devtools.cases.transducer_models import transducer, transducer_batch

transformers = pytest.importorskip("transformers")
if not hasattr(transformers, "ParakeetForTDT"):
    pytest.skip("this release of transformers has no transducers", allow_module_level=True)

BATCH = transducer_batch()
UNLABELLED = {name: value for name, value in BATCH.items() if name != "labels"}
FRAMES = torch.tensor([9, 6])
SIZES = torch.tensor([4, 2])
REDUCTIONS = ["mean_volume", "mean_batch", "mean", "sum", "none"]
all_ops_run = pytest.mark.filterwarnings("error:fastctc's ops did not run")
some_do_not = pytest.mark.filterwarnings("ignore:fastctc's ops did not run")


def stock_and_patched(**changes):
    stock = transducer(**changes)
    model = copy.deepcopy(stock)
    return stock, model, fastctc.patch(model)


def float64_step(model, reduction):
    """RNN-T in plain PyTorch, on the stock model's logits."""
    model = copy.deepcopy(model).double()

    def loss(input_features, **others):
        logits = model(input_features.double(), **others).logits
        losses = plain_rnnt(logits, BATCH["labels"], FRAMES, SIZES, reduction="none")
        reduced = dict(mean_volume=losses.sum() / 6, mean_batch=losses.sum() / 2, none=losses)
        reduced |= dict(mean=losses[0] / 8 + losses[1] / 4, sum=losses.sum())
        return [reduced[reduction]]

    result = step(model, UNLABELLED, loss)
    return StepResult(result.loss.float(), result.grads)


@all_ops_run
@pytest.mark.parametrize(
    "options", [{}, dict(sigma=0.05), *(dict(reduction=name) for name in REDUCTIONS)], ids=str
)
def test_tdt(options, calls, formed):
    report = assert_patch_changes_nothing(transducer(), BATCH | options, 1e-4)
    assert [report.calls[name].ran for name in ("", "joint")] == [1, 1]
    assert "joiner_gradient" in ran(calls)
    assert (report.left, formed) == ({}, [])


@pytest.mark.parametrize(
    "changes",
    [
        dict(durations=(0, 1, 3)),
        dict(hidden_act="tanh"),
        dict(pad_token_id=2),
    ],
    ids=str,
)
def test_tdt_in_other_configurations(changes, formed):
    batch = BATCH | dict(labels=BATCH["labels"].masked_fill(BATCH["labels"] == 2, 3))
    batch["labels"][1, 2:] = changes.get("pad_token_id", 12)
    report = assert_patch_changes_nothing(transducer(**changes), batch, 1e-4)
    assert (report.calls["joint"].ran, formed) == (1, [])


@all_ops_run
@pytest.mark.parametrize("reduction", [None, *REDUCTIONS])
def test_rnnt_needs_no_torchaudio(reduction, calls, formed, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchaudio", None)
    stock, model, report = stock_and_patched(kind="rnnt")
    batch = BATCH | dict(reduction=reduction) if reduction else BATCH
    assert_same_step(step(model, batch), float64_step(stock, reduction or "mean_volume"), 1e-4)
    assert "joiner_gradient" in ran(calls)
    assert (report.calls["joint"].ran, formed) == (1, [])


def test_rnnt_cuts_off_frames_that_no_sample_has(formed):
    stock, model, _ = stock_and_patched(kind="rnnt")
    batch = copy.deepcopy(BATCH)
    batch["attention_mask"][0, 7 * 8 :] = 0

    def loss(labels, **others):
        return [plain_rnnt(stock(**others).logits, labels, torch.tensor([7, 6]), SIZES)]

    actual = step(model, batch | dict(reduction="mean_batch"))
    assert_same_step(actual, step(stock, batch, loss), 1e-4)
    assert not formed


@all_ops_run
@pytest.mark.parametrize("kind", ["nemotron", "nemotron3.5"])
def test_nemotron_is_fused_with_the_loss_that_the_manual_gives_it(kind, formed):
    stock, model, report = stock_and_patched(kind=kind)
    assert "give it one that calls fastctc.rnnt_loss" in report.left[""]
    for each in (stock, model):  # transformers falls back on a language model's loss
        with pytest.raises(TypeError, match="vocab_size"):
            each(**BATCH)

    def loss_with(op):
        def loss(logits, labels, encoder_outputs):
            frames = encoder_outputs.attention_mask.sum(-1)
            return op(logits, labels, frames, (labels != 12).sum(-1), blank=12)

        return loss

    stock.loss_function = loss_with(plain_rnnt)
    model.loss_function = loss_with(fastctc.rnnt_loss)
    assert_same_step(step(model, BATCH), step(stock, BATCH), 1e-4)
    assert (report.calls["joint"].ran, formed) == (1, [])


@pytest.mark.parametrize("when", ["before backward", "after the update", "in the loss", "hooked"])
def test_the_logits_are_right_whenever_they_are_read(when):
    found = []
    for model in stock_and_patched()[:2]:
        outputs = model(**BATCH)
        loss, logits = outputs.loss, outputs.logits
        if when == "before backward":
            logits = logits.detach()
        if when == "in the loss":
            loss = loss + logits.square().mean()
        if when == "hooked":
            logits.register_hook(lambda gradient: 2 * gradient)
        loss.backward()
        gradients = [parameter.grad for parameter in model.parameters()]
        torch.optim.SGD(model.parameters(), 1.0).step()
        found.append([logits + 0, gradients])
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


def test_it_stops_fusing_while_every_step_reads_the_logits():
    stock, model, report = stock_and_patched()

    def reading(**batch):
        outputs = model(**batch)
        outputs.logits.argmax(-1)
        return outputs

    wanted = step(stock, BATCH)
    for _ in range(5):
        assert_same_step(step(model, BATCH, reading), wanted, 1e-4)
    assert report.calls["joint"].ran == 3
    assert "would compute them twice" in report.calls["joint"].declined
    for _ in range(2):
        assert_same_step(step(model, BATCH), wanted, 1e-4)
    assert report.calls["joint"].ran == 4


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_evaluation(mode, formed):
    stock, model, report = stock_and_patched()
    with mode():
        wanted, outputs = stock.eval()(**BATCH), model.eval()(**BATCH)
    torch.testing.assert_close(outputs.loss, wanted.loss)
    assert (report.calls["joint"].ran, formed) == (mode is not torch.inference_mode, [])
    model.joint.head.weight.data.zero_()
    torch.testing.assert_close(outputs.logits, wanted.logits)


def test_decoding():
    stock, model, report = stock_and_patched(decoder_start_token_id=12)
    audio = {name: BATCH[name] for name in ("input_features", "attention_mask")}
    options = dict(max_new_tokens=8, suppress_tokens=[*range(13, 18)])  # which are the durations
    wanted = stock.eval().generate(**audio, **options).sequences
    assert torch.equal(model.eval().generate(**audio, **options).sequences, wanted)
    assert "as in decoding" in report.calls["joint"].declined


def test_autocast_is_as_close_to_float32_as_stock_is(formed):
    stock, model, report = stock_and_patched()

    def mixed(each):
        with torch.no_grad():
            encoded = each.get_audio_features(BATCH["input_features"], BATCH["attention_mask"])
        return BATCH | dict(encoder_outputs=encoded)

    def error(each):
        half = step(each, mixed(each), torch.autocast("cpu", torch.bfloat16)(each))
        assert half.loss.dtype == torch.float32
        torch.testing.assert_close(half.loss, exact.loss, rtol=1e-2, atol=0)
        names = [name for name, gradient in exact.grads.items() if gradient is not None]
        return sum((half.grads[name] - exact.grads[name]).norm() for name in names)

    for each in (stock, model):
        each.decoder.forward = torch.autocast("cpu", enabled=False)(each.decoder.forward)
    exact = step(stock, mixed(stock))
    assert error(model) < 1.5 * error(stock)
    assert (report.calls["joint"].ran, formed) == (1, [])


@some_do_not
@pytest.mark.parametrize("what", ["layers", "joiner", "joiner, reentrant", "model"])
def test_gradient_checkpointing(what, formed):
    stock, model, _ = stock_and_patched()
    call = model
    if what == "layers":
        model.gradient_checkpointing_enable()
    elif what == "model":
        call = functools.partial(checkpoint, model, use_reentrant=False)
    else:
        forward = model.joint.forward
        model.joint.forward = lambda **states: checkpoint(
            forward,
            states["decoder_hidden_states"],
            states["encoder_hidden_states"],
            use_reentrant="reentrant" in what,
        )
    assert_same_step(step(model, BATCH, call), step(stock, BATCH), 1e-4)
    assert bool(formed) == ("reentrant" in what)


@some_do_not
@pytest.mark.parametrize("target", ["q_proj", "head"])
def test_lora_after_patch(target, calls):
    peft = pytest.importorskip("peft")
    *models, report = stock_and_patched()
    results = []
    for model in models:
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=[target], init_lora_weights=False)
        results.insert(0, step(peft.get_peft_model(model, config), BATCH))
    assert_same_step(*results, 1e-4)
    assert [report.calls[name].ran for name in ("", "joint")] == [1, target != "head"]
    assert "transducer_lattice" in ran(calls)


@some_do_not
@pytest.mark.parametrize("name", ["joint", "joint.activation", "joint.head"])
def test_hooks_still_run(name):
    stock, model, report = stock_and_patched()
    for each in (stock, model):
        each.get_submodule(name).register_forward_hook(lambda *call: 2 * call[-1])
    assert_same_step(step(model, BATCH), step(stock, BATCH), 1e-4)
    assert "hooks" in report.calls["joint"].declined


def test_another_activation_leaves_the_joiner_and_keeps_the_loss():
    report = assert_patch_changes_nothing(transducer(hidden_act="gelu"), BATCH, 1e-4)
    assert "its activation" in report.left["joint"]
    assert report.calls[""].ran == 1


@pytest.mark.parametrize("kind", ["tdt", "rnnt"])
def test_copies_are_patched_and_unpatch_undoes_it(kind, calls):
    stock, model, _ = stock_and_patched(kind=kind)
    fastctc.patch(model)
    model.loss_function = model.loss_function
    wanted = step(model, BATCH)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        calls.clear()
        assert_same_step(step(other, BATCH), wanted)
        assert "joiner_gradient" in ran(calls)
    fastctc.unpatch(model)
    assert list(map(type, model.modules())) == list(map(type, stock.modules()))
    assert model.loss_function is stock.loss_function


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(reduction="average"), "reduction must be one of"),
        (dict(decoder_input_ids=BATCH["labels"]), "a blank and then the labels"),
        (dict(decoder_input_ids=torch.zeros(2, 6).long()), "a blank and then the labels"),
        (dict(labels=BATCH["labels"].masked_fill(BATCH["labels"] == 12, -100)), "label -100"),
        (dict(labels=torch.full((2, 4), 14)), "label 14"),  # that of a duration
    ],
)
def test_stocks_errors_are_still_errors(changes, message):
    stock, model, _ = stock_and_patched()
    with pytest.raises((ValueError, RuntimeError, IndexError)):
        stock(**BATCH | changes)
    with pytest.raises(ValueError, match=message):
        model(**BATCH | changes)


def test_weights_are_refused():
    with pytest.raises(ValueError, match="sample_weight was given, but a transducer's loss"):
        stock_and_patched()[1](**BATCH, sample_weight=torch.ones(2))


@some_do_not
def test_a_release_that_computes_something_else_is_left(monkeypatch):
    from transformers.loss import loss_tdt

    model = transducer()
    real = loss_tdt.tdt_loss
    monkeypatch.setattr(loss_tdt, "tdt_loss", lambda **arguments: 2 * real(**arguments))
    assert "a trial on a small copy differs" in assert_patch_changes_nothing(model, BATCH).left[""]

    def forward(self, decoder_hidden_states, encoder_hidden_states):
        return self.head(self.activation(encoder_hidden_states + decoder_hidden_states)) + 1

    monkeypatch.setattr(
        transformers.models.parakeet.modeling_parakeet.ParakeetRNNTJointNetwork, "forward", forward
    )
    assert "a trial on a small copy differs" in fastctc.patch(transducer()).left["joint"]


@pytest.mark.usefixtures("no_collection")
def test_trainer(tmp_path, formed):
    pytest.importorskip("accelerate")
    rows = [{name: value[row] for name, value in BATCH.items()} for row in (0, 1)]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=2, optim="sgd", learning_rate=0.01, save_strategy="no", report_to=[]
    )
    found = []
    for is_patched in (False, True):
        trainer = transformers.Trainer(transducer(), arguments, None, rows, rows)
        report = fastctc.patch(trainer) if is_patched else None
        found.append([trainer.train().training_loss, trainer.evaluate()["eval_loss"]])
    assert found[1] == pytest.approx(found[0], rel=1e-4)
    assert (report.calls["joint"].ran, formed) == (3, [])

    weighted = [row | dict(sample_weight=2.0) for row in rows]
    trainer = transformers.Trainer(transducer(), arguments, None, weighted)
    fastctc.patch(trainer)
    with pytest.raises(ValueError, match="a transducer's loss does not take it"):
        trainer.train()


@pytest.mark.release
@pytest.mark.parametrize("kind", ["tdt", "rnnt"])
def test_it_is_fused_under_torch_compile(kind, formed):
    torch._dynamo.reset()
    stock, model, report = stock_and_patched(kind=kind)
    wanted = step(stock, BATCH) if kind == "tdt" else float64_step(stock, "mean_volume")
    compiled = torch.compile(model, backend="aot_eager")
    for turn in range(3):
        with torch._dynamo.config.patch(error_on_recompile=turn > 1):
            assert_same_step(step(model, BATCH, compiled), wanted, 1e-4)
    assert (report.calls["joint"].ran, formed) == (3, [])
    torch.testing.assert_close(compiled(**BATCH).logits, stock(**UNLABELLED).logits)


@pytest.mark.release
@some_do_not
def test_one_graph_forms_the_logits_and_runs_rnnt_loss(calls):
    pytest.importorskip("transformers", minversion="5.18")  # 5.17's own encoder ends the graph
    torch._dynamo.reset()
    stock, model, report = stock_and_patched()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(allow_rnn=True):
        assert_same_step(step(model, BATCH, compiled), step(stock, BATCH), 1e-4)
    assert "fullgraph=True" in report.calls["joint"].declined
    assert "cell_gradient" in ran(calls)
