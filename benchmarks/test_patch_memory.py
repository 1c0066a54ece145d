"""Peak memory through `patch`, where a head would otherwise bring its full logits back."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor, nn

import fastctc
from benchmarks.contenders import Step
from benchmarks.measure import MIB, Figures, compare, peak_bytes
from benchmarks.record import Record, Target
from devtools.cases.models import (
    StepResult,
    assert_same_step,
    language_model,
    other_model,
    step,
    text_batch,
    with_lora,
)

transformers = pytest.importorskip("transformers")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def peaks(report: Record, steps: Mapping[str, Step]) -> dict[str, int]:
    found = {name: peak_bytes(run, DEVICE) for name, run in steps.items()}
    report("; ".join(f"{name}: {size / MIB:,.0f} MiB" for name, size in found.items()))
    return found


def test_trainer(report: Record, tmp_path: Path) -> None:
    """A step of transformers' Trainer on 4,096 tokens, with D 128 and V 32,000."""
    report.title = "patch-memory causal_lm"
    batch = text_batch(32, 128, 32_000)
    batch = dict.fromkeys(batch, batch["input_ids"].to(DEVICE))
    cases = ("LoRA on the head", "label smoothing", "evaluation")

    def trainer_step(case: str, patched: bool) -> Step:
        model = language_model(vocab_size=32_000, hidden_size=128, initializer_range=0.02)
        model = (with_lora(model, "lora") if "LoRA" in case else model).to(DEVICE)
        settings = dict(report_to=[], use_cpu=DEVICE.type == "cpu")
        settings["label_smoothing_factor"] = 0.1 if "smoothing" in case else 0.0
        trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **settings))
        trainer.create_optimizer()
        trainer.current_gradient_accumulation_steps = 1

        def evaluate() -> object:
            return trainer.prediction_step(model.eval(), batch, prediction_loss_only=True)[0]

        def train() -> None:
            trainer.training_step(model, dict(batch))
            model.zero_grad()

        def gradients() -> StepResult:
            return step(model, batch, lambda **given: [trainer.compute_loss(model, given)])

        if patched and "evaluation" in case:
            stock_loss = evaluate()
            fastctc.patch(trainer)
            torch.testing.assert_close(evaluate(), stock_loss, rtol=1e-4, atol=0)
        elif patched:
            stock_step = gradients()
            fastctc.patch(trainer)
            assert_same_step(gradients(), stock_step, 5e-3)
        model.zero_grad()
        return evaluate if "evaluation" in case else train

    steps = {
        f"{side}{case}": trainer_step(case, side == "patched")
        for case in ("", *(f", {case}" for case in cases))
        for side in ("stock", "patched")
    }
    found = peaks(report, steps)
    ratios = {case: found[f"patched, {case}"] / found["patched"] for case in cases}
    report.judge(
        *(Target(f"memory, {case} / training", ratios[case], 1.5, at_most=True) for case in cases)
    )


def test_best_classes(benchmark: BenchmarkFixture, report: Record, tmp_path: Path) -> None:
    """`Trainer.evaluate` on two batches of 1,504 tokens, with D 256 and V 50,002."""
    ids = text_batch(8, 376, 50_002)["input_ids"]
    rows = [dict(input_ids=row, labels=row) for row in ids]
    with_argmax = dict(
        compute_metrics=lambda _: {}, preprocess_logits_for_metrics=lambda z, _: z.argmax(-1)
    )

    def evaluation(patched: bool, **metrics: object) -> Step:
        model = language_model(vocab_size=50_002, hidden_size=256, initializer_range=0.02)
        settings = dict(report_to=[], use_cpu=DEVICE.type == "cpu", disable_tqdm=True)
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_eval_batch_size=4, **settings
        )
        trainer = transformers.Trainer(model, arguments, **metrics)
        if patched:
            fastctc.patch(trainer)
        return lambda: trainer.evaluate(rows)

    def verdict(seconds: Figures) -> list[Target]:
        return [Target("speed-up over stock", seconds["stock"] / seconds["patched"], 0.95)]

    steps = {
        "patched": evaluation(True, **with_argmax),
        "stock": evaluation(False, **with_argmax),
        "patched, only the loss": evaluation(True),
    }
    _, found = compare(benchmark, report, "patch-memory argmax", steps, DEVICE, verdict)
    ratio = found["patched"] / found["patched, only the loss"]
    report.judge(Target("memory / that of only the loss", ratio, 1.5, 1, at_most=True))


def test_greedy_decoding(report: Record) -> None:
    """OWSM-CTC's head on 4 x 376 frames."""
    report.title = "patch-memory decoding"
    hidden = torch.randn(4, 376, 1_024, device=DEVICE)
    weight = torch.randn(50_002, 1_024, device=DEVICE) / 32
    labels = (torch.randint(1, 50_002, (4, 100), device=DEVICE), [376] * 4, [100] * 4)
    steps: dict[str, Step] = {
        "argmax": lambda: (hidden @ weight.T).argmax(-1),
        "ctc_greedy_decode": lambda: fastctc.ctc_greedy_decode(hidden, linear_weight=weight),
        "linear_ctc_loss": lambda: fastctc.linear_ctc_loss(hidden, weight, *labels),
    }
    found = peaks(report, steps)
    ratio = found["ctc_greedy_decode"] / found["linear_ctc_loss"]
    report.judge(Target("memory / linear_ctc_loss's", ratio, 1.5, 1, at_most=True))


def test_ctc_head(report: Record) -> None:
    """wav2vec2's own head and loss on 4 x 375 frames, with D 512 and V 16,384."""
    report.title = "patch-memory ctc"
    small, _ = other_model("wav2vec2")
    config: Any = small.config
    config.update(dict(vocab_size=16_384, hidden_size=512))
    stock = transformers.Wav2Vec2ForCTC(config).to(DEVICE).train()
    hidden = torch.randn(4, 375, 512, device=DEVICE, requires_grad=True)
    labels = torch.randint(1, 16_384, (4, 60), device=DEVICE)
    batch = dict(input_values=torch.zeros(4, 120_080, device=DEVICE), labels=labels)
    # The encoder's activations would hide the difference.
    stock.wav2vec2.requires_grad_(False).forward = lambda *_, **__: (
        transformers.modeling_outputs.Wav2Vec2BaseModelOutput(last_hidden_state=hidden)
    )
    patched = copy.deepcopy(stock)
    fastctc.patch(patched)
    assert_same_step(step(patched, batch), step(stock, batch), 5e-3)

    def by_hand() -> Tensor:
        head = patched.lm_head
        lengths = ([375] * 4, [60] * 4)
        options = dict(linear_bias=head.bias, reduction="sum")
        return fastctc.linear_ctc_loss(hidden, head.weight, labels, *lengths, **options)

    def stepper(model: nn.Module, loss: Callable[[], Tensor]) -> Step:
        model.zero_grad()
        head = model.get_submodule("lm_head")
        return lambda: torch.autograd.grad(loss(), [hidden, *head.parameters()])

    steps = {"stock": stepper(stock, lambda: stock(**batch).loss)}
    steps["patched"] = stepper(patched, lambda: patched(**batch).loss)
    found = peaks(report, steps | {"linear_ctc_loss": stepper(patched, by_hand)})
    ratio = found["patched"] / found["linear_ctc_loss"]
    report.judge(Target("memory / linear_ctc_loss's", ratio, 1.25, at_most=True))
