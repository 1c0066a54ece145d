"""`ctc_loss`: the lattice on the label columns, and the rows primitive on the whole vocabulary."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastctc._core.checks import as_flag, require_floats
from fastctc._core.modules import describe, settings
from fastctc._core.op import SHAPES_ONLY, Backend, Maker, Needs, Op, Tensors, entry
from fastctc._core.origin import Origin, origin_of_rows
from fastctc._ops.ctc.label_values import check_values, labels_on, load_for_capture
from fastctc._ops.ctc.labels import MAX_TARGET_LENGTH, Lengths, Names, as_labels, example_labels
from fastctc._primitives import contiguous, empty_gradient, result_dtype
from fastctc._primitives.lattice import CtcLabels, CtcOptions, CtcProblem, empty_ctc_results
from fastctc._primitives.rows import RowGradient

_SETTINGS = "blank reduction zero_infinity from_logits batch_first exact_grad"
_WIDE = dict(B=8, T=200, V=5002, L=50)
_NAMES = {
    first: Names("log_probs", "log_probs", f"should batch_first be {not first}?")
    for first in (False, True)
}
# The frames to which torch's `exp(log_probs)` is added. A log-softmax takes it out again, along
# with the error of its own rounded result.
_DENSE_FRAMES: dict[Origin, str] = {"log_softmax": "all", "unknown": "normalised", "other": "none"}


@entry(Tensor)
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
    exact_grad: bool | None = None,
    sample_weight: Tensor | None = None,
    normalizer: Tensor | float | None = None,
) -> Any:
    """`F.ctc_loss(log_probs, targets, input_lengths, target_lengths, blank, reduction,
    zero_infinity)`, on fused kernels.

    Args:
        log_probs: `(T, B, V)`, or `(T, V)` for one sample, with any strides.
        targets: `(B, S)`, padded with anything, or all targets concatenated.
        input_lengths: each sample's frames. Later frames are never used.
        target_lengths: each sample's labels.
        blank: the blank class.
        reduction: `"none"` gives each sample's weighted loss and `"sum"` their sum. `"mean"`
            divides each by its target length (at least 1), and the sum by the total weight,
            which is `sample_weight.abs().sum()`.
        zero_infinity: give a target that cannot be aligned a zero loss and gradient, in place of
            `inf` and NaN.
        from_logits: apply `log_softmax(-1)` first, without ever storing its result.
        batch_first: `log_probs` is `(B, T, V)`.
        exact_grad: True gives the true derivative by `log_probs`. False gives torch's, which adds
            `exp(log_probs)` and is right only behind a log-softmax. None gives torch's where the
            autograd graph leads to one, and the true one behind any other graph. For a leaf or a
            traced call, it gives torch's to the frames whose probabilities add up to 1.
        sample_weight: `(B,)` factors for the losses. A zero masks its sample.
        normalizer: the divisor, in place of the total weight (`"mean"`) or of 1 (`"sum"`).

    Returns:
        The loss in float32, or in float64 for float64 input.
    """
    if not type(from_logits) is type(batch_first) is bool:
        from_logits = as_flag("from_logits", from_logits)
        batch_first = as_flag("batch_first", batch_first)
    if exact_grad is not None:
        exact_grad = as_flag("exact_grad", exact_grad)
    given = require_floats("log_probs", log_probs).shape
    if len(given) not in (2, 3):
        layout = "(B, T, V)" if batch_first else "(T, B, V)"
        raise ValueError(f"log_probs must have shape {layout} or (T, V), not {tuple(given)}")
    shape = (1, *given)[-3:] if batch_first or len(given) == 2 else (given[1], given[0], given[2])
    labels = (targets, input_lengths, target_lengths, sample_weight, normalizer)
    options = (blank, reduction, zero_infinity)
    checked, ctc = as_labels(log_probs, shape, _NAMES[batch_first], labels, options)
    if len(given) == 2 and ctc.reduction == "none":
        ctc = CtcOptions(ctc.blank, ctc.longest, "sum", ctc.zero_infinity)
    if exact_grad is None and not from_logits:
        dense = _DENSE_FRAMES[origin_of_rows(log_probs)]
    else:
        dense = "none" if exact_grad and not from_logits else "all"
    return Inputs(log_probs, checked), Options(ctc, from_logits, batch_first, dense)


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
        exact_grad: bool | None = None,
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
        given = settings(self, _SETTINGS)
        given.update(sample_weight=sample_weight, normalizer=normalizer)
        return ctc_loss(log_probs, targets, input_lengths, target_lengths, **given)

    def extra_repr(self) -> str:
        return describe(self, _SETTINGS)


def plain_ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    *,
    from_logits: bool = False,
    batch_first: bool = False,
    sample_weight: Tensor | None = None,
    normalizer: Tensor | float | None = None,
) -> Tensor:
    real = result_dtype(log_probs)
    x = log_probs.log_softmax(-1, real) if from_logits else log_probs.to(real)
    x = x.transpose(0, 1) if batch_first and x.dim() == 3 else x
    labels = (targets, input_lengths, target_lengths)
    if sample_weight is None and normalizer is None:
        return F.ctc_loss(x, *labels, blank, reduction, zero_infinity)
    losses = F.ctc_loss(x, *labels, blank, "none", zero_infinity)
    weight = torch.ones_like(losses) if sample_weight is None else sample_weight.to(losses)
    if reduction == "mean":
        losses = losses / torch.as_tensor(target_lengths).to(losses).clamp(min=1)
        normalizer = weight.abs().sum() if normalizer is None else normalizer
    losses = weight * losses
    divisor = 1 if normalizer is None else normalizer
    return losses if reduction == "none" else losses.sum() / divisor


class Inputs(NamedTuple):
    log_probs: Tensor
    labels: CtcLabels


class Options(NamedTuple):
    ctc: CtcOptions
    from_logits: bool
    batch_first: bool
    dense: str  # as in `RowGradient`


class Saved(NamedTuple):
    """The input, and fields of `CtcResults`."""

    log_probs: Tensor
    stats: Tensor | None
    frames: Tensor
    scale: Tensor
    columns: Tensor
    posterior: Tensor | None


class _Op(Op, of=ctc_loss, plain=plain_ctc_loss, named="CTCLoss"):
    types, differentiable = (Inputs, Options, Saved), ("log_probs",)
    sizes = (dict(B=2, T=9, V=6, L=3), dict(B=16, T=750, V=32, L=200), _WIDE)

    def example(self, make: Maker, *sizes: int) -> dict[str, Any]:
        batch, time, classes, _ = sizes
        x = make.normal(time, batch, classes)
        return dict(log_probs=x, **example_labels(make, *sizes), from_logits=True)

    def forward(self, backend: Backend, t: Inputs, o: Options, needs: Needs) -> Any:
        x, real = t.log_probs, backend is not SHAPES_ONLY
        x = x[None] if x.dim() == 2 else x if o.batch_first else x.transpose(0, 1)
        problem = CtcProblem(x, labels_on(x.device, t.labels), o.ctc, o.from_logits, any(needs))
        if real and o.ctc.longest == MAX_TARGET_LENGTH:  # refuse a longer one before allocating
            check_values(t.labels, x, x.shape, _NAMES[o.batch_first])
        out = empty_ctc_results(problem)
        if not backend.ctc_forward(problem, out):
            check_values(t.labels, x, x.shape, _NAMES[o.batch_first])
        if real and t.labels.target_lengths.is_cuda:
            load_for_capture(backend, problem, t.labels.targets.shape[-1], None)
        loss, scale, frames, stats, columns, posterior = out
        return (loss,), (t.log_probs, stats, frames, scale, columns, posterior)

    def backward(
        self, backend: Backend, s: Saved, o: Options, needs: Needs, upstream: Any, owned: bool
    ) -> Tensors:
        x, stats, frames, scale, columns, posterior = s
        x = x[None] if (unbatched := x.dim() == 2) else x
        grad, time_major = empty_gradient(x), not (unbatched or o.batch_first)
        rows = (contiguous(stats), frames.contiguous(), scale.contiguous(), upstream[0])
        labels = (columns.contiguous(), contiguous(posterior))
        backend.row_gradient(RowGradient(x, grad, *rows, *labels, o.dense, time_major))
        return [grad[0] if unbatched else grad]
