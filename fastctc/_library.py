"""Registers ops with torch. `Library.define` costs far less per call than `custom_op`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Op = TypeVar("_Op", bound=Callable[..., Any])
_library = torch.library.Library("fastctc", "DEF")


def define(schema: str, run: _Op, shapes: Callable[..., Any]) -> _Op:
    """`run` as an op in `torch.ops.fastctc`, with `shapes` in its place while tracing.

    A CUDA graph cannot hold a call that reads tensors on the host, but Inductor judges a node by
    its results' device and its tags. So such a call is traced as an overload with that tag.
    """
    name, _, signature = schema.partition("(")
    for overload, more in ((name, ()), (f"{name}.from_host", (torch.Tag.cudagraph_unsafe,))):
        tags = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag, *more)
        _library.define(f"{overload}({signature}", tags=tags)
        _library.impl(overload, run, "CompositeExplicitAutograd")
        # The ops run inside autograd Functions, so the slow autograd fallback is skipped.
        _library.impl(overload, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"fastctc::{overload}", shapes, lib=_library)
    packet = getattr(torch.ops.fastctc, name)
    usual, from_host = packet.default, packet.from_host

    def op(*args: Any) -> Any:
        if torch.compiler.is_compiling():
            kinds = [arg.device.type for arg in args if isinstance(arg, torch.Tensor)]
            if "cpu" in kinds and "cuda" in kinds:
                return from_host(*args)
        return usual(*args)

    return cast(_Op, op)


def without_autocast(run: _Op) -> _Op:
    """For an op that makes products of its own, and whose second argument is its main input."""

    @functools.wraps(run)
    def wrapped(*args: Any) -> Any:
        kind = args[1].device.type
        if kind == "meta" or not torch.is_autocast_enabled(kind):
            return run(*args)
        with torch.autocast(kind, enabled=False):
            return run(*args)

    return cast(_Op, wrapped)
