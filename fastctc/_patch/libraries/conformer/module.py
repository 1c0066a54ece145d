"""A Conformer's convolution module, with its channels last from end to end.

There is one forward, and conformer_rows.py describes each library's module to it. A part that has
been hooked, wrapped or replaced is still called, on a view in the layout that it has always had.
"""

import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

import fastctc
from fastctc._core.internals import is_readable, is_unhooked
from fastctc._core.watching import has_global_hooks
from fastctc._patch.libraries.conformer.recipes import LAST, ROWS, Row
from fastctc._patch.libraries.torch.modules import is_pointwise, why_not_filters
from fastctc._patch.swap.base import (
    Choice,
    Swap,
    forward_like,
    own,
    own_class,
    why_declined,
    why_not_plain_weights,
    why_not_stock,
)
from fastctc._patch.swap.proof import miniature, why_unproven
from fastctc._patch.swap.signature import Signature, is_absent
from fastctc._patch.swap.usage import note

_LIBRARIES = ("torch.nn.modules.", "transformers.")  # which have all the parts that are bypassed
_NEMOS_CONVOLUTIONS = "nemo.collections.asr.parts.submodules.causal_convs"
# On AMD's AVX-512 cores (only AMD has SSE4a), torch's float32 matrix products can be half as fast
# as its convolutions, which the stock module uses.
_PRODUCTS_ARE_SLOW = all(map(torch.cpu.get_capabilities().get, ("sse4a", "avx512_f")))


def _known(cls: type[Any]) -> tuple[Any, Row] | None:
    """The library's class that this is or derives from, and its row."""
    for base in cls.__mro__:
        package = base.__module__.partition(".")[0].rstrip("2")
        if "_fastctc_original" not in vars(base) and (row := ROWS.get((package, base.__name__))):
            return base, row
    return None


def _part(module: Any, path: str) -> Any:
    for name in path.split("."):
        module = module[int(name)] if name.isdigit() else getattr(module, name)
    return module


def _is_stock(part: Any, cls: Any) -> bool:
    return type(part).forward is cls.forward and is_unhooked(part)


def _is_convolution(part: Any) -> bool:
    return getattr(type(part), "_conv_forward", None) is nn.Conv1d._conv_forward


def _is_product(part: Any) -> bool:
    if not (_is_stock(part, nn.Conv1d) and _is_convolution(part)) or is_parametrized(part):
        return False
    return is_pointwise(part) and not why_declined(part.weight, part.bias)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    slow = _PRODUCTS_ARE_SLOW and x.is_cpu and x.dtype == torch.float32
    if slow and not torch.is_autocast_enabled("cpu"):
        image = x.unsqueeze(1).permute(0, 3, 1, 2)  # channels last, as the result then is
        return F.conv2d(image, weight.unsqueeze(3), bias).permute(0, 2, 3, 1).squeeze(1)
    return F.linear(x, weight.squeeze(2), bias)


def _call(part: Any, x: Tensor) -> Any:
    """On `(B, T, C)` states, a part that the library gives `(B, C, T)`."""
    if _is_product(part):
        return _product(x, part.weight, part.bias)
    if _is_stock(part, nn.BatchNorm1d) or _is_stock(part, nn.SyncBatchNorm):
        return part(x.flatten(0, 1)).view(x.shape)  # which has the same statistics
    return part(x.mT if is_unhooked(part) else x.mT.contiguous()).mT


def _only_pads_and_convolves(conv: Any) -> bool:
    forward = type(conv).forward
    if forward is not nn.Conv1d.forward:
        nemos = getattr(sys.modules.get(_NEMOS_CONVOLUTIONS), "CausalConv1D", nn.Conv1d)
        if forward is not nemos.forward:
            return False
    return _is_convolution(conv)


def _why_not_fused(module: Any, row: Row) -> str | None:
    conv = _part(module, row.depthwise)
    bypassed = [_part(module, name) for name in row.bypassed]
    usual = _only_pads_and_convolves(conv)
    if row.glu is not None:
        bypassed.append(_part(module, row.glu))
        usual = usual and type(bypassed[-1]).forward is nn.GLU.forward
    if not usual or not all(type(part).__module__.startswith(_LIBRARIES) for part in bypassed):
        return "its GLU or its depthwise convolution has been wrapped or replaced"
    if has_global_hooks() or not all(is_unhooked(part) for part in (conv, *bypassed)):
        return "its GLU or its depthwise convolution has a hook"
    if reason := why_not_filters(conv):
        return reason
    if sum(row.padding(module, conv)) != conv.kernel_size[0] - 1:
        return "its output is not as long as its input"
    return None if row.gate(module) else "its gate is neither a sigmoid nor a SiLU"


def _gated_convolution(module: Any, row: Row, x: Tensor, padded: Any, filters: Any) -> Tensor:
    conv, lengths = _part(module, row.depthwise), None
    if padded is not None:
        # Only on the host is it cheap to make sure that the padding comes last.
        if padded.is_cpu and is_readable(padded) and not (padded[:, :-1] > padded[:, 1:]).any():
            lengths = (~padded).sum(1)
        else:
            x = x.masked_fill(padded[..., None], 0)
    options: Any = dict(lengths=lengths, padding=row.padding(module, conv), gate=row.gate(module))
    return fastctc.glu_conv1d(x, *filters, **options)


def _run(module: Any, row: Row, given: Tensor, mask: Any, filters: Any) -> Any:
    padded = None if mask is None or row.mask is None else row.mask.read(mask)
    places = () if padded is None or row.mask is None else row.mask.places

    def masked(x: Tensor, place: str) -> Tensor:
        return x.masked_fill(padded[..., None], 0) if padded is not None and place in places else x

    x = given
    for name in row.before:
        x = _part(module, name)(x)
    x, context = masked(x, "input"), getattr(module, row.context) if row.context else 0
    x = start = F.pad(x, (0, 0, context, 0)) if context else x
    first = _part(module, row.first)
    x = first(x) if row.first_is_linear else _call(first, x)
    x = x if row.more_bias is None else x + row.more_bias(module)
    x = _gated_convolution(module, row, x, padded if "gated" in places else None, filters)
    x, last = x[:, context:] if context else x, False
    for i, step in enumerate(row.after):
        if step == LAST:
            last = True
        elif callable(step):
            x = step(module, x)
        elif last or (i == 0 and row.norm_is_last(module)):
            x = _part(module, step)(x)
        else:
            x = _call(_part(module, step), x)
    x = masked(x + given if row.residual else x, "output")
    if not row.context:
        return x
    return x, start[:, -context:].mT if context else x.new_zeros(0, 0, 0)  # the next call's cache


class ConvolutionModule(Swap):
    what = "glu_conv1d, with its channels last throughout"
    _row: Row
    _signature: Signature
    _tried: list[Any]  # the forward of its class, in a list so that it is not bound

    @classmethod
    def members_for(cls, original: type[Any]) -> dict[str, Any]:
        return forward_like(original, cls) | {
            "_row": (_known(original) or (None, None))[1],
            "_signature": Signature(original.forward),
            "_tried": [original.forward],
        }

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        row, names = self._row, self._signature.names
        mask_name = names[1] if row.mask and len(names) > 1 else None
        given = self._signature.named(args, kwargs)
        reason = _why_not_fused(self, row) or self._signature.why_unusual(given, mask_name)
        if reason is None:
            x = given[names[0]]
            mask = None if is_absent(given.get(mask_name)) else given[mask_name]
            reason = why_declined(x, mask) or _why_unusual(row, x, mask)
        if self._fastctc_original.forward is not self._tried[0]:
            reason = "the forward of its class has been replaced"
        if reason is None:
            conv = _part(self, row.depthwise)
            filters = (conv.weight, conv.bias)  # only once, since a parametrization may have state
            reason = why_declined(*filters)
        if not note(self, reason):
            return super().forward(*args, **kwargs)
        return _run(self, row, x, mask, filters)


def _why_unusual(row: Row, x: Tensor, mask: Any) -> str | None:
    if x.dim() != 3 or not x.numel():
        return "its input was not (B, T, C)"
    if mask is None or row.mask is None:
        return None
    sizes = {"B": x.shape[0], "T": x.shape[1], "1": 1}
    pairs = zip(row.mask.shape, mask.shape, strict=False)
    fits = mask.dim() == len(row.mask.shape) and all(
        sizes.get(n, size) == size for n, size in pairs
    )
    return None if fits else "its mask had an unusual shape"


def _trial(module: Any, row: Row) -> Any:
    small = miniature(module)
    for part in small.modules():
        if isinstance(part, nn.Dropout):  # whose masks depend on the layout
            part.p = 0.0
    width = _part(small, row.first).weight.shape[1]
    frames = _part(module, row.depthwise).kernel_size[0] + 4
    arguments = [torch.randn(2, frames, width)]
    if row.mask and len(inspect.signature(own(module)).parameters) > 2:
        arguments.append(row.mask.make(torch.arange(frames) >= torch.tensor([[frames], [3]])))
    return small, tuple(arguments)


class Rule:
    """For one call of `patch`, in which a model's like layers need only one trial."""

    def __init__(self) -> None:
        self._verdicts: dict[Any, str | None] = {}

    def __call__(self, module: Any) -> Iterator[Choice]:
        if not (known := _known(type(module))):
            return
        cls, row = known
        try:
            reason = why_not_stock(module, cls) or _why_not_fused(module, row)
            reason = reason or why_not_plain_weights(_part(module, row.depthwise))
        except (AttributeError, IndexError, TypeError) as error:
            reason = f"this release of the library is not supported: {error}"
        if reason is None:
            settings = [v for v in vars(module).values() if type(v) in (int, bool, str, tuple)]
            key = (own_class(module), repr(module), repr(settings))
            if key not in self._verdicts:
                trial = functools.partial(_trial, module, row)
                self._verdicts[key] = why_unproven(ConvolutionModule, trial)
            reason = self._verdicts[key]
        yield Choice(module, reason or ConvolutionModule)
        if reason is None:
            yield Choice(_part(module, row.depthwise), None)
