"""A speech manifest as clips with their tokens."""

import itertools
import re
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from fastctc.train import audio
from fastctc.train.notes import Notes, name_lines
from fastctc.train.owsm.config import Config
from fastctc.train.parallel import shared_map
from fastctc.train.record import Record
from fastctc.train.records import read_records
from fastctc.train.segments import Request, Segment, find_segment, read_request
from fastctc.train.tables import Row
from fastctc.train.task import UserError, explaining
from fastctc.train.vocabulary import NA, NO_LANGUAGE, TRANSCRIBE, UNKNOWN, Vocabulary

_TASK = r"<asr>|<st_[\w-]+>"
_TAGS = re.compile(rf"(<[\w-]+>) ?({_TASK}) ?(?:<notimestamps> ?)?")


class Transcript(NamedTuple):
    """A text is None where it is not available."""

    tags: tuple[str, ...]  # the language and the task
    text: str | None
    text_ctc: str | None
    text_prev: str | None
    weight: float


class Entry(NamedTuple):
    """A line of the manifest, with the fields of its `Segment` and its `Transcript`."""

    record: Record
    recording: audio.Recording
    start: int
    samples: int
    channels: list[int]
    tags: tuple[str, ...]
    text: str | None
    text_ctc: str | None
    text_prev: str | None
    weight: float

    @property
    def path(self) -> Path:
        return self.recording.path

    def load(self) -> Tensor:
        with explaining(str(self.record), ValueError):
            return audio.load(self.recording, self.start, self.samples, self.channels)


class Clip(NamedTuple):
    entry: Entry
    prefix: list[int]
    prompt: list[int]
    targets: tuple[list[int], ...]  # for text and text_ctc; empty where the clip does not count
    totals: list[float]
    counts: dict[str, int]


def _read_transcript(record: Record, audio_suffix: str) -> Transcript:
    def words(name: str) -> str:
        text = record.text(name)
        if isinstance(record, Row) and "\n" in text and audio_suffix and audio_suffix in text:
            fix = 'write a quotation mark in a cell as """a"'
            record.fail(f'a quotation mark joins the next rows to this "{name}": {fix}')
        return " ".join(text.split())

    text = words(record.first_of("text", "transcription", "sentence"))
    if not text:
        record.note("have an empty transcript, and are learnt as clips without words")
    tags: tuple[str, ...] = (NO_LANGUAGE, TRANSCRIBE)
    if tagged := _TAGS.match(text):
        tags = tagged.groups()
        text = text[tagged.end() :]
    untranslated = text if tags[1] == TRANSCRIBE else NA
    text_ctc = words("text_ctc") if record.has("text_ctc") else untranslated
    text_prev = (record.has("text_prev") and words("text_prev")) or NA
    for name, value in dict(text=text, text_ctc=text_ctc).items():
        if stray := re.search(_TASK, value):
            record.fail(f'"{name}" has {stray[0]}: only "text" has tags, first, as <eng><asr>')
    if (weight := record.weight()) != 1:
        record.notes.needs_reading(3)
    return Transcript(
        tags=tags,
        text=None if text == NA else text,
        text_ctc=None if text_ctc == NA else text_ctc,
        text_prev=None if text_prev == NA else text_prev,
        weight=weight,
    )


def _survey(path: Path) -> audio.Recording | str:
    try:
        return audio.survey(path)
    except ValueError as error:
        return str(error)


def _find_segments(requests: list[Request]) -> list[Segment]:
    """Decoding takes long, so one error names all the lines that need mending."""
    paths = list(dict.fromkeys(request.path for request in requests))
    recordings = dict(zip(paths, shared_map(_survey, paths, "checking audio"), strict=True))
    segments = []
    refusals = {}
    for number, request in enumerate(requests):
        try:
            recording = recordings[request.path]
            if isinstance(recording, str):
                request.record.fail(recording)
            segments.append(find_segment(request, recording))
        except UserError as error:
            refusals[number] = str(error)
    if refusals:
        message = refusals[min(refusals)]
        if len(refusals) > 1:
            lines = name_lines([requests[number].record.line for number in refusals])
            message += f" ({len(refusals)} clips are refused in all: {lines})"
        raise UserError(message)
    return segments


def read_entries(path: Path, notes: Notes | None = None) -> list[Entry]:
    """Every line is checked before any audio is decoded."""
    requests = []
    transcripts = []
    for record in read_records(path, plain=False, notes=notes):
        request = read_request(record)
        requests.append(request)
        transcripts.append(_read_transcript(record, request.path.suffix))
        record.note_unused()
    if not requests:
        raise UserError(f"{path} lists no clips")
    parts = zip(requests, _find_segments(requests), transcripts, strict=True)
    return [
        Entry(request.record, **segment._asdict(), **transcript._asdict())
        for request, segment, transcript in parts
    ]


def as_clip(entry: Entry, vocabulary: Vocabulary, config: Config) -> Clip:
    """As in OWSM-CTC, the targets start with the two tags that the model is also given."""
    prefix = vocabulary.numbers(entry.tags)
    frames = config.frames(entry.samples)
    texts = (entry.text, entry.text_ctc)
    wanted = [[] if text is None else prefix + vocabulary.encode(text) for text in texts]
    # A label takes a frame, and a repeated one takes a blank's too.
    targets = [
        t if len(t) + sum(a == b for a, b in itertools.pairwise(t)) <= frames else []
        for t in wanted
    ]
    prompt = vocabulary.encode(entry.text_prev or "") or vocabulary.numbers([NA])
    if targets != wanted:
        entry.record.note("are too short for their transcript, which adds nothing to the loss")
    if any(UNKNOWN in tokens for tokens in (prefix, prompt, *targets)):
        entry.record.note("have text outside the vocabulary, which becomes <unk>")
    totals = [entry.weight if target else 0.0 for target in targets]
    counts = {"too_short": int(targets != wanted)}
    return Clip(entry, prefix, prompt, tuple(targets), totals, counts)
