"""Reads the lines of a text or JSON Lines file, with errors that name the file and the line."""

import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from fastctc.train.task import UserError

_LINE_END = re.compile(r"\r\n?|\n")  # `splitlines` would also cut at U+2028, inside JSON strings


@dataclass(frozen=True)
class Record:
    path: Path
    line: int
    fields: dict[str, Any]

    def fail(self, cause: str) -> NoReturn:
        raise UserError(f"{self.path}:{self.line}: {cause}") from None

    def has(self, name: str) -> bool:
        return self.fields.get(name) is not None

    def string(self, name: str) -> str:
        value = self.fields.get(name)
        if name not in self.fields:
            self.fail(f'"{name}" is missing; the line has {json.dumps(list(self.fields))}')
        if not isinstance(value, str):
            self.fail(f'"{name}" must be a string, not {json.dumps(value)[:60]}')
        return value

    def text(self, name: str) -> str:
        """With accents composed, so that their two spellings give the same tokens."""
        value = self.string(name)
        if half := re.search("[\ud800-\udfff]", value):
            self.fail(f'"{name}" has half of a surrogate pair, {half[0]!a}')
        return unicodedata.normalize("NFC", value)


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        cause = f"byte {error.object[error.start]:#x} is not {error.encoding.upper()}"
        Record(path, len(_LINE_END.split(before)), {}).fail(f"{cause}: save the file as UTF-8")
    lines = []
    for number, line in enumerate(_LINE_END.split(text), 1):
        if "\0" in line or "\u0a00" in line:  # the latter is a line's end in the wrong byte order
            Record(path, number, {}).fail("a NUL byte: save the file as text in UTF-8")
        if line := line.lstrip("\ufeff").strip():  # joined files have a BOM each
            lines.append((number, line))
    if not lines:
        raise UserError(f"{path} is empty")
    return lines


def as_json(path: Path, lines: list[tuple[int, str]]) -> Iterator[Record]:
    for number, line in lines:
        place = Record(path, number, {})
        try:
            value = json.loads(line)
        except json.JSONDecodeError as error:
            place.fail(f"{error.msg} at column {error.colno}: each line must be a JSON object")
        if not isinstance(value, dict):
            place.fail(f"each line must be a JSON object, not {line[:40]}")
        # Otherwise "Weight" would be passed over like any field of the user's own.
        fields = {name.strip().lower(): field for name, field in value.items()}
        fields |= {name: value[name] for name in fields if value.get(name) is not None}
        yield Record(path, number, fields)
