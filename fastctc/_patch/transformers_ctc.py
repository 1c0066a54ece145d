"""transformers' `*ForCTC` models."""

from fastctc._patch.pretrained import LossModel


class CtcModel(LossModel):
    what = "ctc_loss as its loss, with sample_weight"
    keywords = ("sample_weight",)


InForward = InLossFunction = CtcModel  # for pickles
