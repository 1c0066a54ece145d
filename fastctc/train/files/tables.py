"""Reads a table with a header row as records."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, NoReturn

from fastctc.train.errors import UserError
from fastctc.train.files.notes import Notes
from fastctc.train.files.record import Record

_DECIMAL_COMMA = re.compile(r"\d*,\d+")
_LIKE_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_IN_ADDED_QUOTES = re.compile(r'"([^"]*(?:""[^"]*)+)"')
_EXCELS_DELIMITER_LINE = re.compile(r'"?sep=([^"\w])"?[\s,;|]*', re.IGNORECASE)


class Dialect(NamedTuple):
    delimiter: str
    quoted: bool  # Otherwise, quotation marks are a part of the text.
    spaced: bool  # Whether a space follows each delimiter.


class Header(NamedTuple):
    line: int
    source: str  # That line, as the file has it.
    names: list[str]  # The columns' names, stripped and in lower case.
    dialect: Dialect
    columns_with_decimal_commas: set[str]


@dataclass(kw_only=True)
class Row(Record):
    """A record whose numbers are text, and in which an empty cell stands for null."""

    header: Header
    had_added_quotes: bool  # Whether a cell has lost the quotes that a spreadsheet put around it.

    def has(self, name: str) -> bool:
        return bool(self.fields.get(name))

    def missing(self, name: str) -> NoReturn:
        cause = f'"{name}" is missing; the row has {json.dumps(list(self.fields))}'
        self.fail(f"{cause}, since line {self.header.line} is the header")

    def number(self, name: str) -> float:
        cell = self.string(name).strip()
        # Spreadsheets separate cells by semicolons where the comma is the decimal mark.
        is_clear = "," in cell and self.header.dialect.delimiter == ";"
        has_commas = name in self.header.columns_with_decimal_commas
        if has_commas and _LIKE_THOUSANDS.fullmatch(cell) and not is_clear:
            fix = "write the column with decimal points, and without thousands separators"
            self.fail(f'"{name}" is {cell}, which may be in thousands or not: {fix}')
        if _DECIMAL_COMMA.fullmatch(cell):
            cell = cell.replace(",", ".")
        value: object = cell
        with suppress(ValueError):
            value = float(cell)
        return self.amount(name, value)

    def seconds(self, name: str) -> float | None:
        return self.number(name) if self.has(name) else None


class _RawRow(NamedTuple):
    line: int
    cells: list[str]
    source: list[str]  # The lines that the cells were read from.


def read_table(path: Path, text: str, usual_delimiter: str, notes: Notes) -> Iterator[Row]:
    lines = text.split("\n")
    declared_delimiter = _take_declared_delimiter(lines)
    heading = next((line for line in lines if line.strip()), "")
    # If no delimiter is more frequent than the usual one, that one comes first and wins.
    delimiter = declared_delimiter or max(usual_delimiter + ",;\t|", key=heading.count)
    dialect = _dialect_of(heading, delimiter)

    raw_rows = list(_split(path, lines, dialect))
    if len(raw_rows) < 2:
        raise UserError(f"{path} has no rows under its header")
    first, *body = raw_rows
    header = _read_header(path, first, body, dialect)
    for raw in body:
        yield _read_row(path, raw, header, notes)


def _take_declared_delimiter(lines: list[str]) -> str | None:
    """Excel may name the delimiter in a first line such as `sep=;`. This blanks that line."""
    top = next(number for number, line in enumerate(lines) if line.strip())
    declared = _EXCELS_DELIMITER_LINE.fullmatch(lines[top])
    if not declared:
        return None
    lines[top] = ""
    return declared[1]


def _dialect_of(heading: str, delimiter: str) -> Dialect:
    # Common Voice quotes nothing, and its sentences may open a quotation without closing it.
    names = [name.strip().lower() for name in heading.split(delimiter)]
    is_common_voice = delimiter == "\t" and "sentence" in names
    return Dialect(delimiter, quoted=not is_common_voice, spaced=f"{delimiter} " in heading)


def _split(path: Path, lines: list[str], dialect: Dialect) -> Iterator[_RawRow]:
    """Gives the rows that are not empty."""
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(
        (line + "\n" for line in lines),
        delimiter=dialect.delimiter,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        skipinitialspace=dialect.spaced,
        strict=True,
    )
    lines_read = 0
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield _RawRow(lines_read + 1, cells, lines[lines_read : reader.line_num])
            lines_read = reader.line_num
    except csv.Error as error:
        cause = f"a quote is out of place in this row ({error})"
        raise UserError(f"{path}:{lines_read + 1}: {cause}") from None


def _read_header(path: Path, first: _RawRow, body: list[_RawRow], dialect: Dialect) -> Header:
    names = [name.strip().lower() for name in first.cells]
    for name in names:
        if name and names.count(name) > 1:
            raise UserError(f'{path}:{first.line}: the header has "{name}" twice')
    with_decimal_commas = set()
    for raw in body:
        for name, cell in zip(names, raw.cells, strict=False):
            if _DECIMAL_COMMA.fullmatch(cell.strip()):
                with_decimal_commas.add(name)
    return Header(first.line, first.source[0], names, dialect, with_decimal_commas)


def _read_row(path: Path, raw: _RawRow, header: Header, notes: Notes) -> Row:
    names = header.names
    dialect = header.dialect
    cells = raw.cells
    if not dialect.quoted:
        cells = [_without_added_quotes(cell) for cell in cells]
    fields: dict[str, object] = dict(zip(names, cells, strict=False))
    row = Row(path, raw.line, fields, notes, header=header, had_added_quotes=cells != raw.cells)

    if "".join(cells[len(names) :]).strip():
        rule = f"the header comes first, and a cell with {dialect.delimiter!r} needs quotes"
        row.fail(f"{len(cells)} cells under a header of {len(names)}: {rule}")
    if any(names[len(cells) :]):
        row.note("have fewer cells than the header")
    if dialect.spaced and f"{dialect.delimiter}  " in raw.source[0]:
        row.note("have cells that lose their first spaces, as the header's do: quote them")
    _check_for_swallowed_rows(row, raw.source)
    return row


def _without_added_quotes(cell: str) -> str:
    """A spreadsheet puts a cell that has quotation marks in quotes, and doubles those inside."""
    if inside := _IN_ADDED_QUOTES.fullmatch(cell):
        return inside[1].replace('""', '"')
    return cell


def _check_for_swallowed_rows(row: Row, source: list[str]) -> None:
    """Two stray quotation marks make one cell of all the rows between them."""
    delimiter = row.header.dialect.delimiter
    columns = len(row.header.names)
    possible_rows = [line.split(delimiter) for line in source if line.strip()]
    if len(possible_rows) < 2 or any(len(cells) != columns for cells in possible_rows):
        return
    # Only tabs inside a line are proof. Prose has commas, and code has tabs at a line's start.
    if delimiter == "\t" and columns > 1 and all(cells[0] for cells in possible_rows):
        last = row.line + len(source) - 1
        fix = 'write a quotation mark in a cell as """a", or save the data as JSON Lines'
        row.fail(f"a quotation mark joins the rows from here to line {last}: {fix}")
    row.note("have quotation marks that make one cell of lines which look like rows")
