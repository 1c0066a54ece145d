"""Audio files of any rate and channel count, as mono at the model's rate.

Both functions raise `ValueError` with the cause if the file cannot be read whole.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import av
import numpy as np
import soxr
import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc.train.owsm.config import RATE

SLACK = 0.25  # seconds by which a header or a manifest may misstate a length
_UNKNOWN_SIZE = 0x7F00_0000  # or more: what a program that writes to a pipe declares
_SIZE_ORDER: dict[bytes, Any] = {b"RIFF": "little", b"RIFX": "big", b"FORM": "big"}


@contextmanager
def _stream(path: Path) -> Iterator[Any]:
    try:
        # A relative name with a colon would be taken for a URL. Probing a WAV file is slow.
        options = {"max_probe_packets": "1"}
        with av.open(str(path.absolute()), options=options, metadata_errors="ignore") as file:
            yield file.streams.audio[0]
    except (av.FFmpegError, IndexError) as error:
        cause = getattr(error, "strerror", "it has no sound")
        raise ValueError(f"cannot read the audio file {path}: {cause}") from None


def _frames(stream: Any, start: float) -> Iterator[tuple[int, Any]]:
    """Decodes from `start` seconds or earlier. Each frame comes with its first sample's number."""
    origin, decoder = stream.start_time or 0, stream.codec_context
    if decoder.name == "flac":
        decoder.options = {"err_detect": "crccheck+explode"}
    with open(stream.container.name, "rb") as file:
        if file.read(4) == b"RIFX":  # a big-endian WAV file, which FFmpeg would decode as noise
            decoder = av.CodecContext.create(re.sub("le$", "be", decoder.name), "r")
            decoder.rate, decoder.layout = stream.rate, stream.layout
    if start > 1:  # a lossy decoder needs the frames before
        stream.container.seek(origin + int((start - 1) / stream.time_base), stream=stream)
    for packet in stream.container.demux(stream):
        with suppress(av.InvalidDataError):  # such as a tag; lost sound shows in the length
            for frame in decoder.decode(packet):
                if frame.pts is None:
                    raise ValueError(f"the audio file {stream.container.name} is damaged")
                yield round((frame.pts - origin) * stream.time_base * frame.rate), frame


def count_samples(path: Path) -> int:
    """Decodes the file's end, since its header may hold a guess at the length, or none."""
    if not path.is_file():
        raise ValueError(f"there is no audio file {path}")
    with _stream(path) as stream, path.open("rb") as file:
        # FFmpeg takes a short WAV or AIFF file as it is, so see how long it should be.
        order = _SIZE_ORDER.get(file.read(4))
        size = int.from_bytes(file.read(4), order) if order else 0
        cut = file.seek(0, 2) + 1024 < size < _UNKNOWN_SIZE
        stated = float((stream.duration or 0) * stream.time_base) * (size < _UNKNOWN_SIZE)
        frames, kind = () if cut else _frames(stream, stated), stream.container.format.name
        samples = round(max(((at + f.samples) * RATE / f.rate for at, f in frames), default=0))
        guessed = kind in ("mp3", "aac") and not stream.start_time  # there is no Xing header
        if cut or (not guessed and stated - samples / RATE > (0.001 if kind == "flac" else SLACK)):
            raise ValueError(f"the audio file {path} has been cut off, or is damaged")
    return samples


def load(path: Path, samples: int, start: int = 0) -> Tensor:
    """Exactly `samples` from `start` on, though resampling may round otherwise."""
    pieces, as_floats = [np.zeros(0, np.float32)], av.AudioResampler("flt")
    with _stream(path) as stream:
        rate, rounding = stream.rate, 0.1 if stream.container.format.name == "mp3" else 0.01
        first, end = round(start * rate / RATE), round((start + samples) * rate / RATE)
        for at, frame in _frames(stream, start / RATE):
            if at >= end:
                break
            (floats,) = as_floats.resample(frame)
            mono = floats.to_ndarray().reshape(frame.samples, -1).mean(1)
            pieces.append(mono[max(first - at, 0) : end - at])
    mono = np.concatenate(pieces)
    if (lost := (end - first - len(mono)) / rate) > rounding:
        raise ValueError(f"the audio file {path} is damaged: {lost:.2f} s of it do not decode")
    wave = torch.from_numpy(mono if rate == RATE else soxr.resample(mono, rate, RATE))
    return F.pad(wave, (0, samples - len(wave)))
