"""`forced_align`: the alignment primitive, and the errors for the samples that it gives up."""

from math import inf

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastctc._core import checks
from fastctc._core.checks import MAX_CLASSES, MAX_FRAMES
from fastctc._core.internals import is_jit_tracing, is_readable
from fastctc._ops.ctc.labels import Lengths
from fastctc._primitives import result_dtype
from fastctc._primitives.align import Alignment, AlignProblem
from fastctc._torch.devices import check_lengths, is_capturing, to_device
from fastctc.backends import current

MAX_LABELS = 1 << 20


class NoAlignmentError(ValueError, RuntimeError):
    """A ValueError like the other ops' errors, and a RuntimeError like torchaudio's."""


def forced_align(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths | None = None,
    target_lengths: Lengths | None = None,
    blank: int = 0,
    *,
    from_logits: bool = False,
    strict: bool = True,
    wildcard: int | None = None,
) -> tuple[Tensor, Tensor]:
    """`torchaudio.functional.forced_align` for a whole batch: of the paths that CTC collapses to
    each target, the one with the highest sum of `log_probs`. There is no gradient.

    Args:
        log_probs: `(B, T, V)`, with any strides. They need not be normalised.
        targets: `(B, L)`, padded with anything. No label may be the blank.
        input_lengths: each sample's frames, or all T. Later frames are never used.
        target_lengths: each sample's labels, or all L.
        blank: the blank class.
        from_logits: apply `log_softmax(-1)` first, without ever storing its result.
        strict: for a sample that has no alignment, raise an error that is both a `ValueError` and
            a `RuntimeError`. Otherwise its frames get the blank and a score of `-inf`.
        wildcard: a label for speech that the transcript leaves out. It need not be a class, and it
            has probability 1 in every frame.

    Returns:
        Each frame's class on that path, and its log-probability, both `(B, T)`. Past a sample's end
        they are the blank and 0.
    """
    given = (log_probs, targets, input_lengths, target_lengths, blank)
    if is_dynamo_compiling():  # it reads values to raise its errors, so it runs between two graphs
        eager = torch.compiler.disable(forced_align)
        options = dict(from_logits=from_logits, strict=strict, wildcard=wildcard)
        return eager(*given, **options)  # type: ignore[no-any-return]
    strict = checks.as_flag("strict", strict)
    p = _problem(*given, checks.as_flag("from_logits", from_logits), wildcard)
    new, shape = p.x.new_empty, p.x.shape[:2]
    labels, scores = new(shape, dtype=torch.int64), new(shape, dtype=result_dtype(p.x))
    found = new(shape[0], dtype=torch.bool)
    _, backend = current("forced_align", p.x)
    backend.align(p, Alignment(labels, scores, found))
    if failed := [b for b, has_path in enumerate(found.tolist()) if not has_path]:
        _check_values(p)
        if strict:
            others = f", nor have {len(failed) - 1} more" if failed[1:] else ""
            raise NoAlignmentError(
                f"sample {failed[0]} has no alignment{others}: {_why_no_path(p, failed[0])}. "
                "With strict=False such a sample gets blanks and scores of -inf"
            )
    return labels, scores


def _problem(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths | None,
    target_lengths: Lengths | None,
    blank: int,
    from_logits: bool,
    wildcard: int | None,
) -> AlignProblem:
    x = _values("log_probs", checks.require_floats("log_probs", log_probs))
    targets = _values("targets", checks.require_tensor("targets", targets))
    if x.dim() != 3:
        hint = ": for one sample, pass log_probs[None]" * (x.dim() == 2)
        raise ValueError(f"log_probs must have shape (B, T, V), not {tuple(x.shape)}{hint}")
    (batch, time, width), blank = x.shape, checks.as_integer("blank", blank)
    if targets.dim() != 2 or len(targets) != batch:
        raise ValueError(
            f"targets must have shape ({batch}, L) for log_probs of shape (B, T, V) = "
            f"{tuple(x.shape)}, not {tuple(targets.shape)}"
        )
    for name, count, unit, limit in [
        ("log_probs", time, "frames", MAX_FRAMES),
        ("log_probs", width, "classes", MAX_CLASSES),
        ("targets", room := targets.shape[1], "labels", MAX_LABELS),
    ]:
        if count > limit:
            raise ValueError(f"{name} has {count} {unit}, above the limit of {limit}")
    if not 0 <= blank < width:
        raise ValueError(f"blank is {blank}, but log_probs has {width} classes")
    wildcard = None if wildcard is None else _as_wildcard(wildcard, blank)
    if is_capturing(x.device):
        raise RuntimeError("forced_align waits for its results, so a CUDA graph cannot capture it")

    # An empty list makes a tensor of floats.
    targets = checks.as_int64("targets", targets, "class indices") if room else targets.long()
    frames = _lengths("input_lengths", input_lengths, x, time)
    sizes = _lengths("target_lengths", target_lengths, x, room)
    longest = min(room, time, max([0, *sizes.tolist()]) if sizes.is_cpu else room)
    targets = to_device("targets", targets, x.device)
    frames = to_device("input_lengths", frames, x.device)
    sizes = to_device("target_lengths", sizes, x.device)
    return AlignProblem(x, targets, frames, sizes, blank, longest, from_logits, wildcard)


def _as_wildcard(value: object, blank: int) -> int:
    wildcard = checks.as_label("wildcard", value)
    if wildcard == blank:
        raise ValueError(f"wildcard is {wildcard}, but that is the blank")
    return wildcard


def _values(name: str, tensor: Tensor) -> Tensor:
    tensor = tensor.detach().resolve_neg()
    if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        tensor = tensor.as_subclass(Tensor)
    if tensor.is_meta or is_jit_tracing() or not is_readable(tensor):
        raise TypeError(
            f"forced_align needs the values of {name}, so it takes plain tensors and cannot be "
            "traced, exported or transformed"
        )
    return tensor


def _lengths(name: str, value: Lengths | None, x: Tensor, whole: int) -> Tensor:
    if value is None:
        return x.new_full((len(x),), whole, dtype=torch.int64)
    if (count := (lengths := checks.as_lengths(name, value)).numel()) != len(x):
        raise ValueError(f"{name} has {count} entries, but log_probs has a batch of {len(x)}")
    return lengths.reshape(count)


def _check_values(p: AlignProblem) -> None:
    """Raises for what is a mistake in the call, and not a property of a recording."""
    (_, time, width), room = p.x.shape, p.targets.shape[1]
    check_lengths("input_lengths", p.input_lengths.tolist(), time, "the frames of log_probs")
    check_lengths("target_lengths", p.target_lengths.tolist(), room, "the width of targets")
    bad = p.is_bad(p.targets)
    bad &= torch.arange(room, device=bad.device) < p.target_lengths[:, None]
    for b, position in bad.nonzero()[:1].tolist():
        label = int(p.targets[b, position])
        why = f"log_probs has classes 0 to {width - 1}"
        if label == p.blank:
            why = "that is the blank (padded targets need target_lengths)"
        raise ValueError(
            f"targets has label {label} in sample {b} at position {position}, but {why}"
        )


def _why_no_path(p: AlignProblem, b: int) -> str:
    x, target = p.x[b, : int(p.input_lengths[b])], p.targets[b, : int(p.target_lengths[b])]
    if (needed := len(target) + int((target[1:] == target[:-1]).sum())) > len(x):
        repeats = ", with a blank between equal neighbours" * (needed > len(target))
        return f"it has {len(x)} frames, but its {len(target)} labels need {needed}{repeats}"
    tops = x.amax(1)
    for (t,) in (~(tops < inf)).nonzero()[:1].tolist():
        return f"its log_probs have {'NaN' if tops[t].isnan() else '+inf'} in frame {t}"
    return "every path through its labels has a log-probability of -inf"
