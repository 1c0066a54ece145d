"""Seeded tensors for the ops' examples, which `fastctc check` and the contract tests run."""

import torch
from torch import Tensor


class Maker:
    def __init__(self, device: torch.device | str, dtype: torch.dtype, seed: int = 0) -> None:
        self.device = device
        self.dtype = dtype
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape: int, scale: float = 1) -> Tensor:
        values = scale * torch.randn(shape, generator=self.generator)
        return values.to(self.device, self.dtype)

    def labels(self, classes: int, *shape: int) -> Tensor:
        return torch.randint(1, classes, shape, generator=self.generator).to(self.device)

    def target(self, classes: int, count: int) -> Tensor:
        """With some tokens that are ignored."""
        ignored = torch.arange(count, device=self.device) % 16 == 1
        return self.labels(classes, count).masked_fill(ignored, -100)

    def lengths(self, batch: int, longest: int) -> Tensor:
        """Ragged, and on the host."""
        return longest - torch.arange(batch)
