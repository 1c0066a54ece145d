"""Every class of transformers with a language or CTC head, if it can be built tiny."""

import copy

import numpy as np
import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

import fastctc
from devtools.cases.models import assert_same_step, step

transformers = pytest.importorskip("transformers")
from tiny_transformers import build, loss_of, names  # noqa: E402

pytestmark = [pytest.mark.release, pytest.mark.filterwarnings("ignore")]
# All others are fused.
LEFT = """
    ChameleonForConditionalGeneration CsmDepthDecoderForCausalLM ErgoForCausalLM
    MobileBertForMaskedLM MobileBertForPreTraining MusicgenForCausalLM MusicgenMelodyForCausalLM
    MusicgenMelodyForConditionalGeneration PerceiverForMaskedLM
"""
# If the builder cannot make these, it is broken.
NEVER_SKIPPED = ("Llama", "Whisper", "Bart", "T5For", "BertFor", "Parakeet", "Wav2Vec2ForCTC")


@pytest.mark.parametrize("name", names())
def test_it_is_fused_or_left_with_a_reason(name, calls, formed, tmp_path):
    if isinstance(built := build(name), str):
        assert not name.startswith(NEVER_SKIPPED), built
        pytest.skip(built.partition(":")[0])
    model, batch = built
    if name.endswith(("MBartForConditionalGeneration", "PLBartForConditionalGeneration")):
        batch["decoder_input_ids"] = batch["input_ids"]  # or they would begin with the last label

    def run(**changes):
        return step(model, batch | changes, lambda **given: [loss_of(model, given)])

    called = set()
    with register_module_forward_pre_hook(lambda module, _: called.add(module)):
        wanted, labels = run(), batch.get("labels")
    if weighs := labels is not None and not name.endswith("ForCTC"):
        # The last label is no input, so a weight of zero there is the same as ignoring it.
        weight = torch.ones(labels.shape).index_fill(1, torch.tensor(labels.shape[1] - 1), 0)
        without_last = run(labels=labels.where(weight > 0, -100))

    report = fastctc.patch(model)
    assert_same_step(run(), wanted, 2e-4)
    idle = {part: used.declined for part, used in report.calls.items() if not used.ran}
    for part, reason in idle.items():  # only in a tower that this batch has no input for
        owners = [part.rsplit(".", up)[0] for up in (0, 1, 2)]
        assert not called & {*map(model.get_submodule, owners)}, (part, reason)
    fused = any(function.endswith("_chunk") for _, function in calls)
    assert fused == (name not in LEFT.split())
    assert not formed
    assert "Logits" not in type(model(**batch).get("logits")).__name__ or fused
    assert fused or any(
        "logits" in why or "head" in why or "hidden" in why for why in report.left.values()
    )
    if weighs and "" in report.swapped:
        assert_same_step(run(token_weight=weight), without_last, 2e-4)
    if labels is not None:
        check_evaluation(model.eval(), batch, fused, tmp_path)
    if weighs and "" in report.swapped and labels.dim() == 2:
        calls.clear()
        check_subclass(model.train(), batch, wanted, tmp_path)
        assert any(function.endswith("_chunk") for _, function in calls) == fused


def check_evaluation(model, batch, fused, folder):
    """Under a patched Trainer. Equal weights change nothing if it totals those that count."""
    trainer = trainer_of(model, folder)

    def evaluate(**more):
        torch.manual_seed(1)
        np.random.seed(1)
        return trainer.prediction_step(model, copy.deepcopy(batch) | more, True)[0].item()

    fastctc.unpatch(trainer)
    wanted, mean = evaluate(), loss_of(model, batch).item()
    report = fastctc.patch(trainer)
    heads = [report.calls[part] for part, what in report.swapped.items() if "linear_" in what]
    before = sum(used.ran for used in heads)
    assert evaluate() == pytest.approx(wanted, rel=2e-4)
    assert (sum(used.ran for used in heads) > before) == fused
    if type(model).__name__.endswith("ForCTC"):
        weight = torch.ones(len(batch["labels"]))
        rows = len(weight) if model.config.ctc_loss_reduction == "sum" else 1
        assert evaluate(sample_weight=0.5 * weight) == pytest.approx(mean / rows, rel=2e-4)
    elif "trainer.token_weight" in report.swapped:
        weight = torch.full(batch["labels"].shape, 0.5)
        assert evaluate(token_weight=weight) == pytest.approx(mean, rel=2e-4)


def check_subclass(model, batch, wanted, folder):
    """Under another name, with weights and accumulation. The two microbatches have the same rows,
    and weights that add up to 3 for each label, so their step is the unweighted batch's."""
    fastctc.unpatch(model)

    class Renamed(type(model)):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    Renamed.accepts_loss_kwargs = trainer_of(model, folder).model_accepts_loss_kwargs
    model.__class__ = Renamed
    fastctc.patch(trainer := trainer_of(model, folder))

    def accumulate(*weights):
        given = [copy.deepcopy(batch) | dict(token_weight=weight) for weight in weights]
        batches, items = trainer.get_batch_samples(iter(given), len(given), torch.device("cpu"))
        trainer.current_gradient_accumulation_steps = len(batches)
        model.zero_grad()
        loss = 0
        for each in batches:
            torch.manual_seed(1)
            np.random.seed(1)
            loss += trainer.training_step(model, each, items)
        return loss, {name: p.grad for name, p in model.named_parameters()}

    weight = 3 * torch.rand(batch["labels"].shape) ** 2
    if trainer.model_accepts_loss_kwargs:  # and then adds up the microbatches' auxiliary losses
        auxiliary = accumulate(0 * weight)[0]
        loss = accumulate(weight, 3 - weight)[0]
        assert loss - auxiliary == pytest.approx(wanted[0].item(), rel=2e-4)
    trainer.model_accepts_loss_kwargs = False
    assert_same_step(accumulate(weight, 3 - weight), wanted, 2e-4)


def trainer_of(model, folder):
    trainer = transformers.Trainer(model, transformers.TrainingArguments(folder, use_cpu=True))
    trainer.label_names = ["labels"]
    return trainer
