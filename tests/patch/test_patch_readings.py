"""Patched logits answer `argmax`, `max` and `gather` as stock ones do, without being formed."""

import pytest
import torch

import fastctc
from devtools.cases.models import ran
from fastctc._patch.logits.formula import Formula
from logits_cases import KEPT, B, Model, T, V, X, Y, compare, loss

pytestmark = pytest.mark.filterwarnings("ignore:fastctc's ops did not run")
TOKENS = Y.clamp(min=0)[..., None]


@pytest.fixture(autouse=True)
def several_chunks(chunk_rows):
    chunk_rows(4)


@pytest.fixture
def rows_read(monkeypatch):
    """The number of rows in each chunk of logits that was computed outside an op."""
    seen, real = [], Formula.logits_of

    def logits_of(self, layer):
        seen.append(len(layer.input))
        return real(self, layer)

    monkeypatch.setattr(Formula, "logits_of", logits_of)
    return seen


def without_gradient(z):
    with torch.no_grad():
        return z.argmax(-1)


def in_inference_mode(z):
    with torch.inference_mode():
        return z.argmax(-1)


BEST = {
    "argmax": lambda z, m: z.argmax(-1),
    "function": lambda z, m: torch.argmax(z, dim=2, keepdim=True),
    "shifted": lambda z, m: z[:, :-1].argmax(-1),
    "masked": lambda z, m: z[KEPT].argmax(1),
    "no rows": lambda z, m: z[:, :0].argmax(-1),
    "classes first": lambda z, m: z.permute(2, 1, 0).argmax(0),
    "in the middle": lambda z, m: z.mT.max(1, keepdim=True).indices,
    "negated": lambda z, m: (z * -2).argmax(-1),
    "fewer classes": lambda z, m: (z + m.offset)[..., 2:].argmax(-1),
    "largest": lambda z, m: (3 * z.tanh()).max(-1).values,
    "confidence": lambda z, m: torch.max(z.log_softmax(-1), -1)[0],
    "without gradient": lambda z, m: without_gradient(z),
    "inference mode": lambda z, m: in_inference_mode(z),
    "decoded": lambda z, m: fastctc.ctc_greedy_decode(z, [T, 2, 0])[0],
}


@pytest.mark.parametrize("conv", [False, True], ids=["linear", "conv"])
@pytest.mark.parametrize("name", BEST)
def test_best_classes_before_and_after_a_loss(name, conv, formed, rows_read):
    def use(model):
        results = []
        for _ in range(2):  # the second loss notes the classes
            logits = model()
            before = BEST[name](logits, model)
            total = loss(logits[:, 1:], Y[:, 1:])
            results += [total, before, BEST[name](logits, model)]
        return results[0] + results[3], *results

    used = compare(use, conv)
    assert (used.ran, used.declined, formed) == (2, None, [])
    assert max(rows_read, default=0) < B * T


def test_max_has_its_gradient(formed):
    compare(lambda m: loss(z := m()) + z.max(-1).values.square().sum())
    assert not formed


@pytest.mark.parametrize("use", [torch.argmax, lambda z: z.argmax(1), lambda z: z.max(0).values])
def test_over_other_dimensions_they_are_formed(use, formed):
    compare(lambda m: use(m()))
    assert formed


def test_accuracy_in_every_step_repeats_only_the_rows_that_the_loss_skipped(formed, rows_read):
    stock = Model()
    model = Model()
    used = fastctc.patch(model).calls["lm_head"]
    counts = []
    for step in range(5):
        x = X.roll(step, 2)
        logits = model(x)
        loss(logits).backward()
        assert torch.equal(logits.argmax(-1), stock(x).argmax(-1))
        counts.append(sum(rows_read))
        rows_read.clear()
    assert counts == [B * T] + [int((Y < 0).sum())] * 4
    assert (used.ran, formed) == (5, [])


def test_rows_with_nan_get_torchs_classes():
    model = Model().float()
    model.lm_head.bias.data[3] = torch.nan
    fastctc.patch(model)
    for _ in range(2):
        logits = model(X.float())
        loss(logits)
        assert logits.argmax(-1).eq(3).all()


def test_a_changed_weight_is_refused():
    model = Model()
    fastctc.patch(model)
    logits = model()
    model.lm_head.weight.data.neg_()
    with pytest.raises(RuntimeError, match="the head's weight has changed since"):
        logits.argmax(-1)


def minus_logsumexp(z):
    return z.gather(-1, TOKENS)[..., 0] - z.logsumexp(-1)


LOG_PROBS = {
    "log_softmax": lambda m: m().log_softmax(-1).gather(-1, TOKENS),
    "by keyword": lambda m: torch.gather(m().log_softmax(2), dim=2, index=TOKENS),
    "temperature": lambda m: (m()[:, :-1] / 0.7).log_softmax(-1).gather(-1, TOKENS[:, 1:]),
    "several": lambda m: m().log_softmax(-1).gather(-1, torch.cat([TOKENS, V - 1 - TOKENS], -1)),
    "in the middle": lambda m: m().mT.log_softmax(1).gather(1, TOKENS.mT),
    "minus logsumexp": lambda m: minus_logsumexp(m() / 2),
    "capped": lambda m: minus_logsumexp(3 * (m() + m.offset).tanh()),
    "keepdim": lambda m: (z := m().mT).gather(1, TOKENS.mT) * torch.logsumexp(z, 1, True),
    "logits": lambda m: m().gather(-1, TOKENS),
    "two calls": lambda m: minus_logsumexp(m() + m(X.flip(0))),
}


@pytest.mark.parametrize("name", LOG_PROBS)
def test_log_probabilities_are_fused(name, formed):
    used = compare(lambda m: LOG_PROBS[name](m).sin())
    assert (used.ran, used.declined, formed) == (1, None, [])


def test_they_run_on_the_kernels_once_in_each_pass(calls, chunk_rows):
    chunk_rows(B * T // 2)
    model = Model().float()
    fastctc.patch(model)
    minus_logsumexp(model(X.float())).sum().backward()
    assert ran(calls).count("token_chunk") == 2 * 2


@pytest.mark.parametrize("name", ["log_softmax", "minus logsumexp", "capped"])
def test_they_keep_their_second_derivative(name):
    def use(model):
        total = LOG_PROBS[name](model).sin().sum()
        (gradient,) = torch.autograd.grad(total, model.body.weight, create_graph=True)
        return gradient.square().sum()

    assert compare(use).ran == 1


def test_the_gradient_by_the_logits_can_still_be_asked_for():
    def use(model):
        logits = model()
        total = minus_logsumexp(logits).sin().sum()
        return total, torch.autograd.grad(total, logits, retain_graph=True)[0]

    assert compare(use).ran == 1


def edited_in_between(model):
    logits = model()
    picked = logits.gather(-1, TOKENS).detach()
    return logits.add_(1).logsumexp(-1), picked


@pytest.mark.parametrize(
    "use",
    [
        lambda m: m().gather(1, TOKENS.clamp(max=T - 1)),
        lambda m: m().gather(-1, TOKENS[:2]),
        lambda m: m().gather(-1, TOKENS, sparse_grad=False),
        lambda m: m().logsumexp(-1),
        lambda m: loss(z := m()) + z.gather(-1, TOKENS),
        edited_in_between,
    ],
)
def test_other_uses_form_the_logits(use, formed):
    compare(use)
    assert formed


def test_logits_of_one_chunk_are_formed(formed, chunk_rows):
    chunk_rows(B * T)
    assert compare(LOG_PROBS["log_softmax"]).ran == 0
    assert formed


def test_a_head_stops_fusing_if_a_loss_follows_in_every_step():
    model = Model()
    used = fastctc.patch(model).calls["lm_head"]
    for _ in range(6):
        logits = model()
        (minus_logsumexp(logits).sum() + loss(logits)).backward()
    assert used.ran == 2 * 3


@pytest.mark.parametrize("widened", [False, True])
def test_half_precision_keeps_torchs_dtypes(widened):
    results = []
    for patched in (False, True):
        model = Model().float()
        report = fastctc.patch(model) if patched else None
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(X.float())
            results.append(minus_logsumexp(logits.float() if widened else logits))
    torch.testing.assert_close(*results, rtol=0, atol=0.03)
    assert report.calls["lm_head"].ran == 1
