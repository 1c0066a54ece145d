"""`linear_ctc_loss`. ctc_head.py says how it works."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastctc._core.modules import describe, settings
from fastctc._core.op import Maker, Needs, entry
from fastctc._linear.arguments import Layer, is_plain_linear
from fastctc._linear.head import Early, Head, chunk_unit, largest_size, own_dtypes
from fastctc._linear.layer import NO_GRADIENTS, OutputLayer, Wanted, is_worth_a_wait
from fastctc._linear.products import Products
from fastctc._ops.ctc import head as ctc_head
from fastctc._ops.ctc.ctc_loss import ctc_loss, plain_ctc_loss
from fastctc._ops.ctc.head import Options, Saved, frame_rows, host_lengths, run_chunks, run_lattice
from fastctc._ops.ctc.labels import Lengths
from fastctc._primitives.chunks import Lattice
from fastctc._primitives.lattice import CtcLabels

_SETTINGS = "blank reduction zero_infinity"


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
) -> Any:
    """`ctc_loss(F.linear(hidden, linear_weight, linear_bias), ..., from_logits=True,
    batch_first=True)`, holding one chunk of logits at a time.

    Args:
        hidden: `(B, T, D)`. Padding frames cost no vocabulary-wide products, except in a small call
            whose lengths are on a GPU.
        linear_weight: `(V, D)`.
        linear_bias: `(V,)`.

    `ctc_loss` describes the other arguments and the result.
    """
    layer = Layer(hidden, linear_weight, linear_bias)
    dtypes = ctc_head.check_hidden(layer)
    given = (targets, input_lengths, target_lengths, sample_weight, normalizer)
    labels, ctc = ctc_head.check_labels(layer, given, blank, reduction, zero_infinity)
    return Inputs(layer, labels), Options(dtypes, ctc)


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
        shared, layer = settings(self, _SETTINGS), self.linear
        shared.update(sample_weight=sample_weight, normalizer=normalizer)
        if not is_plain_linear(layer):
            return ctc_loss(layer(hidden), *labels, from_logits=True, batch_first=True, **shared)
        return linear_ctc_loss(hidden, layer.weight, *labels, linear_bias=layer.bias, **shared)

    def extra_repr(self) -> str:
        return describe(self, _SETTINGS)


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


def _counting_layer(products: Products, t: Inputs, dtypes: Wanted, lattice: Lattice) -> OutputLayer:
    # Without gradients, a frame that does not count can spoil nothing.
    plain = not any(dtypes) or (t.labels.sample_weight is None and t.labels.normalizer is None)
    lengths = host_lengths(t.layer.input, t.labels)
    may_wait = is_worth_a_wait(products, t.layer, dtypes)
    rows = frame_rows(
        products.backend, lattice, lengths=lengths, only_padding=plain, may_wait=may_wait
    )
    return OutputLayer(products, t.layer, dtypes, rows, defer_bias=True)


def _saved(t: Inputs, lattice: Lattice) -> Saved:
    lengths = host_lengths(t.layer.input, t.labels)  # which the caller is free to change
    return Saved(*t.layer, None, *lattice, None if lengths is None else lengths.clone())


class _Op(Head, of=linear_ctc_loss, plain=plain_linear_ctc_loss, named="LinearCTCLoss"):
    types, differentiable = (Inputs, Options, Saved), ("hidden", "linear_weight", "linear_bias")
    sizes = (dict(B=2, T=7, D=4, V=29, L=2), dict(B=4, T=200, D=128, V=5002, L=50))

    def example(self, make: Maker, *sizes: int) -> Any:
        return ctc_head.example_head(make, *sizes)

    def is_early(self, o: Options) -> bool:
        return o.ctc.reduction != "none"

    def early(self, products: Products, t: Inputs, o: Options, dtypes: Wanted) -> Early:
        trains = any(dtypes)
        lattice, found = run_lattice(products, t.layer, t.labels, o.ctc, trains)
        unit = chunk_unit(products, found.scale, largest_size, found.scale) if trains else None
        layer = _counting_layer(products, t, dtypes, lattice)
        run_chunks(layer, lattice, "gradient" if trains else "loss", unit, found)
        return (found.loss,), unit, layer.gradients()

    def late(self, products: Products, t: Inputs, o: Options, needs: Needs) -> Any:
        lattice, found = run_lattice(products, t.layer, t.labels, o.ctc, any(needs))
        layer = _counting_layer(products, t, NO_GRADIENTS, lattice)
        run_chunks(layer, lattice, "loss", None, found)
        return (found.loss,), _saved(t, lattice)

    def late_shapes(self, t: Inputs, o: Options, needs: Needs) -> Any:
        lattice, loss = ctc_head.lattice_shapes(t.layer, o.ctc, any(needs))
        return (loss,), _saved(t, lattice)

    def recompute(self, products: Products, s: Any, o: Options, needs: Needs, upstream: Any) -> Any:
        lattice, dtypes = s.lattice(), own_dtypes(o.dtypes, needs)
        may_wait = is_worth_a_wait(products, s.layer(), dtypes)
        rows = frame_rows(
            products.backend, lattice, upstream[0], lengths=s.host_lengths, may_wait=may_wait
        )
        layer = OutputLayer(products, s.layer(), dtypes, rows, defer_bias=True)
        run_chunks(layer, lattice, "gradient", upstream[0])
        return layer.gradients()
