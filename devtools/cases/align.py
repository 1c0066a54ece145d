"""Inputs, float64 oracles and the peer of forced alignment, for the tests and the benchmarks."""

import importlib.util
from collections.abc import Callable, Iterable, Sequence
from math import inf
from pathlib import Path

import numpy
import torch
from torch import Tensor

from devtools.cases.ctc import collapse
from devtools.modules import load_file


def random_case(
    batch: int,
    time: int,
    width: int,
    size: int,
    *,
    blank: int = 0,
    dtype: torch.dtype = torch.float32,
    seed: int = 0,
) -> tuple[Tensor, Tensor]:
    """Log-probabilities, and targets that have nothing to do with them."""
    generator = torch.Generator().manual_seed(seed)
    log_probs = torch.randn(batch, time, width, generator=generator).log_softmax(-1).to(dtype)
    labels = torch.randint(1, width, (batch, size), generator=generator)
    return log_probs, (labels + blank) % width


def spoken_case(
    time: int, width: int, size: int, *, seed: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """One sample from a confident model, its targets, and the path that it spells."""
    logits, targets = random_case(1, time, width, size, seed=seed)
    generator = torch.Generator().manual_seed(seed)
    places = torch.randperm(time // 2, generator=generator)[:size].sort().values
    path = torch.zeros(time, dtype=torch.int64)
    path[2 * places] = targets[0]
    logits[0, torch.arange(time), path] += 14
    return logits.log_softmax(-1), targets, path


def best_score(x: Tensor, target: Tensor, blank: int = 0) -> float:
    """The best path's score for a `(T, V)` sample, in float64 and by the recursion alone."""
    labels = target.cpu().numpy()
    # Entry i is for the paths that have spelled i labels.
    on_blank = numpy.full(len(labels) + 1, -inf)
    on_label = numpy.full(len(labels) + 1, -inf)
    on_blank[0] = 0
    # A label that repeats the one before it can be entered only from a blank.
    barred = numpy.where(numpy.diff(labels, prepend=-1) == 0, -inf, 0)
    for frame in x.double().cpu().numpy():
        entering = numpy.maximum(on_blank[:-1], on_label[:-1] + barred)
        on_blank = numpy.maximum(on_blank, on_label) + frame[blank]
        on_label[1:] = numpy.maximum(on_label[1:], entering) + frame[labels]
    return float(max(on_blank[-1], on_label[-1]))


def assert_best(
    result: Iterable[Tensor],
    x: Tensor,
    targets: Tensor,
    frames: Tensor | Sequence[int] | None = None,
    sizes: Tensor | Sequence[int] | None = None,
    blank: int = 0,
) -> None:
    """Each path spells its target and has float64's best score, and the padding is as promised."""
    labels, scores = (part.cpu() for part in result)
    assert labels.shape == scores.shape == x.shape[:2]
    for sample, rows in enumerate(x.cpu()):
        end = len(rows) if frames is None else frames[sample]
        target = targets[sample] if sizes is None else targets[sample, : sizes[sample]]
        path = labels[sample, :end]
        assert collapse(path.tolist(), blank) == target.tolist()
        along_path = rows[:end].gather(1, path[:, None])[:, 0]
        assert torch.equal(scores[sample, :end], along_path.to(scores))
        best = best_score(rows[:end], target, blank)
        assert abs(scores[sample].double().sum() - best) <= 1e-12 * max(abs(best), 1)
        assert (labels[sample, end:] == blank).all()
        assert (scores[sample, end:] == 0).all()


def load_peer() -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None:
    """ctc-forced-aligner's function for one sample, if it is installed.

    Its package imports much that its aligner does not need, so only that file is loaded. Too few
    frames abort the process.
    """
    package = importlib.util.find_spec("ctc_forced_aligner")
    if package is None:
        return None
    assert package.origin is not None
    module = load_file("peer", Path(package.origin).with_name("ctc_aligner.py"))

    def align(x: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        labels, scores = module.align_sequences(x.numpy(), targets.numpy(), 0)
        return torch.from_numpy(labels), torch.from_numpy(scores)[None]

    return align
