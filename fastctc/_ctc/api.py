"""The public function and module."""

from torch import Tensor, nn

from fastctc._ctc.arguments import Lengths
from fastctc._ctc.function import CTCLossFunction
from fastctc._function import call


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    *,
    from_logits: bool = False,
    batch_first: bool = False,
    exact_grad: bool = False,
    sample_weight: Tensor | None = None,
    normalizer: Tensor | float | None = None,
) -> Tensor:
    """`F.ctc_loss(log_probs, targets, input_lengths, target_lengths, blank, reduction,
    zero_infinity)`, on fused kernels.

    Args:
        log_probs: `(T, B, V)`, or `(T, V)` for one sample, with any strides.
        targets: `(B, S)`, padded with anything, or all targets concatenated.
        input_lengths: each sample's frames. Later frames are never used.
        target_lengths: each sample's labels.
        blank: the blank class.
        reduction: `"none"` gives each sample's weighted loss and `"sum"` their sum. `"mean"`
            divides each by its target length (at least 1), and the sum by the total weight.
        zero_infinity: give a target that cannot be aligned a zero loss and gradient, in place of
            `inf` and NaN.
        from_logits: apply `log_softmax(-1)` first, without ever storing its result.
        batch_first: `log_probs` is `(B, T, V)`.
        exact_grad: return the true derivative by `log_probs`. The default is torch's, which adds
            `exp(log_probs)` to it and is right only directly behind a log-softmax.
        sample_weight: `(B,)` factors for the losses. A zero masks its sample.
        normalizer: the divisor, in place of the total weight (`"mean"`) or of 1 (`"sum"`).

    Returns:
        The loss in float32, or in float64 for float64 input.
    """
    loss: Tensor = call(
        CTCLossFunction,
        log_probs,
        targets,
        input_lengths,
        target_lengths,
        blank,
        reduction,
        zero_infinity,
        from_logits,
        batch_first,
        exact_grad,
        sample_weight,
        normalizer,
    )
    return loss


class CTCLoss(nn.CTCLoss):
    """`nn.CTCLoss` on `fastctc.ctc_loss`, which describes the arguments."""

    def __init__(
        self,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
        *,
        from_logits: bool = False,
        batch_first: bool = False,
        exact_grad: bool = False,
    ) -> None:
        super().__init__(blank, reduction, zero_infinity)
        self.from_logits = from_logits
        self.batch_first = batch_first
        self.exact_grad = exact_grad

    def forward(
        self,
        log_probs: Tensor,
        targets: Tensor,
        input_lengths: Lengths,
        target_lengths: Lengths,
        *,
        sample_weight: Tensor | None = None,
        normalizer: Tensor | float | None = None,
    ) -> Tensor:
        return ctc_loss(
            log_probs,
            targets,
            input_lengths,
            target_lengths,
            self.blank,
            self.reduction,
            self.zero_infinity,
            from_logits=self.from_logits,
            batch_first=self.batch_first,
            exact_grad=self.exact_grad,
            sample_weight=sample_weight,
            normalizer=normalizer,
        )

    def extra_repr(self) -> str:
        names = ("blank", "reduction", "zero_infinity", "from_logits", "batch_first", "exact_grad")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
