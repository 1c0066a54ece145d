"""Between an op's NamedTuples and the flat arguments and results of a `torch.library` op."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fastctc._core.checks import MAX_CLASSES

_TYPES: dict[Any, str] = {int: "SymInt", float: "float", bool: "bool", torch.dtype: "ScalarType"}
_TYPES |= {str: "str", str | None: "str?", Tensor: "Tensor?", Tensor | None: "Tensor?"}
_MARK = MAX_CLASSES + 1  # a size that tells a marker from a result, which may be empty bytes too


def fields(kind: Any) -> Iterator[tuple[str, str]]:
    """The type and name in a schema of each leaf."""
    for name, part in kind.__annotations__.items():
        yield from [(_TYPES[part], name)] if part in _TYPES else fields(part)


def leaves(group: Any) -> list[Any]:
    return [x for part in group for x in (leaves(part) if isinstance(part, tuple) else [part])]


def rebuild(kind: Any, flat: Iterator[Any]) -> Any:
    """Takes as many leaves as a `kind` has."""
    parts = kind.__annotations__.values()
    return kind(*[next(flat) if part in _TYPES else rebuild(part, flat) for part in parts])


def pack(results: Sequence[Any], inputs: Sequence[Any], like: Tensor) -> tuple[Tensor, ...]:
    """A registered op may return neither None nor an input. Each is replaced by a marker: no bytes,
    of shape (0, _MARK, 0) for None and (0, _MARK, i + 1) for input i."""

    def packed(result: Any) -> Any:
        places = [i for i, given in enumerate([None, *inputs]) if given is result]
        return like.new_empty(0, _MARK, places[0], dtype=torch.uint8) if places else result

    return tuple(map(packed, results))


def unpack(results: Sequence[Tensor], inputs: Sequence[Any] = ()) -> list[Any]:
    return [[None, *inputs][x.shape[-1]] if _is_marker(x) else x for x in results]


def _is_marker(x: Tensor) -> bool:
    """`vmap` may have put more dimensions in front."""
    return x.dtype == torch.uint8 and x.dim() >= 3 and x.shape[-2] == _MARK
