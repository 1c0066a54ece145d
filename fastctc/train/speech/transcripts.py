"""The texts on a manifest's line."""

import re
from typing import NamedTuple

from fastctc.train.files.record import Record
from fastctc.train.files.tables import Row

NA = "<na>"  # A text that is not available.
NO_LANGUAGE = "<nolang>"
TRANSCRIBE = "<asr>"

_TASK = r"<asr>|<st_[\w-]+>"
_TAGS = re.compile(rf"(<[\w-]+>) ?({_TASK}) ?(?:<notimestamps> ?)?")


class Transcript(NamedTuple):
    """A text is None where it is not available."""

    tags: tuple[str, str]  # The language and the task.
    text: str | None
    text_ctc: str | None
    text_prev: str | None
    weight: float


def read_transcript(record: Record, audio_suffix: str) -> Transcript:
    def words(name: str) -> str:
        text = record.text(name)
        # A cell with several lines that names an audio file has swallowed the rows after it.
        if isinstance(record, Row) and "\n" in text and audio_suffix and audio_suffix in text:
            fix = 'write a quotation mark in a cell as """a"'
            record.fail(f'a quotation mark joins the next rows to this "{name}": {fix}')
        return " ".join(text.split())

    text = words(record.first_of("text", "transcription", "sentence"))
    if not text:
        record.note("have an empty transcript, and are learnt as clips without words")
    language = NO_LANGUAGE
    task = TRANSCRIBE
    if tagged := _TAGS.match(text):
        language, task = tagged.groups()
        text = text[tagged.end() :]

    text_ctc = text if task == TRANSCRIBE else NA
    if record.has("text_ctc"):
        text_ctc = words("text_ctc")
    text_prev = words("text_prev") if record.has("text_prev") else ""

    for name, value in (("text", text), ("text_ctc", text_ctc)):
        if stray := re.search(_TASK, value):
            record.fail(f'"{name}" has {stray[0]}: only "text" has tags, first, as <eng><asr>')
    return Transcript(
        tags=(language, task),
        text=None if text == NA else text,
        text_ctc=None if text_ctc == NA else text_ctc,
        text_prev=None if text_prev in ("", NA) else text_prev,
        weight=record.weight(),
    )
