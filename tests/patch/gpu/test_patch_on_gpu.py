"""Patched models on a GPU, beside the stock ones."""

import copy

import pytest
import torch

import fastctc
from devtools.cases.models import assert_same_step, language_model, other_model, step, text_batch


@pytest.mark.parametrize("kind", ["gemma2", "lfm2", "bert", "wav2vec2"])
def test_a_step_and_the_logits_after_it(kind, gpu, formed):
    pytest.importorskip("transformers")
    causal = kind in ("gemma2", "lfm2")
    stock, batch = (language_model(kind), text_batch()) if causal else other_model(kind)
    stock, batch = stock.to(gpu), {name: value.to(gpu) for name, value in batch.items()}
    report = fastctc.patch(model := copy.deepcopy(stock))
    assert_same_step(step(model, batch), step(stock, batch), 2e-3)
    assert ({used.ran for used in report.calls.values()}, formed) == ({1}, [])
    logits = model(**batch).logits
    assert logits.device == gpu
    torch.testing.assert_close(logits.sin(), stock(**batch).logits.sin(), rtol=0, atol=2e-3)


def test_an_edit_of_the_weight_before_the_loss_gives_nan_without_a_wait(gpu):
    model = torch.nn.ModuleDict({"lm_head": torch.nn.Linear(16, 100)}).to(gpu)
    fastctc.patch(model)
    hidden = torch.randn(8, 16, device=gpu)
    labels = torch.randint(100, (8,), device=gpu)

    def loss(edit):
        logits = model["lm_head"](hidden)
        model["lm_head"].weight.data[33].add_(edit)
        result = torch.nn.functional.cross_entropy(logits, labels)
        result.backward()
        return result

    loss(0.0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [loss(0.0), loss(1.0)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [bool(each.isnan()) for each in losses] == [False, True]
