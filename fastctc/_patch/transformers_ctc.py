"""transformers' `*ForCTC` models.

Their ways to mask labels differ, by model and by release. So their own code runs, and only its call
of `F.ctc_loss` is redirected: in the model's `loss_function` if it uses one, else in its `forward`.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch.nn.functional as F
from torch import nn
from torch._dynamo.eval_frame import skip_code
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

import fastctc
from fastctc._patch.pretrained import LossFunctionSwap, forward_like, names_in_forward
from fastctc._patch.swap import Choice, Swap


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (fastctc.ctc_loss if func is F.ctc_loss else func)(*args, **(kwargs or {}))


# After a graph break torch.compile would compile that method by itself, and its guards cannot tell
# the `func` of one tensor attribute from another's: `x.device` would return `x.shape`.
skip_code(_Redirect.__torch_function__.__code__)


class InLossFunction(LossFunctionSwap):
    what = "ctc_loss, in its loss_function"

    def wrap_loss(self, loss_function: Callable[..., Any]) -> Callable[..., Any]:
        def redirected(*args: Any, **kwargs: Any) -> Any:
            with _Redirect():
                return loss_function(*args, **kwargs)

        return redirected


class InForward(Swap):
    what = "ctc_loss, in its forward"

    @classmethod
    def members_for(cls, original: type[Any]) -> dict[str, Any]:
        return forward_like(original, cls)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("labels") is None and len(args) <= 2:  # spares inference the redirection
            return super().forward(*args, **kwargs)
        with _Redirect():
            return super().forward(*args, **kwargs)


def choose(module: nn.Module) -> Iterator[Choice]:
    if not isinstance(module, PreTrainedModel):
        return
    names = names_in_forward(module)
    if "ctc_loss" in names and ("forward" not in module.__dict__ or isinstance(module, InForward)):
        yield Choice(module, InForward)
    elif any(cls.__name__.endswith("ForCTC") for cls in type(module).__mro__):
        reason = "its forward is wrapped, or calls neither loss_function nor ctc_loss"
        yield Choice(module, InLossFunction if "loss_function" in names else reason)
