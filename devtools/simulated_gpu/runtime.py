"""`torch.cuda` for the simulated devices. All work is done by the time that a call returns."""

import contextlib
import functools
import itertools
import time
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from devtools.simulated_gpu import NAME
from devtools.simulated_gpu.override import override
from devtools.simulated_gpu.state import (
    COUNT,
    DeviceLike,
    Tape,
    place_named,
    state,
    suspended,
    wait,
)

_CUDA = 1  # in c10::DeviceType
_handles = itertools.count(0x1000, 0x10)


def _not_cuda(device: DeviceLike | None) -> ValueError:
    return ValueError(f"Expected a cuda device, but got: {device}")


def _index(device: DeviceLike | None) -> int:
    index = state.current if device is None else place_named(device)
    if index is None:
        raise _not_cuda(device)
    return index


def _set_device(device: DeviceLike) -> None:
    state.current = _index(device)


def _set_sync_debug_mode(mode: str | int) -> None:
    state.sync_debug_mode = mode


def _get_sync_debug_mode() -> str | int:
    return 0 if state.sync_debug_mode == "default" else state.sync_debug_mode


class Device:
    def __init__(self, device: DeviceLike | None) -> None:
        self.index = state.current if device == -1 else _index(device)
        if self.index < 0:
            raise _not_cuda(device)

    def __enter__(self) -> None:
        self.before = state.current
        state.current = self.index

    def __exit__(self, *_: object) -> None:
        state.current = self.before


class Event:
    def __init__(self, **_: object) -> None:
        self.time: float | None = None

    def record(self, stream: "Stream | None" = None) -> None:
        self.time = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        assert self.time is not None
        assert end.time is not None
        return 1e3 * (end.time - self.time)

    def wait(self, stream: "Stream | None" = None) -> None:
        pass

    def synchronize(self) -> None:
        wait("an event")


class Stream:
    def __init__(self, device: DeviceLike | None = None, **_: object) -> None:
        self.device = torch.device("cuda", _index(device))
        self.cuda_stream = next(_handles)
        self.stream_id = self.cuda_stream
        self.device_index = self.device.index
        self.device_type = _CUDA

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()

    def wait_stream(self, other: "Stream") -> None:
        pass

    def wait_event(self, event: Event) -> None:
        pass

    def synchronize(self) -> None:
        wait("a stream")


_streams = [Stream(index) for index in range(COUNT)]  # each device's current one


def current_stream(device: DeviceLike | None = None) -> Stream:
    return _streams[_index(device)]


@contextlib.contextmanager
def stream(chosen: Stream) -> Iterator[None]:
    index = chosen.device.index
    before = _streams[index]
    _streams[index] = chosen
    try:
        with Device(index):
            yield
    finally:
        _streams[index] = before


class Graph:
    tape: Tape

    def replay(self) -> None:
        with suspended(), torch.no_grad(), torch._C._DisableAutocast():
            for work in self.tape:
                work()


@contextlib.contextmanager
def _capture(graph: Graph, pool: object = None, **options: Any) -> Iterator[None]:
    """Unlike a real one, it also does the work."""
    with stream(options.get("stream") or Stream()):
        graph.tape = []
        state.tape = graph.tape
        try:
            yield
        finally:
            state.tape = None


def _autocast_the_cpu_too() -> None:
    """torch's own ops see CPU tensors."""
    enter = torch.autocast.__enter__
    leave = torch.autocast.__exit__

    def __enter__(self: torch.autocast) -> object:
        if self.device == "cuda":
            vars(self)["twin"] = enter(torch.autocast("cpu", self.fast_dtype, self._enabled))
        return enter(self)

    def __exit__(self: torch.autocast, *error: object) -> None:
        leave(self, *error)
        if self.device == "cuda":
            leave(vars(self)["twin"], *error)

    override(torch.autocast, __enter__=__enter__, __exit__=__exit__)


def _gloo_for_nccl() -> None:
    start = dist.init_process_group

    @functools.wraps(start)
    def init_process_group(
        backend: str | None = None, *args: Any, device_id: object = None, **kwargs: Any
    ) -> None:
        start("gloo", *args, **kwargs)

    override(dist, init_process_group=init_process_group)


def install() -> None:
    properties = SimpleNamespace(L2_cache_size=0, total_memory=0, major=9, minor=0, name=NAME)
    override(
        torch.cuda,
        is_available=lambda: True,
        _lazy_init=lambda: None,
        device_count=lambda: COUNT,
        current_device=lambda: state.current,
        set_device=_set_device,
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
        set_sync_debug_mode=_set_sync_debug_mode,
        get_sync_debug_mode=_get_sync_debug_mode,
        CUDAGraph=Graph,
        graph=_capture,
        graph_pool_handle=lambda: None,
        is_current_stream_capturing=lambda: state.tape is not None,
        # Memory is not simulated. The benchmarks divide by a peak.
        reset_peak_memory_stats=lambda: None,
        memory_allocated=lambda: 0,
        max_memory_allocated=lambda: 1,
    )
    override(
        torch._C,
        _cuda_getDevice=torch.cuda.current_device,
        _cuda_getCurrentRawStream=lambda index: current_stream(index).cuda_stream,
    )
    _autocast_the_cpu_too()
    _gloo_for_nccl()
