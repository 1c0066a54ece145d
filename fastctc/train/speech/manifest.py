"""Reads a manifest, and checks its lines against their audio files."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from fastctc.train.errors import UserError, explaining
from fastctc.train.files.formats import read_records
from fastctc.train.files.notes import Notes, name_lines
from fastctc.train.files.record import Record
from fastctc.train.parallel.processes import shared_map
from fastctc.train.speech import audio
from fastctc.train.speech.segments import Request, Segment, find_segment, read_request
from fastctc.train.speech.transcripts import Transcript, read_transcript


class Entry(NamedTuple):
    """A line of the manifest: its sound and its texts."""

    record: Record
    segment: Segment
    transcript: Transcript

    def load(self) -> Tensor:
        segment = self.segment
        with explaining(str(self.record), ValueError):
            return audio.load(segment.recording, segment.start, segment.samples, segment.channels)


def read_entries(path: Path, notes: Notes | None = None) -> list[Entry]:
    """Every line is checked before any audio is decoded."""
    requests = []
    transcripts = []
    for record in read_records(path, plain=False, notes=notes):
        request = read_request(record)
        requests.append(request)
        transcripts.append(read_transcript(record, request.path.suffix))
        record.note_unused()
    if not requests:
        raise UserError(f"{path} lists no clips")
    segments = _find_segments(requests)
    return [
        Entry(request.record, segment, transcript)
        for request, segment, transcript in zip(requests, segments, transcripts, strict=True)
    ]


def _find_segments(requests: list[Request]) -> list[Segment]:
    """Decoding takes long, so one error names all the lines that need mending."""
    paths = list(dict.fromkeys(request.path for request in requests))
    surveys = dict(zip(paths, shared_map(_survey, paths, "checking audio"), strict=True))
    segments = []
    refusals = []
    refused_lines = []
    for request in requests:
        survey = surveys[request.path]
        try:
            if isinstance(survey, str):
                request.record.fail(survey)
            segments.append(find_segment(request, survey))
        except UserError as error:
            refusals.append(str(error))
            refused_lines.append(request.record.line)
    if not refusals:
        return segments
    message = refusals[0]
    if len(refusals) > 1:
        message += f" ({len(refusals)} clips are refused in all: {name_lines(refused_lines)})"
    raise UserError(message)


def _survey(path: Path) -> audio.Recording | str:
    """Returns the cause of a failure, since raising it would leave the other ranks waiting."""
    try:
        return audio.survey(path)
    except ValueError as error:
        return str(error)
