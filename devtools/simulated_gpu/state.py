"""What the simulated devices are doing, and which of them a tensor is on."""

import contextlib
import threading

import torch
from torch._C import _functorch
from torch.utils._python_dispatch import _disable_current_modes

COUNT = 2
HOST = -1
PLAIN = (torch.Tensor, torch.nn.Parameter)
IN_CAPTURE = "operation not permitted when stream is capturing"


class Watcher:
    """Is told of all that the devices do. benchmarks/counts puts its own in `state`."""

    def torch_op(self, op, run, args, kwargs):
        return run(*args, **kwargs)

    def triton_launch(self, kernel):
        """After it, so `state.launch` has the rest."""

    def host_wait(self, cause):
        pass


class _Thread(threading.local):
    on = True


class State:
    thread = _Thread()
    triton = None  # one of TRITON_MODES
    current = 0
    sync_debug_mode = "default"
    tape = None  # during a capture, the functions that a replay calls
    graphed = False  # whether torch.compile would capture the next of fastctc's inner ops
    launch = None  # the last one of a Triton kernel
    watcher = Watcher()

    @property
    def on(self):
        """False while this thread runs a kernel."""
        return self.thread.on


state = State()


def _storage_of(tensor):
    """torch.func's wrappers have none of their own, and nor have those of a vectorised Jacobian."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    if _functorch.is_legacy_batchedtensor(tensor):
        with _disable_current_modes():
            tensor = torch._remove_batch_dim(tensor, 1, 1, 0)
    return tensor.untyped_storage()


def place_of(tensor):
    """A device's index, or HOST. The storage has it, so that views and `.data` follow.

    It is None for a tensor that torch's C++ made from nothing, such as the zeros in a derivative.
    That would be beside whichever tensors it was made for, so it goes with any.
    """
    if "simulated_place" in getattr(tensor, "__dict__", ()):  # `patch`'s logits, without memory
        return tensor.simulated_place if state.on else None
    if type(tensor) not in PLAIN and type(tensor).__name__ != "Labels":
        inner = getattr(tensor, "_local_tensor", None)  # a DTensor's
        return None if inner is None else place_of(inner)
    if not state.on or tensor.layout != torch.strided:
        return None
    return getattr(_storage_of(tensor), "simulated_place", None)


def put(tensor, place):
    if type(tensor) in PLAIN and tensor.layout == torch.strided and not tensor.is_meta:
        _storage_of(tensor).simulated_place = place
    return tensor


def is_gpu(place):
    return place is not None and place != HOST


def place_named(device):
    """None for a device that is not simulated, such as meta."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return HOST if device.type == "cpu" else None
    if device.index is not None and device.index >= COUNT:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return state.current if device.index is None else device.index


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    return [t for v in value for t in tensors_in(v)] if isinstance(value, (tuple, list)) else []


def wait(cause):
    """The host waits for a device."""
    state.watcher.host_wait(cause)
    if state.tape is not None:
        raise RuntimeError(f"CUDA error: {IN_CAPTURE} ({cause})")
    if state.sync_debug_mode == "error":
        raise RuntimeError(f"called a synchronizing CUDA operation ({cause})")


def transfer(source, sink, non_blocking):
    if is_gpu(source) != is_gpu(sink) and (state.tape is not None or not non_blocking):
        wait("a copy between the host and a device")


@contextlib.contextmanager
def suspended():
    """Every tensor is again the CPU tensor that it really is."""
    before, state.thread.on = state.on, False
    try:
        with _disable_current_modes():
            yield
    finally:
        state.thread.on = before


def enqueue(work):
    """A kernel, which runs at once and again in each replay."""
    if state.tape is not None:
        state.tape.append(work)
    with suspended():
        return work()
