"""Sees each of torch's ops: refuses what CUDA would, places the results, and records captures."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from devtools.simulated_gpu.override import override
from devtools.simulated_gpu.state import (
    HOST,
    Place,
    Tape,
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
def _key_of_its_parts(op: OpOverload) -> DispatchKey | None:
    """The kernel to run for an op that is made of others, as fastctc's are."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    if not torch._C._dispatch_has_kernel(op.name()) or has_kernel(DispatchKey.CPU):
        return None
    if has_kernel(DispatchKey.CompositeImplicitAutograd):
        return DispatchKey.CompositeImplicitAutograd
    if op.namespace != "aten" and has_kernel(DispatchKey.CompositeExplicitAutograd):
        return DispatchKey.CompositeExplicitAutograd
    return None


def _capture_for(
    op: OpOverload, tensors: Sequence[Tensor]
) -> contextlib.AbstractContextManager[object]:
    """The rule of Inductor's `Scheduler.should_partition`, for a custom op."""
    if not (state.graphed and op.name().startswith("fastctc::_")):
        return contextlib.nullcontext()
    state.graphed = False
    if any(tensor.is_cuda for tensor in tensors) and torch.Tag.cudagraph_unsafe not in op.tags:
        return torch.cuda.graph(torch.cuda.CUDAGraph())
    return contextlib.nullcontext()


def _check(
    op: OpOverload, tensors: Sequence[Tensor], places: Sequence[Place], args: Sequence[object]
) -> None:
    """Raises and waits as CUDA would, for an op with a tensor on a GPU."""
    name = op.overloadpacket.__name__
    if name == "copy_":
        if None not in places:
            transfer(places[1], places[0], non_blocking=args[2:] == (True,))
        return
    gpus = set(filter(is_gpu, places))
    # A 0-d tensor on the host counts as a number.
    uses_host = any(place == HOST and x.dim() for x, place in zip(tensors, places, strict=True))
    led_by_host = places[0] == HOST and (name in _MIXING or name.endswith("_"))
    if len(gpus) > 1 or led_by_host or (uses_host and name not in _MIXING):
        devices = [str(tensor.device) for tensor in tensors]
        raise RuntimeError(f"Expected all tensors to be on the same device in {op}: {devices}")
    # The size of these two results depends on values.
    by_mask = name == "index" and any(index.dtype == torch.bool for index in tensors[1:])
    by_counts = name == "repeat_interleave" and len(args) == 1
    if name in _WAITING or by_mask or by_counts or uses_host:
        wait(name)
    if name in _NOT_DETERMINISTIC and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError(f"{name} on CUDA does not have a deterministic implementation")


def _wide_product(name: str) -> Callable[..., object]:
    """A product with `out_dtype`, which only a GPU has."""

    def product(*args: Any, out: Tensor | None = None, **options: object) -> object:
        *operands, dtype = args
        if operands[-1].dtype == torch.half and torch.backends.cuda.matmul.allow_fp16_accumulation:
            raise RuntimeError("a float32 result is not supported with allowFP16AccumulationCuBLAS")
        return getattr(torch, name)(*(x.to(dtype) for x in operands), out=out, **options)

    return product


def _is_tf32_allowed() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _in_tf32(op: OpOverload) -> Callable[..., object]:
    """A product whose float32 operands keep ten bits of their mantissas."""

    def truncated(x: Tensor) -> Tensor:
        return x.view(torch.int32).bitwise_and(-1 << 13).view(x.dtype)

    def product(*args: Tensor, **options: object) -> object:
        *others, left, right = args
        return op(*others, truncated(left), truncated(right), **options)

    return product


def _as_on_a_gpu(op: OpOverload, args: Sequence[Any]) -> Callable[..., object]:
    """What computes the op's result. Only some products differ from the CPU's."""
    name = op.overloadpacket.__name__
    if name in ("mm", "addmm", "bmm") and op._overloadname.startswith("dtype"):
        return _wide_product(name)
    if name in _PRODUCTS and args[-1].dtype is torch.float32 and _is_tf32_allowed():
        return _in_tf32(op)
    return op


def _record(
    tape: Tape,
    name: str,
    run: Callable[..., object],
    args: Sequence[object],
    kwargs: dict[str, object],
    results: list[Tensor],
) -> None:
    """The tape keeps every tensor, as a graph keeps its memory, in the shape that it has now."""
    views = {id(x): x.detach() for x in tensors_in([*args, *kwargs.values(), *results])}
    args, kwargs, results = tree_map_only(Tensor, lambda x: views[id(x)], (args, kwargs, results))

    def again() -> None:
        if name in _ALLOCATING:
            return
        for kept, fresh in zip(results, tensors_in(run(*args, **kwargs)), strict=True):
            if kept is not fresh:
                kept.data.copy_(fresh)

    tape.append(again)


def _run_on_meta(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    is_empty_like = op.overloadpacket.__name__ == "empty_like"
    if is_empty_like and (kwargs.get("device") or args[0].device).type == "cuda":
        empty = op(*args, **kwargs | {"device": torch.device("cpu")})
        return put(empty, place_named(kwargs["device"]))  # a shard, in `to_empty`
    return op(*args, **kwargs)


def _place_of_results(places: Sequence[Place]) -> Place:
    """The arguments' GPU if they have one, and the host if all of them are there."""
    place = max((place for place in places if place is not None), default=None)
    return None if None in places and not is_gpu(place) else place


class Rules(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # its ops on its shards come back here
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__
        tensors = tensors_in([*args, *kwargs.values()])
        if torch._guards.active_fake_mode():
            return op(*args, **kwargs)
        if any(tensor.is_meta for tensor in tensors):
            return _run_on_meta(op, args, kwargs)
        if name == "_assert_tensor_metadata" and kwargs.get("device") == args[0].device:
            kwargs = {**kwargs, "device": None}  # torch's C++ sees every tensor on the CPU
        if (key := _key_of_its_parts(op)) is not None:
            with self, _capture_for(op, tensors):
                return op._op_dk(key, *args, **kwargs)

        places = [place_of(tensor) for tensor in tensors]
        place = _place_of_results(places)
        run: Callable[..., object] = op
        if is_gpu(place):
            _check(op, tensors, places, args)
            run = _as_on_a_gpu(op, args)

        out = state.watcher.torch_op(op, run, args, kwargs)
        results = tensors_in(out)
        for result in results:
            if place is not None and place_of(result) is None:
                put(result, place)
        if state.tape is not None and place != HOST and not op.is_view:
            _record(state.tape, name, run, args, kwargs, results)
        return out


def _in_every_thread() -> None:
    """A mode belongs to one thread, and a GPU to all of them."""
    run = threading.Thread.run

    def with_rules(thread: threading.Thread) -> None:
        with Rules():
            run(thread)

    override(threading.Thread, run=with_rules)


def install() -> None:
    Rules().__enter__()
    _in_every_thread()
