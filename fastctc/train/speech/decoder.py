"""Decodes an audio file with FFmpeg, a frame at a time."""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

_UNKNOWN_SIZE = 0x7F00_0000  # A program that writes a WAV file to a pipe declares this, or more.
_FORMATS_WITHOUT_LENGTH = ("aac", "ogg", "mpegts", "w64", "caf")


class Block(NamedTuple):
    """A decoded frame, with the second at which the file's clock puts its start."""

    time: float
    frame: "av.AudioFrame"
    as_floats: "av.AudioResampler"

    @property
    def rate(self) -> int:
        return int(self.frame.rate)

    @property
    def seconds(self) -> float:
        return int(self.frame.samples) / self.rate

    def samples(self) -> NDArray[np.float32]:
        """The sound, with the shape (time, channels)."""
        (floats,) = self.as_floats.resample(self.frame)
        return np.asarray(floats.to_ndarray().reshape(floats.samples, -1))


class Decoder:
    """Decodes a file's first audio track."""

    def __init__(self, path: Path, container: "av.container.InputContainer") -> None:
        self.path = path
        self.container = container
        self.format: str = container.format.name
        self.stream = container.streams.audio[0]
        self.origin = float((self.stream.start_time or 0) * self.stream.time_base)
        self.bad_packets = 0
        self.codec = self.stream.codec_context
        if self.codec.name == "flac":
            self.codec.options = {"err_detect": "crccheck+explode"}

        # FFmpeg hides two things about a WAV file: that it is big-endian, which it then decodes as
        # noise, and the size that it declares, which it replaces with the true one.
        with path.open("rb") as file:
            signature = file.read(4)
            size = file.read(4)
        self.wav_size = 0
        if signature == b"RIFF":
            self.wav_size = int.from_bytes(size, "little")
        if signature == b"RIFX":
            self.wav_size = int.from_bytes(size, "big")
            little_endian = self.codec
            self.codec = av.CodecContext.create(re.sub("le$", "be", little_endian.name), "r")
            self.codec.rate = little_endian.rate
            self.codec.layout = little_endian.layout

    def is_short_wav(self) -> bool:
        """Whether this is a WAV file with clearly fewer bytes than it declares."""
        return self.path.stat().st_size + 1024 < self.wav_size < _UNKNOWN_SIZE

    def track_seconds(self) -> float:
        """FFmpeg's idea of the track's length, or 0 if it has none."""
        return float((self.stream.duration or 0) * self.stream.time_base)

    def stated_seconds(self) -> float | None:
        """The length in the header, or None where FFmpeg works it out from the bytes it finds."""
        lacks_xing_header = self.format == "mp3" and not self.origin
        if self.format in _FORMATS_WITHOUT_LENGTH or lacks_xing_header:
            return None
        if self.wav_size >= _UNKNOWN_SIZE:
            return None
        if self.stream.duration:
            return self.track_seconds()
        if self.container.duration and len(self.container.streams) == 1:
            return float(self.container.duration / av.time_base) - self.origin
        return None

    def seek(self, seconds: float) -> None:
        place = int((self.origin + seconds) / self.stream.time_base)
        self.container.seek(place, stream=self.stream)

    def blocks(self) -> Iterator[Block]:
        def form(frame: "av.AudioFrame") -> tuple[str, str, int]:
            return frame.format.name, frame.layout.name, frame.rate

        tick = float(self.stream.time_base)
        end = 0.0
        # A resampler takes only one form of frame, and that may change in a joined file.
        for _, frames in itertools.groupby(self._frames(), form):
            as_floats = av.AudioResampler("flt")
            for frame in frames:
                time = end if frame.pts is None else frame.pts * tick - self.origin
                block = Block(time, frame, as_floats)
                end = time + block.seconds
                yield block

    def _frames(self) -> Iterator["av.AudioFrame"]:
        for packet in self.container.demux(self.stream):
            try:
                yield from self.codec.decode(packet)
            except av.FFmpegError:
                # It may be just a tag. If sound is lost, that shows in the frames' times.
                self.bad_packets += 1


@contextmanager
def decoding(path: Path) -> Iterator[Decoder]:
    """Raises a ValueError with the cause if the file cannot be read."""
    name = str(path.absolute())  # A relative name with a colon would be taken for a URL.
    options = {"max_probe_packets": "1"}  # Probing a WAV file is slow.
    try:
        with av.open(name, options=options, **_lenient_tags()) as container:
            if not container.streams.audio or not container.streams.audio[0].codec_context:
                raise ValueError(f"cannot read the audio file {path}: it has no sound")
            yield Decoder(path, container)
    except av.PatchWelcomeError:
        cause = "FFmpeg lacks its encoding, or its rate or channels change on the way: convert it"
        raise ValueError(f"cannot read the audio file {path}: {cause}") from None
    except (av.FFmpegError, OSError) as error:
        raise ValueError(f"cannot read the audio file {path}: {error.strerror}") from None


def _lenient_tags() -> dict[str, str]:
    """Before release 19, PyAV refuses a file whose tags are not UTF-8 unless it is told not to.
    Later releases accept such a file, and no longer have the option."""
    major = int(av.__version__.partition(".")[0])
    return {"metadata_errors": "ignore"} if major < 19 else {}
