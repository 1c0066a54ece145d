"""What the parts of a self-conditioned model share during one forward pass."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastctc._patch.libraries.espnet.classes import CtcModule
from fastctc._torch.autograd import saved_tensor_hooks


class Softmax(NamedTuple):
    """Stands for `ctc.softmax(states)`, on its way to the conditioning layer."""

    states: Tensor


class Text(NamedTuple):
    tokens: Tensor
    lengths: Tensor


class HeadLoss(NamedTuple):
    """The loss of one self-conditioned head, and what it was computed from."""

    states: Tensor
    frames: Tensor
    text: Text
    loss: Tensor


class Call:
    def __init__(self, ctc: CtcModule, no_text_token: int | None, texts: list[Text]) -> None:
        self.ctc = ctc
        self.no_text_token = no_text_token  # with which OWSM marks a sample that has no text
        self.texts = texts  # for the heads still to come; empty where their losses are not shared
        self.frames: Tensor | None = None  # each sample's number, once the first layer has run
        self.losses: list[HeadLoss] = []
        self._modes = _modes()

    def has_same_modes(self) -> bool:
        """If the encoder changes them, a loss that is computed inside it is not the model's, or a
        checkpoint would run it again after the model's call is over."""
        return self._modes == _modes()

    def loss_for(self, states: Tensor, frames: Tensor, text: Text) -> Tensor | None:
        """That very loss, if a head has computed it."""
        for known in self.losses:
            if known.states is states and self._has_labels(known, frames, text):
                return known.loss
        return None

    def _has_labels(self, known: HeadLoss, frames: Tensor, text: Text) -> bool:
        """The model may have cut padding off the text, or changed its value."""
        width = text.tokens.shape[1]
        pairs = (
            (known.text.tokens[:, :width], text.tokens),
            (known.frames, frames),
            (known.text.lengths, text.lengths),
        )
        if not all(torch.equal(used, asked.to(used.device)) for used, asked in pairs):
            return False
        if self.no_text_token is None:
            return True
        cut_off = known.text.tokens[:, width:]
        return not (cut_off == self.no_text_token).any()


def _modes() -> tuple[object, ...]:
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_enabled("cuda"),
        None if torch.compiler.is_dynamo_compiling() else saved_tensor_hooks(),
    )
