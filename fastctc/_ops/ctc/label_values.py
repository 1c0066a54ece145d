"""What the CTC ops do with the values of lengths and labels, outside the kernels."""

import torch
from torch import Tensor

from fastctc._ops.ctc.labels import MAX_TARGET_LENGTH, Names
from fastctc._primitives.lattice import CtcLabels, CtcProblem, empty_ctc_results, max_columns
from fastctc._torch.devices import check_lengths, debugging, to_device
from fastctc.backends.base import Backend

_REMEMBERED = 4096
_loaded: set[tuple[object, ...]] = set()  # the calls that `load_for_capture` has seen


def labels_on(device: torch.device, labels: CtcLabels, name: str = "input_lengths") -> CtcLabels:
    """Contiguous, and on `device`. `name` is what the op calls the input's lengths."""
    for tensor in labels:
        if tensor is not None and not (tensor.device == device and tensor.is_contiguous()):
            return _moved(device, labels, name)
    return labels


def _moved(device: torch.device, labels: CtcLabels, name: str) -> CtcLabels:
    targets = to_device("targets", labels.targets, device)
    if labels.input_lengths.device == labels.target_lengths.device != device:
        both = torch.stack((labels.input_lengths, labels.target_lengths))  # for a single copy
        input_lengths, target_lengths = to_device(name, both, device).unbind()
    else:
        input_lengths = to_device(name, labels.input_lengths, device)
        target_lengths = to_device("target_lengths", labels.target_lengths, device)
    sample_weight = to_device("sample_weight", labels.sample_weight, device)
    normalizer = to_device("normalizer", labels.normalizer, device)
    return CtcLabels(targets, input_lengths, target_lengths, sample_weight, normalizer)


def check_values(labels: CtcLabels, input: Tensor, shape: tuple[int, ...], names: Names) -> None:
    """Gives the errors for values that are on the host, or whose op's `input` is. Safety does not
    rest on it: every backend bounds what it reads, and gives a sample with a bad value NaN.

    `shape` is that of the logits, as `(B, T, V)`.
    """
    if input.is_cpu or debugging():
        labels = labels_on(torch.device("cpu"), labels)
    _, time, classes = shape
    if labels.input_lengths.is_cpu:
        input_lengths = labels.input_lengths.tolist()
        check_lengths(names.lengths, input_lengths, time, f"the frames of {names.frames}")
    if not labels.target_lengths.is_cpu:
        return
    _check_target_lengths(labels.target_lengths.tolist(), labels.targets.shape)
    if labels.targets.is_cpu and (labels.sample_weight is None or labels.sample_weight.is_cpu):
        _check_targets(labels, classes, names.classes)


def _check_target_lengths(lengths: list[int], targets_shape: torch.Size) -> None:
    is_padded = len(targets_shape) == 2
    room = targets_shape[-1]
    if not is_padded or room > MAX_TARGET_LENGTH:
        check_lengths("target_lengths", lengths, MAX_TARGET_LENGTH, "the limit")
    if is_padded:
        check_lengths("target_lengths", lengths, room, "the width of targets")
    elif sum(lengths) != room:
        raise ValueError(
            f"targets has {room} concatenated labels, but target_lengths sum to "
            f"{sum(lengths)} (padded targets have two dimensions)"
        )


def _check_targets(labels: CtcLabels, classes: int, owner: str) -> None:
    targets = labels.targets
    lengths = labels.target_lengths
    is_padded = targets.dim() == 2
    is_bad = (targets < 0) | (targets >= classes)
    if is_padded:
        is_bad &= torch.arange(targets.shape[1], device="cpu") < lengths[:, None]
    if labels.sample_weight is not None:
        counts = labels.sample_weight != 0
        is_bad &= counts[:, None] if is_padded else counts.repeat_interleave(lengths)
    if not is_bad.any():
        return
    index = is_bad.nonzero()[0].tolist()
    if is_padded:
        sample, position = index
    else:
        sample = int((lengths.cumsum(0) <= index[0]).sum())
        position = index[0] - int(lengths[:sample].sum())
    raise ValueError(
        f"targets has label {int(targets[tuple(index)])} in sample {sample} at position "
        f"{position}, but {owner} has classes 0 to {classes - 1}"
    )


def load_for_capture(backend: Backend, ran: CtcProblem, room: int, classes: int | None) -> None:
    """Lets one warm-up call load the kernels that a CUDA graph capture of the same call needs.

    A call reads the lengths of concatenated targets from the GPU, and sizes its kernels for the
    longest. A capture cannot, so it allows for all `room` labels in one target. This runs that on
    no samples, once for each shape. A fused head, which `ran` its label columns alone, gives the
    number of all its `classes`.
    """
    longest = min(room, MAX_TARGET_LENGTH)
    if ran.options.longest == longest:
        return
    _, time, width = ran.x.shape
    if classes is not None:
        width = max_columns(time, classes, longest)
    labels = ran.labels
    key = (
        (backend, ran.x.device, ran.x.dtype),
        (time, width, min(longest, time)),
        (ran.from_logits, ran.need_grad, ran.options.reduction, ran.options.zero_infinity),
        (labels.sample_weight is None, labels.normalizer is None),
    )
    if key in _loaded:
        return

    no_labels = CtcLabels(
        targets=labels.targets if classes is None else labels.targets.new_empty(0, longest),
        input_lengths=labels.input_lengths[:0],
        target_lengths=labels.target_lengths[:0],
        sample_weight=None if labels.sample_weight is None else labels.sample_weight[:0],
        normalizer=labels.normalizer,
    )
    no_samples = ran._replace(
        x=ran.x[:0] if classes is None else ran.x.new_empty(0, time, width),
        labels=no_labels,
        options=ran.options._replace(longest=longest),
    )
    backend.ctc_forward(no_samples, empty_ctc_results(no_samples))
    if len(_loaded) == _REMEMBERED:
        _loaded.clear()
    _loaded.add(key)
