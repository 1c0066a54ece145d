"""OWSM-CTC (Peng et al., 2024) on fastctc's ops. It needs only torch.

Attributes have ESPnet's names, so that weights load in both directions.
"""

from fastctc.train.owsm.config import PRESETS, Config
from fastctc.train.owsm.model import Batch, Labels, Outputs, OwsmCTC

__all__ = ["PRESETS", "Batch", "Config", "Labels", "Outputs", "OwsmCTC"]
