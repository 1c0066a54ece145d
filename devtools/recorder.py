"""Records what a step asks of the simulated GPU: launches, host waits and memory."""

import contextlib
import itertools
import re
import sys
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
from devtools.simulated_gpu.state import Watcher, enqueue, is_gpu, place_of, state, tensors_in
from fastctc import backends
from fastctc._linear import methods
from fastctc.backends.base import COMPOSITES, KERNELS

GPU = torch.device("cuda", 0)
OURS, PRODUCT, OTHER, UPLOAD = KINDS = "ours", "products", "other torch ops", "uploads"
_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "mv", "addmv", "addmv_"}
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_"}
_FREE |= {"_unsafe_view", "_local_scalar_dense", "set_"}
_OVERWRITING = {"copy_", "fill_", "zero_"}
_LARGE = 1 << 16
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
    def like(device: str) -> Callable[[Tensor], Tensor]:
        new = torch.ops.aten.empty_strided
        return lambda x: new(x.shape, x.stride(), dtype=x.dtype, device=device)

    args, kwargs = tree_map_only(Tensor, like("meta"), (args, kwargs))
    kwargs.pop("device", None)
    return tree_map_only(Tensor, like("cpu"), run(*args, **kwargs))


def _short(name: str) -> str:
    return re.sub(r"^void |(\w+|\(anonymous namespace\))::", "", name).rpartition("(")[0]


class _Recorder(Watcher):
    def __init__(self) -> None:
        self.executes, self.found = False, Recording()
        self._storages: weakref.WeakValueDictionary[int, UntypedStorage] = (
            weakref.WeakValueDictionary()
        )
        self._numbers, self._bytes_before = itertools.count(), 0
        self._unplaced: list[tuple[Event, UntypedStorage]] = []

    def begin(self) -> Recording:
        self.found, self._unplaced = Recording(), []
        self._bytes_before = self._device_bytes()
        return self.found

    def _buffers(self) -> dict[int, UntypedStorage]:
        return {
            number: storage
            for number, storage in self._storages.items()
            if is_gpu(getattr(storage, "simulated_place", None)) and storage.nbytes()
        }

    def _device_bytes(self) -> int:
        return sum(storage.nbytes() for storage in self._buffers().values())

    def _access(self, x: Tensor) -> Access:
        storage = x.untyped_storage()
        if (number := getattr(storage, "number", None)) is None:
            number = vars(storage)["number"] = next(self._numbers)
            self._storages[number] = storage
        return Access(number, x.nbytes, x.nbytes, x.numel(), x.is_contiguous())

    def settle(self) -> None:
        """An op without a tensor on the device was a launch if its result has been put there."""
        for event, storage in self._unplaced:
            if is_gpu(getattr(storage, "simulated_place", None)):
                self.found.launches.append(event)
        self._unplaced = []

    def _add(self, event: Event) -> None:
        self.found.launches.append(event)
        self.found.peak_bytes = max(
            self.found.peak_bytes, self._device_bytes() - self._bytes_before
        )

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
        if (
            free
            or self.executes
            or not any(map(_is_large, [*given, *tensors_in(kwargs.get("out"))]))
        ):
            out = run(*args, **kwargs)
        elif "out" in kwargs or name.endswith("_"):
            out = kwargs.get("out", args[0])
        else:
            out = _uncomputed(run, args, kwargs)
        results = tensors_in(out)
        reads = [self._access(x) for x in given[name in _OVERWRITING :]]
        writes = [self._access(x) for x in results]
        if (free and name != "lift_fresh") or (results and not any(x.numel() for x in results)):
            return out
        on_device = [is_gpu(place_of(x)) for x in given]
        uploads = on_device == ([True, False] if name == "copy_" else [False])
        kind = PRODUCT if name in _PRODUCTS else UPLOAD if uploads else OTHER
        shapes = " ".join(f"{str(x.dtype)[6:]}{list(x.shape)}" for x in results)
        event = Event(kind, f"{name} -> {shapes}", reads, writes)
        if any(on_device):
            self._add(event)
        elif results:
            self._unplaced.append((event, results[0].untyped_storage()))
        return out

    def host_wait(self, cause: str) -> None:
        self.found.waits.append(cause)

    def triton_launch(self, kernel: Any) -> None:
        def launch() -> Launch:
            code, made = read_kernel(kernel.asm["cubin"], kernel.name), vars(state)["launch"]
            return Launch(code, *(made[k] for k in ("grid", "block", "shared_bytes", "arguments")))

        self._launched(kernel.name, launch)
        if self.executes:
            self.found.launches[-1].cubin = kernel.asm["cubin"]

    def cuda_launch(self, name: str, *rest: Any) -> None:
        self._launched(_short(name), lambda: Launch(cuda_code.kernel_named(name), *rest))

    def _launched(self, name: str, launch: Callable[[], Launch]) -> None:
        self.settle()
        self._add(event := Event(OURS, name))
        if self.executes:
            buffers = self._buffers()
            numbers = {storage.data_ptr(): number for number, storage in buffers.items()}
            sizes = {at: buffers[number].nbytes() for at, number in numbers.items()}
            event.execution = done = execute(launch(), sizes)
            event.reads, event.writes = (
                [
                    Access(numbers[at], n, traffic.distinct(at))
                    for at, n in traffic.requested.items()
                ]
                for traffic in (done.loaded, done.stored)
            )


def triton_caches() -> Iterator[tuple[str, dict[int, Any]]]:
    """Of each Triton kernel, its name and its caches by device."""
    for name, module in list(sys.modules.items()):
        for member in vars(module).values() if name.startswith("fastctc.kernels.") else ():
            if hasattr(member, "device_caches") and member.__module__ == name:
                yield member.__name__, member.device_caches


def _start_triton_afresh(mode: str) -> None:
    from fastctc.kernels.common import launch

    vars(state)["triton"] = mode
    launch._variants.clear()
    for _, caches in triton_caches():
        caches.clear()


def _kernels_of(name: str, executes: bool) -> dict[str, Callable[..., object]]:
    """The backend's own, without the values that the simulation adds unless they are needed."""
    backend = backends.load(name)

    def own(kernel: str) -> Callable[..., object]:
        function = next(vars(c)[kernel] for c in type(backend).__mro__ if kernel in vars(c))
        launches = function.__get__(backend)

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
        kernels = _kernels_of(backend, executes)
        stack.enter_context(mock.patch.dict(vars(backends.load(backend)), kernels))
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
state.watcher = _recorder = _Recorder()
