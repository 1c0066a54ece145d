"""Makes tensors tell their simulated device, and lets Python make and move them there."""

import functools

import torch
from torch import Tensor
from torch._C import TensorBase
from torch.utils import _device

from devtools.simulated_gpu.state import (
    HOST,
    PLAIN,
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


def _device_of(tensor):
    place = place_of(tensor)
    return torch.device("cuda", place) if is_gpu(place) else TensorBase.device.__get__(tensor)


def _tolist(tensor):
    if is_gpu(place_of(tensor)):
        wait("tolist")
    return TensorBase.tolist(tensor)


def _numpy(tensor, *, force=False):
    if is_gpu(place_of(tensor)) and not force:
        raise TypeError(f"can't convert {tensor.device} device type tensor to numpy")
    return TensorBase.numpy(tensor, force=force)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, source, sink):
        ctx.source = source
        return put(tensor.clone(), sink)

    @staticmethod
    def backward(ctx, grad):
        return put(grad.clone(), ctx.source), None, None


def _is_traced(tensor=None):
    """torch.compile's fake tensors have devices of their own."""
    if not state.on or torch._guards.active_fake_mode():
        return True
    return tensor is not None and type(tensor) not in PLAIN and place_of(tensor) is None


def _to(tensor, *args, copy=False, **kwargs):
    if _is_traced(tensor):
        return TensorBase.to(tensor, *args, copy=copy, **kwargs)
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    if device is None or place_named(device) is None or tensor.is_meta:
        return TensorBase.to(tensor, *args, copy=copy, **kwargs)
    source, sink = tensor.get_device(), place_named(device)
    if source != sink:
        if tensor.numel():
            transfer(source, sink, non_blocking)
        tensor, copy = _Move.apply(tensor, source, sink), False
    return TensorBase.to(tensor, dtype or tensor.dtype, copy=copy, memory_format=layout)


def _factory(make, follows=False, uploads=False):
    """Without a device, one that `follows` takes that of its first argument."""

    def made(*args, **kwargs):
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


def _as_tensor(real):
    def as_tensor(data, dtype=None, device=None):
        if _is_traced():
            return real(data, dtype, device)
        if isinstance(data, Tensor):
            return data.to(device=device, dtype=dtype)
        return torch.tensor(data, dtype=dtype, device=device)

    return as_tensor


def _wrapper_subclass(real):
    def make(cls, *args, **kwargs):
        if not cls.__module__.startswith("fastctc") or _is_traced():
            return real(cls, *args, **kwargs)
        tensor = real(cls, *args, **kwargs | dict(device="cpu"))
        tensor.simulated_place = place_named(kwargs["device"])
        return tensor

    return staticmethod(make)


def _ctc_loss(real):
    """Under a dispatch mode, torch no longer brings the lengths to the host by itself."""

    def ctc_loss(log_probs, targets, frames, sizes, *rest):
        lengths = (n.flatten().tolist() if isinstance(n, Tensor) else n for n in (frames, sizes))
        return real(log_probs, targets, *lengths, *rest)

    return ctc_loss


def _replace(owner, name, function):
    """Dynamo puts the call in its graph whole, as it would the real one."""
    whole = torch.compiler.allow_in_graph(function)

    @functools.wraps(getattr(owner, name), assigned=("__name__", "__doc__"))
    def call(*args, **kwargs):
        return whole(*args, **kwargs)

    setattr(owner, name, call)


def install():
    Tensor.device = property(_device_of)
    Tensor.is_cuda = property(lambda tensor: tensor.device.type == "cuda")
    Tensor.is_cpu = property(lambda tensor: tensor.device.type == "cpu")
    Tensor.get_device = lambda tensor: tensor.device.index if tensor.is_cuda else HOST
    Tensor.tolist, Tensor.numpy = _tolist, _numpy
    Tensor.cpu = lambda tensor: tensor.to("cpu")
    Tensor.cuda = lambda tensor, device="cuda", **options: tensor.to(device, **options)
    Tensor.pin_memory = lambda tensor: tensor.clone()
    Tensor.record_stream = lambda tensor, stream: None
    Tensor._make_wrapper_subclass = _wrapper_subclass(Tensor._make_wrapper_subclass)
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
