"""How one of transformers' loss functions is replaced in one model."""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from fastctc._patch.libraries.transformers.keywords import WatchesForTrl

own_loss_function = PreTrainedModel.loss_function.fget  # torch.compile cannot look this up itself


class WithOurLoss(WatchesForTrl):
    """The model's `loss_function` is `_loss`, unless the user has given it another one."""

    _loss: Callable[..., Any]

    def _stock_loss(self) -> Any:
        """The function that `_loss` stands for."""
        raise NotImplementedError

    @property
    def loss_function(self) -> Any:
        own = own_loss_function(self)
        return self._loss if own is self._stock_loss() else own

    @loss_function.setter
    def loss_function(self, value: Callable[..., Any]) -> None:
        if getattr(value, "__func__", None) is type(self)._loss:
            value = self._stock_loss()
        PreTrainedModel.loss_function.fset(self, value)
