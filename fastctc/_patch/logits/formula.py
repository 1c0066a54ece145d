"""What a model has done to its logits, in the terms of a fused head."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from fastctc._core.op import Arguments
from fastctc._linear.arguments import Layer
from fastctc._patch.logits.projection import Projection, linear_in
from fastctc._patch.logits.snapshot import Snapshot

# Does to the hidden states what was done to the logits' rows.
Move: TypeAlias = Callable[[Tensor], Tensor]


class Curve(NamedTuple):
    """`scale * x`, or with a cap, `cap * tanh(scale * x)`."""

    scale: float = 1.0
    cap: float | None = None

    def times(self, factor: float) -> "Curve":
        if self.cap is None:
            return Curve(self.scale * factor)
        return Curve(self.scale, self.cap * factor)

    def options(self) -> Arguments:
        """For `linear_cross_entropy`."""
        if self.cap is None:
            return dict(logit_scale=self.scale)
        return dict(logit_scale=self.scale * self.cap, softcap=abs(self.cap))


class Term(NamedTuple):
    projection: Projection
    factor: float


class Bias(NamedTuple):
    snapshot: Snapshot
    factor: float


class JoinedLayer(NamedTuple):
    """One output layer that gives the sum of a formula's terms and biases."""

    input: Tensor
    weights: list[Tensor]  # for the input's columns in turn
    bias: Tensor | None


class Formula(NamedTuple):
    """`curve(sum of terms and biases)`, cut to some classes, and rearranged."""

    terms: tuple[Term, ...]  # LoRA adds a second
    dim: int  # of the classes
    biases: tuple[Bias, ...] = ()  # those that were added after the projections
    curve: Curve = Curve()
    classes: slice | None = None
    moves: tuple[Move, ...] = ()
    normalised: bool = False  # whether a log-softmax comes last
    for_nll: bool = False  # whether the loss is `nll_loss`, which does not normalise again
    detached: bool = False  # whether a step had no gradient, or one that autograd did not make

    @property
    def first(self) -> Projection:
        """It decides the device and the dtype."""
        return self.terms[0].projection

    def projections(self) -> list[Projection]:
        return [term.projection for term in self.terms]

    def parameters(self) -> list[Snapshot]:
        """Every weight and bias."""
        found = [bias.snapshot for bias in self.biases]
        for projection in self.projections():
            found.append(projection.weight)
            if projection.bias is not None:
                found.append(projection.bias)
        return found

    def is_sum(self) -> bool:
        """Whether more terms and biases can still be added."""
        return self.curve.cap is None and not self.normalised and self.classes is None

    def is_one_whole_layer(self) -> bool:
        """Whether nothing has been added to it, and no class cut off."""
        return len(self.terms) == 1 and not self.biases and self.classes is None

    def moved(self, dim: int, move: Move) -> "Formula":
        """After a step that rearranges or picks rows, and leaves the classes in `dim`."""
        return self._replace(dim=dim, moves=(*self.moves, move))

    def after_moves(self, by_row: Tensor) -> Tensor:
        """Of a tensor that is shaped like the projections' rows, but for its last dimension."""
        for move in self.moves:
            by_row = move(by_row)
        return by_row

    def as_layer(self, scale: float) -> JoinedLayer:
        """The sum times `scale`, with the classes cut and the rows moved. A sharded head,
        which must be one whole layer, gives DTensors."""
        inputs = [times(projection.rows(), scale * factor) for projection, factor in self.terms]
        input = inputs[0]
        if len(inputs) > 1:
            input = torch.cat([part.to(self.first.dtype) for part in inputs], -1)
        input = self.after_moves(input)
        weights, bias = self.weights_and_bias(scale)
        if (shards := self.first.shards) is not None:
            input = shards.as_replicated(input)
            weights = [shards.as_sharded(weights[0])]
            bias = None if bias is None else shards.as_sharded(bias)
        return JoinedLayer(input, weights, bias)

    def weights_and_bias(self, scale: float) -> tuple[list[Tensor], Tensor | None]:
        """Those of `as_layer`. Only the bias has the scale and the terms' factors."""
        weights = []
        biases = list(self.biases)
        for projection, factor in self.terms:
            weight = projection.weight.with_gradient()
            weights.append(weight if self.classes is None else weight[self.classes])
            if projection.bias is not None:
                biases.append(Bias(projection.bias, factor))
        if not biases:
            return weights, None
        bias = _sum_of(biases, scale)[self.classes or slice(None)]
        return weights, bias.to(weights[0].dtype)

    def evaluate(self) -> Tensor:
        """The logits in full precision. A user may since have changed those of the tensor."""
        return self.logits_of(self.checked_layer()).movedim(-1, self.dim)

    def checked_layer(self) -> Layer:
        """With its scale, and with the classes last."""
        for snapshot in self.parameters():
            snapshot.check(wait=True)
        input, weights, bias = self.as_layer(self.curve.scale)
        weights = [part.to(self.first.dtype) for part in weights]
        weight = weights[0] if len(weights) == 1 else torch.cat(weights, 1)
        return Layer(input.movedim(self.dim, -1), weight, bias)

    def logits_of(self, layer: Layer) -> Tensor:
        """In full precision, from `checked_layer` or some of its rows."""
        dtype = self.first.dtype
        logits = linear_in(dtype, *layer).to(torch.promote_types(dtype, torch.float32))
        if self.curve.cap is not None:
            logits = logits.tanh() * self.curve.cap
        return logits.log_softmax(-1) if self.normalised else logits


def times(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor


def _sum_of(biases: list[Bias], scale: float) -> Tensor:
    # Without a product each, several biases could end up with one memory for their `.grad`.
    multiply = times if len(biases) == 1 else torch.mul
    first, *others = (
        multiply(snapshot.with_gradient().flatten(), scale * factor) for snapshot, factor in biases
    )
    return sum(others, first)
