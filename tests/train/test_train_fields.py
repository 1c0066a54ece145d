"""Each field and row of a text file is used, refused, or named at the start."""

import shutil

import pytest

from fastctc.train.errors import UserError
from reader_cases import TEMPLATE, text_task
from train_cases import word_tokenizer

USER = dict(role="user", content="cat")
ASSISTANT = dict(role="assistant", content="sat")
CHAT = dict(messages=[USER, ASSISTANT])
PAIR = dict(prompt="cat", completion="sat")


@pytest.fixture(scope="module")
def inputs(inputs):
    word_tokenizer(chat_template=TEMPLATE, unk_token="<unk>").save_pretrained(inputs / "lm")
    return inputs


def read(inputs, path, rows):
    task = text_task(inputs, path, rows, "--context", 16)
    decode = task.model.pretrained.tokenizer.decode
    return [
        (decode(w.tokens[: w.first_target]), decode(w.tokens[w.first_target :]), w.weight)
        for w in task.data.examples
    ]


@pytest.mark.parametrize(
    ("row", "prompts", "weight"),
    [
        (PAIR | dict(weights=0.5), ["<s> cat"], 0.5),
        (PAIR | dict(sample_weight=2), ["<s> cat"], 2),
        (CHAT | dict(system="dog"), ["<s> tree dog </s> on cat </s> under"], 1),
        (CHAT | dict(text=""), ["<s> on cat </s> under"], 1),
        (
            dict(messages=[USER, dict(Role="Assistant ", content="sat"), USER, ASSISTANT]),
            ["<s> on cat </s> under", "<s> on cat </s> under sat </s> on cat </s> under"],
            1,
        ),
    ],
)
def test_a_field_whose_meaning_is_plain(inputs, tmp_path, row, prompts, weight):
    wanted = [(prompt, "sat </s>", weight) for prompt in prompts]
    assert read(inputs, tmp_path / "a.jsonl", [row]) == wanted


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (PAIR | dict(system="dog"), '"system" has no place beside a prompt'),
        (PAIR | dict(instruction="dog"), '"instruction" has no place beside a prompt'),
        (PAIR | dict(weights=[1, 0]), '"weights" must be a finite number'),
        (CHAT | dict(text="dog"), '"messages" and "text" hold different texts'),
        (CHAT | dict(prompt="cat", completion="ran"), '"messages" and "completion" hold'),
        (dict(messages=[dict(role="system", content="a"), ASSISTANT], system="the"), "differs"),
    ],
)
def test_a_field_whose_meaning_is_not(inputs, tmp_path, row, cause):
    with pytest.raises(UserError, match=f"a.jsonl:1: .*{cause}"):
        read(inputs, tmp_path / "a.jsonl", [row])


def test_one_line_names_the_unused_fields(inputs, tmp_path, capsys):
    rows = [
        CHAT | dict(text="on cat under sat", id=1),
        PAIR | dict(instruction="cat", empty=None),
        dict(messages=[USER, ASSISTANT | dict(train=False)], tools=[dict(name="a")]),
    ]
    assert read(inputs, tmp_path / "a.jsonl", rows)[0] == ("<s>", "on cat under sat </s>", 1)
    names = '"id", "messages", "messages.train", "tools"'
    assert f"a.jsonl: these fields are not used: {names}\n" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "rows", "fault", "line"),
    [
        ("a.jsonl", [PAIR, PAIR | dict(prompt="a " * 20)], "have a prompt too long", 2),
        ("a.jsonl", [PAIR, PAIR | dict(completion="")], "have an empty text", 2),
        ("a.jsonl", [PAIR, dict(text="zebra")], "have text outside the vocabulary", 2),
        ("a.jsonl", [CHAT, dict(messages=[USER, ASSISTANT, USER])], "have messages after", 2),
        ("a.jsonl", [CHAT, dict(messages=[USER | dict(role="gpt"), ASSISTANT])], "have a role", 2),
        ("a.csv", ["id,text", "1,cat", "2,"], "have an empty text", 3),
        ("a.csv", ["id,prompt,completion", "1,a,cat", "2,,"], "have an empty text", 3),
        ("a.csv", ["text,weight", "cat,2", "dog"], "have fewer cells", 3),
        ("a.csv", ["id,text", "1,a", '2,"cat', '3,dog"'], "have quotation marks that", 3),
        ("a.csv", ["prompt, completion", "a, cat", "a,  dog"], "have cells that lose", 3),
        ("a.txt", ["prompt\tcompletion", "a\tcat"], "look like a table's header", 1),
        ("a.txt", ["the cat", PAIR], "look like JSON", 2),
    ],
)
def test_a_count_with_the_lines(inputs, tmp_path, capsys, name, rows, fault, line):
    read(inputs, tmp_path / name, rows)
    said = capsys.readouterr().err.splitlines()
    notices = [text for text in said if f"{name}: 1 of 2 documents {fault}" in text]
    assert [notice.rpartition(" (")[2] for notice in notices] == [f"line {line})"]


def test_a_message_that_the_template_drops(inputs, tmp_path, capsys):
    model = shutil.copytree(inputs / "lm", tmp_path / "lm")
    template = TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    word_tokenizer(chat_template=template).save_pretrained(model)
    read(tmp_path, tmp_path / "a.jsonl", [CHAT, CHAT | dict(system="dog")])
    assert "the chat template leaves out or changes (line 2)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "weights"),
    [
        (["sep=;", "text;weight", "a;0.5"], [0.5]),
        (["sep=:", "text:weight", "a:0.5"], [0.5]),
        (["text;weight", "a;0,5", "a;9,655", "a;2"], [0.5, 9.655, 2]),
        (["text\tweight", "a\t0,125", "a\t1,5"], [0.125, 1.5]),
    ],
)
def test_a_table_from_a_spreadsheet(inputs, tmp_path, rows, weights):
    assert read(inputs, tmp_path / "a.csv", rows) == [("<s>", "a </s>", w) for w in weights]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (["text\tweight", "a\t1,250"], ':2: "weight" is 1,250, which may be in thousands'),
        (["text;weight", "a;1.250", "a;0,5"], ':2: "weight" is 1.250, which may be in thousands'),
        (["id\ttext", '1\t"a', "2\tcat", '3\tsat"'], ":2: a quotation mark joins .* to line 4"),
        (["Report,", "id,text", "1,a"], "since line 1 is the header"),
        (["```csv", "id,text", "1,a", "```"], ":1: remove the Markdown code fence"),
    ],
)
def test_an_ambiguous_table(inputs, tmp_path, rows, cause):
    with pytest.raises(UserError, match=cause):
        read(inputs, tmp_path / "a.csv", rows)


def test_too_long_a_context_is_refused_before_the_weights_load(inputs, tmp_path):
    shutil.copytree(inputs / "lm", tmp_path / "lm", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(UserError, match="--context 17 is more than the model's 16"):
        text_task(tmp_path, tmp_path / "a.jsonl", [PAIR], "--context", 17)
