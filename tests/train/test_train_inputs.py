"""Files as people save them give the same run, or an error before anything is written."""

import json
import shutil
import subprocess
import sys
import unicodedata

import pytest

from train_cases import (
    EXACT,
    assert_same_curve,
    attempt,
    flags,
    read_log,
    save_language_model,
    tones,
    train,
    write_audio,
    write_lines,
)

SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "joined files": lambda text: text.replace("\n", "\n\ufeff").encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", " \n\t\n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text).encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-be"),
}


@pytest.fixture(scope="module")
def inputs(inputs):
    write_lines(inputs / "plain.txt", ["the café was naïve", "a dog\u2028ran under the tree"])
    return inputs


@pytest.mark.parametrize("name", ["speech.jsonl", "text.jsonl", "plain.txt"])
def test_the_same_run(inputs, tmp_path, subtests, monkeypatch, name):
    task = "speech" if name == "speech.jsonl" else "text"
    rest = [*EXACT, "--steps", 1, "--batch-size", 9]
    wanted = train(tmp_path / "run", *flags(inputs, task, inputs / name), *rest)
    monkeypatch.chdir(inputs.parent)
    for form, save in SAVED_AS.items():
        with subtests.test(form):
            path = inputs.relative_to(inputs.parent) / f"{form} é.{name}"
            path.write_bytes(save((inputs / name).read_text(encoding="utf-8")))
            assert_same_curve(train(tmp_path / form, *flags(inputs, task, path), *rest), wanted, 0)


def test_json_lines_by_any_name_and_with_any_other_fields(inputs, tmp_path):
    rows = [json.loads(line) for line in (inputs / "text.jsonl").read_bytes().splitlines()]
    rows = [{"id": 1, "text": None} | {k.title(): v for k, v in row.items()} for row in rows]
    data = write_lines(tmp_path / "data.txt", [json.dumps(row) for row in rows])
    wanted = train(tmp_path / "a", *flags(inputs, "text"), "--steps", 1)
    assert_same_curve(train(tmp_path / "b", *flags(inputs, "text", data), "--steps", 1), wanted, 0)


def assert_refused(capsys, out, arguments, *parts):
    assert attempt(out, *arguments) == 2
    message = capsys.readouterr().err
    assert all(part in message for part in parts), message
    assert not out.exists()


@pytest.mark.parametrize(
    ("task", "line", "cause"),
    [
        ("text", b'{"text": "caf\xe9"}', "byte 0xe9 is not UTF-8"),
        ("text", b'{"text": "a",}', "each line must be a JSON object"),
        ("text", b'["a"]', "each line must be a JSON object"),
        ("text", b'{"text": "a\0"}', "NUL"),
        ("text", b'{"text": "\\ud83d"}', "surrogate"),
        ("text", b'{"txt": "a"}', '"text" is missing; the line has ["txt"]'),
        ("text", b'{"text": 7}', '"text" must be a string, not 7'),
        ("text", b'{"prompt": "a"}', '"completion" is missing'),
        ("text", b'{"text": "a", "completion": "a"}', "not both"),
        *(
            ("text", b'{"text": "a", "weight": %s}' % weight, '"weight" must be a finite number')
            for weight in (b"-1", b"NaN", b"1e999", b'"2"', b"true")
        ),
        ("speech", b'{"text": "a"}', '"audio" is missing'),
        ("speech", b'{"audio": "0.wav", "text": null}', '"text" must be a string, not null'),
        ("speech", b'{"audio": "gone.wav", "text": "a"}', "there is no audio file"),
        ("speech", b'{"audio": "a  b.wav", "text": "a"}', "a  b.wav"),
        ("speech", b'{"audio": "text.jsonl", "text": "a"}', "cannot read the audio file"),
        ("speech", b'{"audio": "0.wav", "text": "<asr> a"}', "as <eng><asr>"),
        ("speech", b'{"audio": "cut.wav", "text": "a"}', "has been cut off"),
        ("speech", b'{"audio": "cut.flac", "text": "a"}', "has been cut off"),
        ("speech", b'{"audio": "0.wav", "text": "a", "offset": 0.8}', "lasts 0.7 s"),
        ("speech", b'{"audio": "0.wav", "text": "a", "offset": 0, "duration": 700}', "0 to 700"),
        ("speech", b'{"audio": "0.wav", "text": "a", "offset": 0, "duration": 0}', "no part"),
        ("speech", b'{"audio": "0.wav", "text": "a", "offset": -1}', '"offset" must be a finite'),
        ("text", b'{"messages": "hi"}', "must be a list of objects"),
        ("text", b'{"messages": [{"role": "assistant", "content": null}]}', "list of objects"),
        ("text", b'{"messages": [{"role": "gpt", "content": "a"}]}', 'the role "assistant"'),
        ("text", b'{"messages": [{"role": "assistant", "content": "a"}]}', "chat template"),
    ],
)
@pytest.mark.parametrize("flag", [None, "--eval"])
def test_a_bad_line(inputs, tmp_path, capsys, task, line, cause, flag):
    for cut in (tmp_path / "cut.flac", tmp_path / "cut.wav"):
        write_audio(cut, tones(2))
        cut.write_bytes(cut.read_bytes()[:-2_000])
    for name in ("0.wav", "text.jsonl"):
        shutil.copy(inputs / name, tmp_path)
    path = tmp_path / "bad.jsonl"
    path.write_bytes(b'{"audio": "0.wav", "text": "a"}\r\n\r\n' + line + b"\r\n")
    arguments = [*flags(inputs, task), flag, path] if flag else flags(inputs, task, path)
    assert_refused(capsys, tmp_path / "run", arguments, f"{path}:3: ", cause)


@pytest.mark.parametrize(
    ("task", "arguments", "message"),
    [
        ("speech", ["--manifest", "gone.jsonl"], "cannot read gone.jsonl: No such file"),
        ("speech", ["--manifest", "empty"], "empty is empty"),
        ("speech", ["--tokenizer", "empty"], "--tokenizer empty is not a SentencePiece model"),
        ("speech", ["--init", "empty"], "cannot read --init empty"),
        (
            "speech",
            ["--parallel", "hsdp", "--shard-size", 2],
            "2 does not divide the world size, 1",
        ),
        ("text", ["--data", "."], "Is a directory"),
        ("text", ["--model", "."], "cannot load --model ."),
        ("text", ["--context", 17], "--context 17 is more than the model's 16"),
    ],
)
def test_a_bad_file_or_flag(inputs, tmp_path, capsys, monkeypatch, task, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").write_text("\n")
    assert_refused(capsys, tmp_path / "run", [*flags(inputs, task), *arguments], message)


@pytest.mark.parametrize(
    "arguments",
    ["--batch-size 0", "--lr nan", "--dropout 1", "--steps x", "--eval-every 2", "--lora-rank 4"],
)
def test_a_bad_number(inputs, tmp_path, capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        attempt(tmp_path, *flags(inputs, "text"), *arguments.split())
    assert arguments.split()[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("task", "package"),
    [("speech", "soxr"), ("speech", "tqdm"), ("text", "transformers"), ("lora", "peft")],
)
def test_a_missing_package(inputs, tmp_path, task, package):
    code = f"import sys; sys.modules[{package!r}] = None; import fastctc.train.__main__"
    arguments = [*map(str, flags(inputs, task)), "--out", tmp_path / "run"]
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert done.returncode == 2, done.stderr
    assert package in done.stderr.splitlines()[-1]
    assert 'pip install -e ".[train]"' in done.stderr.splitlines()[-1]
    assert not (tmp_path / "run").exists()


def test_utf_16_whose_byte_order_is_unclear(inputs, tmp_path, capsys):
    (tmp_path / "a.txt").write_bytes("一个人\n走了\n".encode("utf-16-le"))
    assert_refused(capsys, tmp_path / "run", flags(inputs, "text", tmp_path / "a.txt"), "UTF-8")


def test_models_that_cannot_be_trained(inputs, tmp_path, capsys):
    model = save_language_model(tmp_path / "bert", "bert", intermediate_size=8)
    run = [*flags(inputs, "text"), "--model", model]
    assert_refused(capsys, tmp_path / "run", run, "is not causal")
    (model / "model.safetensors").write_bytes(b"damaged")
    assert_refused(capsys, tmp_path / "run", run, "cannot load --model")


def test_data_without_any_target(inputs, tmp_path, capsys):
    data = write_lines(tmp_path / "none.jsonl", [dict(text="a cat", weight=0)])
    lines = train(tmp_path, *flags(inputs, "text", data), "--steps", 2, "--eval", data)
    assert [line["skipped"] for line in lines] == [True, True]
    assert [line["loss"] for line in read_log(tmp_path, "eval")] == [None, None]
    assert "No example has a target" in capsys.readouterr().err
