"""OWSM-CTC (Peng et al., 2024) on fastctc's ops. It needs only torch."""

from fastctc.train.owsm.config import PRESETS, Config
from fastctc.train.owsm.model import Batch, Labels, OwsmCTC

__all__ = ["PRESETS", "Batch", "Config", "Labels", "OwsmCTC"]
