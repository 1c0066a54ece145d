"""The divisor that makes microbatches and ranks add up to the mean over the whole batch."""

from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fastctc._core.checks import as_constant, as_number, require_tensor
from fastctc._ops.tokens.arguments import as_ignore_index, as_tokens, check_labels, flat_on
from fastctc._primitives import result_dtype

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_Total = TypeVar("_Total", Tensor, float)


def total_weight(
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    token_weight: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`(token_weight.abs() * weight[target])[(target != ignore_index) & mask].sum()`: what
    `"mean"` divides by in `cross_entropy`, which describes the arguments.

    Returns:
        A 0-d tensor in float32, or in float64 if a weight is; on a GPU if any argument is.
    """
    is_double = torch.float64 in (
        getattr(weight, "dtype", None),
        getattr(token_weight, "dtype", None),
    )
    dtype = torch.float64 if is_double else torch.float32
    like = require_tensor("target", target).new_empty(0, dtype=dtype)
    tokens = as_tokens(target, weight, token_weight, mask, like, None)
    ignore_index = as_ignore_index(ignore_index)
    if tokens.weight is not None and not torch.compiler.is_compiling():
        check_labels(tokens, ignore_index, len(tokens.weight), "weight")
    devices = [tensor.device for tensor in tokens if tensor is not None]
    accelerators = [device for device in devices if device.type != "cpu"]
    tokens = flat_on(accelerators[0] if accelerators else target.device, tokens)
    return tokens.total_weight(tokens.counting(ignore_index), dtype)


def global_normalizer(
    local_total: _Total, group: "dist.ProcessGroup | DeviceMesh | None" = None
) -> Tensor | _Total:
    """The mean of `local_total` over the data-parallel ranks, all of which must call this.

    DDP and FSDP average the ranks' gradients. With this as every microbatch's `normalizer`, that
    average is the gradient of the mean loss over the global batch.

    Args:
        local_total: the sum of `total_weight` over this rank's microbatches: a 0-d tensor, or a
            number, such as the 0 of a rank that has none.
        group: a process group or a `DeviceMesh` of the data-parallel ranks; by default all ranks.

    Returns:
        A 0-d tensor, or without a process group `local_total` itself. It is never clamped.
    """
    if not isinstance(local_total, Tensor):
        as_number("local_total", local_total)
    elif as_constant("local_total", local_total, local_total).dim() != 0:
        raise ValueError(
            f"local_total must be a number or 0-d tensor, not shape {tuple(local_total.shape)}"
        )
    if not (dist.is_available() and dist.is_initialized()):
        return local_total

    groups = _process_groups(group)
    # Ranks may pass different types, so all reduce float64, on the same kind of device.
    device = _collective_device(groups[0], local_total)
    mean = torch.zeros((), dtype=torch.float64, device=device)
    if isinstance(local_total, Tensor) and not local_total.is_cpu:
        mean += local_total.to(device)
    else:
        mean += float(local_total)  # an upload would wait for the GPU
    for ranks in groups:
        dist.all_reduce(mean, group=ranks)
        mean /= dist.get_world_size(ranks)
    if not isinstance(local_total, Tensor):
        return mean.float()
    return mean.to(device if local_total.is_cpu else local_total.device, result_dtype(local_total))


def _process_groups(group: Any) -> "list[dist.ProcessGroup | None]":
    """A mesh has one for each of its dimensions."""
    return list(group.get_all_groups()) if hasattr(group, "get_all_groups") else [group]


def _collective_device(group: "dist.ProcessGroup | None", local_total: object) -> torch.device:
    """This rank's accelerator if the group has a backend of its own for it, else the CPU."""
    backends = dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or backends.get(accelerator.type) in (None, backends.get("cpu")):
        return torch.device("cpu")
    if isinstance(local_total, Tensor) and local_total.device.type == accelerator.type:
        return local_total.device
    bound = getattr(group or dist.group.WORLD, "bound_device_id", None)
    return bound or torch.device(accelerator.type, torch.accelerator.current_device_index())
