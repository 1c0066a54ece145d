"""The losses do not make the host wait, and CUDA graphs can capture them."""

import pytest
import torch

import fastctc
from ce_cases import assert_all_close, differentiate
from ctc_cases import assert_matches, expected, make_case, run
from gpu_cases import capture, moved, never_waiting, on_both_backends, step_of
from head_cases import KINDS, make_call


def step(x, *rest):
    loss = fastctc.ctc_loss(x, *rest, from_logits=True)
    return loss.detach(), torch.autograd.grad(loss, x)[0]


def test_triton_is_the_automatic_choice(gpu, calls):
    run(make_case(2, 9, 6, 3), gpu)
    assert calls == [("triton", "ctc_forward"), ("triton", "row_gradient")]


@pytest.mark.parametrize("on_host", [False, True])
@on_both_backends
def test_no_synchronisation(device, on_host):
    case = make_case(3, 40, 9, 7)
    x = case.x.to(device).requires_grad_()
    _, *rest = case.concatenated() if on_host else case.to(device)
    step(x, *rest)
    with never_waiting():
        results = step(x, *rest)
    assert_matches([result.cpu() for result in results], expected(case, from_logits=True))


@pytest.mark.parametrize("concatenated", [False, True])
@on_both_backends
def test_a_captured_graph_follows_its_inputs(device, concatenated):
    first, second = (make_case(3, 40, 9, 7, seed=seed) for seed in (0, 1))
    second.target_lengths = first.target_lengths.flip(0)
    if concatenated:
        first, second = first.concatenated(), second.concatenated()
    x, *rest = static = first.to(device)
    graph, results = capture(lambda: step(x.requires_grad_(), *rest), device)
    for buffer, value in zip(static, second, strict=True):
        buffer.detach().copy_(value)
    graph.replay()
    assert_matches([result.cpu() for result in results], expected(second, from_logits=True))


@on_both_backends
def test_a_bad_label_gives_nan_or_with_debugging_an_error(device, monkeypatch):
    case = make_case(2, 9, 6, 3).to(device)
    case.targets[1, 0] = 10**8
    assert fastctc.ctc_loss(*case, reduction="none").isnan().tolist() == [False, True]
    monkeypatch.setenv("FASTCTC_DEBUG", "1")
    with pytest.raises(ValueError, match="label 100000000 in sample 1"):
        fastctc.ctc_loss(*case)


@pytest.mark.parametrize("kind", ["ce-mean", "ce-none", "conditioned-mean"])
@on_both_backends
def test_the_heads_that_skip_no_rows_do_not_synchronise(device, kind):
    step = step_of(moved(make_call(kind), device))
    wanted = step()
    with never_waiting():
        actual = step()
    assert all(map(torch.equal, actual, wanted))


@pytest.mark.parametrize("kind", KINDS)
@on_both_backends
def test_a_captured_head_follows_its_masks(device, kind):
    call = moved(make_call(kind), device)
    graph, results = capture(step_of(call), device)
    if "mask" in call.options:
        call.options["mask"].logical_not_()
    else:
        call.options["input_lengths"][1] -= 1
    graph.replay()
    wanted = differentiate(call, call.inputs, device)
    assert_all_close([result.cpu() for result in results], wanted, 1e-5)


@on_both_backends
def test_a_capture_refuses_lengths_on_the_host(device):
    x, *rest = make_case(2, 9, 6, 3)
    x, targets = x.to(device), rest[0].to(device)
    with pytest.raises(ValueError, match=r"input_lengths must be a tensor on cuda:. during"):
        capture(lambda: fastctc.ctc_loss(x, targets, *rest[1:]), device)
