"""Finds a data file's encoding and format, and reads its records."""

import gzip
import json
import re
from collections.abc import Iterator
from pathlib import Path

from fastctc.train.errors import UserError, explaining
from fastctc.train.files.notes import Notes
from fastctc.train.files.record import Record
from fastctc.train.files.tables import read_table

_SAVE_AS = "save the file as text in UTF-8, plain or as .gz"
_NEXT_VALUE = re.compile(r"[^\s,]")
_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_LIKE_A_HEADER = re.compile(r"(?=.*\b(text|completion)\b)\w+([,;\t|]\w+)+", re.IGNORECASE)


def read_text(path: Path) -> str:
    """Takes only Unicode's encodings, as a guess at a code page could give the wrong letters."""
    with explaining(f"cannot read {path}"):
        data = path.read_bytes()
        if path.suffix.lower() == ".gz":
            data = gzip.decompress(data)
    encoding = json.detect_encoding(data)
    try:
        text = re.sub(r"\r\n?", "\n", data.decode(encoding))
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        line = before.count("\n") + 1
        cause = f"byte {error.object[error.start]:#x} is not {error.encoding.upper()}"
        raise UserError(f"{path}:{line}: {cause}: {_SAVE_AS}") from None
    # Without a BOM the byte order is a guess. In the wrong one, text has neither spaces nor lines.
    if encoding.endswith(("-le", "-be")) and not re.search("[ \n]", text):
        raise UserError(f"{path}:1: this looks like UTF-16 without a BOM: {_SAVE_AS}")
    return text


def with_plain_names(value: dict[str, object]) -> dict[str, object]:
    """Strips and lower-cases the names, so that a field called "Weight" is not passed over.

    Beside a field called "weight" it keeps its name, and so is reported as unused.
    """
    fields = dict(value)
    for name in reversed(value):
        plain = name.strip().lower()
        if fields.get(plain) is None:
            fields[plain] = fields.pop(name)
    return fields


def _read_json(path: Path, text: str, notes: Notes) -> Iterator[Record]:
    """Reads objects that follow each other on any number of lines, or that are in one array."""
    array = re.fullmatch(r"\s*\[(.*)\]\s*", text, re.DOTALL)
    position, stop = array.span(1) if array else (0, len(text))
    decoder = json.JSONDecoder()
    rule = "each line must be a JSON object"
    line = 1
    previous_start = 0
    while found := _NEXT_VALUE.search(text, position, stop):
        start = found.start()
        line += text.count("\n", previous_start, start)
        previous_start = start
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cause = f"{error.msg} at line {error.lineno}, column {error.colno}"
            raise UserError(f"{path}:{line}: {cause}: {rule}") from None
        if not isinstance(value, dict):
            raise UserError(f"{path}:{line}: {rule}, not {json.dumps(value)[:40]}")
        yield Record(path, line, with_plain_names(value), notes)


def _read_lines(path: Path, text: str, notes: Notes) -> Iterator[Record]:
    for number, padded_line in enumerate(text.split("\n"), 1):
        line = padded_line.strip()
        if not line:
            continue
        record = Record(path, number, {"text": line}, notes)
        if number == 1 and _LIKE_A_HEADER.fullmatch(line):
            record.note("look like a table's header, but only .csv and .tsv files are tables")
        if line.startswith('{"'):
            record.note("look like JSON, but the file does not start so, and is plain text")
        yield record


def read_records(path: Path, plain: bool, notes: Notes | None = None) -> Iterator[Record]:
    """With `plain`, a file that is neither JSON nor named as a table has a `text` on each line."""
    notes = notes or Notes()
    text = re.sub("(?m)^\ufeff+", "", read_text(path))  # Joined files have a BOM each.
    if "\0" in text:
        line = text.partition("\0")[0].count("\n") + 1
        raise UserError(f"{path}:{line}: a NUL byte, or UTF-16 without a BOM: {_SAVE_AS}")
    if not text.strip():
        raise UserError(f"{path} is empty")

    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    is_json = _LIKE_JSON.match(text) or suffix in (".jsonl", ".ndjson", ".json")
    if plain and not is_json and suffix not in (".csv", ".tsv"):
        records = _read_lines(path, text, notes)
    elif text.lstrip().startswith("```"):
        raise UserError(f"{path}:1: remove the Markdown code fence around the data")
    elif is_json:
        records = _read_json(path, text, notes)
    else:
        usual_delimiter = "," if suffix == ".csv" else "\t"
        records = read_table(path, text, usual_delimiter, notes)
    for record in records:
        notes.record_count += 1
        yield record
