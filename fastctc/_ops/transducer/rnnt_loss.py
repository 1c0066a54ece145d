"""`rnnt_loss`: each cell's row is read once for the lattice, and once more for its gradient."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastctc._core.checks import as_flag, as_number, require_floats
from fastctc._core.entry import entry
from fastctc._core.examples import Maker
from fastctc._core.modules import describe
from fastctc._core.op import Arguments, AutogradOp, Needs, Tensors
from fastctc._core.routes import Call, register
from fastctc._ops.ctc.labels import Lengths, Names
from fastctc._ops.transducer.arguments import (
    Durations,
    LossOptions,
    as_transducer_labels,
    example_labels,
)
from fastctc._ops.transducer.plain import plain_rnnt_loss
from fastctc._ops.transducer.samples import read_samples, reduce_losses, with_gradient
from fastctc._primitives import result_dtype
from fastctc._primitives.cells import TOKEN_FIELDS, CellGradient, CellRows, Transcripts
from fastctc._primitives.lattice import CtcLabels
from fastctc._primitives.transducer import TransducerProblem, TransducerResults
from fastctc.backends.base import Backend

_NAMES = Names("logits", "logits", "B comes first", lengths="logit_lengths", states="logits")


@entry(Tensor)
def rnnt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = -1,
    clamp: float = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
    *,
    durations: Durations = None,
    sigma: float = 0.0,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    zero_infinity: bool = False,
    sample_weight: Tensor | None = None,
    normalizer: Tensor | float | None = None,
) -> Call:
    """`torchaudio.functional.rnnt_loss` on fused kernels, and with `durations` the loss of a
    token-and-duration transducer (TDT).

    It is the negative log of the total probability of the paths from cell (0, 0) to the end. A
    blank leads from cell (t, u) to (t + 1, u), and label u to (t, u + 1).

    Args:
        logits: `(B, T, U + 1, V)`, with any strides.
        targets: `(B, U)`, padded with anything.
        logit_lengths: each sample's frames. The cells past a sample's lengths are never used.
        target_lengths: each sample's labels.
        blank: the blank class. A negative one counts from the last class that is no duration.
        clamp: if above zero, a bound on the size of each sample's gradient by a token's logit.
        reduction: `"none"` gives each sample's weighted loss and `"sum"` their sum. `"mean"`
            divides that by the total weight, which is `sample_weight.abs().sum()`, or else B.
        fused_log_softmax: False if `logits` are log-probabilities already.
        durations: the frames that an arc may take, such as `(0, 1, 2, 3, 4)`. The last classes
            stand for them, and have a softmax of their own.
        sigma: is taken from the log-probability of every arc.
        fastemit_lambda: the gradient through the labels' probabilities is multiplied by 1 plus
            this. The loss does not change.
        delay_penalty: this times `(T - 1) / 2 - t` is added to each label's log-probability.
        zero_infinity: give a sample that has no path a zero loss and gradient, in place of `inf`
            and NaN.
        sample_weight: `(B,)` factors for the losses. A zero masks its sample.
        normalizer: the divisor, in place of the total weight (`"mean"`) or of 1 (`"sum"`).

    Returns:
        The loss in float32, or in float64 for float64 input.
    """
    shape = require_floats("logits", logits).shape
    if len(shape) != 4 or shape[2] == 0:
        raise ValueError(f"logits must have shape (B, T, U + 1, V), not {tuple(shape)}")
    labels, loss = as_transducer_labels(
        logits,
        (shape[0], shape[1], shape[2], shape[3]),
        _NAMES,
        targets,
        logit_lengths,
        target_lengths,
        blank=blank,
        reduction=reduction,
        durations=durations,
        sigma=sigma,
        fastemit_lambda=fastemit_lambda,
        delay_penalty=delay_penalty,
        zero_infinity=zero_infinity,
        sample_weight=sample_weight,
        normalizer=normalizer,
    )
    from_logits = as_flag("fused_log_softmax", fused_log_softmax)
    options = Options(loss, as_number("clamp", clamp), from_logits)
    return _ROUTES.call_with(Inputs(logits, labels), options)


class RNNTLoss(nn.Module):
    """`torchaudio.transforms.RNNTLoss` on `fastctc.rnnt_loss`, which describes the arguments."""

    def __init__(
        self,
        blank: int = -1,
        clamp: float = -1,
        reduction: str = "mean",
        fused_log_softmax: bool = True,
        *,
        durations: Durations = None,
        sigma: float = 0.0,
        fastemit_lambda: float = 0.0,
        delay_penalty: float = 0.0,
        zero_infinity: bool = False,
    ) -> None:
        super().__init__()
        self.blank = blank
        self.clamp = clamp
        self.reduction = reduction
        self.fused_log_softmax = fused_log_softmax
        self.durations = durations
        self.sigma = sigma
        self.fastemit_lambda = fastemit_lambda
        self.delay_penalty = delay_penalty
        self.zero_infinity = zero_infinity

    def forward(
        self,
        logits: Tensor,
        targets: Tensor,
        logit_lengths: Lengths,
        target_lengths: Lengths,
        *,
        sample_weight: Tensor | None = None,
        normalizer: Tensor | float | None = None,
    ) -> Tensor:
        return rnnt_loss(
            logits,
            targets,
            logit_lengths,
            target_lengths,
            self.blank,
            self.clamp,
            self.reduction,
            self.fused_log_softmax,
            durations=self.durations,
            sigma=self.sigma,
            fastemit_lambda=self.fastemit_lambda,
            delay_penalty=self.delay_penalty,
            zero_infinity=self.zero_infinity,
            sample_weight=sample_weight,
            normalizer=normalizer,
        )

    def extra_repr(self) -> str:
        of_torchaudio = ["blank", "clamp", "reduction", "fused_log_softmax"]
        of_arcs = ["durations", "sigma", "fastemit_lambda", "delay_penalty"]
        return describe(self, [*of_torchaudio, *of_arcs, "zero_infinity"])


class Inputs(NamedTuple):
    logits: Tensor
    labels: CtcLabels


class Options(NamedTuple):
    loss: LossOptions
    clamp: float
    from_logits: bool


class Saved(NamedTuple):
    logits: Tensor
    terms: Tensor | None  # as in `TransducerResults`
    scale: Tensor  # from `reduce_losses`
    # The `Transcripts`.
    frames: Tensor
    sizes: Tensor
    labels: Tensor


class RnntLossOp(AutogradOp[Inputs, Options, Saved]):
    function_name = "RNNTLossFunction"
    inputs_type = Inputs
    options_type = Options
    saved_type = Saved
    differentiable = ("logits",)
    sizes = (
        dict(B=2, T=5, U=3, V=11, durations=0),
        dict(B=4, T=100, U=25, V=1025, durations=0),
        dict(B=4, T=100, U=25, V=129, durations=5),
    )

    def example(self, make: Maker, *sizes: int) -> Arguments:
        batch, time, longest, tokens, durations = sizes
        return dict(
            logits=make.normal(batch, time, longest + 1, tokens + durations),
            logit_lengths=make.lengths(batch, time),
            **example_labels(make, batch, tokens, longest, durations),
        )

    def forward(
        self, backend: Backend, inputs: Inputs, options: Options, needs: Needs
    ) -> tuple[Tensors, Saved]:
        logits, labels = inputs
        batch, time, states, classes = logits.shape
        durations = options.loss.duration_count()
        shape = (batch, time, states, classes - durations)
        samples = read_samples(backend, logits, shape, labels, _NAMES)
        transcripts = samples.transcripts

        real = result_dtype(logits)
        scores = logits.new_empty(batch, time, states, TOKEN_FIELDS + durations, dtype=real)
        arcs = options.loss.arcs(classes, options.from_logits)
        rows = CellRows(logits, None, transcripts, arcs.blank, options.from_logits)
        backend.cell_scores(rows, scores)

        problem = TransducerProblem(scores, transcripts, arcs)
        terms = scores if any(needs) else None
        found = TransducerResults(nll=scores.new_empty(batch), shares=None, terms=terms)
        backend.transducer_lattice(problem, found)
        loss, scale = reduce_losses(found.nll, samples, options.loss)
        return (loss,), Saved(logits, terms, scale, *transcripts)

    def backward(
        self,
        backend: Backend,
        saved: Saved,
        options: Options,
        needs: Needs,
        upstream: Sequence[Tensor],
        may_overwrite: bool,
    ) -> Tensors:
        assert saved.terms is not None  # forward knew that a gradient would be needed
        transcripts = Transcripts(saved.frames, saved.sizes, saved.labels)
        transcripts, factor = with_gradient(transcripts, saved.scale, upstream[0])
        blank = options.loss.blank_among(saved.logits.shape[3])
        rows = CellRows(saved.logits, None, transcripts, blank, options.from_logits)
        gradient = torch.empty_like(saved.logits, memory_format=torch.contiguous_format)
        terms = saved.terms.contiguous()
        backend.cell_gradient(CellGradient(rows, terms, factor, options.clamp, gradient))
        return (gradient,)


_ROUTES = register(RnntLossOp(rnnt_loss, plain_rnnt_loss))
