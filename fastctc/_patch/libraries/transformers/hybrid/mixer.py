"""The short causal convolution of transformers' Mamba, LFM2, Qwen3-Next and their like."""

import functools
import inspect
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from transformers import Cache

import fastctc
from fastctc._ops.conv.arguments import MAX_KERNEL_SIZE
from fastctc._patch.libraries.transformers.hybrid.redirection import (
    FUNCTION,
    UNKNOWN_CODE,
    Convolution,
    Redirected,
    undecorated,
)
from fastctc._patch.swap.base import Swap
from fastctc._patch.swap.checks import why_not_plain_call
from fastctc._patch.swap.proof import Trial, why_unproven
from fastctc._patch.swap.sharing import shared, sharing
from fastctc._patch.swap.swapped import class_method, own_class
from fastctc._patch.swap.usage import note, note_compiled, usage_of
from fastctc._torch.watchers import transforming_tool

_NOT_CALLED = "it did not call causal_conv1d_fn, as when mamba-ssm's kernel has the convolution"
_STATES = ("initial_states", "final_states_out", "return_final_states")  # as the package has them


def is_mixer(module: nn.Module) -> bool:
    """It holds a depthwise convolution, in a file of transformers that has the function. If it does
    not call that after all, the swap changes nothing and says so."""
    if not any(isinstance(part, nn.Conv1d) and part.groups > 1 for part in module.children()):
        return False
    namespace = _namespace(module)
    is_transformers = namespace.get("__name__", "").startswith("transformers.")
    return is_transformers and namespace.get(FUNCTION) is not None


def _namespace(module: nn.Module) -> dict[str, Any]:
    return getattr(inspect.unwrap(class_method(module, "forward")), "__globals__", {})


class Mixer(Swap[nn.Module]):
    description = "causal_conv1d_fn, except in cached decoding"
    counts_calls = False  # the convolution does, if the mixer calls it
    may_pack: ClassVar[bool] = False  # whether a call with `seq_idx` is ours

    def __init__(self, original: type[Any]) -> None:
        super().__init__(original)
        self.redirected = Redirected(original, functools.partial(_ours_or, may_pack=self.may_pack))

    @classmethod
    def why_not_applicable(cls, mixer: nn.Module) -> str | None:
        if "forward" in mixer.__dict__ and not Mixer.is_on(mixer):
            return "its forward has been wrapped: patch the model before that"
        try:
            stock = undecorated(_namespace(mixer)[FUNCTION])
            cls(own_class(mixer))
        except UNKNOWN_CODE:
            return "this release of transformers is not supported"
        return why_unproven(_OursInTrial, lambda: Trial(_TrialMixer(stock), torch.randn(2, 3, 7)))

    def why_declined(self, mixer: nn.Module, /, *args: Any, **kwargs: Any) -> str | None:
        if tool := transforming_tool():
            return f"it ran under {tool}"
        if any(isinstance(value, Cache) for value in (*args, *kwargs.values())):
            if not mixer.training:
                return "it was in eval mode, with a cache"
            if kwargs.get("seq_idx") is not None:  # attention then mixes the documents
                return "it was given seq_idx and a cache: pass use_cache=False"
        if not is_dynamo_compiling() and not self.redirected.refresh():
            return "the forward of its class has been replaced"
        return None

    def run(self, mixer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():  # under checkpointing, a graph may change nothing outside itself
            return self.redirected.forward(mixer, *args, **kwargs)
        usage = usage_of(mixer)
        before = (usage.ran, usage.declined)
        with sharing([Mixer], mixer):
            result = self.redirected.forward(mixer, *args, **kwargs)
        if (usage.ran, usage.declined) == before:
            note(mixer, usage.declined or _NOT_CALLED)
        return result

    def after_patch(self, mixer: nn.Module) -> None:
        self.redirected.refresh()  # for compiled calls, which cannot look


class PackingMixer(Mixer):
    """In a model that keeps packed documents apart."""

    may_pack = True


def _ours_or(stock: Convolution, may_pack: bool) -> Convolution:
    def convolve(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        **options: Any,
    ) -> Any:
        reason = _why_not_ours(x, weight, bias, activation, options)
        reason = reason or _why_not_packed(x, options, may_pack)
        if is_dynamo_compiling():
            note_compiled(Mixer.description, reason)
        elif (mixer := shared(Mixer)) is not None:
            note(mixer, reason)
        if reason:
            return stock(x, weight, bias, activation, **options)
        documents = options.get("seq_idx")
        return fastctc.causal_conv1d_fn(x, weight, bias, documents, activation=activation)

    return convolve


def _why_not_ours(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, options: dict[str, Any]
) -> str | None:
    if reason := why_not_plain_call(x, weight, bias):
        return reason
    if activation not in (None, "silu", "swish") or options.get("dilation", 1) != 1:
        return "it has a dilation, or another activation than SiLU"
    if x.dim() != 3 or weight.dim() != 2 or weight.shape[1] > MAX_KERNEL_SIZE:
        return f"its shapes were unusual, or its width is above {MAX_KERNEL_SIZE}"
    if any(options.get(name) is not None and options[name] is not False for name in _STATES):
        return "it was given states, or asked for them"
    return None


def _why_not_packed(x: Tensor, options: dict[str, Any], may_pack: bool) -> str | None:
    documents = options.get("seq_idx")
    if documents is None:
        if options.get("cu_seqlens") is not None:
            return "it was given cu_seqlens without seq_idx"
        return None
    if not may_pack:
        return "it was given seq_idx, but the rest of the model may mix the documents"
    if documents.shape != (len(x), x.shape[2]):
        return "its seq_idx had another shape"
    return None


class _TrialMixer(nn.Module):
    """Only the function is replaced, so only that needs a trial."""

    def __init__(self, convolve: Convolution) -> None:
        super().__init__()
        self.convolve = convolve
        self.conv = nn.Conv1d(3, 3, 4, groups=3)

    def forward(self, x: Tensor) -> Tensor:
        weights = (self.conv.weight.squeeze(1), self.conv.bias)
        return self.convolve(x, *weights, activation="silu") + self.convolve(x, *weights)


class _OursInTrial(Swap[_TrialMixer]):
    def run(self, mixer: _TrialMixer, /, x: Tensor) -> Any:
        def no_fallback(*args: object, **kwargs: object) -> Tensor:
            raise RuntimeError("our function declined")

        mixer.convolve = _ours_or(no_fallback, may_pack=False)
        return self.stock(mixer, x)
