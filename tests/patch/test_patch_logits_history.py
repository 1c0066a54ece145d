"""What may happen between a head and the end of its backward pass, other than an operator."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from logits_programs import IDENTITIES, Reverse
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

import fastctc
from fastctc._patch.logits import fused
from logits_cases import CTC, Model, X, Y, compare, loss

pytestmark = pytest.mark.filterwarnings("ignore:fastctc's ops did not run")


@pytest.mark.parametrize("conv", [False, True])
@pytest.mark.parametrize("trained", [False, True])
def test_a_head_trains_if_it_did_when_it_was_called(trained, conv):
    def use(model):
        model.lm_head.requires_grad_(trained)
        logits = model()
        model.lm_head.requires_grad_(not trained)
        total = loss(logits)
        model.lm_head.requires_grad_(True)
        return total

    assert "frozen, unfrozen or changed" in compare(use, conv).declined


def test_a_bias_keeps_the_history_that_it_had_when_it_was_added():
    def use(model):
        bias = model.offset * 2
        logits = model() + bias
        bias.mul_(3)
        return loss(logits)

    assert compare(use).ran == 0


def test_two_biases_accumulate_their_gradients_apart():
    def use(model):
        loss(model() + model.offset.view(-1)).backward()
        return loss(model())

    assert compare(use).ran == 2


def test_a_penalty_on_the_gradient_by_fused_logits_is_refused():
    fastctc.patch(model := Model())
    logits = model()
    total = loss(logits)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(total, logits, create_graph=True)


@pytest.mark.parametrize("fusable", [False, True])
def test_a_weight_that_is_rebound_before_the_loss_is_not_used(fusable):
    def use(model):
        logits = model()
        model.lm_head.weight.data = torch.ones_like(model.lm_head.weight)
        return loss(logits) if fusable else logits.square().sum()

    assert compare(use).ran == fusable


EDITS = {
    "a row": lambda weight: weight[33].add_(1),
    "an element": lambda weight: weight[33, 2].mul_(1.01),
    "a negated row": lambda weight: weight[33].neg_(),
    "two rows swapped": lambda weight: weight[33:35].copy_(weight[33:35].flip(0)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("use", [loss, torch.sum])
@pytest.mark.parametrize("edit", EDITS)
def test_a_weight_that_is_edited_before_the_loss_is_an_error(edit, use, dtype):
    model = Model()
    model.lm_head = torch.nn.Linear(X.shape[-1], 100)
    fastctc.patch(model.to(dtype))
    logits = model(X.to(dtype))
    EDITS[edit](model.lm_head.weight.data)
    with pytest.raises(RuntimeError, match="the head's weight has changed since"):
        use(logits)


@pytest.mark.parametrize("view", [False, True])
@pytest.mark.parametrize("identity", IDENTITIES)
def test_a_function_is_never_bypassed(identity, view):
    def use(model):
        logits = model()[1:] if view else model()
        return loss(Reverse.apply(logits, identity), Y[view:])

    assert compare(use).ran == 0


def test_a_function_with_the_name_of_ddps_is_not_taken_for_it():
    class _DDPSink(Reverse):
        pass

    assert compare(lambda model: loss(_DDPSink.apply(model(), "clone"))).ran == 0


def test_a_hook_with_the_module_of_fsdps_is_not_taken_for_it():
    def use(model):
        def hook(grad):
            return 2 * grad

        hook.__module__ = "torch.distributed.fsdp"
        logits = model()
        total = loss(logits)
        logits.register_hook(hook)
        return total

    assert compare(use).ran == 1


@pytest.mark.parametrize("module", ["torch.mine", "mine"])
def test_reading_the_node_is_free_and_a_hook_on_it_works_from_any_module(module, monkeypatch):
    unfused = mock.Mock(wraps=fused.unfused)
    monkeypatch.setattr(fused, "unfused", unfused)

    def use(model, hooked):
        logits = model() * 2
        node = eval("logits.grad_fn", {"__name__": module, "logits": logits})
        total = loss(logits)
        if hooked:
            node.next_functions[0][0].register_prehook(lambda grads: (3 * grads[0],))
        return total

    assert compare(lambda model: use(model, hooked=False)).ran == 1
    assert not unfused.called
    assert compare(lambda model: use(model, hooked=True)).ran == 1
    assert unfused.called


def test_the_gradient_by_log_probabilities_is_that_of_nll_loss():
    def use(model):
        log_probs = model().mT.log_softmax(1)
        return torch.autograd.grad(F.nll_loss(log_probs, Y), log_probs)

    assert compare(use).ran == 1


def test_the_gradient_can_be_asked_for_by_its_edge():
    def use(model):
        logits = model()
        edge = get_gradient_edge(logits)
        return torch.autograd.grad(loss(logits), [edge])

    assert compare(use).ran == 1


@pytest.mark.parametrize(
    "nothing", [torch.Tensor.double, torch.Tensor.contiguous, lambda z: z.type_as(X)]
)
def test_a_step_that_does_nothing_in_inference_mode_keeps_the_gradient(nothing):
    def use(model):
        logits = model()
        with torch.inference_mode():
            same = nothing(logits)
        assert same is logits
        return loss(same)

    compare(use)


def test_a_view_from_inference_mode_is_a_view():
    def use(model):
        logits = model()
        with torch.inference_mode():
            rows = logits.reshape(-1)
        assert rows.requires_grad
        return loss(logits)

    compare(use)


SAVING = {
    "z-loss": lambda z: z.logsumexp(-1).square().mean(),
    "kl_div": lambda z: F.kl_div(z.log_softmax(-1), torch.full_like(z, 0.1), reduction="sum"),
    "gather": lambda z: z.log_softmax(-1).gather(2, Y.clamp(min=0)[..., None]).sum(),
}


@pytest.mark.parametrize("other", SAVING)
def test_backward_passes_can_be_repeated(other):
    def use(model):
        logits = model().tanh() * 2
        total = loss(logits)
        more = SAVING[other](logits)
        more.backward(retain_graph=True)
        return total + more

    assert compare(use).ran == 1


def test_a_checkpointed_ctc_loss_with_tensors_for_lengths():
    def ctc(logits):
        lengths = map(torch.tensor, CTC[1:])
        return F.ctc_loss(logits.log_softmax(-1), CTC[0], *lengths)

    def use(model):
        return checkpoint(ctc, model().transpose(0, 1), use_reentrant=False)

    assert compare(use).ran == 0


def test_logits_can_be_edited_after_a_loss_that_was_not_fused():
    def use(model):
        logits = model()[0, 0]
        total = F.cross_entropy(logits, Y[0, 0])
        logits.zero_()
        return total

    assert compare(use).ran == 0


def test_a_loss_has_the_dtype_that_its_logits_were_narrowed_to():
    def ctc(model):
        return F.ctc_loss(model().float().log_softmax(-1).transpose(0, 1), *CTC)

    fastctc.patch(model := Model())
    torch.testing.assert_close(ctc(model), ctc(Model()))


def test_a_reason_names_the_users_line():
    def use(model):
        return model().sin()

    assert compare(use).declined.endswith(f"{__file__}:{use.__code__.co_firstlineno + 1}")
