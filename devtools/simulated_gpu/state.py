"""What the simulated devices are doing, and which of them a tensor is on."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypedDict, TypeVar

import torch
from torch import Tensor
from torch._C import _functorch
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

Result = TypeVar("Result")
Place: TypeAlias = int | None  # a device's index, HOST, or None; see `place_of`
DeviceLike: TypeAlias = torch.device | str | int
Tape: TypeAlias = list[Callable[[], object]]  # what a replay of a CUDA graph calls
TritonKernel: TypeAlias = Any  # a compiled one, or what stands in for that

COUNT = 2
HOST = -1
PLAIN = (Tensor, torch.nn.Parameter)
IN_CAPTURE = "operation not permitted when stream is capturing"


class TritonLaunch(TypedDict, total=False):
    """A kernel that was not compiled has no block, shared bytes or attributes."""

    kernel: object
    grid: list[int]
    block: list[int]
    shared_bytes: int
    stream: int
    attributes: int
    arguments: object  # packed into bytes, if the kernel was compiled


class Watcher:
    """Is told of all that the devices do. devtools/recorder.py puts its own in `state`."""

    def torch_op(
        self,
        op: OpOverload,
        run: Callable[..., object],
        args: Sequence[object],
        kwargs: dict[str, object],
    ) -> object:
        return run(*args, **kwargs)

    def triton_launch(self, kernel: TritonKernel) -> None:
        """Is called after the launch, so `state.launch` has the rest."""

    def host_wait(self, cause: str) -> None:
        pass


class _Thread(threading.local):
    on = True


class State:
    thread = _Thread()
    triton: str | None = None  # one of TRITON_MODES
    current = 0
    sync_debug_mode: str | int = "default"
    tape: Tape | None = None  # only during a capture
    graphed = False  # whether torch.compile would capture the next of fastctc's inner ops
    launch: TritonLaunch | None = None  # the latest
    watcher = Watcher()

    @property
    def on(self) -> bool:
        """False while this thread runs a kernel."""
        return self.thread.on


state = State()


def _storage_of(tensor: Tensor) -> torch.UntypedStorage:
    """torch.func's wrappers have none of their own, and nor have those of a vectorised Jacobian."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    if _functorch.is_legacy_batchedtensor(tensor):
        with _disable_current_modes():
            tensor = torch._remove_batch_dim(tensor, 1, 1, 0)
    return tensor.untyped_storage()


def place_of(tensor: Tensor) -> Place:
    """A device's index, or HOST. The storage has it, so that views and `.data` follow.

    It is None for a tensor that torch's C++ made from nothing, such as the zeros in a derivative.
    That would be beside whichever tensors it was made for, so it goes with any.
    """
    if "simulated_place" in getattr(tensor, "__dict__", ()):  # `patch`'s logits, without memory
        place: Place = vars(tensor)["simulated_place"]
        return place if state.on else None
    # The labels that `patch` marks are a subclass, but have a storage as plain tensors do.
    if type(tensor) not in PLAIN and type(tensor).__name__ != "Labels":
        inner = getattr(tensor, "_local_tensor", None)  # a DTensor's
        return None if inner is None else place_of(inner)
    if not state.on or tensor.layout != torch.strided:
        return None
    return place_of_storage(_storage_of(tensor))


def place_of_storage(storage: torch.UntypedStorage) -> Place:
    return getattr(storage, "simulated_place", None)


def put(tensor: Tensor, place: Place) -> Tensor:
    if type(tensor) in PLAIN and tensor.layout == torch.strided and not tensor.is_meta:
        vars(_storage_of(tensor))["simulated_place"] = place
    return tensor


def is_gpu(place: Place) -> bool:
    return place is not None and place != HOST


def place_named(device: DeviceLike) -> Place:
    """None for a device that is not simulated, such as meta."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return HOST if device.type == "cpu" else None
    if device.index is not None and device.index >= COUNT:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return state.current if device.index is None else device.index


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, (tuple, list)):
        return [tensor for part in value for tensor in tensors_in(part)]
    return []


def wait(cause: str) -> None:
    """The host waits for a device."""
    state.watcher.host_wait(cause)
    if state.tape is not None:
        raise RuntimeError(f"CUDA error: {IN_CAPTURE} ({cause})")
    if state.sync_debug_mode == "error":
        raise RuntimeError(f"called a synchronizing CUDA operation ({cause})")


def transfer(source: Place, sink: Place, non_blocking: bool) -> None:
    if is_gpu(source) != is_gpu(sink) and (state.tape is not None or not non_blocking):
        wait("a copy between the host and a device")


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Every tensor is again the CPU tensor that it really is."""
    before = state.on
    state.thread.on = False
    try:
        with _disable_current_modes():
            yield
    finally:
        state.thread.on = before


def enqueue(work: Callable[[], Result]) -> Result:
    """A kernel, which runs at once and again in each replay."""
    if state.tape is not None:
        state.tape.append(work)
    with suspended():
        return work()
