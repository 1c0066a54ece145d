"""Runs a loss as a fused head, on the hidden states behind logits that have no values yet."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._core import internals, watching
from fastctc._core.op import TABLE
from fastctc._core.refusals import refuse_second_derivative
from fastctc._linear.adapted import adapted
from fastctc._patch.logits import gradients
from fastctc._patch.logits.form import Form
from fastctc._patch.logits.kept import nan_unless
from fastctc._patch.logits.projection import linear_in
from fastctc._patch.swap.checks import why_not_plain_call
from fastctc._patch.swap.usage import NO_LABELS, NO_LOSS

_R = TypeVar("_R")
_UNUSED = ("dim", "inplace_backward", "from_logits", "batch_first", "exact_grad")
INSIDE_GRAPH = (
    "the gradient by these logits is not available, because their loss was fused inside a "
    "compiled graph: call the model without labels, and compute the loss from its logits"
)


class Loss(NamedTuple):
    """An op, and its arguments other than the logits."""

    name: str
    arguments: dict[str, Any]


def unfused(name: str, logits: Tensor, arguments: dict[str, Any]) -> Any:
    return TABLE[name].function(logits, **arguments)


def _cross_entropy(form: Form, count: int, arguments: dict[str, Any]) -> Any:
    """How to arrange the hidden states, and the fused op's arguments; or None."""
    if count < 2 or arguments.get("dim", 1) % count != form.dim:
        return None
    # Only the plain loss is the same with and without a log-softmax before it.
    if form.normalised and any(map(arguments.get, ("softcap", "z_loss", "return_stats"))):
        return None
    if arguments.get("softcap") is not None and form.curve.cap is not None:
        return None
    return lambda x: x.movedim(form.dim, -1), 1.0, arguments | form.curve.options()


def _ctc_loss(form: Form, count: int, arguments: dict[str, Any]) -> Any:
    normalised = form.normalised or arguments.get("from_logits")
    if not normalised or (count, form.dim) != (3, 2) or form.curve.cap is not None:
        return None
    arrange = (lambda x: x) if arguments.get("batch_first") else lambda x: x.transpose(0, 1)
    return arrange, form.curve.scale, arguments


_PLANS = {"cross_entropy": _cross_entropy, "ctc_loss": _ctc_loss}


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def _layer(form: Form, scale: float) -> tuple[Tensor, list[Tensor], Tensor | None]:
    """One input, the weights for its columns in turn, and one bias."""
    dtype, classes = form.terms[0][0].dtype, form.classes or slice(None)
    inputs, weights, biases = [], [], list(form.biases)
    for projection, factor in form.terms:
        inputs.append(_times(projection.x, scale * factor))
        weight = projection.weight.with_gradient()
        weights.append(weight if form.classes is None else weight[classes])
        biases += [] if projection.bias is None else [(projection.bias, factor)]
    x = inputs[0] if len(inputs) == 1 else torch.cat([x.to(dtype) for x in inputs], -1)
    for move in form.moves:
        x = move(x)
    if not biases:
        return x, weights, None
    # Without a product each, the biases of a sum could end up with one memory for their `.grad`.
    times = _times if len(biases) == 1 else torch.mul
    flat = [times(kept.with_gradient().flatten(), scale * factor) for kept, factor in biases]
    return x, weights, sum(flat[1:], flat[0])[classes].to(weights[0].dtype)


def _why_not_fused(logits: Tensor, form: Form) -> str | None:
    if form.detached or (torch.is_grad_enabled() and not form.terms[0][0].with_grad):
        return "its logits had been copied without their gradient"
    if gradients.is_asked_for(form.projections()):
        return "the gradient by its logits was wanted"
    if not all(kept.has_same_history() for kept in form.parameters()):
        return "a weight or bias was frozen, unfrozen or changed between the head and its loss"
    # A checkpoint runs the loss again, by when the logits may have values.
    if watching.saved_tensor_hooks() not in (None, form.terms[0][0].hooks):
        return "its loss was checkpointed without it"
    return why_not_plain_call(logits)


def is_possible(name: str, logits: Tensor, form: Form, arguments: dict[str, Any]) -> bool:
    """If it is not, the head's record says why."""
    reason: str | None = "its loss takes its logits in a shape, or with options, that no op fuses"
    if name in _PLANS and _PLANS[name](form, logits.dim(), arguments):
        reason = _why_not_fused(logits, form)
    if reason is not None:
        for projection in form.projections():
            projection.decline(reason)
    return reason is None


def _is_paused(form: Form) -> bool:
    # A checkpoint's second run must do what its first did, however many steps lie between them.
    if watching.saved_tensor_hooks() is not None or not torch.is_grad_enabled():
        return False
    pauses = [projection.source.pause for projection in form.projections()]
    reasons = [pause.reason() for pause in pauses if pause is not None]
    reason = next(filter(None, reasons), None)
    for projection in form.projections():
        if reason and projection.usages:
            projection.usages[0].declined = reason
            projection.accounted = True
    return reason is not None


def unless_paused(form: Form, fuse: Callable[[], _R], otherwise: Callable[[], _R]) -> _R:
    """Runs a loss that can be fused, in one way or the other."""
    paused = _is_paused(form)
    result = otherwise() if paused else fuse()
    for projection in form.projections():
        projection.source.had_loss = True
        projection.source.paused |= paused
    return result


def run(name: str, logits: Tensor, form: Form, arguments: dict[str, Any]) -> Any:
    """The op's result, where fusing it `is_possible`."""
    call = Loss(name, arguments)
    arrange, scale, options = _PLANS[name](form, logits.dim(), arguments)
    first = form.terms[0][0]
    verdicts = [kept.check(wait=False) for kept in form.parameters()]
    options = {key: value for key, value in options.items() if key not in _UNUSED}
    with internals.no_autocast(first.x):
        x, weights, bias = _layer(form, scale)
    half = first.dtype.itemsize == 2
    with torch.autocast(x.device.type, first.dtype if half else None, half and first.autocast):
        loss = adapted(f"linear_{name}", arrange(x), weights, linear_bias=bias, **options)
    for projection, _ in form.terms:
        projection.fused = projection.accounted = True
    for usage in {id(usage): usage for term, _ in form.terms for usage in term.usages}.values():
        usage.ran += 1
        usage.declined = None if usage.declined in (NO_LOSS, NO_LABELS) else usage.declined
    stats = None
    if arguments.get("return_stats"):
        loss, stats = loss
        call = Loss(name, arguments | dict(return_stats=False))
    loss = tied(loss, logits, form, call)
    for unchanged in verdicts:
        loss = nan_unless(unchanged, loss)
    return loss if stats is None else (loss, stats)


def tied(loss: Tensor, logits: Tensor, form: Form, call: Loss | None) -> Tensor:
    """The loss, with the logits in its history. `call` is how it was computed from them, or None
    if a compiled graph did that."""
    routed: Tensor = _Route.apply(loss, logits, form, call)
    return routed


def _computed(form: Form) -> Tensor:
    """The logits as the loss had them. A user may have changed the tensor's own since."""
    for kept in form.parameters():
        kept.check(wait=True)
    x, weights, bias = _layer(form, form.curve.scale)
    dtype = form.terms[0][0].dtype
    weight = torch.cat([w.to(dtype) for w in weights], 1)
    logits = linear_in(dtype, x.movedim(form.dim, -1), weight, bias)
    logits = logits.to(torch.promote_types(dtype, torch.float32))
    logits = logits if form.curve.cap is None else logits.tanh() * form.curve.cap
    return (logits.log_softmax(-1) if form.normalised else logits).movedim(-1, form.dim)


def _nll_loss(
    log_probs: Tensor, target: Tensor, weight: Tensor | None = None, **options: Any
) -> Tensor:
    """From the arguments that `cross_entropy` was given in its place."""
    weight = None if weight is None else weight.to(log_probs.dtype)
    options = {key: options[key] for key in ("ignore_index", "reduction") if key in options}
    return F.nll_loss(log_probs.contiguous(), target, weight, **options)


class _Route(torch.autograd.Function):
    """The gradient goes to the fused loss, unless somebody has asked for that of the logits by the
    time of the backward pass. Then it goes through them, as it does in the stock model."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: Tensor, form: Form, call: Loss | None) -> Tensor:
        ctx.fusion = form, call
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        if ctx.fusion is None:  # a pass too many, of which the fused op will complain
            return upstream, None, None, None
        form, call = ctx.fusion
        if not internals.backward_may_repeat():
            ctx.fusion = None
        logits_node, _ = ctx.next_functions[1]
        if not gradients.is_visible(form.projections(), logits_node):
            return upstream, None, None, None
        if call is None:
            raise RuntimeError(INSIDE_GRAPH)
        if torch.is_grad_enabled():
            refuse_second_derivative(f"linear_{call.name}")
        for projection in form.projections():
            projection.source.note_use("differentiated")
        with internals.no_autocast(upstream):
            logits = _computed(form).detach().requires_grad_()
        with torch.enable_grad():
            if form.for_nll:
                loss = _nll_loss(logits, **call.arguments)
            else:
                loss = unfused(call.name, logits, call.arguments)
            (grad,) = torch.autograd.grad(loss, logits, upstream)
        return None, grad, None, None
