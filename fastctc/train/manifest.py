"""A speech manifest as clips with their tokens."""

import functools
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from fastctc.train import audio
from fastctc.train.owsm.config import RATE, Config
from fastctc.train.records import Record, read_records
from fastctc.train.task import UserError, explaining
from fastctc.train.vocabulary import NA, NO_LANGUAGE, TRANSCRIBE, Vocabulary

_TASK = r"<asr>|<st_[\w-]+>"
_TAGS = re.compile(rf"(<[\w-]+>) ?({_TASK}) ?(?:<notimestamps> ?)?")


class Entry(NamedTuple):
    """A line of the manifest. A text is None where it is not available."""

    record: Record
    path: Path
    start: int
    samples: int
    outlasts_duration: bool
    tags: tuple[str, ...]  # the language and the task
    text: str | None
    text_ctc: str | None
    text_prev: str | None

    def load(self) -> Tensor:
        with explaining(str(self.record), ValueError):
            return audio.load(self.path, self.samples, self.start)


class Clip(NamedTuple):
    entry: Entry
    prefix: list[int]
    prompt: list[int]
    targets: tuple[list[int], ...]  # for text and text_ctc; empty where the clip does not count
    totals: list[bool]
    counts: dict[str, int]


def _sound(record: Record, count_samples: Callable[[Path], int]) -> tuple[Path, int, int, bool]:
    """The file, the clip's start and length in it, and whether it is longer than stated."""
    field = record.first_of("audio", "audio_filepath", "file_name", "path")
    folder, name = record.path.parent, record.string(field)
    in_clips = field == "path" and (folder / "clips" / name).is_file()  # as in Common Voice
    path = folder / "clips" / name if in_clips else folder / name
    with explaining(str(record), (ValueError, OSError)):
        length = count_samples(path)
    if not record.has("offset"):
        stated = record.fields.get("duration")
        longer = isinstance(stated, int | float) and stated + audio.SLACK < length / RATE
        return path, 0, length, longer
    start = record.number("offset", 0)
    end = start + record.number("duration", 0) if record.has("duration") else length / RATE
    if not start < min(end, length / RATE) or end > length / RATE + audio.SLACK:
        record.fail(f"{path} lasts {length / RATE:g} s: it has no part from {start:g} to {end:g} s")
    return path, round(start * RATE), min(round(end * RATE), length) - round(start * RATE), False


def _entry(record: Record, count_samples: Callable[[Path], int]) -> Entry:
    def words(name: str) -> str:
        return " ".join(record.text(name).split())

    text = words(record.first_of("text", "transcription", "sentence"))
    tags: tuple[str, ...] = (NO_LANGUAGE, TRANSCRIBE)
    if tagged := _TAGS.match(text):
        tags, text = tagged.groups(), text[tagged.end() :]
    untranslated = text if tags[1] == TRANSCRIBE else NA
    text_ctc = words("text_ctc") if record.has("text_ctc") else untranslated
    text_prev = (record.has("text_prev") and words("text_prev")) or NA
    for name, value in dict(text=text, text_ctc=text_ctc).items():
        if stray := re.search(_TASK, value):
            record.fail(f'"{name}" has {stray[0]}: only "text" has tags, first, as <eng><asr>')
    texts = (None if value == NA else value for value in (text, text_ctc, text_prev))
    return Entry(record, *_sound(record, count_samples), tags, *texts)


def read_entries(path: Path) -> list[Entry]:
    count_samples = functools.cache(audio.count_samples)  # a recording may hold many clips
    if entries := [_entry(record, count_samples) for record in read_records(path, plain=False)]:
        return entries
    raise UserError(f"{path} lists no clips")


def as_clip(entry: Entry, vocabulary: Vocabulary, config: Config) -> Clip:
    """As in OWSM-CTC, the targets start with the two tags that the model is also given."""
    prefix, frames = vocabulary.numbers(entry.tags), config.frames(entry.samples)
    texts = (entry.text, entry.text_ctc)
    wanted = [[] if text is None else prefix + vocabulary.encode(text) for text in texts]
    # A label takes a frame, and a repeated one takes a blank's too.
    targets = [
        t if len(t) + sum(a == b for a, b in itertools.pairwise(t)) <= frames else []
        for t in wanted
    ]
    prompt = vocabulary.encode(entry.text_prev or "") or vocabulary.numbers([NA])
    counts = {"too_short": int(targets != wanted)}
    return Clip(entry, prefix, prompt, tuple(targets), [*map(bool, targets)], counts)
