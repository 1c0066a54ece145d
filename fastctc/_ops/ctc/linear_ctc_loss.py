"""`linear_ctc_loss`. head.py says how it works."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastctc._core.entry import entry
from fastctc._core.examples import Maker
from fastctc._core.modules import describe
from fastctc._core.op import Arguments, Needs, Tensors
from fastctc._core.routes import Call, register
from fastctc._linear.arguments import NO_GRADIENTS, GradientDtypes, Layer, is_plain_linear
from fastctc._linear.head import TrainsOneLayer, gradient_dtypes
from fastctc._linear.loss_head import LossAndGradients, LossHead, gradient_scale_for, largest_size
from fastctc._linear.products import Products
from fastctc._ops.ctc import few_classes, head
from fastctc._ops.ctc.ctc_loss import ctc_loss, plain_ctc_loss
from fastctc._ops.ctc.frames import lengths_on_host, select_frames
from fastctc._ops.ctc.head import FrameLayer, Options
from fastctc._ops.ctc.labels import Lengths, as_labels
from fastctc._primitives.chunks import Lattice
from fastctc._primitives.lattice import CtcLabels


@entry(Tensor)
def linear_ctc_loss(
    hidden: Tensor,
    linear_weight: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    *,
    linear_bias: Tensor | None = None,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    sample_weight: Tensor | None = None,
    normalizer: Tensor | float | None = None,
) -> Call:
    """`ctc_loss(F.linear(hidden, linear_weight, linear_bias), ..., from_logits=True,
    batch_first=True)`, holding one chunk of logits at a time.

    Args:
        hidden: `(B, T, D)`. Padding frames cost no vocabulary-wide products, except in a small call
            whose lengths are on a GPU, or with few classes.
        linear_weight: `(V, D)`.
        linear_bias: `(V,)`.

    `ctc_loss` describes the other arguments and the result.
    """
    layer = Layer(hidden, linear_weight, linear_bias)
    dtypes = head.check_hidden(layer)
    labels, ctc = as_labels(
        hidden,
        head.logits_shape(layer),
        head.NAMES,
        targets,
        input_lengths,
        target_lengths,
        blank,
        reduction,
        zero_infinity,
        sample_weight,
        normalizer,
    )
    return _ROUTES.call_with(Inputs(layer, labels), Options(dtypes, ctc))


class LinearCTCLoss(nn.Module):
    """An output layer, `linear`, with `fastctc.linear_ctc_loss`, which describes the arguments.

    If `linear` has been wrapped or hooked, it is called, and the full logits are formed.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = True,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, num_classes, bias, device, dtype)
        self.blank = blank
        self.reduction = reduction
        self.zero_infinity = zero_infinity

    def forward(
        self,
        hidden: Tensor,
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
            zero_infinity=self.zero_infinity,
            sample_weight=sample_weight,
            normalizer=normalizer,
        )
        linear = self.linear
        if not is_plain_linear(linear):
            return ctc_loss(linear(hidden), *labels, from_logits=True, batch_first=True, **shared)
        return linear_ctc_loss(hidden, linear.weight, *labels, linear_bias=linear.bias, **shared)

    def extra_repr(self) -> str:
        return describe(self, ["blank", "reduction", "zero_infinity"])


def plain_linear_ctc_loss(
    hidden: Tensor,
    linear_weight: Tensor,
    *labels: Any,
    linear_bias: Tensor | None = None,
    **options: Any,
) -> Tensor:
    logits = F.linear(hidden, linear_weight, linear_bias)
    return plain_ctc_loss(logits, *labels, from_logits=True, batch_first=True, **options)


class Inputs(NamedTuple):
    layer: Layer
    labels: CtcLabels


class Saved(NamedTuple):
    """A `Layer`, a `Lattice` and `lengths_on_host`. But a scalar loss saves only its three
    gradients, in the layer's place, and their scale: see `LossHead`."""

    input: Tensor
    linear_weight: Tensor
    linear_bias: Tensor | None
    gradient_scale: Tensor | None
    frames: Tensor | None = None
    scale: Tensor | None = None
    columns: Tensor | None = None
    label_logits: Tensor | None = None
    stats: Tensor | None = None
    posterior: Tensor | None = None
    host_lengths: Tensor | None = None
    kept_logits: Tensor | None = None


class LinearCtcLossOp(TrainsOneLayer, LossHead[Inputs, Options, Saved]):
    function_name = "LinearCTCLossFunction"
    inputs_type = Inputs
    options_type = Options
    saved_type = Saved
    shortcuts = ("kept_logits",)
    differentiable = ("hidden", "linear_weight", "linear_bias")
    sizes = head.EXAMPLE_SIZES

    def example(self, make: Maker, *sizes: int) -> Arguments:
        return head.example_head(make, *sizes)

    def is_scalar(self, options: Options) -> bool:
        return options.ctc.reduction != "none"

    def compute_loss_and_gradients(
        self, products: Products, inputs: Inputs, options: Options, dtypes: GradientDtypes
    ) -> LossAndGradients:
        if few_classes.has_few_classes(products, inputs.layer, options.ctc):
            return few_classes.loss_and_gradients(products, *inputs, options.ctc, dtypes)
        trains = any(dtypes)
        lattice, loss = head.run_lattice(products, inputs.layer, inputs.labels, options.ctc, trains)
        gradient_scale = None
        if trains:
            gradient_scale = gradient_scale_for(products, loss, lambda: largest_size(lattice.scale))
        layer = _forward_layer(products, inputs, dtypes, lattice, loss)
        layer.run("gradient" if trains else "loss", gradient_scale)
        return LossAndGradients((loss,), layer.output.gradients(), gradient_scale)

    def compute_results(
        self, products: Products, inputs: Inputs, options: Options, needs: Needs
    ) -> tuple[Tensors, Saved]:
        trains = any(needs)
        lattice, loss = head.run_lattice(products, inputs.layer, inputs.labels, options.ctc, trains)
        layer = _forward_layer(products, inputs, NO_GRADIENTS, lattice, loss)
        kept = None
        for chunk in layer.chunks():
            kept = layer.copy_to_keep(chunk) if trains else None
            layer.rewrite(chunk, "loss")
        layer.complete_loss()
        return (loss,), _save(inputs, lattice)._replace(kept_logits=kept)

    def compute_gradients(
        self,
        products: Products,
        saved: Saved,
        options: Options,
        needs: Needs,
        upstream: Sequence[Tensor],
    ) -> Tensors:
        given = Layer(saved.input, saved.linear_weight, saved.linear_bias)
        lattice = head.saved_lattice(saved)
        dtypes = gradient_dtypes(given, needs)
        selection = select_frames(
            products, given, dtypes, lattice, upstream=upstream[0], host_lengths=saved.host_lengths
        )
        layer = FrameLayer(products, given, dtypes, selection, lattice, kept=saved.kept_logits)
        layer.run("gradient", upstream[0])
        return layer.output.gradients()

    def unreduced_shapes(
        self, inputs: Inputs, options: Options, needs: Needs
    ) -> tuple[Tensors, Saved]:
        lattice, loss = head.lattice_shapes(inputs.layer, inputs.labels, options.ctc, any(needs))
        return (loss,), _save(inputs, lattice)


_ROUTES = register(LinearCtcLossOp(linear_ctc_loss, plain_linear_ctc_loss))


def _forward_layer(
    products: Products, inputs: Inputs, dtypes: GradientDtypes, lattice: Lattice, loss: Tensor
) -> FrameLayer:
    layer, labels = inputs
    may_mask_samples = labels.sample_weight is not None or labels.normalizer is not None
    selection = select_frames(
        products,
        layer,
        dtypes,
        lattice,
        host_lengths=lengths_on_host(layer.input, labels),
        # Without gradients, a masked sample's frames can spoil nothing.
        only_padding=not (may_mask_samples and any(dtypes)),
    )
    return FrameLayer(products, layer, dtypes, selection, lattice, loss)


def _save(inputs: Inputs, lattice: Lattice) -> Saved:
    host_lengths = lengths_on_host(inputs.layer.input, inputs.labels)
    if host_lengths is not None:
        host_lengths = host_lengths.clone()  # the caller is free to change theirs
    return Saved(*inputs.layer, None, *lattice, host_lengths)
