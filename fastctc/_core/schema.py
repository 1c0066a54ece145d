"""Between an op's NamedTuples and the flat arguments and results of a `torch.library` op."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fastctc._core.checks import MAX_CLASSES

_Group = TypeVar("_Group")

# The types that a leaf may have, as a schema writes them. Any other field is a nested NamedTuple.
_LEAF_TYPES: dict[object, str] = {
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    str | None: "str?",
    torch.dtype: "ScalarType",
    Tensor: "Tensor?",
    Tensor | None: "Tensor?",
}
# A size that no result has. It tells a marker from a result that is also empty and in bytes.
_MARK = MAX_CLASSES + 1


class Field(NamedTuple):
    """An argument in a schema."""

    type: str
    name: str


NEEDS = Field("bool[]", "needs")


def fields(group_type: type) -> list[Field]:
    """One for each leaf of a NamedTuple."""
    found = []
    for name, annotation in group_type.__annotations__.items():
        if annotation in _LEAF_TYPES:
            found.append(Field(_LEAF_TYPES[annotation], name))
        else:
            found += fields(annotation)
    return found


def signature(arguments: Sequence[Field], result_count: int) -> str:
    """Every op takes the name of a backend first."""
    names = ["backend", *(field.name for field in arguments)]
    repeated = sorted({name for name in names if names.count(name) > 1})
    if repeated:  # torch would take the schema, and only Inductor would fail on it
        raise TypeError(
            f"an op's named tuples are flattened into one list of arguments, in which {repeated} "
            "would come twice: give each field a name of its own, as in teacher_weight"
        )
    listed = ", ".join(f"{field.type} {field.name}" for field in arguments)
    results = ", ".join(["Tensor"] * result_count)
    return f"(str backend, {listed}) -> ({results})"


def leaves(group: tuple[Any, ...]) -> list[Any]:
    found = []
    for member in group:
        if isinstance(member, tuple):
            found += leaves(member)
        else:
            found.append(member)
    return found


def rebuild(group_type: type[_Group], flat: Iterator[object]) -> _Group:
    """Takes as many leaves from `flat` as a `group_type` has."""
    members = [
        next(flat) if annotation in _LEAF_TYPES else rebuild(annotation, flat)
        for annotation in group_type.__annotations__.values()
    ]
    return group_type(*members)


def pack(results: Sequence[Any], inputs: Sequence[object], like: Tensor) -> tuple[Tensor, ...]:
    """A library op may return neither None nor one of its inputs. Each is replaced by a marker,
    which has no bytes: its shape is (0, _MARK, 0) for None and (0, _MARK, i + 1) for input i."""

    def packed(result: Tensor) -> Tensor:
        for place, forbidden in enumerate([None, *inputs]):
            if result is forbidden:
                return like.new_empty(0, _MARK, place, dtype=torch.uint8)
        return result

    return tuple(map(packed, results))


def unpack(results: Sequence[Tensor], inputs: Sequence[object] = ()) -> list[Any]:
    replaced = [None, *inputs]
    return [replaced[result.shape[-1]] if _is_marker(result) else result for result in results]


def _is_marker(result: Tensor) -> bool:
    """`vmap` may have put more dimensions in front."""
    return result.dtype == torch.uint8 and result.dim() >= 3 and result.shape[-2] == _MARK
