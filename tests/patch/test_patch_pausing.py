"""A head stops fusing while its logits are needed after its loss in every step."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fastctc
from devtools.cases.models import assert_same_step, language_model, step, text_batch
from logits_cases import CTC, Model, X, loss

pytestmark = pytest.mark.filterwarnings("ignore:fastctc's ops did not run")


def plain(model):
    logits = model()
    total = loss(logits)
    logits.clone()[:, :-1]  # as wrappers do, which costs nothing
    total.backward()


def consistency(model):
    """icefall's CR-CTC."""
    log_probs = model().log_softmax(-1)
    total = F.ctc_loss(log_probs.transpose(0, 1), *CTC)
    other = log_probs.detach().flip(0)
    (total + F.kl_div(log_probs, other, reduction="sum", log_target=True)).backward()


def metric(model):
    logits = model()
    loss(logits).backward()
    logits[:, :-1].topk(2)


def hooked(model):
    logits = model()
    total = loss(logits)
    logits.register_hook(torch.sin)
    total.backward()


def fused_steps(steps):
    """Whether each was fused, and the head's record. Each gives the stock gradients."""
    stock = Model()
    model = Model()
    used = fastctc.patch(model).calls["lm_head"]
    fused = []
    for run in steps:
        before = used.ran
        run(stock)
        run(model)
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, stock)))
        fused.append(used.ran > before)
    return fused, used


@pytest.mark.parametrize("needing", [consistency, metric, hooked])
def test_it_stops_after_three_steps_and_starts_again(needing):
    fused, used = fused_steps([needing] * 5 + [plain] * 3)
    assert fused == [True] * 3 + [False] * 3 + [True] * 2
    assert "needed after its loss" in used.declined
    assert __file__ in used.declined


def test_a_metric_now_and_then_does_not_stop_it():
    fused, used = fused_steps([metric, metric, plain] * 3)
    assert (all(fused), used.declined) == (True, None)


def test_several_calls_before_one_backward_pass_are_one_step():
    def four_calls(model):
        total = 0
        for _ in range(4):
            logits = model()
            total = total + loss(logits) + logits.square().mean()
        total.backward()

    _, used = fused_steps([four_calls] * 4)
    assert used.ran == 3 * 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_what_it_did_though_the_head_has_stopped_since(reentrant):
    def interleaved(model):
        x = X.clone().requires_grad_()
        waiting = checkpoint(lambda x: loss(model(x)), x, use_reentrant=reentrant)
        for _ in range(4):
            metric(model)
        waiting.backward()

    _, used = fused_steps([interleaved] * 2)
    assert "needed after its loss" in used.declined


def test_threads_share_a_head_that_stops():
    stock = Model()
    model = Model()
    used = fastctc.patch(model).calls["lm_head"]

    def train(model):
        for _ in range(12):
            consistency(model)

    threads = [threading.Thread(target=train, args=[model]) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
        train(stock)
    torch.testing.assert_close(model.lm_head.weight.grad, stock.lm_head.weight.grad)
    assert used.ran < 24


def test_keywords_still_apply():
    pytest.importorskip("transformers")
    model = language_model("gemma2")
    report = fastctc.patch(model)
    batch = text_batch() | dict(token_weight=torch.rand(2, 9), z_loss=0.1)

    def with_accuracy(**batch):
        outputs = model(**batch)
        outputs.logits.topk(2)
        return outputs

    wanted = step(model, batch, with_accuracy)
    for _ in range(4):
        assert_same_step(step(model, batch, with_accuracy), wanted)
    assert [used.ran for used in report.calls.values()] == [5, 3]
