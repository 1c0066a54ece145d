"""The base class of the convolutions' modules."""

import torch
from torch import nn

from fastctc._core.checks import as_flag, as_integer
from fastctc._ops.conv.arguments import Padding, check_kernel_size, left_padding


class Filters(nn.Module):
    """The parameters, and the initial values, of `nn.Conv1d(C, C, K, groups=C)`."""

    bias: nn.Parameter | None

    def __init__(
        self,
        channels: int,
        kernel_size: int,
        bias: bool,
        padding: Padding,
        device: torch.device | str | int | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.channels = as_integer("channels", channels)
        if self.channels < 1:
            raise ValueError(f"channels must be positive, not {channels}")
        self.kernel_size = check_kernel_size("kernel_size", as_integer("kernel_size", kernel_size))
        left_padding(padding, self.kernel_size)
        self.padding = padding
        weight = torch.empty(self.channels, 1, self.kernel_size, device=device, dtype=dtype)
        self.weight = nn.Parameter(weight)
        if as_flag("bias", bias):
            self.bias = nn.Parameter(weight.new_empty(self.channels))
        else:
            self.register_parameter("bias", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.kernel_size**-0.5
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        sizes = f"{self.channels}, {self.kernel_size}"
        return f"{sizes}, bias={self.bias is not None}, padding={self.padding!r}"
