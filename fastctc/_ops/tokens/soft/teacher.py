"""Where a soft head gets the teacher's rows for each of its chunks."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastctc._linear.arguments import NO_GRADIENTS, Layer
from fastctc._linear.layer import output_layer
from fastctc._linear.memory import part
from fastctc._linear.plan import ChunkPlan, logits_bytes
from fastctc._linear.products import Products
from fastctc._linear.selection import Selection


class Teacher(NamedTuple):
    """An output layer. Without a weight, its input has its logits or probabilities already."""

    teacher_input: Tensor
    teacher_weight: Tensor | None
    teacher_bias: Tensor | None


def row_bytes(products: Products, teacher: Teacher, classes: int) -> int:
    """What one row of its chunks takes, at most."""
    if teacher.teacher_weight is None:
        return classes * teacher.teacher_input.itemsize
    return logits_bytes(products, classes)


def chunks(
    products: Products, teacher: Teacher, selection: Selection, plan: ChunkPlan
) -> Iterator[Tensor]:
    """`(n, V)` for each chunk of the plan."""
    input, weight, bias = teacher
    if weight is None:
        return (_given_rows(input, selection.picked, span) for span in plan.spans())
    layer = output_layer(products, Layer(input, weight, bias), NO_GRADIENTS, selection, plan)
    return (chunk.logits for chunk in layer.chunks())


def _given_rows(logits: Tensor, picked: Tensor | None, span: slice) -> Tensor:
    """A view if it can be, and never a copy of more than these rows."""
    shape = logits.shape[:-1]
    if len(shape) <= 1 or logits.is_contiguous():
        matrix = logits.view(-1, logits.shape[-1]) if len(shape) != 1 else logits
        return part(matrix, span) if picked is None else matrix.index_select(0, part(picked, span))

    if picked is None:
        picked = torch.arange(shape.numel(), device=logits.device)
    numbers = part(picked, span)
    indices = []
    for size in reversed(shape):
        indices.append(numbers % size)
        numbers = numbers // size
    return logits[tuple(reversed(indices))]
