"""Runs a loss as a fused head, on the hidden states behind logits that have no values yet."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._core.op import TABLE, Arguments, Tensors
from fastctc._core.refusals import refuse_second_derivative
from fastctc._patch.logits import best, gradients
from fastctc._patch.logits.formula import Formula
from fastctc._patch.logits.plans import HeadPlan, Loss, Plan, plan_for
from fastctc._patch.logits.shards import whole
from fastctc._patch.logits.snapshot import nan_unless
from fastctc._patch.swap.checks import why_not_plain_call
from fastctc._patch.swap.usage import NO_LABELS, NO_LOSS, NO_TRANSDUCER_LOSS
from fastctc._torch.autocast import no_autocast
from fastctc._torch.autograd import saved_tensor_hooks
from fastctc._torch.private import backward_may_repeat

_Result = TypeVar("_Result")
_TORCHS: dict[str, Callable[..., Tensor]] = dict(gather=torch.gather, logsumexp=torch.logsumexp)
INSIDE_GRAPH = (
    "the gradient by these logits is not available, because their loss was fused inside a "
    "compiled graph: call the model without labels, and compute the loss from its logits"
)


def unfused(loss: Loss, logits: Tensor) -> Any:
    if loss.classes is not None:
        logits = logits[..., loss.classes]
    function = _TORCHS.get(loss.name) or TABLE[loss.name].function
    return function(logits, **loss.arguments)


def try_to_plan(loss: Loss, logits: Tensor, formula: Formula) -> Plan | None:
    """If the loss cannot be fused, the head's record says why."""
    plan = plan_for(loss, formula, logits.dim())
    if plan is None:
        _decline(formula, "its loss takes its logits in a shape, or with options, that no op fuses")
        return None
    return plan if may_run(logits, formula) else None


def may_run(logits: Tensor, formula: Formula) -> bool:
    """Whether a plan may stand for a loss. If not, the head's record says why."""
    reason = _why_not_fused(logits, formula)
    if reason is not None:
        _decline(formula, reason)
    return reason is None


def _decline(formula: Formula, reason: str) -> None:
    for projection in formula.projections():
        projection.decline(reason)


def unless_paused(
    formula: Formula, fuse: Callable[[], _Result], otherwise: Callable[[], _Result]
) -> _Result:
    """Runs a loss that can be fused, in one way or the other."""
    is_paused = _is_paused(formula)
    result = otherwise() if is_paused else fuse()
    for projection in formula.projections():
        projection.source.had_loss = True
        projection.source.paused |= is_paused
    return result


def run(loss: Loss, plan: Plan, logits: Tensor, formula: Formula) -> Any:
    """What the loss's op would return."""
    first = formula.first
    if first.source.was_gathered:
        first.source.note_use(f"used by {loss.name}")
    notes_classes = best.should_note(loss, formula)
    if notes_classes:
        assert isinstance(plan, HeadPlan)
        plan = plan._replace(arguments=plan.arguments | dict(return_stats=True))
    verdicts = [snapshot.check(wait=False) for snapshot in formula.parameters()]
    is_half = first.dtype.itemsize == 2
    dtype = first.dtype if is_half else None
    with torch.autocast(first.input.device.type, dtype, enabled=is_half and first.autocast):
        result = plan.run(formula)
    _report_fused(formula)

    returns_stats = loss.arguments.get("return_stats")
    if returns_stats or notes_classes:
        result, stats = result
    if notes_classes:
        best.note(formula, stats)
    if returns_stats:
        loss = Loss(loss.name, loss.arguments | dict(return_stats=False))
    result = tied(result, logits, formula, loss)
    for is_unchanged in verdicts:
        result = nan_unless(is_unchanged, result)
    return (result, stats) if returns_stats else result


def tied(result: Tensor, logits: Tensor, formula: Formula, loss: Loss | None) -> Tensor:
    """A fused loss's result, with the logits in its history. `loss` is how it follows from them, or
    None if a compiled graph computed it."""
    routed: Tensor = _Route.apply(result, logits, formula, loss)
    return routed


class _Route(torch.autograd.Function):
    """The gradient goes to the fused loss, unless somebody has asked for that of the logits by the
    time of the backward pass. Then it goes through them, as it does in the stock model."""

    @staticmethod
    def forward(
        ctx: Any, result: Tensor, logits: Tensor, formula: Formula, loss: Loss | None
    ) -> Tensor:
        ctx.fusion = formula, loss
        return result.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensors:
        to_fused_loss = (upstream, None, None, None)
        if ctx.fusion is None:  # a pass too many, of which the fused op will complain
            return to_fused_loss
        formula, loss = ctx.fusion
        if not backward_may_repeat():
            ctx.fusion = None
        logits_node, _ = ctx.next_functions[1]
        # Unlike a loss of ours, torch's `gather` and `logsumexp` have a second derivative.
        needs_graph = torch.is_grad_enabled() and loss is not None and loss.name in _TORCHS
        if not (needs_graph or gradients.is_visible(formula.projections(), logits_node)):
            return to_fused_loss
        if loss is None:
            raise RuntimeError(INSIDE_GRAPH)
        # DTensor's backward pass fails where it gets no gradient at all.
        unused = None if formula.first.shards is None else torch.zeros_like(upstream)
        return unused, _gradient_by_logits(loss, formula, upstream), None, None


def _gradient_by_logits(loss: Loss, formula: Formula, upstream: Tensor) -> Tensor:
    with_graph = torch.is_grad_enabled()
    if with_graph and loss.name not in _TORCHS:
        refuse_second_derivative(f"linear_{loss.name}")
    for projection in formula.projections():
        projection.source.note_use("differentiated")
    with no_autocast(upstream):
        logits = whole(formula.evaluate())
    if not with_graph:
        logits = logits.detach().requires_grad_()
    with torch.enable_grad():
        result = _nll_loss(logits, **loss.arguments) if formula.for_nll else unfused(loss, logits)
        (gradient,) = torch.autograd.grad(result, logits, upstream, create_graph=with_graph)
    return gradient


def _nll_loss(
    log_probs: Tensor, target: Tensor, weight: Tensor | None = None, **options: object
) -> Tensor:
    """From the arguments that `cross_entropy` was given in its place."""
    if weight is not None:
        weight = weight.to(log_probs.dtype)
    shared: Arguments = {
        name: options[name] for name in ("ignore_index", "reduction") if name in options
    }
    return F.nll_loss(log_probs.contiguous(), target, weight, **shared)


def _why_not_fused(logits: Tensor, formula: Formula) -> str | None:
    if formula.detached or (torch.is_grad_enabled() and not formula.first.with_grad):
        return "its logits had been copied without their gradient"
    if gradients.is_asked_for(formula.projections()):
        return "the gradient by its logits was wanted"
    if not all(snapshot.has_same_history() for snapshot in formula.parameters()):
        return "a weight or bias was frozen, unfrozen or changed between the head and its loss"
    # A checkpoint runs the loss again, by when the logits may have values.
    if not formula.first.has_same_hooks(saved_tensor_hooks()):
        return "its loss was checkpointed without it"
    return why_not_plain_call(logits)


def _is_paused(formula: Formula) -> bool:
    # A checkpoint's second run must do what its first did, however many steps lie between them.
    if saved_tensor_hooks() is not None or not torch.is_grad_enabled():
        return False
    pauses = [projection.source.pause for projection in formula.projections()]
    # Asking a pause may end its step, so every one is asked.
    reasons = [pause.reason() for pause in pauses if pause is not None]
    reason = next(filter(None, reasons), None)
    if reason is None:
        return False
    for projection in formula.projections():
        if projection.usages:
            projection.usages[0].declined = reason
            projection.is_reported = True
    return True


def _report_fused(formula: Formula) -> None:
    usages = {}  # by id, since the terms may share a model
    for projection in formula.projections():
        projection.fused = True
        projection.is_reported = True
        usages.update({id(usage): usage for usage in projection.usages})
    for usage in usages.values():
        usage.ran += 1
        if usage.declined in (NO_LOSS, NO_TRANSDUCER_LOSS, NO_LABELS):
            usage.declined = None
