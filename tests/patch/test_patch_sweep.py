"""Every class of transformers with a language or CTC head, if it can be built tiny."""

import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

import fastctc
from patch_cases import assert_same_step, step

pytest.importorskip("transformers")
from tiny_transformers import build, loss_of, names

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
def test_it_is_fused_or_left_with_a_reason(name, calls, formed):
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
