"""Sees each of torch's ops: refuses what CUDA would, places the results, and records captures."""

import contextlib
import functools
import threading

import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from devtools.simulated_gpu.state import (
    HOST,
    is_gpu,
    place_named,
    place_of,
    put,
    state,
    tensors_in,
    transfer,
    wait,
)

# The first argument decides the device, and the others may be on the host.
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_MIXING = {*_INDEXING, "_ctc_loss", "_ctc_loss_backward", "_use_cudnn_ctc_loss"}
_WAITING = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "_ctc_loss"}
_WAITING |= {"unique_consecutive", "unique_dim", "bincount", "allclose"}
_NOT_DETERMINISTIC = {"_ctc_loss_backward", "nll_loss2d_forward", "put_", "histc"}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
_ALLOCATING = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_"}


@functools.cache
def _key_of_its_parts(op):
    """For an op that is made of others, as fastctc's are."""
    keys = [DispatchKey.CompositeImplicitAutograd]
    keys += [DispatchKey.CompositeExplicitAutograd] * (op.namespace != "aten")
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    if not torch._C._dispatch_has_kernel(op.name()) or has("CPU"):
        return None
    return next(filter(has, keys), None)


def _capture_for(op, tensors):
    """The rule of Inductor's `Scheduler.should_partition`, for a custom op."""
    if not (state.graphed and op.name().startswith("fastctc::_")):
        return contextlib.nullcontext()
    state.graphed = False
    stays = any(tensor.is_cuda for tensor in tensors) and torch.Tag.cudagraph_unsafe not in op.tags
    return torch.cuda.graph(torch.cuda.CUDAGraph()) if stays else contextlib.nullcontext()


def _check(op, name, tensors, places, args):
    """For an op with a tensor on a GPU."""
    if name == "copy_":
        if None not in places:
            transfer(places[1], places[0], non_blocking=args[2:] == (True,))
        return
    gpus = set(filter(is_gpu, places))
    # A 0-d tensor on the host counts as a number.
    hosts = [t for t, place in zip(tensors, places, strict=True) if place == HOST and t.dim()]
    led_by_host = places[0] == HOST and (name in _MIXING or name.endswith("_"))
    if len(gpus) > 1 or led_by_host or (hosts and name not in _MIXING):
        devices = [str(tensor.device) for tensor in tensors]
        raise RuntimeError(f"Expected all tensors to be on the same device in {op}: {devices}")
    by_mask = name == "index" and any(t.dtype == torch.bool for t in tensors[1:])
    counts = name == "repeat_interleave" and len(args) == 1
    if name in _WAITING or by_mask or counts or hosts:
        wait(name)
    if name in _NOT_DETERMINISTIC and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError(f"{name} on CUDA does not have a deterministic implementation")


def _wide_product(name):
    """`out_dtype`, which only a GPU has."""

    def product(*args, out=None, **options):
        *operands, dtype = args
        if operands[-1].dtype == torch.half and torch.backends.cuda.matmul.allow_fp16_accumulation:
            raise RuntimeError("a float32 result is not supported with allowFP16AccumulationCuBLAS")
        return getattr(torch, name)(*(x.to(dtype) for x in operands), out=out, **options)

    return product


def _is_tf32_allowed():
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def _in_tf32(op):
    """Its float32 operands keep ten bits of their mantissas."""

    def product(*args, **options):
        *others, a, b = args
        rounded = (x.view(torch.int32).bitwise_and(-1 << 13).view(x.dtype) for x in (a, b))
        return op(*others, *rounded, **options)

    return product


def _record(run, args, kwargs, results, name):
    """The tape keeps every tensor, as a graph keeps its memory, in the shape that it has now."""
    views = {id(x): x.detach() for x in tensors_in([*args, *kwargs.values(), *results])}
    args, kwargs, results = tree_map_only(
        torch.Tensor, lambda x: views[id(x)], (args, kwargs, results)
    )

    def again():
        if name not in _ALLOCATING:
            for kept, fresh in zip(results, tensors_in(run(*args, **kwargs)), strict=True):
                if kept is not fresh:
                    kept.data.copy_(fresh)

    state.tape.append(again)


class Rules(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # its ops on its shards come back here
        tensors = tensors_in([*args, *kwargs.values()])
        if torch._guards.active_fake_mode():
            return op(*args, **kwargs)
        if any(tensor.is_meta for tensor in tensors):
            if name == "empty_like" and (kwargs.get("device") or args[0].device).type == "cuda":
                empty = op(*args, **kwargs | {"device": torch.device("cpu")})
                return put(empty, place_named(kwargs["device"]))  # a shard, in `to_empty`
            return op(*args, **kwargs)
        if name == "_assert_tensor_metadata" and kwargs.get("device") == args[0].device:
            kwargs = {**kwargs, "device": None}  # torch's C++ sees every tensor on the CPU
        if (key := _key_of_its_parts(op)) is not None:
            with self, _capture_for(op, tensors):
                return op._op_dk(key, *args, **kwargs)

        places, run = [place_of(tensor) for tensor in tensors], op
        place = max((place for place in places if place is not None), default=None)
        if is_gpu(place):
            _check(op, name, tensors, places, args)
            if name in ("mm", "addmm", "bmm") and op._overloadname.startswith("dtype"):
                run = _wide_product(name)
            elif name in _PRODUCTS and args[-1].dtype is torch.float32 and _is_tf32_allowed():
                run = _in_tf32(op)
        elif None in places:
            place = None

        out = state.watcher.torch_op(op, run, args, kwargs)
        results = tensors_in(out)
        for result in results:
            if place is not None and place_of(result) is None:
                put(result, place)
        if state.tape is not None and place != HOST and not op.is_view:
            _record(run, args, kwargs, results, name)
        return out


def _in_every_thread():
    """A mode belongs to one thread, and a GPU to all of them."""
    run = threading.Thread.run

    def with_rules(thread):
        with Rules():
            run(thread)

    threading.Thread.run = with_rules


def install():
    Rules().__enter__()
    _in_every_thread()
