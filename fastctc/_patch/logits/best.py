"""`argmax` and `max` over the classes of logits that have no values, a chunk of rows at a time.

That repeats the head's product. So once they have been asked for after a loss, that head's fused
cross-entropy also notes the best class of each token that counts, which costs it almost nothing.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fastctc._linear.arguments import Layer
from fastctc._linear.plan import plan_chunks
from fastctc._patch.logits.formula import Formula
from fastctc._patch.logits.plans import Loss
from fastctc._patch.logits.projection import NotedClasses
from fastctc._patch.logits.steps import Operator, aten
from fastctc._primitives.tokens import TokenStats
from fastctc._torch.autocast import no_autocast
from fastctc._torch.autograd import saved_tensor_hooks

OPERATORS = (aten.argmax.default, aten.max.dim)
_UNKNOWN = -1  # which is also the best class of a token that does not count
_COPIES_OF_A_CHUNK = 4  # the product's result, and those of the steps after it


def answer(
    operator: Operator,
    formula: Formula,
    like: Tensor,
    dim: int | None = None,
    keepdim: bool = False,
) -> Tensor | tuple[Tensor, Tensor] | None:
    """What the operator gives on logits like `like`, or None if it needs their values."""
    projections = formula.projections()
    if dim not in (formula.dim, formula.dim - like.dim()):
        return None
    if not all(each.has_plain_rows() and each.logits is None for each in projections):
        return None
    source = formula.first.source
    if source.had_loss and source.pause is not None:
        source.pause.expects_argmax = True

    shape = list(like.shape)
    shape[formula.dim : formula.dim + 1] = [1] if keepdim else []
    with torch.no_grad(), no_autocast(formula.first.input):
        layer = formula.checked_layer()
        layer = layer._replace(input=layer.input.reshape(math.prod(shape), layer.input.shape[-1]))
        if operator is aten.argmax.default:
            return _argmax(formula, layer, like.dtype).resize_(shape)
        values, classes = _max(formula, layer, like.dtype)
        return values.resize_(shape), classes.resize_(shape)


def _argmax(formula: Formula, layer: Layer, dtype: torch.dtype) -> Tensor:
    noted = formula.first.noted_classes
    if noted is None or not formula.is_one_whole_layer() or noted.curve != formula.curve:
        return _max(formula, layer, dtype)[1]
    classes = formula.after_moves(noted.by_row).flatten().clone()
    missing = (classes == _UNKNOWN).nonzero()[:, 0]
    classes[missing] = _max(formula, layer._replace(input=layer.input[missing]), dtype)[1]
    return classes


def _max(formula: Formula, layer: Layer, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Of a layer whose input is a matrix."""
    rows = layer.input
    values = rows.new_empty(len(rows), dtype=dtype)
    classes = rows.new_empty(len(rows), dtype=torch.int64)
    for span in _spans(layer):
        logits = formula.logits_of(layer._replace(input=rows[span])).to(dtype)
        torch.max(logits, 1, out=(values[span], classes[span]))
    return values, classes


def _spans(layer: Layer) -> Iterator[slice]:
    rows = layer.input
    row_bytes = _COPIES_OF_A_CHUNK * len(layer.linear_weight) * torch.float32.itemsize
    return plan_chunks(len(rows), row_bytes, rows.is_cpu, layers=_COPIES_OF_A_CHUNK).spans()


def should_note(loss: Loss, formula: Formula) -> bool:
    pause = formula.first.source.pause
    if pause is None or not pause.expects_argmax or loss.name != "cross_entropy":
        return False
    if saved_tensor_hooks() is not None:  # a checkpoint's second run must do what its first did
        return False
    if loss.arguments["target"].is_floating_point() or loss.arguments.get("softcap"):
        return False
    return formula.is_one_whole_layer()


def note(formula: Formula, stats: TokenStats) -> None:
    """From the statistics of a fused loss. Only torch knows what it makes of a row with NaN."""
    projection = formula.first
    shape = (*projection.shape_of_rows(), 1)
    numbers = torch.arange(math.prod(shape), device=stats.argmax.device)
    classes = stats.argmax.where(stats.logsumexp.isfinite(), _UNKNOWN)
    by_row = torch.full_like(numbers, _UNKNOWN)
    by_row[formula.after_moves(numbers.view(shape)).flatten()] = classes.flatten()
    projection.noted_classes = NotedClasses(formula.curve, by_row.view(shape))
