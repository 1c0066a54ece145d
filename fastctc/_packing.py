"""Notes the columns of the data that TRL's SFTTrainer packs.

Packing drops every column but the tokens, while the trainer is being built, and leaves no trace of
them. That is before `patch` can be called, so it could not tell that weights had been lost. This
wraps that one step from the moment that fastctc is imported. The step does just what it did, and
TRL is never imported for it.
"""

import functools
import inspect
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_MODULE = "trl.trainer.sft_trainer"
_NOTE = "_fastctc_packed_columns"


def packed_columns(trainer: object) -> set[str] | None:
    """Those that its data had before packing, or None if it was built before anybody watched."""
    return vars(trainer).get(_NOTE)


def _watch(module: ModuleType) -> None:
    prepare = getattr(getattr(module, "SFTTrainer", None), "_prepare_dataset", None)
    if prepare is None:
        return

    @functools.wraps(prepare)
    def noting(self: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = prepare(self, dataset, *args, **kwargs)
        if inspect.signature(prepare).bind(self, dataset, *args, **kwargs).arguments.get("packing"):
            # A stream may know its columns only from its first row, where TRL has looked too.
            columns = dataset.column_names or next(iter(dataset), ())
            vars(self).setdefault(_NOTE, set()).update(columns)
        return prepared

    module.SFTTrainer._prepare_dataset = noting


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _watch(module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == _MODULE else None
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


def watch() -> None:
    if _MODULE in sys.modules:
        _watch(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _Finder())
