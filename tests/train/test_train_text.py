"""The text task: which targets it scores, and what it saves."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from devtools.cases.models import ran
from fastctc.train.text.windows import cut, read_windows
from reader_cases import task_from
from train_cases import (
    BART,
    EXACT,
    assert_same_curve,
    flags,
    read_log,
    save_language_model,
    train,
    word_tokenizer,
    write_lines,
)

transformers = pytest.importorskip("transformers")


@given(st.integers(0, 40), st.integers(0, 40), st.integers(2, 12))
def test_every_target_is_scored_once(prompt, completion, context):
    windows = list(cut(torch.arange(prompt + completion), prompt, 1.0, context))
    scored = [int(token) for w in windows for token in w.tokens[w.first_target :]]
    assert scored == list(range(max(prompt, 1), prompt + completion))
    assert sum(w.totals[0] for w in windows) == len(scored)
    for window in windows:
        assert 2 <= len(window.tokens) <= context
        assert window.first_target >= 1
        assert (window.tokens.diff() == 1).all()
    if scored:  # the first target sees its whole prompt, or at least half a window of it
        assert windows[0].first_target >= min(prompt, context // 2)


@pytest.mark.parametrize(
    ("row", "special", "tokens", "first"),
    [
        (dict(text="the cat"), {}, [1, 3, 5, 2], 1),
        (dict(text="the cat"), dict(bos_token=None), [3, 5, 2], 1),
        (dict(text="<s> the cat </s>"), {}, [1, 3, 5, 2], 1),
        (dict(prompt="the a", completion="cat"), {}, [1, 3, 4, 5, 2], 3),
        (dict(prompt="<s> the", completion="cat </s>"), {}, [1, 3, 5, 2], 2),
        (dict(prompt="the", completion=""), {}, [1, 3], 2),
    ],
)
def test_special_tokens(tmp_path, row, special, tokens, first):
    data = write_lines(tmp_path / "data.jsonl", [row])
    (window,) = read_windows(data, word_tokenizer(**special), 8, 19)
    assert (window.tokens.tolist(), window.first_target) == (tokens, first)


def separately(model, windows):
    """The weighted mean loss, and its gradient's norm, a window at a time in float64."""
    model, total = model.double().eval(), 0
    for window in windows:
        tokens, first = window.tokens.long(), window.first_target
        logits = model(input_ids=tokens[None]).logits[0, first - 1 : -1].double()
        total += window.weight * F.cross_entropy(logits, tokens[first:], reduction="sum")
    loss = total / sum(window.totals[0] for window in windows)
    trained = [p for p in model.parameters() if p.requires_grad]
    grads = torch.autograd.grad(loss, trained, materialize_grads=True) if trained else []
    return loss.item(), sum(float(grad.square().sum()) for grad in grads) ** 0.5


LLAMA = dict(intermediate_size=8, num_key_value_heads=2)
MODELS = {
    "gpt2": {},
    "llama": LLAMA | dict(attention_dropout=0.5),
    "gemma2": LLAMA | dict(head_dim=4, final_logit_softcapping=1.0),
    "bart": BART,
}


@pytest.mark.parametrize("ops", ["fastctc", "torch"])
@pytest.mark.parametrize("kind", MODELS)
def test_a_step_equals_its_windows_run_separately(inputs, tmp_path, calls, kind, ops):
    folder = save_language_model(tmp_path / "lm", kind, **MODELS[kind])
    windows = read_windows(inputs / "text.jsonl", word_tokenizer(), 8, 19)
    run = [*flags(inputs, "text"), *EXACT, "--model", folder, "--ops", ops, "--steps", 1]
    (line,) = train(tmp_path / "run", *run, "--batch-size", len(windows), "--microbatch-size", 4)
    wanted = separately(transformers.AutoModelForCausalLM.from_pretrained(folder), windows)
    assert (line["loss"], line["grad_norm"]) == pytest.approx(wanted, rel=1e-5)
    assert line["targets"] == 18 + 4 + 3 + 7 + 2
    assert bool(calls) == (ops == "fastctc")
    assert ("rescale" in ran(calls)) == (ops == "fastctc")  # the fused head


@pytest.mark.parametrize("task", ["text", "lora"])
def test_the_result_loads_in_stock_libraries(inputs, tmp_path, task):
    data = inputs / "text.jsonl"
    train(tmp_path, *flags(inputs, task), "--steps", 5, "--warmup", 0, "--eval", data)
    if task == "lora":
        folder, loader = tmp_path / "adapter", pytest.importorskip("peft").AutoPeftModelForCausalLM
    else:
        folder, loader = tmp_path / "model", transformers.AutoModelForCausalLM
    windows = read_windows(data, transformers.AutoTokenizer.from_pretrained(folder), 8, 19)
    before, after = (line["loss"] for line in read_log(tmp_path, "eval"))
    assert separately(loader.from_pretrained(folder), windows)[0] == pytest.approx(after, rel=1e-5)
    assert after < 0.98 * before


@pytest.mark.parametrize("kind", ["gpt2", "bart"])
def test_ddps_trial_finds_unused_parameters_without_a_warning(inputs, tmp_path, kind):
    run = [*flags(inputs, "text"), "--model", save_language_model(tmp_path, kind, **MODELS[kind])]
    task = task_from(*run)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert task.model.has_unused_parameters() == (kind == "bart")


def test_a_long_line_is_cut_without_a_warning(inputs, tmp_path, capfd, caplog, monkeypatch):
    monkeypatch.setattr(transformers.utils.logging.get_logger(), "propagate", True)
    data = write_lines(tmp_path / "long.txt", ["the cat " * 3_655])
    run = [*flags(inputs, "text", data), "--context", 16, "--batch-size", 488, "--steps", 1]
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        (line,) = train(tmp_path / "run", *run)
    assert line["targets"] == 7_311
    assert "indexing errors" not in capfd.readouterr().err + caplog.text


@pytest.mark.release
def test_lora_lowers_distilgpt2s_held_out_loss(data_folder, tmp_path):
    lines = (data_folder / "text" / "frankenstein.txt").read_text(encoding="utf-8").splitlines()
    paragraphs = [line for line in lines if len(line) > 300]
    data = write_lines(tmp_path / "train.txt", paragraphs[:-40])
    held_out = write_lines(tmp_path / "held-out.txt", [line[:300] for line in paragraphs[-6:]])
    run = ["text", "--data", data, "--model", "distilbert/distilgpt2", "--lora", "--context", 48]
    run += [*EXACT, "--lr", 1e-3, "--batch-size", 4]
    ours = train(tmp_path / "ours", *run, "--steps", 10, "--eval", held_out)
    before, after = (line["loss"] for line in read_log(tmp_path / "ours", "eval"))
    assert after < before - 0.05
    theirs = train(tmp_path / "torch", *run, "--steps", 3, "--ops", "torch")
    assert_same_curve(ours[:3], theirs, 5e-3)  # torch's float32 gradient is up to 3e-3 off
