"""Runs fastctc's two GPU backends on the simulated devices. Their own Python is not replaced."""

import functools
import sys

from simulated_gpu import driver
from simulated_gpu.runtime import current_stream
from simulated_gpu.state import IN_CAPTURE, enqueue, is_gpu, place_of, state, tensors_in


class _Idle:
    """What Triton gets in place of a kernel that it did not compile."""

    function = packed_metadata = None

    def run(self, *_):
        pass

    launch_metadata = __getitem__ = run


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

    @functools.wraps(primitive)
    def both(*args):
        out = primitive(*args)

        def compute():
            values = on_cpu(*args)
            if isinstance(out, tuple):  # `ctc_columns`, whose other planes are the backend's own
                for ours, theirs in zip(out[0], values[0], strict=True):
                    (ours[:, :1] if ours.dim() == 3 else ours).copy_(theirs)

        enqueue(compute)
        return out

    return both


def _watch_the_launcher():
    from triton.runtime.jit import JITFunction

    run, compile_ = JITFunction.run, JITFunction._do_compile

    def launch(kernel, *args, **kwargs):
        if _places(args) - {state.current}:
            raise RuntimeError(f"{kernel} starts on cuda:{state.current}, away from its memory")
        launches = driver.stub().launches
        compiled = run(kernel, *args, **kwargs)
        if driver.stub().launches > launches:
            assert driver.stub().stream == current_stream().cuda_stream
        return compiled

    def load(kernel, key, *args, **kwargs):
        if state.tape is not None:
            raise RuntimeError(f"Triton Error [CUDA]: {IN_CAPTURE} (loading {kernel})")
        if state.triton == "compile":
            return compile_(kernel, key, *args, **kwargs)
        return kernel.device_caches[state.current][0].setdefault(key, _Idle())

    JITFunction.run, JITFunction._do_compile = launch, load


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
        import cuda_host

        member = getattr(cuda_host.module(), name)
        if name == "probe" or isinstance(member, type):
            return member

        def launch(queue, *args):
            assert queue == (state.current, current_stream().cuda_stream)
            if state.tape is None:
                return enqueue(lambda: member(queue, *args))
            with cuda_host.refusing_to_load(cuda_host.CAPTURE_UNSUPPORTED):
                return enqueue(lambda: member(queue, *args))

        return launch


def install():
    driver.stub()
    from fastctc import _check, _cpu, _trials
    from fastctc.backends import cpu, cuda, triton
    from fastctc.backends.interface import Backend

    _cpu.why_no_cuda, sys.modules["fastctc._cuda"] = "", _CudaModule()
    _check.trials = lambda device, small: _trials.trials(device, small=True)
    _check._SECONDS_PER_TRIAL = 0
    interpreted = state.triton == "interpret"
    _watch_the_interpreter() if interpreted else _watch_the_launcher()
    for name in (name for name in dir(Backend) if not name.startswith("_")):
        if not interpreted:
            setattr(triton, name, _with_values(getattr(triton, name), getattr(cpu, name)))
        for backend in (triton, cuda):
            setattr(backend, name, _on_one_device(getattr(backend, name)))
