"""Checks of CTC's lengths and labels, for those that are on the host.

These give the errors. Safety does not rest on them: every backend bounds what it reads, and gives
a NaN loss to a sample with a bad value.
"""

import torch
from torch import Tensor

from fastctc._ctc.arguments import MAX_TARGET_LENGTH, Names
from fastctc._devices import check_lengths
from fastctc.backends.interface import CtcProblem


def check_values(problem: CtcProblem, names: Names) -> None:
    x, targets, input_lengths, target_lengths, weight = problem[:5]
    _, time, width = x.shape
    if input_lengths.is_cpu:
        check_lengths(
            "input_lengths", input_lengths.tolist(), time, f"the frames of {names.frames}"
        )
    if not target_lengths.is_cpu:
        return
    sizes = target_lengths.tolist()
    check_lengths("target_lengths", sizes, MAX_TARGET_LENGTH, "the limit")
    if targets.dim() == 2:
        check_lengths("target_lengths", sizes, targets.shape[1], "the width of targets")
    elif sum(sizes) != targets.shape[0]:
        raise ValueError(
            f"targets has {targets.shape[0]} concatenated labels, but target_lengths sum to "
            f"{sum(sizes)} (padded targets have two dimensions)"
        )
    if targets.is_cpu and (weight is None or weight.is_cpu):
        _check_labels(targets, target_lengths, weight, width, names.classes)


def _check_labels(
    targets: Tensor, sizes: Tensor, weight: Tensor | None, width: int, owner: str
) -> None:
    bad = (targets < 0) | (targets >= width)
    padded = targets.dim() == 2
    if padded:
        bad &= torch.arange(targets.shape[1], device="cpu") < sizes[:, None]
    if weight is not None:
        bad &= (weight != 0)[:, None] if padded else (weight != 0).repeat_interleave(sizes)
    if not bad.any():
        return
    where = bad.nonzero()[0].tolist()
    sample = where[0] if padded else int((sizes.cumsum(0) <= where[0]).sum())
    position = where[1] if padded else where[0] - int(sizes[:sample].sum())
    raise ValueError(
        f"targets has label {int(targets[tuple(where)])} in sample {sample} at position "
        f"{position}, but {owner} has classes 0 to {width - 1}"
    )
