"""Reads plain text, JSON or a table as records."""

import gzip
import json
import re
from collections.abc import Iterator
from pathlib import Path

from fastctc.train.notes import Notes
from fastctc.train.record import Record
from fastctc.train.tables import read_table
from fastctc.train.task import UserError, explaining

_SAVE_AS = "save the file as text in UTF-8, plain or as .gz"
_GAP = re.compile(r"[\s,]*")
_LIKE_A_HEADER = re.compile(r"(?=.*\b(text|completion)\b)\w+([,;\t|]\w+)+", re.IGNORECASE)


def read_text(path: Path) -> str:
    """Only Unicode's encodings: a guess at a code page would train on the wrong letters."""
    with explaining(f"cannot read {path}"):
        data = path.read_bytes()
        data = gzip.decompress(data) if path.suffix.lower() == ".gz" else data
    encoding = json.detect_encoding(data)
    try:
        text = re.sub(r"\r\n?", "\n", data.decode(encoding))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        cause = f"byte {error.object[error.start]:#x} is not {error.encoding.upper()}"
        raise UserError(f"{path}:{line}: {cause}: {_SAVE_AS}") from None
    # UTF-16 in the wrong byte order has neither spaces nor lines.
    if encoding.endswith("e") and not re.search("[ \n]", text):
        raise UserError(f"{path}:1: this looks like UTF-16 without a BOM: {_SAVE_AS}")
    return text


def with_plain_names(value: dict[str, object]) -> dict[str, object]:
    """Otherwise "Weight" would be passed over. Beside "weight" it keeps its name, and is unused."""
    fields = dict(value)
    for name in reversed(value):
        plain = name.strip().lower()
        if fields.get(plain) is None:
            fields[plain] = fields.pop(name)
    return fields


def _read_json(path: Path, text: str, notes: Notes) -> Iterator[Record]:
    """Objects one after another, on any number of lines, or in one array."""
    array = re.fullmatch(r"\s*\[(.*)\]\s*", text, re.DOTALL)
    start, stop = array.span(1) if array else (0, len(text))
    decoder = json.JSONDecoder()
    rule = "each line must be a JSON object"
    line = 1
    counted = 0
    while (gap := _GAP.match(text, start)) and (start := gap.end()) < stop:
        line += text.count("\n", counted, start)
        counted = start
        try:
            value, start = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cause = f"{error.msg} at line {error.lineno}, column {error.colno}"
            raise UserError(f"{path}:{line}: {cause}: {rule}") from None
        if not isinstance(value, dict):
            raise UserError(f"{path}:{line}: {rule}, not {json.dumps(value)[:40]}")
        yield Record(path, line, with_plain_names(value), notes)


def _read_lines(path: Path, text: str, notes: Notes) -> Iterator[Record]:
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line:
            record = Record(path, number, {"text": line}, notes)
            if number == 1 and _LIKE_A_HEADER.fullmatch(line):
                record.note("look like a table's header, but only .csv and .tsv files are tables")
            if line.startswith('{"'):
                record.note("look like JSON, but the file does not start so, and is plain text")
            yield record


def read_records(path: Path, plain: bool, notes: Notes | None = None) -> Iterator[Record]:
    """If it may be `plain`, a file that is neither a table nor JSON has a `text` on each line."""
    notes = notes or Notes()
    text = re.sub("(?m)^\ufeff+", "", read_text(path))  # joined files have a BOM each
    if "\0" in text:
        line = text.partition("\0")[0].count("\n") + 1
        raise UserError(f"{path}:{line}: a NUL byte, or UTF-16 without a BOM: {_SAVE_AS}")
    if not text.strip():
        raise UserError(f"{path} is empty")

    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    is_json = re.match(r'\s*(\[\s*)?\{\s*"', text) or suffix in (".jsonl", ".ndjson", ".json")
    if plain and not is_json and suffix not in (".csv", ".tsv"):
        records = _read_lines(path, text, notes)
    elif text.lstrip().startswith("```"):
        raise UserError(f"{path}:1: remove the Markdown code fence around the data")
    elif is_json:
        records = _read_json(path, text, notes)
    else:
        records = read_table(path, text, "," if suffix == ".csv" else "\t", notes)
    for record in records:
        notes.records += 1
        yield record
