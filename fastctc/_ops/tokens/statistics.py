"""Each token's `TokenStats`: room for a kernel's, and the same in plain PyTorch."""

import torch
from torch import Tensor

from fastctc._primitives import result_dtype
from fastctc._primitives.tokens import TokenStats, stats_of


def empty_stats(like: Tensor, *shape: int) -> TokenStats:
    dtype = result_dtype(like)
    return TokenStats(
        log_probs=like.new_empty(shape, dtype=dtype),
        entropy=like.new_empty(shape, dtype=dtype),
        argmax=like.new_empty(shape, dtype=torch.int64),
        logsumexp=like.new_empty(shape, dtype=dtype),
        mean_logit=like.new_empty(shape, dtype=dtype),
    )


def tensors_of(stats: TokenStats | None) -> list[Tensor]:
    return [] if stats is None else [tensor for tensor in stats if tensor is not None]


def value_if_masked(statistic: Tensor) -> int:
    """What a token that does not count has: zero, or as a class -1."""
    return 0 if statistic.is_floating_point() else -1


def plain_stats(logits: Tensor, target: Tensor, counts: Tensor) -> TokenStats:
    """Of `(..., V)` logits."""
    logits = logits.to(result_dtype(logits)).where(counts[..., None], 0)
    stats = tensors_of(stats_of(logits, target.where(counts, 0)))
    return TokenStats._make([tensor.where(counts, value_if_masked(tensor)) for tensor in stats])
