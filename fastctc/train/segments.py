"""Which sound a manifest's line means, and whether its file holds that sound."""

from pathlib import Path
from typing import NamedTuple

from fastctc.train.audio import SLACK, Recording
from fastctc.train.owsm.config import RATE
from fastctc.train.record import Record

_EXACT_AFTER_A_SEEK = ("pcm", "flac", "mp3", "aac", "opus", "vorbis")


class Request(NamedTuple):
    """What a line says, in seconds."""

    record: Record
    path: Path
    start: float | None  # None for the whole file
    duration: float | None
    may_be_cut_out: bool  # from a longer recording, whose times the line has kept
    channels: list[int] | None


class Segment(NamedTuple):
    recording: Recording
    start: int
    samples: int
    channels: list[int]


def _read_path(record: Record) -> Path:
    field = record.first_of("audio", "audio_filepath", "file_name", "path")
    folder = record.path.parent
    name = record.string(field)
    in_clips = field == "path" and (folder / "clips" / name).is_file()  # as in Common Voice
    path = folder / "clips" / name if in_clips else folder / name
    if not name.strip():
        record.fail(f'"{field}" is empty')
    if not path.is_file():
        record.fail(f"there is no audio file {path}")
    return path


def _read_channels(record: Record) -> list[int] | None:
    if not record.has("channel_selector"):
        return None
    record.notes.needs_reading(3)
    value = record.get("channel_selector")
    if str(value).strip().lower() == "average":
        return None
    listed = [number.strip() for number in str(value).strip("[] ").split(",")]
    if not all(number.removesuffix(".0").isdecimal() for number in listed):
        forms = 'a channel counted from 0, a list of them, or "average"'
        record.fail(f'"channel_selector" must be {forms}, not {value}')
    return [int(number.removesuffix(".0")) for number in listed]


def read_request(record: Record) -> Request:
    path = _read_path(record)
    duration = record.seconds("duration")
    start = record.seconds("offset")
    if has_offset := start is not None:
        record.notes.needs_reading(2)
    else:
        start = record.seconds(record.first_of("start", "start_time", "begin_time"))
    # Beside an offset and a duration, other times are those of another recording.
    name = record.first_of("end", "end_time")
    if (not has_offset or duration is None) and (end := record.seconds(name)) is not None:
        record.notes.needs_reading(3)
        start = start or 0.0
        if duration is not None and abs(start + duration - end) > 2 * SLACK:
            record.fail(f'"{name}" is {end:g}, but the start and "duration" add up to another time')
        duration = end - start
    if start is not None and not has_offset:
        record.notes.needs_reading(3)
    if path.suffix.lower() == ".mp3":
        record.notes.needs_reading(2)
    return Request(record, path, start, duration, not has_offset, _read_channels(record))


def _check_whole_file(request: Request, recording: Recording) -> None:
    record = request.record
    length = recording.samples / RATE
    stated = request.duration
    if stated is None:
        return
    if length > stated + SLACK:
        record.note('outlast their "duration" and are used whole: "offset": 0 cuts them')
    is_rounded = recording.states_length and stated % 1 == 0 and stated < length + 1
    if length < stated - SLACK and not is_rounded:
        cause = f"{request.path} lasts {length:g} s, but the line says {stated:g} s"
        record.fail(f'{cause}: the file has been cut off, or "duration" is wrong')


def _place(request: Request, recording: Recording) -> tuple[int, int]:
    """The first sample, and their number."""
    length = recording.samples / RATE
    start = request.start
    duration = request.duration
    if start and duration is not None and request.may_be_cut_out:
        misfit = abs(length - duration)
        if misfit <= SLACK and misfit < start + duration - length:
            start = None
    if start is None:
        _check_whole_file(request, recording)
        return 0, recording.samples
    end = length if duration is None else start + duration
    if not start < min(end, length) or end > length + SLACK:
        part = f"it has no part from {start:g} to {end:g} s"
        request.record.fail(f"{request.path} lasts {length:g} s: {part}")
    first = round(start * RATE)
    return first, min(round(end * RATE), recording.samples) - first


def _choose_channels(request: Request, recording: Recording) -> list[int]:
    record = request.record
    count = len(recording.products)
    channels = request.channels or list(range(count))
    if max(channels) >= count:
        have = f"{request.path} has {count}, counted from 0"
        record.fail(f'"channel_selector" asks for channel {max(channels)}, but {have}')
    # Corpora count it from 0, from 1 or from A.
    named = str(record.fields.get("channel")).strip()
    if count > 1 and len(named) == 1 and not record.has("channel_selector"):
        record.fail('"channel" is ambiguous: give "channel_selector", which counts from 0')
    if len(channels) > 1 and recording.cancel_out(channels):
        record.note("have channels that cancel each other, so the loudest is used alone")
        return [max(channels, key=lambda channel: recording.products[channel, channel])]
    return channels


def find_segment(request: Request, recording: Recording) -> Segment:
    record = request.record
    first, samples = _place(request, recording)
    start = first / RATE
    end = (first + samples) / RATE
    if lost := recording.lost(start, end):
        record.fail(f"the audio file {request.path} is damaged: {lost:.2f} s of it do not decode")
    # Earlier rules took the length from the last frame's time after a seek.
    if recording.is_joined or not recording.codec.startswith(_EXACT_AFTER_A_SEEK):
        record.notes.needs_reading(3)
    if not samples:
        record.note("have no sound at all")
    if any(begins < end and start < ends for begins, ends in recording.not_finite):
        record.note("have samples that are NaN or infinite, which become 0")
    if recording.has_bad_packets:
        record.note("are in a file with bytes that do not decode, which may be a tag or damage")
    if recording.tracks > 1:
        record.note("are in a file with several audio tracks, of which the first is used")
    if not recording.states_length and request.duration is None:
        record.note('may have been cut off unseen: their file states no length, so add "duration"')
    return Segment(recording, first, samples, _choose_channels(request, recording))
