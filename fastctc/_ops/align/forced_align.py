"""`forced_align`: the alignment primitive, and the errors for the samples that it gives up."""

from math import inf

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastctc._core import checks
from fastctc._core.checks import MAX_CLASSES, MAX_FRAMES
from fastctc._core.examples import Maker
from fastctc._core.op import Arguments, Op, add_to_table
from fastctc._ops.ctc.labels import Lengths, example_labels
from fastctc._primitives import result_dtype
from fastctc._primitives.align import Alignment, AlignProblem
from fastctc._torch.devices import check_lengths, is_capturing, to_device
from fastctc._torch.private import is_jit_tracing
from fastctc._torch.watchers import is_readable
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
    problem = _as_problem(*given, checks.as_flag("from_logits", from_logits), wildcard)
    rows = problem.x
    batch, time, _ = rows.shape
    alignment = Alignment(
        labels=rows.new_empty(batch, time, dtype=torch.int64),
        scores=rows.new_empty(batch, time, dtype=result_dtype(rows)),
        found=rows.new_empty(batch, dtype=torch.bool),
    )
    _, backend = current("forced_align", rows)
    backend.align(problem, alignment)

    failed = [sample for sample, has_path in enumerate(alignment.found.tolist()) if not has_path]
    if failed:
        _check_values(problem)
    if failed and strict:
        first, *others = failed
        more = f", nor have {len(others)} more" if others else ""
        raise NoAlignmentError(
            f"sample {first} has no alignment{more}: {_why_no_path(problem, first)}. "
            "With strict=False such a sample gets blanks and scores of -inf"
        )
    return alignment.labels, alignment.scores


class ForcedAlignOp(Op):
    sizes = (dict(B=2, T=9, V=6, L=3),)

    def example(self, make: Maker, *sizes: int) -> Arguments:
        batch, time, classes, _ = sizes
        logits = make.normal(batch, time, classes)
        return dict(log_probs=logits, **example_labels(make, *sizes), from_logits=True)


add_to_table(ForcedAlignOp(forced_align))  # torch has no aligner to be its plain equivalent


def _as_problem(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths | None,
    target_lengths: Lengths | None,
    blank: int,
    from_logits: bool,
    wildcard: int | None,
) -> AlignProblem:
    rows = _values("log_probs", checks.require_floats("log_probs", log_probs))
    targets = _values("targets", checks.require_tensor("targets", targets))
    if rows.dim() != 3:
        hint = ": for one sample, pass log_probs[None]" if rows.dim() == 2 else ""
        raise ValueError(f"log_probs must have shape (B, T, V), not {tuple(rows.shape)}{hint}")
    batch, time, classes = rows.shape
    blank = checks.as_integer("blank", blank)
    if targets.dim() != 2 or len(targets) != batch:
        raise ValueError(
            f"targets must have shape ({batch}, L) for log_probs of shape (B, T, V) = "
            f"{tuple(rows.shape)}, not {tuple(targets.shape)}"
        )
    room = targets.shape[1]
    _check_limit("log_probs", time, "frames", MAX_FRAMES)
    _check_limit("log_probs", classes, "classes", MAX_CLASSES)
    _check_limit("targets", room, "labels", MAX_LABELS)
    if not 0 <= blank < classes:
        raise ValueError(f"blank is {blank}, but log_probs has {classes} classes")
    if wildcard is not None:
        wildcard = _as_wildcard(wildcard, blank)
    device = rows.device
    if is_capturing(device):
        raise RuntimeError("forced_align waits for its results, so a CUDA graph cannot capture it")

    # An empty list makes a tensor of floats.
    targets = checks.as_int64("targets", targets, "class indices") if room else targets.long()
    input_lengths = _as_lengths("input_lengths", input_lengths, rows, default=time)
    target_lengths = _as_lengths("target_lengths", target_lengths, rows, default=room)
    longest = min(room, time)
    if target_lengths.is_cpu:
        longest = min(longest, max([0, *target_lengths.tolist()]))
    return AlignProblem(
        x=rows,
        targets=to_device("targets", targets, device),
        input_lengths=to_device("input_lengths", input_lengths, device),
        target_lengths=to_device("target_lengths", target_lengths, device),
        blank=blank,
        longest=longest,
        from_logits=from_logits,
        wildcard=wildcard,
    )


def _check_limit(name: str, count: int, unit: str, limit: int) -> None:
    if count > limit:
        raise ValueError(f"{name} has {count} {unit}, above the limit of {limit}")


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


def _as_lengths(name: str, value: Lengths | None, rows: Tensor, default: int) -> Tensor:
    batch = len(rows)
    if value is None:
        return rows.new_full((batch,), default, dtype=torch.int64)
    lengths = checks.as_lengths(name, value)
    if lengths.numel() != batch:
        raise ValueError(
            f"{name} has {lengths.numel()} entries, but log_probs has a batch of {batch}"
        )
    return lengths.reshape(batch)


def _check_values(problem: AlignProblem) -> None:
    """Raises for what is a mistake in the call, and not a property of a recording."""
    _, time, classes = problem.x.shape
    room = problem.targets.shape[1]
    check_lengths("input_lengths", problem.input_lengths.tolist(), time, "the frames of log_probs")
    check_lengths("target_lengths", problem.target_lengths.tolist(), room, "the width of targets")
    is_bad = problem.is_bad(problem.targets)
    is_bad &= torch.arange(room, device=is_bad.device) < problem.target_lengths[:, None]
    if not is_bad.any():
        return
    sample, position = is_bad.nonzero()[0].tolist()
    label = int(problem.targets[sample, position])
    if label == problem.blank:
        reason = "that is the blank (padded targets need target_lengths)"
    else:
        reason = f"log_probs has classes 0 to {classes - 1}"
    raise ValueError(
        f"targets has label {label} in sample {sample} at position {position}, but {reason}"
    )


def _why_no_path(problem: AlignProblem, sample: int) -> str:
    frames = problem.x[sample, : int(problem.input_lengths[sample])]
    target = problem.targets[sample, : int(problem.target_lengths[sample])]
    repeats = int((target[1:] == target[:-1]).sum())
    needed = len(target) + repeats
    if needed > len(frames):
        note = ", with a blank between equal neighbours" if repeats else ""
        return f"it has {len(frames)} frames, but its {len(target)} labels need {needed}{note}"
    maxima = frames.amax(1)
    is_spoilt = ~(maxima < inf)
    if is_spoilt.any():
        frame = int(is_spoilt.nonzero()[0])
        return f"its log_probs have {'NaN' if maxima[frame].isnan() else '+inf'} in frame {frame}"
    return "every path through its labels has a log-probability of -inf"
