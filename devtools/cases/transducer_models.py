"""Transducers from the real libraries, and their batches, for the tests and the benchmarks."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from devtools.cases.models import Batch, Settings

SUBSAMPLING = 8
TINY_ENCODER: Settings = dict(
    hidden_size=16,
    num_hidden_layers=1,
    num_attention_heads=2,
    intermediate_size=16,
    subsampling_conv_channels=4,
    num_mel_bins=16,
    initializer_range=0.3,
)
NO_DROPOUT: Settings = dict(
    dropout=0.0, layerdrop=0.0, activation_dropout=0.0, attention_dropout=0.0
)
_CLASSES = {
    "tdt": "ParakeetForTDT",
    "rnnt": "ParakeetForRNNT",
    "nemotron": "NemotronAsrStreamingForRNNT",
    "nemotron3.5": "Nemotron3_5AsrForRNNT",
}


def transducer(
    kind: str = "tdt", tokens: int = 13, encoder: Settings = TINY_ENCODER, **changes: object
) -> nn.Module:
    """One of transformers'. Its blank is the last of the `tokens`, and also pads the labels."""
    import transformers

    torch.manual_seed(0)
    cls = getattr(transformers, _CLASSES[kind])
    settings: Settings = dict(
        vocab_size=tokens,
        blank_token_id=tokens - 1,
        pad_token_id=tokens - 1,
        decoder_hidden_size=8,
        num_decoder_layers=1,
        encoder_config=encoder | NO_DROPOUT,
    )
    model: nn.Module = cls(cls.config_class(**settings | changes))
    return model.train()


def transducer_batch(
    frames: Sequence[int] = (9, 6), sizes: Sequence[int] = (4, 2), tokens: int = 13, bins: int = 16
) -> Batch:
    """`frames` are those that the encoder gives."""
    generator = torch.Generator().manual_seed(0)
    lengths = SUBSAMPLING * torch.tensor(frames)
    time = SUBSAMPLING * max(frames)
    labels = [torch.randint(tokens - 1, (size,), generator=generator) for size in sizes]
    return dict(
        input_features=torch.randn(len(frames), time, bins, generator=generator),
        attention_mask=(torch.arange(time) < lengths[:, None]).long(),
        **label_columns(labels, blank=tokens - 1),
    )


def label_columns(labels: Sequence[Tensor], blank: int) -> Batch:
    padded = nn.utils.rnn.pad_sequence(list(labels), batch_first=True, padding_value=blank)
    return dict(labels=padded, decoder_input_ids=F.pad(padded, (1, 0), value=blank))


def joiner_inputs(
    width: int, time: int = 6, longest: int = 3, tokens: int = 7, dtype: torch.dtype = torch.int64
) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor, Tensor]]:
    """Three samples' encoder and predictor states, and their targets, frames and lengths. Neither
    the first nor the last token is a label, so either can be the blank."""
    generator = torch.Generator().manual_seed(0)
    encoder = torch.randn(3, time, width, generator=generator)
    predictor = torch.randn(3, longest + 1, width, generator=generator)
    targets = torch.randint(1, tokens - 1, (3, longest), generator=generator)
    frames = torch.tensor([time, time - 1, time - 2])
    lengths = torch.tensor([longest - 1, longest, 1])
    return encoder, predictor, (targets.to(dtype), frames.to(dtype), lengths.to(dtype))


def with_states(modules: dict[str, Any], encoder: Tensor, predictor: Tensor) -> nn.Module:
    """A model of these modules. The states are parameters, so that their gradients are compared."""
    model = nn.ModuleDict(modules)
    model.encoder = nn.Parameter(encoder)
    model.predictor = nn.Parameter(predictor)
    return model
