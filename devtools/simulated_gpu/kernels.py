"""Runs fastctc's two GPU backends on the simulated devices. Their own Python is not replaced."""

import contextlib
import functools
import hashlib
import importlib
import sys
import weakref

import torch
from torch._C import DispatchKey, DispatchKeySet

from devtools.simulated_gpu import driver
from devtools.simulated_gpu.runtime import current_stream
from devtools.simulated_gpu.state import IN_CAPTURE, enqueue, is_gpu, place_of, state, tensors_in


class _Idle:
    """What Triton gets in place of a kernel that it did not compile."""

    function = packed_metadata = None

    def __init__(self, name, key):
        self.name, self.loaded_on = name, state.current
        self.hash = hashlib.sha256(key.encode()).hexdigest()
        self.run = _checked(self._note, self)

    def _note(self, x, y, z, stream, function, metadata, details, enter, leave, *args):
        if x * y * z:
            state.launch = dict(kernel=self, grid=[x, y, z], stream=stream, arguments=_plain(args))

    def launch_metadata(self, *_):
        pass

    def __getitem__(self, grid):
        return lambda *args: self.run(*grid[:3], current_stream().cuda_stream, *[None] * 5, *args)


def _plain(value):
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return value.data_ptr() if isinstance(value, torch.Tensor) else value


def _checked(run, kernel):
    """A loaded kernel's last step, which both Triton's launcher and fastctc's shortcut end in."""
    name, loaded_on, weak = kernel.name, kernel.loaded_on, weakref.ref(kernel)

    def checked(x, y, z, stream, *args):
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
            state.watcher.triton_launch(weak())

    return checked


def _places(args):
    return {place_of(tensor) for tensor in tensors_in(args) if tensor.numel()} - {None}


def _on_one_device(primitive):
    @functools.wraps(primitive)
    def checked(*args):
        places = _places(args)
        if len(places) > 1 or not all(map(is_gpu, places)):
            raise RuntimeError(f"{primitive.__name__} was given memory of the devices {places}")
        return primitive(*args)

    return checked


def _with_values(primitive, on_cpu):
    """The C++ kernels fill in what Triton's launches would have."""

    def fill(results, args):
        for sink, source in zip(results, tensors_in(on_cpu(*args)), strict=True):
            sink.copy_(source)

    @functools.wraps(primitive)
    def both(*args):
        out = primitive(*args)
        results = [result.data for result in tensors_in(out)]  # the caller may resize its own
        enqueue(lambda: fill(results, args))
        return out

    return both


def _watch_the_launcher():
    from triton.compiler import CompiledKernel
    from triton.runtime.jit import JITFunction

    compile_, run = JITFunction._do_compile, CompiledKernel.run.fget

    def load(kernel, key, *args, **kwargs):
        if state.tape is not None:
            raise RuntimeError(f"Triton Error [CUDA]: {IN_CAPTURE} (loading {kernel})")
        if state.triton != "compile":
            idle = _Idle(kernel.__name__, key)
            return kernel.device_caches[state.current][0].setdefault(key, idle)
        compiled = compile_(kernel, key, *args, **kwargs)
        compiled.loaded_on = state.current
        return compiled

    def checked_run(compiled):
        launcher = run(compiled)
        if not vars(launcher).get("is_checked"):
            launcher.launch = _checked(launcher.launch, compiled)
            launcher.is_checked = True
        return launcher

    JITFunction._do_compile, CompiledKernel.run = load, property(checked_run)


def _watch_the_interpreter():
    import numpy
    from triton.runtime.interpreter import InterpretedFunction

    run = numpy.errstate(all="ignore")(InterpretedFunction.run)
    InterpretedFunction.run = lambda *args, **kwargs: enqueue(lambda: run(*args, **kwargs))


class _CudaModule:
    """`fastctc._cuda`, from the same sources but built for the host, when it is first used."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        from devtools import cuda_host

        member = getattr(cuda_host.module(), name)
        if name in ("probe", "forget_checks") or isinstance(member, type):
            return member

        def launch(device, stream, arguments):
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

    def __rand__(self, switched_on):
        alone = torch._C._len_torch_dispatch_stack() <= 1
        return switched_on & int(self) & ~(self._OF_MODES * alone)


def _shrink_the_checks(interpreted):
    """`fastctc check` would take hours here. So would the check on first use, if interpreted."""
    from fastctc._check import cases, report
    from fastctc._verify.trials import trial

    report.cases = lambda device, tiny: cases.cases(device, tiny=True)
    report._SECONDS_PER_CASE = 0
    if interpreted:
        trial.ELEMENTS, trial.MOST_ROWS = 1_000, 70
        trial.CONVOLVED_FRAMES, trial.LONG_FRAMES = 24, 0


def install():
    driver.stub()
    from fastctc._torch import watchers
    from fastctc.backends import cuda, load, triton
    from fastctc.backends.base import COMPOSITES, KERNELS

    with contextlib.suppress(ImportError):  # the interpreter needs no compiled module
        importlib.import_module("fastctc._cpu").why_no_cuda = ""
        sys.modules["fastctc._cuda"] = _CudaModule()
    watchers.WATCHING = _Watching(watchers.WATCHING)
    interpreted = state.triton == "interpret"
    _shrink_the_checks(interpreted)
    _watch_the_interpreter() if interpreted else _watch_the_launcher()
    for name in KERNELS + COMPOSITES:
        if not interpreted:
            both = _with_values(getattr(triton.backend, name), getattr(load("cpu"), name))
            setattr(triton.backend, name, both)
        for backend in (triton.backend, cuda.backend):
            if hasattr(backend, name):
                setattr(backend, name, _on_one_device(getattr(backend, name)))
