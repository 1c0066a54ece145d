"""The parts of a convolution module, called on states whose channels are last.

A part that has been hooked, wrapped or replaced is still called, on a view in the layout that it
has always had.
"""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from fastctc._linear.products import convolves_faster, linear_by_convolution
from fastctc._patch.libraries.torch.convolution import is_pointwise
from fastctc._patch.swap.checks import why_not_plain_call
from fastctc._torch.hooks import is_unhooked

_NEMOS_CONVOLUTIONS = "nemo.collections.asr.parts.submodules.causal_convs"


def part_at(module: Any, path: str) -> Any:
    """Like `get_submodule`, but torch.compile can follow it, and a part may be a function."""
    for name in path.split("."):
        module = module[int(name)] if name.isdigit() else getattr(module, name)
    return module


def call_channels_first(part: Any, x: Tensor) -> Tensor:
    """Calls on `(B, T, C)` states a part that the library gives `(B, C, T)`."""
    if _is_product(part):
        return _product(x, part.weight, part.bias)
    if _is_stock(part, nn.BatchNorm1d) or _is_stock(part, nn.SyncBatchNorm):
        rows: Tensor = part(x.flatten(0, 1))  # which have the same statistics
        return rows.view(x.shape)
    result: Tensor = part(x.mT if is_unhooked(part) else x.mT.contiguous())
    return result.mT


def only_pads_and_convolves(conv: nn.Module) -> bool:
    forward = type(conv).forward
    if forward is not nn.Conv1d.forward:
        nemos = getattr(sys.modules.get(_NEMOS_CONVOLUTIONS), "CausalConv1D", nn.Conv1d)
        if forward is not nemos.forward:
            return False
    return _convolves_as_torch(conv)


def _convolves_as_torch(part: nn.Module) -> bool:
    return getattr(type(part), "_conv_forward", None) is nn.Conv1d._conv_forward


def _is_stock(part: nn.Module, cls: type[nn.Module]) -> bool:
    return type(part).forward is cls.forward and is_unhooked(part)


def _is_product(part: nn.Conv1d) -> bool:
    if not (_is_stock(part, nn.Conv1d) and _convolves_as_torch(part)) or is_parametrized(part):
        return False
    return is_pointwise(part) and not why_not_plain_call(part.weight, part.bias)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if convolves_faster(x) and not torch.is_autocast_enabled("cpu"):
        return linear_by_convolution(x, weight.squeeze(2), bias)
    return F.linear(x, weight.squeeze(2), bias)
