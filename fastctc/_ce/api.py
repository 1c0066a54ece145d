"""The public function and module."""

from typing import Any

from torch import Tensor, nn

from fastctc._ce.function import CrossEntropyFunction
from fastctc._ce.probabilities import are_probabilities, soft_cross_entropy
from fastctc._function import call


def _on_kernels(*args: Any) -> Any:
    return call(CrossEntropyFunction, *args)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dim: int = 1,
    token_weight: Tensor | None = None,
    mask: Tensor | None = None,
    normalizer: Tensor | float | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    inplace_backward: bool = False,
) -> Tensor:
    """`token_weight * (F.cross_entropy(z, target, weight, reduction="none", ...) + z_loss *
    z.logsumexp(dim) ** 2)`, reduced, where `z` is `input` after the softcap.

    Args:
        input: logits, with any strides.
        target: class indices, shaped like `input` without `dim`. Labels are not shifted.
            Probabilities, shaped like `input`, run in plain PyTorch.
        weight: `(V,)` class weights.
        ignore_index: the target of a token that does not count.
        reduction: `"none"`, `"sum"`, or `"mean"`, which divides by `total_weight`.
        label_smoothing: as in torch.
        dim: the class dimension: -1 for `(B, T, V)`.
        token_weight: a factor for each token's loss. A zero masks its token.
        mask: false, or zero, for a token that does not count. Its logits and target are not used.
        normalizer: the divisor, in place of the total weight (`"mean"`) or of 1 (`"sum"`).
        z_loss: the coefficient of the penalty on the log-sum-exp.
        softcap: caps the logits as `softcap * tanh(input / softcap)`.
        inplace_backward: lets backward write the gradient over `input`.

    Returns:
        The loss in float32, or in float64 for float64 input. It is zero if the divisor is.
    """
    # torch.compile does not trace the `apply` that makes this choice.
    op = soft_cross_entropy if are_probabilities(input, target) else _on_kernels
    loss: Tensor = op(
        input,
        target,
        weight,
        ignore_index,
        reduction,
        label_smoothing,
        dim,
        token_weight,
        mask,
        normalizer,
        z_loss,
        softcap,
        inplace_backward,
    )
    return loss


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """`nn.CrossEntropyLoss` on `fastctc.cross_entropy`, which describes the arguments."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        dim: int = 1,
        z_loss: float = 0.0,
        softcap: float | None = None,
        inplace_backward: bool = False,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, reduction, label_smoothing)
        self.dim = dim
        self.z_loss = z_loss
        self.softcap = softcap
        self.inplace_backward = inplace_backward

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        *,
        token_weight: Tensor | None = None,
        mask: Tensor | None = None,
        normalizer: Tensor | float | None = None,
    ) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            dim=self.dim,
            token_weight=token_weight,
            mask=mask,
            normalizer=normalizer,
            z_loss=self.z_loss,
            softcap=self.softcap,
            inplace_backward=self.inplace_backward,
        )

    def extra_repr(self) -> str:
        names = ("ignore_index", "reduction", "label_smoothing", "dim", "z_loss", "softcap")
        return ", ".join(f"{n}={getattr(self, n)!r}" for n in (*names, "inplace_backward"))
