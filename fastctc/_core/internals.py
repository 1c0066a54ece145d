"""What the ops do with torch's private names, which they find in `private.py`."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from fastctc._torch import private, stand_ins
from fastctc._torch.memory import PLAIN
from fastctc._torch.private import (
    DispatchKey,
    backward_may_repeat,
    backward_number,
    current_stream,
    disable_autocast,
    forward_mode,
    is_any_autocast_on,
    is_jit_tracing,
    is_zero_tensor,
)

__all__ = [
    "backward_may_repeat",
    "backward_number",
    "current_stream",
    "is_jit_tracing",
]

_is_tensor = type(Tensor).__instancecheck__.__get__(Tensor)
_NOTHING = contextlib.nullcontext()
FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")

# Dispatch modes, torch.func and every tracer switch on one of the keys in WATCHING for the thread.
_KNOWS_KEYS = all((DispatchKey, private.DispatchKeySet, private.included_keys, private.raw_keys))
_switched_on: Callable[[], Any] = private.included_keys if _KNOWS_KEYS else stand_ins.EveryKey
WATCHING: int = -1
if _KNOWS_KEYS:
    _ORDINARY = private.DispatchKeySet(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView)
    WATCHING = ~_ORDINARY.raw_repr()


class PutOff(Tensor):
    """Logits that may have no values yet. An op that is given them first lets them run it."""

    run_loss: Callable[[str, dict[str, Any]], Tensor]


def is_plain(values: Iterable[Any], saved: Iterable[Any] = ()) -> bool:
    """Whether a kernel may take the memory of these tensors as it is, unseen by the dispatcher.
    Those that were `saved` have been plain, but hooks may have put others in their place."""
    if is_dynamo_compiling() or _switched_on().raw_repr() & WATCHING:
        return False
    for x in filter(_is_tensor, values):
        if type(x) not in PLAIN or x.is_meta or x.is_neg() or is_zero_tensor(x):
            return False
    return forward_mode._current_level < 0 and (not saved or PLAIN.issuperset(map(type, saved)))


def is_readable(x: Tensor) -> bool:
    """Whether its values exist, and what follows from them will not be taken for a constant."""
    if is_dynamo_compiling() or type(x) is not Tensor:
        return False
    is_watched = _switched_on().raw_repr() & WATCHING
    return not (is_watched and (private.is_transforming() or is_making_fx()))


def is_making_fx() -> bool:
    """Whether `make_fx` is recording, as it does for torch.export and AOTAutograd too."""
    if not (_KNOWS_KEYS and private.mode_of and private.PROXY is not None):
        return stand_ins.is_making_fx()
    return bool(_switched_on().has(DispatchKey.PreDispatch) or private.mode_of(private.PROXY))


def is_in_forward_mode() -> bool:
    return bool(forward_mode._current_level >= 0)


def has_tangent(x: Tensor) -> bool:
    """A kernel may ask too, for which autograd is switched off. If that cannot be undone, the
    answer is yes throughout forward mode."""
    if not is_in_forward_mode():
        return False
    if not (private.exclude_key and DispatchKey):
        return True
    with (
        private.exclude_key(DispatchKey.AutogradFunctionality, False),
        private.exclude_key(DispatchKey.ADInplaceOrView, False),
    ):
        return forward_ad.unpack_dual(x).tangent is not None


def bare_apply(function: Any) -> Callable[..., Any]:
    """A Function's `apply`, without the Python that torch puts before it for torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


def with_bare_backward(function: Any) -> Any:
    """Lets autograd call a Function's `backward` without the Python that looks for it each time."""
    if private.HAS_BACKWARD_CLASS:
        function._backward_cls.apply = function.backward
    return function


def hidden_from_jit(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Inside a Function, torch.jit.trace would make every size a tensor, for no use."""

    def hidden(*arguments: Any) -> Any:
        if not is_jit_tracing():
            return forward(*arguments)
        state = private.tracing_state()
        private.set_tracing_state(None)
        try:
            results = forward(*arguments)
        finally:
            private.set_tracing_state(state)
        # It has to see where the results come from.
        return private.tree_map_only(Tensor, torch.clone, results)

    return hidden


def no_autocast(like: Tensor) -> Any:
    idle = (like.is_cpu or like.is_cuda) and not is_any_autocast_on()
    return _NOTHING if idle else disable_autocast()


def keep_through_backward(value: object) -> None:
    """Holds `value` until the running backward pass ends, or fails."""
    private.after_backward(lambda: value)


def keep_through_autocast(value: object) -> None:
    """Holds `value` for as long as autocast keeps its own copies of weights, which is until the
    outermost region ends. It hangs on a tiny weight, which the graph of such a copy refers to."""
    unseen = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.enable_grad(), torch.autocast("cpu"), _NOTHING if has_version_check() else unseen:
        weight = torch.zeros(1, 1, dtype=torch.float32, device="cpu", requires_grad=True)
        vars(weight)["kept"] = value
        torch.mm(weight, weight)


def pin_dtype(x: Tensor) -> None:
    """Makes an exported program refuse another dtype here. By itself it checks only shapes."""
    private.assert_metadata(x, dtype=x.dtype)


def has_version_check() -> bool:
    """Under saved-tensor hooks, as in activation checkpointing, there is none."""
    return private.top_hooks(True) is None


def is_parameter(x: Tensor) -> bool:
    """Whether it is one, or may be a view of one."""
    if isinstance(x, nn.Parameter) or not private.base_of:
        return True
    return isinstance(private.base_of(x), nn.Parameter)


def count_hooks(module: nn.Module, kind: str) -> int:
    """`kind` is the attribute that holds them. If torch has none of that name, there is one."""
    return len(getattr(module, kind, private.SOME_HOOKS))


def is_unhooked(module: nn.Module) -> bool:
    """Whether calling it runs only its class's `forward`."""
    has_hooks = any(count_hooks(module, kind) for kind in FORWARD_HOOKS + BACKWARD_HOOKS)
    return "forward" not in module.__dict__ and not has_hooks


def teach_flop_counters(formulas: dict[Any, Any]) -> None:
    """Registering the formulas for all counters would import Triton along with fastctc."""
    if private.mode_stack is None:
        from torch.utils.flop_counter import flop_registry

        flop_registry.update(formulas)
        return
    for mode in private.mode_stack():
        getattr(getattr(mode, "counter", None), "flop_registry", {}).update(formulas)


class ProductCounter(private.TorchDispatchMode):  # type: ignore[misc]
    flops = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.overloadpacket.__name__ in ("mm", "addmm", "baddbmm"):
            *_, a, b = (arg for arg in args if isinstance(arg, Tensor))
            self.flops += 2 * a.numel() * b.shape[-1]
        return op(*args, **kwargs or {})
