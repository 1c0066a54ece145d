"""Registers ops with torch. `Library.define` costs far less per call than `custom_op`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Op = TypeVar("_Op", bound=Callable[..., Any])
_library = torch.library.Library("fastctc", "DEF")


def define(schema: str, run: _Op, shapes: Callable[..., Any]) -> _Op:
    """`run` as an op in `torch.ops.fastctc`, with `shapes` in its place while tracing."""
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    _library.impl(name, run, "CompositeExplicitAutograd")
    # The ops run inside autograd Functions, so the dispatcher's slow autograd fallback is skipped.
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"fastctc::{name}", shapes, lib=_library)
    return cast(_Op, getattr(torch.ops.fastctc, name).default)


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
