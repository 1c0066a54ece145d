"""`patch` on transformers' CTC models and on ESPnet."""

import copy
import inspect
import json
import pickle

import pytest
import torch
from masked_gating import AT_THE_END, AT_THE_START, units

import fastctc
from devtools.cases.heads import Watcher
from devtools.cases.models import (
    NO_DROPOUT,
    assert_patch_changes_nothing,
    assert_same_step,
    owsm_batch,
    owsm_model,
    ran,
    small_wav2vec2,
    step,
)
from fastctc._patch.swap.swapped import own_class


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def espnet():
    reason = "needs `pip install --no-deps espnet==202511 typeguard`"
    return pytest.importorskip("espnet2.s2t.espnet_ctc_model", reason=reason)


@pytest.mark.release
def test_transformers_wav2vec2_on_real_speech(transformers, data_folder, calls):
    import soundfile

    name, folder = "facebook/wav2vec2-base-960h", data_folder / "speech"
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.Wav2Vec2ForCTC.from_pretrained(name, **NO_DROPOUT).train()
    model.freeze_feature_encoder()
    clips = [json.loads(line) for line in (folder / "manifest.jsonl").read_text().splitlines()]
    clips = sorted(clips, key=lambda clip: len(clip["text"]))[:2]
    audio = [soundfile.read(folder / clip["audio"], dtype="float32")[0] for clip in clips]
    batch = dict(processor(audio, sampling_rate=16_000, padding=True, return_tensors="pt"))
    text = processor.tokenizer([clip["text"] for clip in clips], padding=True, return_tensors="pt")
    batch["labels"] = text.input_ids.masked_fill(text.attention_mask == 0, -100)
    assert list(assert_patch_changes_nothing(model, batch, 2e-4).swapped) == ["", "lm_head"]
    assert ran(calls).count("ctc_forward") == ran(calls).count("row_gradient") == 1
    assert "rescale" in ran(calls)  # which only a fused head does


@pytest.mark.release
@pytest.mark.parametrize(
    "how", ["lora first", "lora later", "checkpointed", "autocast", "compiled", "copied"]
)
def test_transformers_ctc_with_other_tools(transformers, how, calls):
    def build(patched):
        model, batch = small_wav2vec2()
        if patched and how != "lora first":
            fastctc.patch(model)
        if "lora" in how:
            peft = pytest.importorskip("peft")
            options = dict(init_lora_weights=False, modules_to_save=["lm_head"])
            model = peft.get_peft_model(
                model, peft.LoraConfig(target_modules=["q_proj"], **options)
            )
        if patched:
            fastctc.patch(model)
        if how == "checkpointed":
            model.gradient_checkpointing_enable()
        model = copy.deepcopy(model) if how == "copied" else model
        call = torch.compile(model, backend="aot_eager") if patched and how == "compiled" else None
        with torch.autocast("cpu", torch.bfloat16, how == "autocast"):
            return step(model, batch, call)

    torch._dynamo.reset()
    assert_same_step(build(True), build(False), 3e-2 if how == "autocast" else 1e-4)
    assert ran(calls).count("ctc_forward") == ran(calls).count("row_gradient") == 1
    assert "rescale" in ran(calls)  # which only a fused head does


def batch_with(na):
    batch = owsm_batch()
    for name, samples in na.items():
        batch[name][samples, 0] = 1
    return batch


@pytest.mark.parametrize(
    "na", [{}, dict(text_ctc=[1]), dict(text=[0, 2], text_ctc=[0, 1, 2])], ids=str
)
def test_espnet_owsm(espnet, na, calls):
    model, batch = owsm_model(), batch_with(na)
    stats = model(**copy.deepcopy(batch))[1]
    report = assert_patch_changes_nothing(model, batch, 1e-4)
    assert not report.left
    assert ran(calls).count("ctc_forward") == 3  # no head's loss is computed twice
    assert {"conv_forward", "conv_backward", "ctc_chunk"} <= set(ran(calls))
    torch.testing.assert_close(model(**batch)[1], stats)


def test_espnet_owsm_projects_each_state_once(espnet):
    def wide_products(patched):
        counts = []
        for classes in (1_000, 2_000):
            model, batch = owsm_model(classes), owsm_batch((150, 150), ragged=False)
            if patched:
                fastctc.patch(model)
            with Watcher() as watcher:
                step(model, batch)
            counts.append(watcher.multiplications)
        return (counts[1] - counts[0]) / (1_000 * 16 * 2 * 19)  # by the width and the frames

    assert (wide_products(False), wide_products(True)) == (2 * 9 + 3, 2 * 7 + 3)


@pytest.mark.parametrize(
    "options",
    [
        dict(ctc=dict(dropout_rate=0.3)),  # which draws the same masks, from the same seed
        dict(ctc=dict(reduce=False)),
        dict(ctc=dict(ctc_type="builtin2")),
        dict(interctc_weight=0.0),
        dict(ignore_id=-7),
        dict(encoder=dict(interctc_use_conditioning=False)),
        dict(encoder=dict(use_linear_after_conv=True)),
        dict(encoder=dict(gate_activation="swish")),
    ],
    ids=str,
)
def test_espnet_in_other_configurations(espnet, options):
    model, batch = owsm_model(**options), owsm_batch()
    if options.get("ctc") == dict(reduce=False):
        model.forward = lambda **batch: [model.ctc(*ctc_arguments(model, batch))]
    torch.manual_seed(1)
    wanted = step(model, batch)
    report = fastctc.patch(model)
    torch.manual_seed(1)
    assert_same_step(step(model, batch), wanted, 1e-4)
    assert ("ctc" in report.left) == ("builtin2" in str(options))
    assert ("encoder.encoders.0.cgmlp.csgu" in report.left) == (
        "conv'" in str(options) or "swish" in str(options)
    )


def ctc_arguments(model, batch):
    names = [name for name in batch if name.startswith(("speech", "text_prev", "prefix"))]
    (states, _), frames = model.encode(**{name: batch[name] for name in names})
    return states, frames, batch["text"], batch["text_lengths"]


def test_espnet_an_encoder_by_itself_keeps_its_padding_frames(espnet, calls):
    """Somebody may pool over them."""
    stock, encoder = (
        owsm_model(encoder=dict(interctc_use_conditioning=False)).encoder for _ in "ab"
    )
    fastctc.patch(encoder)
    inputs = (torch.randn(2, 150, 20), torch.tensor([150, 60]))
    prefix = torch.randn(2, 2, 16)
    torch.testing.assert_close(*(m(*inputs, prefix_embeds=prefix)[0][0] for m in (encoder, stock)))
    assert ran(calls).count("conv_forward") == 6


def test_espnet_evaluation_and_decoding(espnet):
    stock, model, batch = owsm_model().eval(), owsm_model().eval(), owsm_batch()
    fastctc.patch(model)
    # The error rate reads the likeliest class of every frame, padding included.
    stock.error_calculator = model.error_calculator = lambda best, *_, **__: best.sum().item()
    with torch.no_grad():
        torch.testing.assert_close(*(m(**copy.deepcopy(batch))[1] for m in (model, stock)))
        torch.testing.assert_close(
            *(m.ctc.softmax(ctc_arguments(m, batch)[0]) for m in (model, stock))
        )


@pytest.mark.release
@pytest.mark.parametrize(
    ("how", "patch_first"),
    [
        *(
            (how, first)
            for how in ("lora", "lora on the heads", "checkpointed")
            for first in (0, 1)
        ),
        *((how, True) for how in ("autocast", "compiled", "pickled")),
    ],
)
def test_espnet_with_other_tools(espnet, how, patch_first, calls):
    bins = 24  # fewer leave one column, which torch 2.13's bfloat16 conv2d gets wrong on AMX

    def build(patched):
        model = owsm_model(layers=2, heads=[1], bins=bins)
        if patched and patch_first:
            fastctc.patch(model)
        if "lora" in how:
            peft = pytest.importorskip("peft")
            names = ["linear_q", "merge_proj", *["ctc_lo", "conditioning_layer"] * ("heads" in how)]
            model = peft.inject_adapter_in_model(
                peft.LoraConfig(target_modules=names, init_lora_weights=False), model
            )
        if how == "checkpointed":
            from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers

            layer = type(model.encoder.encoders[1])
            wrappers.apply_activation_checkpointing(model, check_fn=lambda m: isinstance(m, layer))
        if patched and not patch_first:
            fastctc.patch(model)
        model = pickle.loads(pickle.dumps(model)) if how == "pickled" else model
        call = torch.compile(model, backend="aot_eager") if patched and how == "compiled" else None
        with torch.autocast("cpu", torch.bfloat16, how == "autocast"):
            return step(model, owsm_batch(bins=bins), call)

    torch._dynamo.reset()
    assert_same_step(build(True), build(False), 0.1 if how == "autocast" else 1e-4)
    assert ran(calls).count("ctc_forward") == 2
    assert "conv_backward" in ran(calls)


@pytest.mark.parametrize(
    ("mask", "declined"),
    [
        (AT_THE_END, None),
        (AT_THE_END[1:].long(), None),
        (AT_THE_START, "its padding was not at the end"),
    ],
)
def test_espnets_gating_unit_with_a_mask(espnet, monkeypatch, mask, declined):
    """The stand-in for later releases also has an argument that fastctc does not know."""
    unit, record, exact = units(monkeypatch)
    x = torch.randn(2, 40, 64)
    found, wanted = unit(x, mask_pad=mask), exact(x.double(), mask_pad=mask).float()
    torch.testing.assert_close(found * mask.mT, wanted * mask.mT, rtol=1e-4, atol=1e-4)
    assert (record.ran, record.declined) == (int(declined is None), declined)


def test_espnets_gating_unit_refuses_a_mask_that_its_release_cannot_take(espnet):
    fastctc.patch(model := owsm_model())
    unit = model.encoder.encoders[0].cgmlp.csgu
    if "mask_pad" in inspect.signature(own_class(unit).forward).parameters:
        pytest.skip("this release takes one")
    with pytest.raises(TypeError, match="mask_pad"):
        unit(torch.randn(2, 40, 64), mask_pad=AT_THE_END)


def test_espnets_attention_loss_still_refuses_flat_logits(espnet):
    from espnet2.asr.espnet_model import LabelSmoothingLoss

    loss = LabelSmoothingLoss(5, -1, 0.1)
    assert "" in fastctc.patch(loss).swapped
    with pytest.raises(IndexError):
        loss(torch.randn(6, 5), torch.arange(6) % 5)


def test_espnets_first_layer_is_found_whatever_its_class_is_called(espnet):
    first = (model := owsm_model()).encoder.encoders[0]
    first.__class__ = type("Tuned", (type(first),), {})
    assert "encoder.encoders.0" in assert_patch_changes_nothing(model, owsm_batch(), 1e-4).swapped
