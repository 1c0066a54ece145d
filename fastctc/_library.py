"""Registers ops with torch. `Library.define` costs far less per call than `custom_op`."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Op = TypeVar("_Op", bound=Callable[..., Any])
_library = torch.library.Library("fastctc", "DEF")


def define(name: str, run: _Op, shapes: Callable[..., Any]) -> _Op:
    """`run` as `torch.ops.fastctc.<name>`, with `shapes` in its place while tracing."""
    schema = torch.library.infer_schema(run, mutates_args=(), op_name=name)
    _library.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastctc::{name}", shapes, lib=_library)
    return cast(_Op, getattr(torch.ops.fastctc, name).default)
