"""Steps of the trainer's OWSM-CTC, narrow but for its classes, with a layer to each head."""

from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

from devtools.recorder import GPU
from fastctc.train.owsm.config import RATE, Config
from fastctc.train.owsm.model import Batch, Labels, OwsmCTC


def owsm_model(heads: int) -> OwsmCTC:
    widths = dict(width=128, hidden=512, heads=2, prompt_width=32, prompt_layers=0)
    config = Config(layers=heads, conditioned=tuple(range(1, heads)), least_seconds=0, **widths)
    return OwsmCTC(config).to(GPU)


def owsm_step(model: OwsmCTC, seconds: Sequence[float], labels: Sequence[int]) -> None:
    batch = len(seconds)
    tokens = [torch.randint(1, model.config.classes, (size,)) for size in labels]
    text = Labels(pad_sequence(tokens, batch_first=True), torch.tensor(labels), torch.ones(batch))
    audio = [torch.empty(int(length * RATE)) for length in seconds]
    prompts = torch.ones(batch, 2, dtype=torch.int64)
    with torch.autocast("cuda", torch.bfloat16):
        losses, _ = model(Batch(audio, prompts, list(prompts), text, text), [batch, batch])
    losses.mean().backward()
    model.zero_grad()
