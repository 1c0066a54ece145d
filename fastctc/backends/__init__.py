"""Which backend runs an op."""

import functools
import importlib
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fastctc._primitives import KERNEL_DTYPES
from fastctc._torch.devices import VARIABLES
from fastctc._verify import gate
from fastctc.backends.base import COMPOSITES, KERNELS, Backend, KernelError

__all__ = ["available_backends", "use_backend"]

NAMES = ("cpu", "triton", "cuda", "reference")
_AUTOMATIC = "auto"
# CUDA C++ comes after Triton until it has passed the tests on a GPU.
_PREFERRED = {"cpu": ("cpu",), "cuda": ("triton", "cuda")}
_VARIABLE = os.environ.encodekey("FASTCTC_BACKEND")

_GivenUp: TypeAlias = tuple[tuple[str, str], ...]  # backends' names, each with a cause

_lock = threading.Lock()
# A process global, since Dynamo cannot trace a ContextVar.
_override: str | None = None
# The open `use_backend` blocks, oldest first. Those of different threads may end in any order.
_blocks: dict[object, str] = {}
# By device, each backend that the automatic choice has given up.
_given_up: dict[torch.device, _GivenUp] = {}


def available_backends(device: torch.device | str | int) -> list[str]:
    """The backends that can run on `device`, the automatic choice first."""
    device = torch.device(device)
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    usable = [name for name in NAMES if why_unavailable(name, device) is None]
    first = _automatic(device)
    return [first, *(name for name in usable if name != first)]


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs the ops in the block, and their backward passes, on the named backend.

    An op that the backend cannot run raises, with the reason. The choice holds for all threads, and
    comes before the variable `FASTCTC_BACKEND`. Where blocks overlap, the latest decides.
    """
    if not isinstance(name, str):
        raise TypeError(f"the backend's name must be a string, not {name!r}")
    _check_name("backend", name)
    _set_block(block := object(), name)
    try:
        yield
    finally:
        _set_block(block, None)


def _set_block(block: object, name: str | None) -> None:
    global _override
    with _lock:
        if name is None:
            del _blocks[block]
        else:
            _blocks[block] = name
        _override = next(reversed(_blocks.values()), None)


def requested_backend() -> str:
    """The user's choice right now, for `resolve`. torch.compile can trace this, but not that."""
    return _override or os.environ.get("FASTCTC_BACKEND") or _AUTOMATIC


def resolve(op: str, requested: str, like: Tensor) -> Backend:
    """The backend for a call of the public function `op`."""
    return _resolve(op, requested, like.device, like.dtype)


def current(op: str, like: Tensor) -> tuple[str, Backend]:
    """Both of those, for an eager call."""
    requested = _override or (requested_backend() if _VARIABLE in VARIABLES else _AUTOMATIC)
    return requested, _resolve(op, requested, like.device, like.dtype)


@functools.cache
def _resolve(op: str, requested: str, device: torch.device, dtype: torch.dtype) -> Backend:
    name = choose(requested, device, dtype)
    if name in _PREFERRED["cuda"]:
        return _OnGpu(op, device, None if requested == _AUTOMATIC else name)
    return load(name)


class _OnGpu(Backend):
    """Gives each primitive to the first of a GPU's backends that declares it.

    Kernels are loaded and checked at their first launch, so the automatic choice may change in the
    middle of a run.
    """

    def __init__(self, op: str, device: torch.device, named: str | None) -> None:
        self._op = op
        self._device = device
        self._named = named
        self._chosen: dict[tuple[str, _GivenUp], tuple[str, Backend]] = {}
        for primitive in (*KERNELS, *COMPOSITES):
            setattr(self, primitive, functools.partial(self._run, primitive))

    def _choose(self, primitive: str, given_up: _GivenUp) -> tuple[str, Backend]:
        is_lacking = not hasattr(load("cuda"), primitive)  # CUDA C++ is optional
        if self._named is None:
            lack = (("cuda", f"it has no {primitive}"),) if is_lacking else ()
            name = _best(self._device, (*given_up, *lack))
        else:
            name = choose("triton", self._device, torch.float32) if is_lacking else self._named
        return self._chosen.setdefault((primitive, given_up), (name, load(name)))

    def _run(self, primitive: str, *arguments: Any) -> Any:
        given_up = _given_up.get(self._device, ()) if _given_up else ()
        name, backend = self._chosen.get((primitive, given_up)) or self._choose(primitive, given_up)
        try:
            return getattr(backend, primitive)(*arguments)
        except gate.Unchecked as unchecked:
            variant, has_work = unchecked.variant, unchecked.has_work
        except KernelError as error:
            self._give_up(name, error)
            return self._run(primitive, *arguments)

        from fastctc._verify.check import Call, check  # it imports the reference backend

        call = Call(self._op, backend, primitive, arguments)
        try:
            is_postponed = not check(call, variant, has_work)
        except KernelError as error:
            self._give_up(name, error)
            return self._run(primitive, *arguments)
        with gate.opened() if is_postponed else nullcontext():
            return self._run(primitive, *arguments)

    def _give_up(self, name: str, cause: KernelError) -> None:
        """A backend that was asked for by name is never replaced."""
        if self._named:
            raise cause
        with _lock:  # of several threads, the first gives the cause
            given_up = _given_up.get(self._device, ())
            if name not in dict(given_up):
                _given_up[self._device] = (*given_up, (name, str(cause)))


def choose(requested: str, device: torch.device, dtype: torch.dtype) -> str:
    if requested == _AUTOMATIC:
        return _automatic(device) if dtype in KERNEL_DTYPES else "reference"
    _check_name("FASTCTC_BACKEND", requested)
    reason = why_unavailable(requested, device)
    if reason is None and requested != "reference" and dtype not in KERNEL_DTYPES:
        reason = f"only the reference backend takes {dtype}"
    if reason is not None:
        raise RuntimeError(f"fastctc's {requested!r} backend cannot run on {device}: {reason}")
    return requested


@functools.cache
def load(name: str) -> Backend:
    backend: Backend = importlib.import_module(f"fastctc.backends.{name}").backend
    return backend


@functools.cache
def why_unavailable(name: str, device: torch.device) -> str | None:
    if name == "reference":
        return None
    if name == "cuda":
        from fastctc.backends import cuda

        return cuda.why_unavailable(device)
    if name == "cpu":
        return _why_no_cpu() if device.type == "cpu" else "it takes CPU tensors"
    return _why_no_triton(device)


def _why_no_cpu() -> str | None:
    try:
        importlib.import_module("fastctc._cpu")
    except ModuleNotFoundError:
        return (
            f"there is no compiled module in {os.path.dirname(os.path.dirname(__file__))}. If that "
            "is a clone, it may be hiding the installed package: start Python in another folder, "
            "or run `pip install -e .` in the clone"
        )
    except ImportError as error:
        return f"the compiled module does not load ({error}); install fastctc again"
    return None


def _why_no_triton(device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda"):
        return "it takes GPU tensors (CUDA or ROCm)"
    if device.type == "cuda" and not torch.cuda.is_available():
        return "torch finds no GPU"
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET", "0") in ("", "0"):
        return "it takes GPU tensors, or CPU tensors under TRITON_INTERPRET=1"
    try:
        from fastctc.backends import triton
    except Exception as error:  # a broken Triton can raise anything
        return f"Triton does not load ({type(error).__name__}: {error})"
    return triton.why_unavailable(device)


def _automatic(device: torch.device) -> str:
    return _best(device, _given_up.get(device, ()))


@functools.cache
def _best(device: torch.device, given_up: _GivenUp) -> str:
    """Cached, so that each fallback warns once."""
    reasons = []
    for name in (*_PREFERRED.get(device.type, ()), "reference"):
        reason = dict(given_up).get(name) or why_unavailable(name, device)
        if reason is None:
            break
        reasons.append(f"{name}: {reason}")
    if _is_in_use(device) and device.type not in _PREFERRED:
        reasons.append(f"it has no kernels for {device.type} devices")
    if reasons and _is_in_use(device):
        chosen = "slow reference" if name == "reference" else name
        warnings.warn(
            f"fastctc falls back to its {chosen} backend ({'; '.join(reasons)})",
            RuntimeWarning,
            stacklevel=2,
        )
    return name


def _is_in_use(device: torch.device) -> bool:
    """Whether there can be work on it, as opposed to a question about it or a tracer's tensor."""
    accelerator = getattr(torch, device.type, None)
    return device.type == "cpu" or (accelerator is not None and accelerator.is_available())


def _check_name(source: str, name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"{source} must be one of {', '.join(NAMES)}, not {name!r}")
