"""A patched trainer's checks that a microbatch's weights were applied once, and as planned."""

import math
from collections.abc import Mapping, Set
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.autograd.graph import Node

from fastctc._patch.libraries.transformers.trainer import traits
from fastctc._patch.libraries.transformers.weights.share import Share, totals_of
from fastctc._patch.libraries.transformers.weights.unreduced import Unreduced
from fastctc._patch.libraries.transformers.weights.weights import (
    COLUMNS,
    IGNORED,
    SAMPLE_WEIGHT,
    refusal,
)

if TYPE_CHECKING:
    from transformers import Trainer

_OWN_REDUCTION = (
    "the loss is reduced in another way than by one mean over the tokens. Make the column a "
    "parameter of your forward, to apply it yourself"
)


def refuse_lost_column(trainer: "Trainer") -> None:
    """For a step whose batches have no weights, as from a loader that a subclass has built."""
    dataset = trainer.train_dataset
    columns = getattr(dataset, "column_names", None) or ()
    if isinstance(dataset, list) and dataset and isinstance(dataset[0], Mapping):
        columns = dataset[0]
    for name in COLUMNS:
        if name in columns and not traits.has_users_loss(trainer):
            raise refusal(name, "the loader's batches lack it: let your collator return it")


def check_loss(trainer: "Trainer", share: Share, loss: Tensor) -> None:
    """After `compute_loss`. If that has applied the weights itself, the share forgets its own."""
    column = share.plan.weights.name
    if isinstance(loss, Unreduced):
        raise refusal(column, _OWN_REDUCTION)
    if not _is_made_from_ours(loss, share):
        share.losses.clear()
        share.seen.clear()
    if not share.losses:
        if not share.uses.read:
            dropped = "compute_loss did not give the whole batch to a loss of ours, and return that"
            raise refusal(column, traits.why_no_weights(trainer) or dropped)
        return
    if share.uses.read and share.plan.weights.sample is not None:
        twice = "compute_loss both uses it and gives it to the model: pop it from the inputs"
        raise refusal(SAMPLE_WEIGHT, twice)
    _check_totals(share)


def check_used(share: Share, method: str) -> None:
    """After a method of the trainer that has returned a loss."""
    if not share.losses and not share.uses.read:
        raise refusal(share.plan.weights.name, f"{method} did not give it to the model")


def _is_made_from_ours(loss: Tensor, share: Share) -> bool:
    if loss.grad_fn is None:  # in an evaluation, only the value can tell
        ours = share.losses[-1].detach().to(loss) if share.losses else loss
        factors = (1, share.plan.ranks)
        return not share.uses.read or any(torch.allclose(loss, ours * each) for each in factors)
    wanted = {each.grad_fn for each in share.losses}
    if None in wanted:  # as in a checkpoint, which shows no graph
        return True
    return _descends_from(loss.grad_fn, wanted)


def _descends_from(last: Node, wanted: Set[Node | None]) -> bool:
    """It searches by breadth, since those nodes are usually near the last."""
    layer = {last}
    reached: set[Node] = set()
    while wanted and layer and layer.isdisjoint(wanted):
        reached |= layer
        layer = {earlier for node in layer for earlier, _ in node.next_functions if earlier}
        layer -= reached
    return not layer.isdisjoint(wanted)


def _check_totals(share: Share) -> None:
    weights, target, _, _, prediction = share.plan
    if not share.seen or (prediction is None and len(share.seen) == 1):
        return
    found = torch.stack([seen.total.float().cpu() for seen in share.seen])
    if prediction is None:
        if target is None or target.dim() != 2 or weights.why_unfit(target):
            return
        # Losses that have shared the labels out each have a divisor of their own.
        whole = totals_of(weights, target).max().item()
        if found.count_nonzero() > 1 and found.sum() <= whole * (1 + 1e-4):
            raise refusal(weights.name, _OWN_REDUCTION)
        return
    countings = torch.stack([seen.counting.cpu() for seen in share.seen])
    expected = prediction.own.cpu().take(countings).sum() / prediction.replicas
    if not torch.allclose(found.sum(), expected, rtol=1e-4, atol=0, equal_nan=True):
        raise refusal(
            weights.name,
            f"the labels that reach the loss weigh {found.sum():.6g} in all, and the batch's weigh "
            f"{expected:.6g}, so the total of a whole step is unknown. Let the collator make the "
            f"labels and mask them with {IGNORED}, and put any class weights into the column",
        )


def check_step(trainer: "Trainer", share: Share, loss: Tensor) -> None:
    """After `training_step`. Our loss is the microbatch's part of the step already, so code that
    scales it for the accumulation has done that a second time."""
    microbatches = trainer.current_gradient_accumulation_steps
    if len(share.losses) != 1 or not share.seen or microbatches == 1:
        return
    ours = share.losses[0].item()
    if traits.divides_by_microbatches(trainer, share.items):
        ours /= microbatches
    scales = [1 / microbatches]
    if share.items is not None and (target := share.plan.target) is not None:
        items = torch.as_tensor(share.items).flatten()[0]
        scales += [((each != IGNORED).sum() / items).item() for each in (target, target[..., 1:])]

    def is_scaled_by(scale: float) -> bool:
        wanted = (ours * scale, ours * scale * share.plan.ranks)
        return any(math.isclose(loss.item(), each, rel_tol=1e-4) for each in wanted)

    if not is_scaled_by(1) and any(map(is_scaled_by, scales)):
        raise refusal(
            share.plan.weights.name,
            "your code scales the loss for gradient accumulation. With weights, the loss is the "
            "microbatch's part of the step's mean already, so return it as it is",
        )
