"""Notes the columns of the data that TRL's SFTTrainer packs.

Packing drops every column but the tokens, while the trainer is being built, and leaves no trace of
them. That is before `patch` can be called, so it could not tell that weights had been lost. This
wraps that one step from the moment that fastctc is imported. The step does just what it did, and
TRL is never imported for it.
"""

import functools
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Protocol

_MODULE = "trl.trainer.sft_trainer"
_NOTE = "_fastctc_packed_columns"


class _Dataset(Protocol):
    column_names: list[str] | None

    def __iter__(self) -> Iterator[Mapping[str, object]]: ...


def packed_columns(trainer: object) -> set[str] | None:
    """Those that its data had before packing, or None if it was built before anybody watched."""
    return vars(trainer).get(_NOTE)


def watch() -> None:
    """Wraps the step now if TRL has been imported, and otherwise as soon as it is."""
    if _MODULE in sys.modules:
        _wrap_preparation(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _Finder())


def _wrap_preparation(module: ModuleType) -> None:
    trainer_class = getattr(module, "SFTTrainer", None)
    prepare = getattr(trainer_class, "_prepare_dataset", None)
    if prepare is None:
        return

    @functools.wraps(prepare)
    def noting(self: object, dataset: _Dataset, *args: object, **kwargs: object) -> object:
        prepared = prepare(self, dataset, *args, **kwargs)
        given = inspect.signature(prepare).bind(self, dataset, *args, **kwargs).arguments
        if given.get("packing"):
            vars(self).setdefault(_NOTE, set()).update(_columns_of(dataset))
        return prepared

    module.SFTTrainer._prepare_dataset = noting


def _columns_of(dataset: _Dataset) -> Iterable[str]:
    """A stream may know them only from its first row, where TRL has looked too."""
    return dataset.column_names or next(iter(dataset), ())


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _wrap_preparation(module)


class _Finder:
    """Gives that one module our loader, and leaves all others to the usual finders."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _MODULE:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec
