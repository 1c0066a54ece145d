"""Which sound a manifest's line means, and whether its file holds that sound."""

from pathlib import Path
from typing import NamedTuple

from fastctc.train.files.record import Record
from fastctc.train.owsm.config import RATE
from fastctc.train.speech.audio import SLACK, Recording, Span


class Request(NamedTuple):
    """The sound that a line asks for. Its times are in seconds."""

    record: Record
    path: Path
    start: float | None  # It is None for the whole file.
    duration: float | None
    may_be_cut_out: bool  # The times may be those of a longer recording that the file came from.
    channels: list[int] | None  # It is None for all of them.


class Segment(NamedTuple):
    """The sound that the line gets. Its times are in samples at the model's rate."""

    recording: Recording
    start: int
    samples: int
    channels: list[int]


def read_request(record: Record) -> Request:
    path = _read_path(record)
    duration = record.seconds("duration")
    start = record.seconds("offset")
    has_offset = start is not None
    if not has_offset:
        start = record.seconds(record.first_of("start", "start_time", "begin_time"))

    # Beside an offset and a duration, any other times are those of another recording.
    if not has_offset or duration is None:
        name = record.first_of("end", "end_time")
        end = record.seconds(name)
        if end is not None:
            start = start or 0.0
            if duration is not None and abs(start + duration - end) > 2 * SLACK:
                cause = 'the start and "duration" add up to another time'
                record.fail(f'"{name}" is {end:g}, but {cause}')
            duration = end - start

    channels = _read_channels(record)
    return Request(record, path, start, duration, may_be_cut_out=not has_offset, channels=channels)


def _read_path(record: Record) -> Path:
    field = record.first_of("audio", "audio_filepath", "file_name", "path")
    name = record.string(field)
    if not name.strip():
        record.fail(f'"{field}" is empty')
    folder = record.path.parent
    as_in_common_voice = folder / "clips" / name
    if field == "path" and as_in_common_voice.is_file():
        return as_in_common_voice
    path = folder / name
    if not path.is_file():
        record.fail(f"there is no audio file {path}")
    return path


def _read_channels(record: Record) -> list[int] | None:
    if not record.has("channel_selector"):
        return None
    value = str(record.get("channel_selector"))
    if value.strip().lower() == "average":
        return None
    numbers = [number.strip().removesuffix(".0") for number in value.strip("[] ").split(",")]
    if not all(number.isdecimal() for number in numbers):
        forms = 'a channel counted from 0, a list of them, or "average"'
        record.fail(f'"channel_selector" must be {forms}, not {value}')
    return [int(number) for number in numbers]


def find_segment(request: Request, recording: Recording) -> Segment:
    """Refuses a line whose sound the file lacks, and notes whatever is doubtful."""
    record = request.record
    place = _find_samples(request, recording)
    samples = place.stop - place.start
    part = Span(place.start / RATE, place.stop / RATE)
    if lost := recording.lost(part):
        record.fail(f"the audio file {request.path} is damaged: {lost:.2f} s of it do not decode")
    if not samples:
        record.note("have no sound at all")
    if not recording.is_finite(part):
        record.note("have samples that are NaN or infinite, which become 0")
    if recording.has_bad_packets:
        record.note("are in a file with bytes that do not decode, which may be a tag or damage")
    if recording.tracks > 1:
        record.note("are in a file with several audio tracks, of which the first is used")
    if not recording.states_length and request.duration is None:
        record.note('may have been cut off unseen: their file states no length, so add "duration"')
    return Segment(recording, place.start, samples, _choose_channels(request, recording))


def _find_samples(request: Request, recording: Recording) -> range:
    start = request.start
    if start is None or _is_cut_out_already(request, recording):
        _check_whole_file(request, recording)
        return range(recording.samples)
    length = recording.seconds
    end = length if request.duration is None else start + request.duration
    if start >= min(end, length) or end > length + SLACK:
        cause = f"it has no part from {start:g} to {end:g} s"
        request.record.fail(f"{request.path} lasts {length:g} s: {cause}")
    return range(round(start * RATE), min(round(end * RATE), recording.samples))


def _is_cut_out_already(request: Request, recording: Recording) -> bool:
    """Whether the file is as long as the clip, and that fits better than cutting the clip out."""
    if not request.may_be_cut_out or not request.start or request.duration is None:
        return False
    misfit = abs(recording.seconds - request.duration)
    overhang = request.start + request.duration - recording.seconds
    return misfit <= SLACK and misfit < overhang


def _check_whole_file(request: Request, recording: Recording) -> None:
    record = request.record
    length = recording.seconds
    stated = request.duration
    if stated is None:
        return
    if length > stated + SLACK:
        record.note('outlast their "duration" and are used whole: "offset": 0 cuts them')
    is_rounded_up = recording.states_length and stated % 1 == 0 and stated < length + 1
    if length < stated - SLACK and not is_rounded_up:
        cause = f"{request.path} lasts {length:g} s, but the line says {stated:g} s"
        record.fail(f'{cause}: the file has been cut off, or "duration" is wrong')


def _choose_channels(request: Request, recording: Recording) -> list[int]:
    record = request.record
    channels = request.channels or list(range(recording.channels))
    if max(channels) >= recording.channels:
        available = f"{request.path} has {recording.channels}, counted from 0"
        record.fail(f'"channel_selector" asks for channel {max(channels)}, but {available}')
    # Corpora count their "channel" from 0, from 1 or from A.
    names_a_channel = len(str(record.fields.get("channel")).strip()) == 1
    if recording.channels > 1 and names_a_channel and not record.has("channel_selector"):
        record.fail('"channel" is ambiguous: give "channel_selector", which counts from 0')
    if len(channels) > 1 and recording.cancel_out(channels):
        record.note("have channels that cancel each other, so the loudest is used alone")
        return [recording.loudest(channels)]
    return channels
