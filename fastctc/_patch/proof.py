"""A swap that replaces a whole `forward` was written for the releases of a library that we know.
It has to match the installed one, on a small copy of the module, before it is used."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

import fastctc
from fastctc._patch import swap
from fastctc._patch.usage import usage


def miniature(module: nn.Module, **changes: Any) -> Any:
    """A module of its class with its settings, but for `changes`, which replace all its weights."""
    cls = swap.own_class(module)
    cls = cls.__bases__[-1] if hasattr(cls, "_get_fsdp_state") else cls
    small = object.__new__(cls)
    nn.Module.__init__(small)
    for name, value in (vars(module) | dict(module.named_children()) | changes).items():
        if name not in vars(small) or name in changes:
            setattr(small, name, value)
    return small


def why_unproven(chosen: Any, trial: Callable[[], tuple[nn.Module, tuple[Any, ...]]]) -> str | None:
    """`trial` makes the copy, and arguments of which the first gets a gradient."""

    def run() -> list[Tensor]:
        torch.default_generator.manual_seed(1)  # for dropout
        x = arguments[0].clone().requires_grad_()
        result = small(x, *(a.clone() if isinstance(a, Tensor) else a for a in arguments[1:]))
        upstream = torch.arange(1, result.numel() + 1).view(result.shape).cos().to(result.dtype)
        return [result, *torch.autograd.grad(result, [x, *small.parameters()], upstream)]

    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.device("cpu"),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            fastctc.use_backend("reference"),
        ):
            torch.default_generator.manual_seed(0)
            small, arguments = trial()
            for parameter in small.parameters():
                parameter.data = torch.randn(parameter.shape, dtype=torch.float64)
            stock = run()
            swap.apply(small, chosen)
            torch.testing.assert_close(run(), stock, rtol=1e-5, atol=1e-6)
    except Exception as error:  # whatever the library's code raises
        cause = "differs" if isinstance(error, AssertionError) else f"raised {error!r}"
        return f"a trial on a small copy {cause}: this release of the library is not supported"
    return cast(str | None, usage(small).declined)
