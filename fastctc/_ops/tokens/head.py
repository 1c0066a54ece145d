"""What the output layers over tokens share: cross-entropy's rows on a layer's chunks."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from fastctc._core.checks import require_tensor
from fastctc._core.op import Backend, Maker, Needs
from fastctc._linear.arguments import Dtypes, Layer, check_layer
from fastctc._linear.head import Head, own_dtypes
from fastctc._linear.layer import NO_GRADIENTS, OutputLayer, Wanted, is_worth_a_wait, rows_where
from fastctc._linear.products import WHOLE, Products
from fastctc._ops.tokens.arguments import check_labels, empty_stats, flat_on, shaped
from fastctc._primitives import result_dtype
from fastctc._primitives.tokens import TokenChunk, TokenOptions, TokenProblem, Tokens, TokenStats


class Inputs(NamedTuple):
    layer: Layer
    tokens: Tokens
    normalizer: Tensor | None


class Options(NamedTuple):
    dtypes: Dtypes
    logits: TokenOptions
    ignore_index: int
    reduction: str


class Saved(NamedTuple):
    input: Tensor
    linear_weight: Tensor
    linear_bias: Tensor | None
    unit: Tensor | None
    target: Tensor | None = None
    mask: Tensor | None = None
    token_weight: Tensor | None = None
    weight: Tensor | None = None


def as_layer(input: Tensor, weight: Tensor, bias: Any, target: Tensor) -> tuple[Layer, Dtypes]:
    layer = Layer(input, weight, bias)
    dtypes = check_layer("input", layer)
    if require_tensor("target", target).shape != input.shape[:-1]:
        raise ValueError(
            f"target must have shape {tuple(input.shape[:-1])}, for input of shape "
            f"{tuple(input.shape)}, not {tuple(target.shape)}"
        )
    return layer, dtypes


def counted(backend: Backend, t: Any, o: Any, total_as: Any) -> tuple[Tokens, Any]:
    """The checked tokens, flat and with a mask of those that count, and their total weight."""
    tokens, classes = flat_on(t.layer.input.device, t.tokens), t.layer.linear_weight.shape[0]
    live, total, valid = backend.count_tokens(tokens, o.ignore_index, classes, total_as)
    if not valid:
        check_labels(t.tokens, o.ignore_index, classes, "linear_weight")
    return tokens if live is tokens.mask else tokens._replace(mask=live), total


def live_layer(
    products: Products, layer: Layer, dtypes: Wanted, live: Tensor | None
) -> OutputLayer:
    """The layer, with the rows that are not `live` skipped or zeroed."""
    worth_a_wait = live is not None and is_worth_a_wait(products, layer, dtypes)
    return OutputLayer(products, layer, dtypes, rows_where(live, worth_a_wait))


def spread(layer: OutputLayer, found: Any, shape: torch.Size) -> list[Tensor]:
    """Values for the layer's rows, as those for all tokens. The others get 0, or as a class -1."""
    if layer.picked is not None:
        fills = [x.new_full([shape.numel()], 0 if x.is_floating_point() else -1) for x in found]
        found = [fill.index_copy_(0, layer.picked, x) for fill, x in zip(fills, found, strict=True)]
    return shaped(found, shape)


def _pick(rows: Any, values: Any) -> list[Any]:
    return [v[rows] if isinstance(v, Tensor) and v.dim() else v for v in values]


class TokenHead(Head):
    """One that has `constants` finds each token's statistics."""

    types: ClassVar[Any] = (Inputs, Options, Saved)
    differentiable = Layer._fields
    sizes = (dict(N=8, D=4, V=100), dict(N=1024, D=128, V=16_000))

    def example(self, make: Maker, *sizes: int) -> dict[str, Any]:
        count, width, classes = sizes
        x, weight = make.normal(count, width), make.normal(classes, width, scale=width**-0.5)
        target, bias = make.target(classes, count), make.normal(classes)
        return dict(input=x, linear_weight=weight, target=target, linear_bias=bias)

    def run(
        self,
        layer: OutputLayer,
        tokens: Tokens,
        o: Any,
        upstream: Tensor | bool,
        divisor: Tensor | None = None,
        pulls: Tensor | None = None,
        again: bool = False,
    ) -> tuple[Tensor, Any]:
        """The losses of the layer's rows, and their statistics or an empty tuple. Unless `upstream`
        is False, it backpropagates them too. `again` is for a backward pass."""
        # A graph capture needs the mask. Without it, a warm-up would compile another Triton kernel.
        by_row: Any = (tokens.target, tokens.mask, tokens.token_weight, upstream, pulls)
        by_row = by_row if layer.picked is None else _pick(layer.picked, by_row)
        losses = tokens.target.new_empty(layer.size, dtype=layer.products.real)
        stats: Any = empty_stats(losses, layer.size) if self.constants and not again else ()
        for chunk in layer.chunks():
            ours = (*by_row, losses, *stats)
            ours = ours if chunk.span is WHOLE else tuple(_pick(chunk.span, ours))
            target, mask, token_weight, factor, pulled, out, *filled = ours
            chosen = Tokens(target, mask, token_weight, tokens.weight)
            found = TokenStats(*filled) if filled else None
            problem = TokenProblem(chunk.logits, chosen, o.ignore_index, o.logits, found, pulled)
            with_gradient = factor is not False
            factor = None if isinstance(factor, bool) else factor
            layer.products.backend.token_chunk(
                TokenChunk(problem, out, with_gradient, factor, divisor)
            )
            layer.backpropagate(chunk)
        return losses, stats

    def by_token(self, losses: Tensor, stats: Any) -> tuple[Tensor, ...]:
        """The results of a late head."""
        return losses, *stats

    def late(self, products: Products, t: Any, o: Any, needs: Needs) -> Any:
        tokens, _ = counted(products.backend, t, o, None)
        layer = live_layer(products, t.layer, NO_GRADIENTS, tokens.mask)
        found = self.by_token(*self.run(layer, tokens, o, False))
        return spread(layer, found, t.tokens.target.shape), (*t.layer, None, *t.tokens)

    def late_shapes(self, t: Any, o: Any, needs: Needs) -> Any:
        x = t.layer.input
        losses = x.new_empty(x.shape[:-1], dtype=result_dtype(x))
        return self.by_token(losses, self.constant_shapes(t)), (*t.layer, None, *t.tokens)

    def constant_shapes(self, t: Any) -> Any:
        return empty_stats(t.layer.input, *t.tokens.target.shape) if self.constants else ()

    def factors(self, upstream: Any) -> tuple[Any, Tensor | None]:
        """From the results' upstream gradients: that of each token's loss, and any pulls."""
        return upstream[0].reshape(-1), None

    def recompute(self, products: Products, s: Any, o: Any, needs: Needs, upstream: Any) -> Any:
        tokens = flat_on(s.input.device, Tokens(s.target, s.mask, s.token_weight, s.weight))
        factor, pulls = self.factors(upstream)
        matters = factor if pulls is None else pulls.any(1)
        live = tokens.counting(o.ignore_index).logical_and_(matters)
        given = Layer(s.input, s.linear_weight, s.linear_bias)
        layer = live_layer(products, given, own_dtypes(o.dtypes, needs), live)
        self.run(layer, tokens._replace(mask=live), o, factor, None, pulls, again=True)
        return layer.gradients()
