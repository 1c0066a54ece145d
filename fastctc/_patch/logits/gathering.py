"""The ways in which reinforcement learning takes its tokens' log-probabilities from logits:

    logits.log_softmax(-1).gather(-1, tokens)
    logits.gather(-1, tokens) - logits.logsumexp(-1, keepdim=True)

`gather` runs as `linear_log_probs`, which also gives what a later `logsumexp` asks for. Both then
come from the same rounded logits, so the difference has no more error than it has in torch.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastctc._core.op import Arguments
from fastctc._linear.plan import plan_chunks
from fastctc._patch.logits import fused
from fastctc._patch.logits.formula import Formula
from fastctc._patch.logits.plans import HeadPlan, Loss
from fastctc._patch.logits.value import Value
from fastctc._torch.autograd import saved_tensor_hooks

FUNCTIONS = (Tensor.gather, torch.gather, Tensor.logsumexp, torch.logsumexp)


def run(
    name: str, logits: Tensor, value: Value, args: Sequence[object], kwargs: Arguments
) -> Tensor | None:
    """The result of the function `name`, or None if torch's own has to run on these pending
    logits. `args` are those after the logits."""
    formula = value.formula
    assert formula is not None
    names = ("dim", "index") if name == "gather" else ("dim", "keepdim")
    arguments: Arguments = dict(zip(names, args, strict=False)) | kwargs
    if len(args) + len(kwargs) != len(arguments) or not arguments.keys() <= set(names):
        return None
    dim = arguments.get("dim")
    if type(dim) is not int or dim not in (formula.dim, formula.dim - logits.dim()):
        return None
    # A checkpoint's second run must do what its first did, whatever has happened in between.
    if not torch.is_grad_enabled() or saved_tensor_hooks() is not None:
        return None
    loss = Loss(name, arguments)
    if name == "gather":
        return _gather(loss, logits, value, formula)
    return _logsumexp(loss, logits, value, formula)


class _GatherPlan(NamedTuple):
    tokens: Tensor  # the index, with the classes' dimension last
    value: Value  # which gets the logsumexp

    def run(self, formula: Formula) -> Tensor:
        target = self.tokens[..., 0] if self.tokens.shape[-1] == 1 else self.tokens
        head = HeadPlan(
            op="linear_log_probs",
            arrange=lambda hidden: hidden.movedim(formula.dim, -1),
            scale=1.0,
            arguments=dict(target=target, ignore_index=None) | formula.curve.options(),
        )
        stats = head.run(formula)
        picked: Tensor = stats.log_probs.view(self.tokens.shape)
        if not formula.normalised:
            self.value.logsumexp = stats.logsumexp
            picked = picked + stats.logsumexp[..., None]
        return picked.movedim(-1, formula.dim).contiguous()


def _gather(loss: Loss, logits: Tensor, value: Value, formula: Formula) -> Tensor | None:
    index = loss.arguments.get("index")
    if type(index) is not Tensor or not _has_every_row(index, logits, formula.dim):
        return None
    if not _is_worth_fusing(formula, logits) or not fused.may_run(logits, formula):
        return None
    plan = _GatherPlan(index.movedim(formula.dim, -1), value)

    def ours() -> Tensor | None:
        picked: Tensor = fused.run(loss, plan, logits, formula)
        formula.first.source.was_gathered = True
        return picked.to(logits.dtype)

    return fused.unless_paused(formula, ours, lambda: None)


def _has_every_row(index: Tensor, logits: Tensor, dim: int) -> bool:
    if index.dtype is not torch.int64 or index.device != logits.device or not index.numel():
        return False
    if index.dim() != logits.dim():
        return False
    return index.movedim(dim, -1).shape[:-1] == (*logits.shape[:dim], *logits.shape[dim + 1 :])


def _is_worth_fusing(formula: Formula, logits: Tensor) -> bool:
    """That takes a fourth product, and saves memory only if there are several chunks."""
    projections = formula.projections()
    if any(each.source.had_loss or not each.has_plain_rows() for each in projections):
        return False
    classes = logits.shape[formula.dim]
    row_bytes = classes * formula.first.dtype.itemsize
    return plan_chunks(logits.numel() // classes, row_bytes, logits.is_cpu).chunks > 1


def _logsumexp(loss: Loss, logits: Tensor, value: Value, formula: Formula) -> Tensor | None:
    result = value.logsumexp
    if result is None or not fused.may_run(logits, formula):
        return None
    if loss.arguments.get("keepdim"):
        result = result.unsqueeze(formula.dim)
    nothing = torch.empty(0, 1, dtype=logits.dtype, device=logits.device)
    dtype = nothing.logsumexp(1).dtype  # which autocast may widen
    return fused.tied(result, logits, formula, loss).to(dtype)
