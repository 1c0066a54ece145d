"""A head whose loss can be one number, so that it need not compute the logits twice."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from fastctc._core.op import InputsT, Needs, OptionsT, SavedT, Tensors
from fastctc._linear import copies, methods
from fastctc._linear.arguments import GradientDtypes
from fastctc._linear.head import Head, empty_gradients
from fastctc._linear.products import Products
from fastctc._primitives import result_dtype
from fastctc._torch.autocast import no_autocast
from fastctc._torch.private import backward_may_repeat
from fastctc.backends.base import Backend

_FLOAT16_PEAK = 12  # as an exponent of two


class LossAndGradients(NamedTuple):
    results: Tensors  # the loss, and any constants
    gradients: Tensors  # of the loss, times `gradient_scale`
    gradient_scale: Tensor | None  # from `gradient_scale_for`


class LossHead(Head[InputsT, OptionsT, SavedT]):
    """If the loss is one number, the upstream gradient is only a factor. So forward computes the
    gradients too, while it has each chunk, and backward only scales them. That takes three large
    products in place of four. Any other loss takes `Head`'s way.

    The gradients are saved in the place of the differentiable tensors. The next field of the saved
    type is `gradient_scale`, and any others default to None.

    devtools/example_loss.py is a short subclass to start from.
    """

    # The differentiable arguments that are output layers' weights. Their gradients are so large
    # that in bfloat16 they are saved as they are, and not in float32.
    weights: ClassVar[tuple[str, ...]] = ("linear_weight",)

    def is_scalar(self, options: OptionsT) -> bool:
        """A loss that can also stay unreduced overrides this. It then needs `unreduced_shapes`,
        and `Head`'s `compute_results` and `compute_gradients`."""
        return True

    def argument_dtypes(self, options: OptionsT) -> Sequence[torch.dtype]:
        """Those of the differentiable arguments, which backward cannot see."""
        raise NotImplementedError

    def compute_loss_and_gradients(
        self, products: Products, inputs: InputsT, options: OptionsT, dtypes: GradientDtypes
    ) -> LossAndGradients:
        """The forward pass of a scalar loss."""
        raise NotImplementedError

    def unreduced_shapes(
        self, inputs: InputsT, options: OptionsT, needs: Needs
    ) -> tuple[Tensors, SavedT]:
        """What `compute_results` gives, without values."""
        raise NotImplementedError

    def constant_shapes(self, inputs: InputsT) -> Tensors:
        """The results after a scalar loss, without values."""
        return ()

    def forward(
        self, backend: Backend, inputs: InputsT, options: OptionsT, needs: Needs
    ) -> tuple[Tensors, SavedT]:
        if not self.is_scalar(options):
            return super().forward(backend, inputs, options, needs)
        first: Any = self.differentiable_tensors(inputs)[0]
        products = self.products_for(backend, first, options, needs)
        dtypes = self._saved_dtypes(first, options, needs)
        with no_autocast(first):
            found = self.compute_loss_and_gradients(products, inputs, options, dtypes)
        return found.results, self._saved(found.gradients, found.gradient_scale)

    def backward(
        self,
        backend: Backend,
        saved: SavedT,
        options: OptionsT,
        needs: Needs,
        upstream: Sequence[Tensor],
        may_overwrite: bool,
    ) -> Tensors:
        if not self.is_scalar(options):
            return super().backward(backend, saved, options, needs, upstream, may_overwrite)
        copies.end_autocast_regions()
        gradient_scale = saved[len(needs)]
        factor = upstream[0] if gradient_scale is None else upstream[0] / gradient_scale
        is_last_use = may_overwrite and not backward_may_repeat()
        gradients: list[Tensor | None] = []
        for unscaled, dtype in zip(saved, self.argument_dtypes(options), strict=False):
            if unscaled is None:
                gradients.append(None)
                continue
            unscaled = unscaled.contiguous()
            if is_last_use and unscaled.dtype is dtype:
                gradient = unscaled
            else:
                gradient = torch.empty_like(unscaled, dtype=dtype)
            backend.rescale(unscaled, factor, gradient)
            gradients.append(gradient)
        return gradients

    def forward_shapes(
        self, inputs: InputsT, options: OptionsT, needs: Needs
    ) -> tuple[Tensors, SavedT]:
        if not self.is_scalar(options):
            return self.unreduced_shapes(inputs, options, needs)
        tensors: Any = self.differentiable_tensors(inputs)
        first = tensors[0]
        loss = first.new_empty((), dtype=result_dtype(first))
        gradients = empty_gradients(tensors, self._saved_dtypes(first, options, needs))
        is_scaled = any(needs) and self.operand_dtype(options) is torch.float16
        saved = self._saved(gradients, torch.empty_like(loss) if is_scaled else None)
        return (loss, *self.constant_shapes(inputs)), saved

    def backward_shapes(
        self, saved: SavedT, options: OptionsT, needs: Needs, upstream: Sequence[Tensor]
    ) -> Tensors:
        if not self.is_scalar(options):
            return super().backward_shapes(saved, options, needs, upstream)
        return empty_gradients(saved[: len(needs)], self.argument_dtypes(options))

    def backward_flops(
        self,
        backend: Backend,
        saved: SavedT,
        options: OptionsT,
        needs: Needs,
        upstream: Sequence[Tensor],
    ) -> int:
        if self.is_scalar(options):
            return 0
        return super().backward_flops(backend, saved, options, needs, upstream)

    def _saved(self, gradients: Tensors, gradient_scale: Tensor | None) -> SavedT:
        make: Callable[..., SavedT] = self.saved_type
        return make(*gradients, gradient_scale)

    def _saved_dtypes(self, like: Tensor, options: OptionsT, needs: Needs) -> GradientDtypes:
        """Gradients wait for their factor in full precision, so that they are rounded only once."""
        full = result_dtype(like)
        dtypes = [full if is_needed else None for is_needed in needs]
        if self.operand_dtype(options) is torch.bfloat16 and _has_bfloat16_products(like.device):
            # But a bfloat16 weight's is kept as it is, so that one chunk needs no accumulator. An
            # upstream gradient that is no power of two then rounds it again.
            given = self.argument_dtypes(options)
            for index, name in enumerate(self.differentiable):
                if name in self.weights and needs[index] and given[index] is torch.bfloat16:
                    dtypes[index] = torch.bfloat16
        return dtypes


def _has_bfloat16_products(device: torch.device) -> bool:
    if device.type != "cpu":
        return True
    return methods.method_for(device, torch.bfloat16) is not methods.Method.UPCAST


def gradient_scale_for(
    products: Products, like: Tensor, largest_gradient: Callable[[], Tensor]
) -> Tensor | None:
    """The factor for the gradient by the logits, or None if it needs none.

    In float16, `softmax / N` would underflow before a loss scaler could act. So the factor is the
    power of two that brings a bound on the gradient, `largest_gradient()`, near the top of the
    range.
    """
    if products.operand_dtype is not torch.float16:
        return None
    if products.working_dtype is not torch.float16:
        return like.new_ones((), dtype=products.sum_dtype)
    exponent = torch.frexp(largest_gradient()).exponent.clamp(-100, 100)
    return torch.exp2((_FLOAT16_PEAK - exponent).float())


def largest_size(values: Tensor) -> Tensor:
    """Of the finite entries, of which there may be none."""
    sizes = values.abs().nan_to_num(0, 0)
    return sizes.max() if sizes.numel() else sizes.new_zeros(())
