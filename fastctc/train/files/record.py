"""One line or row of a data file, whose errors name the file and the line."""

import json
import re
import sys
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from fastctc.train.errors import UserError
from fastctc.train.files.notes import Notes


@dataclass
class Record:
    """It remembers which fields were read, so that the run can name the others."""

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
        """Reports this line at the run's start. `fault` follows words such as "2 of 9 clips"."""
        self.notes.faults[fault].add(self.line)

    def note_unused(self) -> None:
        """Call this once the record has been read."""
        self.notes.unused_fields.update(self.unused_fields())

    def unused_fields(self) -> list[str]:
        """The names of the fields that have a value and were never read."""
        return [
            name
            for name, value in self.fields.items()
            if name not in self.used and value not in (None, "")
        ]

    def has(self, name: str) -> bool:
        return self.fields.get(name) is not None

    def get(self, name: str) -> object:
        self.used.add(name)
        return self.fields.get(name)

    def first_of(self, *names: str) -> str:
        """Corpora have different names for one field. Gives the one in use, or else the first."""
        for name in names:
            if self.fields.get(name) is not None:
                return name
        return names[0]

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
        """The field's text with its accents composed, so that both spellings give the same tokens.

        `value` takes the field's place, for text that was made from it.
        """
        if value is None:
            value = self.string(name)
        if half := re.search("[\ud800-\udfff]", value):
            self.fail(f'"{name}" has half of a surrogate pair, {half[0]!a}')
        return unicodedata.normalize("NFC", value)

    def amount(self, name: str, value: object) -> float:
        """Requires that `value`, which comes from the field, is a finite number of at least 0."""
        is_bool = isinstance(value, bool)
        if isinstance(value, int | float) and not is_bool and 0 <= value <= sys.float_info.max:
            return float(value)
        shown = json.dumps(value, ensure_ascii=False)[:60]
        self.fail(f'"{name}" must be a finite number of at least 0, not {shown}')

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
        for name in ("weight", "weights", "sample_weight"):
            if self.has(name):
                return self.number(name)
        return 1.0
