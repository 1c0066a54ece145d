"""What the cross-entropy kernels compute for a token.

csrc/shared/tokens/arithmetic.h has the derivation.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastctc._primitives.tokens import TokenStats
from fastctc.kernels.common.row_math import DEEPEST, exp, log1p
from fastctc.kernels.common.row_scan import Sums, rest_of
from fastctc.kernels.common.row_tools import weights_at

# A chunk's part of these starts anywhere, depending on how many rows count. If kernels were
# specialised on that, a graph capture would meet variants that its warm-up had not loaded.
BY_TOKEN = ["target", "mask", "token_weight", "loss_out", "weight_out", "labels", "terms"]
BY_TOKEN += ["stats_upstream", "upstream", *TokenStats._fields]
NO_STATS = (None,) * len(TokenStats._fields)


class Token(NamedTuple):
    row: tl.tensor
    exists: tl.tensor  # whether the row does, since the last tile may reach past the end
    counts: tl.tensor
    live: tl.tensor  # whether it counts and its label is in range
    label: tl.tensor
    weight: tl.tensor


class Terms(NamedTuple):
    """The four numbers from which a row's gradient follows, as `TokenResults` describes."""

    top: tl.tensor
    dense: tl.tensor
    smooth: tl.tensor
    at_label: tl.tensor


@triton.jit
def read_token(
    target: tl.tensor,
    mask: tl.tensor,
    token_weight: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    ignore_index: tl.tensor,
    width: tl.tensor,
) -> Token:
    label = tl.load(target + row, mask=exists, other=0)
    weight = weights_at(token_weight, row, exists)
    counts = exists & (label != ignore_index) & (weight != 0)
    if mask is not None:
        counts &= tl.load(mask + row, mask=exists, other=0) != 0
    live = counts & (label >= 0) & (label < width)
    return Token(row, exists, counts, live, label, weight)


@triton.jit
def loss_and_terms(
    token: Token,
    sums: Sums,
    z_label: tl.tensor,
    label_slope: tl.tensor,
    label_weight: tl.tensor,
    stats_upstream: tl.tensor,
    width: tl.tensor,
    smoothing: tl.tensor,
    z_loss: tl.tensor,
    SMOOTH: tl.constexpr,
) -> tuple[tl.tensor, Terms]:
    rest = rest_of(sums)
    log_sum = log1p(rest)
    share = 1 / (1 + rest)
    lse = sums.top + log_sum
    hard = (1 - smoothing) * label_weight
    pull = z_loss * lse
    loss = hard * ((sums.top - z_label) + log_sum) + pull * lse
    soft = 2 * pull
    smooth = smoothing / width
    if SMOOTH:
        loss += smooth * (sums.weights * log_sum + sums.spread)
        soft += smooth * sums.weights
    # This is exactly 1 for a confident model, so that softmax - 1 keeps its digits.
    term = exp(z_label - sums.top)
    at_label = -smooth * label_weight
    if stats_upstream is not None:
        own = stats_upstream + 3 * token.row
        hard = -tl.load(own, mask=token.live, other=0.0)
        smooth = -tl.load(own + 2, mask=token.live, other=0.0) * share
        soft = tl.load(own + 1, mask=token.live, other=0.0) + smooth * sums.depth
        at_label = smooth * term * tl.maximum(z_label - sums.top, -DEEPEST)
    at_label = ((hard * ((term - 1) - rest) + soft * term) * share + at_label) * label_slope

    factor = tl.where(token.live, token.weight, float("nan"))  # for a label that is out of range
    terms = Terms(sums.top, factor * (hard + soft) * share, factor * smooth, factor * at_label)
    return tl.where(token.counts, factor * loss, 0.0), terms


@triton.jit
def store_stats(
    log_probs: tl.tensor,
    entropy: tl.tensor,
    argmax: tl.tensor,
    logsumexp: tl.tensor,
    mean_logit: tl.tensor,
    token: Token,
    sums: Sums,
    z_label: tl.tensor,
    width: tl.tensor,
) -> None:
    row, exists, live = token.row, token.exists, token.live
    rest = rest_of(sums)
    log_sum = log1p(rest)
    nll = (sums.top - z_label) + log_sum
    best = tl.where(sums.argmax < width, sums.argmax, 0)
    unused = tl.where(token.counts, float("nan"), 0.0)
    tl.store(log_probs + row, tl.where(live, -nll, unused), mask=exists)
    tl.store(entropy + row, tl.where(live, log_sum + sums.depth / (1 + rest), unused), mask=exists)
    tl.store(argmax + row, tl.where(live, best, -1), mask=exists)
    tl.store(logsumexp + row, tl.where(live, sums.top + log_sum, unused), mask=exists)
    tl.store(mean_logit + row, tl.where(live, sums.mean, unused), mask=exists)


@triton.jit
def upstream_factor(
    upstream: tl.tensor, stride: tl.tensor, divisor: tl.tensor, row: tl.tensor, counts: tl.tensor
) -> tl.tensor:
    """upstream / divisor, or zero where either is, or where the token does not count."""
    if upstream is None:
        factor = tl.where(counts, 1.0, 0.0)
    else:
        factor = tl.load(upstream + row * stride, mask=counts, other=0.0)
    if divisor is not None:
        total = tl.load(divisor)
        factor = tl.where(factor != 0, tl.where(total != 0, factor / total, 0.0), 0.0)
    return factor


@triton.jit
def by_logit(
    z: tl.tensor,
    top: tl.tensor,
    dense: tl.tensor,
    smooth: tl.tensor,
    w: tl.tensor,
    OF_STATS: tl.constexpr,
) -> tl.tensor:
    """The derivative by z outside the label's column, for class weights w."""
    gap = z - top
    if OF_STATS:
        grad = exp(gap) * (dense + smooth * tl.maximum(gap, -DEEPEST))
    else:
        grad = exp(gap) * dense - smooth * w
    return grad
