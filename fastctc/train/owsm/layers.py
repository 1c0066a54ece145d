"""The encoders' layers. Sequences have the shape (batch, time, width).

A seed's weights depend on the order in which the layers are made, so that order must stay.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastctc.train.ops import OPS
from fastctc.train.owsm.config import BINS, Config, subsampled


class Extent(NamedTuple):
    """Where a padded batch's sequences end.

    Both fields are None if there is no padding, which leaves attention its fastest kernels.
    """

    lengths: Tensor | None
    mask: Tensor | None  # (batch, 1, 1, time), and true where there is no padding

    @classmethod
    def of(cls, lengths: list[int], device: torch.device) -> "Extent":
        if min(lengths) == max(lengths):
            return cls(None, None)
        ends = torch.tensor(lengths).to(device, non_blocking=True)
        times = torch.arange(max(lengths), device=device)
        return cls(ends, times < ends[:, None, None, None])


def layer_norm(width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, eps=1e-12)


def with_positions(x: Tensor) -> Tensor:
    """Scales the sequence up, and adds the Transformer's sinusoidal positions."""
    _, time, width = x.shape
    rates = (torch.arange(0, width, 2, device=x.device) * (-math.log(10_000) / width)).exp()
    angles = torch.arange(time, device=x.device)[:, None] * rates
    return x * math.sqrt(width) + torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


class Subsampling(nn.Module):
    """The convolutions have no padding, so a clip's frames never see what follows its end."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.conv = nn.Sequential()
        for channels in (1, config.width, config.width):
            self.conv.append(nn.Conv2d(channels, config.width, kernel_size=3, stride=2))
            self.conv.append(nn.ReLU(inplace=True))
        self.out = nn.Linear(config.width * subsampled(BINS), config.width)

    def forward(self, features: Tensor) -> Tensor:
        maps = self.conv(features[:, None])  # (batch, width, time, bins)
        frames: Tensor = self.out(maps.transpose(1, 2).flatten(2))
        return frames


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.linear_q = nn.Linear(width, width)
        self.linear_k = nn.Linear(width, width)
        self.linear_v = nn.Linear(width, width)
        self.linear_out = nn.Linear(width, width)

    def forward(self, x: Tensor, source: Tensor, source_extent: Extent) -> Tensor:
        query = self.linear_q(x)
        key = self.linear_k(source)
        value = self.linear_v(source)
        attended = F.scaled_dot_product_attention(
            self._split_heads(query),
            self._split_heads(key),
            self._split_heads(value),
            source_extent.mask,
            dropout_p=self.dropout if self.training else 0.0,
        )
        output: Tensor = self.linear_out(attended.transpose(1, 2).flatten(2))
        return output

    def _split_heads(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, 2, (self.heads, -1)).transpose(1, 2)


class FeedForward(nn.Module):
    def __init__(
        self, width: int, hidden: int, activation: Callable[[Tensor], Tensor], dropout: float
    ) -> None:
        super().__init__()
        self.w_1 = nn.Linear(width, hidden)
        self.w_2 = nn.Linear(hidden, width)
        self.activation = activation
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = self.activation(self.w_1(x))
        output: Tensor = self.w_2(self.dropout(x))
        return output


class ConvGate(nn.Module):
    """Half of the channels are normalised and convolved over time, and then gate the other half."""

    def __init__(self, config: Config, ops: str) -> None:
        super().__init__()
        self.ops = ops
        self.dropout = config.dropout
        half = config.hidden // 2
        self.norm = layer_norm(half)
        self.conv = nn.Conv1d(half, half, config.kernel, groups=half)

    def forward(self, x: Tensor, extent: Extent) -> Tensor:
        return OPS[self.ops].conv_gate(
            x,
            self.norm.weight,
            self.norm.bias,
            self.conv.weight,
            self.conv.bias,
            eps=self.norm.eps,
            lengths=extent.lengths,
            activation="gelu",
            dropout_p=self.dropout if self.training else 0.0,
        )


class GatedMLP(nn.Module):
    def __init__(self, config: Config, ops: str) -> None:
        super().__init__()
        # ESPnet's Sequential also holds the GELU, which `conv_gate` applies here.
        self.channel_proj1 = nn.Sequential(nn.Linear(config.width, config.hidden))
        self.csgu = ConvGate(config, ops)
        self.channel_proj2 = nn.Linear(config.hidden // 2, config.width)

    def forward(self, x: Tensor, extent: Extent) -> Tensor:
        x = self.channel_proj1(x)
        x = self.csgu(x, extent)
        output: Tensor = self.channel_proj2(x)
        return output


class BranchformerLayer(nn.Module):
    """An E-Branchformer layer, which also attends to the prompt if it is `prompted`.

    Attention runs beside a gated MLP, and a depthwise convolution merges the two. Before and after
    them is a feed-forward block of half weight.
    """

    def __init__(self, config: Config, ops: str, prompted: bool) -> None:
        super().__init__()
        width = config.width
        self.ops = ops
        self.prompted = prompted
        self.dropout = nn.Dropout(config.dropout)
        self.norm_ff_macaron = layer_norm(width)
        self.norm_mha = layer_norm(width)
        self.norm_mlp = layer_norm(width)
        self.norm_ff = layer_norm(width)
        self.norm_final = layer_norm(width)
        self.feed_forward_macaron = FeedForward(width, config.hidden, F.silu, config.dropout)
        self.feed_forward = FeedForward(width, config.hidden, F.silu, config.dropout)
        self.attn = Attention(width, config.heads, config.dropout)
        self.cgmlp = GatedMLP(config, ops)
        both = 2 * width
        self.depthwise_conv_fusion = nn.Conv1d(both, both, config.kernel, groups=both)
        self.merge_proj = nn.Linear(both, width)
        if prompted:
            self.norm_cross_attn = layer_norm(width)
            self.cross_attn = Attention(width, config.heads, config.dropout)

    def forward(self, x: Tensor, extent: Extent, prompt: Tensor, prompt_extent: Extent) -> Tensor:
        x = x.add(self.dropout(self.feed_forward_macaron(self.norm_ff_macaron(x))), alpha=0.5)

        normed = self.norm_mha(x)
        attended = self.attn(normed, normed, extent)
        gated = self.cgmlp(self.norm_mlp(x), extent)
        merged = OPS[self.ops].depthwise_conv1d(
            self.dropout(torch.cat([attended, gated], -1)),
            self.depthwise_conv_fusion.weight,
            self.depthwise_conv_fusion.bias,
            lengths=extent.lengths,
            residual=True,
        )
        x = x + self.dropout(self.merge_proj(merged))

        x = x.add(self.dropout(self.feed_forward(self.norm_ff(x))), alpha=0.5)
        if self.prompted:
            x = x + self.dropout(self.cross_attn(self.norm_cross_attn(x), prompt, prompt_extent))
        output: Tensor = self.norm_final(x)
        return output


class PromptLayer(nn.Module):
    """A Transformer layer that normalises before each of its blocks."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.prompt_width
        self.norm1 = layer_norm(width)
        self.norm2 = layer_norm(width)
        self.self_attn = Attention(width, config.prompt_heads, dropout=0.0)
        self.feed_forward = FeedForward(width, config.prompt_hidden, F.relu, config.dropout)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, extent: Extent) -> Tensor:
        normed = self.norm1(x)
        x = x + self.dropout(self.self_attn(normed, normed, extent))
        output: Tensor = x + self.dropout(self.feed_forward(self.norm2(x)))
        return output
