"""What the swaps for transformers' models share."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from fastctc._patch.swap import Swap, class_method

own_loss_function = PreTrainedModel.loss_function.fget  # torch.compile cannot look this up itself


def names_in_forward(model: nn.Module) -> tuple[str, ...]:
    """The attributes and globals that its `forward` mentions."""
    code = getattr(inspect.unwrap(class_method(model, "forward")), "__code__", None)
    return () if code is None else code.co_names


def forward_like(
    original: type[Any], swap: type[Swap], *extra: inspect.Parameter
) -> dict[str, Any]:
    """`swap.forward` with the signature of the original's, which Trainer and `generate` read."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A wrapper such as accelerate's may hold on to this after `unpatch`.
        return (swap if isinstance(self, swap) else original).forward(self, *args, **kwargs)

    signature = inspect.signature(original.forward)
    parameters = sorted([*signature.parameters.values(), *extra], key=lambda p: p.kind)
    vars(forward)["__signature__"] = signature.replace(parameters=parameters)
    forward.__doc__ = original.forward.__doc__
    return {"forward": forward}


class LossFunctionSwap(Swap):
    """Passes the model's `loss_function` through `wrap_loss`. It can still be set."""

    wrap_loss: Callable[..., Any]

    @property
    def loss_function(self) -> Any:
        return self.wrap_loss(own_loss_function(self))

    @loss_function.setter
    def loss_function(self, value: Callable[..., Any]) -> None:
        PreTrainedModel.loss_function.fset(self, value)
