"""The workloads of `fastctc check`: each op beside the plain PyTorch that it stands for."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fastctc


class Trial(NamedTuple):
    name: str
    inputs: tuple[Tensor, ...]
    ours: Callable[..., Tensor]  # each gives one number
    torchs: Callable[..., Tensor]
    rounds_inside: bool = False  # whether values on the way to it may be in half precision


class _Maker:
    """Seeded inputs."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, scale: float = 1) -> Tensor:
        return (scale * torch.randn(shape, generator=self.generator)).to(self.device, self.dtype)

    def labels(self, classes: int, *shape: int) -> Tensor:
        return torch.randint(1, classes, shape, generator=self.generator).to(self.device)

    def targets(
        self, batch: int, frames: int, classes: int, size: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        shorter = torch.arange(batch)
        return self.labels(classes, batch, size), frames - shorter, size - shorter


def _real(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _ctc(make: _Maker, batch: int, frames: int, classes: int, size: int) -> Trial:
    rest = make.targets(batch, frames, classes, size)
    return Trial(
        f"ctc_loss B={batch} T={frames} V={classes} L={size}",
        (make.normal(frames, batch, classes),),
        lambda x: fastctc.ctc_loss(x, *rest, from_logits=True),
        lambda x: F.ctc_loss(_real(x).log_softmax(-1), *rest),
    )


def _cross_entropy(make: _Maker, tokens: int, classes: int) -> Trial:
    target = make.labels(classes, tokens)
    return Trial(
        f"cross_entropy N={tokens} V={classes}",
        (make.normal(tokens, classes),),
        lambda x: fastctc.cross_entropy(x, target),
        lambda x: F.cross_entropy(_real(x), target),
    )


def _linear_cross_entropy(make: _Maker, tokens: int, width: int, classes: int) -> Trial:
    target = make.labels(classes, tokens)
    return Trial(
        f"linear_cross_entropy N={tokens} D={width} V={classes}",
        (make.normal(tokens, width), make.normal(classes, width, scale=width**-0.5)),
        lambda x, weight: fastctc.linear_cross_entropy(x, weight, target),
        lambda x, weight: F.cross_entropy(_real(F.linear(x, weight)), target),
        rounds_inside=True,
    )


def _ctc_heads(make: _Maker, batch: int, frames: int, width: int, classes: int) -> list[Trial]:
    rest, shape = make.targets(batch, frames, classes, frames // 4), f"D={width} V={classes}"
    layer = (make.normal(batch, frames, width), make.normal(classes, width, scale=width**-0.5))

    def ours(x: Tensor, weight: Tensor, cond_weight: Tensor) -> Tensor:
        loss, conditioning = fastctc.self_conditioned_ctc(x, weight, cond_weight, *rest)
        assert loss is not None
        return loss + _real(conditioning).square().sum()

    def torchs(x: Tensor, weight: Tensor, cond_weight: Tensor | None = None) -> Tensor:
        logits = F.linear(x, weight)
        loss = F.ctc_loss(_real(logits).log_softmax(-1).transpose(0, 1), *rest)
        if cond_weight is None:
            return loss
        return loss + _real(F.linear(logits.softmax(-1), cond_weight)).square().sum()

    conditioned = (*layer, make.normal(width, classes))
    return [
        Trial(
            f"linear_ctc_loss B={batch} T={frames} {shape}",
            layer,
            lambda x, weight: fastctc.linear_ctc_loss(x, weight, *rest),
            torchs,
            rounds_inside=True,
        ),
        Trial(
            f"self_conditioned_ctc B={batch} T={frames} {shape}", conditioned, ours, torchs, True
        ),
    ]


def _convolutions(make: _Maker, batch: int, frames: int, channels: int, size: int) -> list[Trial]:
    conv = (make.normal(channels, 1, size, scale=size**-0.5), make.normal(channels))
    norm = (make.normal(channels), make.normal(channels))

    def convolve(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.conv1d(x.mT, weight, bias, padding=size // 2, groups=channels).mT

    def gate(x: Tensor, norm_weight: Tensor, norm_bias: Tensor, *conv: Tensor) -> Tensor:
        a, g = F.gelu(x).chunk(2, -1)
        return a * convolve(F.layer_norm(g, (channels,), norm_weight, norm_bias), *conv)

    def power(y: Tensor) -> Tensor:
        return _real(y).square().mean()

    shape = f"B={batch} T={frames} C={channels} K={size}"
    return [
        Trial(
            f"depthwise_conv1d {shape}",
            (make.normal(batch, frames, channels), *conv),
            lambda *inputs: power(fastctc.depthwise_conv1d(*inputs)),
            lambda *inputs: power(convolve(*inputs)),
            rounds_inside=True,
        ),
        Trial(
            f"conv_gate {shape}",
            (make.normal(batch, frames, 2 * channels), *norm, *conv),
            lambda *inputs: power(fastctc.conv_gate(*inputs, activation="gelu")),
            lambda *inputs: power(gate(*inputs)),
            rounds_inside=True,
        ),
    ]


def trials(device: torch.device, small: bool) -> Iterator[Trial]:
    """`small` is for Triton's interpreter."""
    for dtype in (torch.float32, torch.bfloat16):
        make = _Maker(device, dtype)
        for shape in [(2, 30, 32, 8)] if small else [(16, 750, 32, 200), (8, 200, 5002, 50)]:
            yield _ctc(make, *shape)
        yield _cross_entropy(make, *(8, 100) if small else (512, 16_000))
        yield from _convolutions(make, *(1, 40, 16, 3) if small else (4, 200, 512, 31))
        # On many CPUs torch's own half-precision products would take minutes.
        if small or dtype == torch.float32 or device.type != "cpu":
            yield _linear_cross_entropy(make, *(8, 16, 100) if small else (1024, 128, 16_000))
            yield from _ctc_heads(make, *(2, 8, 16, 100) if small else (4, 200, 128, 5002))
