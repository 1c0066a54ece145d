"""ESPnet's gating unit with a mask, which only its later releases have."""

import copy
import inspect

import pytest
import torch

import fastctc
from devtools.cases.models import owsm_model

FRAMES = torch.arange(40)
AT_THE_END = (torch.tensor([[40], [23]]) > FRAMES)[:, None]
AT_THE_START = AT_THE_END.flip(2)


def units(monkeypatch):
    """One from a patched recogniser in training, its record, and a stock copy in float64."""
    home = pytest.importorskip("espnet2.asr.layers.cgmlp")
    stock = home.ConvolutionalSpatialGatingUnit

    class Masked(stock):
        def forward(self, x, gate_add=None, mask_pad=None, cache=None):
            kept, gate = x.chunk(2, -1)
            gate = self.norm(gate).mT
            gate = gate if mask_pad is None else gate * (mask_pad != 0)
            return kept * self.conv(gate).mT

    if "mask_pad" not in inspect.signature(stock.forward).parameters:
        monkeypatch.setattr(home, stock.__name__, Masked)
    model = owsm_model()
    name = "encoder.encoders.0.cgmlp.csgu"
    exact = copy.deepcopy(model.get_submodule(name)).double()
    return model.get_submodule(name), fastctc.patch(model).calls[name], exact
