"""An unreduced head keeps logits of one chunk, and does not compute them again in backward."""

import pytest
import torch
import torch.nn.functional as F

import fastctc
from devtools.cases.heads import expected_head, fused, make_head, run_head
from devtools.cases.tokens import assert_all_close, make_layer
from fastctc._linear.products import Products

N = 12
TARGET = torch.tensor([3, 0, -100, 5, 36, 1, 2, -100, 7, 7, 8, 9])
OPS = {
    "losses": lambda x, w, y: fastctc.linear_cross_entropy(x, w, y, reduction="none"),
    "log-probs": lambda x, w, y: -fastctc.linear_log_probs(x, w, y).log_probs,
}
each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


@pytest.fixture
def projected(monkeypatch):
    """The rows of each product that gives logits."""
    seen, real = [], Products.project

    def project(self, rows, *rest):
        seen.append(len(rows))
        real(self, rows, *rest)

    monkeypatch.setattr(Products, "project", project)
    return seen


def exact(x, weight, upstream):
    leaves = [x.double().requires_grad_(), weight.double().requires_grad_()]
    losses = F.cross_entropy(F.linear(*leaves), TARGET, reduction="none")
    return torch.autograd.grad(losses, leaves, upstream.double())


@each_op
@pytest.mark.parametrize("zeros", [0, 2, 7])
def test_tokens_without_an_upstream_gradient_are_never_used(device, skipping, projected, op, zeros):
    x, weight, _ = make_layer((N,), 5, 37)
    upstream = torch.randn(N)
    upstream[:zeros] = 0
    wanted = exact(x, weight, upstream)
    x[(upstream == 0) | (TARGET < 0)] = torch.nan
    leaves = [x.to(device).requires_grad_(), weight.to(device).requires_grad_()]
    found = torch.autograd.grad(op(*leaves, TARGET.to(device)), leaves, upstream.to(device))
    assert_all_close([gradient.cpu() for gradient in found], wanted)
    if device.type == "cpu":  # where few rows are left, it is quicker to compute those again
        assert projected == ([10, 4] if zeros == 7 else [10])


@each_op
def test_only_the_last_backward_pass_overwrites_them(skipping, projected, op):
    x, weight, _ = make_layer((N,), 5, 37)
    upstream = torch.randn(N)
    wanted = exact(x, weight, upstream)
    leaves = [x.requires_grad_(), weight.requires_grad_()]
    losses = op(*leaves, TARGET)
    for repeats in (True, False):
        assert_all_close(torch.autograd.grad(losses, leaves, upstream, repeats), wanted)
    assert projected == [10, 10]


@each_op
def test_several_chunks_are_computed_again(skipping, projected, chunk_rows, op):
    chunk_rows(5)
    x, weight, _ = make_layer((N,), 5, 37)
    op(x.requires_grad_(), weight, TARGET).sum().backward()
    assert projected == [5, 5] * 2


@pytest.mark.parametrize("out", [None, 5], ids=["linear_ctc_loss", "self_conditioned_ctc"])
def test_a_small_ctc_head_keeps_them_too(projected, out):
    head, labels = make_head(2, 9, 5, 37, 3, out, reduction="none")
    assert_all_close(run_head(head, **labels), expected_head(head, **labels))
    assert projected == [18] * (2 if out else 1)  # the second gives the conditioning's gradient

    leaves = [tensor.requires_grad_() for tensor in head]
    results = fused(*leaves, **labels)
    total = sum(result.sum() for result in results)
    first = torch.autograd.grad(total, leaves, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(total, leaves), first)


def test_frames_that_backward_skips_leave_the_kept_logits_usable(skipping, projected):
    upstream = torch.tensor([0.0, 2.0])
    head, labels = make_head(2, 9, 5, 37, 3, ragged=False, reduction="none", upstream=upstream)
    assert_all_close(run_head(head, **labels), expected_head(head, **labels))
    assert projected == [18]
