"""Runs the trainer's command in bfloat16 on generated audio.

The arguments are an empty folder and the number of steps.
"""

import json
import math
import sys
import wave
from pathlib import Path

import torch

from fastctc.train.command import main as train
from fastctc.train.owsm.config import RATE


def write_clips(folder: Path) -> Path:
    """Each letter is a tone of a fifth of a second."""
    time = torch.arange(RATE // 5) / RATE
    lines = []
    for index, text in enumerate(["BAD CAB", "FACE", "A DEAF BEE", "FED"]):
        name = f"{index}.wav"
        tones = [torch.sin(2 * math.pi * 60 * (ord(letter) % 32) * time) for letter in text]
        with wave.open(str(folder / name), "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes((10_000 * torch.cat(tones)).short().numpy().tobytes())
        lines.append(json.dumps({"audio": name, "text": text}) + "\n")
    (folder / "manifest.jsonl").write_text("".join(lines))
    return folder / "manifest.jsonl"


def main(folder: Path, steps: int) -> int | str:
    flags = [
        f"--manifest={write_clips(folder)}",
        "--preset=tiny",
        f"--steps={steps}",
        "--precision=bf16",
        "--batch-size=4",
        f"--out={folder / 'run'}",
    ]
    if status := train(["speech", *flags]):
        return status
    log = (folder / "run" / "metrics.jsonl").read_text()
    print(log)
    taken = [record for record in map(json.loads, log.splitlines()) if not record["skipped"]]
    return 0 if len(taken) == steps else f"only {len(taken)} of {steps} steps were taken"


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2])))
