"""A swap that replaces a whole `forward` was written for the releases of a library that we know.
It has to match the installed one, on a small copy of the module, before it is used."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

import fastctc
from fastctc._patch.swap import base as swap
from fastctc._patch.swap.usage import usage

_WRAPPERS = ("forward", "_old_forward", "_hf_hook", "_compiled_call_impl")


def miniature(module: nn.Module, **changes: Any) -> Any:
    """A module of its class, with its settings but for `changes`. It has no hooks, and new weights
    and statistics on the default device, whatever has become of the module's own."""
    cls = swap.own_class(module)
    cls = cls.__bases__[-1] if hasattr(cls, "_get_fsdp_state") else cls
    small = object.__new__(nn.BatchNorm1d if cls is nn.SyncBatchNorm else cls)
    nn.Module.__init__(small)
    for name, value in vars(module).items():
        if name not in vars(small) and name not in _WRAPPERS:
            # Its forward may keep a log in one of these.
            vars(small)[name] = value.copy() if type(value) in (list, dict, set) else value
    for name, weight in module._parameters.items():
        if name not in changes:
            small.register_parameter(name, None if weight is None else _random_like(weight))
    for name, buffer in module._buffers.items():
        fresh = None if buffer is None else torch.ones(buffer.shape, dtype=buffer.dtype)
        small.register_buffer(name, fresh)
    for name, child in module._modules.items():
        if name not in changes:
            small.add_module(name, None if child is None else miniature(child))
    for name, value in changes.items():
        setattr(small, name, value)
    return small


def _random_like(weight: Tensor) -> nn.Parameter:
    return nn.Parameter(torch.randn(weight.shape) * weight.shape[1:].numel() ** -0.5)


def _results(chosen: Any, trial: Callable[[], Any]) -> tuple[nn.Module, list[Tensor]]:
    torch.default_generator.manual_seed(0)
    small, (x, *others) = trial()
    small.double()
    if chosen is not None:
        swap.apply(small, chosen)
    leaves = [x.double().requires_grad_(), *small.parameters()]
    found = small(leaves[0].clone(), *others)
    result, *more = found if isinstance(found, tuple) else (found,)
    upstream = torch.arange(1, result.numel() + 1).view(result.shape).cos().to(result.dtype)
    return small, [result, *more, *torch.autograd.grad(result, leaves, upstream), *small.buffers()]


def why_failed(compare: Callable[[], None]) -> str | None:
    """Runs a comparison on the CPU, apart from the caller's modes and random state."""
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.device("cpu"),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            fastctc.use_backend("reference"),
        ):
            compare()
    except Exception as error:  # whatever the library's code raises
        cause = "differs" if isinstance(error, AssertionError) else f"raised {error!r}"
        return f"a trial on a small copy {cause}: it has been changed, or its release is too new"
    return None


def why_unproven(chosen: Any, trial: Callable[[], tuple[nn.Module, tuple[Any, ...]]]) -> str | None:
    """`trial` makes the copy, and arguments of which the first gets a gradient."""
    used = []

    def compare() -> None:
        (_, stock), (small, ours) = _results(None, trial), _results(chosen, trial)
        # Some layers work in float32, whatever they are given.
        torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-4)
        used.append(usage(small))

    return why_failed(compare) or cast(str | None, used[0].declined)


def is_bypassed(
    module: nn.Module, chosen: type[swap.Swap], example: Callable[[], tuple[Any, ...]]
) -> bool:
    """Whether its own `forward` is seen to return without a call of the method that `chosen` swaps.
    The copy has no values. If it raises, as for other arguments, nothing has been seen."""
    was_called = []

    def call() -> None:
        with torch.device("meta"):
            small = miniature(module)
            swap.apply(small, chosen)
            small(*example())
        was_called.append(usage(small).declined is not None)  # as every swap does without values

    return why_failed(call) is None and not was_called[0]
