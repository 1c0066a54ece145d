"""The small problem on which joiners and transducer losses are compared with their swaps."""

import torch
from torch import Tensor

FRAMES = 4
STATES = 3
WIDTH = 5
CLASSES = 6


def trial_labels(blank: int, dtype: torch.dtype = torch.int64) -> tuple[Tensor, Tensor, Tensor]:
    """The targets of two samples, their frames and their lengths."""
    targets = (blank + torch.tensor([[1, 3], [2, 0]])) % CLASSES
    frames = torch.tensor([FRAMES, FRAMES - 1])
    lengths = torch.tensor([STATES - 1, STATES - 2])
    return targets.to(dtype), frames.to(dtype), lengths.to(dtype)


def trial_logits(durations: int = 0) -> Tensor:
    return torch.randn(2, FRAMES, STATES, CLASSES + durations)
