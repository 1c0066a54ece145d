"""`merge_tokens`: from a path's frames to its tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastctc._core import checks


@dataclass
class TokenSpan:
    """A token in frames `start` to `end - 1`, and their mean score. Its `len` is their number."""

    token: int
    start: int
    end: int
    score: float

    def __len__(self) -> int:
        return self.end - self.start


def merge_tokens(tokens: Tensor, scores: Tensor, blank: int = 0) -> list[TokenSpan]:
    """`torchaudio.functional.merge_tokens`: a span for each run of one token, but for the blank's.

    Args:
        tokens: `(T,)`, one sample's labels from `forced_align`.
        scores: `(T,)`, its scores, or their `exp()` for mean probabilities.
        blank: the blank class.
    """
    tokens = checks.as_int64("tokens", checks.require_tensor("tokens", tokens), "class indices")
    scores = checks.require_floats("scores", scores)
    blank = checks.as_integer("blank", blank)
    if tokens.dim() != 1 or scores.shape != tokens.shape:
        raise ValueError(
            "tokens and scores must both have shape (T,), as one sample's do, not "
            f"{tuple(tokens.shape)} and {tuple(scores.shape)}"
        )
    classes, run_of_frame, lengths = torch.unique_consecutive(
        tokens.cpu(), return_inverse=True, return_counts=True
    )
    scores = scores.detach().cpu().double()
    means = scores.new_zeros(len(classes)).index_add_(0, run_of_frame, scores) / lengths
    ends = lengths.cumsum(0)
    is_token = classes != blank
    columns = [column[is_token].tolist() for column in (classes, ends - lengths, ends, means)]
    return [TokenSpan(*fields) for fields in zip(*columns, strict=True)]
