"""The base class of the fused heads."""

from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from fastctc._core.op import AutogradOp, InputsT, Needs, OptionsT, SavedT, Tensors
from fastctc._linear import copies
from fastctc._linear.arguments import Dtypes, GradientDtypes, Layer
from fastctc._linear.products import Products
from fastctc._torch.autocast import no_autocast
from fastctc._torch.flops import ProductCounter
from fastctc._torch.private import backward_may_repeat
from fastctc.backends.base import Backend


class Head(AutogradOp[InputsT, OptionsT, SavedT]):
    """An op that goes through the logits of its output layers a chunk at a time.

    It keeps its inputs for backward, and computes the logits again. A subclass
    writes the methods that raise NotImplementedError here, and `forward_shapes`. What it saves
    starts with its differentiable tensors.
    """

    rounds_inside = True
    # Whether a model usually calls it several times a step with the same weights, so that it is
    # worth keeping their casts for the next call.
    repeats: ClassVar[bool] = False

    def operand_dtype(self, options: OptionsT) -> torch.dtype:
        """What the operands of its products are rounded to."""
        raise NotImplementedError

    def compute_results(
        self, products: Products, inputs: InputsT, options: OptionsT, needs: Needs
    ) -> tuple[Tensors, SavedT]:
        """The forward pass. Autocast is off in both passes."""
        raise NotImplementedError

    def compute_gradients(
        self,
        products: Products,
        saved: SavedT,
        options: OptionsT,
        needs: Needs,
        upstream: Sequence[Tensor],
    ) -> Tensors:
        """The backward pass."""
        raise NotImplementedError

    def forward(
        self, backend: Backend, inputs: InputsT, options: OptionsT, needs: Needs
    ) -> tuple[Tensors, SavedT]:
        first: Any = self.differentiable_tensors(inputs)[0]
        products = self.products_for(backend, first, options, needs)
        with no_autocast(first):
            return self.compute_results(products, inputs, options, needs)

    def backward(
        self,
        backend: Backend,
        saved: SavedT,
        options: OptionsT,
        needs: Needs,
        upstream: Sequence[Tensor],
        may_overwrite: bool,
    ) -> Tensors:
        copies.end_autocast_regions()
        if not may_overwrite or backward_may_repeat():
            saved = self.without_shortcuts(saved)
        first: Any = saved[0]
        products = self.products_for(backend, first, options, needs)
        with no_autocast(first):
            return self.compute_gradients(products, saved, options, needs, upstream)

    def products_for(
        self, backend: Backend, like: Tensor, options: OptionsT, needs: Needs
    ) -> Products:
        device = like.device
        shared = None
        if not like.is_cpu and any(needs):
            shared = copies.current(device, may_start=self.repeats)
        return Products(backend, device, self.operand_dtype(options), shared)

    def backward_shapes(
        self, saved: SavedT, options: OptionsT, needs: Needs, upstream: Sequence[Tensor]
    ) -> Tensors:
        tensors = saved[: len(needs)]
        return empty_gradients(tensors, gradient_dtypes(tensors, needs))

    # Which rows are skipped depends on values, so to count FLOPs a pass is run again and watched.

    def forward_flops(
        self, backend: Backend, inputs: InputsT, options: OptionsT, needs: Needs
    ) -> int:
        with ProductCounter() as counter:
            self.forward(backend, inputs, options, needs)
        return int(counter.flops)

    def backward_flops(
        self,
        backend: Backend,
        saved: SavedT,
        options: OptionsT,
        needs: Needs,
        upstream: Sequence[Tensor],
    ) -> int:
        with ProductCounter() as counter:
            self.backward(backend, saved, options, needs, upstream, may_overwrite=False)
        return int(counter.flops)


class _HasLayer(Protocol):
    @property
    def layer(self) -> Layer: ...


class _HasDtypes(Protocol):
    @property
    def dtypes(self) -> Dtypes: ...


class TrainsOneLayer:
    """A first base class for the usual head, whose gradients are those of `inputs.layer`, and whose
    `options.dtypes` come from `check_layer`."""

    def differentiable_tensors(self, inputs: _HasLayer) -> Tensors:
        return inputs.layer

    def operand_dtype(self, options: _HasDtypes) -> torch.dtype:
        return options.dtypes.operand_dtype

    def argument_dtypes(self, options: _HasDtypes) -> Sequence[torch.dtype]:
        dtypes = options.dtypes
        return dtypes.input_dtype, dtypes.weight_dtype, dtypes.bias_dtype


def gradient_dtypes(tensors: Tensors, needs: Needs) -> GradientDtypes:
    """Each gradient that is needed has the dtype of its tensor."""
    return [
        tensor.dtype if is_needed and tensor is not None else None
        for tensor, is_needed in zip(tensors, needs, strict=False)
    ]


def empty_gradients(tensors: Tensors, dtypes: GradientDtypes) -> Tensors:
    return [
        None if tensor is None or dtype is None else tensor.new_empty(tensor.shape, dtype=dtype)
        for tensor, dtype in zip(tensors, dtypes, strict=True)
    ]
