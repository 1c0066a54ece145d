"""Faults that users met. tests/contract has those of export and torch.func, for every op."""

import itertools
import math
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fastctc
from devtools.cases.conv import expected, gate_case, run
from devtools.cases.heads import make_head, run_head, unfused
from devtools.cases.ops import AUTOGRAD_OPS
from devtools.cases.tokens import (
    assert_all_close,
    differentiate,
    expected_ce,
    expected_linear,
    run_ce,
    run_linear,
)
from op_cases import assert_right, each_example, example, slow


@pytest.mark.parametrize("strict", [False, slow(True)])
def test_an_exported_loss_module_gives_the_loss_and_trains(device, strict):
    module = fastctc.LinearCrossEntropyLoss(4, 5, device=device)
    x, target = torch.randn(3, 4), torch.tensor([4, -100, 0])
    arguments = (x.to(device), target.to(device))
    exported = torch.export.export(module, arguments, strict=strict).module()
    loss = exported(*arguments)
    value, _, grad = expected_linear([x, module.linear.weight.cpu()], target)
    assert_right([loss, *torch.autograd.grad(loss, list(exported.parameters()))], [value, grad])


@each_example(quick=["cross_entropy"], labels=AUTOGRAD_OPS)
def test_func_grad_and_a_vectorised_jacobian_on_every_backend(device, label):
    case = example(label)
    given = case.mapped(lambda x: x.to(device))
    grads, loss = torch.func.grad_and_value(given.loss(), tuple(range(len(case.inputs))))(
        *given.tensors
    )
    case.check(loss, *grads)
    case.check(
        loss, *torch.autograd.functional.jacobian(given.loss(), given.tensors, vectorize=True)
    )


@pytest.mark.parametrize("out", [None, 2], ids=["loss", "conditioned"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_zero_infinity_does_not_hide_an_overflow_outside_the_labels(device, out, reduction):
    """The labels' logits are -inf, as if the target were impossible, but another class has inf."""
    (*_, cond_weight, cond_bias), labels = make_head(1, 1, 1, 3, 1, 2)
    head = [torch.tensor([[[math.inf]]]), torch.tensor([[-1.0], [-1], [1]]), torch.zeros(3)]
    head += [cond_weight, cond_bias] if out else []
    labels |= dict(targets=torch.tensor([[1]]), zero_infinity=True, reduction=reduction)
    assert run_head(head, op=unfused, **labels)[0].isnan()
    loss, *_, weight_grad, _ = run_head(head, device, **labels)[: 5 if out else 4]
    assert loss.isnan()
    assert weight_grad.isnan().any()
    with torch.no_grad():
        op = fastctc.linear_ctc_loss
        assert op(head[0].to(device), head[1].to(device), **labels).isnan()


@pytest.mark.parametrize("out", [None, 2], ids=["loss", "conditioned"])
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_zero_infinity_does_not_hide_an_overflow_beside_a_masked_label(device, out, value):
    head, labels = make_head(2, 4, 3, 5, 1, out, ragged=False, zero_infinity=True, reduction="none")
    labels["targets"] = torch.tensor([[1], [2]])
    head[2][1] = -math.inf
    assert run_head(head, device, **labels)[0][0] == 0
    head[2][4] = value
    assert run_head(head, op=unfused, **labels)[0].isnan().all()
    assert run_head(head, device, **labels)[0].isnan().all()


@pytest.mark.parametrize("low", [-1e9, torch.finfo(torch.float32).min])
def test_smoothing_when_the_label_has_no_weight_and_a_huge_negative_logit(device, low):
    options = dict(weight=torch.tensor([0.0, 1, 1]), label_smoothing=0.1, reduction="none")
    loss, _ = run_ce(torch.tensor([[low, 1, 2]]), torch.tensor([0]), device, **options)
    assert loss.item() == pytest.approx(0.0542175, rel=1e-5)


@pytest.mark.parametrize("low", [-1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize(("count", "classes"), [(2, 3), (20, 3), (20, 70), slow(3, 2100)])
def test_smoothing_is_unharmed_by_any_class_with_no_weight(device, low, count, classes):
    """Whether it is the label or not, and whether rows are narrow, wide or made by a layer."""
    x, target = torch.randn(count, classes), torch.arange(count) % 3
    weight = torch.rand(classes) + 0.5
    options = dict(weight=weight, label_smoothing=0.1, reduction="none")
    for masked in (0, classes - 1):
        bias = torch.zeros(classes)
        weight.uniform_(0.5, 1.5)[masked], bias[masked] = 0, low
        wanted = expected_ce(x + bias, target, **options)
        assert_all_close(run_ce(x + bias, target, device, **options), wanted)
        layer = [torch.randn(count, 4), torch.randn(classes, 4), bias]
        wanted = expected_linear(layer, target, **options)
        assert_all_close(run_linear(layer, target, device, **options), wanted)


@pytest.mark.parametrize(
    ("dtype", "activation", "channels"),
    [(torch.float32, None, 8), slow(torch.float32, "gelu", 70), slow(torch.bfloat16, None, 70)],
    ids=str,
)
def test_a_frame_whose_variance_overflows_is_right_or_nan(device, dtype, activation, channels):
    """Sample 0 is an ordinary one, and each of the others has a huge value in one frame."""
    case = gate_case(4, 5, channels, 3, dtype=dtype)
    case["x"][1:, 2, -3] = torch.tensor([1e18, 1e20, 3e38], dtype=dtype)
    actual, wanted = run(case, device, activation=activation), expected(case, activation=activation)
    tolerance = 1e-4 if dtype == torch.float32 else 3e-2
    for name in ("out", "x"):
        ours, exact = actual[name].double(), wanted[name]
        right = torch.isclose(ours, exact, rtol=tolerance, atol=tolerance)
        assert right[0].all()
        assert (right | ours.isnan()).all(), name


@pytest.mark.parametrize("order", itertools.permutations(range(3)), ids=str)
def test_blocks_of_several_threads_may_end_in_any_order(calls, order):
    names, case = ["reference", "cpu", "reference"], example("cross_entropy")
    entered, leave = ([threading.Event() for _ in names] for _ in range(2))

    def hold(i):
        with fastctc.use_backend(names[i]):
            entered[i].set()
            leave[i].wait(60)

    threads = [threading.Thread(target=hold, args=(i,), daemon=True) for i in range(3)]
    for thread, event in zip(threads, entered, strict=True):
        thread.start()
        event.wait(60)
    seen = []
    for i in order:
        leave[i].set()
        threads[i].join()
        case.loss()(*case.tensors)
        seen.append(calls[-1][0])
    assert seen == [names[max(order[1:])], names[order[2]], "cpu"]
    exact = example("cross_entropy", dtype=torch.float64)  # which a stuck "cpu" would refuse
    exact.check(*differentiate(exact.loss(), exact.tensors))


INTERRUPTED = """
import signal, sys, torch, fastctc
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
def step(time, size):
    torch.manual_seed(0)
    x, labels = torch.randn(1, time, 32, requires_grad=True), torch.randint(1, 32, (1, size))
    if sys.argv[1] == "ctc_loss":
        return fastctc.ctc_loss(x, labels, [time], [size], from_logits=True, batch_first=True)
    return fastctc.linear_ctc_loss(x, torch.eye(32), labels, [time], [size])
before = step(50, 9)
try:
    print("starting", flush=True)
    while True:
        step(1_000_000, 60_000)
except KeyboardInterrupt:
    print("stopped", flush=True)
assert step(50, 9) == before
"""


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
@pytest.mark.parametrize("op", ["ctc_loss", slow("linear_ctc_loss")])
def test_ctrl_c_stops_a_long_ctc(op):
    """Left alone, one call takes minutes."""
    command = [sys.executable, "-c", INTERRUPTED, op]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "starting\n"
            time.sleep(1.5)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=20)[0] == "stopped\n"
            assert process.returncode == 0
        finally:
            process.kill()


@pytest.mark.parametrize(("reduction", "products"), [("mean", 3), ("none", 4)])
@pytest.mark.parametrize("ignored", [0, 3])
def test_flops_of_a_fused_head(device, skipping, monkeypatch, reduction, products, ignored):
    monkeypatch.setattr("fastctc._linear.selection.WORTH_A_WAIT", 0)  # so that a GPU skips rows too
    layer, target = [torch.randn(8, 4), torch.randn(10, 4)], torch.arange(8)
    target[:ignored] = -100
    with FlopCounterMode(display=False) as counter:
        actual = run_linear(layer, target, device, reduction=reduction)
    assert counter.get_total_flops() == products * 2 * (8 - ignored) * 4 * 10
    assert_all_close(actual, expected_linear(layer, target, reduction=reduction))


def test_flops_of_a_convolution(device):
    x, weight = torch.randn(2, 9, 8), torch.randn(8, 1, 3)
    with FlopCounterMode(display=False) as counter:
        differentiate(fastctc.depthwise_conv1d, [x, weight], device, lengths=[9, 4])
    assert counter.get_total_flops() == 3 * 2 * (9 + 4) * 8 * 3
