"""The whole model, from waveforms to each head's loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from fastctc.train.owsm.config import Config
from fastctc.train.owsm.features import LogMel, Normalize, spec_augment
from fastctc.train.owsm.layers import (
    OPS,
    BranchformerLayer,
    Extent,
    PromptLayer,
    Subsampling,
    layer_norm,
    with_positions,
)


@dataclass
class Labels:
    tokens: Tensor  # (B, L)
    lengths: Tensor  # (B,)
    weight: Tensor  # (B,); 0 for a clip that has no such text


@dataclass
class Batch:
    """The tensors may be on the host."""

    audio: list[Tensor]  # 16 kHz
    prefix: Tensor  # (B, 2)
    prompts: list[Tensor]  # at least one token each
    text: Labels
    text_ctc: Labels
    augment_seeds: list[int] | None = None


def _named(**children: nn.Module) -> Any:
    return nn.ModuleDict(children)


class OwsmCTC(nn.Module):
    """A clip's results are those of running it alone. The state dict is `ESPnetS2TCTCModel`'s."""

    def __init__(self, config: Config, ops: str = "fastctc") -> None:
        super().__init__()
        self.config, self.ops = config, ops
        self.frontend = _named(logmel=LogMel(config.hop))
        self.normalize = Normalize()
        self.embed = nn.Embedding(config.classes, config.prompt_width)
        self.embed_proj = nn.Linear(config.prompt_width, config.width)
        self.prompt_proj = nn.Linear(config.prompt_width, config.width)
        self.prompt_encoder = _named(
            encoders=nn.ModuleList(PromptLayer(config) for _ in range(config.prompt_layers)),
            after_norm=layer_norm(config.prompt_width),
        )
        layers = (BranchformerLayer(config, ops, i % 3 == 2) for i in range(config.layers))
        self.encoder = _named(
            embed=Subsampling(config),
            encoders=nn.ModuleList(layers),
            after_norm=layer_norm(config.width),
            conditioning_layer=nn.Linear(config.classes, config.width),
        )
        self.ctc = _named(ctc_lo=nn.Linear(config.width, config.classes))

    def log_mel(self, wave: Tensor) -> Any:
        wave = F.pad(wave, (0, self.config.padded_samples(len(wave)) - len(wave)))
        with torch.autocast(wave.device.type, enabled=False):
            return self.frontend.logmel(wave)

    def forward(
        self, batch: Batch, normalizers: Sequence[float], decode: bool = False
    ) -> tuple[Tensor, list[list[int]]]:
        """Each head's loss, and with `decode` the last head's best class in each frame.

        A head's loss is the sum over the clips, divided by the first normalizer if it learns
        `text`, or by the second if it learns `text_ctc`.
        """
        config, ops, device = self.config, OPS[self.ops], self.embed.weight.device

        def here(tensor: Tensor) -> Tensor:
            return tensor.to(device, non_blocking=True)

        prompt = with_positions(self.embed(here(pad_sequence(batch.prompts, batch_first=True))))
        prompt_extent = Extent.of([len(tokens) for tokens in batch.prompts], device)
        for layer in self.prompt_encoder.encoders:
            prompt = layer(prompt, prompt_extent)
        prompt = self.prompt_proj(self.prompt_encoder.after_norm(prompt))

        features = [self.log_mel(here(wave)) for wave in batch.audio]
        if batch.augment_seeds is not None:
            features = list(map(spec_augment, features, batch.augment_seeds))
        x = self.encoder.embed(self.normalize(pad_sequence(features, batch_first=True)))
        x = with_positions(torch.cat([self.embed_proj(self.embed(here(batch.prefix))), x], 1))
        x = F.dropout(x, config.dropout, self.training)

        frames = [config.frames(len(wave)) for wave in batch.audio]
        extent = Extent.of(frames, device)
        head, feedback = self.ctc.ctc_lo, self.encoder.conditioning_layer
        losses: list[Tensor] = []

        def next_head(op: Any, *tensors: Tensor, **options: Tensor) -> Any:
            transcribing = len(losses) < config.transcribing
            labels = batch.text_ctc if transcribing else batch.text
            return op(
                *tensors,
                here(labels.tokens),
                torch.tensor(frames),
                labels.lengths,
                linear_bias=head.bias,
                reduction="sum",
                sample_weight=here(labels.weight),
                normalizer=normalizers[transcribing],
                **options,
            )

        for number, layer in enumerate(self.encoder.encoders, 1):
            x = layer(x, extent, prompt, prompt_extent)
            if number in config.conditioned:
                loss, conditioning = next_head(
                    ops.self_conditioned_ctc,
                    *(x, head.weight, feedback.weight),
                    cond_bias=feedback.bias,
                )
                losses.append(loss)
                x = x + conditioning
        x = self.encoder.after_norm(x)
        losses.append(next_head(ops.linear_ctc_loss, x, head.weight))

        clips = zip(x, frames, strict=True) if decode else ()
        return torch.stack(losses), [head(h[:count]).argmax(-1).tolist() for h, count in clips]
