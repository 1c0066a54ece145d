"""Audio files of any rate and channel count, as mono at the model's rate."""

import re
from pathlib import Path

import soundfile
import soxr
import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc.train.owsm.config import RATE

_SLACK = 0.25  # seconds by which a header may overstate, as an MP3's estimate does
_UNKNOWN_SIZE = 0x7F00_0000  # or more: what a program that writes to a pipe declares


def _is_cut_off(file: soundfile.SoundFile) -> bool:
    # libsndfile takes a short WAV or AIFF file as it is, and says so only in its log.
    if sizes := re.search(r"(?:data|SSND) : (\d+) \(should be (\d+)\)", file.extra_info):
        return int(sizes[2]) + 1024 < int(sizes[1]) < _UNKNOWN_SIZE
    if file.format == "MP3" or not (file.frames and file.seekable()):
        return False  # the MP3 decoder prints errors after any seek
    file.seek(max(file.frames - 1024, 0))
    return not len(file.read(1024))


def count_samples(path: Path) -> int:
    """At the model's rate. Raises `ValueError` with the cause if the file cannot be read."""
    try:
        if not path.is_file():
            raise ValueError(f"there is no audio file {path}")
        with soundfile.SoundFile(path) as file:
            if _is_cut_off(file):
                raise ValueError(f"the audio file {path} has been cut off")
            samples: int = round(file.frames * RATE / file.samplerate)
            return samples
    except (soundfile.SoundFileError, OSError, TypeError) as error:
        raise ValueError(f"cannot read the audio file {path}: {error}") from None


def load(path: Path, samples: int) -> Tensor:
    """Exactly `samples` long, though resampling may round otherwise. Raises as above."""
    try:
        channels, rate = soundfile.read(path, dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        raise ValueError(f"cannot read the audio file {path}: {error}") from None
    found, wanted = len(channels) / rate, samples / RATE
    if found < wanted - _SLACK:
        raise ValueError(f"the audio file {path} is damaged: {found:.1f} of {wanted:.1f} s decode")
    mono = channels.mean(1)
    wave = torch.from_numpy(mono if rate == RATE else soxr.resample(mono, rate, RATE))
    return F.pad(wave, (0, samples - len(wave)))
