"""`patch` on TRL's trainers. Run as a script, this file is one of two ranks."""

import contextlib
import copy
import importlib
import inspect
import os
import pickle
import subprocess
import sys
import tempfile
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fastctc
import ranks
from devtools.cases.models import language_model, other_model, text_batch, with_lora
from trainer_cases import (
    SETTINGS,
    WORDS,
    assert_one_weighted_step,
    assert_same_training,
    token_rows,
    tokenizer,
    trained,
    weighted_mean,
)

trl = pytest.importorskip("trl", minversion="1.20")
datasets = pytest.importorskip("datasets")
pytestmark = [
    pytest.mark.filterwarnings("error:fastctc", "error:TRL's", "ignore::FutureWarning"),
    pytest.mark.usefixtures("no_collection"),
]
slow = pytest.mark.release
ONE_STEP = dict(max_steps=1, gradient_accumulation_steps=3)
made = []


def words(seed, count):
    return " ".join(WORDS[5 + (seed * 31 + i * i * 7) % 90] for i in range(count))


def chat(i):
    turns = [
        (role, words(i + j, 2 + (i + j) % 4)) for j, role in enumerate(["user", "assistant"] * 2)
    ]
    return dict(messages=[dict(role=role, content=content) for role, content in turns])


def pair(i):
    return dict(
        prompt=words(i, 3), chosen=" " + words(i + 1, 2 + i % 3), rejected=" " + words(-i, 4)
    )


def reward(completions, **_):
    return [float(sum(map(ord, text)) % 7) for text in completions]


GRPO = dict(num_generations=2, max_completion_length=5, temperature=0.8, beta=0.1, num_iterations=2)
CASES = {  # the trainer, a row, and settings
    "sft": ("SFT", lambda i: dict(text=words(i, 4 + i % 5)), {}),
    "packed": ("SFT", lambda i: dict(text=words(i, 4 + i % 5)), dict(packing=True, max_length=16)),
    "assistant": ("SFT", chat, dict(assistant_only_loss=True)),
    "dpo": ("DPO", pair, {}),
    "kto": (
        "KTO",
        lambda i: dict(prompt=words(i, 3), completion=" " + words(-i, 4), label=i % 3 > 0),
        {},
    ),
    "grpo": ("GRPO", lambda i: dict(prompt=words(i, 2 + i % 3)), GRPO),
}


@mock.patch("trl.trainer.base_trainer.send_telemetry", mock.Mock())  # it would go online
def build(folder, case, model=None, rows=None, lora=False, **settings):
    name, row, own = CASES[case]
    model = model or language_model()
    folder = f"{folder}/{model.config.model_type}"
    if name != "SFT":
        model.save_pretrained(folder)  # where TRL looks for the reference
        model.config._name_or_path = folder
    data = datasets.Dataset.from_list(rows or [row(i) for i in range(16)])
    return getattr(trl, f"{name}Trainer")(
        with_lora(model) if lora else model,
        args=getattr(trl, f"{name}Config")(folder, **SETTINGS | own | settings),
        train_dataset=data,
        eval_dataset=data.select(range(4)),
        processing_class=tokenizer("left" if name == "GRPO" else "right"),
        **dict(reward_funcs=reward) if name == "GRPO" else {},
    )


@contextlib.contextmanager
def counting():
    """The calls of TRL's head, and of ours."""
    theirs = trl.trainer.utils._ChunkedLogProbFunction
    with (
        mock.patch.object(theirs, "apply", wraps=theirs.apply) as of_trl,
        mock.patch.object(fastctc, "linear_log_probs", wraps=fastctc.linear_log_probs) as ours,
    ):
        yield of_trl, ours


def compare(make, tolerance=1e-3):
    """Each call of TRL's head becomes one of ours, on the tokens that count."""
    with counting() as (theirs, ours):
        wanted = trained(make())
        count = theirs.call_count
        assert (count > 0, ours.call_count) == (True, 0)
    report = fastctc.patch(trainer := make())
    with counting() as (theirs, ours):
        assert_same_training(trained(trainer), wanted, tolerance)
    assert (theirs.call_count, ours.call_count >= count) == (0, True)
    models = [name for name, what in report.swapped.items() if "linear_log_probs" in what]
    assert sum(report.calls[name].ran for name in models) == count
    assert all(used.ran for name, used in report.calls.items() if "token_weight" not in name)
    return report, wanted[0], ours.call_args_list


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("case", ["packed", "assistant", "dpo", "grpo"])
def test_training_is_stocks(case, lora, tmp_path):
    settings = dict(lora=lora, eval_strategy="steps", eval_steps=3)
    report, logs, _ = compare(lambda: build(tmp_path, case, **settings))
    assert {"loss", "entropy", "grad_norm"} <= logs[0].keys()
    assert ("ref_model" in report.swapped) == (case in ("dpo", "grpo") and not lora)
    assert [*report.left] == ["trainer.token_weight"] * (case == "packed")


@slow
@pytest.mark.parametrize(
    ("case", "kind", "settings"),
    [
        ("sft", "mixtral", dict(loss_type="dft")),
        ("sft", "qwen3", dict(gradient_checkpointing=True, padding_free=True, max_length=None)),
        ("sft", "cohere", dict(label_smoothing_factor=0.1, eval_strategy="epoch")),
        ("sft", "llama", dict(torch_compile=True, torch_compile_backend="aot_eager")),
        ("kto", "llama", {}),
        ("dpo", "granite", dict(use_weighting=True)),
        ("dpo", "gemma2", dict(ld_alpha=0.5, loss_type=["sigmoid", "sft"])),
        ("grpo", "gemma2", dict(top_entropy_quantile=0.5)),
        ("grpo", "llama", dict(entropy_coef=0.5, cast_lm_head_to_fp32=True)),
    ],
)
def test_other_models_and_settings(case, kind, settings, tmp_path, formed):
    if "torch_compile" not in settings:
        compare(lambda: build(tmp_path, case, language_model(kind), **settings))
    else:  # which can count nothing, so TRL's head is broken
        wanted = trained(build(tmp_path, case))
        with mock.patch.dict(os.environ):
            fastctc.patch(trainer := build(tmp_path, case, **settings))
            with mock.patch.object(trl.trainer.utils._ChunkedLogProbFunction, "forward", None):
                assert_same_training(trained(trainer), wanted)
    assert not formed


def test_mixed_precision_wraps_the_reference_model_first(tmp_path):
    report, *_ = compare(lambda: build(tmp_path, "dpo", bf16=True, max_steps=1), 0.1)
    assert report.calls["ref_model"].ran == 2


def test_only_the_tokens_that_count_are_projected(tmp_path):
    fastctc.patch(trainer := build(tmp_path, "sft"))
    model, batch = trainer.model, text_batch()
    with counting() as (_, ours):
        model(**batch, fused_lm_head=True)
        loss = model(**batch | dict(labels=torch.full((2, 9), -100)), fused_lm_head=True).loss
    assert [len(call.args[0]) for call in ours.call_args_list] == [13, 0]
    loss.backward()
    assert (loss, model.lm_head.weight.grad.any()) == (0, False)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        dict(padding_free=True, max_length=None, lora=True),
        dict(max_length=6, truncation_mode="keep_end"),
        pytest.param(dict(max_length=6), marks=slow),
        pytest.param(dict(label_smoothing_factor=0.2), marks=slow),
        pytest.param(dict(counted=False), marks=slow),
    ],
    ids=str,
)
def test_sft_takes_the_weighted_mean(settings, tmp_path):
    rows, settings, stock = token_rows(6, True), dict(settings), language_model()
    counted, smoothing = settings.pop("counted", True), settings.get("label_smoothing_factor", 0.0)
    trainer = build(tmp_path, "sft", rows=rows, **ONE_STEP | settings)
    trainer.model_accepts_loss_kwargs = counted
    report = fastctc.patch(trainer)
    cut = slice(-6, None) if "truncation_mode" in settings else slice(settings.get("max_length"))
    rows = [{name: values[cut] for name, values in row.items()} for row in rows]
    stock = with_lora(stock) if "lora" in settings else stock
    wanted = weighted_mean(stock, rows[:4], smoothing).item()
    for metrics in (None, lambda _: {}):
        trainer.compute_metrics = metrics
        assert trainer.evaluate()["eval_loss"] == pytest.approx(wanted, rel=1e-4)
    assert_one_weighted_step(trainer, stock, rows, smoothing=smoothing)
    assert report.calls["base_model.model" if "lora" in settings else ""].ran == 7


@pytest.mark.parametrize("padding_free", [False, True])
def test_sft_takes_signed_weights_for_whole_rows(padding_free, tmp_path):
    rows = [row | dict(sample_weight=i - 3.5) for i, row in enumerate(token_rows(6))]
    settings = dict(padding_free=padding_free, max_length=None, **ONE_STEP)
    fastctc.patch(trainer := build(tmp_path, "sft", rows=rows, **settings))
    rows = [row | dict(token_weight=[row["sample_weight"]] * len(row["labels"])) for row in rows]
    assert_one_weighted_step(trainer, language_model(), rows)


@pytest.mark.parametrize("column", ["token_weight", "sample_weight"])
def test_weights_that_packing_has_dropped_are_refused(column, tmp_path):
    rows = token_rows(6, True)
    if column == "sample_weight":
        rows = [dict(text=words(i, 5), sample_weight=i) for i in range(6)]
    with pytest.raises(ValueError, match=f"{column} cannot be applied, since TRL's packing"):
        fastctc.patch(build(tmp_path, "packed", rows=rows))
    fastctc.patch(trainer := build(tmp_path, "packed"))
    with pytest.raises(ValueError, match="TRL's packing has dropped it"):
        trainer.evaluate(datasets.Dataset.from_list(rows))


def test_rows_that_were_packed_with_their_weights(tmp_path):
    rows = token_rows(6, True)
    packed = trl.pack_dataset(datasets.Dataset.from_list(rows), 12).to_list()
    assert 4 <= len(packed) < 6
    settings = dict(padding_free=True, max_length=None, **ONE_STEP)
    fastctc.patch(trainer := build(tmp_path, "sft", rows=packed, **settings))
    assert_one_weighted_step(trainer, language_model(), rows)


@slow
@pytest.mark.parametrize("order", ["before TRL", "after TRL", "after the trainer"])
def test_packing_is_seen_whenever_fastctc_is_imported(order, tmp_path):
    script = """if True:
        import sys
        order = sys.argv[1]
        if order == "before TRL":
            import fastctc
            assert "trl" not in sys.modules
        import datasets, transformers, trl.trainer.base_trainer
        from trl import SFTConfig, SFTTrainer
        from trainer_cases import SETTINGS, token_rows, tokenizer
        trl.trainer.base_trainer.send_telemetry = lambda *_, **__: None  # it would go online
        if order == "after TRL":
            import fastctc
        sizes = dict(vocab_size=97, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
        trainer = SFTTrainer(
            transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)),
            SFTConfig(sys.argv[2], packing=True, max_length=16, **SETTINGS),
            train_dataset=datasets.Dataset.from_list(token_rows(6, True)),
            processing_class=tokenizer(),
        )
        import fastctc
        fastctc.patch(trainer)
    """
    paths = [os.path.dirname(ranks.__file__), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | dict(PYTHONPATH=os.pathsep.join(paths))
    command = [sys.executable, "-c", script, order, str(tmp_path)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    unseen = order == "after the trainer"
    assert (result.returncode == 0) == unseen, result.stderr
    assert ("did not see its data" if unseen else "packing has dropped it") in result.stderr


def other_trainer(name, folder):
    import transformers

    home = trl if name == "Reward" else importlib.import_module(f"trl.experimental.{name.lower()}")
    model = language_model()
    if name == "Reward":
        model = transformers.LlamaForSequenceClassification(language_model(num_labels=1).config)
    rows = [pair(i) for i in range(4)]
    with mock.patch("trl.trainer.base_trainer.send_telemetry", mock.Mock()):
        return getattr(home, f"{name}Trainer")(
            model=model,
            args=getattr(home, f"{name}Config")(str(folder), **SETTINGS | dict(max_steps=1)),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer(),
        )


@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
@pytest.mark.parametrize("name", ["Reward", "ORPO", "CPO"])
def test_a_trainer_that_runs_no_loss_of_ours_is_reported_as_left(name, tmp_path, calls):
    trainer = other_trainer(name, tmp_path)
    with pytest.warns(UserWarning, match=f"nothing to swap in {name}Trainer"):
        report = fastctc.patch(trainer)
    assert report.left["trainer"].startswith(f"TRL's {name}Trainer computes its loss without")
    assert "install" not in str(report)
    trainer.train()
    assert (trainer.state.global_step, calls) == (1, [])


def test_a_head_with_more_parameters_runs_on_our_op_while_they_ask_for_nothing(tmp_path):
    theirs = trl.trainer.utils._ChunkedLogProbFunction
    signature = inspect.signature(theirs.forward)
    later = inspect.Parameter("later", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None)

    class Newer:
        def forward(): ...

        forward.__signature__ = signature.replace(
            parameters=[*signature.parameters.values(), later]
        )
        apply = staticmethod(lambda *given: theirs.apply(*given[: len(signature.parameters) - 1]))

    trainer = build(tmp_path, "sft")
    with mock.patch.object(trl.trainer.utils, "_ChunkedLogProbFunction", Newer):
        report = fastctc.patch(trainer)
        trainer.evaluate()
    assert (report.calls[""].ran, report.calls[""].declined) == (2, None)


def test_a_head_with_rows_that_are_no_classes(tmp_path):
    """TRL scores only the first rows of such a head from 1.21 on, and all of them before."""
    models = (language_model(vocab_size=104) for _ in range(2))

    def make():
        (model := next(models)).config.unpadded_vocab_size = 97
        return build(tmp_path, "sft", model, max_steps=1)

    compare(make)


def test_the_heads_own_loss_is_weighted(tmp_path):
    fastctc.patch(trainer := build(tmp_path, "sft"))
    rows = token_rows(2, True, 7)
    batch = {name: torch.tensor([row[name] for row in rows]) for name in rows[0]}
    losses = trainer.model(**batch, fused_lm_head=True).loss, weighted_mean(language_model(), rows)
    torch.testing.assert_close(*losses)
    with pytest.raises(ValueError, match="token_weight was given, but a model with TRL's head"):
        trainer.model(**batch)


def test_weights_that_cannot_be_applied_raise(tmp_path):
    pairs = [pair(i) | dict(token_weight=[1.0]) for i in range(4)]
    for message, trainer in [
        ("GRPOTrainer has no loss", build(tmp_path, "grpo", rows=pairs)),
        ("DPOTrainer has no loss", build(tmp_path, "dpo", rows=pairs)),
        ("loss_type is 'dft'", build(tmp_path, "sft", rows=token_rows(4, True), loss_type="dft")),
    ]:
        fastctc.patch(trainer)
        with pytest.raises(ValueError, match=message):
            trainer.train()


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
def test_a_patched_model_in_an_unpatched_trainer_says_once_what_to_do(first, lora, tmp_path):
    model = language_model()
    report = fastctc.patch(model) if first else None
    trainer = build(tmp_path, "sft", model, lora=lora, max_steps=2)
    report = report or fastctc.patch(model)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        trainer.train()
    (said,) = [str(each.message) for each in seen if "fastctc" in str(each.message)]
    assert "call fastctc.patch(trainer)" in said
    assert "patch(trainer)" in (report.calls[""].declined if first else report.left[""])
    with pytest.raises(ValueError, match="token_weight was given, but"):
        model(**text_batch(), token_weight=torch.ones(2, 9), fused_lm_head=True)
    fastctc.patch(trainer)
    with counting() as (theirs, ours):
        trainer.evaluate()
    assert (theirs.call_count, ours.call_count) == (0, 2)


def test_what_our_op_cannot_do_is_left_to_trl(tmp_path):
    report = fastctc.patch(trainer := build(tmp_path, "sft"))
    batch = text_batch() | dict(fused_lm_head=True)
    batch["support_ids"] = torch.stack([batch["input_ids"], torch.ones(2, 9).long()], -1)
    wanted = build(tmp_path, "sft").model(**batch).log_probs
    torch.testing.assert_close(trainer.model(**batch).log_probs, wanted)
    assert (report.calls[""].ran, "support_ids" in report.calls[""].declined) == (0, True)


def test_a_head_that_is_unknown_or_missing_is_left(tmp_path):
    theirs, trainer = trl.trainer.utils._ChunkedLogProbFunction, build(tmp_path, "sft")
    real, state = theirs.apply, torch.get_rng_state()
    changed = mock.patch.object(theirs, "apply", lambda x, *rest: real(2 * x, *rest))
    with changed, pytest.warns(UserWarning, match="nothing to swap in SFTTrainer"):
        report = fastctc.patch(trainer)
    assert torch.equal(state, torch.get_rng_state())
    assert (report.swapped, "a trial on a small copy differs" in report.left[""]) == ({}, True)
    with counting() as (of_trl, ours):
        trainer.evaluate()
    assert (of_trl.call_count, ours.call_count) == (2, 0)
    del trainer.model.forward
    with pytest.warns(UserWarning, match="nothing to swap in SFTTrainer"):
        assert "without TRL's fused head" in fastctc.patch(trainer).left["trainer"]


def test_only_this_trainer_changes_and_unpatch_restores_it(tmp_path):
    other, trainer = (build(tmp_path, "dpo", bf16=True) for _ in range(2))
    names, forward = dict(vars(trl.trainer.utils)), trainer.model.forward
    report = fastctc.patch(trainer)
    assert fastctc.patch(trainer) == report
    assert fastctc.patch(trainer.model).swapped == {"": report.swapped[""]}
    assert vars(trl.trainer.utils) == names
    twin, batch = copy.deepcopy(trainer.model), text_batch()
    assert pickle.loads(pickle.dumps(twin))(**batch).loss == language_model()(**batch).loss
    fastctc.unpatch(trainer)
    assert (trainer.model.forward, type(trainer)) == (forward, trl.DPOTrainer)
    with counting() as (theirs, ours):
        other.evaluate(), trainer.evaluate()
        twin(**batch, fused_lm_head=True)
    assert (theirs.call_count, ours.call_count) == (8, 1)


def sharded(trainer):
    """accelerate switches FSDP on only for GPUs, but its code for it runs on a CPU too."""
    import accelerate

    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", cpu_ram_efficient_loading=False
    )
    state, trainer.is_fsdp_enabled = trainer.accelerator.state, True
    state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, plugin
    made.append(trainer)
    return trainer


def main():
    import transformers

    rank, folder = str(dist.get_rank()), tempfile.mkdtemp(dir=os.path.dirname(sys.argv[3]))
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1")
    rows, settings = token_rows(8, True), dict(max_steps=1)  # two ranks, two microbatches each
    for model, shift in ((language_model(), True), (other_model("bart")[0], False)):
        for counted, smoothing in ((True, 0.0), (False, 0.0), (True, 0.2)):
            given = SETTINGS | settings | dict(label_smoothing_factor=smoothing)
            collator = transformers.DataCollatorForSeq2Seq(tokenizer(), model)
            arguments = transformers.TrainingArguments(folder, **given)
            trainer = transformers.Trainer(copy.deepcopy(model), arguments, collator, rows)
            trainer.model_accepts_loss_kwargs = counted
            fastctc.patch(trainer)
            options = dict(smoothing=smoothing, shift=shift)
            assert_one_weighted_step(trainer, copy.deepcopy(model), rows, **options)
            assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
            for size in (5, 7):  # accelerate repeats rows to fill the last batches
                wanted = weighted_mean(trainer.model, rows[:size], **options).item()
                assert trainer.evaluate(rows[:size])["eval_loss"] == pytest.approx(wanted, rel=1e-4)

    joined = dict(padding_free=True, max_length=None, **settings)
    fastctc.patch(trainer := build(folder, "sft", rows=rows, **joined))
    assert_one_weighted_step(trainer, language_model(), rows)
    found = trainer.evaluate(datasets.Dataset.from_list(rows[:5]))["eval_loss"]
    assert found == pytest.approx(weighted_mean(trainer.model, rows[:5]).item(), rel=1e-4)

    class Uncounted(trl.SFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return super().compute_loss(model, inputs, return_outputs)

    trainer = build(folder, "sft", rows=rows, **settings)
    trainer.__class__ = Uncounted
    fastctc.patch(trainer)
    assert_one_weighted_step(trainer, language_model(), rows)

    fastctc.patch(trainer := sharded(build(folder, "sft", rows=rows, **settings)))
    assert_one_weighted_step(trainer, language_model(), rows)
    for case, kind, lora in (("packed", "llama", False), ("assistant", "qwen3", False)):
        compare(lambda: sharded(build(folder, case, language_model(kind), lora=lora)))  # noqa: B023
    compare(lambda: sharded(build(folder, "dpo", lora=True)))
    assert all(isinstance(each.model, torch.distributed.fsdp.FSDPModule) for each in made)


@slow
def test_two_ranks(tmp_path):
    ranks.launch(__file__, tmp_path)


if __name__ == "__main__":
    ranks.join(main)
