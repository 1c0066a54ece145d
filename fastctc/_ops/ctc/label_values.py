"""What the CTC ops do with the values of lengths and labels, outside the kernels."""

import torch
from torch import Tensor

from fastctc._ops.ctc.labels import MAX_TARGET_LENGTH, Names
from fastctc._primitives.lattice import CtcLabels, CtcProblem, empty_ctc_results, max_columns
from fastctc._torch.devices import check_lengths, debugging, to_device
from fastctc.backends.base import Backend

_REMEMBERED = 4096
_loaded: set[tuple[object, ...]] = set()


def labels_on(device: torch.device, labels: CtcLabels) -> CtcLabels:
    for x in labels:
        if x is not None and not (x.device == device and x.is_contiguous()):
            return _moved(device, labels)
    return labels


def _moved(device: torch.device, labels: CtcLabels) -> CtcLabels:
    targets, frames, sizes, weight, normalizer = labels
    targets = to_device("targets", targets, device)
    if frames.device == sizes.device != device:  # one copy takes both
        frames, sizes = to_device("input_lengths", torch.stack((frames, sizes)), device).unbind()
    else:
        frames = to_device("input_lengths", frames, device)
        sizes = to_device("target_lengths", sizes, device)
    weight = to_device("sample_weight", weight, device)
    return CtcLabels(targets, frames, sizes, weight, to_device("normalizer", normalizer, device))


def check_values(labels: CtcLabels, x: Tensor, shape: tuple[int, ...], names: Names) -> None:
    """Gives the errors for values that are on the host, or whose logits `x` are. Safety does not
    rest on it: every backend bounds what it reads, and gives a sample with a bad value NaN."""
    if x.is_cpu or debugging():
        labels = labels_on(torch.device("cpu"), labels)
    (targets, frames, target_lengths, weight, _), (_, time, width) = labels, shape
    if frames.is_cpu:
        check_lengths("input_lengths", frames.tolist(), time, f"the frames of {names.frames}")
    if not target_lengths.is_cpu:
        return
    sizes, room = target_lengths.tolist(), targets.shape
    if len(room) != 2 or room[1] > MAX_TARGET_LENGTH:
        check_lengths("target_lengths", sizes, MAX_TARGET_LENGTH, "the limit")
    if len(room) == 2:
        check_lengths("target_lengths", sizes, room[1], "the width of targets")
    elif sum(sizes) != room[0]:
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


def load_for_capture(backend: Backend, ran: CtcProblem, room: int, classes: int | None) -> None:
    """Lets one warm-up call load the kernels that a CUDA graph capture of the same call needs.

    A call reads the lengths of concatenated targets from the GPU, and sizes its kernels for the
    longest. A capture cannot, so it allows for all `room` labels in one target. This runs that on
    no samples, once for each shape. A fused head, which `ran` its label columns alone, gives the
    number of all its `classes`.
    """
    bound, (_, time, width) = min(room, MAX_TARGET_LENGTH), ran.x.shape
    if ran.options.longest == bound:
        return
    width = width if classes is None else max_columns(time, classes, bound)
    sizes = (time, width, min(bound, time))
    targets, frames, lengths, weight, divisor = ran.labels
    reduction = (ran.options.reduction, ran.options.zero_infinity, weight is None, divisor is None)
    key = (backend, ran.x.device, ran.x.dtype, sizes, ran.from_logits, ran.need_grad, reduction)
    if key in _loaded:
        return
    targets = targets if classes is None else targets.new_empty(0, bound)
    x = ran.x[:0] if classes is None else ran.x.new_empty(0, time, width)
    weight = None if weight is None else weight[:0]
    labels = CtcLabels(targets, frames[:0], lengths[:0], weight, divisor)
    empty = ran._replace(x=x, labels=labels, options=ran.options._replace(longest=bound))
    backend.ctc_forward(empty, empty_ctc_results(empty))
    if len(_loaded) == _REMEMBERED:
        _loaded.clear()
    _loaded.add(key)
