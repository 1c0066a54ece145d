"""A whole fused loss, to copy from. It is no part of the library, and importing it registers it.

A real op would lie in fastctc/_ops/, and its step on a chunk would be a backend's kernel. Until it
is, the contract test of checkpointing fails, since that looks for a kernel in the forward pass.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._core.checks import require_tensor
from fastctc._core.entry import entry
from fastctc._core.examples import Maker
from fastctc._core.op import Arguments
from fastctc._core.routes import Call, register
from fastctc._linear.arguments import Dtypes, GradientDtypes, Layer, check_layer
from fastctc._linear.head import TrainsOneLayer
from fastctc._linear.layer import output_layer
from fastctc._linear.loss_head import LossAndGradients, LossHead, gradient_scale_for
from fastctc._linear.products import Products
from fastctc._linear.selection import is_worth_a_wait, select_rows
from fastctc._primitives import result_dtype
from fastctc._torch.devices import to_device


@entry(Tensor)
def linear_logsumexp(
    input: Tensor, linear_weight: Tensor, mask: Tensor, *, linear_bias: Tensor | None = None
) -> Call:
    """`F.linear(input, linear_weight, linear_bias).logsumexp(-1)[mask].sum()`."""
    layer = Layer(input, linear_weight, linear_bias)
    dtypes = check_layer(layer)
    if require_tensor("mask", mask).shape != input.shape[:-1]:
        raise ValueError(f"mask must have shape {tuple(input.shape[:-1])}, not {tuple(mask.shape)}")
    return _ROUTES.call_with(Inputs(layer, mask.bool()), Options(dtypes))


def plain_linear_logsumexp(
    input: Tensor, linear_weight: Tensor, mask: Tensor, *, linear_bias: Tensor | None = None
) -> Tensor:
    logits = F.linear(input[mask], linear_weight, linear_bias)
    return logits.to(result_dtype(logits)).logsumexp(-1).sum()


class Inputs(NamedTuple):
    layer: Layer
    mask: Tensor


class Options(NamedTuple):
    dtypes: Dtypes


class Saved(NamedTuple):
    """The three gradients, which `LossHead` saves in the place of their tensors."""

    input: Tensor | None
    linear_weight: Tensor | None
    linear_bias: Tensor | None
    gradient_scale: Tensor | None


class LinearLogsumexpOp(TrainsOneLayer, LossHead[Inputs, Options, Saved]):
    function_name = "LinearLogsumexpFunction"
    inputs_type = Inputs
    options_type = Options
    saved_type = Saved
    differentiable = Layer._fields
    sizes = (dict(N=8, D=4, V=100), dict(N=1024, D=128, V=16_000))

    def example(self, make: Maker, *sizes: int) -> Arguments:
        count, width, classes = sizes
        return dict(
            input=make.normal(count, width),
            linear_weight=make.normal(classes, width, scale=width**-0.5),
            mask=make.target(classes, count) >= 0,
            linear_bias=make.normal(classes),
        )

    def compute_loss_and_gradients(
        self, products: Products, inputs: Inputs, options: Options, dtypes: GradientDtypes
    ) -> LossAndGradients:
        mask = to_device("mask", inputs.mask, inputs.layer.input.device)
        selection = select_rows(mask, is_worth_a_wait(products, inputs.layer, dtypes))
        layer = output_layer(products, inputs.layer, dtypes, selection)
        loss = inputs.layer.input.new_zeros((), dtype=products.sum_dtype)
        scale = None
        if any(dtypes):
            # The gradient by the logits is their softmax, which is at most 1.
            scale = gradient_scale_for(products, loss, lambda: torch.ones_like(loss))

        for chunk in layer.chunks():
            logits = chunk.logits.to(products.sum_dtype)
            losses = logits.logsumexp(1, keepdim=True)
            gradient = (logits - losses).exp()
            if selection.zeroed is not None:  # these rows do not count, but were not skipped
                losses.masked_fill_(selection.zeroed[chunk.span], 0)
                gradient.masked_fill_(selection.zeroed[chunk.span], 0)
            loss += losses.sum()
            chunk.logits.copy_(gradient if scale is None else gradient * scale)
            layer.backpropagate(chunk)
        return LossAndGradients((loss,), layer.gradients(), scale)


_ROUTES = register(LinearLogsumexpOp(linear_logsumexp, plain_linear_logsumexp))
