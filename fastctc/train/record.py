"""One line or row of a data file, whose errors name the file and the line."""

import json
import re
import sys
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from fastctc.train.notes import Notes
from fastctc.train.task import UserError


@dataclass
class Record:
    path: Path
    line: int
    fields: dict[str, object]
    notes: Notes
    used: set[str] = field(default_factory=set)

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"

    def fail(self, cause: str) -> NoReturn:
        raise UserError(f"{self}: {cause}") from None

    def note(self, fault: str) -> None:
        """`fault` goes on from "2 of 9 clips"."""
        self.notes.faults[fault].add(self.line)

    def note_unused(self) -> None:
        """Call it once the record has been read."""
        unused = self.fields.keys() - self.used
        self.notes.unused.update(name for name in unused if self.fields[name] not in (None, ""))

    def has(self, name: str) -> bool:
        return self.fields.get(name) is not None

    def get(self, name: str) -> object:
        self.used.add(name)
        return self.fields.get(name)

    def first_of(self, *names: str) -> str:
        """Of the names that different corpora have for one field, the one in use here."""
        return next((name for name in names if self.fields.get(name) is not None), names[0])

    def missing(self, name: str) -> NoReturn:
        self.fail(f'"{name}" is missing; the line has {json.dumps(list(self.fields))}')

    def string(self, name: str) -> str:
        if name not in self.fields:
            self.missing(name)
        value = self.get(name)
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

    def amount(self, name: str, value: object) -> float:
        largest = sys.float_info.max
        if not isinstance(value, int | float) or type(value) is bool or not 0 <= value <= largest:
            shown = json.dumps(value, ensure_ascii=False)[:60]
            self.fail(f'"{name}" must be a finite number of at least 0, not {shown}')
        return float(value)

    def number(self, name: str) -> float:
        return self.amount(name, self.get(name))

    def seconds(self, name: str) -> float | None:
        """Manifests that were made from tables often have their times in quotes."""
        if not self.has(name):
            return None
        value = self.get(name)
        if isinstance(value, str):
            with suppress(ValueError):
                value = float(value)
        return self.amount(name, value)

    def weight(self) -> float:
        names = [name for name in ("weight", "weights", "sample_weight") if self.has(name)]
        if not names:
            return 1.0
        if names[0] != "weight":
            self.notes.needs_reading(3)
        return self.number(names[0])
