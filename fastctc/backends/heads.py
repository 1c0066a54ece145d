"""What the backends are given for cross-entropy and the fused output layers.

The conventions are those of `interface.py`. N is the number of tokens, B * T.
"""

from typing import NamedTuple

from torch import Tensor

FRAME_MODES = ("loss", "softmax", "gradient", "feedback")  # in the order of csrc/head_params.h


class TokenOptions(NamedTuple):
    """Logits become `z = scale * x`, then `softcap * tanh(z / softcap)` unless softcap is zero."""

    scale: float
    softcap: float
    smoothing: float
    z_loss: float


class TokenProblem(NamedTuple):
    """Shapes have been checked, values not: a token whose label is out of range gets NaN."""

    x: Tensor
    target: Tensor  # int64 (N,)
    mask: Tensor | None  # bool (N,)
    token_weight: Tensor | None  # real (N,)
    class_weight: Tensor | None  # real (V,)
    ignore_index: int
    options: TokenOptions


class TokenResults(NamedTuple):
    """A token that does not count has zero loss and weight, label -1 and undefined terms."""

    loss: Tensor  # real (N,), with the token's weight
    weight: Tensor  # real (N,): its share of the total weight
    labels: Tensor  # int32 (N,)
    # Real (N, 4): top, dense, smooth and label. The loss's derivative by x is
    # `dz/dx * (dense * exp(z - top) - smooth * class_weight)`, but `label` in the label's column.
    terms: Tensor


class TokenGradient(NamedTuple):
    """`grad = upstream / divisor` times that derivative; zero where either of the two is."""

    x: Tensor
    grad: Tensor  # from `empty_gradient`, or x itself
    labels: Tensor
    terms: Tensor
    class_weight: Tensor | None  # may be None without smoothing
    upstream: Tensor  # real (), or (N,) with any stride
    divisor: Tensor | None  # real ()
    options: TokenOptions


class FrameChunk(NamedTuple):
    """Some frames' logits in the fused CTC head, to be rewritten in place.

    Where a frame's factor g is not zero, its label columns are first overwritten with
    `label_logits`, so that the lattice and the softmax p see the same rounded values. By `mode`:

    - "loss": no more than `excess`.
    - "softmax": logits become p.
    - "gradient": logits become `g * (p - posterior)`; zeros where g is zero, NaN where it is NaN.
    - "feedback": logits become p. `feedback`, a gradient d by p, becomes that gradient plus
      `p * (d - sum(p * d))`.
    """

    logits: Tensor  # (n, V), whose rows are aligned and padded to 16 elements
    feedback: Tensor | None  # laid out as logits
    mode: str
    frames: Tensor  # int64 (n,): each row's b * T + t
    factor: Tensor  # real (B, T)
    columns: Tensor  # int32 (B, U)
    label_logits: Tensor  # real (B, T, U), of values that the dtype of logits holds exactly
    posterior: Tensor  # real (B, T, U), in the modes that use it
    label_stats: Tensor | None  # real (B, T, 2): the stats of label_logits, with excess
    # Real (B, T), filled where g is not zero: the log-sum-exp of all classes less that of the label
    # columns, or zero if the latter is -inf.
    excess: Tensor | None
    scratch: Tensor | None  # real (n, U), with feedback
