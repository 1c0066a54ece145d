"""Public calls that take over from torch's private ones. `private.py` says which is for which."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling


def _probe() -> Tensor:
    return torch.empty(0, device="cpu")


class EveryKey:
    """A set of dispatch keys."""

    def raw_repr(self) -> int:
        return -1


class _WithoutSetupContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, x: Tensor) -> Tensor:
        return x


def is_transforming() -> bool:
    """torch.func refuses a Function that has no `setup_context`. Compiled code need not know, since
    it calls the registered ops either way."""
    if is_dynamo_compiling():
        return False
    try:
        _WithoutSetupContext.apply(_probe())
    except RuntimeError:
        return True
    return False


def is_jit_tracing() -> bool:
    """The tracer makes every size a tensor."""
    return not is_dynamo_compiling() and torch.is_tensor(_probe().size(0))


def is_making_fx() -> bool:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None


class ForwardMode:
    @property
    def _current_level(self) -> int:
        """Outside of forward mode, `unpack_dual` gives back the very same tensor."""
        if is_dynamo_compiling():
            return -1
        probe = _probe()
        return -1 if forward_ad.unpack_dual(probe).primal is probe else 0


def current_stream(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


@contextlib.contextmanager
def disable_autocast() -> Iterator[None]:
    accelerator = torch.accelerator.current_accelerator() or torch.device("cpu")
    with torch.autocast("cpu", enabled=False), torch.autocast(accelerator.type, enabled=False):
        yield


def save_for_backward(ctx: Any, tensors: Sequence[Tensor | None]) -> None:
    ctx.save_for_backward(*tensors)


def tree_map_only(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    return torch.fx.node.map_aggregate(tree, lambda x: function(x) if isinstance(x, kind) else x)


def top_hooks(_: bool) -> tuple[object, object] | None:
    """Saved-tensor hooks cannot be disabled while some are set. That does not say which they are,
    so the pair that stands for them equals no other."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("saved-tensor hooks are set"):
            return None
    except RuntimeError:
        return object(), object()
