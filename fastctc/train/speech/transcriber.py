"""Transcribes audio with the model that a run has written."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from fastctc.train.errors import UserError
from fastctc.train.owsm import PRESETS, Batch, Config, Labels, OwsmCTC
from fastctc.train.speech.transcripts import NA, NO_LANGUAGE, TRANSCRIBE
from fastctc.train.speech.vocabulary import Vocabulary


class Transcriber:
    """Greedy decoding, as in the trainer's evaluation.

    Args:
        folder: a run's folder `model`, with `model.pt` and `tokens.txt`.
        tokenizer: the SentencePiece model, if the run had a `--tokenizer`.
    """

    def __init__(
        self,
        folder: Path | str,
        *,
        tokenizer: Path | str | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        folder = Path(folder)
        for name in ("model.pt", "tokens.txt"):
            if not (folder / name).is_file():
                raise FileNotFoundError(f"{folder} has no {name}: give a run's folder `model`")
        pieces = None if tokenizer is None else Path(tokenizer)
        try:
            self._vocabulary = Vocabulary(pieces, folder / "tokens.txt", transcripts=[])
        except UserError as error:
            raise ValueError(str(error)) from None
        state = torch.load(folder / "model.pt", "cpu", weights_only=True, mmap=True)
        self._model = OwsmCTC(_config_of(state))
        self._model.load_state_dict(state)
        self._model.to(device).eval()

    @torch.no_grad()
    def __call__(
        self, audio: Tensor, *, language: str = NO_LANGUAGE, task: str = TRANSCRIBE
    ) -> str:
        """`audio` is one channel at 16 kHz. The tags are as in a manifest's `text`."""
        if audio.dim() != 1 or not audio.is_floating_point():
            raise ValueError(
                f"audio must be one channel of floats, not {audio.dtype} of {tuple(audio.shape)}"
            )
        for tag in (language, task):
            if tag not in self._vocabulary.number_of:
                raise ValueError(f"the model was not trained with the tag {tag!r}")
        batch = Batch(
            audio=[audio.float()],
            prefix=torch.tensor([self._vocabulary.numbers([language, task])]),
            prompts=[torch.tensor(self._vocabulary.numbers([NA]))],
            text=Labels.absent(),
            text_ctc=Labels.absent(),
        )
        (path,) = self._model(batch, normalizers=(1, 1), decode=True).paths
        return self._vocabulary.read_path(path)


def _config_of(state: dict[str, Tensor]) -> Config:
    classes, width = state["ctc.ctc_lo.weight"].shape
    for preset in PRESETS.values():
        if preset.width == width:
            return replace(preset, classes=classes)
    raise ValueError(f"the model has a width of {width}, which is no preset's")
