"""Trains a small OWSM-CTC in bfloat16 on each backend, and compares the curves with torch's.

It needs only torch. With the argument --small, it takes fewer and smaller steps.
"""

import sys
from dataclasses import replace

import torch

import fastctc
from benchmarks.training import random_batch, training_step
from fastctc.train.owsm import PRESETS, OwsmCTC

TOLERANCE = 0.05  # of the first loss


def curve(ops: str, small: bool) -> torch.Tensor:
    clips, seconds, classes, steps = (2, 1, 40, 3) if small else (4, 6, 5_002, 10)
    torch.manual_seed(0)
    model = OwsmCTC(replace(PRESETS["tiny"], classes=classes, dropout=0.0), ops).to("cuda")
    batch = random_batch(clips, seconds, 4 * seconds, classes)
    batch.audio[-1] = batch.audio[-1][: 3 * len(batch.audio[-1]) // 4]
    step = training_step(model, batch, torch.bfloat16, lr=5e-4)
    return torch.stack([step() for _ in range(steps)]).cpu()


def main(small: bool) -> str | None:
    wanted = curve("torch", small)
    wrong = []
    print("torch", wanted.tolist())
    for backend in ("triton", "cuda"):
        with fastctc.use_backend(backend):
            losses = curve("fastctc", small)
        print(backend, losses.tolist())
        falls = losses[-1] < losses[0]
        follows_torch = (losses - wanted).abs().max() <= TOLERANCE * wanted[0]
        if not (falls and follows_torch):
            wrong.append(backend)
    return f"the loss does not fall as torch's does on {' and '.join(wrong)}" if wrong else None


if __name__ == "__main__":
    sys.exit(main("--small" in sys.argv))
