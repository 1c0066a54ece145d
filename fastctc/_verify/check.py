"""Runs a primitive's small problems on a GPU backend, beside the reference on the host."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastctc._core.devices import is_out_of_memory
from fastctc._verify import gate, passes
from fastctc._verify.gate import Launch
from fastctc._verify.miniature import Miniature, copy_to
from fastctc._verify.trials import TRIALS, Trial
from fastctc.backends import reference
from fastctc.backends.base import Backend, KernelError

# For float32 arithmetic. An error is relative to the element's size plus that of a typical one.
_TOLERANCE = 2e-4
_NOTHING = 1e-12  # what float64 leaves of a result that is zero
THREAD = "fastctc's check"
_lock = threading.Lock()


class Call(NamedTuple):
    """A call of a backend's primitive."""

    op: str  # the public function that makes it
    backend: Backend
    primitive: str
    arguments: tuple[Any, ...]


def check(call: Call, launch: Launch) -> bool:
    """Admits `launch`, which the call is waiting for, or raises `KernelError`. It returns False,
    with nothing decided, if memory runs out."""
    stream = torch.cuda.current_stream(launch.device)
    with _lock:
        if launch in gate.admitted:  # by another thread
            return True
        try:
            passed = _in_a_new_thread(lambda: _passing_launches(call, launch, stream))
        except (MemoryError, RuntimeError) as error:
            if is_out_of_memory(error):
                return False
            raise
        for checked in passed:
            gate.trust(checked)
            passes.store(checked.device, checked.backend, checked.variant)
        is_missed = launch not in gate.admitted
        gate.admitted.add(launch)
    if is_missed and launch.has_work:
        warnings.warn(
            f"fastctc.{call.op} needs a variant of a kernel that no small problem takes, so it has "
            f"checked only a similar one ({launch.variant})",
            RuntimeWarning,
            stacklevel=1,
        )
    return True


def _in_a_new_thread(work: Callable[[], set[Launch]]) -> set[Launch]:
    """torch keeps autocast, saved-tensor hooks, modes and tracers for each thread. So a new thread
    has none of the caller's, and none of them can notice it."""
    outcome: Future[set[Launch]] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name=THREAD)
    thread.start()
    thread.join()
    return outcome.result()


def _passing_launches(call: Call, wanted: Launch, stream: torch.cuda.Stream) -> set[Launch]:
    """The launches that the trials have shown to be right. Sizes that take many code paths come
    first. If they miss the `wanted` variant, sizes nearer to the call's own follow."""
    with torch.cuda.stream(stream), torch.no_grad(), _free_to_wait(), gate.opened() as launches:
        for faithful in (False, True):
            for trial in TRIALS[call.primitive](Miniature(faithful), *call.arguments):
                _run(trial, call, wanted)
            if wanted._replace(has_work=True) in launches:
                break
    return {launch for launch in launches if launch.has_work}


@contextlib.contextmanager
def _free_to_wait() -> Iterator[None]:
    """A user may have asked torch for an error whenever the host waits for a GPU."""
    mode = torch.cuda.get_sync_debug_mode()
    if mode:
        torch.cuda.set_sync_debug_mode("default")
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


def _run(trial: Trial, call: Call, launch: Launch) -> None:
    def results_on(backend: Backend, device: torch.device) -> list[Tensor]:
        arguments = copy_to(device, trial.arguments)
        returned = getattr(backend, call.primitive)(*arguments)
        results = trial.results(*arguments, returned)
        return [result.cpu() for result in results if result is not None]

    gpu = torch.device("cuda", launch.device)
    first = results_on(call.backend, gpu)
    if not all(map(_have_equal_bits, first, results_on(call.backend, gpu))):
        raise _wrong(call, launch, "differs from one run to the next")
    exact = results_on(reference.backend, torch.device("cpu"))
    for index, (found, right) in enumerate(zip(first, exact, strict=True)):
        if count := _count_errors(found, right):
            raise _wrong(call, launch, f"has {count} of {right.numel()} wrong in result {index}")


def _have_equal_bits(first: Tensor, second: Tensor) -> bool:
    dense = (x.clone(memory_format=torch.contiguous_format) for x in (first, second))
    return torch.equal(*(x.flatten().view(torch.uint8) for x in dense))


def _count_errors(found: Tensor, right: Tensor) -> int:
    if found.shape != right.shape:
        return right.numel()
    if not right.is_floating_point():
        return int((found != right).sum())
    rounding = torch.finfo(right.dtype)
    typical = float(right.float().nan_to_num(posinf=0, neginf=0).abs().mean())
    typical = typical if typical > _NOTHING else 1.0
    relative = _TOLERANCE + 2 * rounding.eps
    absolute = _TOLERANCE * typical + 2 * rounding.eps * rounding.smallest_normal
    return int((~torch.isclose(found.float(), right.float(), relative, absolute)).sum())


def _wrong(call: Call, launch: Launch, fault: str) -> KernelError:
    return KernelError(
        f"a {launch.backend} kernel of fastctc.{call.op} failed its check, and none of its results "
        f"were used: {call.primitive} {fault}, with {launch.variant} on "
        f"{passes.setup(launch.device)}. Please report this message to fastctc's maintainers, with "
        "the output of `fastctc check`"
    )
