"""Shallow models with large heads, patched beside stock. Patched must be faster and smaller."""

from collections.abc import Callable

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from benchmarks.record import Record
from benchmarks.whole_models import DEVICE, Subject, race_model
from devtools.cases.models import language_model, owsm_batch, owsm_model, text_batch


def causal_lm() -> Subject:
    """Two layers of Qwen2.5-0.5B's sizes, with its whole tied vocabulary, on 512 tokens."""
    pytest.importorskip("transformers")
    sizes = dict(vocab_size=151_936, hidden_size=896, intermediate_size=4_864, num_hidden_layers=2)
    heads = dict(num_attention_heads=14, head_dim=64, initializer_range=0.02)
    batch = text_batch(1, 512, 151_936)
    model = language_model("qwen3", **sizes, **heads)
    return Subject(model.to(DEVICE), batch | dict(labels=batch["input_ids"]))


def owsm() -> Subject:
    """OWSM-CTC's width and vocabulary, with two of its layers, one of them self-conditioned."""
    pytest.importorskip("espnet2.s2t.espnet_ctc_model")
    model = owsm_model(50_002, 1_024, layers=2, heads=[1])
    return Subject(model.to(DEVICE), owsm_batch((3_000, 3_000), 100, 50_002, ragged=False))


@pytest.mark.parametrize("build", [causal_lm, owsm])
def test_step(benchmark: BenchmarkFixture, report: Record, build: Callable[[], Subject]) -> None:
    seconds, peaks = race_model(benchmark, report, build, (1, None))
    if report.strict:  # a tie would meet those targets
        assert seconds["patched"] < seconds["stock"]
        assert peaks["patched"] < peaks["stock"]
