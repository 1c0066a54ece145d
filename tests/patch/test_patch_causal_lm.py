"""`patch` on transformers' causal language models."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F

import fastctc
from devtools.cases.heads import Watcher
from devtools.cases.models import (
    LANGUAGE_MODELS,
    assert_patch_changes_nothing,
    assert_same_step,
    language_model,
    ran,
    step,
    text_batch,
    with_lora,
)

transformers = pytest.importorskip("transformers")
BATCH = text_batch()


def is_fused(calls):
    """Only the fused output layers scale their gradients afterwards."""
    return {"token_chunk", "rescale"} <= set(ran(calls))


@pytest.mark.parametrize("kind", LANGUAGE_MODELS)
def test_loss_and_gradients_are_the_stock_models(kind, calls):
    model = language_model(kind)
    report = assert_patch_changes_nothing(model, BATCH)
    assert (list(report.swapped), report.left) == (["", "lm_head"], {})
    assert is_fused(calls)


@pytest.mark.release
def test_distilgpt2(data_folder, calls):
    name = "distilbert/distilgpt2"
    no_dropout = dict(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **no_dropout).train()
    text = (data_folder / "text" / "frankenstein.txt").read_text(encoding="utf-8")[5_000:5_400]
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    batch, exact = dict(input_ids=ids, labels=ids), copy.deepcopy(model).double()
    # Stock casts logits to float32, and its gradients there are up to 3e-3 off. Ours are closer.
    exact.loss_function = lambda logits, labels, **_: F.cross_entropy(logits[0, :-1], labels[0, 1:])
    assert_patch_changes_nothing(model, batch, 1e-2)
    loss, grads = step(model, batch)
    assert_same_step((loss.double(), grads), step(exact, batch), 2e-4)
    assert is_fused(calls)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_training_forms_no_full_logits(kind, chunk_rows, formed):
    chunk_rows(4)
    model = language_model(kind, vocab_size=4_001)
    fastctc.patch(model)
    with Watcher() as watcher:
        model(**text_batch(4, 50)).loss.backward()
    assert max(size for size, _ in watcher.tensors) < 4 * 50 * 4_001 / 4
    assert not formed


@pytest.mark.parametrize("kind", ["gemma2", "granite"])
def test_the_logits_are_there_for_whoever_uses_them(kind, formed):
    stock, model = language_model(kind), language_model(kind)
    fastctc.patch(model)
    wanted, outputs = stock(**BATCH).logits, model(**BATCH)
    lazy = outputs.logits
    assert isinstance(lazy, torch.Tensor)
    assert (lazy.shape, lazy.dtype, lazy.requires_grad) == (wanted.shape, wanted.dtype, True)
    assert not formed
    for use in (
        lambda x: x[:, -1],
        lambda x: x.argmax(dim=-1),
        lambda x: 1 - x * x,
        lambda x: torch.cat([x, x]),
        lambda x: F.log_softmax(x, -1),
    ):
        torch.testing.assert_close(use(lazy), use(wanted))

    def with_penalty(model):
        def call(**batch):
            outputs = model(**batch)
            with torch.inference_mode():  # a first use without gradients must not lose them
                outputs.logits.argmax(-1)
            return [outputs.loss + outputs.logits.square().mean()]

        return step(model, BATCH, call)

    assert_same_step(with_penalty(model), with_penalty(stock))
    for fused in (False, True):
        stale = model(**BATCH).logits
        torch.optim.AdamW(model.parameters(), fused=fused).step()
        with pytest.raises(RuntimeError, match="the head's weight has changed since"):
            stale.sum()
    borrowed = torch.func.functional_call(model, dict(stock.named_parameters()), (), BATCH).logits
    torch.testing.assert_close(borrowed.sin(), wanted.sin())
    with torch.no_grad():
        assert type(model(**BATCH).logits) is torch.Tensor


def test_late_logits_are_those_of_the_adapter_that_was_active():
    stock, model = (with_lora(language_model(), "save") for _ in range(2))
    fastctc.patch(model)
    for each in (stock, model):
        each.base_model.model.lm_head.modules_to_save["default"].weight.data *= 2
    with stock.disable_adapter(), model.disable_adapter():
        wanted, outputs = stock(**BATCH), model(**BATCH)
    torch.testing.assert_close(outputs.logits[:], wanted.logits)


def test_a_new_head_is_fused_too(calls):
    model = language_model()
    fastctc.patch(model)
    model.resize_token_embeddings(104, mean_resizing=False)
    step(model, BATCH)
    assert is_fused(calls)


def test_unpatching_under_a_wrapper_that_kept_the_forward():
    accelerate = pytest.importorskip("accelerate")
    model = language_model()
    wanted = step(model, BATCH)
    report = fastctc.patch(model)
    model.forward = accelerate.utils.convert_outputs_to_fp32(model.forward)
    assert fastctc.patch(model) == report
    model.loss_function = model.loss_function
    fastctc.unpatch(model)
    assert_same_step(step(model, BATCH), wanted)


def test_evaluation_and_generation_get_real_logits(calls):
    stock, model = language_model().eval(), language_model()
    fastctc.patch(model)
    assert torch.equal(model(BATCH["input_ids"]).logits, stock(BATCH["input_ids"]).logits)
    assert not calls
    outputs, wanted = model.eval()(**BATCH), stock(**BATCH)
    assert torch.equal(outputs.logits, wanted.logits)
    torch.testing.assert_close(outputs.loss, wanted.loss)
    options = dict(max_new_tokens=4, do_sample=False)
    assert torch.equal(*(m.generate(BATCH["input_ids"], **options) for m in (model, stock)))


@pytest.mark.parametrize(
    "more",
    [
        dict(num_items_in_batch=torch.tensor(40)),
        dict(num_items_in_batch=7),
        dict(shift_labels=text_batch(seed=3)["labels"]),
        dict(return_dict=False),
        dict(logits_to_keep=4, labels=BATCH["labels"][:, -4:]),
    ],
    ids=lambda more: next(iter(more)),
)
def test_the_losss_other_arguments(more, calls):
    assert_patch_changes_nothing(language_model("mixtral"), BATCH | more)
    assert is_fused(calls)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "more", [{}, dict(num_items_in_batch=5), dict(shift_labels=BATCH["labels"])]
)
def test_token_weights_are_shifted_with_the_labels(more, training):
    stock, model = language_model("granite"), with_weights(language_model("granite"), training)
    weight = torch.rand(2, 9)

    def by_hand(input_ids, labels):
        logits, w = stock(input_ids).logits, weight * (labels != -100)
        if "shift_labels" not in more:
            logits, labels, w = logits[:, :-1], labels[:, 1:], w[:, 1:]
        losses = F.cross_entropy(logits.mT, labels, reduction="none")
        return [(w * losses).sum() / more.get("num_items_in_batch", w.sum())]

    assert_same_step(
        step(model, BATCH | more | dict(token_weight=weight)), step(stock, BATCH, by_hand)
    )
    with pytest.raises(ValueError, match=r"token_weight must have the labels' shape \(2, 9\)"):
        model(**BATCH, token_weight=weight[:, 1:])
    with pytest.raises(ValueError, match=r"token_weight needs labels.* label_smoothing_factor"):
        model.train()(BATCH["input_ids"], token_weight=weight)


def with_weights(model, training):
    fastctc.patch(model)
    assert (
        "token_weight" in inspect.signature(model.forward).parameters
    )  # so Trainer keeps the column
    return model.train(training)


@pytest.mark.parametrize("head", [None, "lora", "save"])
@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_lora(patch_first, head, calls, formed):
    wanted = step(with_lora(language_model("granite"), head), BATCH)
    model = language_model("granite")
    if patch_first:
        fastctc.patch(model)
    model = with_lora(model, head)
    if not patch_first:
        assert not fastctc.patch(model).left
    assert_same_step(step(model, BATCH), wanted)
    assert is_fused(calls)
    assert not formed
    assert any("lm_head" in name and grad is not None for name, grad in wanted[1].items()) == bool(
        head
    )
    ones = step(model, BATCH | dict(token_weight=torch.full((2, 9), 0.5)))
    assert_same_step(ones, wanted)

    fastctc.unpatch(model)
    calls.clear()
    assert_same_step(step(model, BATCH), wanted)
    assert not calls


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, calls):
    model = language_model()
    model.gradient_checkpointing_enable(dict(use_reentrant=reentrant))
    assert_patch_changes_nothing(model, BATCH)
    assert ran(calls).count("token_chunk") == 1


def test_autocast(calls):
    model = language_model("gemma2")
    with torch.autocast("cpu", torch.bfloat16):
        assert_patch_changes_nothing(model, BATCH, 3e-2)
        logits = model(**BATCH).logits
    assert logits.dtype == logits.clone().dtype == torch.bfloat16
    assert is_fused(calls)


def test_what_it_cannot_record_or_must_not_bypass_gets_real_logits(calls):
    model = language_model()
    model.lm_head.register_forward_hook(lambda layer, inputs, logits: logits.sin())
    assert_patch_changes_nothing(model, BATCH)
    model = language_model("cohere")
    model.logit_scale = torch.linspace(0.5, 1.5, 97)
    assert_patch_changes_nothing(model, BATCH)
    assert "token_total" in ran(calls)
    assert not is_fused(calls)


def test_a_loss_of_the_users_own_is_kept():
    def loss_function(logits, labels, **kwargs):
        return logits.float().square().mean()

    stock, model = language_model(), language_model()
    fastctc.patch(model)
    stock.loss_function = model.loss_function = loss_function
    with pytest.warns(UserWarning, match="lm_head: its logits were used by aten.pow"):
        assert_same_step(step(model, BATCH), step(stock, BATCH))
    with pytest.raises(ValueError, match="token_weight was given, but"):
        model(**BATCH, token_weight=torch.ones(2, 9))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_patching_twice_and_copies(duplicate, calls):
    model = language_model("qwen3")
    wanted, classes = step(model, BATCH), [type(module) for module in model.modules()]
    assert fastctc.patch(model) == fastctc.patch(model)
    model.zero_grad()
    twin = duplicate(model)
    assert_same_step(step(twin, BATCH), wanted)
    assert is_fused(calls)
    assert all(parameter.grad is None for parameter in model.parameters())
    for patched in (model, twin):
        fastctc.unpatch(patched)
        assert [type(module) for module in patched.modules()] == classes


def test_trainer_follows_the_stock_run_and_saves_a_stock_model(tmp_path, calls):
    pytest.importorskip("accelerate")
    rows = [{k: v[0] for k, v in text_batch(1, 9, seed=seed).items()} for seed in range(12)]
    for i, row in enumerate(rows):
        row["labels"][9 - i % 4 :] = -100  # so that microbatches hold unequal numbers of tokens

    def train(model, rows):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=3,
            max_steps=4,
            learning_rate=0.1,
            optim="sgd",
            logging_steps=1,
            eval_strategy="steps",
            eval_steps=2,
            save_strategy="no",
            report_to=[],
            use_cpu=True,
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=rows,
            eval_dataset=rows[:4],
            compute_metrics=lambda p: dict(mean=float(p.predictions.mean())),
        )
        trainer.train()
        names = ("loss", "grad_norm", "eval_loss", "eval_mean")
        return [
            entry[name] for entry in trainer.state.log_history for name in names if name in entry
        ]

    stock, model, weighted = (language_model() for _ in range(3))
    wanted = train(stock, rows)
    fastctc.patch(model)
    assert len(wanted) == 12
    assert train(model, rows) == pytest.approx(wanted, rel=1e-4)
    assert ran(calls).count("rescale") == 4 * 3 * 2
    fastctc.patch(weighted)
    halved = train(weighted, [row | dict(token_weight=torch.full((9,), 0.5)) for row in rows])
    assert halved[0] == pytest.approx(wanted[0] / 2, rel=1e-4)

    model.save_pretrained(tmp_path / "saved")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert (type(loaded), loaded.config.architectures) == (type(stock), ["LlamaForCausalLM"])
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
