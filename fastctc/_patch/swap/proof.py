"""Trials of a swap on a small copy of a module.

A swap that replaces a whole `forward` was written for the releases of a library that we know. It
has to match the installed one before it is used.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import fastctc
from fastctc._patch.swap.base import Swap
from fastctc._patch.swap.checks import why_not_stock
from fastctc._patch.swap.miniature import miniature
from fastctc._patch.swap.usage import usage_of


class Trial(NamedTuple):
    module: nn.Module
    input: Tensor  # its first argument, which gets a gradient
    other_arguments: tuple[Tensor, ...] = ()
    call: Callable[..., Any] | None = None  # takes those arguments, in the place of the module
    dtype: torch.dtype = torch.float64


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


def why_unproven(swap: type[Swap[Any]], make_trial: Callable[[], Trial]) -> str | None:
    """None if the swap takes the trial's call, and gives what the module's own code does."""
    declined = None

    def compare() -> None:
        nonlocal declined
        torch.default_generator.manual_seed(0)
        wanted = _results(make_trial())
        torch.default_generator.manual_seed(0)
        trial = make_trial()
        swap.apply(trial.module)
        # Some layers work in float32, whatever they are given.
        torch.testing.assert_close(_results(trial), wanted, rtol=1e-4, atol=1e-4)
        declined = usage_of(trial.module).declined

    return why_failed(compare) or declined


def _results(trial: Trial) -> list[Tensor]:
    """The module's outputs, its gradients and its statistics afterwards."""
    module = trial.module.to(trial.dtype)
    x = trial.input.to(trial.dtype).requires_grad_()
    call = module if trial.call is None else trial.call
    outputs = call(x.clone(), *trial.other_arguments)
    if not isinstance(outputs, tuple):
        outputs = (outputs,)
    first = outputs[0]
    upstream = torch.arange(1, first.numel() + 1).view(first.shape).cos().to(first.dtype)
    gradients = torch.autograd.grad(first, [x, *module.parameters()], upstream)
    return [*outputs, *gradients, *module.buffers()]


def why_not_reached(
    swap: type[Swap[Any]], module: nn.Module, base: type, example: Callable[[], tuple[Tensor, ...]]
) -> str | None:
    """For a swap that replaces only code of `base`, and so is right for any subclass. It is of use
    unless that subclass's `forward` is seen to return without calling the replaced method."""
    reason = why_not_stock(module, base)
    if reason is None or "forward" in vars(module):
        return reason
    is_reached = True  # if the call raises, as it may for these arguments, nothing has been seen

    def call() -> None:
        nonlocal is_reached
        with torch.device("meta"):
            small = miniature(module)
            swap.apply(small)
            small(*example())
        # Every swap declines tensors that have no values.
        is_reached = usage_of(small).declined is not None

    why_failed(call)
    return None if is_reached else reason
