"""A small model with a head, and a comparison of its patched and stock forms."""

import torch
import torch.nn.functional as F
from torch import nn

import fastctc

B = 3
T = 6
D = 4
V = 7
generator = torch.Generator().manual_seed(0)
X = torch.randn(B, T, D, dtype=torch.float64, generator=generator)
Y = torch.randint(V, (B, T), generator=generator).where(torch.arange(T) != 1, -100)
KEPT = torch.rand(B, T, generator=generator) > 0.4
CTC = (torch.tensor([[1, 2], [3, 3], [4, 0]]), [6, 5, 3], [2, 2, 1])


class Model(nn.Module):
    def __init__(self, conv=False):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Linear(D, D)
        self.offset = nn.Parameter(torch.randn(V))
        self.lm_head = nn.Conv1d(D, V, 1) if conv else nn.Linear(D, V)
        self.double()

    def forward(self, x=X):
        hidden = self.body(x).tanh()
        conv = isinstance(self.lm_head, nn.Conv1d)
        return self.lm_head(hidden.mT).mT if conv else self.lm_head(hidden)


def loss(z, y=Y, **options):
    return F.cross_entropy(z.reshape(-1, z.shape[-1]), y.flatten(), **options)


def compare(use, conv=False):
    """`use` takes a model. What it returns, and the gradients, are the same patched and stock."""
    results = []
    for patched in (False, True):
        model = Model(conv)
        report = fastctc.patch(model) if patched else None
        values = use(model)
        values = list(values) if isinstance(values, tuple) else [values]
        if values[0].requires_grad:
            values[0].sum().backward()
        results.append([*values, *(p.grad for p in model.parameters())])
    torch.testing.assert_close(results[1], results[0], rtol=1e-6, atol=1e-9)
    return report.calls["lm_head"]
