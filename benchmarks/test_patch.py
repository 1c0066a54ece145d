"""Whole models, patched beside stock. Patched must be faster and smaller."""

import copy
from collections.abc import Callable
from typing import TypeAlias

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor, nn

import fastctc
from benchmarks.contenders import Step
from benchmarks.measure import Figures, compare
from benchmarks.record import Record, Target
from devtools.cases.models import (
    Settings,
    assert_same_step,
    language_model,
    owsm_batch,
    owsm_model,
    step,
    text_batch,
)
from devtools.cases.transducer_models import NO_DROPOUT, transducer, transducer_batch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
Built: TypeAlias = tuple[nn.Module, dict[str, Tensor]]  # a model and its batch


def causal_lm() -> Built:
    """Two layers of Qwen2.5-0.5B's sizes, with its whole tied vocabulary, on 512 tokens."""
    pytest.importorskip("transformers")
    sizes = dict(vocab_size=151_936, hidden_size=896, intermediate_size=4_864, num_hidden_layers=2)
    heads = dict(num_attention_heads=14, head_dim=64, initializer_range=0.02)
    batch = text_batch(1, 512, 151_936)
    return language_model("qwen3", **sizes, **heads), batch | dict(labels=batch["input_ids"])


def owsm() -> Built:
    """OWSM-CTC's width and vocabulary, with two of its layers, one of them self-conditioned."""
    pytest.importorskip("espnet2.s2t.espnet_ctc_model")
    model = owsm_model(50_002, 1_024, layers=2, heads=[1])
    return model, owsm_batch((3_000, 3_000), 100, 50_002, ragged=False)


def parakeet_tdt() -> Built:
    """19 M parameters, untrained, with Parakeet's joiner: B 2, T 200, U 50, H 640, V 8,198."""
    pytest.importorskip("transformers.models.parakeet")
    encoder: Settings = dict(
        hidden_size=256, num_hidden_layers=2, num_attention_heads=4, intermediate_size=1_024
    )
    model = transducer("tdt", 8_193, encoder, decoder_hidden_size=640)
    return model, transducer_batch((200, 200), (50, 50), 8_193, bins=80)


def parakeet_ctc() -> Built:
    """Eight layers of width 256, without dropout, on two clips of 1,600 frames."""
    transformers = pytest.importorskip("transformers")
    encoder: Settings = dict(
        hidden_size=256, num_hidden_layers=8, num_attention_heads=4, intermediate_size=1_024
    )
    torch.manual_seed(0)
    config = transformers.ParakeetCTCConfig(encoder_config=encoder | NO_DROPOUT)
    batch = transducer_batch((200, 200), (50, 50), config.vocab_size, bins=80)
    del batch["decoder_input_ids"]
    return transformers.ParakeetForCTC(config).train(), batch


# What each must reach and what it aims at, if more than 1.
SPEED_UPS = {parakeet_ctc: (1.5, 2.0), parakeet_tdt: (1.5, 2.0)}


@pytest.mark.parametrize("build", [causal_lm, owsm, parakeet_ctc, parakeet_tdt])
def test_step(benchmark: BenchmarkFixture, report: Record, build: Callable[[], Built]) -> None:
    stock, batch = build()
    stock = stock.to(DEVICE)
    batch = {name: value.to(DEVICE) for name, value in batch.items()}
    patched = copy.deepcopy(stock)
    fastctc.patch(patched)
    assert_same_step(step(patched, batch), step(stock, batch), 5e-3)  # stock's own error shows

    def stepper(model: nn.Module) -> Step:
        def run() -> None:
            step(model, batch)
            model.zero_grad()

        model.zero_grad()
        return run

    def verdict(seconds: Figures) -> list[Target]:
        bounds = SPEED_UPS.get(build, (1,))
        return [Target("speed-up over stock", seconds["stock"] / seconds["patched"], *bounds)]

    steps = {"patched": stepper(patched), "stock": stepper(stock)}
    seconds, peaks = compare(benchmark, report, f"patch {build.__name__}", steps, DEVICE, verdict)
    report.judge(Target("memory / stock's", peaks["patched"] / peaks["stock"], 1, at_most=True))
    # A tie would meet those targets.
    assert seconds["patched"] < seconds["stock"]
    assert peaks["patched"] < peaks["stock"]
