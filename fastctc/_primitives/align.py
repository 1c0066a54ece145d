"""The alignment primitive: the best path through CTC's lattice, by Viterbi's recursion.

Every backend adds a path's scores in float64, from the first frame to the last, so all of them
compare the same numbers and find the same path. Of equal predecessors the one furthest along the
target is taken, and so is the final blank where it ties with the last label.

Among logits, the wildcard scores each frame's log-sum-exp, or 0 if that is -inf. Only that number
is rounded differently by each backend.
"""

from math import inf, isqrt
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._primitives import frame_runs, widen


class AlignProblem(NamedTuple):
    """Shapes have been checked, values not."""

    x: Tensor
    targets: Tensor  # int64 (B, S)
    input_lengths: Tensor  # int64 (B,)
    target_lengths: Tensor  # int64 (B,)
    blank: int
    longest: int  # no target that can be aligned is longer; at most S
    from_logits: bool  # which changes the scores, and only with a wildcard the path
    wildcard: int | None = None  # a label of probability 1, which is not the blank

    def is_wildcard(self, labels: Tensor) -> Tensor:
        if self.wildcard is None:
            return torch.zeros_like(labels, dtype=torch.bool)
        return labels == self.wildcard

    def is_bad(self, labels: Tensor) -> Tensor:
        """Which of them may not be in a target."""
        is_class = (labels >= 0) & (labels < self.x.shape[2]) & (labels != self.blank)
        return ~(is_class | self.is_wildcard(labels))


class Alignment(NamedTuple):
    """Frames that do not count get the blank and 0."""

    labels: Tensor  # int64 (B, T)
    scores: Tensor  # real (B, T)
    # bool (B,). False for a bad length or label, for NaN or +inf in a frame that counts, and where
    # no path has a score above -inf. That sample's frames get the blank and -inf.
    found: Tensor


def align(problem: AlignProblem, out: Alignment) -> None:
    out.labels.fill_(problem.blank)
    out.scores.zero_()
    out.found.zero_()
    lengths = zip(problem.input_lengths.tolist(), problem.target_lengths.tolist(), strict=True)
    for sample, (frames, size) in enumerate(lengths):
        x = problem.x[sample, : max(frames, 0)]
        target = problem.targets[sample, :size]
        out.scores[sample, : len(x)] = -inf
        if frames != len(x) or not 0 <= size <= problem.longest:
            continue
        if not (x < inf).all() or problem.is_bad(target).any():
            continue
        path = _best_path(problem, x, target)
        if path is None:
            continue
        out.found[sample] = True
        out.labels[sample, :frames] = path
        _score_path(problem, x, path, out.scores[sample, :frames])


def _score_path(problem: AlignProblem, x: Tensor, path: Tensor, scores: Tensor) -> None:
    is_wildcard = problem.is_wildcard(path)
    classes = path.masked_fill(is_wildcard, 0)
    for run in frame_runs(x[None]):
        log_probs = widen(x[run]).log_softmax(-1) if problem.from_logits else x[run]
        on_path = log_probs.gather(1, classes[run, None])[:, 0]
        scores[run] = on_path.masked_fill(is_wildcard[run], 0)


def _best_path(problem: AlignProblem, x: Tensor, target: Tensor) -> Tensor | None:
    """The states are the labels, with a blank before, between and after them. Only every √T-th
    frame's are kept, and the others are computed again on the way back."""
    labels = target.new_full((2 * len(target) + 1,), problem.blank)
    labels[1::2] = target
    no_skip = labels == F.pad(labels, (2, 0), value=problem.blank)[:-2]
    is_wildcard = problem.is_wildcard(labels)
    classes = labels.masked_fill(is_wildcard, 0)

    def emissions(row: Tensor) -> Tensor:
        if problem.wildcard is None:
            return row[classes]
        certainty = widen(row).logsumexp(0).nan_to_num(neginf=0) if problem.from_logits else 0
        return widen(row[classes]).where(~is_wildcard, certainty)

    def step(best: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
        """The next scores, and by how many states the path to each has moved."""
        padded = F.pad(best, (2, 0), value=-inf)
        near = padded[1:-1]
        far = padded[:-2].masked_fill(no_skip, -inf)
        either = torch.maximum(best, near)
        moves = (near > best).byte().masked_fill(far > either, 2)
        return torch.maximum(either, far) + emissions(row), moves

    best = widen(x.new_full(classes.shape, -inf))
    best[0] = 0
    checkpoints = []
    for piece in x.split(isqrt(8 * len(x)) + 1):
        checkpoints.append((best, piece))
        for row in piece:
            best, _ = step(best, row)
    if best[-2:].max() == -inf:
        return None

    ends_in_label = best[-2:].max() > best[-1]
    state = len(best) - 1 - int(ends_in_label)
    states = []
    for best, piece in reversed(checkpoints):
        moves_by_frame = []
        for row in piece:
            best, moves = step(best, row)
            moves_by_frame.append(moves)
        for moves in reversed(moves_by_frame):
            states.append(state)
            state -= int(moves[state])
    return labels[states[::-1]]
