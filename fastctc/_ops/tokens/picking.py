"""Between all of a head's tokens and some of them: those that it has picked, or a chunk's."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from fastctc._linear.memory import WHOLE
from fastctc._ops.tokens.statistics import value_if_masked
from fastctc._primitives.tokens import Tokens, TokenStats

_ByToken = TypeVar("_ByToken", Tensor, Tensor | None)


def at(values: _ByToken, rows: slice | Tensor | None) -> _ByToken:
    """Some tokens' entries, or all for None. A tensor with no dimensions holds for all of them."""
    if rows is WHOLE or rows is None or values is None or values.dim() == 0:
        return values
    return values[rows]


def tokens_at(tokens: Tokens, rows: slice | Tensor | None) -> Tokens:
    """The mask stays, even for tokens that were picked because they count. A graph capture needs
    it, so its warm-up would otherwise compile another Triton kernel."""
    if rows is WHOLE or rows is None:
        return tokens
    target, mask, token_weight, class_weight = tokens
    return Tokens(at(target, rows), at(mask, rows), at(token_weight, rows), class_weight)


def stats_at(stats: TokenStats | None, rows: slice) -> TokenStats | None:
    if rows is WHOLE or stats is None:
        return stats
    return TokenStats._make(at(tensor, rows) for tensor in stats)


def by_token(by_row: Sequence[Tensor], picked: Tensor | None, shape: torch.Size) -> list[Tensor]:
    """The picked rows' results, for all tokens. They are no views, so callers may change them."""
    results = []
    for values in by_row:
        if picked is not None:
            masked = values.new_full([shape.numel(), *values.shape[1:]], value_if_masked(values))
            values = masked.index_copy_(0, picked, values)
        results.append(values.resize_(shape if values.dim() == 1 else (*shape, values.shape[1])))
    return results
