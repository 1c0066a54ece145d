"""Everything that exists only to resume the runs of earlier releases.

Their checkpoints need nothing, as they have today's format. But those releases misread some input
files, so they stored another digest of the same data than we would. run.json therefore records
`reading`, the version of the rules for input files under which the run began:

1. The first rules. Their run.json has no `reading`.
2. Tables, `offset` and MP3 files are read as they are today.
3. So are the other things that the functions below look for.

Each of those functions returns the earliest version that read its argument as we do.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from fastctc.train.files.formats import read_records
from fastctc.train.files.record import Record
from fastctc.train.files.tables import Row
from fastctc.train.options import Options, TextOptions
from fastctc.train.parallel.processes import on_first_rank, say
from fastctc.train.run.settings import READING, Description, Settings
from fastctc.train.task import AnyTask
from fastctc.train.text.chats import read_messages
from fastctc.train.text.documents import is_chat

if TYPE_CHECKING:
    from fastctc.train.speech.data import Clip
    from fastctc.train.speech.manifest import Entry

# Earlier rules took a file's length from the last frame's time after a seek.
_CODECS_EXACT_AFTER_A_SEEK = ("pcm", "flac", "mp3", "aac", "opus", "vorbis")


@on_first_rank
def settings_to_repeat(
    description: Description, settings: Settings, options: Options, task: AnyTask
) -> Settings:
    """The settings in a run.json, without the data's digest if its release misread this data."""
    stored = dict(description.settings)
    reading = description.reading or 1
    if reading >= READING or stored.get("data") == settings["data"]:
        return stored

    if isinstance(options, TextOptions):
        needed = _reading_of_text(options.data)
    else:
        needed = _reading_of_clips(task.data.examples)
    if reading < needed:
        stored.pop("data", None)
        say(
            "The data differs from what this run began with. It goes on, as that release "
            "misread tables, fields or audio like these: check that you changed nothing"
        )
    return stored


def _reading_of_text(path: Path) -> int:
    """The task keeps only tokens, so this reads the file again."""
    if not path.is_file():
        return READING  # A pipe cannot be read again, so it gets the benefit of the doubt.
    return max(
        max(_reading_of_record(record), _reading_of_chat(record))
        for record in read_records(path, plain=True)
    )


def _reading_of_clips(clips: Iterable["Clip"]) -> int:
    return max(
        max(_reading_of_record(clip.entry.record), _reading_of_entry(clip.entry)) for clip in clips
    )


def _reading_of_record(record: Record) -> int:
    if _has_renamed_weight(record):
        return 3
    if not isinstance(record, Row):
        return 1
    # Common Voice's tables were only recognised by a header in exactly its own spelling.
    header = record.header
    if not header.dialect.quoted and "sentence" not in header.source.split("\t"):
        return 3
    return 3 if record.had_added_quotes else 2


def _has_renamed_weight(record: Record) -> bool:
    return not record.has("weight") and (record.has("weights") or record.has("sample_weight"))


def _reading_of_chat(record: Record) -> int:
    if not is_chat(record):
        return 1
    if record.has("text") or record.has("completion"):  # Though empty, these hid the messages.
        return 3
    messages = read_messages(record)
    # Messages were taken as they stood: no name or role was tidied, and no system message added.
    if [message.fields for message in messages] != record.fields["messages"]:
        return 3
    turns = (message for message in messages if message.get("role") == "assistant")
    return 3 if any(map(_has_renamed_weight, turns)) else 1


def _reading_of_entry(entry: "Entry") -> int:
    record = entry.record
    recording = entry.segment.recording
    if entry.transcript.weight != 1 or record.has("channel_selector"):
        return 3
    times = ("start", "start_time", "begin_time", "end", "end_time")
    if any(record.has(name) and name in record.used for name in times):
        return 3
    if recording.is_joined or not recording.codec.startswith(_CODECS_EXACT_AFTER_A_SEEK):
        return 3
    if record.has("offset") or recording.path.suffix.lower() == ".mp3":
        return 2
    return 1
