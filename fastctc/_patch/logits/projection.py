"""A call of an output layer that has been put off."""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._core.checks import product_dtype
from fastctc._patch.logits.pausing import Pause
from fastctc._patch.logits.shards import Shards
from fastctc._patch.logits.snapshot import Snapshot, nan_unless
from fastctc._patch.swap.usage import Usage, users_line
from fastctc._torch.autocast import no_autocast
from fastctc._torch.autograd import saved_tensor_hooks
from fastctc._torch.tensors import base_of


def linear_in(dtype: torch.dtype, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with no_autocast(input):
        return F.linear(input.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


@dataclass
class Source:
    """What logits remember of the call that made them, even once they have their values."""

    projection: "weakref.ref[Projection]"  # which a fused loss's history keeps alive
    pause: Pause | None = None  # None for a head that never stops fusing
    had_loss: bool = False  # one that was fused, or would have been but for the pause
    paused: bool = False  # whether it was not
    was_gathered: bool = False  # whether that loss was a `gather`

    def note_use(self, use: str) -> None:
        if self.had_loss and self.pause is not None:
            self.pause.note_use(use)


class NotedClasses(NamedTuple):
    """The best classes that a fused loss has seen."""

    curve: object  # of its formula
    by_row: Tensor  # shaped like the rows, with a last dimension of 1; -1 where it is not known


class Derived(Protocol):
    """A `Value` that depends on a projection."""

    def tensor(self) -> Tensor: ...


_living: weakref.WeakSet["Projection"] = weakref.WeakSet()
_living_lock = threading.Lock()


class Projection:
    """`F.linear(input, weight, bias)`, as it would have run when this was made. The memory of a
    `borrowed` weight may be freed at any time. With `shards`, the weight is this rank's part."""

    def __init__(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        borrowed: bool,
        shards: Shards | None = None,
    ) -> None:
        # The call. The model may reuse the memory of its input.
        self.input = input.clone(memory_format=torch.contiguous_format)
        self.weight = Snapshot(weight, copy=borrowed)
        self.bias = None if bias is None else Snapshot(bias, copy=True)
        self.shards = shards
        self.classes = len(weight) if shards is None else shards.classes
        self.dtype = product_dtype("input", input)
        self.autocast = torch.is_autocast_enabled(input.device.type)
        self.with_grad = torch.is_grad_enabled()
        self._hooks = saved_tensor_hooks()
        self.between_graphs = False  # whether torch.compile has stopped for it
        self.logits_type: type[Tensor] | None = None  # if it is not the usual one
        self.may_be_detached = False  # its logits have no history, and stay put off if they are
        self.on_compute: Callable[[], None] = lambda: None

        # What has become of it.
        self.logits: Tensor | None = None
        self.source = Source(weakref.ref(self))
        self.fused = False
        self.noted_classes: NotedClasses | None = None
        self._had_backward = False
        self.values: weakref.WeakSet[Derived] = weakref.WeakSet()
        # The tensors of those values that a user may have, by their ids.
        self.held: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

        # Who can see the gradient by its logits.
        self.node: Callable[[], object] = lambda: None  # its own in the graph, held weakly
        self.gradient_is_wanted = False
        self.node_was_read = False  # whether somebody has had a `grad_fn` of theirs

        # For the report: the usages of the head, and of the models that it belongs to.
        self.usages: list[Usage] = []
        self.is_reported = False

        with _living_lock:
            _living.add(self)

    def rows(self) -> Tensor:
        """What the weight multiplies."""
        return self.input

    def shape_of_rows(self) -> tuple[int, ...]:
        """Without their last dimension."""
        return self.input.shape[:-1]

    def has_plain_rows(self) -> bool:
        """Whether its rows are at hand, and this process has all classes."""
        return self.shards is None

    def is_pending(self) -> bool:
        return self.logits is None and not self._had_backward

    def has_same_hooks(self, hooks: object) -> bool:
        """Whether these saved-tensor hooks, if any, were there for the head's call too."""
        return hooks in (None, self._hooks)

    def decline(self, reason: str) -> None:
        """Reports why it is not fused, unless the report has an outcome for it already."""
        if self.usages and not self.is_reported:
            self.usages[0].declined = reason + users_line()
            self.is_reported = True

    def compute(self, wait: bool = True) -> Tensor:
        """`wait` is as in `Snapshot.check`."""
        if self.logits is None:
            self.on_compute()
            input = nan_unless(self.weight.check(wait), self.rows().detach())
            bias = None if self.bias is None else self.bias.values
            self.logits = linear_in(self.dtype, input, self.weight.values, bias)
            if self.shards is not None:
                self.logits = self.shards.as_sharded(self.logits, -1).full_tensor()
        return self.logits

    def note_backward(self) -> None:
        """Computes logits that somebody still has, if they are small. Keeping a part of the logits
        must not take more memory than its values do, as a copy of the weight would."""
        self._had_backward = True
        weight_bytes = self.weight.original.nbytes
        if any(logits.nbytes <= weight_bytes for logits in list(self.held.values())):
            self.give_values()

    def give_values(self) -> None:
        """To the logits that somebody still has."""
        if self.shards is not None:  # all ranks would have to agree to it
            return
        held = list(self.held.values())
        if self.logits is None and held:
            with torch.no_grad():
                self.compute(wait=False)
                for logits in held:
                    torch.ops.aten.alias(logits)  # any operator gives it its values


def copy_before_update(weight: Tensor | None) -> None:
    """An optimiser may step next, so whoever still has logits of this weight gets a copy of it."""
    with _living_lock:
        waiting = [each for each in _living if each.logits is None and each.held]
    for projection in waiting:
        if base_of(projection.weight.original) is weight:
            projection.weight.copy()
