"""Audio files of any rate and channel count, as mono at the model's rate.

`survey` decodes a file whole before training, and `load` then decodes clips of it. Both raise
`ValueError` with the cause if the file cannot be read.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soxr
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from fastctc.train.owsm.config import RATE
from fastctc.train.speech.decoder import Block, Decoder, decoding

# All of these are in seconds.
SLACK = 0.25  # A header or a manifest may misstate a length by this much.
_TICK = 0.002  # A smaller jump of a clock is rounding, since Matroska's counts milliseconds.
_JITTER = 0.01  # The frames' times may stray from their lengths by this much.
_VORBIS_JITTER = 0.05  # Its blocks overlap, by an amount that varies.
_JOINT = 0.1  # A tag between two MP3 files may cost this much.


class Span(NamedTuple):
    """A stretch of time, in seconds."""

    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


class Recording(NamedTuple):
    """What a survey found in an audio file."""

    path: Path
    codec: str
    samples: int  # Its length, at the model's rate.
    states_length: bool  # If it does, a cut would have shown.
    is_joined: bool  # Joined streams each have their own clock, so one cannot seek in them.
    tracks: int
    jumps: list[Span]  # Where the clock jumps between two frames, in a file that has lost sound.
    skipped: float  # The seconds that the joints of MP3 files cost.
    has_bad_packets: bool
    not_finite: list[Span]  # The frames with samples that are NaN or infinite.
    # The product of each channel with each, summed over time. For mono it may be left at 0.
    channel_products: NDArray[np.float64]

    @property
    def seconds(self) -> float:
        return self.samples / RATE

    @property
    def channels(self) -> int:
        return len(self.channel_products)

    def lost(self, part: Span) -> float:
        """How many seconds of this part do not decode."""

        def clamp(time: float) -> float:
            return min(max(time, part.start), part.end)

        lost = sum(clamp(jump.end) - clamp(jump.start) for jump in self.jumps)
        return lost if lost > _JITTER else 0.0

    def is_finite(self, part: Span) -> bool:
        return not any(bad.start < part.end and part.start < bad.end for bad in self.not_finite)

    def cancel_out(self, channels: Sequence[int]) -> bool:
        """Whether their sum has under a tenth of the power that unrelated sounds would give."""
        products = self.channel_products[np.ix_(channels, channels)]
        return bool(products.sum() < 0.1 * products.trace())

    def loudest(self, channels: Sequence[int]) -> int:
        return max(channels, key=lambda channel: self.channel_products[channel, channel])


class _Tally:
    """What a file's frames add up to."""

    def __init__(self, codec: str) -> None:
        self.holds_floats = codec.startswith(("pcm_f", "wavpack"))
        self.decoded = 0.0  # The sum of the frames' lengths.
        self.end = 0.0  # The end of the last frame, by the file's clock.
        self.rates: set[int] = set()
        self.jumps: list[Span] = []
        self.not_finite: list[Span] = []
        self.channel_products = np.zeros((1, 1))

    def add(self, block: Block) -> None:
        if abs(block.time - self.end) > _TICK:
            self.jumps.append(Span(self.end, block.time))
        channels = block.frame.layout.nb_channels
        if channels > len(self.channel_products):
            self.channel_products = np.zeros((channels, channels))
        # Converting takes longer than decoding, and mono integers have nothing to tell.
        if self.holds_floats or channels > 1:
            samples = block.samples().astype(np.float64)
            if np.isfinite(samples).all():
                self.channel_products[:channels, :channels] += samples.T @ samples
            else:
                self.not_finite.append(Span(block.time, block.time + block.seconds))
        self.rates.add(block.rate)
        self.decoded += block.seconds
        self.end = round(block.time * block.rate) / block.rate + block.seconds


def survey(path: Path) -> Recording:
    with decoding(path) as decoder:
        codec = decoder.codec.name
        tally = _Tally(codec)
        for block in decoder.blocks():
            tally.add(block)
        is_joined = _is_joined(decoder, tally)
        if _is_cut_off(decoder, tally, is_joined):
            raise ValueError(f"the audio file {path} has been cut off, or is damaged")
        states_length = decoder.stated_seconds() is not None and not is_joined
        tracks = len(decoder.container.streams.audio)
        end = tally.end
        # FFmpeg may trim a block too much from a short Vorbis file, whose header is right.
        if codec == "vorbis" and 0 < decoder.track_seconds() - end <= _VORBIS_JITTER:
            end = decoder.track_seconds()

    jumps = tally.jumps
    not_finite = tally.not_finite
    skipped = 0.0
    if is_joined:
        # Its clock starts again with each stream, so no fault can be pinned to a time.
        if any(jump.seconds > _JOINT for jump in jumps):
            raise ValueError(f"the audio file {path} is damaged: a part of it does not decode")
        jumps = []
        if not_finite:
            not_finite = [Span(0.0, math.inf)]
    elif tally.end - tally.decoded <= (_VORBIS_JITTER if codec == "vorbis" else _JITTER):
        jumps = []  # They cancel out, so no sound is lost.
    elif decoder.format == "mp3":
        skipped = sum(jump.seconds for jump in jumps if 0 < jump.seconds <= _JOINT)
        jumps = [jump for jump in jumps if jump.seconds > _JOINT]

    seconds = tally.decoded if is_joined else end
    return Recording(
        path=path,
        codec=codec,
        samples=round(seconds * RATE),
        states_length=states_length,
        is_joined=is_joined,
        tracks=tracks,
        jumps=jumps,
        skipped=skipped,
        has_bad_packets=decoder.bad_packets > 0,
        not_finite=not_finite,
        channel_products=tally.channel_products,
    )


def _is_joined(decoder: Decoder, tally: _Tally) -> bool:
    if len(tally.rates) > 1 or tally.decoded > tally.end + _JOINT:
        return True
    # For Ogg, FFmpeg's length is that of the first stream.
    return decoder.format == "ogg" and tally.end > decoder.track_seconds() + SLACK


def _is_cut_off(decoder: Decoder, tally: _Tally, is_joined: bool) -> bool:
    if decoder.is_short_wav():
        return True
    if decoder.format == "ogg":  # FFmpeg's length reaches to the last whole page.
        return not is_joined and tally.end < decoder.track_seconds() - SLACK
    missing = (decoder.stated_seconds() or 0) - max(tally.end, tally.decoded)
    return missing > (0.001 if decoder.format == "flac" else SLACK)


class _Piece(NamedTuple):
    rate: int
    mono: NDArray[np.float32]


def load(recording: Recording, start: int, samples: int, channels: Sequence[int]) -> Tensor:
    """The mean of the channels, with zeros for what is not finite.

    The result has exactly `samples`, though resampling may round its length otherwise.
    """
    stretches = [np.zeros(0, np.float32)]
    pieces = _pieces(recording, start, samples, channels)
    for rate, group in itertools.groupby(pieces, lambda piece: piece.rate):
        mono = np.concatenate([piece.mono for piece in group])
        if rate != RATE:
            mono = soxr.resample(mono, rate, RATE)
        stretches.append(mono)
    wave = torch.from_numpy(np.concatenate(stretches))
    missing = samples - len(wave)
    if missing / RATE > SLACK + recording.skipped:
        raise ValueError(f"the audio file {recording.path} has changed since the run began")
    return F.pad(wave, (0, missing))


def _pieces(
    recording: Recording, start: int, samples: int, channels: Sequence[int]
) -> Iterator[_Piece]:
    """The clip's part of each block, at the block's own rate."""
    decoded = 0.0
    with decoding(recording.path) as decoder:
        if start > RATE and not recording.is_joined:
            decoder.seek(start / RATE - 1)  # A lossy decoder needs the frames before the clip too.
        for block in decoder.blocks():
            time = decoded if recording.is_joined else block.time
            decoded += block.seconds
            block_start = round(time * block.rate)
            clip_start = round(start * block.rate / RATE)
            clip_end = round((start + samples) * block.rate / RATE)
            if block_start >= clip_end:
                break
            part = block.samples()[max(clip_start - block_start, 0) : clip_end - block_start]
            if max(channels) < part.shape[1]:  # A joined file may have a stretch in mono.
                part = part[:, channels]
            yield _Piece(block.rate, np.nan_to_num(part.mean(1), posinf=0, neginf=0))
