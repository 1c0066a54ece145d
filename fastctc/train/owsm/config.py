"""The model's sizes, and the lengths that follow from them."""

from dataclasses import dataclass

RATE, FFT, WINDOW, BINS = 16_000, 512, 400, 80
PREFIX = 2  # the language and the task


def subsampled(size: int) -> int:
    """What three convolutions of width 3 and stride 2 leave."""
    return (size - 7) // 8


@dataclass(frozen=True)
class Config:
    """The defaults are OWSM-CTC v3.1's. Layers are counted from 1."""

    classes: int = 50_002
    width: int = 1_024
    heads: int = 16
    layers: int = 27
    hidden: int = 4_096  # of the feed-forward blocks and of the cgMLP
    kernel: int = 31
    hop: int = 160  # samples from one frame of features to the next
    conditioned: tuple[int, ...] = (6, 12, 15, 21)  # the layers that a CTC head follows
    transcribing: int = 3  # how many of the first heads learn `text_ctc`
    prompt_width: int = 512
    prompt_heads: int = 8
    prompt_layers: int = 4
    prompt_hidden: int = 2_048
    dropout: float = 0.1
    least_seconds: int = 30  # shorter clips are filled up with silence, which counts as input

    def padded_samples(self, samples: int) -> int:
        return max(samples, self.least_seconds * RATE, 14 * self.hop)  # at least one frame

    def frames(self, samples: int) -> int:
        """How many frames the CTC heads see of a clip."""
        return PREFIX + subsampled(1 + self.padded_samples(samples) // self.hop)


PRESETS = {
    "owsm": Config(),
    # This hop leaves 25 frames a second. OWSM's 12.5 are fewer than the characters of speech.
    "tiny": Config(
        classes=0,  # as many as the vocabulary has
        width=64,
        heads=2,
        layers=3,
        hidden=256,
        hop=80,
        conditioned=(1, 2),
        transcribing=1,
        prompt_width=32,
        prompt_heads=2,
        prompt_layers=1,
        prompt_hidden=64,
        least_seconds=0,
    ),
}
