"""A training step of the trainer's OWSM-CTC model, on random audio and labels."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastctc.train.owsm import Batch, Labels, OwsmCTC
from fastctc.train.owsm.config import RATE


def random_batch(clips: int, seconds: int, labels: int, classes: int) -> Batch:
    def tokens(*shape: int) -> Tensor:
        return torch.randint(1, classes, shape)

    def text() -> Labels:
        return Labels(tokens(clips, labels), torch.full((clips,), labels), torch.ones(clips))

    audio = list(0.1 * torch.randn(clips, seconds * RATE))
    return Batch(audio, tokens(clips, 2), list(tokens(clips, labels)), text(), text())


def loss_of(model: OwsmCTC, batch: Batch) -> Tensor:
    losses: Tensor = model(batch, [len(batch.audio)] * 2)[0]
    return losses.mean()


def training_step(
    model: OwsmCTC, batch: Batch, dtype: torch.dtype, lr: float
) -> Callable[[], Tensor]:
    """Forward under autocast, backward, clipping and AdamW. The step gives the loss."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    device = parameters[0].device.type
    optimizer = torch.optim.AdamW(parameters, lr, (0.9, 0.98), 1e-6, weight_decay=0, fused=True)
    scaler = torch.amp.GradScaler(device, 2.0**6, enabled=dtype == torch.float16)
    for parameter in parameters:  # a step that changes nothing, but allocates AdamW's state
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()

    def step() -> Tensor:
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            loss = loss_of(model, batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(parameters, 5.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.detach()

    return step
