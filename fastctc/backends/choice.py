"""Chooses a backend's name, from what the user has requested and what can run."""

import functools
import threading
import warnings
from typing import NamedTuple, TypeAlias

import torch

from fastctc._primitives import KERNEL_DTYPES
from fastctc.backends import availability
from fastctc.backends.availability import GPU_NAMES, NAMES, check_name
from fastctc.backends.request import AUTOMATIC

# By type of device, the backends that the automatic choice tries before the reference.
_PREFERRED: dict[str, tuple[str, ...]] = {"cpu": ("cpu",), "cuda": GPU_NAMES}


class Exclusion(NamedTuple):
    """A backend that the automatic choice has to pass over."""

    name: str
    cause: str


Exclusions: TypeAlias = tuple[Exclusion, ...]

_lock = threading.Lock()
# By device, the backends of which a kernel has failed to load or failed its check.
given_up: dict[torch.device, Exclusions] = {}


def available_backends(device: torch.device | str | int) -> list[str]:
    """The backends that can run on `device`, the automatic choice first."""
    device = torch.device(device)
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    usable = [name for name in NAMES if availability.why_unavailable(name, device) is None]
    first = _automatic(device)
    return [first, *(name for name in usable if name != first)]


def choose(requested: str, device: torch.device, dtype: torch.dtype) -> str:
    """A backend that was requested by name is never replaced: if it cannot run, this raises."""
    if requested == AUTOMATIC:
        return _automatic(device) if dtype in KERNEL_DTYPES else "reference"
    check_name("FASTCTC_BACKEND", requested)
    reason = availability.why_unavailable(requested, device)
    if reason is None and requested != "reference" and dtype not in KERNEL_DTYPES:
        reason = f"only the reference backend takes {dtype}"
    if reason is not None:
        raise RuntimeError(f"fastctc's {requested!r} backend cannot run on {device}: {reason}")
    return requested


def give_up(name: str, device: torch.device, cause: str) -> None:
    """From now on the automatic choice passes over the backend. The first cause is kept."""
    with _lock:
        earlier = given_up.get(device, ())
        if all(exclusion.name != name for exclusion in earlier):
            given_up[device] = (*earlier, Exclusion(name, cause))


def _automatic(device: torch.device) -> str:
    return best(device, given_up.get(device, ()))


@functools.cache
def best(device: torch.device, exclusions: Exclusions) -> str:
    """The first backend that can run and is not excluded. It is cached, so that each fallback warns
    only once."""
    causes = dict(exclusions)
    reasons = []
    if device.type not in _PREFERRED:
        reasons.append(f"it has no kernels for {device.type} devices")
    chosen = "reference"
    for name in _PREFERRED.get(device.type, ()):
        reason = causes.get(name) or availability.why_unavailable(name, device)
        if reason is None:
            chosen = name
            break
        reasons.append(f"{name}: {reason}")
    if reasons and _is_in_use(device):
        described = "slow reference" if chosen == "reference" else chosen
        warnings.warn(
            f"fastctc falls back to its {described} backend ({'; '.join(reasons)})",
            RuntimeWarning,
            stacklevel=2,
        )
    return chosen


def _is_in_use(device: torch.device) -> bool:
    """Whether there can be work on it, as opposed to a question about it or a tracer's tensor."""
    accelerator = getattr(torch, device.type, None)
    return device.type == "cpu" or (accelerator is not None and accelerator.is_available())
