"""The protocol of a fused head: when its gradients are formed.

A scalar loss forms them early, in the forward pass, before the upstream gradient is known. They are
kept in float32, and backward only has to scale them. Those from float16 products are kept times a
`unit`. Any other head keeps its inputs, and computes the logits again in backward.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fastctc._core import internals
from fastctc._core.op import Backend, Needs, Op, Tensors
from fastctc._linear import copies
from fastctc._linear.arguments import Dtypes
from fastctc._linear.layer import Wanted
from fastctc._linear.products import Method, Products, method_for
from fastctc._primitives import result_dtype

Early: TypeAlias = tuple[Tensors, Tensor | None, Tensors]  # the results, the unit and the gradients
_FLOAT16_PEAK = 12  # as an exponent of two


def keeps_bfloat16(device: torch.device) -> bool:
    """Where products are in bfloat16, such a weight's gradient is kept as it is, so that one chunk
    needs no accumulator. An upstream gradient that is no power of two then rounds it again."""
    return device.type != "cpu" or method_for(device, torch.bfloat16) is not Method.UPCAST


def early_dtypes(x: Tensor, dtypes: Dtypes, needs: Needs) -> Wanted:
    real = weight = result_dtype(x)
    if dtypes.weight_dtype is dtypes.operand_dtype is torch.bfloat16 and keeps_bfloat16(x.device):
        weight = torch.bfloat16
    return own_dtypes((None, real, weight, real), needs)


def own_dtypes(dtypes: Any, needs: Needs) -> Wanted:
    (_, x, weight, bias), (of_x, of_weight, of_bias, *_) = dtypes, needs
    return x if of_x else None, weight if of_weight else None, bias if of_bias else None


def chunk_unit(products: Products, like: Tensor, largest: Any, *of: Any) -> Tensor | None:
    """The factor for a chunk's gradient, of which no entry exceeds `largest(*of)`.

    In float16 `softmax / N` would underflow before a loss scaler could act, so the factor is the
    power of two that brings that bound near the top of the range.
    """
    if products.dtype is not torch.float16:
        return None
    if products.working is not torch.float16:
        return like.new_ones((), dtype=products.real)
    exponent = torch.frexp(largest(*of)).exponent.clamp(-100, 100)
    return torch.exp2((_FLOAT16_PEAK - exponent).float())


def largest_size(values: Tensor) -> Tensor:
    """Of the finite entries, of which there may be none."""
    sizes = values.abs().nan_to_num(0, 0)
    return sizes.max() if sizes.numel() else sizes.new_zeros(())


def _like(tensors: Tensors, dtypes: Wanted) -> Tensors:
    pairs = zip(tensors, dtypes, strict=True)
    return [None if x is None or d is None else x.new_empty(x.shape, dtype=d) for x, d in pairs]


class Head(Op):
    """Its inputs have a `layer`, and its options `dtypes`. What it saves starts with the layer's
    three tensors, or their early gradients, and the unit; the other fields default to None."""

    rounds_inside = True
    repeats = False  # whether a model usually calls it several times a step, with the same weights

    def is_early(self, o: Any) -> bool:
        return bool(o.reduction != "none")

    # After the products, `early` takes inputs, options and the gradients' dtypes.
    # `late` takes what `forward` does, and `recompute`, its backward pass, what `backward` does.
    early: Callable[..., Early]
    late: Callable[..., Any]
    late_shapes: Callable[..., Any]
    recompute: Callable[..., Tensors]

    def forward(self, backend: Backend, t: Any, o: Any, needs: Needs) -> Any:
        x = t.layer.input
        shared = None if x.is_cpu or not any(needs) else copies.current(x.device, self.repeats)
        products = Products(backend, x.device, o.dtypes.operand_dtype, shared)
        with internals.no_autocast(x):
            if not self.is_early(o):
                return self.late(products, t, o, needs)
            dtypes = early_dtypes(x, o.dtypes, needs)
            results, unit, grads = self.early(products, t, o, dtypes)
        return results, self.types[2](*grads, unit)

    def forward_shapes(self, t: Any, o: Any, needs: Needs) -> Any:
        if not self.is_early(o):
            return self.late_shapes(t, o, needs)
        x = t.layer.input
        loss = x.new_empty((), dtype=result_dtype(x))
        scaled = any(needs) and o.dtypes.operand_dtype is torch.float16
        grads = _like(t.layer, early_dtypes(x, o.dtypes, needs))
        saved = self.types[2](*grads, torch.empty_like(loss) if scaled else None)
        return (loss, *self.constant_shapes(t)), saved

    def constant_shapes(self, t: Any) -> Any:
        return ()

    def backward(
        self, backend: Backend, s: Any, o: Any, needs: Needs, upstream: Any, owned: bool
    ) -> Tensors:
        copies.end_autocast_regions()
        if not self.is_early(o):
            shared = None if s.input.is_cpu else copies.current(s.input.device, self.repeats)
            products = Products(backend, s.input.device, o.dtypes.operand_dtype, shared)
            with internals.no_autocast(s.input):
                return self.recompute(products, s, o, needs, upstream)
        factor = upstream[0] if s.unit is None else upstream[0] / s.unit
        last_use = owned and not internals.backward_may_repeat()
        grads = [s.input, s.linear_weight, s.linear_bias]
        for i, dtype in enumerate(own_dtypes(o.dtypes, needs)):
            if dtype is not None:
                early = grads[i] = grads[i].contiguous()
                if not (last_use and early.dtype is dtype):
                    grads[i] = torch.empty_like(early, dtype=dtype)
                backend.rescale(early, factor, grads[i])
        return grads

    def backward_shapes(self, s: Any, o: Any, needs: Needs, upstream: Any) -> Tensors:
        return _like((s.input, s.linear_weight, s.linear_bias), own_dtypes(o.dtypes, needs))

    def flops(self, backend: Backend, t: Any, o: Any, needs: Needs, upstream: Any) -> int:
        """Which rows are skipped depends on values, so the pass is run again and watched."""
        with internals.ProductCounter() as counter:
            if upstream is None:
                self.forward(backend, t, o, needs)
            elif not self.is_early(o):
                self.backward(backend, t, o, needs, upstream, False)
        return int(counter.flops)
