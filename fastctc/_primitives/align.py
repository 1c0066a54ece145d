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


def align(p: AlignProblem, out: Alignment) -> None:
    out.labels.fill_(p.blank)
    out.scores.zero_()
    out.found.zero_()
    lengths = zip(p.input_lengths.tolist(), p.target_lengths.tolist(), strict=True)
    for b, (frames, size) in enumerate(lengths):
        x, target = p.x[b, : max(frames, 0)], p.targets[b, :size]
        out.scores[b, : len(x)] = -inf
        if frames != len(x) or not 0 <= size <= p.longest or not (x < inf).all():
            continue
        if p.is_bad(target).any():
            continue
        if (path := _best_path(p, x, target)) is None:
            continue
        out.found[b], out.labels[b, :frames] = True, path
        wild = p.is_wildcard(path)
        classes = path.masked_fill(wild, 0)
        for t in frame_runs(x[None]):
            rows = widen(x[t]).log_softmax(-1) if p.from_logits else x[t]
            scores = rows.gather(1, classes[t, None])[:, 0]
            out.scores[b, :frames][t] = scores.masked_fill(wild[t], 0)


def _best_path(p: AlignProblem, x: Tensor, target: Tensor) -> Tensor | None:
    """The states are the labels, with a blank before, between and after them. Only every √T-th
    frame's are kept, and the others are computed again on the way back."""
    labels = target.new_full((2 * len(target) + 1,), p.blank)
    labels[1::2] = target
    no_skip = labels == F.pad(labels, (2, 0), value=p.blank)[:-2]
    wild = p.is_wildcard(labels)
    classes = labels.masked_fill(wild, 0)

    def emissions(row: Tensor) -> Tensor:
        if p.wildcard is None:
            return row[classes]
        certainty = widen(row).logsumexp(0).nan_to_num(neginf=0) if p.from_logits else 0
        return widen(row[classes]).where(~wild, certainty)

    def step(best: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
        """The next scores, and by how many states the path to each has moved."""
        padded = F.pad(best, (2, 0), value=-inf)
        near, far = padded[1:-1], padded[:-2].masked_fill(no_skip, -inf)
        either = torch.maximum(best, near)
        moves = (near > best).byte().masked_fill(far > either, 2)
        return torch.maximum(either, far) + emissions(row), moves

    best = widen(x.new_full(classes.shape, -inf))
    best[0], checkpoints = 0, []
    for piece in x.split(isqrt(8 * len(x)) + 1):
        checkpoints.append((best, piece))
        for row in piece:
            best = step(best, row)[0]
    if best[-2:].max() == -inf:
        return None
    state, states = len(best) - 1 - int(best[-2:].max() > best[-1]), []
    for best, piece in reversed(checkpoints):
        moved = []
        for row in piece:
            best, moves = step(best, row)
            moved.append(moves)
        for moves in reversed(moved):
            states.append(state)
            state -= int(moves[state])
    return labels[states[::-1]]
