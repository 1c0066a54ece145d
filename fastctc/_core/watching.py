"""What `patch` does with torch's private names: who is watching a call, and tensor subclasses."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fastctc._core import internals
from fastctc._torch import private
from fastctc._torch.private import (
    beneath_autograd,
    is_fsdp_hook,
    is_whole_backward_pass,
    no_fake_tensors,
    no_subclass_dispatch,
    no_subclass_functions,
    tree_map_only,
    version,
)

__all__ = [
    "beneath_autograd",
    "is_fsdp_hook",
    "is_whole_backward_pass",
    "no_fake_tensors",
    "no_subclass_dispatch",
    "no_subclass_functions",
    "tree_map_only",
    "version",
]

_F = TypeVar("_F", bound=Callable[..., Any])


def while_compiling(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`, without importing the compiler for it."""
    if "torch._dynamo" in sys.modules:
        return cast(_F, torch.compiler.assume_constant_result(function))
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
    if private.is_transforming():
        return "torch.func"
    if internals.is_in_forward_mode():
        return "forward-mode AD"
    if is_dynamo_compiling():
        return None
    return "tracing" if internals.is_making_fx() or private.is_jit_tracing() else None


def never_compiled(function: _F, recursive: bool = True) -> _F:
    """`torch.compiler.disable`, which imports the compiler only at the first call."""
    return cast(_F, private.disable_dynamo(function, recursive))


@while_compiling
def must_be_one_graph() -> bool:
    """Under torch.compile: whether a graph break would be an error."""
    return private.is_graph_break_an_error()


def is_under_fsdp(module: nn.Module) -> bool:
    """Its parameters' memory may then be freed as soon as its forward returns."""
    return getattr(module, "_is_fsdp_managed_module", False)


def is_copy_by_ddp(node: object) -> bool:
    return isinstance(node, private.DdpCopyNode)


def has_only_fsdp_hooks(module: nn.Module) -> bool:
    allowed = 1 if hasattr(module, "_get_fsdp_state") else 0
    backward = [
        internals.count_hooks(module, k) for k in ("_backward_hooks", "_backward_pre_hooks")
    ]
    forward = [internals.count_hooks(module, k) for k in ("_forward_hooks", "_forward_pre_hooks")]
    return not (any(backward) or len(private.global_backward_hooks)) and max(forward) <= allowed


def has_global_hooks() -> bool:
    return bool(private.global_forward_hooks or private.global_pre_hooks)


def without_memory(cls: Any, like: Tensor, device: torch.device) -> Any:
    """A tensor of class `cls`, laid out as `like`. Asking for its address raises."""
    layout = (like.shape, like.stride(), like.storage_offset())
    tensor = private.make_wrapper(cls, *layout, dtype=like.dtype, device=device)
    private.forbid_data_ptr(tensor)
    return tensor


@contextlib.contextmanager
def not_for_inference() -> Iterator[None]:
    """Tensors made here can be changed later, even if this is inference mode."""
    leave = torch.is_inference_mode_enabled()
    with torch.inference_mode(False) if leave else contextlib.nullcontext(), torch.no_grad():
        yield


def as_views(op: Any, args: Any, kwargs: Any) -> Any:
    """Inference mode hands a subclass such operators as `reshape` whole, and then does not know
    that the result is a view. This runs their parts, or returns NotImplemented for other ones."""
    if not (torch.is_inference_mode_enabled() and op.is_view):
        return NotImplemented
    if not (private.exclude_key and private.DispatchKey):
        return NotImplemented
    with private.exclude_key(private.DispatchKey.ADInplaceOrView, False):
        return op.decompose(*args, **kwargs)


def base_of(x: Tensor) -> Tensor:
    base: Tensor | None = private.base_of(x)
    return x if base is None else base


def saved_tensor_hooks() -> Any:
    """The one that packs, as activation checkpointing has, or None."""
    hooks = private.top_hooks(True)
    return hooks and hooks[0]
