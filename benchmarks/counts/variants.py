"""How many variants of its kernels Triton compiles in a run whose shapes change."""

from collections.abc import Callable
from random import Random

import torch

import fastctc
from benchmarks.counts.owsm import owsm_model, owsm_step
from benchmarks.counts.targets import Counts
from devtools.recorder import GPU, recording, triton_caches


def _wav2vec2(random: Random) -> None:
    for _ in range(100):
        batch = random.randint(1, 32)
        time = random.randint(50, 1_750)
        frames = [time, *(random.randint(time // 2, time) for _ in range(batch - 1))]
        sizes = [int(count * random.uniform(0.1, 0.35)) for count in frames]
        x = torch.empty(batch, time, 32, device=GPU, requires_grad=True)
        targets = torch.randint(1, 32, (sum(sizes),), device=GPU)
        fastctc.ctc_loss(x.transpose(0, 1), targets, frames, sizes).backward()


def _owsm(random: Random) -> None:
    model = owsm_model(heads=2)
    for _ in range(40):
        batch = random.randint(1, 16)
        longest = random.uniform(2, 30)
        least = random.choice([longest, longest / 2])
        seconds = [random.uniform(least, longest) for _ in range(batch)]
        owsm_step(model, seconds, [int(length * random.uniform(1, 6)) for length in seconds])


def _gpt2(random: Random) -> None:
    weight = torch.empty(50_257, 768, device=GPU, requires_grad=True)
    for _ in range(100):
        batch = random.randint(1, 16)
        time = random.randint(16, 1_024)
        x = torch.empty(batch, time, 768, device=GPU, requires_grad=True)
        target = torch.randint(len(weight), (batch, time))
        target[torch.rand(batch, time) < random.choice([0, 0.2, 0.7])] = -100
        with torch.autocast("cuda", torch.bfloat16):
            loss = fastctc.linear_cross_entropy(x, weight, target.to(GPU))
        loss.backward()


_RUNS: dict[str, Callable[[Random], None]] = {
    "wav2vec2": _wav2vec2,
    "OWSM": _owsm,
    "GPT-2's head": _gpt2,
}


def compiled(backend: str) -> Counts:
    """Distinct variants that Triton chooses in seeded runs of training steps.
    wav2vec2: `ctc_loss` as transformers calls it, 100 steps, B to 32, T to 1,750, L to 0.35 T.
    OWSM: the trainer's model under autocast, 40 steps, B to 16, 2 to 30 s, half of them padded.
    GPT-2's head: `linear_cross_entropy`, 100 steps, B to 16, T to 1,024, up to 70% masked."""
    values: dict[str, float] = {}
    lines = []
    for name, run in _RUNS.items():
        torch.manual_seed(0)
        with recording(backend):
            run(Random(0))
        counts = [
            (kernel, len(caches[GPU.index][0])) for kernel, caches in triton_caches() if caches
        ]
        values[name] = sum(count for _, count in counts)
        lines.append(f"{name}: {', '.join(f'{kernel} {count}' for kernel, count in counts)}")
    return Counts(values, lines)
