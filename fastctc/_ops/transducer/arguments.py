"""The arguments that the two transducer losses share, and the checks of their types and shapes."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from torch import Tensor

from fastctc._core import checks
from fastctc._core.examples import Maker
from fastctc._core.op import Arguments
from fastctc._ops.ctc.labels import Lengths, Names, as_labels
from fastctc._primitives.cells import MAX_DURATIONS
from fastctc._primitives.lattice import CtcLabels
from fastctc._primitives.transducer import ArcOptions

Durations: TypeAlias = Sequence[int] | None


class LossOptions(NamedTuple):
    blank: int  # as it was given, so that a traced program may have any number of classes
    durations: str  # such as "0 1 2", because an op's schema has no tuples
    sigma: float
    fastemit_lambda: float
    delay_penalty: float
    reduction: str
    zero_infinity: bool

    def duration_count(self) -> int:
        return len(_parsed(self.durations))

    def blank_among(self, classes: int) -> int:
        """Counted from the first class."""
        return self.blank if self.blank >= 0 else self.blank + classes - self.duration_count()

    def arcs(self, classes: int, from_logits: bool) -> ArcOptions:
        return ArcOptions(
            blank=self.blank_among(classes),
            durations=_parsed(self.durations),
            from_logits=from_logits,
            sigma=self.sigma,
            delay_penalty=self.delay_penalty,
            fastemit_lambda=self.fastemit_lambda,
        )


def as_transducer_labels(
    like: Tensor,
    shape: tuple[int, int, int, int],
    names: Names,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    *,
    blank: int,
    reduction: str,
    durations: Durations,
    sigma: float,
    fastemit_lambda: float,
    delay_penalty: float,
    zero_infinity: bool,
    sample_weight: Tensor | None,
    normalizer: Tensor | float | None,
) -> tuple[CtcLabels, LossOptions]:
    """For logits of `shape`, which is `(B, T, U + 1, V)`, and of the dtype of `like`."""
    batch, time, _, classes = shape
    frames_of_durations = as_durations(durations)
    tokens = classes - len(frames_of_durations)
    blank = checks.as_integer("blank", blank)
    if not -tokens <= blank < tokens:
        besides = f", of which {classes - tokens} are durations" if frames_of_durations else ""
        raise ValueError(f"blank is {blank}, but {names.classes} has {classes} classes{besides}")
    targets_shape = checks.require_tensor("targets", targets).shape
    if len(targets_shape) != 2 or targets_shape[0] != batch:
        raise ValueError(f"targets must have shape ({batch}, U), not {tuple(targets_shape)}")
    fastemit_lambda = checks.as_number("fastemit_lambda", fastemit_lambda)
    if fastemit_lambda < 0:
        raise ValueError(f"fastemit_lambda must not be negative, but is {fastemit_lambda}")

    labels, checked = as_labels(
        like,
        (batch, time, tokens),
        names,
        checks.as_int64("targets", targets, "class indices"),
        input_lengths,
        target_lengths,
        0,  # the blank, which has been checked above
        reduction,
        zero_infinity,
        sample_weight,
        normalizer,
    )
    options = LossOptions(
        blank=blank,
        durations=" ".join([str(duration) for duration in frames_of_durations]),
        sigma=checks.as_number("sigma", sigma),
        fastemit_lambda=fastemit_lambda,
        delay_penalty=checks.as_number("delay_penalty", delay_penalty),
        reduction=checked.reduction,
        zero_infinity=checked.zero_infinity,
    )
    return labels, options


def as_durations(durations: object) -> tuple[int, ...]:
    """None, and an empty sequence, mean RNN-T."""
    if durations is None:
        return ()
    if not isinstance(durations, Sequence) or isinstance(durations, str):
        raise TypeError(f"durations must be a sequence of integers, not {durations!r}")
    integers = [checks.as_integer("each of durations", entry) for entry in durations]
    # `index` turns a number that torch.compile has made symbolic back into a constant.
    found = tuple([operator.index(integer) for integer in integers])
    if not found:
        return found
    if len(found) > MAX_DURATIONS:
        raise ValueError(f"there are {len(found)} durations, above the limit of {MAX_DURATIONS}")
    if min(found) < 0 or max(found) > checks.MAX_FRAMES:
        raise ValueError(f"durations must be between 0 and {checks.MAX_FRAMES}, not {found}")
    if len(set(found)) < len(found):
        raise ValueError(f"durations must be distinct, not {found}")
    if max(found) == 0:
        raise ValueError("durations must have one above 0, which a blank can take")
    return found


def example_labels(make: Maker, batch: int, tokens: int, longest: int, durations: int) -> Arguments:
    """The labels are among the first half of the tokens, which leaves room for more durations."""
    labels: Arguments = dict(
        targets=make.labels(max(tokens // 2, 2), batch, longest),
        target_lengths=make.lengths(batch, longest),
    )
    if durations:
        labels["durations"] = tuple(range(durations)) if durations > 1 else (1,)
    return labels


@functools.lru_cache(64)
def _parsed(durations: str) -> tuple[int, ...]:
    return tuple(map(int, durations.split()))
