"""Where the speech model's weights come from, and how they are saved."""

import math
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from fastctc.train.errors import explaining
from fastctc.train.options import SpeechOptions
from fastctc.train.owsm import Config, OwsmCTC
from fastctc.train.owsm.features import Frontend, Normalize
from fastctc.train.speech.manifest import Entry
from fastctc.train.speech.vocabulary import Vocabulary
from fastctc.train.task import Model

_CLIPS_FOR_STATISTICS = 256


@runtime_checkable
class _DrawsWeights(Protocol):
    def reset_parameters(self) -> None: ...


class SpeechModel(Model):
    module: OwsmCTC

    def __init__(
        self, config: Config, vocabulary: Vocabulary, options: SpeechOptions, for_shards: bool
    ) -> None:
        self.vocabulary = vocabulary
        self.seed = options.seed
        self.for_shards = for_shards
        self.initial_weights: dict[str, Tensor] = {}  # Those from --init that shards still await.

        torch.manual_seed(options.seed)
        with torch.device("meta" if for_shards else "cpu"):
            self.module = OwsmCTC(config, options.ops)
        self.blocks = [*self.module.prompt_encoder.encoders, *self.module.encoder.encoders]
        # The features' statistics are found before any sharding, so these two need real buffers.
        self.module.frontend = Frontend(config.hop)
        self.module.normalize = Normalize()
        self.host_buffers = list(self.module.buffers())

    def fit_statistics(self, entries: Sequence[Entry]) -> None:
        """Normalises the features by the statistics of clips that are spread over the manifest."""
        sample = entries[:: math.ceil(len(entries) / _CLIPS_FOR_STATISTICS)]
        self.module.normalize.fit(self.module.log_mel(entry.load()) for entry in sample)

    def start_from(self, path: Path, preset: str) -> None:
        """Takes the weights and the features' statistics from a state dict."""
        with explaining(f"cannot read --init {path} as a state dict"):
            contents = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            state = dict(contents.get("model", contents))  # ESPnet's checkpoint.pth holds more.
        with (
            explaining(f"--init {path} does not fit the {preset} model"),
            warnings.catch_warnings(),
        ):
            # Loading into meta parameters copies nothing, but it still checks their shapes.
            warnings.filterwarnings("ignore", ".* to a meta parameter")
            self.module.load_state_dict(state)
        if self.for_shards:
            self.initial_weights = state

    def weights(self) -> Iterator[tuple[Tensor, Tensor]]:
        yield from zip(self.module.buffers(), self.host_buffers, strict=True)
        if self.initial_weights:
            for name, parameter in self.module.named_parameters():
                yield parameter, self.initial_weights.pop(name)
        else:
            yield from self._drawn_weights()

    def _drawn_weights(self) -> Iterator[tuple[Tensor, Tensor]]:
        """An unsharded twin draws one layer at a time, on the host.

        The layers draw in the order in which they are made, so a seed gives the same weights as
        in a model that is made whole.
        """
        with torch.device("meta"):
            twin = OwsmCTC(self.module.config)
        torch.manual_seed(self.seed)
        for layer, twin_layer in zip(self.module.modules(), twin.modules(), strict=True):
            if isinstance(twin_layer, _DrawsWeights):
                twin_layer.to_empty(device="cpu")
                twin_layer.reset_parameters()
                yield from zip(layer.parameters(), twin_layer.parameters(), strict=True)
                twin_layer.to("meta")

    def export(self, state: dict[str, Tensor], folder: Path) -> None:
        torch.save(state, folder / "model.pt")
        self.vocabulary.save(folder / "tokens.txt")
