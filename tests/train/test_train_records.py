"""JSON Lines, JSON, tables, other corpora's manifests and chats."""

import csv
import gzip
import io
import json
import shutil

import pytest

from fastctc.train.errors import UserError
from fastctc.train.files.formats import read_records
from fastctc.train.text.documents import read_documents
from fastctc.train.text.windows import read_windows
from train_cases import attempt, flags, train, word_tokenizer, write_lines

ROWS = [
    dict(id=1, text='the "café", naïve; and\tthen\na dog'),
    dict(id=2, prompt="a cat", completion=" sat", weight=0.5),
]
WANTED = [("", ROWS[0]["text"], 1.0), ("a cat", " sat", 0.5)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def table(delimiter=",", **style):
    out = io.StringIO()
    names = ["id", "text", "prompt", "completion", "weight"]
    writer = csv.DictWriter(out, names, delimiter=delimiter, **style)
    writer.writeheader()
    writer.writerows(ROWS)
    return out.getvalue()


def documents(path):
    return [d[1:4] for d in read_documents(read_records(path, plain=True), None)]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl.gz", gzip.compress(LINES.encode())),
        ("array.json", json.dumps(ROWS, indent=2).encode()),
        ("one line.txt", json.dumps(ROWS).encode()),
        ("indented.jsonl", "\n".join(json.dumps(row, indent=1) for row in ROWS).encode()),
        ("no bom.jsonl", LINES.encode("utf-16-le")),
        ("a.csv", table().encode()),
        ("A.CSV.GZ", gzip.compress(table(quoting=csv.QUOTE_ALL).encode())),
        ("excel.csv", table(";").replace("id;text", "ID;Text ").encode("utf-8-sig")),
        ("empty rows.csv", f"\n,,,,\n{table()},,,,\n\n".encode()),
        ("a.tsv", table("\t").encode("utf-16")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_same_documents(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert documents(tmp_path / name) == WANTED


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", b"id,text\n1,a\n2,b, c\n", ":3: 3 cells under a header of 2"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', ":2: a quote is out of place"),
        ("a.csv", b"1,a\n2,b\n", ':2: "text" is missing; the row has ["1", "a"]'),
        ("a.csv", b"text,Text\na,b\n", ':1: the header has "text" twice'),
        ("a.csv", b"text;weight\na;0,5,1\n", '"weight" must be a finite number'),
        ("a.csv", "text\nnaïve\n".encode("cp1252"), ":2: byte 0xef is not UTF-8"),
        ("a.json", b'[\n{"text": "a"},\n{"text": 1}\n]', ':3: "text" must be a string'),
        ("a.json", b'[\n{"text": "a"},\n', "at line 3"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "ended before the end"),
        ("a.jsonl.gz", LINES.encode(), "Not a gzipped file"),
        ("a.jsonl", gzip.compress(LINES.encode()), "plain or as .gz"),
        ("a.txt", "一个人".encode("utf-16-le"), "UTF-16 without a BOM"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_true_cause(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UserError) as caught:
        documents(tmp_path / name)
    assert str(tmp_path / name) in str(caught.value)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("nemo.json", [dict(audio_filepath=f"clips/{i}.wav", text='"a') for i in (0, 1)]),
        ("metadata.csv", ["file_name,transcription", 'clips/0.wav,"""a"', 'clips/1.wav,"""a"']),
        ("train.tsv", ["client_id\tpath\tsentence\tage", 'x\t0.wav\t"a\t', 'y\t1.wav\t"a\t']),
    ],
)
def test_the_manifests_of_other_corpora(inputs, tmp_path, name, lines):
    from fastctc.train.speech.manifest import read_entries

    shutil.copytree(inputs, tmp_path / "clips")
    entries = read_entries(write_lines(tmp_path / name, lines))
    found = [(e.segment.recording.path.name, e.segment.samples, e.transcript.text) for e in entries]
    assert found == [("0.wav", 11_200, '"a'), ("1.wav", 14_400, '"a')]


def test_a_moved_segment_is_another_run(inputs, tmp_path, capsys):
    def run(offset):
        row = dict(audio=str(inputs / "1.wav"), text="a", offset=offset, duration=0.5)
        data = write_lines(tmp_path / "m.jsonl", [row])
        return attempt(tmp_path / "run", *flags(inputs, "speech", data), "--steps", 0, "--resume")

    assert [run(0.1), run(0.1), run(0.2)] == [0, 0, 2]
    assert "the training data or its tokens changed" in capsys.readouterr().err


# "on" opens a turn of the user's, and "under" one of the assistant's.
TEMPLATE = (
    "<s> {% for m in messages %}{{ 'under' if m.role == 'assistant' else 'on' }} {{ m.content }} "
    "</s> {% endfor %}{% if add_generation_prompt %}under {% endif %}"
)


def chat(*turns):
    roles = ("user", "assistant")
    return dict(messages=[dict(role=roles[i % 2], content=text) for i, text in enumerate(turns)])


def test_a_chat_scores_the_assistants_turns(tmp_path):
    tokenizer = word_tokenizer(chat_template=TEMPLATE)
    row = chat("a cat", "sat", "a dog", "ran then", "tree") | dict(weight=2, prompt="a cat")
    row["messages"][3]["weight"] = 0.25
    windows = read_windows(write_lines(tmp_path / "a.jsonl", [row]), tokenizer, 16, 19)
    parts = [w.tokens.tensor_split([w.first_target]) for w in windows]
    assert [[tokenizer.decode(part) for part in pair] for pair in parts] == [
        ["<s> on a cat </s> under", "sat </s>"],
        ["<s> on a cat </s> under sat </s> on a dog </s> under", "ran then </s>"],
    ]
    assert [w.weight for w in windows] == [2, 0.5]

    tokenizer.chat_template = TEMPLATE.replace("under {% endif", "under mat {% endif")
    reasoning = read_windows(tmp_path / "a.jsonl", tokenizer, 16, 19)
    assert [w.first_target for w in reasoning] == [w.first_target for w in windows]

    tokenizer.chat_template = TEMPLATE.replace("m.content", "m.content if loop.last else 'mat'")
    with pytest.raises(UserError, match="rewrites what comes before message 2"):
        read_windows(tmp_path / "a.jsonl", tokenizer, 16, 19)


def test_a_chat_trains_as_its_prompt_and_completion(inputs, tmp_path):
    model = shutil.copytree(inputs / "lm", tmp_path / "lm")
    word_tokenizer(chat_template=TEMPLATE).save_pretrained(model)
    losses = []
    for row in (chat("cat", "sat"), dict(prompt="on cat </s> under", completion="sat")):
        run = [*flags(inputs, "text", write_lines(tmp_path / "a.jsonl", [row])), "--model", model]
        (line,) = train(tmp_path / str(len(losses)), *run, "--steps", 1, "--batch-size", 1)
        losses.append((line["loss"], line["targets"]))
    assert losses[0] == losses[1] == (losses[0][0], 2)
