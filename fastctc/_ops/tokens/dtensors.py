"""From DTensors to each rank's parts of them, and back. sharded.py says how they are split."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from fastctc._core import checks, schema
from fastctc._core.op import Arguments
from fastctc._ops.common.normalizer import total_weight
from fastctc._ops.tokens.arguments import as_ignore_index
from fastctc._ops.tokens.logits import class_dimension
from fastctc._primitives import result_dtype
from fastctc._primitives.tokens import TokenStats
from fastctc._torch.watchers import is_plain
from fastctc.backends import sharded
from fastctc.backends.base import ClassRange

# What a mesh's dimension splits: the classes, the tokens' dimension of this number, or nothing.
Split: TypeAlias = str | int | None
CLASSES = "classes"
_BY_CLASS = ("linear_weight", "linear_bias", "teacher_weight", "teacher_bias", "weight")


class Layout(NamedTuple):
    """Where a tensor has what can be split."""

    token_dims: Sequence[int] = ()
    class_dim: int | None = None

    def placement(self, split: Split) -> Placement:
        if split == CLASSES and self.class_dim is not None:
            return Shard(self.class_dim)
        if isinstance(split, int) and self.token_dims:
            return Shard(self.token_dims[split])
        return Replicate()


class Mesh(NamedTuple):
    devices: DeviceMesh
    splits: Sequence[Split]

    def part_of(self, tensor: Tensor, layout: Layout) -> Tensor:
        """This rank's. A plain tensor is taken to be the same on all ranks."""
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor.to(self.devices.device_type), self.devices)
        placements = [layout.placement(split) for split in self.splits]
        # Ranks that do different work with one part each have only a share of its gradient.
        of_gradient = [
            Partial() if placement.is_replicate() and split is not None else placement
            for placement, split in zip(placements, self.splits, strict=True)
        ]
        return tensor.redistribute(placements=placements).to_local(grad_placements=of_gradient)

    def added_up(self, total: Tensor) -> DTensor:
        """From each rank's total over its own tokens."""
        placements = [Partial() if isinstance(split, int) else Replicate() for split in self.splits]
        partial = DTensor.from_local(total, self.devices, placements)
        return partial.redistribute(placements=[Replicate()] * len(placements))

    def joined(self, part: Tensor, token_shape: Sequence[int]) -> DTensor:
        """From each rank's results for its own tokens."""
        layout = Layout(range(len(token_shape)))
        placements = [layout.placement(split) for split in self.splits]
        like = torch.empty([*token_shape, *part.shape[len(token_shape) :]], device="meta")
        return DTensor.from_local(
            part, self.devices, placements, shape=like.shape, stride=like.stride()
        )

    def shards(self, classes: int) -> str:
        """What to add to a backend's name, so that it works on this rank's classes."""
        first = 0
        own = widest = narrowest = classes
        groups = []
        for dim, split in enumerate(self.splits):
            if split != CLASSES:
                continue
            ranks = self.devices.size(dim)
            start, own = _chunk(own, ranks, self.devices.get_local_rank(dim))
            first += start
            _, widest = _chunk(widest, ranks, 0)
            _, narrowest = _chunk(narrowest, ranks, ranks - 1)
            groups.append(self.devices.get_group(dim))
        if narrowest == 0:
            raise ValueError(f"{classes} classes leave a rank without any: replicate them instead")
        return sharded.suffix(ClassRange(first, classes, widest), groups) if groups else ""


def run_on_parts(check: Callable[..., Any], arguments: Arguments) -> object:
    """`check` is the op's function without its `entry`."""
    input = arguments["input"]
    if not isinstance(input, DTensor):
        return NotImplemented
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    for name, tensor in tensors.items():
        if isinstance(tensor, DTensor) and tensor.device_mesh != input.device_mesh:
            raise ValueError(
                f"{name} is on {tensor.device_mesh}, but input on {input.device_mesh}: put both on "
                "one mesh. With FSDP, call the op inside the forward of the module that "
                "fully_shard wraps, where its parameters are no longer split over the data's ranks"
            )
    check(**arguments | {name: _stand_in(tensor) for name, tensor in tensors.items()})

    layouts = {name: _layout(name, tensor, arguments) for name, tensor in tensors.items()}
    splits = [_split(dim, tensors, layouts) for dim in range(input.device_mesh.ndim)]
    mesh = Mesh(input.device_mesh, splits)
    name = "linear_weight" if "linear_weight" in tensors else "input"
    shards = mesh.shards(tensors[name].shape[layouts[name].class_dim or 0])

    own = arguments | {name: mesh.part_of(tensors[name], layouts[name]) for name in tensors}
    if "inplace_backward" in own:  # the DTensor's version would not show the change
        own["inplace_backward"] = False
    reduction = checks.as_reduction(own.get("reduction", "none"))
    if reduction == "mean" and own["normalizer"] is None:
        own["normalizer"] = _total_weight(mesh, own, tensors.get("weight"), layouts["input"])

    call = check(**own)
    if isinstance(call, Tensor):
        raise ValueError("with DTensors, target gets no gradient: pass target.detach()")
    routes, inputs, options = call
    if is_plain(schema.leaves(inputs)):
        results = routes.run_directly(inputs, options, shards=shards)
    else:
        results = routes.run_registered(inputs, options, shards)

    token_shape = [input.shape[dim] for dim in layouts["input"].token_dims]
    return _as_dtensors(results, mesh, token_shape, is_reduced=reduction != "none")


def _stand_in(tensor: Tensor) -> Tensor:
    """Of the whole tensor's shape, for the checks."""
    return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def _layout(name: str, tensor: Tensor, arguments: Arguments) -> Layout:
    if name in _BY_CLASS:
        return Layout(class_dim=0)
    if name == "normalizer":
        return Layout()
    input = arguments["input"]
    is_head = "linear_weight" in arguments
    if name in ("input", "teacher_input") and is_head:
        has_classes = name == "teacher_input" and arguments["teacher_weight"] is None
    else:
        has_classes = name in ("input", "teacher", "target") and tensor.is_floating_point()
    if not has_classes:
        return Layout(range(input.dim() - 1))
    class_dim = class_dimension(tensor.shape, arguments.get("dim", -1))
    return Layout([dim for dim in range(tensor.dim()) if dim != class_dim], class_dim)


def _split(mesh_dim: int, tensors: dict[str, Tensor], layouts: dict[str, Layout]) -> Split:
    def sharded_dim(name: str) -> int | None:
        tensor = tensors[name]
        placement = tensor.placements[mesh_dim] if isinstance(tensor, DTensor) else None
        return placement.dim % tensor.dim() if type(placement) is Shard else None

    for name, layout in layouts.items():
        if layout.class_dim is not None and sharded_dim(name) == layout.class_dim:
            return CLASSES
    token_dims = layouts["input"].token_dims
    dim = sharded_dim("input")
    return token_dims.index(dim) if dim in token_dims else None


def _chunk(size: int, ranks: int, rank: int) -> tuple[int, int]:
    """The start and the size of a rank's part, which DTensor cuts as `torch.chunk` does."""
    step = -(-size // ranks)
    return rank * step, min(max(size - rank * step, 0), step)


def _total_weight(mesh: Mesh, own: Arguments, weight: Tensor | None, layout: Layout) -> Tensor:
    """That of all ranks' tokens."""
    input = own["input"]
    target = own["target"]
    ignore_index = as_ignore_index(own["ignore_index"])
    if target is None or target.is_floating_point():
        target = input.new_zeros([input.shape[dim] for dim in layout.token_dims], dtype=torch.int64)
        weight = None
        ignore_index = -1
    if weight is not None:
        weight = mesh.part_of(weight, Layout())
    total = total_weight(
        target,
        weight=weight,
        ignore_index=ignore_index,
        token_weight=own["token_weight"],
        mask=own["mask"],
    )
    return mesh.added_up(total.to(result_dtype(input))).to_local()


def _as_dtensors(results: Any, mesh: Mesh, token_shape: Sequence[int], is_reduced: bool) -> object:
    if isinstance(results, Tensor):
        return mesh.added_up(results) if is_reduced else mesh.joined(results, token_shape)
    if isinstance(results, TokenStats):
        return TokenStats._make(
            None if part is None else mesh.joined(part, token_shape) for part in results
        )
    return tuple(_as_dtensors(each, mesh, token_shape, is_reduced) for each in results)
