"""Runs fastctc's two GPU backends on the simulated devices. Their own Python is not replaced."""

import contextlib
import functools
import hashlib
import importlib
import sys
import weakref
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

from devtools.simulated_gpu import driver
from devtools.simulated_gpu.override import override
from devtools.simulated_gpu.runtime import current_stream
from devtools.simulated_gpu.state import (
    IN_CAPTURE,
    Place,
    TritonKernel,
    TritonLaunch,
    enqueue,
    is_gpu,
    place_of,
    state,
    tensors_in,
)

_Primitive: TypeAlias = Callable[..., object]  # a backend's method
# Between the stream and a kernel's own arguments, Triton passes its function, two kinds of
# metadata, and two hooks.
_TRITONS_ARGUMENTS = 5


class _Idle:
    """What Triton gets in place of a kernel that it did not compile."""

    function = None
    packed_metadata = None

    def __init__(self, name: str, key: str) -> None:
        self.name = name
        self.loaded_on = state.current
        self.hash = hashlib.sha256(key.encode()).hexdigest()
        self.run = _checked(self._note, self)

    def _note(self, x: int, y: int, z: int, stream: int, *args: object) -> None:
        if x * y * z:
            own = _with_addresses(args[_TRITONS_ARGUMENTS:])
            state.launch = TritonLaunch(kernel=self, grid=[x, y, z], stream=stream, arguments=own)

    def launch_metadata(self, *_: object) -> None:
        pass

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        def launch(*args: object) -> None:
            unused = [None] * _TRITONS_ARGUMENTS
            self.run(*grid[:3], current_stream().cuda_stream, *unused, *args)

        return launch


def _with_addresses(value: object) -> object:
    """Each tensor is replaced by its address."""
    if isinstance(value, tuple):
        return tuple(map(_with_addresses, value))
    return value.data_ptr() if isinstance(value, Tensor) else value


def _checked(run: Callable[..., None], kernel: TritonKernel) -> Callable[..., None]:
    """A loaded kernel's last step, which both Triton's launcher and fastctc's shortcut end in."""
    name = kernel.name
    loaded_on = kernel.loaded_on
    weak_kernel = weakref.ref(kernel)

    def checked(x: int, y: int, z: int, stream: int, *args: object) -> None:
        if loaded_on != state.current:
            raise RuntimeError(f"{name} starts on cuda:{state.current}, where it is not loaded")
        if _places(args) - {state.current}:
            raise RuntimeError(f"{name} starts on cuda:{state.current}, away from its memory")
        if stream != current_stream().cuda_stream:
            raise RuntimeError(f"{name} does not start on the current stream")
        launches = driver.stub().launches
        run(x, y, z, stream, *args)
        if driver.stub().launches > launches:
            state.launch = driver.stub().last_launch()
            assert state.launch["stream"] == stream
        if x * y * z:
            state.watcher.triton_launch(weak_kernel())

    return checked


def _places(args: Sequence[object]) -> set[Place]:
    return {place_of(tensor) for tensor in tensors_in(args) if tensor.numel()} - {None}


def _on_one_device(primitive: _Primitive) -> _Primitive:
    @functools.wraps(primitive)
    def checked(*args: object) -> object:
        places = _places(args)
        if len(places) > 1 or not all(map(is_gpu, places)):
            raise RuntimeError(f"{primitive.__name__} was given memory of the devices {places}")
        return primitive(*args)

    return checked


def _with_values(primitive: _Primitive, on_cpu: _Primitive) -> _Primitive:
    """The C++ kernels fill in what Triton's launches would have."""

    def fill(results: Sequence[Tensor], args: Sequence[object]) -> None:
        for sink, source in zip(results, tensors_in(on_cpu(*args)), strict=True):
            sink.copy_(source)

    @functools.wraps(primitive)
    def both(*args: object) -> object:
        out = primitive(*args)
        results = [result.data for result in tensors_in(out)]  # the caller may resize its own
        enqueue(lambda: fill(results, args))
        return out

    return both


def _watch_the_launcher() -> None:
    from triton.compiler import CompiledKernel
    from triton.runtime.jit import JITFunction

    real_compile = JITFunction._do_compile
    real_run = CompiledKernel.run.fget

    def load(kernel: JITFunction, key: str, *args: object, **kwargs: object) -> TritonKernel:
        if state.tape is not None:
            raise RuntimeError(f"Triton Error [CUDA]: {IN_CAPTURE} (loading {kernel})")
        if state.triton != "compile":
            idle = _Idle(kernel.__name__, key)
            return kernel.device_caches[state.current][0].setdefault(key, idle)
        compiled = real_compile(kernel, key, *args, **kwargs)
        compiled.loaded_on = state.current
        return compiled

    def checked_run(compiled: CompiledKernel) -> object:
        launcher = real_run(compiled)
        if not vars(launcher).get("is_checked"):
            launcher.launch = _checked(launcher.launch, compiled)
            launcher.is_checked = True
        return launcher

    override(JITFunction, _do_compile=load)
    override(CompiledKernel, run=property(checked_run))


def _watch_the_interpreter() -> None:
    import numpy
    from triton.runtime.interpreter import InterpretedFunction

    run = numpy.errstate(all="ignore")(InterpretedFunction.run)

    def enqueued(*args: object, **kwargs: object) -> object:
        return enqueue(lambda: run(*args, **kwargs))

    override(InterpretedFunction, run=enqueued)


class _CudaModule:
    """`fastctc._cuda`, from the same sources but built for the host, when it is first used."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        from devtools import cuda_host

        member = getattr(cuda_host.module(), name)
        if name in ("probe", "forget_checks") or isinstance(member, type):
            return member

        def launch(device: int, stream: int, arguments: object) -> object:
            assert (device, stream) == (state.current, current_stream().cuda_stream)
            if state.tape is None:
                return enqueue(lambda: member(device, stream, arguments))
            with cuda_host.refusing_to_load(cuda_host.CAPTURE_UNSUPPORTED):
                return enqueue(lambda: member(device, stream, arguments))

        return launch


class _Watching(int):
    """`watchers.WATCHING`. The simulation is itself a dispatch mode, but a GPU is none. So unless
    there is another, the ops must take their eager path."""

    _OF_MODES = DispatchKeySet(DispatchKey.Python).add(DispatchKey.PythonTLSSnapshot).raw_repr()

    def __rand__(self, switched_on: int) -> int:
        watching = switched_on & int(self)
        is_only_mode = torch._C._len_torch_dispatch_stack() <= 1
        return watching & ~self._OF_MODES if is_only_mode else watching


def _shrink_the_checks(interpreted: bool) -> None:
    """`fastctc check` would take hours here. So would the check on first use, if interpreted."""
    from fastctc._check import cases, report
    from fastctc._verify.trials import trial

    override(report, cases=lambda device, tiny: cases.cases(device, tiny=True))
    report._SECONDS_PER_CASE = 0
    if interpreted:
        override(trial, ELEMENTS=1_000, MOST_ROWS=70, CONVOLVED_FRAMES=24, LONG_FRAMES=0)


def install() -> None:
    driver.stub()
    from fastctc._torch import watchers
    from fastctc.backends import cuda, load, triton
    from fastctc.backends.base import COMPOSITES, KERNELS

    with contextlib.suppress(ImportError):  # the interpreter needs no compiled module
        override(importlib.import_module("fastctc._cpu"), why_no_cuda="")
        sys.modules["fastctc._cuda"] = cast(ModuleType, _CudaModule())
    watchers.WATCHING = _Watching(watchers.WATCHING)
    interpreted = state.triton == "interpret"
    _shrink_the_checks(interpreted)
    if interpreted:
        _watch_the_interpreter()
    else:
        _watch_the_launcher()
    for name in KERNELS + COMPOSITES:
        if not interpreted:
            both = _with_values(getattr(triton.backend, name), getattr(load("cpu"), name))
            setattr(triton.backend, name, both)
        for backend in (triton.backend, cuda.backend):
            if hasattr(backend, name):
                setattr(backend, name, _on_one_device(getattr(backend, name)))
