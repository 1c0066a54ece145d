"""Counts FLOPs for torch's `FlopCounterMode`."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from fastctc._torch import private


def teach_flop_counters(formulas: Mapping[Any, Callable[..., int]]) -> None:
    """Gives the formulas, by op, to the counters that are running. Registering them for all
    counters would import Triton along with fastctc."""
    if private.mode_stack is None:
        from torch.utils.flop_counter import flop_registry

        flop_registry.update(formulas)
        return
    for mode in private.mode_stack():
        counter = getattr(mode, "counter", None)
        getattr(counter, "flop_registry", {}).update(formulas)


class ProductCounter(private.TorchDispatchMode):  # type: ignore[misc]
    """Adds up the FLOPs of the matrix products, and of the convolutions of width 1, under it."""

    flops = 0

    def __torch_dispatch__(
        self, operator: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operator.overloadpacket.__name__ in ("mm", "addmm", "baddbmm"):
            *_, left, right = (value for value in args if isinstance(value, Tensor))
            self.flops += 2 * left.numel() * right.shape[-1]
        if operator.overloadpacket.__name__ in ("convolution", "conv2d", "conv_transpose2d"):
            image, weight = args[:2]
            self.flops += 2 * image.numel() // image.shape[1] * weight.numel()
        return operator(*args, **kwargs or {})
