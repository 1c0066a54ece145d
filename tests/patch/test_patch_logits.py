"""A head's logits in training: every use gives what the stock tensor does, and losses are fused."""

import copy
import io
import pickle
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastctc
from devtools.cases.models import ran
from devtools.cases.tokens import assert_all_close
from logits_cases import CTC, KEPT, B, D, Model, T, V, X, Y, compare, loss

pytestmark = pytest.mark.filterwarnings("ignore:fastctc's ops did not run")


def scaled_in_place(m):
    total = loss(m())
    total *= 3
    return total


FUSED = {
    "flattened": lambda m: loss(m()),
    "by keyword": lambda m: F.cross_entropy(target=Y, input=m().mT, reduction="sum"),
    "permuted": lambda m: F.cross_entropy(m().permute(1, 2, 0), Y.t(), reduction="none").cos(),
    "shifted": lambda m: loss(m()[:, :-1].contiguous(), Y[:, 1:], label_smoothing=0.2),
    "one frame": lambda m: loss(m()[:, -1], Y[:, -1], weight=torch.arange(1.0, V + 1).double()),
    "masked": lambda m: loss(m()[KEPT], Y[KEPT]),
    "picked": lambda m: loss(m()[torch.tensor([2, 2, 0])], Y),
    "capped": lambda m: loss(torch.tanh(2 * m() / 3) * 1.5 * 2),
    "negative cap": lambda m: loss(-2 * m().tanh()),
    "with a bias": lambda m: loss((m() * 3 + m.offset) * 0.5),
    "fewer classes": lambda m: loss((m() + m.offset)[..., 1:6], Y.clamp(max=4)),
    "two calls": lambda m: loss(m() * 2 + m(X.flip(0)) * 0.3),
    "normalised": lambda m: loss(m().log_softmax(-1).unsqueeze(0)),
    "nll": lambda m: F.nll_loss(m().flatten(0, 1).log_softmax(1), Y.flatten()),
    "module": lambda m: nn.CrossEntropyLoss(ignore_index=2)(m().mT, Y.abs() % V),
    "two losses": lambda m: loss(z := m()) + loss(z.clone(), Y.flip(0)),
    "scaled in place": scaled_in_place,
    "ours": lambda m: fastctc.cross_entropy(m(), Y, dim=-1, softcap=2, z_loss=0.1, mask=KEPT),
    "ctc": lambda m: F.ctc_loss(m().log_softmax(-1).transpose(0, 1), *CTC),
    "ctc, scaled": lambda m: nn.CTCLoss(reduction="none")(
        (0.5 * (m() + m.offset)).transpose(0, 1).log_softmax(2), *CTC
    ),
    "our ctc": lambda m: fastctc.ctc_loss(m(), *CTC, from_logits=True, batch_first=True),
    "checkpointed": lambda m: checkpoint(lambda x: loss(m(x).tanh()), X, use_reentrant=False),
    "new tensors": lambda m: loss(z := m()) + z.new_ones(2).sum() + torch.zeros_like(z).sum(),
}


@pytest.mark.parametrize("conv", [False, True], ids=["linear", "conv"])
@pytest.mark.parametrize("name", FUSED)
def test_a_loss_is_fused(name, conv, formed):
    if not (conv and name == "two calls"):
        used = compare(FUSED[name], conv)
        assert (used.ran > 0, used.declined, formed) == (True, None, [])


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def changed_in_place(m):
    z = m()
    row, scaled, copied = z[0], z * 2, z.clone()
    z[:, :, 0] = -1.0
    row.mul_(3)
    return loss(z), z, row, scaled, copied


def changed_through_a_piece(m):
    z = m()
    scaled = z * 2
    z.detach().unbind()[1].zero_()
    return loss(scaled), z, scaled


def reshaped_in_place(m):
    z = m().clone()
    return z.transpose_(0, 1).unsqueeze_(0)[0, 1].sum(), z


def without_gradient(m):
    z = m()
    with torch.no_grad():
        scaled = z * 2
    return loss(scaled + m.offset)


def second_derivative(m):
    (grad,) = torch.autograd.grad(m().square().sum(), m.body.weight, create_graph=True)
    return grad.square().sum()


def with_new_data(m):
    z = m()
    z.data = z.data.clamp(-0.1, 0.1)
    return loss(z)


def with_its_input_reused(m):
    m.lm_head.requires_grad_(False)
    hidden = m.body(X)
    z = m.lm_head(hidden.mT.clone() if isinstance(m.lm_head, nn.Conv1d) else hidden)
    hidden += 1
    return z.sin()


def saved(z):
    torch.save(z.detach(), file := io.BytesIO())
    assert b"fastctc" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()))


def in_inference_mode(m):
    z = m()
    with torch.inference_mode():
        best = z[:, 0].float().argmax(-1)
    return z.mul_(2).square().sum(), best


UNFUSED = {
    "gather": lambda m: m().gather(2, Y.clamp(min=0)[..., None]),
    "as_tensor": lambda m: torch.as_tensor(m()).square(),
    "as_subclass": lambda m: m().as_subclass(torch.Tensor).square(),
    "from C++": lambda m: torch.jit.CompilationUnit("def f(x): return x.sin()\n").f(m()),
    "numpy": lambda m: torch.from_numpy(np.asarray(m().detach()) + m().data.numpy()),
    "dlpack": lambda m: torch.from_dlpack(m().detach()),
    "tolist": lambda m: torch.tensor(m().tolist()),
    "printed": lambda m: torch.tensor(len(f"{m().detach()!r} {m()[0, 0, 0]:.3f}")),
    "saved": lambda m: saved(m()),
    "copied": lambda m: (copy.deepcopy(m().detach()), pickle.loads(pickle.dumps(m().detach()))),
    "cat": lambda m: torch.cat([z := m(), 1 - z * z]),
    "out": lambda m: torch.add(X[..., :1].expand(B, T, V), 1, out=m().detach()),
    "a Function": lambda m: loss(Double.apply(m())),
    "detached": lambda m: loss(m().detach() + m.offset),
    "detached in place": lambda m: loss(m().clone().detach_() + m.offset),
    "without gradient": without_gradient,
    "new data": with_new_data,
    "input reused": with_its_input_reused,
    "checkpointed loss": lambda m: checkpoint(loss, z := m(), use_reentrant=False) + z.max(),
    "in place": changed_in_place,
    "through a piece": changed_through_a_piece,
    "reshaped in place": reshaped_in_place,
    "second derivative": second_derivative,
    "inference mode": in_inference_mode,
    "soft targets": lambda m: F.cross_entropy(m().flatten(0, 1), m.offset.softmax(0).expand(18, V)),
    "over frames": lambda m: F.cross_entropy(m(), torch.ones(B, V, dtype=torch.int64)),
    "mixed up": lambda m: loss(m().contiguous().view(B, V, T).mT),
    "capped twice": lambda m: loss(m().tanh().tanh()),
    "bias after the cap": lambda m: loss(m().tanh() + m.offset),
    "cut after the softmax": lambda m: F.nll_loss(m()[0].log_softmax(1)[:, :3], Y[0].clamp(max=2)),
    "nll of logits": lambda m: F.nll_loss(m().mT, Y),
    "ctc of logits": lambda m: F.ctc_loss(m().transpose(0, 1), *CTC),
    "rounded": lambda m: loss(m().bfloat16().double()),
    "z-loss of normalised": lambda m: fastctc.cross_entropy(m().log_softmax(2).mT, Y, z_loss=1.0),
}


@pytest.mark.parametrize("conv", [False, True], ids=["linear", "conv"])
@pytest.mark.parametrize("name", UNFUSED)
def test_any_other_use_gets_the_stock_logits(name, conv):
    used = compare(UNFUSED[name], conv)
    assert used.ran == 0
    assert used.declined
    assert "did not reach" not in used.declined


STEPS = [
    lambda z, m: z * -1.5,
    lambda z, m: z / 2,
    lambda z, m: z.tanh(),
    lambda z, m: z + m.offset[: z.shape[-1]],
    lambda z, m: z.log_softmax(-1),
    lambda z, m: z.transpose(0, -2),
    lambda z, m: z.flatten(0, -2),
    lambda z, m: z[None].contiguous(),
    lambda z, m: z[..., ::2, :],
    lambda z, m: z[..., 1:] if z.shape[-1] > 3 else z,
    lambda z, m: z[0] if z.dim() > 2 else z,
    lambda z, m: z.clone().mul_(2),
    lambda z, m: z + z,
]


@pytest.mark.parametrize("watched", [False, True])
def test_random_steps(watched):
    fused = 0
    for seed in range(150):

        def use(m, seed=seed):
            chain = [m()]
            for step in random.Random(seed).choices(STEPS, k=seed % 6):
                chain.append(step(chain[-1], m))
            z = chain[-1]
            total = loss(z, torch.arange(z.shape[:-1].numel()) % 3)
            if watched:
                chain[seed % len(chain)].register_hook(torch.sin)
            return total + (z.square().mean() if seed % 3 == 0 else 0), *chain

        fused += compare(use, conv=seed % 5 == 0).ran
    assert fused > 75


def hooked(m, total):
    z, seen = m(), []
    result = total(z)
    z.register_hook(lambda grad: seen.append(grad) or 2 * grad)
    with torch.no_grad():
        z.zero_()  # which the loss has not seen
    result.backward()
    return seen[0]


def retained(m, total):
    result = total(z := m())
    z.retain_grad()
    result.backward(retain_graph=True)
    result.backward()
    return z.grad


def after_reading(m, total):
    result = total(z := m()) + z.logsumexp(-1).square().mean()
    return torch.autograd.grad(result, z)[0]


def by_its_node(m, total):
    result, seen = total(z := m()), []
    z.grad_fn.register_prehook(seen.extend)
    result.backward()
    return seen[0]


def named_as_input(m, total):
    total(z := m()).backward(inputs=[z])
    return z.grad


@pytest.mark.parametrize(
    "total", [loss, lambda z: F.ctc_loss(z.log_softmax(2).transpose(0, 1), *CTC)]
)
@pytest.mark.parametrize(
    "use",
    [
        hooked,
        retained,
        named_as_input,
        after_reading,
        by_its_node,
        lambda m, total: torch.autograd.grad(total(z := m()), z)[0],
    ],
)
def test_the_gradient_by_the_logits_is_there_for_whoever_asks_after_the_loss(use, total):
    assert compare(lambda m: use(m, total)).ran == 1


@pytest.mark.parametrize("frames", [1, T], ids=["few tokens", "many"])
@pytest.mark.parametrize("update", ["fused", "by hand"])
def test_logits_that_are_read_after_the_step_are_those_of_before_it(update, frames, formed):
    def use(m):
        z = (m(X[:, :frames]) + m.offset) * 2
        loss(z, Y[:, :frames]).backward()
        if update == "fused":
            torch.optim.AdamW(m.parameters(), 1.0, fused=True).step()
        for p in m.parameters() if update == "by hand" else ():
            p.data -= p.grad
        assert len(formed) == (frames == 1 and type(z) is not torch.Tensor)  # whichever is smaller
        return z.detach()

    assert compare(use).ran == 1


@pytest.mark.parametrize("change", [lambda w: w.data.add_(1), lambda w: nn.init.zeros_(w)])
def test_a_weight_that_changes_without_a_backward_pass_is_an_error(change):
    fastctc.patch(model := Model())
    z = model()
    change(model.lm_head.weight)
    with pytest.raises(RuntimeError, match="the head's weight has changed since"):
        z.sum()


def test_logits_of_another_call_outlive_the_step_too():
    def use(m):
        earlier = m(X.flip(0))
        loss(m()).backward()
        torch.optim.SGD(m.parameters(), 1.0).step()
        return earlier.detach()

    compare(use)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("keep", [lambda z: z[0, 0].clone(), lambda z: z.detach()[0, 0].clone()])
def test_a_small_copy_keeps_no_weight_alive(keep, when):
    fastctc.patch(model := Model())
    total, (gone,) = loss(z := model()), z._sources
    kept = keep(z) if when == "before" else None
    total.backward()
    kept = keep(z) if when == "after" else kept
    del z
    assert (gone.projection(), kept.shape) == (None, (V,))


def test_a_kept_loss_keeps_nothing_else_alive():
    fastctc.patch(model := Model())
    total, (gone,) = loss((z := model()).tanh()), z._sources
    del z
    total.backward()
    assert gone.projection() is None


@pytest.mark.parametrize("inside", [False, True], ids=["loss outside", "loss inside"])
def test_autocast(inside, calls):
    results = []
    for patched in (False, True):
        model = Model().float()
        patched and fastctc.patch(model)
        with torch.autocast("cpu", torch.bfloat16):
            z = model(X.float())
            total = loss(z) if inside else None
        total = total if inside else loss(z)
        (total + z.float().square().mean()).backward()
        results.append([total, z, model.lm_head.weight.grad, model.body.weight.grad])
    assert [x.dtype for x in results[0]] == [x.dtype for x in results[1]]
    assert_all_close(results[1], [x.double() for x in results[0]], 2e-2)
    assert "token_chunk" in ran(calls)


def test_heads_are_found_by_name_or_named(formed):
    model = nn.ModuleDict({"out": nn.Sequential(nn.Linear(D, 9), nn.ReLU(), nn.Linear(9, V))})
    report = fastctc.patch(model, heads=["out"])
    loss(model["out"](X.float()))
    assert ({name: used.ran for name, used in report.calls.items()}, formed) == ({"out.2": 1}, [])
    with pytest.raises(ValueError, match="heads names 'head', which the model lacks"):
        fastctc.patch(model, heads="head")


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("step", ["plain", "sliced", "capped", "adapter", "normalised", "hooked"])
def test_statistics_beside_the_loss(step, reduction, formed):
    steps = dict(sliced=lambda z: z[..., 2:], capped=lambda z: (z * -0.7).tanh() * -3)
    steps["normalised"] = lambda z: z.log_softmax(-1)

    def use(model):
        model.lm_head.requires_grad_(step != "adapter")
        z = steps.get(step, lambda z: z)(model())
        if step == "adapter":  # a frozen head, with a second one added to it
            model.second = Model()
            if type(model.lm_head) is not nn.Linear:
                fastctc.patch(model.second)
            z = z + model.second(X.flip(0))
        options = dict(dim=-1, reduction=reduction, return_stats=True)
        loss, stats = fastctc.cross_entropy(z, Y.clamp(max=V - 3), **options)
        if step == "hooked":
            z.register_hook(lambda grad: 2 * grad)
        assert type(stats) is fastctc.TokenStats
        return loss, *stats

    assert compare(use).ran == (step != "normalised")
    assert len(formed) == (step == "normalised")
