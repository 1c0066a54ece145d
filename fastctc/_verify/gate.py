"""Decides whether a variant of a GPU kernel may start."""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch

from fastctc._verify import passes


class Variant(NamedTuple):
    device: int
    backend: str
    name: str  # tells the backend's compiled kernels apart, in every process


class KernelError(RuntimeError):
    """A kernel cannot be compiled or loaded, or has failed its check. It has not changed its
    inputs, so another backend may run it. Running out of memory, and a fault inside a kernel, are
    other errors."""


class Unchecked(RuntimeError):
    """A launch has to wait for its check. The primitive has not changed its inputs."""

    def __init__(self, variant: Variant, has_work: bool) -> None:
        super().__init__(f"{variant.name} has not been checked on cuda:{variant.device}")
        self.variant = variant
        self.has_work = has_work


class _Thread(threading.local):
    let_through: set[Variant] | None = None


# The variants that need not ask again. Each has passed its check, or else no small problem could
# reach it, and the user has been warned of that.
trusted: set[Variant] = set()
# Those that no small problem could reach, and that have so far only been launched without work.
only_loaded: set[Variant] = set()
_thread = _Thread()


def admit(device: int, backend: str, name: str, has_work: bool) -> bool:
    """Raises `Unchecked` if the launch has to wait for its check. If this returns, the launch may
    go ahead. True means that all later ones may too, and False that the next one has to ask again.

    A launch without work only loads its kernel, which is how a warm-up prepares a capture.
    """
    variant = Variant(device, backend, name)
    if variant in trusted or os.environ.get("FASTCTC_VERIFY") == "0":
        return True
    if _thread.let_through is not None:
        if has_work:
            _thread.let_through.add(variant)
        return False
    if variant in only_loaded and not has_work:
        return False
    if passes.is_stored(*variant):
        trusted.add(variant)
        return True
    if not torch.cuda.is_current_stream_capturing():
        raise Unchecked(variant, has_work)
    warnings.warn(
        "a CUDA graph is capturing a fastctc kernel that has not been checked on this GPU: make "
        "one warm-up call before the capture",
        RuntimeWarning,
        stacklevel=1,
    )
    return False


@contextlib.contextmanager
def opened() -> Iterator[set[Variant]]:
    """Lets this thread's unchecked launches through, and collects the variants that do work."""
    before = _thread.let_through
    variants: set[Variant] = set()
    _thread.let_through = variants
    try:
        yield variants
    finally:
        _thread.let_through = before
