"""What the ops need of torch's private names. No other part of them uses one."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_map_only

PLAIN = {Tensor, nn.Parameter, type(None)}
_is_tensor = type(Tensor).__instancecheck__.__get__(Tensor)
_guards: Any = torch._C._dynamo.guards
_mode_count = torch._C._len_torch_dispatch_stack
_is_deterministic = torch._C._get_deterministic_algorithms
_NOTHING = contextlib.nullcontext()
_ORDINARY = DispatchKeySet(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView)
# Dispatch modes, torch.func and every tracer switch one of these on for the thread.
WATCHING: int = ~_ORDINARY.raw_repr()
_switched_on = torch._C._dispatch_tls_local_include_set

# A GPU's index and its stream's address. The public functions cost as much as a launch.
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
is_jit_tracing = vars(torch.jit)["is_tracing"]
backward_may_repeat = torch._C._autograd._get_current_graph_task_keep_graph
backward_number = torch._C._current_graph_task_id  # -1 outside a backward pass


class PutOff(Tensor):
    """Logits that may have no values yet. An op that is given them first lets them run it."""

    run_loss: Callable[[str, dict[str, Any]], Tensor]


def is_plain(values: Iterable[Any], saved: Iterable[Any] = ()) -> bool:
    """Whether a kernel may take the memory of these tensors as it is, unseen by the dispatcher.
    Those that were `saved` have been plain, but hooks may have put others in their place."""
    if is_dynamo_compiling() or _switched_on().raw_repr() & WATCHING:
        return False
    for x in filter(_is_tensor, values):
        if type(x) not in PLAIN or x.is_meta or x.is_neg() or x._is_zerotensor():
            return False
    return forward_ad._current_level < 0 and (not saved or PLAIN.issuperset(map(type, saved)))


def allocator(like: Tensor) -> Any:
    """From a shape, strides and a dtype to a tensor beside `like`. Where nothing watches or fills
    it, that is Inductor's function, which takes less than half the time of `torch.empty`."""
    if type(like) in PLAIN and not (_mode_count() or _is_deterministic()):
        if like.is_cpu:
            return _guards._empty_strided_cpu
        if like.is_cuda and like.get_device() == current_device():
            return _guards._empty_strided_cuda
    return lambda shape, strides, dtype: like.new_empty_strided(shape, strides, dtype=dtype)


def is_readable(x: Tensor) -> bool:
    """Whether its values exist, and what follows from them will not be taken for a constant."""
    if is_dynamo_compiling() or type(x) is not Tensor:
        return False
    return not _switched_on().raw_repr() & WATCHING or not (
        torch._C._are_functorch_transforms_active()
        or _switched_on().has(DispatchKey.PreDispatch)
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    )


def has_tangent(x: Tensor) -> bool:
    if forward_ad._current_level < 0:
        return False
    off = torch._C._SetExcludeDispatchKeyGuard
    with off(DispatchKey.AutogradFunctionality, False), off(DispatchKey.ADInplaceOrView, False):
        return forward_ad.unpack_dual(x).tangent is not None  # which a kernel may ask too


def bare_apply(function: Any) -> Callable[..., Any]:
    """A Function's `apply`, without the Python that torch puts before it for torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


def with_bare_backward(function: Any) -> Any:
    """Lets autograd call a Function's `backward` without the Python that looks for it each time."""
    function._backward_cls.apply = function.backward
    return function


def hidden_from_jit(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Inside a Function, torch.jit.trace would make every size a tensor, for no use."""

    def hidden(*arguments: Any) -> Any:
        state, set_state = torch._C._get_tracing_state(), vars(torch._C)["_set_tracing_state"]
        try:
            set_state(None)
            results = forward(*arguments)
        finally:
            set_state(state)
        # It has to see where the results come from.
        return tree_map_only(Tensor, torch.clone, results) if state else results

    return hidden


def no_autocast(like: Tensor) -> Any:
    idle = (like.is_cpu or like.is_cuda) and not torch._C._is_any_autocast_enabled()
    return _NOTHING if idle else torch._C._DisableAutocast()


def keep_through_backward(value: object) -> None:
    """Holds `value` until the running backward pass ends, or fails."""
    torch.autograd.Variable._execution_engine.queue_callback(lambda: value)  # type: ignore[arg-type]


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
    torch.ops.aten._assert_tensor_metadata(x, dtype=x.dtype)


def has_version_check() -> bool:
    """Under saved-tensor hooks, as in activation checkpointing, there is none."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is None


def is_parameter(x: Tensor) -> bool:
    return isinstance(x, nn.Parameter) or isinstance(x._base, nn.Parameter)


def is_unhooked(module: nn.Module) -> bool:
    """Whether calling it runs only its class's `forward`."""
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return "forward" not in module.__dict__ and not any(len(getattr(module, k)) for k in kinds)


def teach_flop_counters(formulas: dict[Any, Any]) -> None:
    """Registering the formulas for all counters would import Triton along with fastctc."""
    for mode in _get_current_dispatch_mode_stack():
        getattr(getattr(mode, "counter", None), "flop_registry", {}).update(formulas)


class ProductCounter(TorchDispatchMode):
    flops = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.overloadpacket.__name__ in ("mm", "addmm", "baddbmm"):
            *_, a, b = (arg for arg in args if isinstance(arg, Tensor))
            self.flops += 2 * a.numel() * b.shape[-1]
        return op(*args, **kwargs or {})
