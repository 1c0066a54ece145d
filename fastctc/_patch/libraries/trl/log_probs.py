"""The autograd Function in TRL's head, on `linear_log_probs`."""

import functools
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fastctc
from fastctc._patch.swap.checks import why_not_plain_call
from fastctc._patch.swap.sharing import shared
from fastctc._patch.swap.usage import note

ZERO_3 = "ZeRO-3 frees its head's weight before the backward pass: use ZeRO-2 or FSDP2"
_OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
_CLASSES = "vocab_size"  # a later argument: only that many rows of the weight are classes

_Results = tuple[Tensor | None, ...]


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


_KNOWN_ARGUMENTS = len(_Call._fields)


class OurFunction:
    """Takes the place of TRL's Function. The calling model is shared under this object."""

    def __init__(self, theirs: type[torch.autograd.Function]) -> None:
        self._theirs = theirs
        # The parameters that follow `_Call`'s, with the values at which they ask for nothing.
        self._defaults: dict[str, Any] = {}
        _, *parameters = inspect.signature(theirs.forward).parameters.values()
        for each in parameters[_KNOWN_ARGUMENTS:]:
            self._defaults[each.name] = None if each.default is each.empty else each.default

    def apply(self, *arguments: Any) -> Any:
        call = _Call(*arguments[:_KNOWN_ARGUMENTS])
        later = dict(zip(self._defaults, arguments[_KNOWN_ARGUMENTS:], strict=False))
        reason = self._why_declined(call, later)
        note(shared(self), reason)
        if reason is not None:
            return self._theirs.apply(*arguments)
        return _token_stats(call, later.get(_CLASSES))

    def _why_declined(self, call: _Call, later: dict[str, Any]) -> str | None:
        for name, value in later.items():
            is_default = not isinstance(value, Tensor) and value == self._defaults[name]
            if name != _CLASSES and not is_default:
                return f"TRL gave its head {name}, which linear_log_probs does not take"
        for name in call.outputs:
            if name not in _OUTPUTS:
                return f"TRL asked its head for {name}, which linear_log_probs does not give"
        if call.scale == 0 or call.softcap == 0:
            return "its scale or its softcap was 0"
        if hasattr(call.weight, "ds_id"):
            return ZERO_3
        return why_not_plain_call(call.hidden, call.weight, call.bias)

    def compare(self) -> None:
        """Raises unless TRL's Function gives our results and gradients."""
        torch.default_generator.manual_seed(0)
        shapes = ((6, 4), (5, 4), (5,))
        leaves = [torch.randn(shape, dtype=torch.float32).requires_grad_() for shape in shapes]
        hidden, weight, bias = leaves
        call = _Call(
            hidden,
            weight,
            bias,
            target=torch.arange(6) % 4,
            temperature=0.7,
            chunk_size=8,
            softcap=3.0,
            scale=1.3,
            outputs=_OUTPUTS,
        )

        def with_gradients(results: Any) -> tuple[_Results, _Results]:
            log_probs, entropy = results[:2]
            return results, torch.autograd.grad((log_probs + entropy**2).sum(), leaves)

        cases = [self._defaults]
        if _CLASSES in self._defaults:
            cases.append(self._defaults | {_CLASSES: 4})
        for later in cases:
            wanted = with_gradients(self._theirs.apply(*call, *later.values()))
            found = with_gradients(_token_stats(call, later.get(_CLASSES)))
            torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4)


def _token_stats(call: _Call, classes: int | None) -> _Results:
    """What TRL's Function returns for these arguments."""
    weight = call.weight
    bias = call.bias
    if classes is not None:
        weight = weight[:classes]
        bias = None if bias is None else bias[:classes]
    if not torch.is_autocast_enabled(call.hidden.device.type):
        weight = weight.to(call.hidden.dtype)
        bias = None if bias is None else bias.to(call.hidden.dtype)
    log_probs = functools.partial(
        fastctc.linear_log_probs,
        call.hidden,
        weight,
        call.target,
        linear_bias=bias,
        logit_scale=call.scale,
        softcap=call.softcap,
    )
    stats = log_probs(temperature=call.temperature, entropy="entropy" in call.outputs)

    log_sum_of_squares = None
    if "log_sum_sq_probs" in call.outputs:
        with torch.no_grad():
            # Half the temperature squares each exponential.
            cold = log_probs(temperature=call.temperature / 2)
            log_sum_of_squares = cold.logsumexp - 2 * stats.logsumexp
    mean_logit = stats.mean_logit if "mean_logits" in call.outputs else None
    is_top = stats.argmax == call.target if "is_top1" in call.outputs else None
    return stats.log_probs, stats.entropy, log_sum_of_squares, mean_logit, is_top, None
