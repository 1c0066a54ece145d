"""A subclass of one of torch's modules is swapped by what its `forward` is seen to do."""

import torch
import torch.nn.functional as F
from torch import nn

import fastctc


class ThroughAHelper(nn.CrossEntropyLoss):
    def forward(self, x, target):
        return 0.5 * self.plain(x, target)

    def plain(self, x, target):
        return super().forward(x, target)


class OnlyMentionsTorchs(nn.CTCLoss):
    def __init__(self):
        super().__init__()
        self.log = []

    def forward(self, x, *labels, plain=False):
        self.log.append(x.shape)
        return super().forward(x, *labels) if plain else x.mean()


class OnlyKeywords(nn.CTCLoss):
    def forward(self, *, x, labels):
        return super().forward(x, *labels)


def test_a_loss_that_calls_torchs_through_a_helper():
    x, target = torch.randn(4, 5), torch.arange(4)
    report = fastctc.patch(loss := ThroughAHelper())
    torch.testing.assert_close(loss(x, target), 0.5 * F.cross_entropy(x.double(), target).float())
    assert report.calls[""].ran == 1


def test_a_loss_that_does_not_call_torchs_is_left_and_sees_no_trial():
    model = nn.ModuleDict(dict(own=OnlyMentionsTorchs(), other=OnlyKeywords()))
    report = fastctc.patch(model)
    assert (list(report.left), list(report.swapped)) == (["own"], ["other"])
    assert model.own.log == []
