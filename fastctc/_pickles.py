"""Keeps pickles loading when the private layout changes."""

import sys
from types import ModuleType

import torch

# Where earlier releases defined each module, as their pickles say.
_FORMER_HOMES = {
    "fastctc._ce.api": ["CrossEntropyLoss"],
    "fastctc._conv.api": ["ConvGate", "DepthwiseConv1d"],
    "fastctc._ctc.api": ["CTCLoss"],
    "fastctc._linear_ce.api": ["LinearCrossEntropyLoss"],
    "fastctc._linear_ctc.api": ["LinearCTCLoss"],
}


def publish(package: ModuleType) -> None:
    """New pickles get the public path of each class and function, and old paths lead there too."""
    for name in package.__all__:
        if callable(member := vars(package).get(name)):
            member.__module__ = package.__name__
    for home in (*_FORMER_HOMES, "fastctc._ce.normalizer"):
        sys.modules[home] = sys.modules[home.rpartition(".")[0]] = package
        sys.modules[f"{home.rpartition('.')[0]}.function"] = package.autograd
    # Whoever allowed one of these classes for `weights_only` loading allowed it by its old path.
    for home, names in _FORMER_HOMES.items():
        torch.serialization.add_safe_globals([(getattr(package, n), f"{home}.{n}") for n in names])
