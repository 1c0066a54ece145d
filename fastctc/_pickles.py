"""Keeps pickles loading, wherever the classes in them are defined today.

A new pickle names only `fastctc` itself: a public class, or `restore_swap` with a key from `KEYS`.
Pickles of earlier releases name private paths and lack some attributes. All that is there only for
them is in the second half of this file.
"""

import functools
import importlib
import pickle
import pkgutil
import sys
from types import ModuleType
from typing import Any

import torch
from torch import nn

_LIBRARIES = "fastctc._patch.libraries"

# Each key, and where its class is in that package today. When a class moves or gets a new name,
# change only the right side. A new key may be any unused "group.Name". The first releases named
# these classes by their paths, which were "fastctc._patch." and the key.
KEYS = {
    "causal_lm.CausalLM": "transformers.model:ModelWithLoss",
    "collating.WeightCollator": "transformers.trainer.collating:WeightCollator",
    "conformer.ConvolutionModule": "conformer.module:ConvolutionModule",
    "espnet_attention.LabelSmoothingLoss": "espnet.attention:LabelSmoothingLoss",
    "espnet_conv.GatingMlp": "espnet.gating:GatingMlp",
    "espnet_conv.GatingUnit": "espnet.gating:GatingUnit",
    "espnet_conv.GatingUnitOfRecogniser": "espnet.gating:GatingUnitOfRecogniser",
    "espnet_conv.Gelu": "espnet.gating:Gelu",
    "espnet_conv.TransposedConv": "espnet.gating:TransposedConv",
    "espnet_ctc.Asr": "espnet.conditioning:AsrModel",
    "espnet_ctc.Conditioning": "espnet.conditioning:ConditioningLayer",
    "espnet_ctc.Ctc": "espnet.ctc:Ctc",
    "espnet_ctc.FirstLayer": "espnet.conditioning:FirstLayer",
    "espnet_ctc.Owsm": "espnet.conditioning:OwsmModel",
    "heads.Head": "heads:LinearHead",
    "heads.PointwiseHead": "heads:PointwiseHead",
    "heads.ShardedHead": "torch.tensor_parallel:ShardedHead",
    "hybrid_lm.Mixer": "transformers.hybrid.mixer:Mixer",
    "hybrid_lm.PackingMixer": "transformers.hybrid.mixer:PackingMixer",
    "hybrid_packing.Backbone": "transformers.hybrid.packing:Backbone",
    "keywords.Refusing": "transformers.refusing:Refusing",
    "keywords.RefusingForLiger": "transformers.refusing:RefusingForLiger",
    "smoothing.Smoother": "transformers.trainer.smoothing:Smoother",
    "torch_modules.CTCLoss": "torch.losses:CTCLoss",
    "torch_modules.CrossEntropyLoss": "torch.losses:CrossEntropyLoss",
    "torch_modules.DepthwiseConv1d": "torch.convolution:DepthwiseConv1d",
    "trainer.Served": "transformers.trainer.trainer:Served",
    "subsampling.CohereSubsampling": "subsampling.swaps:CohereSubsampling",
    "subsampling.NemoSubsampling": "subsampling.swaps:NemoSubsampling",
    "subsampling.ParakeetSubsampling": "subsampling.swaps:ParakeetSubsampling",
    "transducer.EspnetJoiner": "transducer.espnet:EspnetJoiner",
    "transducer.NemoJoiner": "transducer.nemo:NemoJoiner",
    "transducer.NumbaRnntLoss": "transducer.nemo:NumbaRnntLoss",
    "transducer.NumbaTdtLoss": "transducer.nemo:NumbaTdtLoss",
    "transducer.PytorchRnntLoss": "transducer.nemo:PytorchRnntLoss",
    "transducer.PytorchTdtLoss": "transducer.nemo:PytorchTdtLoss",
    "transducer.RnntModel": "transformers.transducer.model:RnntModel",
    "transducer.TdtModel": "transformers.transducer.model:TdtModel",
    "transducer.TorchaudioJoiner": "transducer.torchaudio:TorchaudioJoiner",
    "transducer.TorchaudioLoss": "transducer.torchaudio:TorchaudioLoss",
    "transducer.TransformersJoiner": "transformers.transducer.joiner:TransformersJoiner",
    "transducer.WarpLoss": "transducer.warp:WarpLoss",
    "trl_head.TrlModel": "trl.head:TrlModel",
}
# Every name that a pickle may have. Those added here are read, and no longer written.
_STORED_NAMES = KEYS | {
    "causal_lm.Head": KEYS["heads.Head"],
    "transformers_ctc.CtcModel": KEYS["causal_lm.CausalLM"],
    "transformers_ctc.InForward": KEYS["causal_lm.CausalLM"],
    "transformers_ctc.InLossFunction": KEYS["causal_lm.CausalLM"],
}
_KEYS_BY_PATH = {f"{_LIBRARIES}.{path}": key for key, path in KEYS.items()}


def key_of(cls: type) -> str:
    path = f"{cls.__module__}:{cls.__qualname__}"
    if path not in _KEYS_BY_PATH:
        raise pickle.PicklingError(f"{path} has no key: add a row to KEYS in fastctc/_pickles.py")
    return _KEYS_BY_PATH[path]


def _class_of(key: str) -> Any:
    return pkgutil.resolve_name(f"{_LIBRARIES}.{_STORED_NAMES[key]}")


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
    """Gives each class and function of `fastctc` its public path, which pickles then name."""
    for name in package.__all__:
        member = vars(package).get(name)
        if callable(member):
            member.__module__ = package.__name__
    vars(package)["restore_swap"] = restore_swap
    _open_former_modules(package)


def publish_patch() -> None:
    """Does the same for `fastctc._patch`, which is imported only when it is needed. A pickle that
    names a path inside that package imports the package first, and so runs this."""
    api = importlib.import_module("fastctc._patch.api")
    for member in (api.PatchReport, api.patch, api.unpatch):
        member.__module__ = "fastctc"
    _open_former_swaps(api)


# The rest is for the pickles of earlier releases.

# Where they defined each public module.
_FORMER_HOMES = {
    "fastctc._ce.api": ["CrossEntropyLoss"],
    "fastctc._ce.normalizer": [],
    "fastctc._conv.api": ["ConvGate", "DepthwiseConv1d"],
    "fastctc._ctc.api": ["CTCLoss"],
    "fastctc._linear_ce.api": ["LinearCrossEntropyLoss"],
    "fastctc._linear_ctc.api": ["LinearCTCLoss"],
}


def _open_former_modules(package: ModuleType) -> None:
    package.DepthwiseConv1d.activation = None  # an attribute that the first ones lacked
    for home, names in _FORMER_HOMES.items():
        # A pickle may also name one of our functions, which a user's module holds.
        folder = home.rpartition(".")[0]
        sys.modules[folder] = package
        sys.modules[home] = package
        sys.modules[f"{folder}.function"] = package.autograd
        # Whoever allowed a class for `weights_only` loading allowed it by its old path.
        for name in names:
            torch.serialization.add_safe_globals([(getattr(package, name), f"{home}.{name}")])


def _open_former_swaps(api: ModuleType) -> None:
    api.PatchReport.__setstate__ = _fill_report
    for group in {key.partition(".")[0] for key in _STORED_NAMES}:
        former = ModuleType(f"fastctc._patch.{group}")
        vars(former)["__getattr__"] = functools.partial(_former_class, group)
        sys.modules.setdefault(former.__name__, former)
    # These did what `restore_swap` does.
    vars(sys.modules["fastctc._patch.swap"])["_blank"] = _restore_former_module
    vars(sys.modules["fastctc._patch.trainer"])["_blank"] = _restore_former_trainer


def _former_class(group: str, name: str) -> Any:
    key = f"{group}.{name}"
    if key not in _STORED_NAMES:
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
