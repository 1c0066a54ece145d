"""The speech task: its targets, audio, vocabularies and learning."""

import io
import json
import re

import pytest
import torch

from fastctc.train.owsm import PRESETS
from reader_cases import task_from
from train_cases import (
    WORDS,
    assert_same_curve,
    attempt,
    flags,
    read_log,
    shortest_clips,
    tones,
    train,
    write_audio,
    write_lines,
)

pytest.importorskip("fastctc.train.speech.task")


def test_what_each_head_learns(inputs):
    task = task_from(*flags(inputs, "speech"))

    def spell(numbers):
        return "".join(task.data.vocabulary.tokens[n] for n in numbers).replace("<space>", " ")

    assert [[*map(spell, clip.targets), spell(clip.prompt)] for clip in task.data.examples] == [
        ["<nolang><asr>the café", "<nolang><asr>the café", "<na>"],
        ["<nolang><asr>a dog ran", "<nolang><asr>a dog ran", "and then"],
        ["", "", "<na>"],
        ["<deu><st_eng>on a mat", "<deu><st_eng>auf", "<na>"],
        ["<eng><asr>a tree", "", "<na>"],
        ["<nolang><asr>", "<nolang><asr>", "<na>"],
        ["<nolang><asr>sat", "<nolang><asr>sat", "the cat"],
    ]
    clips = task.data.examples[3:4] + task.data.examples[6:]
    batches = [task.data.collate(clips, [n, n]).inputs for n in range(20)]
    assert {spell(b.prefix[0]) for b in batches} == {"<deu><st_eng>", "<nolang><st_eng>"}
    assert {spell(b.prompts[1]) for b in batches} == {"the cat", "<na>"}


def test_each_head_is_logged_and_short_clips_are_reported(inputs, tmp_path, capsys):
    run = [*flags(inputs, "speech"), "--batch-size", 7, "--warmup", 4, "--steps", 9]
    lines = train(tmp_path, *run)
    report = "speech.jsonl: 1 of 7 clips are too short for their transcript"
    assert f"{report}, which adds nothing to the loss (line 3)" in capsys.readouterr().err
    for line in lines:
        assert (line["too_short"], line["skipped"]) == (1, False)
        assert line["loss"] == pytest.approx(sum(line[f"loss_layer{n}"] for n in (1, 2, 3)) / 3)
        assert min(line[f"{phase}_time"] for phase in ("forward", "backward", "optimizer")) > 0
    shares = [0.125, 0.25, 0.625, 1, *((4 / step) ** 0.5 for step in range(5, 10))]
    assert [line["lr"] for line in lines] == pytest.approx([1e-3 * share for share in shares])


@pytest.mark.parametrize("ops", ["fastctc", "torch"])
def test_the_longest_transcripts_that_fit(tmp_path, ops):
    audio = write_audio(tmp_path / "a.wav", tones(0.25))
    assert PRESETS["tiny"].frames(4_000) == 7
    texts = ["abcde", "abcdef", "aabc", "aabb"]
    manifest = write_lines(tmp_path / "m.jsonl", [dict(audio=audio, text=t) for t in texts])
    run = [*flags(tmp_path, "speech", manifest), "--ops", ops]
    assert [clip.counts["too_short"] for clip in task_from(*run).data.examples] == [0, 1, 0, 1]
    (line,) = train(tmp_path / "run", *run, "--batch-size", 4, "--steps", 1)
    assert (line["too_short"], line["skipped"]) == (2, False)


@pytest.mark.parametrize(
    ("rate", "channels", "suffix"),
    [(8_000, 1, "wav"), (22_050, 2, "flac"), (44_100, 2, "ogg"), (48_000, 6, "wav")],
)
def test_any_rate_and_channel_count(tmp_path, rate, channels, suffix):
    from fastctc.train.speech import audio

    gains = torch.arange(1, channels + 1) * 2 / (channels + 1)  # their mean is 1
    path = tmp_path / f"a.{suffix}"
    write_audio(path, tones(0.5, rate)[:, None] * gains, rate)
    recording = audio.survey(path)
    wave = audio.load(recording, 0, recording.samples, range(channels))
    wanted = tones(0.5).float()
    assert (wave - wanted).norm() < (5e-2 if suffix == "ogg" else 1e-3) * wanted.norm()


def test_sentencepiece(inputs, tmp_path, capsys):
    sentencepiece, model = pytest.importorskip("sentencepiece"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([" ".join(WORDS)] * 9),
        model_writer=model,
        model_type="bpe",
        vocab_size=60,
        user_defined_symbols=["<na>", "<eng>"],
        minloglevel=2,
    )
    (tmp_path / "bpe.model").write_bytes(model.getvalue())
    run = [*flags(inputs, "speech"), "--tokenizer", tmp_path / "bpe.model"]
    task = task_from(*run)
    tokens, target = task.data.vocabulary.tokens, task.data.examples[0].targets[0]
    assert tokens[:4] + tokens[-3:] == "<blank> <unk> <na> <eng> <sos> <eos> <sop>".split()  # noqa: SIM905
    assert len(target) < 2 + len("the café")
    assert task.data.vocabulary.decode([0, 3, *target, 9_999]) == "the café"
    assert not train(tmp_path / "run", *run, "--steps", 1)[0]["skipped"]
    assert attempt(tmp_path / "next", *run[:-2], "--init", tmp_path / "run/model/model.pt") == 2
    assert "give their model as --tokenizer" in capsys.readouterr().err


def test_invisible_characters_keep_their_classes(inputs, tmp_path):
    row = dict(audio=str(inputs / "0.wav"), text="a\0b\ufeff c\u200b")
    manifest = write_lines(tmp_path / "m.jsonl", [json.dumps(row)])
    task = task_from(*flags(inputs, "speech", manifest))
    task.model.export(task.model.module.state_dict(), tmp_path)
    again = task_from(*flags(inputs, "speech"), "--init", tmp_path / "model.pt")
    assert again.data.vocabulary.tokens == task.data.vocabulary.tokens
    assert {*row["text"]} - {" "} < {*again.data.vocabulary.tokens}


def test_starting_from_saved_weights(inputs, tmp_path, capsys):
    fewer = write_lines(inputs / "fewer.jsonl", [dict(audio="0.wav", text="the café")])
    train(tmp_path / "a", *flags(inputs, "speech"), "--steps", 2, "--eval", fewer)
    weights = tmp_path / "a" / "model" / "model.pt"
    run = [*flags(inputs, "speech", fewer), "--init", weights, "--eval", fewer, "--steps", 1]
    train(tmp_path / "b", *run)
    last, first = read_log(tmp_path / "a", "eval")[-1], read_log(tmp_path / "b", "eval")[0]
    assert first == last | {"step": 0}

    weights.with_name("tokens.txt").unlink()
    assert attempt(tmp_path / "c", *run) == 2
    assert re.search("does not fit the tiny model: .* mismatch for embed", capsys.readouterr().err)


@pytest.mark.release
def test_tiny_learns_real_speech(data_folder, tmp_path):
    """The manual's run, on the six shortest clips."""
    manifest = shortest_clips(data_folder, tmp_path / "m.jsonl", 6)
    run = ["speech", "--manifest", manifest, "--dropout", 0, "--no-augment", "--batch-size", 2]
    ours = train(tmp_path / "ours", *run, "--steps", 100, "--eval", manifest)
    before, after = (line["cer"] for line in read_log(tmp_path / "ours", "eval"))
    assert before > 0.7
    assert after < 0.1
    assert_same_curve(ours[:10], train(tmp_path / "t", *run, "--steps", 10, "--ops", "torch"), 2e-3)
