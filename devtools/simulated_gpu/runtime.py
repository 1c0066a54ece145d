"""`torch.cuda` for the simulated devices. All work is done by the time that a call returns."""

import contextlib
import functools
import itertools
import time
from types import SimpleNamespace

import torch
import torch.distributed as dist

from devtools.simulated_gpu import NAME
from devtools.simulated_gpu.state import COUNT, place_named, state, suspended, wait

_CUDA = 1  # in c10::DeviceType
_handles = itertools.count(0x1000, 0x10)


def _index(device):
    return state.current if device is None else place_named(device)


class Device:
    def __init__(self, device):
        self.index = state.current if device == -1 else _index(device)
        if self.index is None or self.index < 0:
            raise ValueError(f"Expected a cuda device, but got: {device}")

    def __enter__(self):
        self.before, state.current = state.current, self.index

    def __exit__(self, *_):
        state.current = self.before


class Event:
    def __init__(self, **_):
        self.time = None

    def record(self, stream=None):
        self.time = time.perf_counter()

    def elapsed_time(self, end):
        return 1e3 * (end.time - self.time)

    def wait(self, stream=None):
        pass

    def synchronize(self):
        wait("an event")


class Stream:
    def __init__(self, device=None, **_):
        self.device = torch.device("cuda", _index(device))
        self.cuda_stream = next(_handles)
        self.stream_id = self.cuda_stream
        self.device_index = self.device.index
        self.device_type = _CUDA

    def record_event(self, event=None):
        return event or Event()

    def wait_stream(self, other):
        pass

    wait_event = wait_stream

    def synchronize(self):
        wait("a stream")


_streams = [Stream(index) for index in range(COUNT)]


def current_stream(device=None):
    return _streams[_index(device)]


@contextlib.contextmanager
def stream(chosen):
    index = chosen.device.index
    before, _streams[index] = _streams[index], chosen
    try:
        with Device(index):
            yield
    finally:
        _streams[index] = before


class Graph:
    def replay(self):
        with suspended(), torch.no_grad(), torch._C._DisableAutocast():
            for work in self.tape:
                work()


@contextlib.contextmanager
def _capture(graph, pool=None, **options):
    """Unlike a real one, it also does the work."""
    with stream(options.get("stream") or Stream()):
        state.tape = graph.tape = []
        try:
            yield
        finally:
            state.tape = None


def _autocast_the_cpu_too():
    """torch's own ops see CPU tensors."""
    enter, leave = torch.autocast.__enter__, torch.autocast.__exit__

    def __enter__(self):
        if self.device == "cuda":
            self.twin = enter(torch.autocast("cpu", self.fast_dtype, self._enabled))
        return enter(self)

    def __exit__(self, *error):
        leave(self, *error)
        if self.device == "cuda":
            leave(self.twin, *error)

    torch.autocast.__enter__, torch.autocast.__exit__ = __enter__, __exit__


def _gloo_for_nccl():
    start = dist.init_process_group

    @functools.wraps(start)
    def init_process_group(backend=None, *args, device_id=None, **kwargs):
        return start("gloo", *args, **kwargs)

    dist.init_process_group = init_process_group


def install():
    properties = SimpleNamespace(L2_cache_size=0, total_memory=0, major=9, minor=0, name=NAME)
    vars(torch.cuda).update(
        is_available=lambda: True,
        _lazy_init=lambda: None,
        device_count=lambda: COUNT,
        current_device=lambda: state.current,
        set_device=lambda device: setattr(state, "current", _index(device)),
        device=Device,
        get_device_name=lambda device=None: NAME,
        get_device_capability=lambda device=None: (properties.major, properties.minor),
        get_device_properties=lambda device=None: properties,
        is_bf16_supported=lambda **_: True,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda new, device=None: torch.set_rng_state(new),
        Event=Event,
        Stream=Stream,
        current_stream=current_stream,
        stream=stream,
        synchronize=lambda device=None: wait("synchronize"),
        set_sync_debug_mode=lambda mode: setattr(state, "sync_debug_mode", mode),
        get_sync_debug_mode=lambda: (state.sync_debug_mode != "default") and state.sync_debug_mode,
        CUDAGraph=Graph,
        graph=_capture,
        graph_pool_handle=lambda: None,
        is_current_stream_capturing=lambda: state.tape is not None,
        # Memory is not simulated. The benchmarks divide by a peak.
        reset_peak_memory_stats=lambda: None,
        memory_allocated=lambda: 0,
        max_memory_allocated=lambda: 1,
    )
    torch._C._cuda_getDevice = torch.cuda.current_device
    torch._C._cuda_getCurrentRawStream = lambda index: current_stream(index).cuda_stream
    _autocast_the_cpu_too()
    _gloo_for_nccl()
