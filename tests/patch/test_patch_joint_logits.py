"""A joiner's logits that have no values yet, against the same steps on ordinary logits."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fastctc
from devtools.cases.transducer import joint_logits, next_seed, plain_rnnt, untrained_joiner
from fastctc._patch.logits.joint import Joining, JointProjection
from fastctc._patch.logits.logits import deferred

JOINER, LABELS = untrained_joiner(3, 6, 3, 5, 9, durations=(0, 1, 2))


def put_off(encoder, predictor, weight, bias, dropout=0.0):
    joining = Joining.drawn("tanh", dropout, encoder.device)
    return deferred(JointProjection(encoder, predictor, joining, weight, bias))


def loss_of(op, logits, **options):
    """The labels are cut to whatever is left of the logits."""
    batch, time, states, _ = logits.shape
    frames = LABELS["input_lengths"][:batch].clamp(max=time)
    lengths = LABELS["target_lengths"][:batch].clamp(max=states - 1)
    return op(logits, LABELS["targets"][:batch], frames, lengths, **options)


def assert_same(objective, dropout=0.0, frozen=(), second_order=False):
    """`objective` takes an RNN-T loss and a function that calls the joiner."""

    def results(op, call):
        leaves = [each.double().requires_grad_(i not in frozen) for i, each in enumerate(JOINER)]
        trained = [each for each in leaves if each.requires_grad]
        loss = objective(op, lambda: call(*leaves))
        gradients = torch.autograd.grad(loss, trained, create_graph=second_order)
        if second_order:
            gradients = torch.autograd.grad(sum(each.square().sum() for each in gradients), trained)
        return loss, gradients

    seed = next_seed() if dropout else None
    actual = results(fastctc.rnnt_loss, lambda *joiner: put_off(*joiner, dropout))
    options = dict(activation="tanh", dropout=dropout, seed=seed)
    wanted = results(plain_rnnt, lambda *joiner: joint_logits(*joiner, **options))
    torch.testing.assert_close(actual, wanted)


def rejoined(logits, cut):
    return torch.cat([logits[..., :cut], logits[..., cut:]], -1)


FUSED = {
    "nothing": lambda x: x,
    "all frames": lambda x: x[:, :6],
    "first frames": lambda x: x.narrow(1, 0, torch.tensor(4)).contiguous(),
    "first samples": lambda x: x[:2].squeeze(2),
    "temperature": lambda x: (x / 1.5).log_softmax(-1),
    "bias": lambda x: x + torch.arange(9.0),
    "first classes": lambda x: x[..., :7],
    "rejoined": lambda x: rejoined(x, 6),
    "rejoined with one class": lambda x: rejoined(x, 8),
}
UNFUSED = {
    "last frames": lambda x: x[:, 1:],
    "every other frame": lambda x: x[:, ::2],
    "transposed": lambda x: x[:, :4].transpose(1, 2),
    "reshaped": lambda x: x.reshape(3, 8, 3, 9),
    "samples picked": lambda x: x[torch.tensor([1, 0, 2])],
    "capped": lambda x: x.tanh(),
    "classes exchanged": lambda x: torch.cat([x[..., 6:], x[..., :6]], -1),
    "classes left out": lambda x: torch.cat([x[..., :4], x[..., 5:]], -1),
    "one part scaled": lambda x: torch.cat([x[..., :6], 2 * x[..., 6:]], -1),
    "samples joined": lambda x: torch.cat([x[:1, ..., :6], x[:1, ..., 3:]], 0),
}


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("name", FUSED | UNFUSED)
def test_steps_before_the_loss(name, dropout, formed):
    change = (FUSED | UNFUSED)[name]
    assert_same(lambda op, call: loss_of(op, change(call())), dropout)
    assert len(formed) == (name in UNFUSED)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_fewer_states_are_fused_unless_dropout_would_change(dropout, formed):
    assert_same(lambda op, call: loss_of(op, call()[:, :, :3]), dropout)
    assert len(formed) == bool(dropout)


@pytest.mark.parametrize(
    ("normalised", "options", "is_fused"),
    [
        (True, dict(fused_log_softmax=False), True),
        (False, dict(fused_log_softmax=False), False),
        (True, dict(fused_log_softmax=False, durations=(0, 1, 2)), False),
        (True, dict(durations=(0, 1, 2), sigma=0.1, fastemit_lambda=0.2), True),
        (False, dict(sample_weight=torch.tensor([1.0, 0, 2]), delay_penalty=0.1), True),
    ],
    ids=str,
)
def test_the_losses_options(normalised, options, is_fused, formed):
    def objective(op, call):
        return loss_of(op, call().log_softmax(-1) if normalised else call(), **options)

    assert_same(objective)
    assert bool(formed) != is_fused


@pytest.mark.parametrize("use", ["read", "hooked", "read first"])
def test_every_use_has_the_same_dropout_mask(use):
    def objective(op, call):
        logits = call()
        first = logits.sin().sum() if use == "read first" else 0
        loss = loss_of(op, logits)
        if use == "hooked":
            logits.register_hook(lambda gradient: 2 * gradient)
        return first + loss + (logits.cos().sum() if use == "read" else 0)

    assert_same(objective, dropout=0.3)


@pytest.mark.parametrize("is_read", [False, True])
def test_a_checkpoint_replays_the_mask(is_read, formed):
    def objective(op, call):
        def loss():
            return call().sin().sum() if is_read else loss_of(op, call())

        return checkpoint(loss, use_reentrant=False)

    assert_same(objective, dropout=0.3)
    assert bool(formed) == is_read


@pytest.mark.parametrize("frozen", [(0,), (1,), (0, 1), (2, 3)], ids=str)
def test_frozen_parts(frozen):
    def objective(op, call):
        logits = call()
        return loss_of(op, logits) + logits.sin().sum()

    assert_same(objective, frozen=frozen)


def test_logits_that_are_read_have_a_second_derivative():
    assert_same(lambda op, call: call().sin().sum(), dropout=0.3, second_order=True)


def test_a_dispatch_mode_sees_the_fused_op(formed):
    def objective(op, call):
        with FlopCounterMode(display=False):
            return loss_of(op, call())

    assert_same(objective, dropout=0.3)
    assert not formed


def test_cross_entropy_takes_them_too(formed):
    target = torch.arange(3 * 6 * 4) % 9
    cross_entropy = torch.nn.functional.cross_entropy
    assert_same(lambda op, call: cross_entropy(call().flatten(0, 2), target), dropout=0.3)
    assert not formed
