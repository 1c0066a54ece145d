"""Windows of tokens as batches."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastctc.train.task import Data, digest
from fastctc.train.text.windows import Window

_IGNORED = -100  # The default `ignore_index` of cross-entropy.


class TextBatch(NamedTuple):
    """Each tensor has the shape (windows, length)."""

    tokens: Tensor
    labels: Tensor  # The token that each position should predict, which is the next one.
    weight: Tensor


class TextData(Data[Window, TextBatch]):
    def __init__(self, examples: list[Window], held_out: list[Window]) -> None:
        self.examples = examples
        self.held_out = held_out

    def collate(self, examples: Sequence[Window], seeds: list[int] | None) -> TextBatch:
        """Rows are padded on the right, where no token that counts can see the padding."""
        windows = examples or [Window(self.examples[0].tokens[:2], first_target=1, weight=0.0)]
        tokens = pad_sequence([window.tokens for window in windows], batch_first=True).long()
        labels = torch.full_like(tokens, _IGNORED)
        for row, window in enumerate(windows):
            first = window.first_target
            end = len(window.tokens)
            labels[row, first - 1 : end - 1] = tokens[row, first:end]
        row_weights = torch.tensor([[window.weight] for window in windows])
        return TextBatch(tokens, labels, row_weights.expand_as(tokens).contiguous())

    def digest(self) -> str:
        return digest(
            (window.tokens.tolist(), window.first_target, window.weight) for window in self.examples
        )
