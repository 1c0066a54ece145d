"""The encoders' layers. Attributes have ESPnet's names, so that weights load in both directions."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastctc
from fastctc._core.op import TABLE
from fastctc.train.owsm.config import BINS, Config, subsampled

_PLAIN = SimpleNamespace(**{name: op.plain for name, op in TABLE.items()})  # in plain PyTorch
OPS: dict[str, Any] = {"fastctc": fastctc, "torch": _PLAIN}


class Extent(NamedTuple):
    """Where a padded batch's sequences end. Both are None if there is no padding, which leaves
    attention its fastest kernels."""

    lengths: Tensor | None
    mask: Tensor | None

    @classmethod
    def of(cls, lengths: list[int], device: torch.device) -> "Extent":
        if min(lengths) == max(lengths):
            return cls(None, None)
        ends = torch.tensor(lengths).to(device, non_blocking=True)
        return cls(ends, torch.arange(max(lengths), device=device) < ends[:, None, None, None])


def layer_norm(width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, eps=1e-12)


def with_positions(x: Tensor) -> Tensor:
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
            self.conv.extend([nn.Conv2d(channels, config.width, 3, 2), nn.ReLU(inplace=True)])
        self.out = nn.Linear(config.width * subsampled(BINS), config.width)

    def forward(self, features: Tensor) -> Any:
        return self.out(self.conv(features[:, None]).transpose(1, 2).flatten(2))


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.linear_q, self.linear_k, self.linear_v, self.linear_out = (
            nn.Linear(width, width) for _ in range(4)
        )

    def forward(self, x: Tensor, source: Tensor, extent: Extent) -> Any:
        q, k, v = (
            t.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for t in (self.linear_q(x), self.linear_k(source), self.linear_v(source))
        )
        y = F.scaled_dot_product_attention(q, k, v, extent.mask, self.dropout * self.training)
        return self.linear_out(y.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(
        self, width: int, hidden: int, activation: Callable[[Tensor], Tensor], dropout: float
    ) -> None:
        super().__init__()
        self.w_1, self.w_2 = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.activation, self.dropout = activation, nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Any:
        return self.w_2(self.dropout(self.activation(self.w_1(x))))


class GatedMLP(nn.Module):
    def __init__(self, config: Config, ops: str) -> None:
        super().__init__()
        self.ops, self.dropout, half = ops, config.dropout, config.hidden // 2
        self.channel_proj1 = nn.Sequential(nn.Linear(config.width, config.hidden))
        conv = nn.Conv1d(half, half, config.kernel, groups=half)
        self.csgu = nn.ModuleDict(dict(norm=layer_norm(half), conv=conv))
        self.channel_proj2 = nn.Linear(half, config.width)

    def forward(self, x: Tensor, extent: Extent) -> Any:
        norm, conv = self.csgu.values()
        gated = OPS[self.ops].conv_gate(
            self.channel_proj1(x),
            norm.weight,
            norm.bias,
            conv.weight,
            conv.bias,
            eps=norm.eps,
            lengths=extent.lengths,
            activation="gelu",
            dropout_p=self.dropout * self.training,
        )
        return self.channel_proj2(gated)


class BranchformerLayer(nn.Module):
    """E-Branchformer: attention beside a gated MLP, merged by a depthwise convolution, between
    two half-weight feed-forward blocks."""

    def __init__(self, config: Config, ops: str, prompted: bool) -> None:
        super().__init__()
        width, dropout = config.width, config.dropout
        self.ops, self.dropout = ops, nn.Dropout(dropout)
        self.norm_ff_macaron, self.norm_mha, self.norm_mlp, self.norm_ff, self.norm_final = (
            layer_norm(width) for _ in range(5)
        )
        self.feed_forward_macaron, self.feed_forward = (
            FeedForward(width, config.hidden, F.silu, dropout) for _ in range(2)
        )
        self.attn = Attention(width, config.heads, dropout)
        self.cgmlp = GatedMLP(config, ops)
        both = 2 * width
        self.depthwise_conv_fusion = nn.Conv1d(both, both, config.kernel, groups=both)
        self.merge_proj = nn.Linear(both, width)
        self.prompted = prompted
        if prompted:
            self.norm_cross_attn = layer_norm(width)
            self.cross_attn = Attention(width, config.heads, dropout)

    def forward(self, x: Tensor, extent: Extent, prompt: Tensor, prompt_extent: Extent) -> Any:
        drop, fusion = self.dropout, self.depthwise_conv_fusion
        x = x.add(drop(self.feed_forward_macaron(self.norm_ff_macaron(x))), alpha=0.5)

        normed = self.norm_mha(x)
        branches = [self.attn(normed, normed, extent), self.cgmlp(self.norm_mlp(x), extent)]
        merged = OPS[self.ops].depthwise_conv1d(
            drop(torch.cat(branches, -1)),
            fusion.weight,
            fusion.bias,
            lengths=extent.lengths,
            residual=True,
        )
        x = x + drop(self.merge_proj(merged))

        x = x.add(drop(self.feed_forward(self.norm_ff(x))), alpha=0.5)
        if self.prompted:
            x = x + drop(self.cross_attn(self.norm_cross_attn(x), prompt, prompt_extent))
        return self.norm_final(x)


class PromptLayer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.prompt_width
        self.norm1, self.norm2 = layer_norm(width), layer_norm(width)
        self.self_attn = Attention(width, config.prompt_heads, 0.0)
        self.feed_forward = FeedForward(width, config.prompt_hidden, F.relu, config.dropout)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, extent: Extent) -> Any:
        normed = self.norm1(x)
        x = x + self.dropout(self.self_attn(normed, normed, extent))
        return x + self.dropout(self.feed_forward(self.norm2(x)))
