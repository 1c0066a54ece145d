"""The conv primitive: what a backend is given and fills in. Both public ops are cases of

    n   = x, or with a norm layer_norm(act(x)); zero outside a sample's frames
    y   = bias + sum over k of weight[k] * n[t + k - left], plus n with `residual`
    out = dropout(y * act(gate)); zero past a sample's frames

`(B, T, C)` tensors share one dtype. Inputs among them have any strides, and results contiguous
rows. All other tensors are contiguous, and each parameter has a floating dtype of its own.

Every backend drops the same elements, since a checkpoint may be computed again on another.
fastctc/reference/dropout.py defines which.
"""

from typing import NamedTuple

from torch import Tensor

# In the order of the enum in csrc/conv_params.h.
ACTIVATIONS = (None, "gelu", "silu")
DRAW_BITS = 24


class ConvProblem(NamedTuple):
    """Shapes have been checked, values not: a sample with a bad length is NaN in all T frames."""

    x: Tensor
    gate: Tensor | None
    norm_weight: Tensor | None  # (C,)
    norm_bias: Tensor | None  # (C,); given if and only if norm_weight is
    weight: Tensor  # (C, 1, K)
    bias: Tensor | None  # (C,)
    lengths: Tensor | None  # int64 (B,)
    seed: Tensor | None  # int64 (); None for no dropout
    left: int
    residual: bool
    activation: str | None  # only with a norm
    eps: float
    dropout_p: float

    def dropout(self) -> tuple[int, float]:
        """The lowest draw that keeps an element, and the factor of those that are kept."""
        p = self.dropout_p
        return round(p * (1 << DRAW_BITS)), 1 / (1 - p) if p < 1 else 0.0


class ConvResults(NamedTuple):
    out: Tensor
    # Real (B, T, 2), empty without a norm: the mean and 1 / sqrt(variance + eps) of act(x) in each
    # frame that counts.
    stats: Tensor
    # int64 (B,), empty without lengths: a copy for backward, which the caller cannot change.
    lengths: Tensor


class ConvGradients(NamedTuple):
    """Each is shaped and typed like its input, or is None if nobody needs it."""

    x: Tensor | None
    gate: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
