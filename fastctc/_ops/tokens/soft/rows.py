"""A soft loss on some rows of logits: the divergence, any hard loss beside it, and the weights."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastctc._ops.tokens.arguments import check_labels, flat_on, tempered
from fastctc._ops.tokens.soft.arguments import SoftLoss
from fastctc._primitives import result_dtype
from fastctc._primitives.divergence import (
    FIELDS,
    LOG_SUM,
    TOP,
    DivergenceGradient,
    DivergenceProblem,
    DivergenceRows,
    HardTerms,
    losses_from,
)
from fastctc._primitives.tokens import TokenProblem, Tokens, TokenStats
from fastctc._torch.devices import to_device
from fastctc.backends.base import SHAPES_ONLY, Backend


class Scanned(NamedTuple):
    """What the rows' gradient needs of their forward pass."""

    summary: Tensor  # as in `DivergenceProblem`
    # With a hard loss, as in `TokenResults`:
    labels: Tensor | None
    terms: Tensor | None


def count_tokens(
    backend: Backend,
    like: Tensor,
    given: Tokens,
    normalizer: Tensor | None,
    loss: SoftLoss,
    classes: int,
    owner: str,
) -> tuple[Tokens, Tensor | None]:
    """Flat tokens on the device of `like`, whose mask says which count, and the loss's divisor.

    `owner` is the argument that has these `classes`.
    """
    tokens = flat_on(like.device, given)
    classes = backend.class_range(classes).total
    is_mean = loss.reduction == "mean" and normalizer is None
    counts, total, all_valid = backend.count_tokens(
        tokens._replace(weight=None),  # torch's mean of probabilities leaves the classes' out too
        loss.ignore_index,
        classes,
        result_dtype(like) if is_mean else None,
    )
    if loss.has_target and not all_valid and backend is not SHAPES_ONLY:
        check_labels(given, loss.ignore_index, classes, owner)

    token_weight = tokens.token_weight
    if token_weight is not None and counts is not None:
        token_weight = token_weight.where(counts, 0)
    divisor = total if is_mean else to_device("normalizer", normalizer, like.device)
    return Tokens(tokens.target, counts, token_weight, tokens.weight), divisor


def factors(tokens: Tokens, divisor: Tensor | None, like: Tensor) -> Tensor:
    """`(N,)`: the derivative of the result by each counted token's own loss."""
    weights = tokens.token_weight
    if weights is None:
        weights = torch.ones_like(tokens.target, dtype=result_dtype(like))
    if divisor is None:
        return weights.clone()
    return (weights / divisor).masked_fill_(divisor == 0, 0)


def rows_of(
    backend: Backend,
    x: Tensor,
    teacher: Tensor,
    counts: Tensor | None,
    class_weight: Tensor | None,
    loss: SoftLoss,
) -> DivergenceRows:
    options = loss.divergence(backend.class_range(x.shape[2]).total)
    return DivergenceRows(x, teacher, counts, class_weight, options)


def scan(
    backend: Backend, rows: DivergenceRows, tokens: Tokens, loss: SoftLoss, stats: TokenStats | None
) -> tuple[Tensor, Scanned]:
    """Each token's weighted loss. It also fills any `stats`."""
    x = rows.x
    summary = x.new_empty(tokens.target.shape[0], FIELDS, dtype=result_dtype(x))
    backend.divergence(DivergenceProblem(rows, summary))
    losses = losses_from(summary, rows.options)
    if loss.logits.z_loss:
        logsumexp = summary[:, TOP] + summary[:, LOG_SUM]
        losses.addcmul_(logsumexp, logsumexp, value=loss.logits.z_loss)
    scanned = Scanned(summary, labels=None, terms=None)

    labelled = Tokens(tokens.target, tokens.mask, token_weight=None, weight=None)
    of_labels = TokenProblem(x, labelled, loss.ignore_index, loss.logits)
    shares_a_scan = loss.hard_weight > 0 and loss.temperature == 1
    if stats is not None and not shares_a_scan:
        with_temperature = tempered(loss.logits, loss.temperature)
        backend.by_token(of_labels._replace(options=with_temperature, stats=stats))
    if loss.hard_weight:
        hard = backend.by_token(of_labels._replace(stats=stats if shares_a_scan else None))
        scanned = Scanned(summary, hard.labels, hard.terms)
        soft_losses = losses
        losses = hard.loss * loss.hard_weight
        if loss.hard_weight < 1:  # the divergence may be infinite
            losses.add_(soft_losses, alpha=1 - loss.hard_weight)

    if tokens.token_weight is not None:
        losses *= tokens.token_weight
    return losses, scanned


def write_gradient(
    backend: Backend,
    rows: DivergenceRows,
    scanned: Scanned,
    factor: Tensor,
    loss: SoftLoss,
    grad: Tensor,
) -> None:
    summary, labels, terms = scanned
    hard = None
    if labels is not None and terms is not None:
        hard = HardTerms(labels, terms, loss.temperature, loss.hard_weight)
    problem = DivergenceGradient(rows, summary, factor, loss.logits.z_loss, hard, grad)
    backend.divergence_gradient(problem)
