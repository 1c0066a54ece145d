"""The ops that `--ops` chooses between: fastctc's, or their equivalents in plain PyTorch."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Protocol, cast

from torch import Tensor

import fastctc
from fastctc._core.op import TABLE


class Ops(Protocol):
    """The ops that the trainer's models call."""

    conv_gate: Callable[..., Tensor]
    cross_entropy: Callable[..., Tensor]
    depthwise_conv1d: Callable[..., Tensor]
    linear_ctc_loss: Callable[..., Tensor]
    self_conditioned_ctc: Callable[..., tuple[Tensor, Tensor]]


_PLAIN_OPS = SimpleNamespace(**{name: op.plain for name, op in TABLE.items()})

# A model keeps the name and looks its ops up here, so that it can be copied and pickled.
OPS = {"fastctc": cast(Ops, fastctc), "torch": cast(Ops, _PLAIN_OPS)}
