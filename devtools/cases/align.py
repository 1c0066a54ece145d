"""Inputs, float64 oracles and the peer of forced alignment, for the tests and the benchmarks."""

import importlib.util
import itertools
from math import inf
from pathlib import Path

import numpy
import torch


def random_case(batch, time, width, size, *, blank=0, dtype=torch.float32, seed=0):
    """Log-probabilities that have nothing to do with their targets."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(batch, time, width, generator=generator).log_softmax(-1).to(dtype)
    return x, (torch.randint(1, width, (batch, size), generator=generator) + blank) % width


def spoken_case(time, width, size, *, seed=0):
    """One sample from a confident model, and the path that it spells."""
    x, targets = random_case(1, time, width, size, seed=seed)
    places = torch.randperm(time // 2, generator=torch.Generator().manual_seed(seed))[:size]
    path = torch.zeros(time, dtype=torch.int64).index_put_((2 * places.sort()[0],), targets[0])
    x[0, torch.arange(time), path] += 14
    return x.log_softmax(-1), targets, path


def collapse(path, blank=0):
    return [label for label, _ in itertools.groupby(path) if label != blank]


def best_score(x, target, blank=0):
    """Of a `(T, V)` sample in float64, by the recursion alone."""
    x, target = x.double().cpu().numpy(), target.cpu().numpy()
    blanks, labels = numpy.full((2, len(target) + 1), -inf)  # labels[0] is before the first
    blanks[0], barred = 0, numpy.where(numpy.diff(target, prepend=-1) == 0, -inf, 0)
    for row in x:
        entering = numpy.maximum(blanks[:-1], labels[:-1] + barred)
        blanks = numpy.maximum(blanks, labels) + row[blank]
        labels[1:] = numpy.maximum(labels[1:], entering) + row[target]
    return max(blanks[-1], labels[-1])


def assert_best(result, x, targets, frames=None, sizes=None, blank=0):
    """Each path spells its target and has float64's best score, and the padding is as promised."""
    labels, scores = (part.cpu() for part in result)
    assert labels.shape == scores.shape == x.shape[:2]
    for b, rows in enumerate(x.cpu()):
        end = len(rows) if frames is None else frames[b]
        target, path = targets[b, : None if sizes is None else sizes[b]], labels[b, :end]
        assert collapse(path.tolist(), blank) == target.tolist()
        assert torch.equal(scores[b, :end], rows[:end].gather(1, path[:, None])[:, 0].to(scores))
        best = best_score(rows[:end], target, blank)
        assert abs(scores[b].double().sum() - best) <= 1e-12 * max(abs(best), 1)
        assert (labels[b, end:] == blank).all()
        assert (scores[b, end:] == 0).all()


def load_peer():
    """ctc-forced-aligner's function for one sample, or None. Its package imports much that its
    aligner does not need, so only that file is loaded. Too few frames abort the process."""
    if (package := importlib.util.find_spec("ctc_forced_aligner")) is None:
        return None
    file = Path(package.origin).with_name("ctc_aligner.py")
    spec = importlib.util.spec_from_file_location("peer", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))

    def align(x, targets):
        labels, scores = module.align_sequences(x.numpy(), targets.numpy(), 0)
        return torch.from_numpy(labels), torch.from_numpy(scores)[None]

    return align
