"""The whole model, from waveforms to each head's loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from fastctc.train.ops import OPS
from fastctc.train.owsm.config import Config
from fastctc.train.owsm.features import Frontend, Normalize, spec_augment
from fastctc.train.owsm.layers import (
    BranchformerLayer,
    Extent,
    PromptLayer,
    Subsampling,
    layer_norm,
    with_positions,
)


@dataclass
class Labels:
    tokens: Tensor  # (clips, longest text)
    lengths: Tensor  # (clips,)
    weight: Tensor  # (clips,), with 0 for a clip that has no such text

    @staticmethod
    def absent() -> "Labels":
        """Those of one clip that has no text."""
        padding = torch.tensor([[1]])  # Any class but the blank, since no length reaches it.
        return Labels(padding, torch.tensor([0]), torch.zeros(1))


@dataclass
class Batch:
    """The tensors may be on the host."""

    audio: list[Tensor]  # The clips, at 16 kHz.
    prefix: Tensor  # (clips, 2), with the language and the task
    prompts: list[Tensor]  # Each has at least one token.
    text: Labels
    text_ctc: Labels
    augment_seeds: list[int] | None = None


class Outputs(NamedTuple):
    losses: Tensor  # (heads,)
    paths: list[list[int]]  # For each clip, the last head's best class in each frame.


class PromptEncoder(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(PromptLayer(config) for _ in range(config.prompt_layers))
        self.after_norm = layer_norm(config.prompt_width)

    def forward(self, x: Tensor, extent: Extent) -> Tensor:
        x = with_positions(x)
        for layer in self.encoders:
            x = layer(x, extent)
        output: Tensor = self.after_norm(x)
        return output


class Encoder(nn.Module):
    """Holds the speech encoder's parts. `OwsmCTC` runs them, since its heads come in between."""

    def __init__(self, config: Config, ops: str) -> None:
        super().__init__()
        self.embed = Subsampling(config)
        self.encoders = nn.ModuleList(
            BranchformerLayer(config, ops, prompted=number % 3 == 0)
            for number in range(1, config.layers + 1)
        )
        self.after_norm = layer_norm(config.width)
        self.conditioning_layer = nn.Linear(config.classes, config.width)


class Ctc(nn.Module):
    """Holds the output layer, which all the heads share."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.ctc_lo = nn.Linear(config.width, config.classes)


class OwsmCTC(nn.Module):
    """A clip's results are those of running it alone. The state dict is `ESPnetS2TCTCModel`'s."""

    def __init__(self, config: Config, ops: str = "fastctc") -> None:
        super().__init__()
        self.config = config
        self.ops = ops
        self.frontend = Frontend(config.hop)
        self.normalize = Normalize()
        self.embed = nn.Embedding(config.classes, config.prompt_width)
        self.embed_proj = nn.Linear(config.prompt_width, config.width)
        self.prompt_proj = nn.Linear(config.prompt_width, config.width)
        self.prompt_encoder = PromptEncoder(config)
        self.encoder = Encoder(config, ops)
        self.ctc = Ctc(config)

    def forward(self, batch: Batch, normalizers: Sequence[float], decode: bool = False) -> Outputs:
        """Gives each head's loss, and the paths only if `decode` is set.

        A head's loss is the sum over the clips, divided by the first normalizer if it learns
        `text`, or by the second if it learns `text_ctc`.
        """
        ops = OPS[self.ops]
        device = self.embed.weight.device
        head = self.ctc.ctc_lo
        feedback = self.encoder.conditioning_layer

        prompt = self.embed(self._on_device(pad_sequence(batch.prompts, batch_first=True)))
        prompt_extent = Extent.of([len(tokens) for tokens in batch.prompts], device)
        prompt = self.prompt_proj(self.prompt_encoder(prompt, prompt_extent))

        x = self._embed_audio(batch)
        frames = [self.config.frames(len(wave)) for wave in batch.audio]
        extent = Extent.of(frames, device)

        losses: list[Tensor] = []
        for number, layer in enumerate(self.encoder.encoders, 1):
            x = layer(x, extent, prompt, prompt_extent)
            if number in self.config.conditioned:
                labels, normalizer = self._target_of(len(losses), batch, normalizers)
                loss, conditioning = ops.self_conditioned_ctc(
                    x,
                    head.weight,
                    feedback.weight,
                    self._on_device(labels.tokens),
                    torch.tensor(frames),
                    labels.lengths,
                    linear_bias=head.bias,
                    cond_bias=feedback.bias,
                    reduction="sum",
                    sample_weight=self._on_device(labels.weight),
                    normalizer=normalizer,
                )
                losses.append(loss)
                x = x + conditioning

        x = self.encoder.after_norm(x)
        labels, normalizer = self._target_of(len(losses), batch, normalizers)
        loss = ops.linear_ctc_loss(
            x,
            head.weight,
            self._on_device(labels.tokens),
            torch.tensor(frames),
            labels.lengths,
            linear_bias=head.bias,
            reduction="sum",
            sample_weight=self._on_device(labels.weight),
            normalizer=normalizer,
        )
        losses.append(loss)

        paths = []
        if decode:
            for states, count in zip(x, frames, strict=True):
                paths.append(head(states[:count]).argmax(-1).tolist())
        return Outputs(torch.stack(losses), paths)

    def log_mel(self, wave: Tensor) -> Tensor:
        """One clip's features, before they are normalised."""
        padding = self.config.padded_samples(len(wave)) - len(wave)
        features: Tensor = self.frontend(F.pad(wave, (0, padding)))
        return features

    def _embed_audio(self, batch: Batch) -> Tensor:
        """The first layer's input: the language, the task, and then the frames of sound."""
        features = [self.log_mel(self._on_device(wave)) for wave in batch.audio]
        if batch.augment_seeds is not None:
            features = list(map(spec_augment, features, batch.augment_seeds))
        sound = self.encoder.embed(self.normalize(pad_sequence(features, batch_first=True)))
        prefix = self.embed_proj(self.embed(self._on_device(batch.prefix)))
        x = with_positions(torch.cat([prefix, sound], 1))
        return F.dropout(x, self.config.dropout, self.training)

    def _target_of(
        self, head: int, batch: Batch, normalizers: Sequence[float]
    ) -> tuple[Labels, float]:
        """The labels and the normalizer of a head. Heads are counted from 0."""
        if head < self.config.transcribing:
            return batch.text_ctc, normalizers[1]
        return batch.text, normalizers[0]

    def _on_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.embed.weight.device, non_blocking=True)
