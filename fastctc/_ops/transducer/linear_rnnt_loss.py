"""`linear_rnnt_loss`. bound.py says how it finds the cells that it can skip."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastctc._core.checks import as_number, require_floats
from fastctc._core.entry import entry
from fastctc._core.examples import Maker
from fastctc._core.modules import describe
from fastctc._core.op import Arguments, Needs, Tensors
from fastctc._core.routes import Call, register
from fastctc._linear.arguments import Layer, LayerNames, check_layer, is_plain_linear
from fastctc._linear.head import Head, gradient_dtypes
from fastctc._linear.products import Products
from fastctc._ops.ctc.labels import Lengths, Names
from fastctc._ops.transducer import bound
from fastctc._ops.transducer.arguments import (
    Durations,
    LossOptions,
    as_transducer_labels,
    example_labels,
)
from fastctc._ops.transducer.cell_layer import CellLayer
from fastctc._ops.transducer.plain import plain_joiner, plain_linear_rnnt_loss
from fastctc._ops.transducer.rnnt_loss import rnnt_loss
from fastctc._ops.transducer.samples import read_samples, reduce_losses, with_gradient
from fastctc._primitives import result_dtype
from fastctc._primitives.cells import TOKEN_FIELDS, Transcripts
from fastctc._primitives.dropout import dropout_rule
from fastctc._primitives.joiner import ACTIVATIONS, Joiner
from fastctc._primitives.lattice import CtcLabels
from fastctc._primitives.transducer import TransducerProblem, TransducerResults

_NAMES = Names("encoder", "linear_weight", "B comes first", states="predictor")
_LAYER_NAMES = LayerNames(input="encoder")


@entry(Tensor)
def linear_rnnt_loss(
    encoder: Tensor,
    predictor: Tensor,
    linear_weight: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    *,
    linear_bias: Tensor | None = None,
    activation: str | None = "relu",
    dropout: float = 0.0,
    blank: int = -1,
    reduction: str = "mean",
    durations: Durations = None,
    sigma: float = 0.0,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    zero_infinity: bool = False,
    sample_weight: Tensor | None = None,
    normalizer: Tensor | float | None = None,
) -> Call:
    """`rnnt_loss(F.linear(F.dropout(activation(encoder[:, :, None] + predictor[:, None]), dropout),
    linear_weight, linear_bias), ...)`, holding one chunk of hidden rows and logits at a time.

    It computes the whole vocabulary only in the cells that it cannot prove too unlikely to change
    the result.

    Args:
        encoder: `(B, T, H)`.
        predictor: `(B, U + 1, H)`.
        linear_weight: `(V, H)`. With `durations`, its last rows are theirs.
        linear_bias: `(V,)`.
        activation: `"relu"`, `"tanh"`, `"sigmoid"`, `"leaky_relu"` or None.
        dropout: the probability of zeroing an element of a cell's hidden row. Pass 0 to evaluate.

    `rnnt_loss` describes the other arguments and the result.
    """
    _check_states(encoder, predictor)
    layer = Layer(encoder, linear_weight, linear_bias)
    dtypes = check_layer(layer, _LAYER_NAMES, predictor=predictor)
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        raise ValueError(f"activation must be one of {list(ACTIVATIONS)}, not {activation!r}")
    dropout = as_number("dropout", dropout)
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be between 0 and 1, not {dropout}")
    labels, loss = as_transducer_labels(
        encoder,
        (encoder.shape[0], encoder.shape[1], predictor.shape[1], linear_weight.shape[0]),
        _NAMES,
        targets,
        input_lengths,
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
    # From torch's generator, so that seeding and activation checkpointing replay the mask.
    seed = torch.randint(1 << 62, (), device=encoder.device) if dropout > 0 else None
    inputs = Inputs(encoder, predictor, linear_weight, linear_bias, seed, labels)
    return _ROUTES.call_with(inputs, Options(dtypes.operand_dtype, activation, dropout, loss))


class LinearRNNTLoss(nn.Module):
    """A joiner's output layer, `linear`, with `fastctc.linear_rnnt_loss`, which describes the
    arguments. `num_classes` includes the blank and any durations. Dropout applies only in training.

    If `linear` has been wrapped or hooked, it is called, and the full logits are formed.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = True,
        activation: str | None = "relu",
        dropout: float = 0.0,
        blank: int = -1,
        reduction: str = "mean",
        durations: Durations = None,
        sigma: float = 0.0,
        fastemit_lambda: float = 0.0,
        delay_penalty: float = 0.0,
        zero_infinity: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, num_classes, bias, device, dtype)
        self.activation = activation
        self.dropout = dropout
        self.blank = blank
        self.reduction = reduction
        self.durations = durations
        self.sigma = sigma
        self.fastemit_lambda = fastemit_lambda
        self.delay_penalty = delay_penalty
        self.zero_infinity = zero_infinity

    def forward(
        self,
        encoder: Tensor,
        predictor: Tensor,
        targets: Tensor,
        input_lengths: Lengths,
        target_lengths: Lengths,
        *,
        sample_weight: Tensor | None = None,
        normalizer: Tensor | float | None = None,
    ) -> Tensor:
        labels = (targets, input_lengths, target_lengths)
        shared: Arguments = dict(
            blank=self.blank,
            reduction=self.reduction,
            durations=self.durations,
            sigma=self.sigma,
            fastemit_lambda=self.fastemit_lambda,
            delay_penalty=self.delay_penalty,
            zero_infinity=self.zero_infinity,
            sample_weight=sample_weight,
            normalizer=normalizer,
        )
        linear = self.linear
        dropout = self.dropout if self.training else 0.0
        if not is_plain_linear(linear):
            logits = linear(plain_joiner(encoder, predictor, self.activation, dropout))
            return rnnt_loss(logits, *labels, **shared)
        return linear_rnnt_loss(
            encoder,
            predictor,
            linear.weight,
            *labels,
            linear_bias=linear.bias,
            activation=self.activation,
            dropout=dropout,
            **shared,
        )

    def extra_repr(self) -> str:
        of_joiner = ["activation", "dropout"]
        of_arcs = ["durations", "sigma", "fastemit_lambda", "delay_penalty"]
        return describe(self, [*of_joiner, "blank", "reduction", *of_arcs, "zero_infinity"])


class Inputs(NamedTuple):
    encoder: Tensor
    predictor: Tensor
    linear_weight: Tensor
    linear_bias: Tensor | None
    seed: Tensor | None
    labels: CtcLabels


class Options(NamedTuple):
    operand_dtype: torch.dtype
    activation: str | None
    dropout: float
    loss: LossOptions


class Saved(NamedTuple):
    encoder: Tensor
    predictor: Tensor
    linear_weight: Tensor
    linear_bias: Tensor | None
    seed: Tensor | None
    terms: Tensor | None  # as in `TransducerResults`; zero for the cells that do not matter
    matters: Tensor | None  # bool (B, T, S): the cells that backward has to compute
    scale: Tensor  # from `reduce_losses`
    # The `Transcripts`.
    frames: Tensor
    sizes: Tensor
    labels: Tensor


class LinearRnntLossOp(Head[Inputs, Options, Saved]):
    function_name = "LinearRNNTLossFunction"
    inputs_type = Inputs
    options_type = Options
    saved_type = Saved
    differentiable = ("encoder", "predictor", "linear_weight", "linear_bias")
    sizes = (
        dict(B=2, T=5, U=3, H=4, V=29, durations=0),
        dict(B=4, T=100, U=25, H=128, V=1025, durations=0),
        dict(B=4, T=100, U=25, H=128, V=1025, durations=5),
    )

    def example(self, make: Maker, *sizes: int) -> Arguments:
        batch, time, longest, width, tokens, durations = sizes
        classes = tokens + durations
        return dict(
            encoder=make.normal(batch, time, width),
            predictor=make.normal(batch, longest + 1, width),
            linear_weight=make.normal(classes, width, scale=width**-0.5),
            linear_bias=make.normal(classes),
            input_lengths=make.lengths(batch, time),
            activation="leaky_relu",  # the tests take a gradient of zero to mean padding
            **example_labels(make, batch, tokens, longest, durations),
        )

    def operand_dtype(self, options: Options) -> torch.dtype:
        return options.operand_dtype

    def compute_results(
        self, products: Products, inputs: Inputs, options: Options, needs: Needs
    ) -> tuple[Tensors, Saved]:
        backend = products.backend
        scores = _empty_scores(inputs, options)
        batch, time, states, _ = scores.shape
        durations = options.loss.duration_count()
        shape = (batch, time, states, inputs.linear_weight.shape[0] - durations)
        samples = read_samples(backend, inputs.encoder, shape, inputs.labels, _NAMES)
        layer = _cell_layer(products, inputs, options, samples.transcripts)
        arcs = options.loss.arcs(inputs.linear_weight.shape[0], from_logits=True)
        problem = TransducerProblem(scores, layer.transcripts, arcs)

        known = None
        if bound.is_worth_a_bound(layer, durations):
            known = bound.refine(layer, problem).known
        else:
            layer.write_scores(layer.cells_with(layer.counting()), scores)

        terms = scores if any(needs) else None
        matters = None
        if any(needs):
            nll, matters = _prepare_backward(layer, problem, known)
        else:
            nll = scores.new_empty(batch)
            backend.transducer_lattice(problem, TransducerResults(nll, shares=None, terms=None))
        loss, scale = reduce_losses(nll, samples, options.loss)
        return (loss,), _save(inputs, terms, matters, scale, layer.transcripts)

    def compute_gradients(
        self,
        products: Products,
        saved: Saved,
        options: Options,
        needs: Needs,
        upstream: Sequence[Tensor],
    ) -> Tensors:
        assert saved.terms is not None  # forward knew that a gradient would be needed
        assert saved.matters is not None
        transcripts = Transcripts(saved.frames, saved.sizes, saved.labels)
        transcripts, factor = with_gradient(transcripts, saved.scale, upstream[0])
        layer = _cell_layer(products, saved, options, transcripts)
        is_spoilt = factor.isnan()[:, None, None]  # NaN goes to all that such a sample touches
        cells = layer.cells_with(layer.counting() & (saved.matters | is_spoilt))
        dtypes = gradient_dtypes(saved, needs)
        return layer.gradients(cells, saved.terms.contiguous(), factor, dtypes)

    def forward_shapes(
        self, inputs: Inputs, options: Options, needs: Needs
    ) -> tuple[Tensors, Saved]:
        scores = _empty_scores(inputs, options)
        batch, time, states, _ = scores.shape
        terms = scores if any(needs) else None
        matters = scores.new_empty(batch, time, states, dtype=torch.bool) if any(needs) else None
        transcripts = Transcripts(
            frames=scores.new_empty(batch, dtype=torch.int32),
            sizes=scores.new_empty(batch, dtype=torch.int32),
            labels=scores.new_empty(batch, states, dtype=torch.int32),
        )
        loss = scores.new_empty((batch,) if options.loss.reduction == "none" else ())
        return (loss,), _save(inputs, terms, matters, scores.new_empty(batch), transcripts)


_ROUTES = register(LinearRnntLossOp(linear_rnnt_loss, plain_linear_rnnt_loss))


def _check_states(encoder: Tensor, predictor: Tensor) -> None:
    encoder_shape = require_floats("encoder", encoder).shape
    predictor_shape = require_floats("predictor", predictor).shape
    if len(encoder_shape) != 3:
        raise ValueError(f"encoder must have shape (B, T, H), not {tuple(encoder_shape)}")
    batch, _, width = encoder_shape
    is_right = len(predictor_shape) == 3 and predictor_shape[1] > 0
    if not is_right or predictor_shape[0] != batch or predictor_shape[2] != width:
        raise ValueError(
            f"predictor must have shape ({batch}, U + 1, {width}), not {tuple(predictor_shape)}"
        )


def _empty_scores(inputs: Inputs, options: Options) -> Tensor:
    batch, time, _ = inputs.encoder.shape
    shape = (batch, time, inputs.predictor.shape[1], TOKEN_FIELDS + options.loss.duration_count())
    return inputs.encoder.new_empty(shape, dtype=result_dtype(inputs.encoder))


def _cell_layer(
    products: Products, given: Inputs | Saved, options: Options, transcripts: Transcripts
) -> CellLayer:
    joiner = Joiner(
        encoder=given.encoder.to(products.sum_dtype).contiguous(),
        predictor=given.predictor.to(products.sum_dtype).contiguous(),
        activation=options.activation,
        seed=given.seed,
        dropout=dropout_rule(options.dropout),
    )
    blank = options.loss.blank_among(given.linear_weight.shape[0])
    return CellLayer(products, joiner, given.linear_weight, given.linear_bias, transcripts, blank)


def _prepare_backward(
    layer: CellLayer, problem: TransducerProblem, known: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Turns the scores into terms. Returns the nll, and the cells whose gradient matters."""
    terms = problem.scores
    backend = layer.products.backend
    if not layer.may_skip:
        nll = terms.new_empty(terms.shape[0])
        # With the shares, although they are not used, this is the kernel that a warm-up has loaded.
        shares = terms.new_zeros(layer.shape)
        backend.transducer_lattice(problem, TransducerResults(nll, shares, terms))
        return nll, layer.counting()
    measured = bound.measure(backend, problem, with_terms=True)
    matters = bound.cells_for_backward(measured, known)
    terms.masked_fill_(~matters[..., None], 0)
    return measured.nll, matters


def _save(
    inputs: Inputs,
    terms: Tensor | None,
    matters: Tensor | None,
    scale: Tensor,
    transcripts: Transcripts,
) -> Saved:
    encoder, predictor, weight, bias, seed, _ = inputs
    return Saved(encoder, predictor, weight, bias, seed, terms, matters, scale, *transcripts)
