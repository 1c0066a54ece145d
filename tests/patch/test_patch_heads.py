"""One mechanism fuses the heads of transformers' encoder-decoder, masked and CTC models."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F

import fastctc
from devtools.cases.models import (
    assert_patch_changes_nothing,
    assert_same_step,
    language_model,
    other_model,
    ran,
    step,
    text_batch,
)
from fastctc._linear.accumulator import Accumulator

transformers = pytest.importorskip("transformers")
quiet = pytest.mark.filterwarnings("ignore:fastctc's ops did not run")
BATCH = text_batch()


def model_and_batch(kind):
    return (language_model(kind), BATCH) if kind == "llama" else other_model(kind)


@pytest.mark.parametrize("kind", ["whisper", "bart", "t5", "bert", "wav2vec2"])
def test_the_head_is_fused(kind, calls, formed):
    report = assert_patch_changes_nothing(*other_model(kind), 1e-4)
    assert [(used.ran, used.declined) for used in report.calls.values()] == [(1, None)] * 2
    assert ("ctc_forward" if kind == "wav2vec2" else "token_chunk") in ran(calls)
    assert (formed, report.left) == ([], {})


def test_an_encoder_decoder_pair_runs_all_that_it_reports(formed):
    config = other_model("bert")[0].config
    pair = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(config, copy.copy(config))
    pair.update(dict(pad_token_id=0, decoder_start_token_id=1))
    model = transformers.EncoderDecoderModel(pair).train()
    report = assert_patch_changes_nothing(model, BATCH, 1e-4)
    assert [used.ran for used in report.calls.values()] == [1, 1, 1]
    assert not formed


@pytest.mark.parametrize("inside", [False, True], ids=["after the model", "as loss_function"])
def test_a_loss_of_the_users_own_is_fused(inside, formed):
    def loss(logits, labels, *_, **__):
        rows = logits[..., :-1, :].float().flatten(0, 1)
        return F.cross_entropy(rows, labels[:, 1:].flatten(), reduction="none").square().mean()

    def call(input_ids, labels):
        return [loss(model(input_ids).logits, labels)]

    model = language_model("gemma2")
    model.loss_function = loss
    wanted = step(model, BATCH, None if inside else call)
    report = fastctc.patch(model)
    assert_same_step(step(model, BATCH, None if inside else call), wanted)
    assert ([used.ran for used in report.calls.values()], formed) == ([1, 1], [])


@quiet
@pytest.mark.parametrize("state", ["training", "eval", "hooked"])
@pytest.mark.parametrize("kind", ["llama", "whisper", "bart", "bert"])
def test_keywords_reach_the_cross_entropy(kind, state):
    (stock, batch), (model, _) = model_and_batch(kind), model_and_batch(kind)
    weight = torch.rand(2, 9)

    def by_hand(**batch):
        z, y, w = stock(**batch).logits.double(), batch["labels"], weight
        z, y, w = (z[:, :-1], y[:, 1:], w[:, 1:]) if kind == "llama" else (z, y, w)
        losses = F.cross_entropy(z.mT, y, reduction="none", label_smoothing=0.2)
        w = w * (y != -100)
        return [((w * (losses + 0.1 * z.logsumexp(-1) ** 2)).sum() / w.sum()).float()]

    fastctc.patch(model.train(state != "eval"))
    if state == "hooked":
        model.get_output_embeddings().register_forward_hook(lambda *_: None)
    keywords = dict(token_weight=weight, label_smoothing=0.2, z_loss=0.1)
    assert_same_step(step(model, batch | keywords), step(stock, batch, by_hand), 1e-4)
    keywords["sample_weight"] = torch.tensor([0.5, 3.0])
    keywords["token_weight"] = weight / keywords["sample_weight"][:, None]
    assert_same_step(step(model, batch | keywords), step(stock, batch, by_hand), 1e-4)
    assert transformers.utils.find_labels(type(model)) == ["labels"]


def named(logits, labels, *_, token_weight=None, z_loss=None, **__):
    losses = F.cross_entropy(logits.mT, labels, reduction="none")
    return (losses * token_weight).mean() + z_loss


@pytest.mark.parametrize("owner", ["loss_function", "forward", "kwargs"])
def test_keywords_that_the_users_code_takes_stay_its_own(owner):
    class Named(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None, token_weight=None, z_loss=None):
            logits = super().forward(input_ids).logits
            return [named(logits, labels, token_weight=token_weight, z_loss=z_loss)]

    class Popping(Named):
        def forward(self, input_ids, labels=None, **kwargs):
            return super().forward(input_ids, labels, kwargs["token_weight"], kwargs["z_loss"])

    model = language_model()
    model.loss_function = named
    model.__class__ = dict(forward=Named, kwargs=Popping).get(owner, type(model))
    assert_patch_changes_nothing(model, BATCH | dict(token_weight=torch.rand(2, 9), z_loss=0.5))


def test_a_model_that_is_left_refuses_the_keywords():
    model = language_model()
    model.forward = model.forward
    assert "wrapped" in assert_patch_changes_nothing(model, BATCH).left[""]
    with pytest.raises(ValueError, match="z_loss was given, but patch left this model"):
        model(**BATCH, z_loss=0.1)
    fastctc.unpatch(model)
    assert type(model) is transformers.LlamaForCausalLM


def test_the_loss_function_takes_the_keywords_by_itself():
    fastctc.patch(model := language_model())
    keywords = dict(token_weight=torch.rand(2, 9), label_smoothing=0.2, z_loss=0.1)
    outputs = model(**BATCH, **keywords)
    loss = model.loss_function(outputs.logits, BATCH["labels"], 97, **keywords)
    torch.testing.assert_close(loss, outputs.loss)


def shifted_in_place(labels):
    shifted = labels.clone()
    shifted[:, :-1] = labels[:, 1:]
    shifted[:, -1] = -100
    return shifted


@pytest.mark.parametrize(
    "shift",
    [
        shifted_in_place,
        lambda y: F.pad(y, (0, 1), value=-100)[..., 1:].contiguous(),
        lambda y: y.roll(-1, 1).masked_fill(torch.arange(9) == 8, -100).to("cpu"),
    ],
)
def test_token_weights_follow_the_labels_however_a_model_shifts_them(shift):
    model, batch = language_model(), BATCH | dict(token_weight=torch.rand(2, 9))
    fastctc.patch(model)
    wanted = step(model, batch)
    model.loss_function = lambda logits, labels, **_: F.cross_entropy(logits.mT, shift(labels))
    assert_same_step(step(model, batch), wanted)
    model.loss_function = lambda logits, labels, **_: F.cross_entropy(logits.mT, labels.flip(1))
    with pytest.raises(ValueError, match="token_weight was given, but the model did not give"):
        model(**batch)


@quiet
@pytest.mark.parametrize("training", [True, False])
def test_sample_weight_reaches_the_ctc_loss(training):
    (stock, batch), (model, _) = other_model("wav2vec2"), other_model("wav2vec2")
    weight = torch.tensor([0.25, 2.0])
    stock.config.ctc_loss_reduction = "none"
    wanted = step(stock, batch, lambda **batch: [(stock(**batch).loss * weight).sum()])
    fastctc.patch(model.train(training))
    assert_same_step(step(model, batch | dict(sample_weight=weight)), wanted, 1e-4)
    with pytest.raises(ValueError, match="label_smoothing does not apply to this model"):
        model(**batch, label_smoothing=0.1)


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_each_thread_has_its_own_call(kind):
    model, batch = model_and_batch(kind)
    fastctc.patch(model)
    weights, losses = torch.rand(2, 2, 9), {}
    wanted = {i: model(**batch, token_weight=weights[i]).loss for i in range(2)}
    both_inside = threading.Barrier(2, timeout=60)
    model.base_model.register_forward_hook(lambda *_: [both_inside.wait(), None][1])

    def run(i):
        losses[i] = model(**batch, token_weight=weights[i]).loss

    threads = [threading.Thread(target=run, args=[i]) for i in range(2)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    torch.testing.assert_close(losses, wanted)


def with_head_adapters(model, count=1, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    options = dict(init_lora_weights=False, lora_alpha=20, r=3) | options
    config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], **options)
    model = peft.get_peft_model(model, config)
    if count > 1:
        model.add_adapter("more", config)
        model.base_model.set_adapter(["default", "more"])
    return model.train()


@pytest.mark.filterwarnings("ignore:Model has `tie_word", "ignore:`lora_bias=True`")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", dict(lora_dropout=0.3)),
        ("llama", dict(count=2, use_rslora=True)),
        ("llama", dict(lora_bias=True)),
        ("bart", {}),
        ("wav2vec2", dict(bias="all")),
    ],
    ids=str,
)
def test_lora_on_the_head_against_float64(kind, options, formed, chunk_rows):
    chunk_rows(4)
    model, batch = model_and_batch(kind)
    model = with_head_adapters(model, **options)
    exact = copy.deepcopy(model).double()
    fastctc.patch(model)
    torch.manual_seed(2)
    loss, grads = step(model, batch)
    torch.manual_seed(2)
    wanted = step(exact, {k: v.double() if v.is_floating_point() else v for k, v in batch.items()})
    assert_same_step((loss, grads), (wanted[0].float(), wanted[1]), 1e-4)
    assert all(grad.any() for name, grad in grads.items() if "lm_head.lora" in name)
    assert not formed


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_lora_on_the_head_in_half_precision(dtype, autocast, half_products, formed):
    """peft keeps its adapters in float32."""
    model = with_head_adapters(language_model().to(torch.float32 if autocast else dtype))
    with torch.autocast("cpu", dtype, autocast):
        assert_patch_changes_nothing(model, BATCH, 4e-2)
    assert not formed


def test_lora_on_the_head_makes_no_gradient_for_the_frozen_weight(monkeypatch):
    shapes, add = [], Accumulator.add
    monkeypatch.setattr(Accumulator, "add", lambda *a: [shapes.append(a[2].shape[1]), add(*a)])
    fastctc.patch(model := with_head_adapters(language_model()))
    step(model, BATCH)
    assert shapes == [3]


def test_dora_on_the_head_gets_its_logits_and_says_so():
    model = with_head_adapters(language_model(), use_dora=True)
    with pytest.warns(UserWarning, match="its logits were used by"):
        assert_patch_changes_nothing(model, BATCH)
