"""The short causal convolution of transformers' Mamba, LFM2, Qwen3-Next and their like.

Their mixers never call their `Conv1d`, but a function of their file, `causal_conv1d_fn`. Rebinding
that would change every model in the process. So the swap runs a copy of the mixer's own `forward`
that looks the name up in a namespace of its own.
"""

import inspect
import operator
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from transformers import Cache

import fastctc
from fastctc._core import watching
from fastctc._ops.conv.arguments import MAX_KERNEL_SIZE
from fastctc._patch.libraries.transformers.hybrid.packing import Backbone, proven_mixers
from fastctc._patch.swap.base import (
    Choice,
    Swap,
    class_method,
    forward_like,
    own_class,
    why_declined,
)
from fastctc._patch.swap.proof import why_unproven
from fastctc._patch.swap.sharing import shared, sharing
from fastctc._patch.swap.usage import note, usage

_FUNCTION, _HELPER = "causal_conv1d_fn", "causal_conv1d_forward"  # the second calls the first
_UNKNOWN = (KeyError, ValueError, AttributeError)  # what code of another shape makes us raise
_NOT_CALLED = "it did not call causal_conv1d_fn, as when mamba-ssm's kernel has the convolution"
_STATES = ("initial_states", "final_states_out", "return_final_states")  # as the package has them


def _why_not_ours(x: Any, weight: Any, bias: Any, activation: Any, more: Any) -> str | None:
    if reason := why_declined(x, weight, bias):
        return reason
    if activation not in (None, "silu", "swish") or more.get("dilation", 1) != 1:
        return "it has a dilation, or another activation than SiLU"
    if x.dim() != 3 or weight.dim() != 2 or weight.shape[1] > MAX_KERNEL_SIZE:
        return f"its shapes were unusual, or its width is above {MAX_KERNEL_SIZE}"
    if any(more.get(name) is not None and more[name] is not False for name in _STATES):
        return "it was given states, or asked for them"
    return None


def _why_not_packed(x: Tensor, more: dict[str, Any], may_pack: bool) -> str | None:
    if (documents := more.get("seq_idx")) is None:
        return None if more.get("cu_seqlens") is None else "it was given cu_seqlens without seq_idx"
    if not may_pack:
        return "it was given seq_idx, but the rest of the model may mix the documents"
    return None if documents.shape == (len(x), x.shape[2]) else "its seq_idx had another shape"


def _ours_or(stock: Any, may_pack: bool) -> Any:
    def convolve(x: Any, weight: Any, bias: Any = None, activation: Any = None, **more: Any) -> Any:
        reason = _why_not_ours(x, weight, bias, activation, more)
        reason = reason or _why_not_packed(x, more, may_pack)
        mixer = Mixer if is_dynamo_compiling() else shared(Mixer)
        if mixer is not None:
            note(mixer, reason)
        if reason:
            return stock(x, weight, bias, activation, **more)
        return fastctc.causal_conv1d_fn(x, weight, bias, more.get("seq_idx"), activation=activation)

    return convolve


def _plain_function(function: Any) -> Any:
    """Without its decorators, one of which makes a module of it for the hub's kernels."""
    if isinstance(function, nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)


def _looking_up(function: Any, names: dict[str, Any]) -> Any:
    """A copy of it and of its decorators, in which the innermost function has these globals."""
    namespace, cells = function.__globals__, function.__closure__ or ()
    if (inner := getattr(function, "__wrapped__", None)) is None:
        # With a name, torch.compile would take it for the namespace of that file.
        namespace = {key: value for key, value in namespace.items() if key != "__name__"} | names
    elif not any(cell.cell_contents is inner for cell in cells):
        raise ValueError("a decorator hides it")
    else:
        copied = types.CellType(_looking_up(inner, names))
        cells = tuple(copied if cell.cell_contents is inner else cell for cell in cells)
    code = function.__code__.replace()  # torch.compile keeps its graphs on this
    copy = types.FunctionType(code, namespace, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _Redirected:
    """A mixer class's `forward` with our function. It follows changes to the class or file."""

    def __init__(self, cls: Any, may_pack: bool) -> None:
        self._cls = cls
        self._may_pack = may_pack
        self._build()

    def _build(self) -> None:
        forward = self._cls.forward
        namespace = inspect.unwrap(forward).__globals__
        names = {_FUNCTION: _ours_or(namespace[_FUNCTION], self._may_pack)}
        if _HELPER in namespace:
            names[_HELPER] = _looking_up(_plain_function(namespace[_HELPER]), names)
        self.function = _looking_up(forward, names)
        # torch.compile puts names of its own there, which begin with two underscores.
        seen = {name: value for name, value in namespace.items() if not name.startswith("__")}
        self._made_of = forward, namespace, seen

    def is_current(self) -> bool:
        forward, namespace, seen = self._made_of
        is_unchanged = all(map(operator.is_, map(namespace.get, seen), seen.values()))
        if self._cls.forward is not forward or not is_unchanged:
            try:
                self._build()
            except _UNKNOWN:
                return False
        return True


def _why_theirs(mixer: Any, values: Any, kwargs: Any) -> str | None:
    if tool := watching.transform():
        return f"it ran under {tool}"
    if any(isinstance(value, Cache) for value in values):
        if not mixer.training:
            return "it was in eval mode, with a cache"
        if kwargs.get("seq_idx") is not None:  # attention then mixes the documents
            return "it was given seq_idx and a cache: pass use_cache=False"
    current = is_dynamo_compiling() or mixer._redirected.is_current()
    return None if current else "the forward of its class has been replaced"


class Mixer(Swap):
    what = "causal_conv1d_fn, except in cached decoding"
    may_pack = False  # whether a call with `seq_idx` is ours

    @classmethod
    def members_for(cls, original: type[Any]) -> dict[str, Any]:
        return forward_like(original, cls) | {"_redirected": _Redirected(original, cls.may_pack)}

    def _fastctc_patched(self: Any) -> None:
        self._redirected.is_current()  # for compiled calls, which cannot look

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if reason := _why_theirs(self, (*args, *kwargs.values()), kwargs):
            note(self, reason)
            return super().forward(*args, **kwargs)
        if is_dynamo_compiling():  # under checkpointing, a graph may change nothing outside itself
            return self._redirected.function(self, *args, **kwargs)
        before = dict(vars(usage(self)))
        with sharing([Mixer], self):
            result = self._redirected.function(self, *args, **kwargs)
        if vars(usage(self)) == before:
            note(self, before["declined"] or _NOT_CALLED)
        return result


class PackingMixer(Mixer):
    """In a model that keeps packed documents apart."""

    may_pack = True


class _Trial(nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function, self.conv = function, nn.Conv1d(3, 3, 4, groups=3)

    def forward(self, x: Tensor) -> Any:
        weights = (self.conv.weight.squeeze(1), self.conv.bias)
        return self.function(x, *weights, activation="silu") + self.function(x, *weights)


class _OurTrial(Swap):
    def forward(self: Any, x: Tensor) -> Any:
        self.function = _ours_or(None, may_pack=False)
        return super().forward(x)


def _namespace(module: nn.Module) -> dict[str, Any]:
    return getattr(inspect.unwrap(class_method(module, "forward")), "__globals__", {})


def _is_mixer(module: nn.Module) -> bool:
    """It holds a depthwise convolution, in a file of transformers that has the function. If it does
    not call that after all, the swap changes nothing and says so."""
    if not any(isinstance(part, nn.Conv1d) and part.groups > 1 for part in module.children()):
        return False
    namespace = _namespace(module)
    is_transformers = namespace.get("__name__", "").startswith("transformers.")
    return is_transformers and namespace.get(_FUNCTION) is not None


def _why_not_swapped(mixer: nn.Module) -> str | None:
    if "forward" in mixer.__dict__ and not isinstance(mixer, Mixer):
        return "its forward has been wrapped: patch the model before that"
    try:
        stock = _plain_function(_namespace(mixer)[_FUNCTION])
        _Redirected(own_class(mixer), may_pack=False)
    except _UNKNOWN:
        return "this release of transformers is not supported"
    return why_unproven(_OurTrial, lambda: (_Trial(stock), (torch.randn(2, 3, 7),)))


def choose(module: Any) -> Iterator[Choice]:
    if classes := proven_mixers(module, _is_mixer, PackingMixer):
        yield Choice(module, Backbone)
        for part in module.modules():
            if own_class(part) in classes:
                yield Choice(part, _why_not_swapped(part) or PackingMixer)
    elif _is_mixer(module):
        yield Choice(module, _why_not_swapped(module) or Mixer)
        for part in module.children():
            if isinstance(part, nn.Conv1d):
                yield Choice(part, None)
