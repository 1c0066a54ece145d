"""`ctc_loss`: the lattice on the label columns, and the rows primitive on the whole vocabulary."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastctc._core.checks import as_flag, require_floats
from fastctc._core.entry import entry
from fastctc._core.examples import Maker
from fastctc._core.modules import describe
from fastctc._core.op import Arguments, AutogradOp, Needs, Tensors
from fastctc._core.routes import Call, register
from fastctc._ops.ctc.label_values import check_values, labels_on, load_for_capture
from fastctc._ops.ctc.labels import MAX_TARGET_LENGTH, Lengths, Names, as_labels, example_labels
from fastctc._ops.ctc.origin import Origin, origin_of_rows
from fastctc._primitives import contiguous, empty_gradient, result_dtype
from fastctc._primitives.lattice import CtcLabels, CtcOptions, CtcProblem, empty_ctc_results
from fastctc._primitives.rows import RowGradient
from fastctc.backends.base import SHAPES_ONLY, Backend

# By `batch_first`.
_NAMES = {
    False: Names("log_probs", "log_probs", "should batch_first be True?"),
    True: Names("log_probs", "log_probs", "should batch_first be False?"),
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
) -> Call:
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
    from_logits = as_flag("from_logits", from_logits)
    batch_first = as_flag("batch_first", batch_first)
    if exact_grad is not None:
        exact_grad = as_flag("exact_grad", exact_grad)
    shape = require_floats("log_probs", log_probs).shape
    labels, ctc = as_labels(
        log_probs,
        _batch_first_shape(shape, batch_first),
        _NAMES[batch_first],
        targets,
        input_lengths,
        target_lengths,
        blank,
        reduction,
        zero_infinity,
        sample_weight,
        normalizer,
    )
    if len(shape) == 2 and ctc.reduction == "none":  # the one sample's loss has no dimensions
        ctc = CtcOptions(ctc.blank, ctc.longest, "sum", ctc.zero_infinity)

    if from_logits or exact_grad is False:
        dense = "all"
    elif exact_grad:
        dense = "none"
    else:
        dense = _DENSE_FRAMES[origin_of_rows(log_probs)]
    options = Options(ctc, from_logits, batch_first, dense)
    return _ROUTES.call_with(Inputs(log_probs, labels), options)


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
        of_torch = ["blank", "reduction", "zero_infinity"]
        return describe(self, [*of_torch, "from_logits", "batch_first", "exact_grad"])


def plain_ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    *,
    from_logits: bool = False,
    batch_first: bool = False,
    sample_weight: Tensor | None = None,
    normalizer: Tensor | float | None = None,
) -> Tensor:
    dtype = result_dtype(log_probs)
    log_probs = log_probs.log_softmax(-1, dtype) if from_logits else log_probs.to(dtype)
    if batch_first and log_probs.dim() == 3:
        log_probs = log_probs.transpose(0, 1)
    labels = (targets, input_lengths, target_lengths)
    if sample_weight is None and normalizer is None:
        return F.ctc_loss(log_probs, *labels, blank, reduction, zero_infinity)

    losses = F.ctc_loss(log_probs, *labels, blank, "none", zero_infinity)
    weight = torch.ones_like(losses) if sample_weight is None else sample_weight.to(losses)
    if reduction == "mean":
        losses = losses / torch.as_tensor(target_lengths).to(losses).clamp(min=1)
        if normalizer is None:
            normalizer = weight.abs().sum()
    losses = weight * losses
    if reduction == "none":
        return losses
    return losses.sum() / (1 if normalizer is None else normalizer)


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


class CtcLossOp(AutogradOp[Inputs, Options, Saved]):
    function_name = "CTCLossFunction"
    inputs_type = Inputs
    options_type = Options
    saved_type = Saved
    differentiable = ("log_probs",)
    sizes = (
        dict(B=2, T=9, V=6, L=3),
        dict(B=16, T=750, V=32, L=200),
        dict(B=8, T=200, V=5002, L=50),
    )

    def example(self, make: Maker, *sizes: int) -> Arguments:
        batch, time, classes, _ = sizes
        logits = make.normal(time, batch, classes)
        return dict(log_probs=logits, **example_labels(make, *sizes), from_logits=True)

    def forward(
        self, backend: Backend, inputs: Inputs, options: Options, needs: Needs
    ) -> tuple[Tensors, Saved]:
        log_probs, labels = inputs
        if log_probs.dim() == 2:
            rows = log_probs[None]
        elif options.batch_first:
            rows = log_probs
        else:
            rows = log_probs.transpose(0, 1)
        moved = labels_on(rows.device, labels)
        problem = CtcProblem(rows, moved, options.ctc, options.from_logits, any(needs))

        has_values = backend is not SHAPES_ONLY
        if has_values and options.ctc.longest == MAX_TARGET_LENGTH:
            # A longer target is refused before memory is taken for it.
            check_values(labels, rows, rows.shape, _NAMES[options.batch_first])
        found = empty_ctc_results(problem)
        all_valid = backend.ctc_forward(problem, found)
        if not all_valid:
            check_values(labels, rows, rows.shape, _NAMES[options.batch_first])
        if has_values and labels.target_lengths.is_cuda:
            load_for_capture(backend, problem, labels.targets.shape[-1], None)

        loss, scale, frames, stats, columns, posterior = found
        return (loss,), Saved(log_probs, stats, frames, scale, columns, posterior)

    def backward(
        self,
        backend: Backend,
        saved: Saved,
        options: Options,
        needs: Needs,
        upstream: Sequence[Tensor],
        may_overwrite: bool,
    ) -> Tensors:
        log_probs, stats, frames, scale, columns, posterior = saved
        assert posterior is not None  # forward knew that a gradient would be needed
        is_unbatched = log_probs.dim() == 2
        rows = log_probs[None] if is_unbatched else log_probs
        gradient = empty_gradient(rows)
        time_major = not (is_unbatched or options.batch_first)
        problem = RowGradient(
            rows,
            gradient,
            contiguous(stats),
            frames.contiguous(),
            scale.contiguous(),
            upstream[0],
            columns.contiguous(),
            posterior.contiguous(),
            options.dense,
            time_major,
        )
        backend.row_gradient(problem)
        return (gradient[0] if is_unbatched else gradient,)


_ROUTES = register(CtcLossOp(ctc_loss, plain_ctc_loss))


def _batch_first_shape(shape: torch.Size, batch_first: bool) -> tuple[int, ...]:
    """`(B, T, V)`, from the shape of `log_probs`."""
    if len(shape) == 3:
        return shape if batch_first else (shape[1], shape[0], shape[2])
    if len(shape) == 2:
        return 1, *shape
    layout = "(B, T, V)" if batch_first else "(T, B, V)"
    raise ValueError(f"log_probs must have shape {layout} or (T, V), not {tuple(shape)}")
