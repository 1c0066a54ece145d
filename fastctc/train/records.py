"""Reads plain text, JSON or a table as records, with errors that name the file and the line."""

import csv
import gzip
import io
import json
import re
import sys
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from fastctc.train.task import UserError, explaining

_SAVE_AS = "save the file as text in UTF-8, plain or as .gz"
_GAP = re.compile(r"[\s,]*")


class Record(NamedTuple):
    path: Path
    line: int
    fields: dict[str, Any]
    is_row: bool = False  # of a table, where numbers are text and an empty cell stands for null

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"

    def fail(self, cause: str) -> NoReturn:
        raise UserError(f"{self}: {cause}") from None

    def has(self, name: str) -> bool:
        return self.fields.get(name) not in (None, "" if self.is_row else None)

    def first_of(self, *names: str) -> str:
        """Of the names that different corpora have for one field, the one in use here."""
        return next((n for n in names if self.fields.get(n) is not None), names[0])

    def string(self, name: str) -> str:
        value = self.fields.get(name)
        if name not in self.fields:
            where = "row" if self.is_row else "line"
            self.fail(f'"{name}" is missing; the {where} has {json.dumps(list(self.fields))}')
        if not isinstance(value, str):
            self.fail(f'"{name}" must be a string, not {json.dumps(value)[:60]}')
        return value

    def text(self, name: str, value: str | None = None) -> str:
        """With accents composed, so that their two spellings give the same tokens. `value` is
        text that was made from the field."""
        value = self.string(name) if value is None else value
        if half := re.search("[\ud800-\udfff]", value):
            self.fail(f'"{name}" has half of a surrogate pair, {half[0]!a}')
        return unicodedata.normalize("NFC", value)

    def number(self, name: str, default: float) -> float:
        value = self.fields[name] if self.has(name) else default
        with suppress(ValueError):
            value = float(value) if self.is_row else value
        if type(value) not in (int, float) or not 0 <= value <= sys.float_info.max:
            self.fail(f'"{name}" must be a finite number of at least 0, not {json.dumps(value)}')
        return float(value)


def _read_text(path: Path) -> str:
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
        Record(path, line, {}).fail(f"{cause}: {_SAVE_AS}")
    # UTF-16 in the wrong byte order has neither spaces nor lines.
    if "\0" in text or (encoding.endswith("e") and not re.search("[ \n]", text)):
        line = text.partition("\0")[0].count("\n") + 1
        Record(path, line, {}).fail(f"a NUL byte, or UTF-16 without a BOM: {_SAVE_AS}")
    return re.sub("(?m)^\ufeff+", "", text)  # joined files have a BOM each


def _json(path: Path, text: str) -> Iterator[Record]:
    """Objects one after another, on any number of lines, or in one array."""
    array = re.fullmatch(r"\s*\[(.*)\]\s*", text, re.DOTALL)
    start, stop = array.span(1) if array else (0, len(text))
    line, counted, decoder = 1, 0, json.JSONDecoder()
    while (gap := _GAP.match(text, start)) and (start := gap.end()) < stop:
        line, counted = line + text.count("\n", counted, start), start
        place, rule = Record(path, line, {}), "each line must be a JSON object"
        try:
            value, start = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            place.fail(f"{error.msg} at line {error.lineno}, column {error.colno}: {rule}")
        if not isinstance(value, dict):
            place.fail(f"{rule}, not {json.dumps(value)[:40]}")
        # Otherwise "Weight" would be passed over like any field of the user's own.
        fields = {name.strip().lower(): field for name, field in value.items()}
        fields |= {name: value[name] for name in fields if value.get(name) is not None}
        yield Record(path, line, fields)


def _table(path: Path, text: str, usual: str) -> Iterator[Record]:
    header = text.lstrip("\n ").partition("\n")[0]
    delimiter = max(usual + ",;\t|", key=header.count)
    # Common Voice quotes nothing, and its sentences may open a quotation without closing it.
    quote = None if delimiter == "\t" and "sentence" in header.split("\t") else '"'
    csv.field_size_limit(2**31 - 1)
    style: Any = dict(delimiter=delimiter, skipinitialspace=f"{delimiter} " in header)
    rows = csv.reader(io.StringIO(text), quotechar=quote, strict=True, **style)
    names: list[str] = []
    place = Record(path, 1, {})
    try:
        for row in rows:
            if not names and "".join(row).strip():
                names = [name.strip().lower() for name in row]
                if twice := [name for name in names if name and names.count(name) > 1]:
                    place.fail(f'the header has "{twice[0]}" twice')
            elif "".join(row[len(names) :]).strip():
                rule = f"the header comes first, and a cell with {delimiter!r} needs quotes"
                place.fail(f"{len(row)} cells under a header of {len(names)}: {rule}")
            elif "".join(row).strip():
                yield Record(path, place.line, dict(zip(names, row, strict=False)), True)
            place = Record(path, rows.line_num + 1, {})
    except csv.Error as error:
        place.fail(f"a quote is out of place in this row ({error})")


def read_records(path: Path, plain: bool) -> Iterator[Record]:
    """If it may be `plain`, a file that is neither a table nor JSON has a `text` on each line."""
    text, suffix = _read_text(path), Path(path.name.lower().removesuffix(".gz")).suffix
    if not text.strip():
        raise UserError(f"{path} is empty")
    looks_like_json = re.match(r'\s*(\[\s*)?\{\s*"', text)
    if suffix in (".csv", ".tsv") and not looks_like_json:
        return _table(path, text, "," if suffix == ".csv" else "\t")
    if looks_like_json or suffix in (".jsonl", ".ndjson", ".json") or not plain:
        return _json(path, text)
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    return (Record(path, number, {"text": line}) for number, line in lines if line)
