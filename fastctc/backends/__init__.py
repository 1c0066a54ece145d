"""Which backend runs an op.

`request` knows what the user has asked for, and `availability` what can run on a device. `choice`
decides from the two. On a GPU, `gpu` then hands each primitive to one of the two backends there.
`sharded` wraps a backend whose rows are split over ranks.
"""

import functools
import os

import torch
from torch import Tensor

from fastctc._torch.devices import VARIABLES
from fastctc.backends import request, sharded
from fastctc.backends.availability import GPU_NAMES, NAMES, load, why_unavailable
from fastctc.backends.base import Backend
from fastctc.backends.choice import available_backends, choose
from fastctc.backends.gpu import GpuBackends
from fastctc.backends.request import AUTOMATIC, requested_backend, use_backend

__all__ = [
    "NAMES",
    "available_backends",
    "choose",
    "current",
    "load",
    "requested_backend",
    "resolve",
    "use_backend",
    "why_unavailable",
]

_VARIABLE = os.environ.encodekey("FASTCTC_BACKEND")


def resolve(op: str, requested: str, like: Tensor) -> Backend:
    """The backend for a call of the public function `op`, on tensors like this one."""
    return _resolve(op, requested, like.device, like.dtype)


def current(op: str, like: Tensor) -> tuple[str, Backend]:
    """What the user has requested right now, and the backend that an eager call gets for it."""
    # `os.environ` takes as long as a small kernel to say that a variable is not set.
    requested = request.override or (requested_backend() if _VARIABLE in VARIABLES else AUTOMATIC)
    return requested, _resolve(op, requested, like.device, like.dtype)


@functools.cache
def _resolve(op: str, requested: str, device: torch.device, dtype: torch.dtype) -> Backend:
    own, _, shards = requested.partition(sharded.SEPARATOR)
    if shards:
        return sharded.ShardedRows(_resolve(op, own, device, dtype), shards)
    name = choose(requested, device, dtype)
    if name in GPU_NAMES:
        return GpuBackends(op, device, named=None if requested == AUTOMATIC else name)
    return load(name)
