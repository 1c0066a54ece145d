"""Logits without values in the place of a DTensor, as a head returns one under `loss_parallel`.

They take the steps that usually lead to a loss, which then runs fused. For any other use they
become the DTensor that the head would have returned, which needs no exchange between the ranks.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from fastctc._core.op import TABLE, Arguments
from fastctc._patch.logits import logits as base
from fastctc._patch.logits.logits import Logits
from fastctc._patch.logits.plans import Loss, plan_for
from fastctc._patch.logits.shards import Shards, whole
from fastctc._torch.autocast import no_autocast
from fastctc._torch.compiler import never_compiled
from fastctc._torch.private import no_subclass_functions, tree_map_only

_FOLLOWED = {
    *("view", "reshape", "flatten", "contiguous", "transpose", "permute", "__getitem__", "float"),
    *("to", "mul", "__mul__", "__rmul__", "div", "__truediv__", "tanh", "log_softmax"),
    # These need no values.
    *("__get__", "size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "__len__"),
    *("__hash__", "retain_grad", "register_hook", "grad", "backward"),
}
_LOSSES = ("cross_entropy", "nll_loss")


class LogitsForDTensor(Logits):
    _shards: Shards
    _dtensor: DTensor | None = None  # which then stands for it, since it may be changed in place

    def __getattr__(self, name: str) -> Any:
        """Those that only a DTensor has, such as `to_local`."""
        if name.startswith("_") or not hasattr(DTensor, name):
            raise AttributeError(name)
        return getattr(self._as_dtensor(), name)

    @never_compiled
    def run_op(self, name: str, arguments: Arguments) -> Any:
        if not self._can_fuse(Loss(name, arguments)):
            return TABLE[name].function(self._as_dtensor(), **arguments)
        return self._replicated(super().run_op(name, arguments))

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, func: Any, types: Sequence[type], args: Any = (), kwargs: Arguments | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        first = args[0] if args else None
        if (
            isinstance(first, cls)
            and name in _LOSSES
            and first._can_fuse(Loss("cross_entropy", {}))
        ):
            args, kwargs = tree_map_only(DTensor, whole, (args, kwargs))
            types = [each for each in types if each is not DTensor]
            return first._replicated(super().__torch_function__(func, types, args, kwargs))
        if name in _FOLLOWED and DTensor not in types:
            if not isinstance(first, cls):
                return super().__torch_function__(func, types, args, kwargs)
            if first._dtensor is None:
                return first._replicated(super().__torch_function__(func, types, args, kwargs))
        args, kwargs = tree_map_only(cls, cls._as_dtensor, (args, kwargs))
        return func(*args, **kwargs)

    def _can_fuse(self, loss: Loss) -> bool:
        formula = None if self._dtensor is not None else base.pending_formula(self)
        return formula is not None and plan_for(loss, formula, self.dim()) is not None

    def _replicated(self, results: Any) -> Any:
        """With a DTensor for each plain tensor."""

        def spread(result: Tensor) -> Tensor:
            return self._shards.as_replicated(result) if type(result) is Tensor else result

        return tree_map_only(Tensor, spread, results)

    def _as_dtensor(self) -> DTensor:
        if self._dtensor is not None:
            return self._dtensor
        formula = base.pending_formula(self)
        if formula is None or not formula.is_one_whole_layer():
            self._dtensor = self._shards.as_replicated(base.with_values(self))
            return self._dtensor
        formula.first.decline("its logits were used as a DTensor before any loss")
        with no_subclass_functions(), no_autocast(self):
            dtensor = formula.evaluate().to(self.dtype)
        assert isinstance(dtensor, DTensor)
        self._dtensor = dtensor
        return dtensor
