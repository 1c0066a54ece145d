"""Where an output layer's rows come from, and where their gradient goes."""

import math
from typing import Protocol

import torch
from torch import Tensor

from fastctc._core.op import Tensors
from fastctc._linear.memory import part
from fastctc._linear.products import Products
from fastctc._linear.selection import Selection


class RowSource(Protocol):
    """A layer asks for its rows a chunk at a time, so they need never exist all at once."""

    count: int
    needs_gradient: bool

    def produce(self, span: slice) -> Tensor:
        """These `(n, D)` rows, after `Products.operand` and `Products.left_operand`."""

    def room_for_gradient(self, span: slice) -> Tensor | None:
        """A place in `sum_dtype` that their gradient can be computed into, to save a copy."""

    def take_gradient(self, span: slice, gradient: Tensor) -> None:
        """Receives their `(n, D)` gradient, in `sum_dtype`."""

    def gradients(self) -> Tensors:
        """After the last chunk: one for each tensor that the rows were made of."""


class TensorRows:
    """The selected rows of a `(..., D)` tensor. Its gradient has `gradient_dtype`, if any."""

    def __init__(
        self,
        products: Products,
        tensor: Tensor,
        selection: Selection,
        gradient_dtype: torch.dtype | None = None,
    ) -> None:
        shape = tensor.shape
        total = math.prod(shape[:-1])
        self._products = products
        self._shape = shape
        self._matrix = tensor if len(shape) == 2 else tensor.reshape(total, shape[-1])
        self._picked, self._zeroed = selection
        self.count = total if self._picked is None else self._picked.shape[0]
        self.needs_gradient = gradient_dtype is not None

        self._is_filled_in_place = self._picked is None and gradient_dtype is products.sum_dtype
        if self.needs_gradient:
            new = tensor.new_empty if self._picked is None else tensor.new_zeros
            self._gradient = new(total, shape[-1], dtype=gradient_dtype)

    def produce(self, span: slice) -> Tensor:
        if self._picked is None:
            rows = part(self._matrix, span)
        else:
            rows = self._matrix.index_select(0, part(self._picked, span))
        rows = self._products.operand(rows)
        if self._zeroed is not None:
            rows = rows.masked_fill(part(self._zeroed, span), 0)
        return self._products.left_operand(rows)

    def room_for_gradient(self, span: slice) -> Tensor | None:
        return part(self._gradient, span) if self._is_filled_in_place else None

    def take_gradient(self, span: slice, gradient: Tensor) -> None:
        if self._zeroed is not None:  # zero even where the weight is not finite
            gradient.masked_fill_(part(self._zeroed, span), 0)
        if self._picked is not None:
            rounded = gradient.to(self._gradient.dtype)
            self._gradient.index_copy_(0, part(self._picked, span), rounded)
        elif not self._is_filled_in_place:
            part(self._gradient, span).copy_(gradient)

    def gradients(self) -> Tensors:
        if not self.needs_gradient:
            return (None,)
        if len(self._shape) != 2:
            self._gradient.resize_(self._shape)  # not a view, so that autograd can keep it
        return (self._gradient,)
