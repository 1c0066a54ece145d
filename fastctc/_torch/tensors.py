"""Views, and tensor subclasses that have no memory."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fastctc._torch import private

_Subclass = TypeVar("_Subclass", bound=Tensor)


def base_of(tensor: Tensor) -> Tensor:
    """What it is a view of, or else itself."""
    base: Tensor | None = private.base_of(tensor)
    return tensor if base is None else base


def is_parameter(tensor: Tensor) -> bool:
    """Whether it is one, or may be a view of one."""
    if isinstance(tensor, nn.Parameter) or not private.base_of:
        return True
    return isinstance(private.base_of(tensor), nn.Parameter)


def without_memory(cls: type[_Subclass], like: Tensor, device: torch.device) -> _Subclass:
    """A tensor of class `cls`, laid out as `like`. Asking for its address raises."""
    layout = (like.shape, like.stride(), like.storage_offset())
    tensor: _Subclass = private.make_wrapper(cls, *layout, dtype=like.dtype, device=device)
    private.forbid_data_ptr(tensor)
    return tensor


def as_views(operator: Any, args: Any, kwargs: Any) -> Any:
    """Inference mode hands a subclass such operators as `reshape` whole, and then does not know
    that the result is a view. This runs their parts, or returns NotImplemented for other ones."""
    if not (torch.is_inference_mode_enabled() and operator.is_view):
        return NotImplemented
    if not (private.exclude_key and private.DispatchKey):
        return NotImplemented
    with private.exclude_key(private.DispatchKey.ADInplaceOrView, False):
        return operator.decompose(*args, **kwargs)
