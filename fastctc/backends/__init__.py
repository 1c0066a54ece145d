"""Which backend runs an op."""

import functools
import importlib
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch

from fastctc.backends.interface import KERNEL_DTYPES, Backend, KernelLoadError

__all__ = ["available_backends", "use_backend"]

NAMES = ("cpu", "triton", "cuda", "reference")
_AUTOMATIC = "auto"
# CUDA C++ comes after Triton until it has passed the tests on a GPU.
_PREFERRED = {"cpu": ("cpu",), "cuda": ("triton", "cuda")}

# A process global, since Dynamo cannot trace a ContextVar.
_override: str | None = None
# By device, each backend that the automatic choice has given up, with the cause.
_given_up: dict[torch.device, tuple[tuple[str, str], ...]] = {}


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
    comes before the variable `FASTCTC_BACKEND`.
    """
    global _override
    if not isinstance(name, str):
        raise TypeError(f"the backend's name must be a string, not {name!r}")
    _check_name("backend", name)
    previous, _override = _override, name
    try:
        yield
    finally:
        _override = previous


def requested_backend() -> str:
    """The user's choice right now, for `resolve`. torch.compile can trace this, but not that."""
    return _override or os.environ.get("FASTCTC_BACKEND") or _AUTOMATIC


@functools.cache
def resolve(requested: str, device: torch.device, dtype: torch.dtype) -> Backend:
    name = choose(requested, device, dtype)
    may_fall_back = requested == _AUTOMATIC and name in _PREFERRED["cuda"]
    return cast(Backend, _FallingBack(device)) if may_fall_back else load(name)


class _FallingBack:
    """A GPU's automatic backend. Kernels load at their first launch, so the choice may change."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __getattr__(self, primitive: str) -> Callable[..., Any]:
        run = vars(self)[primitive] = functools.partial(self._run, primitive)
        return run

    def _run(self, primitive: str, *args: Any) -> Any:
        while True:
            name = _automatic(self._device)
            try:
                return getattr(load(name), primitive)(*args)
            except KernelLoadError as error:
                _given_up[self._device] = (*_given_up.get(self._device, ()), (name, str(error)))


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
    module = "fastctc.reference" if name == "reference" else f"fastctc.backends.{name}"
    return cast(Backend, importlib.import_module(module))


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
def _best(device: torch.device, given_up: tuple[tuple[str, str], ...]) -> str:
    """Cached, so that each fallback warns once."""
    reasons = []
    for name in (*_PREFERRED.get(device.type, ()), "reference"):
        reason = dict(given_up).get(name) or why_unavailable(name, device)
        if reason is None:
            break
        reasons.append(f"{name}: {reason}")
    if reasons and (device.type == "cpu" or torch.cuda.is_available()):
        chosen = "slow reference" if name == "reference" else name
        warnings.warn(
            f"fastctc falls back to its {chosen} backend ({'; '.join(reasons)})",
            RuntimeWarning,
            stacklevel=2,
        )
    return name


def _check_name(source: str, name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"{source} must be one of {', '.join(NAMES)}, not {name!r}")
