"""Between an op's NamedTuples and the flat arguments and results of a `torch.library` op."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

_TYPES: dict[Any, str] = {int: "SymInt", float: "float", bool: "bool", torch.dtype: "ScalarType"}
_TYPES |= {str: "str", str | None: "str?", Tensor: "Tensor?", Tensor | None: "Tensor?"}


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
    of shape (0, 0) for None and (0, i + 1) for input i."""

    def packed(result: Any) -> Any:
        places = [i for i, given in enumerate([None, *inputs]) if given is result]
        return like.new_empty(0, places[0], dtype=torch.uint8) if places else result

    return tuple(map(packed, results))


def unpack(results: Sequence[Tensor], inputs: Sequence[Any] = ()) -> list[Any]:
    return [[None, *inputs][x.shape[-1]] if x.dtype == torch.uint8 else x for x in results]
