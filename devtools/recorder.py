"""Records what a step asks of the simulated GPU: launches, host waits and memory."""

import contextlib
import inspect
import itertools
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

import fastctc
from devtools import cuda_host
from devtools.cuda_host import machine_code as cuda_code
from devtools.machine_code.code import read_kernel
from devtools.machine_code.machine import Execution, Launch, execute
from devtools.machine_code.memory import Traffic
from devtools.modules import triton_modules
from devtools.simulated_gpu.state import (
    TritonKernel,
    Watcher,
    enqueue,
    is_gpu,
    place_of,
    place_of_storage,
    state,
    tensors_in,
)
from fastctc import backends
from fastctc._linear import methods
from fastctc.backends.base import COMPOSITES, KERNELS

GPU = torch.device("cuda", 0)

# The kinds of launch, as the tables name them.
OURS = "ours"
PRODUCT = "products"
OTHER = "other torch ops"
UPLOAD = "uploads"
KINDS = (OURS, PRODUCT, OTHER, UPLOAD)

_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "mv", "addmv", "addmv_"}
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_"}
_FREE |= {"_unsafe_view", "_local_scalar_dense", "set_"}
_OVERWRITING = {"copy_", "fill_", "zero_"}  # they do not read their first argument
_LARGE = 1 << 16  # elements
_STEERING = ("ctc_labels", "ctc_forward")  # the kernels whose results the host may index or read


class Access(NamedTuple):
    buffer: int  # a number that no other storage has had
    size: int  # in bytes; of our kernels, as requested
    distinct: int  # without repeats
    elements: int = 0  # these two are only of torch's ops
    contiguous: bool = True


@dataclass
class Event:
    kind: str
    name: str
    reads: list[Access] = field(default_factory=list)
    writes: list[Access] = field(default_factory=list)
    execution: Execution | None = None
    cubin: bytes = b""  # of a Triton kernel that was executed


@dataclass
class Recording:
    launches: list[Event] = field(default_factory=list)
    waits: list[str] = field(default_factory=list)
    peak_bytes: int = 0  # on the device, above those at the start


def _is_large(x: Tensor) -> bool:
    return x.numel() > _LARGE and (x.is_floating_point() or x.is_complex())


def _uncomputed(
    run: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]
) -> object:
    """Results of the right shapes and strides, with no values."""

    def like(device: str) -> Callable[[Tensor], Tensor]:
        new = torch.ops.aten.empty_strided
        return lambda x: new(x.shape, x.stride(), dtype=x.dtype, device=device)

    args, kwargs = tree_map_only(Tensor, like("meta"), (args, kwargs))
    kwargs.pop("device", None)
    return tree_map_only(Tensor, like("cpu"), run(*args, **kwargs))


def _short(name: str) -> str:
    """A C++ kernel's name, without its type, namespaces and parameters."""
    return re.sub(r"^void |(\w+|\(anonymous namespace\))::", "", name).rpartition("(")[0]


def _kind_of(name: str, on_device: list[bool]) -> str:
    """Of one of torch's ops, from its name and from where its arguments are."""
    if name in _PRODUCTS:
        return PRODUCT
    of_an_upload = [True, False] if name == "copy_" else [False]
    return UPLOAD if on_device == of_an_upload else OTHER


def _described(x: Tensor) -> str:
    return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"


class _Recorder(Watcher):
    def __init__(self) -> None:
        self.executes = False
        self.found = Recording()
        self._storages: weakref.WeakValueDictionary[int, UntypedStorage] = (
            weakref.WeakValueDictionary()
        )
        self._numbers = itertools.count()
        self._bytes_before = 0
        self._unplaced: list[tuple[Event, UntypedStorage]] = []

    def begin(self) -> Recording:
        self.found = Recording()
        self._unplaced = []
        self._bytes_before = self._device_bytes()
        return self.found

    def _buffers(self) -> dict[int, UntypedStorage]:
        return {
            number: storage
            for number, storage in self._storages.items()
            if is_gpu(place_of_storage(storage)) and storage.nbytes()
        }

    def _device_bytes(self) -> int:
        return sum(storage.nbytes() for storage in self._buffers().values())

    def _access(self, x: Tensor) -> Access:
        storage = x.untyped_storage()
        if (number := getattr(storage, "number", None)) is None:
            number = next(self._numbers)
            vars(storage)["number"] = number
            self._storages[number] = storage
        return Access(number, x.nbytes, x.nbytes, x.numel(), x.is_contiguous())

    def settle(self) -> None:
        """An op without a tensor on the device was a launch if its result has been put there."""
        for event, storage in self._unplaced:
            if is_gpu(place_of_storage(storage)):
                self.found.launches.append(event)
        self._unplaced = []

    def _add(self, event: Event) -> None:
        self.found.launches.append(event)
        in_use = self._device_bytes() - self._bytes_before
        self.found.peak_bytes = max(self.found.peak_bytes, in_use)

    def torch_op(
        self,
        op: OpOverload,
        run: Callable[..., object],
        args: Sequence[object],
        kwargs: dict[str, object],
    ) -> object:
        self.settle()
        name = op.overloadpacket.__name__
        given = tensors_in([*args, *(value for key, value in kwargs.items() if key != "out")])
        free = name in _FREE or torch.Tag.inplace_view in op.tags or op.is_view
        is_large = any(map(_is_large, [*given, *tensors_in(kwargs.get("out"))]))
        if free or self.executes or not is_large:
            out = run(*args, **kwargs)
        elif "out" in kwargs or name.endswith("_"):
            out = kwargs.get("out", args[0])
        else:
            out = _uncomputed(run, args, kwargs)
        results = tensors_in(out)
        read = given[1:] if name in _OVERWRITING else given
        reads = [self._access(x) for x in read]
        writes = [self._access(x) for x in results]
        is_empty = results and not any(x.numel() for x in results)
        if (free and name != "lift_fresh") or is_empty:
            return out
        on_device = [is_gpu(place_of(x)) for x in given]
        shapes = " ".join(map(_described, results))
        event = Event(_kind_of(name, on_device), f"{name} -> {shapes}", reads, writes)
        if any(on_device):
            self._add(event)
        elif results:
            self._unplaced.append((event, results[0].untyped_storage()))
        return out

    def host_wait(self, cause: str) -> None:
        self.found.waits.append(cause)

    def triton_launch(self, kernel: TritonKernel) -> None:
        event = self._add_ours(kernel.name)
        if not self.executes:
            return
        made = state.launch
        assert made is not None
        assert isinstance(made["arguments"], bytes)
        event.cubin = kernel.asm["cubin"]
        launch = Launch(
            kernel=read_kernel(event.cubin, kernel.name),
            grid=tuple(made["grid"]),
            block=tuple(made["block"]),
            shared_bytes=made["shared_bytes"],
            arguments=made["arguments"],
        )
        self._execute(event, launch)

    def cuda_launch(
        self,
        name: str,
        grid: tuple[int, ...],
        block: tuple[int, ...],
        shared_bytes: int,
        arguments: bytes,
    ) -> None:
        event = self._add_ours(_short(name))
        if self.executes:
            kernel = cuda_code.kernel_named(name)
            self._execute(event, Launch(kernel, grid, block, shared_bytes, arguments))

    def _add_ours(self, name: str) -> Event:
        self.settle()
        event = Event(OURS, name)
        self._add(event)
        return event

    def _execute(self, event: Event, launch: Launch) -> None:
        buffers = self._buffers()
        numbers = {storage.data_ptr(): number for number, storage in buffers.items()}
        sizes = {address: buffers[number].nbytes() for address, number in numbers.items()}

        def accesses(traffic: Traffic) -> list[Access]:
            return [
                Access(numbers[address], size, traffic.distinct(address))
                for address, size in traffic.requested.items()
            ]

        event.execution = execute(launch, sizes)
        event.reads = accesses(event.execution.loaded)
        event.writes = accesses(event.execution.stored)


def triton_caches() -> Iterator[tuple[str, dict[int, Any]]]:
    """Of each Triton kernel, its name and its caches by device."""
    for module in triton_modules():
        for member in vars(module).values():
            if hasattr(member, "device_caches") and member.__module__ == module.__name__:
                yield member.__name__, member.device_caches


def _start_triton_afresh(mode: str) -> None:
    from fastctc.kernels.common import launch

    state.triton = mode
    launch._variants.clear()
    for _, caches in triton_caches():
        caches.clear()


def _kernels_of(name: str, executes: bool) -> dict[str, Callable[..., object]]:
    """The backend's own, without the values that the simulation adds unless they are needed."""
    backend = backends.load(name)

    def own(kernel: str) -> Callable[..., object]:
        # The simulation wraps the methods on the instance, so the class still has the bare ones.
        method = inspect.getattr_static(type(backend), kernel)
        launches: Callable[..., object] = method.__get__(backend)

        def with_values(*args: object) -> object:
            out = launches(*args)
            enqueue(lambda: getattr(backends.load("cpu"), kernel)(*args))
            return out

        return with_values if kernel in _STEERING and not executes else launches

    return {kernel: own(kernel) for kernel in KERNELS + COMPOSITES if hasattr(backend, kernel)}


@contextlib.contextmanager
def recording(backend: str, executes: bool = False) -> Iterator[Recording]:
    """If it `executes`, our kernels' machine code is interpreted. If not, nothing large is
    computed, so that real shapes cost little, and results are meaningless."""
    _start_triton_afresh("compile" if executes else "specialise")
    with contextlib.ExitStack() as stack:
        stack.enter_context(fastctc.use_backend(backend))
        for name in {backend, "triton"}:  # which runs the primitives that CUDA C++ lacks
            kernels = _kernels_of(name, executes)
            stack.enter_context(mock.patch.dict(vars(backends.load(name)), kernels))
        stack.enter_context(mock.patch.object(_recorder, "executes", executes))
        if backend == "cuda":
            # The simulation's own module would hide the scratch from torch's mode.
            stack.enter_context(mock.patch("fastctc.backends.cuda._module", cuda_host.module))
            stack.enter_context(cuda_code.taking_launches(_recorder.cuda_launch))
        yield _recorder.begin()
        _recorder.settle()
    _recorder.begin()


@contextlib.contextmanager
def computing() -> Iterator[None]:
    """For torch's ops on large tensors, outside of a recording."""
    with mock.patch.object(_recorder, "executes", True):
        yield


# What happens once in a process is no part of a step.
backends.why_unavailable("triton", GPU)
methods.method_for(GPU, torch.bfloat16)
_recorder = _Recorder()
state.watcher = _recorder
