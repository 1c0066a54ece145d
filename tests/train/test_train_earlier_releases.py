"""The runs and checkpoints that earlier releases stored go on."""

import json
import shutil
from pathlib import Path

import pytest

from fastctc.train.command import load_task
from fastctc.train.options import parse
from reader_cases import TEMPLATE, encode
from train_cases import (
    assert_same_curve,
    attempt,
    flags,
    read_log,
    save_language_model,
    tones,
    train,
    word_tokenizer,
    write_lines,
)

STORED = Path(__file__).parents[1] / "stored" / "format-1"
USER = dict(role="user", content="cat")
ASSISTANT = dict(role="assistant", content="sat")
CHAT = dict(messages=[USER, ASSISTANT])
CLIP = dict(audio="a.wav", text="a")


def test_a_stored_run_of_format_1_goes_on(inputs, tmp_path):
    """Never write the stored files again: users have runs like them."""
    out = shutil.copytree(STORED / "text", tmp_path / "run")
    wanted = read_log(out)  # it goes two steps beyond the checkpoint
    run = [*flags(inputs, "text"), "--dropout", 0, "--batch-size", 3, "--steps", 4, "--resume"]
    assert_same_curve(train(out, *run), wanted)


@pytest.mark.parametrize("task", ["speech", "lora"])
def test_stored_settings_of_format_1_still_match(inputs, tmp_path, task):
    """Their digests cover the tokens, and the parameters' names and shapes."""
    stored = json.loads((STORED / f"{task}.json").read_text())
    run = [*flags(inputs, task), "--steps", 0]
    if task == "lora":  # frozen weights that no random generator decides
        run += ["--model", save_language_model(tmp_path / "zeros", initializer_range=0.0)]
    assert attempt(tmp_path, *run) == 0
    assert json.loads((tmp_path / "run.json").read_text())["settings"] == stored["settings"]


def test_damage_anywhere_in_a_checkpoint_is_refused(inputs, tmp_path, capsys):
    """The stored run shows that checkpoints of earlier releases are checked too."""
    run = [*flags(inputs, "text"), "--dropout", 0, "--batch-size", 3, "--steps", 4, "--resume"]
    name = "checkpoints/step-00000002/__0_0.distcp"
    data = (STORED / "text" / name).read_bytes()
    weights = data.index(b"/data/0") + 80  # some way into the first tensor's bytes
    places = [(weights, 4), *((len(data) * k // 6, 4096) for k in range(6))]
    for start, size in places:
        out = shutil.copytree(STORED / "text", tmp_path / str(start))
        (out / name).write_bytes(data[:start] + b"\x01" * size + data[start + size :])
        assert attempt(out, *run) == 2
        assert f"{out / name} is damaged" in capsys.readouterr().err


def test_a_run_on_data_that_its_release_misread_goes_on(inputs, tmp_path, capsys):
    """That release trained on a table's raw lines, and wrote no `reading`."""
    lines, out = ["id,text", "1, the cat sat", "2, a dog ran"], tmp_path / "run"
    train(out, *flags(inputs, "text", write_lines(tmp_path / "t.txt", lines)), "--steps", 1)
    run = [*flags(inputs, "text", write_lines(tmp_path / "t.csv", lines)), "--steps", 2, "--resume"]
    assert attempt(out, *run) == 2
    record = json.loads((out / "run.json").read_text())
    del record["reading"]
    (out / "run.json").write_text(json.dumps(record))
    assert attempt(out, *run, "--data", inputs / "text.jsonl") == 2
    assert len(train(out, *run)) == 2
    assert "misread tables" in capsys.readouterr().err


def test_a_run_whose_release_passed_over_a_field_goes_on(inputs, tmp_path, capsys):
    def resume(**fields):
        row = dict(audio=str(inputs / "1.wav"), text="a", **fields)
        data = write_lines(tmp_path / "m.jsonl", [row])
        return attempt(tmp_path / "run", *flags(inputs, "speech", data), "--steps", 0, "--resume")

    assert [resume(), resume(end=0.5), resume(channel_selector=0), resume(weight=2)] == [0, 2, 2, 2]
    record = tmp_path / "run/run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | dict(reading=2)))
    assert [resume(offset=0.5), resume(end=0.5)] == [2, 0]
    assert "check that you changed nothing" in capsys.readouterr().err


@pytest.fixture(scope="module")
def folder(inputs, tmp_path_factory):
    """Audio in three codecs, and a language model that has a chat template."""
    folder = tmp_path_factory.mktemp("readings")
    shutil.copytree(inputs / "lm", folder / "lm")
    word_tokenizer(chat_template=TEMPLATE).save_pretrained(folder / "lm")
    for name, codec in (("a.wav", "pcm_s16le"), ("a.mp3", "libmp3lame"), ("a.m4a", "alac")):
        encode(folder / name, codec, tones(1), 16_000)
    return folder


@pytest.mark.parametrize(
    ("task", "name", "rows", "first_right"),
    [
        ("text", "a.txt", ["the cat"], 1),
        ("text", "a.jsonl", [CHAT, dict(text="a", weight=2, weights=3)], 1),
        ("text", "a.csv", ["text", "the cat"], 2),
        ("text", "a.jsonl", [CHAT, dict(text="a", sample_weight=2)], 3),
        ("text", "a.jsonl", [CHAT | dict(text="")], 3),
        ("text", "a.jsonl", [CHAT | dict(system="dog")], 3),
        ("text", "a.jsonl", [dict(messages=[USER, ASSISTANT | dict(role="Assistant")])], 3),
        ("text", "a.jsonl", [dict(messages=[USER, ASSISTANT | dict(weights=2)])], 3),
        ("speech", "a.jsonl", [CLIP | dict(duration=1, weight=1)], 1),
        ("speech", "a.jsonl", [CLIP | dict(offset=0, duration=1, start=7, end=8)], 2),
        ("speech", "a.jsonl", [CLIP | dict(audio="a.mp3")], 2),
        ("speech", "a.tsv", ["path\tsentence", 'a.wav\t"a'], 2),
        ("speech", "a.tsv", ["path\t sentence", "a.wav\t a"], 3),
        ("speech", "a.tsv", ["path\tsentence", 'a.wav\t"a ""b"""'], 3),
        ("speech", "a.jsonl", [CLIP, CLIP | dict(start=0.5)], 3),
        ("speech", "a.jsonl", [CLIP | dict(weight=2)], 3),
        ("speech", "a.jsonl", [CLIP | dict(channel_selector="average")], 3),
        ("speech", "a.jsonl", [CLIP | dict(audio="a.m4a")], 3),
    ],
)
def test_another_digest_is_forgiven_only_if_the_release_misread_the_data(
    folder, task, name, rows, first_right
):
    from fastctc.train.earlier_releases import settings_to_repeat
    from fastctc.train.run.settings import READING, Description

    arguments = flags(folder, task, write_lines(folder / name, rows))
    options = parse([*map(str, arguments), "--ops", "torch", "--out", "unused"])
    loaded = load_task(options)
    for reading in range(1, READING + 1):
        description = Description({"data": "then"}, reading)
        stored = settings_to_repeat(description, {"data": "now"}, options, loaded)
        assert ("data" in stored) == (reading >= first_right), reading
