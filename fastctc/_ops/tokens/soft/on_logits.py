"""The passes of a soft loss whose logits are given."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fastctc._core.op import AutogradOp, Needs, Tensors
from fastctc._ops.tokens.logits import as_rows, from_rows, room_for_gradient
from fastctc._ops.tokens.soft import rows as soft
from fastctc._ops.tokens.soft.arguments import SoftLoss
from fastctc._primitives import contiguous
from fastctc._primitives.tokens import Tokens
from fastctc._torch.devices import to_device
from fastctc.backends.base import Backend


class Inputs(NamedTuple):
    input: Tensor
    teacher: Tensor  # logits or probabilities
    tokens: Tokens
    normalizer: Tensor | None


class Options(NamedTuple):
    loss: SoftLoss
    dim: int


class Saved(NamedTuple):
    input: Tensor
    teacher: Tensor
    weight: Tensor | None
    counts: Tensor | None
    factors: Tensor
    # What has been `Scanned`.
    summary: Tensor
    labels: Tensor | None
    terms: Tensor | None


class SoftLossOp(AutogradOp[Inputs, Options, Saved]):
    inputs_type = Inputs
    options_type = Options
    saved_type = Saved
    differentiable = ("input",)

    def forward(
        self, backend: Backend, inputs: Inputs, options: Options, needs: Needs
    ) -> tuple[Tensors, Saved]:
        input, teacher, given, normalizer = inputs
        loss, dim = options
        x = as_rows(input, dim)
        tokens, divisor = soft.count_tokens(
            backend, x, given, normalizer, loss, x.shape[2], owner="input"
        )
        rows = soft.rows_of(backend, x, as_rows(teacher, dim), tokens.mask, tokens.weight, loss)
        losses, scanned = soft.scan(backend, rows, tokens, loss, stats=None)
        if loss.reduction == "none":
            result = losses.resize_(given.target.shape)  # unlike a view, the caller may change it
        else:
            result = backend.total(losses, divisor)

        # A backend may leave the mask out if all tokens count, but what is saved has one layout.
        counts = tokens.counting(loss.ignore_index)
        factors = soft.factors(tokens, divisor, x)
        return (result,), Saved(input, teacher, given.weight, counts, factors, *scanned)

    def backward(
        self,
        backend: Backend,
        saved: Saved,
        options: Options,
        needs: Needs,
        upstream: Sequence[Tensor],
        may_overwrite: bool,
    ) -> Tensors:
        loss, dim = options
        x = as_rows(saved.input, dim)
        teacher_rows = as_rows(saved.teacher, dim)
        weight = to_device("weight", saved.weight, x.device)
        rows = soft.rows_of(backend, x, teacher_rows, contiguous(saved.counts), weight, loss)
        scanned = soft.Scanned(
            saved.summary.contiguous(), contiguous(saved.labels), contiguous(saved.terms)
        )
        factor = (saved.factors * upstream[0].reshape(-1)).masked_fill_(saved.factors == 0, 0)
        gradient = room_for_gradient(x)
        soft.write_gradient(backend, rows, scanned, factor.contiguous(), loss, gradient)
        return (from_rows(gradient, saved.input.shape, dim),)
