"""From a waveform to normalised log-mel features, a clip at a time, in float32."""

import math
import random
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fastctc.train.owsm.config import BINS, FFT, RATE, WINDOW


def _mel_filters() -> Tensor:
    """Triangles of equal area on Slaney's scale, with the shape (frequencies, bins).

    That scale is linear up to 1 kHz, or 15 mels, and then gains 27 mels for each factor of 6.4.
    """
    top = 15 + 27 * math.log(RATE / 2 / 1_000, 6.4)
    mels = torch.linspace(0, top, BINS + 2, dtype=torch.float64)
    corners = torch.where(mels < 15, mels / 15, 6.4 ** ((mels - 15) / 27)) * 1_000
    low = corners[:-2]
    peak = corners[1:-1]
    high = corners[2:]
    hertz = torch.linspace(0, RATE / 2, FFT // 2 + 1, dtype=torch.float64)[:, None]
    rising = (hertz - low) / (peak - low)
    falling = (high - hertz) / (high - peak)
    triangles = torch.minimum(rising, falling).clamp(min=0)
    return (triangles * 2 / (high - low)).float()


class LogMel(nn.Module):
    def __init__(self, hop: int) -> None:
        super().__init__()
        self.hop = hop
        self.melmat = nn.Buffer(_mel_filters())
        self.window = nn.Buffer(torch.hann_window(WINDOW), persistent=False)

    def forward(self, wave: Tensor) -> Tensor:
        spectrum = torch.stft(wave, FFT, self.hop, WINDOW, self.window, return_complex=True)
        power = torch.view_as_real(spectrum).square().sum(-1)
        return (power.t() @ self.melmat).clamp(min=1e-10).log()


class Frontend(nn.Module):
    """Keeps the features out of autocast, and the filters under ESPnet's name for them."""

    def __init__(self, hop: int) -> None:
        super().__init__()
        self.logmel = LogMel(hop)

    def forward(self, wave: Tensor) -> Tensor:
        with torch.autocast(wave.device.type, enabled=False):
            features: Tensor = self.logmel(wave)
        return features


class Normalize(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(BINS))
        self.std = nn.Buffer(torch.ones(BINS))

    def fit(self, clips: Iterable[Tensor]) -> None:
        """Takes each bin's statistics from the finite frames of these features."""
        count = 0
        total = torch.zeros(BINS, dtype=torch.float64)
        total_of_squares = torch.zeros(BINS, dtype=torch.float64)
        for features in clips:
            frames = features[features.isfinite().all(1)].double()
            count += len(frames)
            total += frames.sum(0)
            total_of_squares += frames.square().sum(0)
        mean = total / max(count, 1)
        variance = total_of_squares / max(count, 1) - mean.square()
        self.mean.copy_(mean)
        self.std.copy_(variance.clamp(min=1e-2).sqrt())  # A bin may be constant.

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.std


def spec_augment(features: Tensor, seed: int) -> Tensor:
    """Zeroes two bands of under 27 bins, and ten stretches of under 5% of the frames."""
    draw = random.Random(seed)

    def random_mask(size: int, count: int, limit: int) -> Tensor:
        hidden = torch.zeros(size, dtype=torch.bool)
        for _ in range(count):
            width = draw.randrange(max(limit, 1))
            start = draw.randrange(size - width + 1)
            hidden[start : start + width] = True
        return hidden.to(features.device, non_blocking=True)

    frames = len(features)
    stretches = random_mask(frames, count=10, limit=frames // 20)
    bands = random_mask(BINS, count=2, limit=27)
    return features.masked_fill(stretches[:, None] | bands, 0)
