"""The examples in the README and the manual run."""

import re
import shlex
from pathlib import Path

import pytest

import fastctc
from fastctc.train.options import parse

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code, calls):
    exec(code, {})
    assert calls


def test_every_public_name_is_in_the_manual():
    """tests/stored holds the names that have been released."""
    named = re.findall(r"`(?:fastctc\.)?(\w+)`", (ROOT / "docs/api.md").read_text())
    assert set(fastctc.__all__) <= set(named)


def test_the_trainers_commands_parse():
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", "").replace("$ops", "torch")
    commands = re.findall(r"-m fastctc\.train ((?:speech|text) --.*)", text)
    assert {parse(shlex.split(command)).task for command in commands} == {"speech", "text"}


def test_the_manual_has_the_trainers_flags(capsys):
    for task in ("speech", "text"):
        with pytest.raises(SystemExit):
            parse([task, "--help"])
    flags = set(re.findall(r"--[a-z-]+", capsys.readouterr().out)) - {"--help"}
    assert flags <= set(re.findall(r"--[a-z-]+", (ROOT / "docs/training.md").read_text()))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
