"""Runs a primitive's small problems on a GPU backend, beside the reference on the host."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from fastctc._torch.devices import is_out_of_memory
from fastctc._verify import gate, passes
from fastctc._verify.gate import KernelError, Variant
from fastctc._verify.miniature import HOST, Miniature, copy_to
from fastctc._verify.trials import TRIALS, Trial

_Result = TypeVar("_Result")
# For float32 arithmetic. An error is relative to the element's size plus that of a typical one.
_TOLERANCE = 2e-4
_NOTHING = 1e-12  # what float64 leaves of a result that is zero
THREAD = "fastctc's check"
_lock = threading.Lock()


class Call(NamedTuple):
    """A call of a backend's primitive."""

    op: str  # the public function that makes it
    primitive: str
    function: Callable[..., object]  # the primitive on the backend that is checked
    reference: Callable[..., object]  # the same primitive in plain PyTorch
    arguments: tuple[object, ...]


def check(call: Call, variant: Variant, has_work: bool) -> bool:
    """Lets the `variant` that the call is waiting for through the gate, or raises `KernelError`. It
    returns False, with nothing decided, if memory runs out."""
    stream = torch.cuda.current_stream(variant.device)
    with _lock:
        if variant in gate.trusted:  # by another thread
            return True
        passed = _in_a_new_thread(lambda: _passing_variants(call, variant, stream))
        if passed is None:
            return False
        for checked in passed:
            passes.store(*checked)
        gate.trusted.update(passed)
        if has_work:
            gate.trusted.add(variant)
        else:
            gate.only_loaded.add(variant)
    if has_work and variant not in passed:
        warnings.warn(
            f"fastctc.{call.op} needs a variant of a kernel that no small problem takes, so it has "
            f"checked only a similar one ({variant.name})",
            RuntimeWarning,
            stacklevel=1,
        )
    return True


def _in_a_new_thread(work: Callable[[], _Result]) -> _Result:
    """torch keeps autocast, saved-tensor hooks, modes and tracers for each thread. So a new thread
    has none of the caller's, and none of them can notice it."""
    results: list[_Result] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, name=THREAD)
    thread.start()
    thread.join()
    if errors:
        raise errors.pop()  # left in the list, it would keep its frames' tensors alive
    return results[0]


def _passing_variants(
    call: Call, wanted: Variant, stream: torch.cuda.Stream
) -> set[Variant] | None:
    """Those that the trials have shown to be right, or None if memory runs out."""
    # The device comes first. A new thread is on GPU 0, where a stream's block would start CUDA.
    with torch.cuda.device(wanted.device), torch.cuda.stream(stream), _free_to_wait():
        try:
            return _run_trials(call, wanted)
        except KernelError:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                return None
            raise RuntimeError(
                f"the check of fastctc.{call.op}'s kernels on first use could not run: {error}. "
                "Please report this. FASTCTC_VERIFY=0 turns the check off"
            ) from error


def _run_trials(call: Call, wanted: Variant) -> set[Variant]:
    """Sizes that take many code paths come first. If they miss the `wanted` variant, sizes no
    larger than the call's own follow."""
    with torch.no_grad(), gate.opened() as taken:
        for may_grow in (True, False):
            for trial in TRIALS[call.primitive](Miniature(may_grow), *call.arguments):
                _run(trial, call, wanted)
            if wanted in taken:
                break
    return taken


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


def _run(trial: Trial, call: Call, variant: Variant) -> None:
    def results_of(function: Callable[..., object], device: torch.device) -> list[Tensor]:
        arguments = copy_to(device, trial.arguments)
        returned = function(*arguments)
        results = trial.results(*arguments, returned)
        return [result.cpu() for result in results if result is not None]

    gpu = torch.device("cuda", variant.device)
    first = results_of(call.function, gpu)
    second = results_of(call.function, gpu)
    if not all(map(_have_equal_bits, first, second)):
        raise _wrong(call, variant, "differs from one run to the next")
    exact = results_of(call.reference, HOST)
    for index, (found, right) in enumerate(zip(first, exact, strict=True)):
        if count := _count_errors(found, right):
            raise _wrong(call, variant, f"has {count} of {right.numel()} wrong in result {index}")


def _have_equal_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(_bytes_of(first), _bytes_of(second))


def _bytes_of(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)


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


def _wrong(call: Call, variant: Variant, fault: str) -> KernelError:
    return KernelError(
        f"a {variant.backend} kernel of fastctc.{call.op} failed its check, and none of its "
        f"results were used: {call.primitive} {fault}, with {variant.name} on "
        f"{passes.setup(variant.device)}. Please report this message to fastctc's maintainers, "
        "with the output of `fastctc check`"
    )
