"""On a GPU the CTC heads skip frames by the host's lengths, and share copies of their weights."""

import contextlib
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from devtools.cases.heads import expected_head, fused, make_head
from devtools.cases.tokens import assert_all_close
from fastctc._linear.copies import Copies
from fastctc._linear.products import Products
from gpu_cases import capture, never_waiting, on_both_backends

MASKS = {"none": {}, "weight": dict(sample_weight=torch.tensor([1.0, 2, 0]))}
MASKS["normalizer"] = dict(normalizer=torch.tensor(0.0))


@pytest.mark.parametrize("lengths", [[6, 4, 5], [6, 6, 6], [0, 0, 0]], ids=str)
@pytest.mark.parametrize(
    ("reduction", "mask"), [*(("sum", m) for m in MASKS), ("none", "none"), ("none", "weight")]
)
@on_both_backends
def test_the_hosts_lengths_skip_frames_without_a_wait(
    device, chunk_rows, monkeypatch, reduction, mask, lengths
):
    chunk_rows(8)
    head, labels = make_head(3, 6, 4, 9, 2, reduction=reduction, zero_infinity=True, **MASKS[mask])
    labels["input_lengths"] = torch.tensor(lengths)
    upstream = torch.tensor([0.0, 1, 2] if reduction == "none" else 0.7)
    wanted = expected_head(head, **labels, upstream=upstream) if mask != "normalizer" else None
    head[0][torch.arange(6) >= labels["input_lengths"][:, None]] = torch.nan
    if mask != "none":
        head[0][2] = torch.nan

    leaves, upstream = [x.to(device).requires_grad_() for x in head], upstream.to(device)
    labels |= {name: labels[name].to(device) for name in ("targets", *MASKS[mask])}
    fused(*leaves, **labels)
    projected, project = [], Products.project
    monkeypatch.setattr(Products, "project", lambda *a: [projected.append(len(a[1])), project(*a)])
    with never_waiting():
        loss = fused(*leaves, **labels)
        labels["input_lengths"].fill_(1)  # which backward must not see
        actual = [loss.detach(), *torch.autograd.grad(loss, leaves, upstream)]
    actual = [x.cpu() for x in actual]
    assert_all_close(actual, wanted or [torch.zeros_like(x).double() for x in actual])
    assert sum(projected) == sum(lengths) * (2 if reduction == "none" else 1)


class Model:
    """Two self-conditioned heads and a last one, on one pair of layers."""

    def __init__(self, device):
        (x, *layers), labels = make_head(2, 5, 8, 21, 2, 8, ragged=False)
        self.x, self.layers = x.to(device), [nn.Parameter(p.to(device)) for p in layers]
        self.labels = {name: value.to(device) for name, value in labels.items()}

    def conditioned(self, x):
        return fused(x, *self.layers, **self.labels)

    def __call__(self, run=lambda f, x: f(x)):
        x, total = self.x.clone().requires_grad_(), 0
        for _ in range(2):
            loss, conditioning = run(self.conditioned, x)
            x, total = x + conditioning, total + loss
        return total + fused(x, *self.layers[:2], **self.labels)

    def step(self, *run, cache=True):
        with autocast(cache):
            loss = self(*run)
        return [loss.detach(), *torch.autograd.grad(loss, self.layers)]


def autocast(cache=True):
    return torch.autocast("cuda", torch.bfloat16, cache_enabled=cache)


@pytest.fixture
def made(monkeypatch):
    """A weak reference to each copy that was made to be shared."""
    seen, get = [], Copies.get

    def noting(self, weight, kind, make):
        return get(self, weight, kind, lambda: (seen.append(weakref.ref(x := make())), x)[1])

    monkeypatch.setattr(Copies, "get", noting)
    return seen


def test_each_direction_copies_each_weight_once_and_then_frees_it(gpu, made):
    model = Model(gpu)
    wanted = model.step(cache=False)
    made.clear()
    with autocast():
        loss = model()
        assert [copy() is not None for copy in made] == [True] * 2
    assert [copy() for copy in made] == [None] * 2
    actual = [loss, *torch.autograd.grad(loss, model.layers)]
    assert [copy() for copy in made] == [None] * 4
    assert all(map(torch.equal, actual, wanted))


@pytest.mark.parametrize("event", ["region ends", "backward", "optimiser", "version", "data"])
def test_a_changed_weight_is_never_served_stale(gpu, made, event):
    model = Model(gpu)
    with contextlib.ExitStack() as region:
        region.enter_context(autocast())
        first = model()
        if event == "region ends":
            region.close()
            region.enter_context(autocast())
        elif event == "backward":
            first.backward()
        elif event == "optimiser":
            torch.optim.SGD(model.layers).step()
        for weight in model.layers:
            if event == "data":
                weight.data = weight.data * 0.5
            else:  # only `detach` shares the version
                (weight.detach() if event == "version" else weight.data).mul_(0.5)
        second = model()
    assert made
    assert second == model.step(cache=False)[0] != first


def test_activation_checkpointing_does_not_see_the_sharing(gpu):
    model = Model(gpu)
    actual = model.step(lambda f, x: checkpoint(f, x, use_reentrant=False))
    assert all(map(torch.equal, actual, model.step(cache=False)))


def test_no_copy_outlives_a_compiled_graph(gpu, made):
    """Inductor's CUDA graphs raise if one does."""
    model = Model(gpu)
    x, held = model.x.clone().requires_grad_(), []

    def note(*_):
        held.append(sum(copy() is not None for copy in made))

    x.register_hook(note)
    for run in (torch.compile(model.conditioned, fullgraph=True), model.conditioned):
        with autocast():
            loss, conditioning = run(x)
            note()
        (loss + conditioning.sum()).backward()
    assert held == [0, 0, 2, 2]


def test_a_captured_graph_makes_its_own_copies(gpu):
    model = Model(gpu)
    with autocast():
        graph, loss = capture(lambda: model().detach(), gpu)
    for weight in model.layers:
        weight.data.mul_(0.5)
    graph.replay()
    assert loss == model.step()[0]
