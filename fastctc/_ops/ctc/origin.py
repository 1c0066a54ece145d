"""Where a tensor's rows come from, as far as its autograd graph shows. A row is its last dimension.

A node is known by its type, which only torch's own op can have. Dimensions count from the end.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastctc._core.deferred import Deferred
from fastctc._torch import private
from fastctc._torch.private import is_jit_tracing
from fastctc._torch.watchers import is_making_fx

Origin: TypeAlias = Literal["log_softmax", "unknown", "other"]
_Shape: TypeAlias = Sequence[int]
# A rule traces a dimension back through one node. It takes the node, the dimension in its result,
# and the shapes of its result and its source. It gives that dimension in the source, or a number
# below `-len(source)` if the source has no such dimension.
_Rule: TypeAlias = Callable[[Any, int, _Shape, _Shape], int]


def _from_end(saved: int, shape: _Shape) -> int:
    """A node gives a negative dimension back as an unsigned number."""
    signed = saved - (1 << 64) if saved >= 1 << 63 else saved
    return signed if signed < 0 else signed - len(shape)


def _kept(node: Any, dim: int, shape: _Shape, source: _Shape) -> int:
    return dim


def _selected(node: Any, dim: int, shape: _Shape, source: _Shape) -> int:
    return dim - 1 if _from_end(node._saved_dim, source) >= dim else dim


def _transposed(node: Any, dim: int, shape: _Shape, source: _Shape) -> int:
    first = _from_end(node._saved_dim0, source)
    second = _from_end(node._saved_dim1, source)
    return {first: second, second: first}.get(dim, dim)


def _reversed(node: Any, dim: int, shape: _Shape, source: _Shape) -> int:
    return -len(shape) - 1 - dim


def _permuted(node: Any, dim: int, shape: _Shape, source: _Shape) -> int:
    return _from_end(node._saved_dims[dim], source)


def _reshaped(node: Any, dim: int, shape: _Shape, source: _Shape) -> int:
    """A dimension survives a reshape if the source has one of its size, with as many elements in
    the dimensions after it."""
    elements_after = math.prod(shape[len(shape) + dim + 1 :])
    for candidate in range(-1, -len(source) - 1, -1):
        has_same_tail = math.prod(source[len(source) + candidate + 1 :]) == elements_after
        if source[candidate] == shape[dim] and has_same_tail:
            return candidate
    return -len(source) - 1


def _node_type(name: str) -> object:
    return getattr(private.graph_nodes, name, None)


_OPS: dict[_Rule, tuple[str, ...]] = {
    _kept: ("ToCopy", "Clone", "Alias", "Expand", "Slice", "Split", "SplitWithSizes"),
    _selected: ("Select", "Unbind"),
    _transposed: ("Transpose",),
    _reversed: ("T",),
    _permuted: ("Permute",),
    _reshaped: ("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze"),
}
_RULES = {_node_type(f"{op}Backward0"): rule for rule, ops in _OPS.items() for op in ops}
_RULES[_node_type("SqueezeBackward1")] = _reshaped  # of one dimension
_RULES[_node_type("SqueezeBackward2")] = _reshaped  # of several
_LOG_SOFTMAX = _node_type("LogSoftmaxBackward0")
_LEAF = _node_type("AccumulateGrad")


def origin_of_rows(x: Tensor) -> Origin:
    """Follows the casts and views that keep whole rows, to a log-softmax over those rows or to some
    other op. It is unknown behind a leaf, and in a trace, which is run on other tensors later."""
    if is_dynamo_compiling() or isinstance(x, Deferred):
        return "unknown"
    node = x.grad_fn
    if node is None or is_jit_tracing() or is_making_fx():
        return "unknown"
    try:
        return _origin(node, x.shape)
    except (AttributeError, RuntimeError):  # torch has renamed a field, or a source has no shape
        return "other"


def _origin(node: Any, shape: _Shape) -> Origin:
    dim = -1
    width = shape[-1]
    while rule := _RULES.get(type(node)):
        source, index = node.next_functions[0]
        source_shape = source._input_metadata[index].shape
        dim = rule(node, dim, shape, source_shape)
        if dim < -len(source_shape) or source_shape[dim] != width:
            return "other"
        node = source
        shape = source_shape
    if type(node) is _LOG_SOFTMAX and _from_end(node._saved_dim, shape) == dim:
        return "log_softmax"
    return "unknown" if type(node) is _LEAF else "other"
