"""What cannot be seen without running a model, by its class. The release tests' sweep finds it."""

from typing import Any

from fastctc._patch.libraries.transformers.keywords import library_names

OTHER_WAY = "call fastctc.linear_cross_entropy on its hidden states"
UNFUSED = {
    "its logits only decide where patches end, and go to no loss": "BltPatcher",
    f"the model stacks the logits of its codebooks: {OTHER_WAY}": (
        "MusicgenForCausalLM MusicgenForConditionalGeneration MusicgenMelodyForCausalLM "
        "MusicgenMelodyForConditionalGeneration"
    ),
    f"the model masks some classes in its logits: {OTHER_WAY}": "ChameleonForConditionalGeneration",
    f"the model uses its weight without calling it: {OTHER_WAY}": (
        "MobileBertForMaskedLM MobileBertForPreTraining"
    ),
}
NO_KEYWORDS = {
    "its loss takes a copy of its labels, so it has no token_weight": (
        "ProphetNetForCausalLM ProphetNetForConditionalGeneration"
    ),
}


def reason_in(table: dict[str, str], cls: type[Any]) -> str | None:
    names = set(library_names(cls))
    return next((reason for reason in table if names & {*table[reason].split()}), None)
