"""A weight is applied as the labels that reach the loss require, or it is refused."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import fastctc
from devtools.cases.models import assert_same_step, language_model, other_model, step, text_batch
from trainer_cases import (
    assert_one_weighted_step,
    assert_same_moves,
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
Llama = transformers.LlamaForCausalLM
ONE_STEP = dict(max_steps=1, gradient_accumulation_steps=3)
BATCH = text_batch()


@pytest.fixture
def build(tmp_path, no_collection):
    return functools.partial(trainer_for, tmp_path)


def model_of(cls):
    torch.manual_seed(0)
    return cls(language_model().config).train()


def with_loss(loss, takes_count=True):
    """A model whose forward computes `loss(logits, labels, num_items_in_batch)`."""

    class Own(Llama):
        accepts_loss_kwargs = takes_count

        def forward(self, input_ids, attention_mask=None, labels=None, **kwargs):
            logits = super().forward(input_ids, attention_mask).logits
            return dict(loss=loss(logits, labels, kwargs.get("num_items_in_batch")), logits=logits)

    return model_of(Own)


def shifted(logits, labels, **options):
    return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], **options)


def count(labels):
    return (labels[:, 1:] != -100).sum()


def evaluated(trainer, **options):
    loss = trainer.evaluate(**options)["eval_loss"]
    trainer.state.log_history.clear()
    return loss


class Tuned(Llama):
    def forward(self, input_ids, attention_mask=None, labels=None, **kwargs):
        return super().forward(input_ids, attention_mask, labels=labels, **kwargs)


class PassingAll(Llama):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


class TunedForCausalLM(Tuned): ...


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("cls", [Tuned, PassingAll, TunedForCausalLM])
def test_a_subclass_gets_the_weighted_mean_whatever_its_name(cls, smoothing, build, formed):
    rows = token_rows(6, True)
    settings = dict(remove_unused_columns=False, label_smoothing_factor=smoothing, **ONE_STEP)
    fastctc.patch(trainer := build(model_of(cls), rows, **settings))
    assert_one_weighted_step(trainer, model_of(Llama), rows, smoothing=smoothing)
    assert not formed


def divided_in_place(logits, labels, _):
    loss = shifted(logits, labels, reduction="sum")
    loss /= count(labels).clamp(min=1)
    return loss


def masked_mean(logits, labels, _):
    mask = (labels[:, 1:] != -100).float()
    return (shifted(logits, labels, reduction="none") * mask).sum() / (mask.sum() + 1e-8)


def picked(logits, labels, _):
    kept = labels[:, 1:] != -100
    return F.cross_entropy(logits[:, :-1][kept], labels[:, 1:][kept], reduction="none").mean()


def rolled(logits, labels, _):
    labels = labels.roll(-1, 1)
    labels[:, -1] = -100
    return F.cross_entropy(logits.mT, labels)


def in_chunks(logits, labels, _):
    starts = range(0, labels.shape[1] - 1, 3)
    sums = [shifted(logits[:, i : i + 4], labels[:, i : i + 4], reduction="sum") for i in starts]
    return sum(sums) / count(labels)


OWN_MEANS = {
    "mean": lambda z, y, _: shifted(z, y),
    "by its count": lambda z, y, _: shifted(z, y, reduction="none").sum() / count(y),
    "by the trainer's": lambda z, y, n: shifted(z, y, reduction="sum") / (n or count(y).item()),
    "in place": divided_in_place,
    "masked": masked_mean,
    "picked": picked,
    "rolled": rolled,
    "in chunks": in_chunks,
    "doubled and halved": lambda z, y, _: 2 * shifted(z, y, reduction="sum") / count(y) / 2,
}


@pytest.mark.parametrize("takes_count", [True, False])
@pytest.mark.parametrize("name", OWN_MEANS)
def test_a_forward_with_a_loss_of_its_own(name, takes_count, build):
    rows, stock = token_rows(6, True), model_of(Llama)
    fastctc.patch(trainer := build(with_loss(OWN_MEANS[name], takes_count), rows, **ONE_STEP))
    assert evaluated(trainer) == pytest.approx(weighted_mean(stock, rows[:4]).item(), rel=1e-4)
    assert_one_weighted_step(trainer, stock, rows)


def test_a_causal_model_that_does_not_shift(build):
    rows = token_rows(6, True)
    model = with_loss(lambda z, y, _: F.cross_entropy(z.mT, y))
    fastctc.patch(trainer := build(model, rows, **ONE_STEP))
    assert_one_weighted_step(trainer, model_of(Llama), rows, shift=False)


REFUSED = {
    "row by row": lambda z, y, _: shifted(z, y, reduction="none").sum(1).mean(),
    "never divided": lambda z, y, _: shifted(z, y, reduction="sum"),
    "squared": lambda z, y, _: shifted(z, y, reduction="none").square().sum() / count(y),
    "masks more": lambda z, y, _: shifted(z, y.masked_fill(y % 2 == 0, -100)),
    "scaled for accumulation": lambda z, y, n: shifted(z, y) * count(y) / n,
    "only a metric": lambda z, y, _: [shifted(z, y), z.square().mean()][1],
    "class weights": lambda z, y, _: shifted(z, y, weight=torch.arange(97.0)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_loss_whose_steps_total_is_unknown_is_refused_before_the_update(name, build):
    fastctc.patch(trainer := build(with_loss(REFUSED[name]), token_rows(6, True), **ONE_STEP))
    with pytest.raises(ValueError, match="token_weight cannot be applied"):
        trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), model_of(Llama).state_dict())


def test_a_step_of_one_batch_takes_any_mask(build):
    rows = token_rows(2, True)
    model = with_loss(REFUSED["masks more"])
    fastctc.patch(trainer := build(model, rows, max_steps=1, gradient_accumulation_steps=1))
    masked = [row | dict(labels=[y if y % 2 else -100 for y in row["labels"]]) for row in rows]
    assert_one_weighted_step(trainer, model_of(Llama), masked)


def test_a_forward_that_only_mentions_a_keyword_does_not_claim_it():
    class Logging(Llama):
        def forward(self, input_ids, labels=None, **kwargs):
            self.metrics = {"z_loss": 0.0}
            return super().forward(input_ids, labels=labels, **kwargs)

    plain, model = model_of(Llama), model_of(Logging)
    without = step(plain, BATCH)
    fastctc.patch(plain), fastctc.patch(model)
    wanted = step(plain, BATCH | dict(z_loss=0.1))
    assert wanted[0] > without[0] + 1
    assert_same_step(step(model, BATCH | dict(z_loss=0.1)), wanted)


@pytest.mark.parametrize("use", [lambda w: w * 2, lambda w: w[:, 1:], torch.sum, lambda w: w.sum()])
def test_code_that_reads_a_keyword_from_its_kwargs_is_told_to_name_it(use):
    class Reading(Llama):
        def forward(self, input_ids, labels=None, **kwargs):
            if (weight := kwargs.get("token_weight")) is not None:
                use(weight)
            return super().forward(input_ids, labels=labels)

    fastctc.patch(model := model_of(Reading))
    with pytest.raises(ValueError, match="token_weight, but your code reads it"):
        model(**BATCH, token_weight=torch.ones(2, 9))


def test_a_named_keyword_that_is_passed_on_is_applied():
    class Halving(Llama):
        def forward(self, input_ids, labels=None, token_weight=None):
            return super().forward(input_ids, labels=labels, token_weight=token_weight.sqrt())

    plain, model, weight = model_of(Llama), model_of(Halving), torch.rand(2, 9)
    fastctc.patch(plain), fastctc.patch(model)
    wanted = step(plain, BATCH | dict(token_weight=weight.sqrt(), z_loss=0.0))
    assert_same_step(step(model, BATCH | dict(token_weight=weight)), wanted)


def test_a_model_with_no_head_refuses_weights():
    model = transformers.BertForSequenceClassification(other_model("bert")[0].config)
    with pytest.warns(UserWarning, match="no language or CTC head"):
        fastctc.patch(model)
    with pytest.raises(ValueError, match="sample_weight was given, but patch left"):
        model(BATCH["input_ids"], labels=torch.tensor([0, 1]), sample_weight=torch.ones(2))


def test_a_loss_on_labels_that_were_moved_in_a_transformed_call_is_refused():
    class Moving(Llama):
        def forward(self, input_ids, labels=None):
            return super().forward(input_ids, labels=labels.roll(1, 1)).loss

    def loss(parameters):
        keywords = BATCH | dict(token_weight=torch.rand(2, 9))
        return torch.func.functional_call(model, parameters, (), keywords)

    fastctc.patch(model := model_of(Moving))
    with pytest.raises(ValueError, match="changes its labels before the loss"):
        torch.func.grad(loss)(dict(model.named_parameters()))


def adding_shift_labels(rows, keeps_weights):
    batch = transformers.default_data_collator(rows)
    batch["shift_labels"] = F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    return batch if keeps_weights else {k: v for k, v in batch.items() if k != "token_weight"}


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("keeps_weights", [True, False])
def test_weights_move_with_a_collators_shift_labels(keeps_weights, smoothing, build):
    rows = token_rows(6, True, 7)
    collator = functools.partial(adding_shift_labels, keeps_weights=keeps_weights)
    trainer = build(language_model(), rows, collator, label_smoothing_factor=smoothing, **ONE_STEP)
    fastctc.patch(trainer)
    assert_one_weighted_step(trainer, language_model(), rows, smoothing=smoothing)


def test_weights_beside_a_column_of_shift_labels_are_ambiguous(build):
    rows = [row | dict(shift_labels=[*row["labels"][1:], -100]) for row in token_rows(2, True, 7)]
    collator = transformers.default_data_collator
    fastctc.patch(trainer := build(language_model(), rows, collator, remove_unused_columns=False))
    with pytest.raises(ValueError, match="labels or to their shift_labels"):
        trainer.train()


def spread(row):
    """The row with its sample_weight in its token_weight."""
    weights = row.get("token_weight", [1.0] * len(row["labels"]))
    return row | dict(token_weight=[row["sample_weight"] * each for each in weights])


@pytest.mark.parametrize("both", [False, True], ids=["alone", "with token_weight"])
@pytest.mark.parametrize("joined", [False, True], ids=["padded", "joined"])
def test_each_rows_tokens_take_its_signed_sample_weight(joined, both, build):
    advantages = [1.0, -1.0, -1.0, -1.0, 0.5, 0.0]
    rows = [
        row | dict(sample_weight=a) for row, a in zip(token_rows(6, both), advantages, strict=True)
    ]
    collator = transformers.DataCollatorWithFlattening() if joined else None
    fastctc.patch(trainer := build(language_model(use_cache=False), rows, collator, **ONE_STEP))
    assert_one_weighted_step(trainer, language_model(), [spread(row) for row in rows])


def test_sample_weights_are_refused_if_the_collator_sorts_the_rows(build):
    def sorting(rows):
        rows = [dict(input_ids=row["input_ids"], labels=row["labels"]) for row in reversed(rows)]
        return transformers.DataCollatorForSeq2Seq(tokenizer())(rows)

    rows = [row | dict(sample_weight=i) for i, row in enumerate(token_rows(2))]
    fastctc.patch(trainer := build(language_model(), rows, sorting))
    with pytest.raises(ValueError, match="sample_weight cannot follow them"):
        trainer.train()


@pytest.mark.parametrize("size", [16, 8, 4, 3])
def test_the_evaluation_loss_does_not_depend_on_the_batch_size(size, build):
    rows = token_rows(16, True)
    for row in rows[4:]:
        row["token_weight"] = [0.0] * len(row["labels"])
    fastctc.patch(trainer := build(language_model(), rows, per_device_eval_batch_size=size))
    wanted = weighted_mean(language_model(), rows).item()
    assert evaluated(trainer, eval_dataset=rows) == pytest.approx(wanted, rel=1e-4)
    assert trainer.predict(rows[:2]).metrics["test_loss"] == pytest.approx(
        weighted_mean(language_model(), rows[:2]).item(), rel=1e-4
    )


def speech_rows():
    generator = torch.Generator().manual_seed(0)
    return [
        dict(
            input_values=torch.randn(3_000, generator=generator),
            labels=torch.randint(1, 11, (1 + i % 3,), generator=generator),
            sample_weight=weight,
        )
        for i, weight in enumerate([3.0, -0.5, 0.0, 0.1, 1.0, 2.0])
    ]


def collate_speech(rows):
    """As people write it: it knows nothing of the weights."""
    labels = torch.nn.utils.rnn.pad_sequence([row["labels"] for row in rows], True, -100)
    return dict(input_values=torch.stack([row["input_values"] for row in rows]), labels=labels)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_ctc_models_sample_weights(reduction, build):
    model, rows = other_model("wav2vec2")[0], speech_rows()
    model.config.ctc_loss_reduction = reduction
    stock = copy.deepcopy(model)
    terms = [row["sample_weight"] * stock(**collate_speech([row])).loss for row in rows]
    sizes = [abs(row["sample_weight"]) for row in rows]
    fastctc.patch(trainer := build(model, rows, collate_speech, **ONE_STEP))
    assert evaluated(trainer) == pytest.approx(sum(terms[:4]).item() / sum(sizes[:4]), rel=1e-4)

    loss = sum(terms) / (sum(sizes) if reduction == "mean" else 1)
    if reduction == "sum" and not trainer.model_accepts_loss_kwargs:
        loss = loss / 3
    loss.backward()
    wanted = {n: -0.1 * p.grad for n, p in stock.named_parameters() if p.grad is not None}
    moves = trained(trainer)[1]
    assert_same_moves({name: moves[name] for name in wanted}, wanted)


def test_weights_are_refused_under_context_parallelism(build, monkeypatch):
    trainer = build(language_model(), token_rows(6, True))
    fastctc.patch(trainer)
    layout = SimpleNamespace(cp_enabled=True, sp_enabled=False)
    monkeypatch.setattr(type(trainer.accelerator), "parallelism_config", layout)
    with pytest.raises(ValueError, match="context and sequence parallelism"):
        trainer.compute_loss(trainer.model, BATCH | dict(token_weight=torch.ones(2, 9)))


def test_a_compute_loss_that_only_mentions_the_weights_gets_the_weighted_mean(build):
    class Logging(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            self.logged = {"token_weight": inputs["token_weight"].sum()}
            return model(**inputs).loss

    rows = token_rows(6, True)
    fastctc.patch(trainer := build(language_model(), rows, cls=Logging, **ONE_STEP))
    assert_one_weighted_step(trainer, language_model(), rows)


def test_weights_that_a_compute_loss_makes_itself_are_not_averaged(build):
    class Doubling(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            inputs["token_weight"] = 2 * inputs["token_weight"]
            return super().compute_loss(model, inputs, **options)

    rows = [row | dict(token_weight=[0.5] * len(row["labels"])) for row in token_rows(6)]
    fastctc.patch(trainer := build(language_model(), rows, cls=Doubling, **ONE_STEP))
    stock = build(language_model(), token_rows(6), **ONE_STEP)
    assert_same_training(trained(trainer), trained(stock))


def test_a_compute_loss_that_loops_over_the_batch_and_drops_the_weights_is_refused(build):
    class Dropping(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            batch = {name: inputs[name] for name in inputs}
            return model(batch["input_ids"], labels=batch["labels"]).loss

    fastctc.patch(trainer := build(language_model(), token_rows(6, True), cls=Dropping))
    with pytest.raises(ValueError, match="did not give the whole batch"):
        trainer.train()


def computing(loss):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            value = loss(self, model, inputs, num_items_in_batch)
            return (value, {}) if return_outputs else value

    return Own


def by_hand(trainer, model, inputs, items):
    inputs = {name: each.to("cpu") for name, each in inputs.items()}
    weight, labels = inputs.pop("token_weight"), inputs.pop("labels")
    return (shifted(model(**inputs).logits, labels, reduction="none") * weight[:, 1:]).sum() / items


def clamping(trainer, model, inputs, items):
    inputs["token_weight"] = inputs["token_weight"].clamp(max=1)  # which changes none of them
    return model(**inputs, num_items_in_batch=items).loss


def editing(trainer, model, inputs, items):
    inputs["token_weight"].clamp_(max=1)
    return model(**inputs, num_items_in_batch=items).loss


@pytest.mark.parametrize("loss", [by_hand, clamping, editing])
def test_weights_that_a_compute_loss_handles_are_its_own_whatever_their_values(loss, build):
    rows = token_rows(6, True)
    fastctc.patch(trainer := build(language_model(), rows, cls=computing(loss), **ONE_STEP))
    batch = transformers.DataCollatorForSeq2Seq(tokenizer())(token_rows(6))
    total = sum(
        weight
        for row in rows
        for weight, label in zip(row["token_weight"][1:], row["labels"][1:], strict=True)
        if label != -100
    )
    wanted = weighted_mean(language_model(), rows) * total / count(batch["labels"])
    assert trained(trainer)[0][0]["loss"] == pytest.approx(wanted.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda t, m, x, n: shifted(m(**x).logits, x["labels"]), "and return that"),
        (lambda t, m, x, n: m(**x).loss / 3, "scales the loss for gradient accumulation"),
        (lambda t, m, x, n: m(**x).loss * x["sample_weight"].mean(), "both uses it and gives it"),
    ],
    ids=["thrown away", "scaled", "applied twice"],
)
def test_a_compute_loss_that_spoils_the_weighted_loss_is_refused(loss, message, build):
    rows = [row | dict(sample_weight=1.0 + i) for i, row in enumerate(token_rows(6))]
    fastctc.patch(trainer := build(language_model(), rows, cls=computing(loss), **ONE_STEP))
    with pytest.raises(ValueError, match=message):
        trainer.train()


def test_a_mean_of_the_rows_means_is_refused_in_a_step_of_one_batch(build):
    model = with_loss(lambda z, y, _: sum(shifted(z[i : i + 1], y[i : i + 1]) for i in (0, 1)) / 2)
    fastctc.patch(trainer := build(model, token_rows(4, True), gradient_accumulation_steps=1))
    with pytest.raises(ValueError, match="one mean over the tokens"):
        trainer.train()


def test_a_trainer_that_overrides_its_other_methods(build):
    class Own(transformers.Trainer):
        def training_step(self, model, inputs, items):
            return super().training_step(model, {k: v.to("cpu") for k, v in inputs.items()}, items)

        def evaluation_loop(self, dataloader, description, **options):
            return super().evaluation_loop(dataloader, description, **options)

    rows, stock = token_rows(6, True), language_model()
    fastctc.patch(trainer := build(language_model(), rows, cls=Own, **ONE_STEP))
    assert evaluated(trainer) == pytest.approx(weighted_mean(stock, rows[:4]).item(), rel=1e-4)
    assert_one_weighted_step(trainer, stock, rows)


def test_weights_that_only_some_batches_have_are_refused(build):
    fastctc.patch(trainer := build(language_model(), token_rows(2)))
    batches = iter([BATCH, BATCH | dict(token_weight=torch.ones(2, 9))])
    with pytest.raises(ValueError, match="in every batch or in none"):
        trainer.get_batch_samples(batches, 2, "cpu")


def test_weights_that_a_training_or_prediction_step_drops_are_refused(build):
    class Dropping(transformers.Trainer):
        def training_step(self, model, inputs, items):
            kept = {name: inputs[name] for name in ("input_ids", "labels")}
            return super().training_step(model, kept, items)

        def prediction_step(self, model, inputs, *_, **__):
            return model(inputs["input_ids"], labels=inputs["labels"]).loss.detach(), None, None

    fastctc.patch(trainer := build(language_model(), token_rows(6, True), cls=Dropping))
    with pytest.raises(ValueError, match="prediction_step did not give it to the model"):
        trainer.evaluate()
    with pytest.raises(ValueError, match="training_step did not give it to the model"):
        trainer.train()


def test_a_copy_of_the_batch_has_the_same_weights(build):
    cls = computing(lambda trainer, model, inputs, items: model(**copy.deepcopy(inputs)).loss)
    fastctc.patch(trainer := build(language_model(), token_rows(6, True), cls=cls, **ONE_STEP))
    assert_one_weighted_step(trainer, language_model(), token_rows(6, True))


def test_weights_that_a_loader_of_the_users_own_drops_are_refused(build):
    class Loading(transformers.Trainer):
        def get_train_dataloader(self):
            collator = transformers.DataCollatorForSeq2Seq(tokenizer())
            return torch.utils.data.DataLoader(token_rows(6), 2, collate_fn=collator)

    fastctc.patch(trainer := build(language_model(), token_rows(6, True), cls=Loading))
    with pytest.raises(ValueError, match="the loader's batches lack it"):
        trainer.train()


def test_a_compute_loss_keeps_the_smoother_of_a_subclassed_model(build):
    def smoothed(trainer, model, inputs, items):
        labels = inputs.pop("labels")
        return trainer.label_smoother(model(**inputs), labels, shift_labels=True)

    settings = dict(cls=computing(smoothed), label_smoothing_factor=0.2, **ONE_STEP)
    stock, trainer = (build(model_of(Tuned), token_rows(6), **settings) for _ in range(2))
    fastctc.patch(trainer)
    assert_same_training(trained(trainer), trained(stock))


def test_a_replica_in_another_thread_has_its_trainers_share(build):
    def in_a_replica(trainer, model, inputs, items):
        replica = model._replicate_for_data_parallel()  # as DataParallel makes one for each GPU
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(replica, **inputs).result().loss

    rows = token_rows(6, True)
    fastctc.patch(trainer := build(language_model(), rows, cls=computing(in_a_replica), **ONE_STEP))
    assert_one_weighted_step(trainer, language_model(), rows)
