"""The namespace `torch.ops.fastctc`, and the ops in it that tracers do not look into."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from fastctc._core.refusals import refuse_second_derivative, refuse_tangents
from fastctc._sources import source_digest
from fastctc._torch.flops import teach_flop_counters

LIBRARY = torch.library.Library("fastctc", "DEF")
TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)

# torch.compile's cache on disk knows an op by its name alone, but what it stores depends on the
# op's saved tensors and on its results' shapes. So overloads are named after the code that decides
# those, and nothing that was compiled with another version of it is used.
_LAYERS = ("_ops", "_linear", "_core", "backends", "_primitives")
OVERLOAD = "v" + source_digest(*(f"{layer}/**/*.py" for layer in _LAYERS))[:8]

_Kernel: TypeAlias = Callable[..., tuple[Tensor, ...]]
# The formula of each op, for torch's FLOP counters.
_FLOPS: dict[object, Callable[..., int]] = {}


def as_tuple(results: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    """A library op returns a single result bare."""
    return (results,) if isinstance(results, Tensor) else results


def bare_if_single(results: Sequence[Tensor]) -> Tensor | Sequence[Tensor]:
    return results[0] if len(results) == 1 else results


class OpaqueOp:
    """Defines `torch.ops.fastctc.{name}`, and calls it.

    A CUDA graph cannot hold a call that reads tensors on the host, but Inductor judges a node by
    its results' device and its tags. So such a call goes to a second overload, which has that tag.

    Args:
        public_name: the function that errors speak of.
        values: computes the results.
        shapes: makes results without values, for tracing.
        flops: counts the operations of its products.
        derivative: its autograd formula, with the `setup_context` that goes with it.
    """

    def __init__(
        self,
        name: str,
        signature: str,
        *,
        public_name: str,
        values: _Kernel,
        shapes: _Kernel,
        flops: Callable[..., int],
        derivative: Callable[..., Any],
        setup_context: Callable[..., None] | None = None,
    ) -> None:
        real_kernel = functools.partial(_run, public_name, values)
        fake_kernel = functools.partial(_run, public_name, shapes)
        from_host = f"{OVERLOAD}_from_host"
        overloads = {OVERLOAD: TAGS, from_host: (*TAGS, torch.Tag.cudagraph_unsafe)}
        for overload, tags in overloads.items():
            qualified = f"fastctc::{name}.{overload}"
            LIBRARY.define(f"{name}.{overload}{signature}", tags=tags)
            LIBRARY.impl(qualified, real_kernel, "CompositeExplicitAutograd")
            torch.library.register_fake(qualified, fake_kernel, lib=LIBRARY)
            torch.library.register_autograd(
                qualified, derivative, setup_context=setup_context, lib=LIBRARY
            )
        packet = getattr(torch.ops.fastctc, name)
        self.usual = getattr(packet, OVERLOAD)
        self.from_host = getattr(packet, from_host)
        _FLOPS[packet] = lambda *arguments, out_val: flops(*arguments)
        teach_flop_counters(_FLOPS)

    def __call__(self, *arguments: object) -> Sequence[Tensor]:
        if not torch.compiler.is_compiling():
            teach_flop_counters(_FLOPS)
        devices = [value.device.type for value in arguments if isinstance(value, Tensor)]
        overload = self.from_host if "cpu" in devices and "cuda" in devices else self.usual
        return as_tuple(overload(*arguments))


def _run(public_name: str, kernel: _Kernel, *arguments: object) -> Tensor | Sequence[Tensor]:
    refuse_tangents(public_name, arguments)
    # An op may keep a copy of a Parameter for its next call. Inductor's CUDA graphs own the memory
    # that is allocated here, and refuse to let any of it outlive them.
    detached = [value.detach() if type(value) is nn.Parameter else value for value in arguments]
    return bare_if_single(kernel(*detached))


def _shape_of_refusal(name: str, like: Tensor, upstream: Tensor) -> Tensor:
    return torch.empty_like(like)


# As an op, it raises when a compiled backward pass runs, and not when that is compiled.
LIBRARY.define("_refuse(str name, Tensor like, Tensor upstream) -> Tensor", tags=TAGS)
LIBRARY.impl("_refuse", refuse_second_derivative, "CompositeExplicitAutograd")
torch.library.register_fake("fastctc::_refuse", _shape_of_refusal, lib=LIBRARY)
