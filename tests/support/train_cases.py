"""Small data sets and models for the trainer's tests, and ways to run it and read its logs."""

import json
import math
import random

import pytest
import torch

from fastctc.train.command import main

WORDS = "the a cat dog café sat ran on under mat tree and then naïve was".split()  # noqa: SIM905
# Its own loss does not shift the labels, and its cross-attention is never used.
BART = dict(decoder_layers=1, decoder_attention_heads=2, decoder_ffn_dim=8, init_std=0.3)
BART |= dict(decoder_layerdrop=0.5)
EXACT = ["--dropout", 0, "--no-augment", "--warmup", 0]


def require_packages():
    for name in ("av", "peft", "rapidfuzz", "soundfile", "soxr", "tqdm"):
        pytest.importorskip(name)


def write_lines(path, rows):
    lines = (row if isinstance(row, str) else json.dumps(row, ensure_ascii=False) for row in rows)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def tones(seconds, rate=16_000, pitch=300):
    time = torch.arange(round(seconds * rate), dtype=torch.float64) / rate
    swell = (math.pi * time / seconds).sin() ** 2
    return 0.2 * swell * sum((2 * math.pi * pitch * k * time * (1 + time)).sin() for k in (1, 3))


def write_audio(path, wave, rate=16_000):
    import soundfile

    soundfile.write(path, wave.numpy(), rate, "FLOAT" if path.suffix == ".wav" else None)
    return path.name


def speech_rows(folder):
    """Seven clips: one too short, one without a transcript, and some with prompts and tags."""
    rows = [
        dict(text="the café"),
        dict(text="a dog ran", text_prev="and then"),
        dict(text="this transcript is far too long for so short a clip"),
        dict(text="<deu><st_eng> on a mat", text_ctc="auf"),
        dict(text="<eng><asr> a tree", text_ctc="<na>"),
        dict(text=""),
        dict(text="sat", text_prev="the cat"),
    ]
    noise = torch.Generator().manual_seed(0)
    for i, row in enumerate(rows):
        wave = tones((0.7, 0.9, 0.2, 0.8, 0.6, 0.1, 0.5)[i], pitch=200 + 50 * i)
        wave += 0.01 * torch.randn(len(wave), generator=noise)
        row["audio"] = write_audio(folder / f"{i}.wav", wave)
    return rows


def shortest_clips(data_folder, manifest, count):
    from fastctc.train.speech.manifest import read_entries

    entries = read_entries(data_folder / "speech/manifest.jsonl")
    entries.sort(key=lambda entry: entry.segment.samples)
    rows = [
        dict(audio=str(entry.segment.recording.path.resolve()), text=entry.transcript.text)
        for entry in entries[:count]
    ]
    return write_lines(manifest, rows)


def sentence(draw, words):
    return " ".join(draw.choices(WORDS, k=words))


def text_rows():
    """Documents of up to three windows of 8 tokens, with prompts, and weights down to 0."""
    draw = random.Random(0)
    return [
        dict(text=sentence(draw, 17)),
        dict(text=sentence(draw, 3), weight=0.25),
        dict(prompt=sentence(draw, 4), completion=sentence(draw, 2), weight=3),
        dict(text=sentence(draw, 5), weight=0),
        dict(prompt=sentence(draw, 12), completion=sentence(draw, 6)),
        dict(text=sentence(draw, 1)),
        dict(prompt=sentence(draw, 3), completion=""),
    ]


def word_tokenizer(**special):
    import tokenizers
    import transformers

    numbers = {word: i for i, word in enumerate(["<unk>", "<s>", "</s>", *WORDS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = dict(bos_token="<s>", eos_token="</s>") | special
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, model_max_length=16, **special
    )


def save_language_model(folder, kind="gpt2", **changes):
    import transformers

    torch.manual_seed(0)
    sizes = dict(vocab_size=19, hidden_size=8, num_hidden_layers=2, num_attention_heads=2)
    sizes |= dict(max_position_embeddings=16, initializer_range=0.3, bos_token_id=1, eos_token_id=2)
    config = transformers.AutoConfig.for_model(kind, **sizes | changes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return folder


def make_inputs(folder):
    require_packages()
    write_lines(folder / "speech.jsonl", speech_rows(folder))
    write_lines(folder / "text.jsonl", text_rows())
    save_language_model(folder / "lm")
    return folder


def flags(inputs, task, data=None):
    """`task` is speech, text or lora."""
    if task == "speech":
        return ["speech", "--manifest", data or inputs / "speech.jsonl", "--lr", 1e-3]
    model = ["--model", inputs / "lm", "--context", 8, "--lr", 1e-2]
    return ["text", "--data", data or inputs / "text.jsonl", *model, *["--lora"] * (task == "lora")]


def read_log(out, name="metrics"):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    lines = (out / f"{name}.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]


def attempt(out, *arguments):
    return main([*map(str, arguments), "--out", str(out)])


def train(out, *arguments):
    assert attempt(out, *arguments) == 0
    return read_log(out)


def assert_same_curve(actual, wanted, tolerance=1e-4):
    assert len(actual) == len(wanted) > 0
    for ours, theirs in zip(actual, wanted, strict=True):
        assert ours.keys() == theirs.keys()
        for name, value in theirs.items():
            close = pytest.approx(value, rel=tolerance, abs=0) if type(value) is float else value
            assert name.endswith("_time") or ours[name] == close, (name, ours, theirs)
