"""Runs a loss as a fused head, on the hidden states behind logits that have no values yet."""

from typing import Any

import torch
from torch import Tensor

from fastctc._core import internals, watching
from fastctc._core.op import TABLE
from fastctc._linear.adapted import adapted
from fastctc._patch.form import Form
from fastctc._patch.projection import linear_in
from fastctc._patch.swap import why_declined
from fastctc._patch.usage import NO_LABELS, NO_LOSS

_UNUSED = ("dim", "inplace_backward", "from_logits", "batch_first", "exact_grad")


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
    flat = [_times(kept.with_gradient().flatten(), scale * factor) for kept, factor in biases]
    return x, weights, sum(flat[1:], flat[0])[classes].to(weights[0].dtype) if flat else None


def _why_not_fused(logits: Tensor, form: Form) -> str | None:
    if form.detached or (torch.is_grad_enabled() and not form.terms[0][0].with_grad):
        return "its logits had been copied without their gradient"
    if _is_watched(form):
        return "the gradient by its logits was wanted"
    # A checkpoint runs the loss again, by when the logits may have values.
    if watching.saved_tensor_hooks() not in (None, form.terms[0][0].hooks):
        return "its loss was checkpointed without it"
    return why_declined(logits)


def _decline(form: Form, reason: str) -> None:
    for projection, _ in form.terms:
        projection.decline(reason)


def is_possible(logits: Tensor, form: Form) -> bool:
    if reason := _why_not_fused(logits, form):
        _decline(form, reason)
    return reason is None


def run(name: str, logits: Tensor, form: Form, arguments: dict[str, Any]) -> Any:
    """The op's result, or None if it needs the logits after all."""
    plan: Any = name in _PLANS and _PLANS[name](form, logits.dim(), arguments)
    if not plan:
        _decline(form, "its loss takes its logits in a shape, or with options, that no op fuses")
    if not (plan and is_possible(logits, form)):
        return None
    (arrange, scale, options), first = plan, form.terms[0][0]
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
    if arguments.get("return_stats"):
        return tied(loss[0], logits, (name, form, arguments | dict(return_stats=False))), loss[1]
    return tied(loss, logits, (name, form, arguments))


def tied(loss: Tensor, logits: Tensor, call: Any = None) -> Tensor:
    """The loss, with the logits in its history. `call` is how it was computed from them."""
    routed: Tensor = _Route.apply(loss, logits, call)
    return routed


def _is_watched(form: Form) -> bool:
    held = (x for projection, _ in form.terms for x in projection.held.values())
    return any(term.watched for term, _ in form.terms) or any(x.retains_grad for x in held)


def _computed(form: Form) -> Tensor:
    """The logits as the loss had them. A user may have changed the tensor's own since."""
    x, weights, bias = _layer(form, form.curve.scale)
    dtype = form.terms[0][0].dtype
    weight = torch.cat([w.to(dtype) for w in weights], 1)
    logits = linear_in(dtype, x.movedim(form.dim, -1), weight, bias)
    logits = logits.to(torch.promote_types(dtype, torch.float32))
    logits = logits if form.curve.cap is None else logits.tanh() * form.curve.cap
    return (logits.log_softmax(-1) if form.normalised else logits).movedim(-1, form.dim)


class _Route(torch.autograd.Function):
    """The gradient goes to the fused loss, unless somebody has asked for that of the logits by the
    time of the backward pass. Then it goes through them, as it does in the stock model."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: Tensor, call: Any) -> Tensor:
        ctx.call = call
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        call, ctx.call = ctx.call, ctx.call if internals.backward_may_repeat() else None
        if call is None or not _is_watched(call[1]):
            return upstream, None, None
        name, form, arguments = call
        with internals.no_autocast(upstream):
            logits = _computed(form).detach().requires_grad_()
        with torch.enable_grad():
            (grad,) = torch.autograd.grad(unfused(name, logits, arguments), logits, upstream)
        return None, grad, None
