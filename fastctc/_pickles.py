"""Keeps pickles loading, wherever the classes in them are defined today.

A new pickle names only `fastctc` itself: a public class, or `restore_swap` with a key from `KEYS`.
Pickles of earlier releases name private paths, which this file leads to today's classes.
"""

import functools
import importlib
import pkgutil
import sys
from types import ModuleType
from typing import Any

import torch
from torch import nn

# Each key, and where its class is in `fastctc._patch.libraries`. When a class moves, change only
# the right side. A new key may be any unused "group.Name".
KEYS = {
    "causal_lm.CausalLM": "transformers.model:CausalLM",
    "collating.WeightCollator": "transformers.trainer.collating:WeightCollator",
    "conformer.ConvolutionModule": "conformer.module:ConvolutionModule",
    "espnet_attention.LabelSmoothingLoss": "espnet.attention:LabelSmoothingLoss",
    "espnet_conv.GatingMlp": "espnet.gating:GatingMlp",
    "espnet_conv.GatingUnit": "espnet.gating:GatingUnit",
    "espnet_conv.GatingUnitOfRecogniser": "espnet.gating:GatingUnitOfRecogniser",
    "espnet_conv.Gelu": "espnet.gating:Gelu",
    "espnet_conv.TransposedConv": "espnet.gating:TransposedConv",
    "espnet_ctc.Asr": "espnet.ctc:Asr",
    "espnet_ctc.Conditioning": "espnet.ctc:Conditioning",
    "espnet_ctc.Ctc": "espnet.ctc:Ctc",
    "espnet_ctc.FirstLayer": "espnet.ctc:FirstLayer",
    "espnet_ctc.Owsm": "espnet.ctc:Owsm",
    "heads.Head": "heads:Head",
    "heads.PointwiseHead": "heads:PointwiseHead",
    "hybrid_lm.Mixer": "transformers.hybrid.mixer:Mixer",
    "hybrid_lm.PackingMixer": "transformers.hybrid.mixer:PackingMixer",
    "hybrid_packing.Backbone": "transformers.hybrid.packing:Backbone",
    "keywords.Refusing": "transformers.keywords:Refusing",
    "keywords.RefusingForLiger": "transformers.keywords:RefusingForLiger",
    "smoothing.Smoother": "transformers.trainer.smoothing:Smoother",
    "torch_modules.CTCLoss": "torch.modules:CTCLoss",
    "torch_modules.CrossEntropyLoss": "torch.modules:CrossEntropyLoss",
    "torch_modules.DepthwiseConv1d": "torch.modules:DepthwiseConv1d",
    "trainer.Served": "transformers.trainer.trainer:Served",
    "trl_head.TrlModel": "trl.head:TrlModel",
}
_KEYS_BY_PATH = {f"fastctc._patch.libraries.{path}": key for key, path in KEYS.items()}

# The keys that earlier releases wrote for what now has another.
_FORMER_KEYS = {
    "causal_lm.Head": "heads.Head",
    "transformers_ctc.CtcModel": "causal_lm.CausalLM",
    "transformers_ctc.InForward": "causal_lm.CausalLM",
    "transformers_ctc.InLossFunction": "causal_lm.CausalLM",
}

# Where earlier releases defined each public module.
_FORMER_HOMES = {
    "fastctc._ce.api": ["CrossEntropyLoss"],
    "fastctc._conv.api": ["ConvGate", "DepthwiseConv1d"],
    "fastctc._ctc.api": ["CTCLoss"],
    "fastctc._linear_ce.api": ["LinearCrossEntropyLoss"],
    "fastctc._linear_ctc.api": ["LinearCTCLoss"],
}


def key_of(cls: type) -> str:
    return _KEYS_BY_PATH[f"{cls.__module__}:{cls.__qualname__}"]


def _class_of(key: str) -> Any:
    path = KEYS[_FORMER_KEYS.get(key, key)]
    return pkgutil.resolve_name(f"fastctc._patch.libraries.{path}")


def restore_swap(key: str, original: type | None = None) -> Any:
    """Returns an empty object for pickle to fill in. Its class is the one with that key, or the
    subclass of `original` that this one makes."""
    cls = _class_of(key)
    if original is not None:
        cls = cls.subclass_of(original)
    return object.__new__(cls)


restore_swap.__module__ = "fastctc"


class PickledByKey:
    """A base for any other class that `patch` leaves in a user's objects."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return restore_swap, (key_of(type(self)),), vars(self)


def publish(package: ModuleType) -> None:
    """Gives each class and function of `fastctc` its public path, and leads old paths there."""
    for name in package.__all__:
        member = vars(package).get(name)
        if callable(member):
            member.__module__ = package.__name__
    vars(package)["restore_swap"] = restore_swap

    for home in (*_FORMER_HOMES, "fastctc._ce.normalizer"):
        folder = home.rpartition(".")[0]
        sys.modules[folder] = package
        sys.modules[home] = package
        sys.modules[f"{folder}.function"] = package.autograd

    # Whoever allowed one of these classes for `weights_only` loading allowed it by its old path.
    for home, names in _FORMER_HOMES.items():
        for name in names:
            torch.serialization.add_safe_globals([(getattr(package, name), f"{home}.{name}")])


def publish_patch() -> None:
    """Does the same for `fastctc._patch`, which is imported only when it is needed. A pickle that
    names a path inside that package imports the package first, and so runs this."""
    api = importlib.import_module("fastctc._patch.api")
    for member in (api.PatchReport, api.patch, api.unpatch):
        member.__module__ = "fastctc"
    api.PatchReport.__setstate__ = _fill_report

    # The first keys were the paths of their classes in that package.
    for group in {key.partition(".")[0] for key in KEYS | _FORMER_KEYS}:
        former = ModuleType(f"fastctc._patch.{group}")
        vars(former)["__getattr__"] = functools.partial(_former_class, group)
        sys.modules.setdefault(former.__name__, former)
    vars(sys.modules["fastctc._patch.swap"])["_blank"] = _restore_former_module
    vars(sys.modules["fastctc._patch.trainer"])["_blank"] = _restore_former_trainer


def _former_class(group: str, name: str) -> Any:
    key = f"{group}.{name}"
    if key not in KEYS and key not in _FORMER_KEYS:
        raise AttributeError(f"module 'fastctc._patch.{group}' has no attribute {name!r}")
    return _class_of(key)


def _fill_report(report: object, state: dict[str, Any]) -> None:
    """The first reports had no `calls`."""
    vars(report).update({"calls": {}} | state)


def _restore_former_module(swap: type, original: type) -> nn.Module:
    """The first swaps stored an attribute on their modules, which `unpatch` would leave behind."""
    module: nn.Module = restore_swap(key_of(swap), original)

    def fill(state: dict[str, Any]) -> None:
        del vars(module)["__setstate__"]
        state.pop("_fastctc_call", None)
        module.__setstate__(state)

    vars(module)["__setstate__"] = fill
    return module


def _restore_former_trainer(original: type) -> Any:
    return restore_swap("trainer.Served", original)
