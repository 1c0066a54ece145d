"""What cannot be seen without running a model, by its class. The release tests' sweep finds it."""

from fastctc._patch.libraries.transformers.inspection import library_names

CALL_THE_OP = "call fastctc.linear_cross_entropy on its hidden states"

_UNFUSED = {
    "its logits only decide where patches end, and go to no loss": {"BltPatcher"},
    f"the model stacks the logits of its codebooks: {CALL_THE_OP}": {
        "MusicgenForCausalLM",
        "MusicgenForConditionalGeneration",
        "MusicgenMelodyForCausalLM",
        "MusicgenMelodyForConditionalGeneration",
    },
    f"the model masks some classes in its logits: {CALL_THE_OP}": {
        "ChameleonForConditionalGeneration",
    },
    f"the model uses its weight without calling it: {CALL_THE_OP}": {
        "MobileBertForMaskedLM",
        "MobileBertForPreTraining",
    },
}
_NO_KEYWORDS = {
    "its loss takes a copy of its labels, so it has no token_weight": {
        "ProphetNetForCausalLM",
        "ProphetNetForConditionalGeneration",
    },
}


def why_head_is_not_fused(cls: type) -> str | None:
    return _reason_in(_UNFUSED, cls)


def why_no_keywords(cls: type) -> str | None:
    return _reason_in(_NO_KEYWORDS, cls)


def _reason_in(table: dict[str, set[str]], cls: type) -> str | None:
    names = library_names(cls)
    for reason, listed in table.items():
        if not listed.isdisjoint(names):
            return reason
    return None
