"""The model's sizes, and the lengths that follow from them."""

from dataclasses import dataclass

RATE = 16_000  # The samples in a second.
WINDOW = 400  # The samples that one frame of features is made from.
FFT = 512  # The length that a window is padded to for its Fourier transform.
BINS = 80  # The mel bins in a frame of features.
PREFIX = 2  # The frames before the sound, which hold the language and the task.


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
    hidden: int = 4_096  # The inner width of the feed-forward blocks and of the gated MLP.
    kernel: int = 31
    hop: int = 160  # The samples from one frame of features to the next.
    conditioned: tuple[int, ...] = (6, 12, 15, 21)  # The layers that a CTC head follows.
    transcribing: int = 3  # How many of the first heads learn `text_ctc`.
    prompt_width: int = 512
    prompt_heads: int = 8
    prompt_layers: int = 4
    prompt_hidden: int = 2_048
    dropout: float = 0.1
    least_seconds: int = 30  # Shorter clips are filled up with silence, which counts as input.

    def padded_samples(self, samples: int) -> int:
        one_frame = 14 * self.hop  # Subsampling would leave nothing of a shorter clip.
        return max(samples, self.least_seconds * RATE, one_frame)

    def frames(self, samples: int) -> int:
        """How many frames the CTC heads see of a clip."""
        return PREFIX + subsampled(1 + self.padded_samples(samples) // self.hop)


PRESETS = {
    "owsm": Config(),
    # This hop leaves 25 frames a second. OWSM's 12.5 are fewer than the characters of speech.
    "tiny": Config(
        classes=0,  # The vocabulary decides their number.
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
