"""Audio files of any rate and channel count, as mono at the model's rate.

`survey` decodes a file whole before training, and `load` then decodes clips of it. Both raise
`ValueError` with the cause if the file cannot be read.
"""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import soxr
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from fastctc.train.owsm.config import RATE

SLACK = 0.25  # seconds by which a header or a manifest may misstate a length
_JITTER = 0.01  # seconds by which the frames' times may stray from their lengths
_VORBIS_JITTER = 0.05  # its blocks overlap, by an amount that varies
_JOINT = 0.1  # seconds that a tag between two MP3 files may cost
_UNKNOWN_SIZE = 0x7F00_0000  # or more: what a program that writes to a pipe declares


class Recording(NamedTuple):
    """Lengths are in samples at the model's rate, and times in seconds."""

    path: Path
    codec: str
    samples: int
    states_length: bool  # so that a cut would have shown
    is_joined: bool  # from streams that each have their own clock, so it cannot be sought in
    tracks: int
    jumps: list[tuple[float, float]]  # of the clock from one frame to the next, if sound is lost
    skipped: float  # what the joints of MP3 files cost
    has_bad_packets: bool
    not_finite: list[tuple[float, float]]  # the frames with such samples
    products: NDArray[np.float64]  # of each channel with each, summed over time, if there are two

    def lost(self, start: float, end: float) -> float:
        """How much of this part does not decode."""
        lost = 0.0
        for before, after in self.jumps:
            lost += min(max(after, start), end) - min(max(before, start), end)
        return lost if lost > _JITTER else 0.0

    def cancel_out(self, channels: Sequence[int]) -> bool:
        """Whether their sum has under a tenth of the power that unrelated sounds would give."""
        products = self.products[np.ix_(channels, channels)]
        return bool(products.sum() < 0.1 * products.trace())


class _Block(NamedTuple):
    time: float
    frame: "av.AudioFrame"
    as_floats: "av.AudioResampler"

    def samples(self) -> NDArray[np.float32]:
        """(time, channels)"""
        (floats,) = self.as_floats.resample(self.frame)
        return np.asarray(floats.to_ndarray().reshape(floats.samples, -1))


class _Decoder:
    """Gives a file's first track a frame at a time."""

    def __init__(self, path: Path, container: "av.container.InputContainer") -> None:
        self.container = container
        self.stream = container.streams.audio[0]
        self.origin = float((self.stream.start_time or 0) * self.stream.time_base)
        self.bad_packets = 0
        self.codec = self.stream.codec_context
        if self.codec.name == "flac":
            self.codec.options = {"err_detect": "crccheck+explode"}
        # FFmpeg tells neither of two things about a WAV file: that it is big-endian, which it then
        # decodes as noise, and the size that it declares, which it replaces with the true one.
        with path.open("rb") as file:
            signature, size = file.read(4), file.read(4)
        self.wav_size = 0
        if signature == b"RIFF":
            self.wav_size = int.from_bytes(size, "little")
        if signature == b"RIFX":
            self.wav_size = int.from_bytes(size, "big")
            self.codec = av.CodecContext.create(re.sub("le$", "be", self.codec.name), "r")
            self.codec.rate = self.stream.rate
            self.codec.layout = self.stream.layout

    def stated_seconds(self) -> float | None:
        """None where FFmpeg works the length out from as much of the file as there is."""
        kind = self.container.format.name
        has_no_xing_header = kind == "mp3" and not self.origin
        if kind in ("aac", "ogg", "mpegts", "w64", "caf") or has_no_xing_header:
            return None
        if self.wav_size >= _UNKNOWN_SIZE:
            return None
        if self.stream.duration:
            return float(self.stream.duration * self.stream.time_base)
        if self.container.duration and len(self.container.streams) == 1:
            return float(self.container.duration / av.time_base) - self.origin
        return None

    def seek(self, seconds: float) -> None:
        place = int((self.origin + seconds) / self.stream.time_base)
        self.container.seek(place, stream=self.stream)

    def _frames(self) -> Iterator["av.AudioFrame"]:
        for packet in self.container.demux(self.stream):
            try:
                yield from self.codec.decode(packet)
            except av.FFmpegError:  # such as a tag; lost sound shows in the frames' times
                self.bad_packets += 1

    def blocks(self) -> Iterator[_Block]:
        def form(frame: "av.AudioFrame") -> tuple[str, str, int]:
            return frame.format.name, frame.layout.name, frame.rate

        tick = float(self.stream.time_base)
        end = 0.0
        for (_, _, rate), frames in itertools.groupby(self._frames(), form):
            as_floats = av.AudioResampler("flt")
            for frame in frames:
                time = end if frame.pts is None else frame.pts * tick - self.origin
                end = time + frame.samples / rate
                yield _Block(time, frame, as_floats)


@contextmanager
def _decoding(path: Path) -> Iterator[_Decoder]:
    try:
        # A relative name with a colon would be taken for a URL. Probing a WAV file is slow.
        options = {"max_probe_packets": "1"}
        with av.open(str(path.absolute()), options=options, metadata_errors="ignore") as container:
            if not container.streams.audio or not container.streams.audio[0].codec_context:
                raise ValueError(f"cannot read the audio file {path}: it has no sound")
            yield _Decoder(path, container)
    except av.PatchWelcomeError:
        cause = "FFmpeg lacks its encoding, or its rate or channels change on the way: convert it"
        raise ValueError(f"cannot read the audio file {path}: {cause}") from None
    except (av.FFmpegError, OSError) as error:
        raise ValueError(f"cannot read the audio file {path}: {error.strerror}") from None


def survey(path: Path) -> Recording:
    decoded = 0.0  # the sum of the frames' lengths
    end = 0.0  # of the last frame, by the file's clock
    jumps = []
    not_finite = []
    rates = set()
    products = np.zeros((1, 1))
    with _decoding(path) as decoder:
        codec = decoder.codec.name
        holds_floats = codec.startswith(("pcm_f", "wavpack"))
        for block in decoder.blocks():
            time = block.time
            rate = block.frame.rate
            length = block.frame.samples / rate
            channels = block.frame.layout.nb_channels
            if abs(time - end) > 0.002:  # Matroska's clock has milliseconds
                jumps.append((end, time))
            if channels > len(products):
                products = np.zeros((channels, channels))
            if holds_floats or channels > 1:  # converting takes longer than decoding
                samples = block.samples().astype(np.float64)
                if np.isfinite(samples).all():
                    products[:channels, :channels] += samples.T @ samples
                else:
                    not_finite.append((time, time + length))
            rates.add(rate)
            decoded += length
            end = round(time * rate) / rate + length
        kind = decoder.container.format.name
        tracks = len(decoder.container.streams.audio)
        stated = decoder.stated_seconds()
        expected = float((decoder.stream.duration or 0) * decoder.stream.time_base)

    is_joined = len(rates) > 1 or decoded > end + _JOINT
    if kind == "ogg":  # FFmpeg's length is the first stream's, or the last whole page's
        is_joined |= end > expected + SLACK
        is_cut = not is_joined and end < expected - SLACK
    else:
        is_cut = (stated or 0) - max(end, decoded) > (0.001 if kind == "flac" else SLACK)
    if is_cut or path.stat().st_size + 1024 < decoder.wav_size < _UNKNOWN_SIZE:
        raise ValueError(f"the audio file {path} has been cut off, or is damaged")

    skipped = 0.0
    if is_joined:
        if any(after - before > _JOINT for before, after in jumps):
            raise ValueError(f"the audio file {path} is damaged: a part of it does not decode")
        jumps = []
        not_finite = [(0.0, math.inf)] if not_finite else []
    elif end - decoded <= (_VORBIS_JITTER if codec == "vorbis" else _JITTER):
        jumps = []
    elif kind == "mp3":
        skipped = sum(after - before for before, after in jumps if 0 < after - before <= _JOINT)
        jumps = [(before, after) for before, after in jumps if after - before > _JOINT]
    return Recording(
        path=path,
        codec=codec,
        samples=round((decoded if is_joined else end) * RATE),
        states_length=stated is not None and not is_joined,
        is_joined=is_joined,
        tracks=tracks,
        jumps=jumps,
        skipped=skipped,
        has_bad_packets=decoder.bad_packets > 0,
        not_finite=not_finite,
        products=products,
    )


def _pieces(
    recording: Recording, start: int, samples: int, channels: Sequence[int]
) -> Iterator[tuple[int, NDArray[np.float32]]]:
    """The clip's part of each block, in mono, with its rate."""
    decoded = 0.0
    with _decoding(recording.path) as decoder:
        if start > RATE and not recording.is_joined:  # a lossy decoder needs the frames before
            decoder.seek(start / RATE - 1)
        for block in decoder.blocks():
            rate = block.frame.rate
            at = round((decoded if recording.is_joined else block.time) * rate)
            decoded += block.frame.samples / rate
            first = round(start * rate / RATE)
            end = round((start + samples) * rate / RATE)
            if at >= end:
                break
            part = block.samples()[max(first - at, 0) : end - at]
            if max(channels) < part.shape[1]:  # a joined file may have a stretch in mono
                part = part[:, channels]
            yield rate, np.nan_to_num(part.mean(1), posinf=0, neginf=0)


def load(recording: Recording, start: int, samples: int, channels: Sequence[int]) -> Tensor:
    """The mean of the channels, with zeros for what is not finite. It has exactly `samples`,
    though resampling may round otherwise."""
    stretches = [np.zeros(0, np.float32)]
    pieces = _pieces(recording, start, samples, channels)
    for rate, group in itertools.groupby(pieces, lambda piece: piece[0]):
        mono = np.concatenate([piece for _, piece in group])
        stretches.append(mono if rate == RATE else soxr.resample(mono, rate, RATE))
    wave = torch.from_numpy(np.concatenate(stretches))
    if (samples - len(wave)) / RATE > SLACK + recording.skipped:
        raise ValueError(f"the audio file {recording.path} has changed since the run began")
    return F.pad(wave, (0, samples - len(wave)))
