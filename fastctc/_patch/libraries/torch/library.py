"""Which of torch's modules are swapped."""

from collections.abc import Iterator

from torch import nn

import fastctc
from fastctc._patch.libraries.torch.convolution import DepthwiseConv1d
from fastctc._patch.libraries.torch.losses import CrossEntropyLoss, CTCLoss
from fastctc._patch.swap.base import Choice
from fastctc._patch.swap.library import Library


class Torch(Library):
    def choose(self, module: nn.Module) -> Iterator[Choice]:
        if isinstance(module, (fastctc.CTCLoss, fastctc.CrossEntropyLoss)):
            return
        if isinstance(module, nn.CTCLoss):
            yield CTCLoss.choice(module)
        elif isinstance(module, nn.CrossEntropyLoss):
            yield CrossEntropyLoss.choice(module)
        elif isinstance(module, nn.Conv1d) and module.groups == module.in_channels > 1:
            yield DepthwiseConv1d.choice(module)
