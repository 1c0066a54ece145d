"""What `patch` needs of torch's private names: who is watching a call, and tensor subclasses."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as modules
from torch.utils._pytree import tree_map_only

__all__ = ["tree_map_only"]

_F = TypeVar("_F", bound=Callable[..., Any])

no_fake_tensors = unset_fake_temporarily
no_subclass_functions = torch._C.DisableTorchFunctionSubclass
no_subclass_dispatch = torch._C._DisableTorchDispatch


def while_compiling(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`, which would import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@while_compiling
def _is_exporting() -> bool:
    """If torch 2.11's Dynamo saw this call, it would take it to be true."""
    return torch.compiler.is_exporting()


def transform() -> str | None:
    """The tool, other than torch.compile, that is recording or transforming this call."""
    if _is_exporting():
        return "export"
    if torch._C._are_functorch_transforms_active():
        return "torch.func"
    if forward_ad._current_level >= 0:
        return "forward-mode AD"
    if is_dynamo_compiling():
        return None
    proxy = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    return "tracing" if proxy or torch._C._is_tracing() else None


def never_compiled(function: _F, recursive: bool = True) -> _F:
    """`torch.compiler.disable`, which imports the compiler only at the first call."""
    return cast(_F, _disable_dynamo(function, recursive))


@while_compiling
def must_be_one_graph() -> bool:
    """Under torch.compile: whether a graph break would be an error."""
    from torch._dynamo import symbolic_convert, utils

    return bool(
        symbolic_convert.InstructionTranslator.current_tx().one_graph
        or utils._get_error_on_graph_break()
    )


def is_under_fsdp(module: nn.Module) -> bool:
    """Its parameters' memory may then be freed as soon as its forward returns."""
    return getattr(module, "_is_fsdp_managed_module", False)


def has_only_fsdp_hooks(module: nn.Module) -> bool:
    allowed = 1 if hasattr(module, "_get_fsdp_state") else 0
    backward = (module._backward_hooks, module._backward_pre_hooks, modules._global_backward_hooks)
    forward = (module._forward_pre_hooks, module._forward_hooks)
    return not any(len(h) for h in backward) and all(len(h) <= allowed for h in forward)


def has_global_hooks() -> bool:
    return bool(modules._global_forward_hooks or modules._global_forward_pre_hooks)


def without_memory(cls: Any, like: Tensor, device: torch.device) -> Any:
    """A tensor of class `cls`, laid out as `like`. Asking for its address raises."""
    layout = (like.shape, like.stride(), like.storage_offset())
    tensor = Tensor._make_wrapper_subclass(cls, *layout, dtype=like.dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


@contextlib.contextmanager
def not_for_inference() -> Iterator[None]:
    """Tensors made here can be changed later, even if this is inference mode."""
    leave = torch.is_inference_mode_enabled()
    with torch.inference_mode(False) if leave else contextlib.nullcontext(), torch.no_grad():
        yield


def base_of(x: Tensor) -> Tensor:
    return x if x._base is None else x._base


def version(x: Tensor) -> int:
    return x._version


def saved_tensor_hooks() -> Any:
    """The one that packs, as activation checkpointing has, or None."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]
