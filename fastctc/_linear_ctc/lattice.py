"""The fused head's first half: CTC on the label columns alone.

A small product gives each frame's logits for the blank and the distinct labels. With a softmax over
only those, the usual kernels give the true posterior, which depends on no per-frame constant. The
loss lacks only each frame's "excess": how much the other classes add to its log-sum-exp. Neither
part is negative, so a confident model's small loss is no difference of large numbers.
"""

from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from fastctc._ctc.arguments import MAX_TARGET_LENGTH, Names
from fastctc._ctc.capture import load_for_capture
from fastctc._ctc.library import check_problem, problem_on
from fastctc._linear.products import Products
from fastctc.backends.interface import Backend, CtcProblem, CtcResults, empty_ctc_results

NAMES = Names(frames="hidden", classes="linear_weight")


class Labels(NamedTuple):
    """What `FrameChunk` needs of the lattice, under the same names."""

    factor: Tensor  # (B, T): the loss's derivative by each frame's log-sum-exp
    columns: Tensor
    label_logits: Tensor
    posterior: Tensor


def logits_shape(hidden: Tensor, weight: Tensor) -> Tensor:
    """Stands for the logits, where only their shape and device matter."""
    return hidden.new_empty(()).expand(*hidden.shape[:2], weight.shape[0])


def no_labels(hidden: Tensor, real: torch.dtype) -> Labels:
    batch, time, _ = hidden.shape
    factor = hidden.new_zeros(batch, time, dtype=real)
    columns = factor.new_empty(batch, 0, dtype=torch.int32)
    return Labels(factor, columns, *(factor.new_empty(batch, time, 0) for _ in range(2)))


def run_lattice(
    backend: Backend,
    products: Products,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    given: CtcProblem,
    trim: bool,
) -> tuple[Labels, CtcResults]:
    """`trim` drops the columns that no sample uses, which makes shapes depend on values."""
    problem = problem_on(given, hidden.device)
    if problem.longest == MAX_TARGET_LENGTH:  # refuse a longer one before allocating for it
        check_problem(given, NAMES)
    (_, sizes, columns, places), valid = backend.ctc_columns(problem)
    if not valid:
        check_problem(given, NAMES)
    if trim and len(columns):
        columns = columns[:, : int((columns >= 0).sum(1).max())].contiguous()

    classes = columns.long()  # an unused column's -1 picks the last class, which is then masked
    offsets = hidden.new_zeros(columns.shape) if bias is None else bias[classes]
    label_logits = torch.baddbmm(
        products.operand(offsets).masked_fill_(columns < 0, -inf)[:, None],
        products.zero_padded(products.operand(hidden)),
        products.zero_padded(products.operand(weight[classes])).transpose(1, 2),
    ).to(products.real)
    # The places of a target that has no alignment are undefined, and any valid label will do.
    targets = places[:, 0, 1:].clamp(0, columns.shape[1] - 1).long().contiguous()
    compact = problem._replace(
        x=label_logits, targets=targets, target_lengths=sizes.long(), blank=0
    )
    results = empty_ctc_results(compact)
    backend.ctc_forward(compact, results)
    if given.target_lengths.is_cuda:
        load_for_capture(backend, problem, compact)
    counts = torch.arange(hidden.shape[1], device=hidden.device) < results.frames[:, None]
    factor = results.scale[:, None].where(counts, 0)
    return Labels(factor, columns, label_logits, results.posterior), results


def whole_loss(results: CtcResults, excess: Tensor) -> Tensor:
    # Where scale is NaN, the loss is inf or NaN already.
    more = results.scale.nan_to_num(0) * excess.sum(1)
    return results.loss + (more if results.loss.dim() else more.sum())
