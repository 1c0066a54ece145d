"""Makes tensors tell their simulated device, and lets Python make and move them there."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import TensorBase
from torch.utils import _device

from devtools.simulated_gpu.override import override
from devtools.simulated_gpu.state import (
    HOST,
    PLAIN,
    DeviceLike,
    Place,
    is_gpu,
    place_named,
    place_of,
    put,
    state,
    transfer,
    wait,
)

_FILLS = ["empty", "zeros", "ones", "full", "rand", "randn", "randint"]
_FACTORIES = [*_FILLS, "arange", "empty_strided", "eye", "hann_window", "linspace", "randperm"]
_real_device: Callable[[Tensor], torch.device] = vars(TensorBase)["device"].__get__
_real_to: Callable[..., Tensor] = TensorBase.to


def _device_of(tensor: Tensor) -> torch.device:
    place = place_of(tensor)
    if place is not None and place != HOST:
        return torch.device("cuda", place)
    return _real_device(tensor)


def _tolist(tensor: Tensor) -> object:
    if is_gpu(place_of(tensor)):
        wait("tolist")
    return TensorBase.tolist(tensor)


def _numpy(tensor: Tensor, *, force: bool = False) -> object:
    if is_gpu(place_of(tensor)) and not force:
        raise TypeError(f"can't convert {tensor.device} device type tensor to numpy")
    return TensorBase.numpy(tensor, force=force)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, source: Place, sink: Place) -> Tensor:
        ctx.source = source
        return put(tensor.clone(), sink)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return put(grad.clone(), ctx.source), None, None


def _is_traced(tensor: Tensor | None = None) -> bool:
    """torch.compile's fake tensors have devices of their own."""
    if not state.on or torch._guards.active_fake_mode():
        return True
    return tensor is not None and type(tensor) not in PLAIN and place_of(tensor) is None


def _to(tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
    if _is_traced(tensor):
        return _real_to(tensor, *args, copy=copy, **kwargs)
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    if device is None or place_named(device) is None or tensor.is_meta:
        return _real_to(tensor, *args, copy=copy, **kwargs)
    source = tensor.get_device()
    sink = place_named(device)
    if source != sink:
        if tensor.numel():
            transfer(source, sink, non_blocking)
        tensor = _Move.apply(tensor, source, sink)
        copy = False
    return _real_to(tensor, dtype or tensor.dtype, copy=copy, memory_format=layout)


def _factory(
    make: Callable[..., Tensor], follows: bool = False, uploads: bool = False
) -> Callable[..., Tensor]:
    """Without a device, one that `follows` takes that of its first argument."""

    def made(*args: Any, **kwargs: Any) -> Tensor:
        if _is_traced(args[0] if follows else None):
            return make(*args, **kwargs)
        device = kwargs.pop("device", None)
        if device is None:
            device = args[0].device if follows else _device.CURRENT_DEVICE or "cpu"
        if (place := place_named(device)) is None:
            return make(*args, **kwargs, device=device)
        if kwargs.pop("pin_memory", False) and is_gpu(place):
            raise RuntimeError("Only dense CPU tensors can be pinned")
        if is_gpu(place) and kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if uploads:
            transfer(HOST, place, non_blocking=False)
        return put(make(*args, **kwargs, device="cpu"), place)

    return made


def _as_tensor(real: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def as_tensor(
        data: object, dtype: torch.dtype | None = None, device: DeviceLike | None = None
    ) -> Tensor:
        if _is_traced():
            return real(data, dtype, device)
        if isinstance(data, Tensor):
            return data.to(device=device, dtype=dtype)
        return torch.tensor(data, dtype=dtype, device=device)

    return as_tensor


def _wrapper_subclass(real: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`patch`'s logits have no storage, so they keep their place themselves."""

    def make(cls: type[Tensor], *args: object, **kwargs: Any) -> Tensor:
        if not cls.__module__.startswith("fastctc") or _is_traced():
            return real(cls, *args, **kwargs)
        tensor = real(cls, *args, **kwargs | dict(device="cpu"))
        vars(tensor)["simulated_place"] = place_named(kwargs["device"])
        return tensor

    return staticmethod(make)


def _ctc_loss(real: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Under a dispatch mode, torch no longer brings the lengths to the host by itself."""

    def on_host(lengths: Tensor | Sequence[int]) -> Sequence[int]:
        return lengths.flatten().tolist() if isinstance(lengths, Tensor) else lengths

    def ctc_loss(
        log_probs: Tensor,
        targets: Tensor,
        frames: Tensor | Sequence[int],
        sizes: Tensor | Sequence[int],
        *rest: object,
    ) -> Tensor:
        return real(log_probs, targets, on_host(frames), on_host(sizes), *rest)

    return ctc_loss


def _replace(owner: object, name: str, function: Callable[..., Tensor]) -> None:
    """Dynamo puts the call in its graph whole, as it would the real one."""
    whole = torch.compiler.allow_in_graph(function)

    @functools.wraps(getattr(owner, name), assigned=("__name__", "__doc__"))
    def call(*args: object, **kwargs: object) -> object:
        return whole(*args, **kwargs)

    setattr(owner, name, call)


def install() -> None:
    override(
        Tensor,
        device=property(_device_of),
        is_cuda=property(lambda tensor: tensor.device.type == "cuda"),
        is_cpu=property(lambda tensor: tensor.device.type == "cpu"),
        get_device=lambda tensor: tensor.device.index if tensor.is_cuda else HOST,
        tolist=_tolist,
        numpy=_numpy,
        cpu=lambda tensor: tensor.to("cpu"),
        cuda=lambda tensor, device="cuda", **options: tensor.to(device, **options),
        pin_memory=lambda tensor: tensor.clone(),
        record_stream=lambda tensor, stream: None,
        _make_wrapper_subclass=_wrapper_subclass(Tensor._make_wrapper_subclass),
    )
    _replace(Tensor, "to", _to)

    _device._device_constructors()  # which lists the real ones, once
    for name in _FACTORIES:
        _replace(torch, name, _factory(getattr(torch, name)))
    for name in (f"{fill}_like" for fill in _FILLS):
        _replace(torch, name, _factory(getattr(torch, name), follows=True))
    for name in ("new_empty", "new_zeros", "new_ones", "new_full"):
        _replace(Tensor, name, _factory(getattr(Tensor, name), follows=True))
    _replace(Tensor, "new_tensor", _factory(Tensor.new_tensor, follows=True, uploads=True))
    _replace(torch, "tensor", _factory(torch.tensor, uploads=True))
    _replace(torch, "as_tensor", _as_tensor(torch.as_tensor))
    _replace(torch, "ctc_loss", _ctc_loss(torch.ctc_loss))
