"""`patch` on transformers' Trainer."""

import copy
import functools
import os
import pickle

import pytest
import torch

import fastctc
from devtools.cases.models import language_model, other_model, ran, with_lora
from trainer_cases import (
    assert_one_weighted_step,
    assert_same_training,
    token_rows,
    tokenizer,
    trained,
    trainer_for,
    weighted_mean,
)

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("error:fastctc", "ignore::FutureWarning")
ONE_STEP = dict(max_steps=1, gradient_accumulation_steps=3)


def model_of(kind):
    if kind in ("bert", "t5", "bart"):
        return other_model(kind)[0]
    return with_lora(language_model(), "lora") if kind == "lora" else language_model(kind)


@pytest.fixture
def build(tmp_path, no_collection):
    return functools.partial(trainer_for, tmp_path)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("kind", ["gemma2", "mixtral", "lora", "bert", "bart"])
def test_training_and_evaluation_are_stocks_without_logits(kind, smoothing, build, calls, formed):
    settings = dict(label_smoothing_factor=smoothing, eval_strategy="steps", eval_steps=2)
    stock, trainer = (build(model_of(kind), token_rows(), **settings) for _ in range(2))
    report = fastctc.patch(trainer)
    wanted = trained(stock)
    assert not calls
    assert_same_training(trained(trainer), wanted)
    batches = 3 * 2 + 2 * sum("eval_loss" in entry for entry in wanted[0])
    assert batches > 6
    assert (ran(calls).count("token_chunk"), formed) == (batches, [])
    assert not report.left
    used = {name: vars(each) for name, each in report.calls.items() if "weight" not in name}
    assert ("trainer.label_smoother" in used) == bool(smoothing)
    assert all(each == dict(ran=batches, declined=None) for each in used.values()), used


def test_smoothing_in_mixed_precision(build, formed):
    settings = dict(label_smoothing_factor=0.1, bf16=True, eval_strategy="epoch")
    wanted = trained(build(language_model(), token_rows(), **settings))
    report = fastctc.patch(trainer := build(language_model(), token_rows(), **settings))
    assert_same_training(trained(trainer), wanted, 0.1)
    assert (report.calls["lm_head"].ran, formed) == (8, [])


@pytest.mark.release
def test_smoothing_and_weights_in_a_compiled_model(build, formed, monkeypatch):
    torch.compiler.reset()  # how often it compiles depends on the shapes that it has seen
    plain = token_rows(6, length=7)
    smoothed = trained(build(language_model(), plain, label_smoothing_factor=0.2, **ONE_STEP))
    monkeypatch.setattr(os, "environ", os.environ.copy())  # where the arguments note the backend
    rows, settings = token_rows(6, True), dict(torch_compile_backend="aot_eager", **ONE_STEP)
    fastctc.patch(trainer := build(language_model(), rows, **settings))
    assert_one_weighted_step(trainer, language_model(), rows)
    wanted = weighted_mean(trainer.model, rows[:4]).item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(wanted, rel=1e-4)

    # Trainer itself does not shift the labels of a compiled model for its smoother.
    fastctc.patch(trainer := build(language_model(), rows, label_smoothing_factor=0.2, **settings))
    assert_one_weighted_step(trainer, language_model(), rows, smoothing=0.2)
    fastctc.patch(trainer := build(language_model(), plain, label_smoothing_factor=0.2, **settings))
    assert_same_training(trained(trainer), smoothed)
    assert len(formed) <= 1  # the compiler looks at them once


def test_a_ctc_model_is_evaluated_without_logits(build, formed):
    batch = other_model("wav2vec2")[1]
    rows = [{name: values[i] for name, values in batch.items()} for i in range(2)]
    collator = transformers.default_data_collator
    stock, trainer = (build(other_model("wav2vec2")[0], rows, collator) for _ in range(2))
    report = fastctc.patch(trainer)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-5)
    assert (report.calls["lm_head"].ran, formed) == (1, [])


def test_metrics_get_ordinary_logits(build):
    more = dict(compute_metrics=lambda p: dict(top=float(p.predictions.max())))
    settings = dict(more=more, label_smoothing_factor=0.1)
    stock, trainer = (build(language_model(), token_rows(), **settings) for _ in range(2))
    report = fastctc.patch(trainer)
    found, wanted = trainer.evaluate(), stock.evaluate()
    for name in ("eval_loss", "eval_top"):
        assert found[name] == pytest.approx(wanted[name], rel=1e-5)
    assert (report.calls["lm_head"].ran, report.calls["trainer.label_smoother"].ran) == (0, 2)
    assert type(trainer.model.eval()(torch.tensor([[3, 4]])).logits) is torch.Tensor


def evaluations(build, preprocess, model=language_model, rows=None, *collator):
    """Those of a stock and a patched trainer, which must agree, and the report of the second."""
    more = dict(compute_metrics=lambda _: {}, preprocess_logits_for_metrics=preprocess)
    stock, trainer = (build(model(), rows or token_rows(), *collator, more=more) for _ in range(2))
    report = fastctc.patch(trainer)
    wanted = stock.predict(stock.eval_dataset)
    found = trainer.predict(trainer.eval_dataset)
    torch.testing.assert_close(found.predictions, wanted.predictions)
    assert found.metrics["test_loss"] == pytest.approx(wanted.metrics["test_loss"], rel=1e-5)
    return trainer, report


def test_an_evaluation_takes_the_best_classes_without_logits(build, formed):
    _, report = evaluations(build, lambda logits, _: logits[:, :-1].argmax(-1))
    assert (report.calls["lm_head"].ran, formed) == (2, [])


def test_a_ctc_model_is_decoded_without_logits(build, formed):
    batch = other_model("wav2vec2")[1]
    rows = [{name: values[i] for name, values in batch.items()} for i in range(2)]
    _, report = evaluations(
        build,
        lambda logits, _: fastctc.ctc_greedy_decode(logits)[0],
        lambda: other_model("wav2vec2")[0],
        rows,
        transformers.default_data_collator,
    )
    assert (report.calls["lm_head"].ran, formed) == (1, [])


def test_an_evaluation_that_needs_the_logits_stops_putting_them_off(build, formed):
    _, report = evaluations(build, lambda logits, _: logits.softmax(-1)[..., 0])
    assert (report.calls["lm_head"].ran, len(formed)) == (1, 1)


def test_logits_that_were_kept_outlast_the_weights(build):
    kept = []

    def keeping(logits, _):
        kept.append(logits)
        return logits.argmax(-1)

    trainer, _ = evaluations(build, keeping)
    trainer.model.lm_head.weight.data.zero_()
    torch.testing.assert_close(kept[2:], kept[:2])


def test_logits_of_an_evaluation_never_get_a_gradient(build):
    class Keeping(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            loss, self.kept = super().compute_loss(model, inputs, **options)
            return loss, self.kept

    stock, trainer = (build(language_model(), token_rows(), cls=Keeping) for _ in range(2))
    report = fastctc.patch(trainer)
    stock.evaluate(), trainer.evaluate()
    assert report.calls["lm_head"].ran == 2
    logits = trainer.kept.logits
    loss = fastctc.cross_entropy(logits, torch.zeros(logits.shape[:-1]).long(), dim=-1)
    assert not loss.requires_grad
    torch.testing.assert_close(logits + 0, stock.kept.logits)


def collator_of(name):
    seq2seq = transformers.DataCollatorForSeq2Seq
    return {
        "right": lambda: seq2seq(tokenizer(), pad_to_multiple_of=8),
        "left": lambda: seq2seq(tokenizer("left")),
        "lm": lambda: transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False),
        "flat": transformers.DataCollatorWithFlattening,
        "default": lambda: transformers.default_data_collator,
        "padding": lambda: transformers.DataCollatorWithPadding(tokenizer()),
        "wrapped": lambda: lambda rows, inner=seq2seq(tokenizer()): inner(rows),  # noqa: B008
    }[name]()


@pytest.mark.parametrize("name", ["right", "left", "lm", "flat", "default", "padding", "wrapped"])
def test_weights_follow_the_collator_and_give_the_weighted_mean(name, build, formed):
    rows = token_rows(6, True, 7 if name in ("default", "padding") else None)
    for row in rows:  # a padding token would predict a row's first label
        row["labels"] = row["input_ids"] if name == "lm" else [-100, *row["labels"][1:]]
    given = [{k: v for k, v in row.items() if (k, name) != ("labels", "lm")} for row in rows]
    trainer = build(language_model(use_cache=False), given, collator_of(name), **ONE_STEP)
    report = fastctc.patch(trainer)
    assert_one_weighted_step(trainer, language_model(), rows)
    assert (report.calls["lm_head"].ran, report.calls["trainer.token_weight"].ran) == (3, 3)
    assert not formed


@pytest.mark.parametrize("side", ["left", "right"])
def test_weights_follow_masked_tokens(side, build):
    rows = [dict(input_ids=list(range(10, 30 + i)), token_weight=range(20 + i)) for i in range(6)]
    collator = transformers.DataCollatorForLanguageModeling(tokenizer(side), mlm_probability=0.3)
    fastctc.patch(trainer := build(model_of("bert"), rows, collator))
    for batch in trainer.get_train_dataloader():
        counts = batch["labels"] != -100
        assert counts.any()
        assert batch["token_weight"][counts].tolist() == (batch["labels"][counts] - 10).tolist()
    assert trainer.data_collator is collator


@pytest.mark.parametrize("counted", [True, False], ids=["by tokens", "by microbatches"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("kind", ["llama", "lora", "bert", "t5"])
def test_the_weighted_mean_whatever_the_model_divides_by(kind, smoothing, counted, build):
    rows, shift = token_rows(6, True), kind in ("llama", "lora")
    trainer = build(model_of(kind), rows, label_smoothing_factor=smoothing, **ONE_STEP)
    trainer.model_accepts_loss_kwargs = counted
    fastctc.patch(trainer)
    options = dict(smoothing=smoothing, shift=shift)
    wanted = weighted_mean(model_of(kind), rows[:4], **options).item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(wanted, rel=1e-4)
    trainer.state.log_history.clear()
    assert_one_weighted_step(trainer, model_of(kind), rows, **options)


def test_a_generating_evaluation_is_weighted_too(build):
    rows, settings = token_rows(2, True), dict(predict_with_generate=True, generation_max_length=3)
    settings |= dict(label_smoothing_factor=0.2, more=dict(compute_metrics=lambda _: {}))
    trainer = build(model_of("bart"), rows, cls=transformers.Seq2SeqTrainer, **settings)
    fastctc.patch(trainer)
    wanted = weighted_mean(model_of("bart"), rows, 0.2, shift=False).item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(wanted, rel=1e-4)


def test_weights_of_zero_give_no_step(build):
    rows = [row | dict(token_weight=[0.0] * len(row["labels"])) for row in token_rows(6)]
    report = fastctc.patch(trainer := build(language_model(), rows, **ONE_STEP))
    logs, moves = trained(trainer)
    assert (logs[0]["loss"], report.calls["lm_head"].ran) == (0, 3)
    assert not any(move.any() for move in moves.values())


def test_a_users_code_that_names_the_weights_gets_them_unscaled(build):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            seen.append(inputs.pop("token_weight").sum().item())
            return super().compute_loss(model, inputs, **options)

    rows, seen = token_rows(6, True), []
    fastctc.patch(trainer := build(language_model(), rows, cls=Own, **ONE_STEP))
    trainer.train()
    assert sum(seen) == pytest.approx(sum(sum(row["token_weight"]) for row in rows))


def test_weights_that_cannot_be_applied_raise(build):
    class Dropping(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            return model(inputs["input_ids"], labels=inputs["labels"]).loss

    def reversing(rows):
        batch = collator_of("flat")(rows)
        return batch | dict(labels=batch["labels"].flip(1))

    rows = token_rows(6, True)
    short = [row | dict(token_weight=row["token_weight"][1:]) for row in rows]
    tagger = transformers.BertForTokenClassification(model_of("bert").config)
    for message, model, given, options in [
        ("did not give the whole batch", None, rows, dict(cls=Dropping)),
        ("compute_loss_func is not given", None, rows, dict(more=dict(compute_loss_func=print))),
        ("one value for each token", None, short, {}),
        ("every row or in none", None, [rows[0], *token_rows(1)], {}),
        ("let the collator return it", None, rows, dict(collator=reversing)),
        ("returns no labels", None, rows, dict(collator=lambda rows: dict(input_ids=None))),
        ("has not swapped this model's", tagger, rows, dict(label_smoothing_factor=0.1)),
    ]:
        fastctc.patch(trainer := build(model or language_model(), given, **options))
        with pytest.raises(ValueError, match=message):
            trainer.train()


def test_only_this_trainer_changes_and_unpatch_restores_it(build, calls):
    stock, trainer = (
        build(language_model(), token_rows(), label_smoothing_factor=0.1) for _ in range(2)
    )
    assert fastctc.patch(trainer) == fastctc.patch(trainer)
    assert (type(trainer).__name__, type(stock)) == ("Trainer", transformers.Trainer)
    twin = copy.copy(trainer)
    twin.accelerator = twin.gather_function = None  # they remember the loaders of earlier tests
    twin = pickle.loads(pickle.dumps(twin))
    twin.accelerator, twin.gather_function = trainer.accelerator, trainer.gather_function
    assert twin.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-5)
    assert ran(calls).count("token_chunk") == 2
    calls.clear()
    fastctc.unpatch(trainer)
    assert (type(trainer), trainer.label_smoother) == (type(stock), stock.label_smoother)
    assert_same_training(trained(trainer), trained(stock))
    assert not calls
    with pytest.raises(TypeError, match="or a Trainer of transformers, not TrainingArguments"):
        fastctc.patch(trainer.args)


def test_each_model_of_model_init_is_patched(build, formed):
    trainer = build(None, token_rows(), more=dict(model_init=lambda: language_model()))
    report, first = fastctc.patch(trainer), trainer.model
    trainer.train()
    assert trainer.model is not first
    assert (report.calls["lm_head"].ran, formed) == (6, [])
