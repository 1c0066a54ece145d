"""No call may be slower than eager: every op, and `patch`, at sizes that nobody has tuned to."""

import itertools
import random
import statistics
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pytest
import torch
from torch import Tensor, nn

import fastctc
from benchmarks.contenders import Step
from benchmarks.draws import FAMILIES, Draw, draws, log_uniform
from benchmarks.measure import race
from benchmarks.record import Record, Target
from benchmarks.whole_models import DEVICE
from devtools.cases.models import language_model, text_batch

_CALLS_OF_AN_OP = 12
_MODELS = 8
_SHORTEST_CALL = 0.5e-3  # seconds of eager, below which Python decides the ratio
_SHORTEST_STEP = 60e-3  # the same for a patched model
_LEAST_RATIO = 0.95
_OVER_FOUR_PRODUCTS = 1.15
_LISTED = 10


class Timed(NamedTuple):
    ratio: float  # eager's time over ours
    eager_seconds: float
    label: str
    is_excused: bool  # whether it is close enough to its four products instead


def timed(draw: Draw, budget: float) -> Timed:
    steps = {"ours": draw.ours, "eager": draw.eager}
    if draw.four_products is not None:
        steps["products"] = draw.four_products
    for step in steps.values():
        step()
    times = race(steps, DEVICE, budget=budget)
    seconds = {name: statistics.median(found) for name, found in times.items()}
    is_excused = seconds["ours"] <= _OVER_FOUR_PRODUCTS * seconds.get("products", 0)
    return Timed(seconds["eager"] / seconds["ours"], seconds["eager"], draw.label, is_excused)


def judge(report: Record, seed: int, drawn: Iterable[Draw], shortest: float) -> None:
    """A quick look at each call finds those that are close. They get a longer race."""
    counted = []
    for draw in drawn:
        found = timed(draw, budget=0)
        if found.ratio < 1.5 and found.eager_seconds > shortest / 2:
            found = timed(draw, budget=0.5)
        if found.eager_seconds > shortest and not (found.is_excused and found.ratio < 1):
            counted.append(found)
    counted.sort()
    ratios = [found.ratio for found in counted]
    report.judge(
        Target("worst speed-up over eager", ratios[0], _LEAST_RATIO),
        Target("median speed-up", statistics.median(ratios)),
    )
    slower = sum(ratio < _LEAST_RATIO for ratio in ratios)
    report(f"With seed {seed}, {len(ratios)} calls count, of which {slower} miss. The worst are:")
    for found in counted[:_LISTED]:
        report(f"{found.ratio:.2f} at {1e3 * found.eager_seconds:.3g} ms of eager, {found.label}")


@pytest.fixture
def seed(pytestconfig: pytest.Config) -> int:
    given: int | None = pytestconfig.option.wide_seed
    return random.SystemRandom().randrange(10**6) if given is None else given


def test_ops(report: Record, seed: int) -> None:
    report.title = "wide ops"
    of_each = (itertools.islice(draws(name, seed, DEVICE), _CALLS_OF_AN_OP) for name in FAMILIES)
    judge(report, seed, itertools.chain.from_iterable(of_each), _SHORTEST_CALL)


def test_patch(report: Record, seed: int) -> None:
    pytest.importorskip("transformers")
    report.title = "wide patch"
    judge(report, seed, itertools.islice(_language_models(seed), _MODELS), _SHORTEST_STEP)


def _with_accuracy(outputs: Any) -> Tensor:
    outputs.logits.argmax(-1)
    loss: Tensor = outputs.loss
    return loss


_USES = {
    "the loss": lambda outputs: outputs.loss,
    "an accuracy too": _with_accuracy,
    "a second loss too": lambda outputs: outputs.loss + outputs.logits.square().mean(),
}


def _language_models(seed: int) -> Iterator[Draw]:
    generator = random.Random(seed)
    while True:
        tokens = log_uniform(generator, 128, 4_096)
        width = 64 * log_uniform(generator, 1, 12)
        classes = log_uniform(generator, 256, 64_000)
        if not 2e9 < tokens * width * (classes + 16 * width) < 2e10 or tokens * classes > 1 << 25:
            continue
        use = generator.choice(list(_USES))
        sizes = dict(vocab_size=classes, hidden_size=width, intermediate_size=4 * width)
        stock = language_model("llama", **sizes, initializer_range=0.02).to(DEVICE)
        patched = language_model("llama", **sizes, initializer_range=0.02).to(DEVICE)
        fastctc.patch(patched)
        ids = text_batch(tokens // 64, 64, classes)["input_ids"].to(DEVICE)
        ours = _training_step(patched, ids, use)
        for _ in range(3):  # after which a head has learned how its logits are used
            ours()
        label = f"a one-layer Llama: {ids.numel():,} tokens, D {width}, V {classes:,}, {use}"
        yield Draw(label, ours, _training_step(stock, ids, use))


def _training_step(model: nn.Module, ids: Tensor, use: str) -> Step:
    def step() -> None:
        loss = _USES[use](model(input_ids=ids, labels=ids))
        torch.autograd.backward(loss)
        model.zero_grad()

    return step
