"""TRL's head on `linear_log_probs`.

TRL's own `forward` still runs, with its scales, its gathering of shards and its auxiliary losses.
The model gets a copy of that function in which two global names mean something else.
"""

import inspect
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fastctc
from fastctc._core.watching import never_compiled
from fastctc._patch.libraries.transformers.keywords import Refusing
from fastctc._patch.libraries.transformers.weights.share import Share
from fastctc._patch.libraries.transformers.weights.unreduced import awaiting_mean, part_of
from fastctc._patch.libraries.transformers.weights.weights import (
    COLUMNS,
    Places,
    Weights,
    weights_in,
)
from fastctc._patch.libraries.trl import forward as trl_forward
from fastctc._patch.swap.base import Choice, why_declined, why_not_plain_weights
from fastctc._patch.swap.proof import why_failed
from fastctc._patch.swap.sharing import shared, sharing
from fastctc._patch.swap.usage import note, review_after

_FUNCTION = "_ChunkedLogProbFunction"
_COMPACTS = "_use_triton"
_OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
_ZERO = "ZeRO-3 frees its head's weight before the backward pass: use ZeRO-2 or FSDP2"


class TrlModel(Refusing):
    what = "linear_log_probs in place of TRL's head"
    passed_on = COLUMNS

    def _fastctc_patched(self) -> None:
        trl_forward.install(self, _head(trl_forward.find(self)))


class _Call(NamedTuple):
    """The first arguments of TRL's Function. A trial checks that they still mean this."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    target: Tensor
    temperature: float
    chunk_size: int
    softcap: float | None
    scale: float
    outputs: tuple[str, ...]


_KNOWN = len(_Call._fields)
_CLASSES = "vocab_size"  # a later argument: only that many rows of the weight are classes


def _later_parameters(function: Any) -> dict[str, Any]:
    """Those that follow `_Call`'s, with the values at which they ask for nothing."""
    _, *parameters = inspect.signature(function.forward).parameters.values()
    return {p.name: None if p.default is p.empty else p.default for p in parameters[_KNOWN:]}


def _token_stats(call: _Call, classes: int | None) -> tuple[Tensor | None, ...]:
    """What TRL's Function returns for these arguments."""
    x, weight, bias, target, temperature, _, softcap, scale, outputs = call
    if classes is not None:
        weight = weight[:classes]
        bias = None if bias is None else bias[:classes]
    if not torch.is_autocast_enabled(x.device.type):
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    options: Any = dict(linear_bias=bias, logit_scale=scale, softcap=softcap)
    stats = fastctc.linear_log_probs(
        x, weight, target, temperature=temperature, entropy="entropy" in outputs, **options
    )
    squares = None
    if "log_sum_sq_probs" in outputs:  # half the temperature squares each exponential
        with torch.no_grad():
            cold = fastctc.linear_log_probs(
                x, weight, target, temperature=temperature / 2, **options
            )
            squares = cold.logsumexp - 2 * stats.logsumexp
    mean = stats.mean_logit if "mean_logits" in outputs else None
    is_top = stats.argmax == target if "is_top1" in outputs else None
    return stats.log_probs, stats.entropy, squares, mean, is_top, None


def _why_theirs(call: _Call, later: dict[str, Any], defaults: dict[str, Any]) -> str | None:
    for name, value in later.items():
        is_default = not isinstance(value, Tensor) and value == defaults[name]
        if name != _CLASSES and not is_default:
            return f"TRL gave its head {name}, which linear_log_probs does not take"
    if unknown := [name for name in call.outputs if name not in _OUTPUTS]:
        return f"TRL asked its head for {unknown[0]}, which linear_log_probs does not give"
    if call.scale == 0 or call.softcap == 0:
        return "its scale or its softcap was 0"
    if hasattr(call.weight, "ds_id"):
        return _ZERO
    return why_declined(call.hidden, call.weight, call.bias)


def _head(theirs: Any) -> Callable[..., Any]:
    function = theirs.__globals__[_FUNCTION]
    defaults = _later_parameters(function)

    def apply(*arguments: Any) -> Any:
        call = _Call(*arguments[:_KNOWN])
        later = dict(zip(defaults, arguments[_KNOWN:], strict=False))
        if note(shared(function), _why_theirs(call, later, defaults)):
            return _token_stats(call, later.get(_CLASSES))
        return function.apply(*arguments)

    # With a `__name__`, torch.compile would look the names up in TRL's module.
    names = {name: value for name, value in theirs.__globals__.items() if name != "__name__"}
    names[_FUNCTION] = SimpleNamespace(apply=apply)
    names[_COMPACTS] = lambda device: True  # so that it passes on only the tokens that count
    copy = FunctionType(theirs.__code__.replace(), names, None, None, theirs.__closure__)
    copy.__kwdefaults__ = theirs.__kwdefaults__

    def head(model: Any, *args: Any, **kwargs: Any) -> Any:
        weights = weights_in({name: kwargs.pop(name, None) for name in COLUMNS})
        with sharing([function], model):
            outputs = copy(model, *args, **kwargs)
        review_after(model, outputs.log_probs)
        return outputs if weights is None else _weighted(outputs, weights, kwargs)

    return head


def _weighted(outputs: Any, weights: Weights, kwargs: Any) -> Any:
    """Weights each log-probability, and the head's own loss."""
    labels = kwargs["labels" if kwargs.get("shift_labels") is None else "shift_labels"]
    weights.check(labels)
    plain = outputs.log_probs
    counts = outputs.label_mask
    shift = labels.shape[1] - plain.shape[1]
    weight = weights.plain().of_labels(labels.shape)[:, shift:].to(plain).where(counts, 0)
    weighted = plain * weight
    total = weight.abs().sum()

    # The loss keeps its auxiliary terms: only its cross-entropy is exchanged.
    items = kwargs.get("num_items_in_batch")
    before = plain.sum() / (counts.sum().clamp(min=1) if items is None else items)
    divisor = total if items is None else torch.as_tensor(items)
    outputs["loss"] = outputs.loss + before - weighted.sum() / divisor.where(divisor != 0, 1)
    places = Places.of(labels).shifted() if shift else Places.of(labels)
    outputs["log_probs"] = _for_the_trainer(weighted, weights, counts.sum(), total, places)
    return outputs


@never_compiled
def _for_the_trainer(
    log_probs: Tensor, weights: Weights, count: Tensor, total: Tensor, places: Places
) -> Tensor:
    """SFTTrainer takes the mean of the log-probabilities itself."""
    share = shared(Share)
    if share is None or not share.is_for(weights):
        return log_probs
    part = part_of(-log_probs, count, total, share.shift_at(places))
    return awaiting_mean(log_probs, part, share, share.items, always_scaled=False)


def _compare(theirs: Any) -> None:
    """Raises unless TRL's Function gives our results and gradients."""
    function = theirs.__globals__[_FUNCTION]
    defaults = _later_parameters(function)
    torch.default_generator.manual_seed(0)
    shapes = ((6, 4), (5, 4), (5,))
    x, weight, bias = (torch.randn(s, dtype=torch.float32).requires_grad_() for s in shapes)
    call = _Call(x, weight, bias, torch.arange(6) % 4, 0.7, 8, 3.0, 1.3, _OUTPUTS)

    def with_gradients(results: Any) -> Any:
        return results, torch.autograd.grad((results[0] + results[1] ** 2).sum(), (x, weight, bias))

    for later in [defaults, defaults | {_CLASSES: 4}] if _CLASSES in defaults else [defaults]:
        wanted = with_gradients(function.apply(*call, *later.values()))
        found = with_gradients(_token_stats(call, later.get(_CLASSES)))
        torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4)


def choice(model: Any, trainer: Any) -> Choice:
    reason = why_not_plain_weights(model.get_output_embeddings())
    zero = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    if getattr(zero, "zero_stage", None) == 3:
        reason = _ZERO
    elif trainer.args.device.type not in ("cpu", "cuda"):
        reason = f"fastctc has no kernels for {trainer.args.device.type}, so TRL's own head runs"
    elif failure := why_failed(lambda: _compare(trl_forward.find(model))):
        reason = f"TRL's own head runs, since {failure}"
    elif not trl_forward.can_install(model):
        reason = "its forward has been wrapped since TRL set it: patch the trainer before that"
    return Choice(model, reason or TrlModel, Refusing)
