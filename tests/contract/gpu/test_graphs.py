"""The ops do not make the host wait, and CUDA graphs can capture them."""

import pytest
import torch

import fastctc
from devtools.cases.ctc import assert_matches, expected, make_case
from devtools.cases.heads import Watcher, make_call
from devtools.cases.tokens import (
    assert_all_close,
    differentiate,
    expected_linear,
    make_layer,
    run_linear,
)
from fastctc._linear import selection
from gpu_cases import (
    assert_matches_plain,
    capture,
    example,
    for_every_op,
    moved,
    never_waiting,
    on_both_backends,
    small_tensors,
    step_of,
)


@for_every_op
def test_triton_is_the_automatic_choice(gpu, calls, op):
    step_of(moved(example(op), gpu))()
    assert {backend for backend, _ in calls} == {"triton"}


@pytest.mark.parametrize("on_host", [False, True])
@for_every_op
@on_both_backends
def test_no_synchronisation(device, op, on_host):
    """The heads wait only in calls that are far larger than these."""
    call = example(op)
    step = step_of(moved(call, device, small_tensors(call) if on_host else ()))
    step()
    with never_waiting():
        results = step()
    assert_matches_plain(results, op, call)


@for_every_op
@on_both_backends
def test_a_captured_graph_follows_its_inputs(device, op):
    static, later = moved(example(op), device), example(op, seed=1)
    later.options.update({name: value.flip(0) for name, value in small_tensors(later).items()})
    leaves = static.leaves()
    graph, results = capture(step_of(static, leaves), device)
    for leaf, value in zip(leaves, later.inputs, strict=True):
        leaf.detach().copy_(value)
    for name, value in later.options.items():
        if torch.is_tensor(value):
            static.options[name].copy_(value)
    graph.replay()
    assert_matches_plain(results, op, later)


@for_every_op
@on_both_backends
def test_a_capture_refuses_tensors_on_the_host(device, op):
    call = example(op)
    step_of(moved(call, device))()
    for name in small_tensors(call):
        with pytest.raises(ValueError, match=f"{name} must be a tensor on cuda:. during"):
            capture(step_of(moved(call, device, [name])), device)


def step(x, *rest):
    loss = fastctc.ctc_loss(x, *rest, from_logits=True)
    return loss.detach(), torch.autograd.grad(loss, x)[0]


@on_both_backends
def test_no_synchronisation_for_concatenated_targets_on_the_host(device):
    case = make_case(3, 40, 9, 7)
    x, (_, *rest) = case.x.to(device).requires_grad_(), case.concatenated()
    step(x, *rest)
    with never_waiting():
        results = step(x, *rest)
    assert_matches([result.cpu() for result in results], expected(case, from_logits=True))


@on_both_backends
def test_a_captured_graph_follows_concatenated_targets(device):
    first, second = (make_case(3, 40, 9, 7, seed=seed) for seed in (0, 1))
    second.target_lengths = first.target_lengths.flip(0)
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


@pytest.mark.parametrize("kind", ["ce-mean", "ce-none"])
@on_both_backends
def test_no_synchronisation_with_masks_and_weights(device, kind):
    step = step_of(moved(make_call(kind), device))
    wanted = step()
    with never_waiting():
        actual = step()
    assert all(map(torch.equal, actual, wanted))


@pytest.mark.parametrize("kind", ["ce-mean", "ce-none", "linear-mean", "linear-none", "ctc-none"])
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


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("large", [False, True], ids=["zeroed", "skipped"])
@on_both_backends
def test_only_a_large_head_waits_to_skip_its_masked_rows(device, monkeypatch, large, reduction):
    x, weight, bias = make_layer((20,), 4, 9)
    mask = torch.arange(20) % 4 == 1
    options = dict(target=torch.randint(9, (20,)), mask=mask, reduction=reduction)
    wanted = expected_linear((x, weight, bias), **options)
    if large:
        monkeypatch.setattr(selection, "WORTH_A_WAIT", 20 * 4 * 9)
    poisoned = x.masked_fill(~mask[:, None], torch.nan)
    with Watcher() as watcher:
        actual = run_linear((poisoned, weight, bias), device=device, **options)
    assert_all_close(actual, wanted, 1e-5)
    products = 4 if reduction == "none" else 3
    assert watcher.multiplications == products * (5 if large else 20) * 4 * 9
