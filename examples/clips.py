"""Reads audio and manifests for the examples on speech."""

import json
from pathlib import Path
from typing import NamedTuple

import librosa
import numpy as np
from numpy.typing import NDArray

RATE = 16_000
Audio = NDArray[np.float32]


class Clip(NamedTuple):
    audio: Audio
    text: str


def read_audio(path: Path) -> Audio:
    """One channel at 16 kHz, whatever the file has."""
    audio: Audio = librosa.load(path, sr=RATE)[0]
    return audio


def read_manifest(path: Path) -> list[Clip]:
    """Each line is like {"audio": "0001.flac", "text": "in being comparatively modern"}."""
    lines = path.read_text(encoding="utf-8-sig").split("\n")
    rows = [json.loads(line) for line in lines if line.strip()]
    if not rows:
        raise SystemExit(f"{path} lists no clips")
    return [Clip(read_audio(path.parent / row["audio"]), row["text"]) for row in rows]
