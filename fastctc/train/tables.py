"""Reads a table with a header row as records."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, NoReturn

from fastctc.train.notes import Notes
from fastctc.train.record import Record
from fastctc.train.task import UserError

_DECIMAL_COMMA = re.compile(r"\d*,\d+")
_LIKE_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_REQUOTED = re.compile(r'"([^"]*(?:""[^"]*)+)"')


class Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    with_decimal_commas: set[str]  # the columns that have any


@dataclass(kw_only=True)
class Row(Record):
    """Its numbers are text, and an empty cell stands for null."""

    header: Header

    def has(self, name: str) -> bool:
        return bool(self.fields.get(name))

    def missing(self, name: str) -> NoReturn:
        cause = f'"{name}" is missing; the row has {json.dumps(list(self.fields))}'
        self.fail(f"{cause}, since line {self.header.line} is the header")

    def number(self, name: str) -> float:
        cell = self.string(name).strip()
        # Spreadsheets write semicolons where the comma is the decimal mark.
        is_clear = "," in cell and self.header.delimiter == ";"
        has_commas = name in self.header.with_decimal_commas
        if has_commas and _LIKE_THOUSANDS.fullmatch(cell) and not is_clear:
            fix = "write the column with decimal points, and without thousands separators"
            self.fail(f'"{name}" is {cell}, which may be in thousands or not: {fix}')
        value: object = cell
        with suppress(ValueError):
            value = float(cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell)
        return self.amount(name, value)

    def seconds(self, name: str) -> float | None:
        return self.number(name) if self.has(name) else None


class _Cells(NamedTuple):
    line: int
    cells: list[str]
    source: list[str]  # the lines that they were read from


def _split(
    path: Path, lines: list[str], delimiter: str, quoted: bool, spaced: bool
) -> Iterator[_Cells]:
    """The rows that are not empty."""
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(
        (line + "\n" for line in lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=spaced,
        strict=True,
    )
    done = 0
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield _Cells(done + 1, cells, lines[done : reader.line_num])
            done = reader.line_num
    except csv.Error as error:
        cause = f"a quote is out of place in this row ({error})"
        raise UserError(f"{path}:{done + 1}: {cause}") from None


def _check_for_swallowed_rows(row: Row, source: list[str]) -> None:
    """Two stray quotation marks make one cell of all the rows between them."""
    header = row.header
    parts = [line.split(header.delimiter) for line in source if line.strip()]
    if len(parts) < 2 or any(len(part) != len(header.names) for part in parts):
        return
    # Prose has commas, and code has tabs at the start of its lines.
    if header.delimiter == "\t" and len(header.names) > 1 and all(part[0] for part in parts):
        last = row.line + len(source) - 1
        fix = 'write a quotation mark in a cell as """a", or save the data as JSON Lines'
        row.fail(f"a quotation mark joins the rows from here to line {last}: {fix}")
    row.note("have quotation marks that make one cell of lines which look like rows")


def _without_added_quotes(cell: str, notes: Notes) -> str:
    """A spreadsheet puts a cell with quotation marks in quotes, and doubles them."""
    if requoted := _REQUOTED.fullmatch(cell):
        notes.needs_reading(3)
        return requoted[1].replace('""', '"')
    return cell


def read_table(path: Path, text: str, usual_delimiter: str, notes: Notes) -> Iterator[Row]:
    notes.needs_reading(2)
    lines = text.split("\n")
    top = next(number for number, line in enumerate(lines) if line.strip())
    if declared := re.fullmatch(r'"?sep=([^"\w])"?[\s,;|]*', lines[top], re.IGNORECASE):  # Excel's
        lines[top] = ""
    heading = next((line for line in lines if line.strip()), "")
    delimiter = declared[1] if declared else max(usual_delimiter + ",;\t|", key=heading.count)
    spaced = f"{delimiter} " in heading
    # Common Voice quotes nothing, and its sentences may open a quotation without closing it.
    quoted = "sentence" not in (name.strip().lower() for name in heading.split("\t"))
    quoted |= delimiter != "\t"
    if not quoted and "sentence" not in heading.split("\t"):
        notes.needs_reading(3)

    rows = list(_split(path, lines, delimiter, quoted, spaced))
    if len(rows) < 2:
        raise UserError(f"{path} has no rows under its header")
    first = rows.pop(0)
    names = [name.strip().lower() for name in first.cells]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise UserError(f'{path}:{first.line}: the header has "{twice[0]}" twice')
    named = (pair for row in rows for pair in zip(names, row.cells, strict=False))
    with_commas = {name for name, cell in named if _DECIMAL_COMMA.fullmatch(cell.strip())}
    header = Header(first.line, names, delimiter, with_commas)

    for line, cells, source in rows:
        if not quoted:
            cells = [_without_added_quotes(cell, notes) for cell in cells]
        row = Row(path, line, dict(zip(names, cells, strict=False)), notes, header=header)
        if "".join(cells[len(names) :]).strip():
            rule = f"the header comes first, and a cell with {delimiter!r} needs quotes"
            row.fail(f"{len(cells)} cells under a header of {len(names)}: {rule}")
        if any(names[len(cells) :]):
            row.note("have fewer cells than the header")
        if spaced and f"{delimiter}  " in source[0]:
            row.note("have cells that lose their first spaces, as the header's do: quote them")
        _check_for_swallowed_rows(row, source)
        yield row
