"""Decides whether a variant of a GPU kernel may start."""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch

from fastctc._verify import passes


class Launch(NamedTuple):
    device: int
    backend: str
    variant: str  # tells the backend's compiled kernels apart, in every process
    has_work: bool  # without any, the launch only loads the kernel


class Unchecked(RuntimeError):
    """A launch has to wait for its check. The primitive has not changed its inputs."""

    def __init__(self, launch: Launch) -> None:
        super().__init__(f"{launch.variant} has not been checked on cuda:{launch.device}")
        self.launch = launch


class _Thread(threading.local):
    let_through: set[Launch] | None = None


admitted: set[Launch] = set()
_thread = _Thread()


def admit(device: int, backend: str, variant: str, has_work: bool) -> bool:
    """Raises unless the launch may go ahead. Returns whether the variant need never ask again."""
    launch = Launch(device, backend, variant, has_work)
    if launch in admitted:
        return launch._replace(has_work=True) in admitted
    if os.environ.get("FASTCTC_VERIFY") == "0":
        return True
    if _thread.let_through is not None:
        _thread.let_through.add(launch)
        return False
    if passes.is_stored(device, backend, variant):
        trust(launch)
        return True
    if not torch.cuda.is_current_stream_capturing():
        raise Unchecked(launch)
    warnings.warn(
        "a CUDA graph is capturing a fastctc kernel that has not been checked on this GPU: make "
        "one warm-up call before the capture",
        RuntimeWarning,
        stacklevel=1,
    )
    return False


def trust(launch: Launch) -> None:
    admitted.add(launch._replace(has_work=True))
    admitted.add(launch._replace(has_work=False))


@contextlib.contextmanager
def opened() -> Iterator[set[Launch]]:
    """Lets this thread's unchecked launches through, and collects them."""
    before = _thread.let_through
    launches: set[Launch] = set()
    _thread.let_through = launches
    try:
        yield launches
    finally:
        _thread.let_through = before
