"""Promises that only a GPU can test."""

import pytest
import torch

import fastctc
from ce_cases import assert_all_close, differentiate
from ctc_cases import assert_matches, expected, make_case, run
from head_cases import KINDS, make_call

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

on_both_backends = pytest.mark.parametrize("device", ["triton", "cuda-gpu"], indirect=True)


def step(x, *rest):
    loss = fastctc.ctc_loss(x, *rest, from_logits=True)
    return loss.detach(), torch.autograd.grad(loss, x)[0]


def test_triton_is_the_automatic_choice(calls):
    run(make_case(2, 9, 6, 3), "cuda")
    assert calls == [("triton", "ctc_forward"), ("triton", "row_gradient")]


@pytest.mark.parametrize("on_host", [False, True])
@on_both_backends
def test_no_synchronisation(device, on_host):
    case = make_case(3, 40, 9, 7)
    x = case.x.cuda().requires_grad_()
    _, *rest = case.concatenated() if on_host else case.to("cuda")
    step(x, *rest)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step(x, *rest)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_matches([result.cpu() for result in results], expected(case, from_logits=True))


@pytest.mark.parametrize("concatenated", [False, True])
@on_both_backends
def test_a_captured_graph_follows_its_inputs(device, concatenated):
    first, second = (make_case(3, 40, 9, 7, seed=seed) for seed in (0, 1))
    second.target_lengths = first.target_lengths.flip(0)
    if concatenated:
        first, second = first.concatenated(), second.concatenated()
    x, *rest = static = first.to("cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(x.requires_grad_(), *rest)
    with torch.cuda.graph(graph, stream=stream):
        results = step(x, *rest)
    for buffer, value in zip(static, second, strict=True):
        buffer.detach().copy_(value)
    graph.replay()
    assert_matches([result.cpu() for result in results], expected(second, from_logits=True))


@on_both_backends
def test_a_bad_label_gives_nan_or_with_debugging_an_error(device, monkeypatch):
    case = make_case(2, 9, 6, 3).to("cuda")
    case.targets[1, 0] = 10**8
    assert fastctc.ctc_loss(*case, reduction="none").isnan().tolist() == [False, True]
    monkeypatch.setenv("FASTCTC_DEBUG", "1")
    with pytest.raises(ValueError, match="label 100000000 in sample 1"):
        fastctc.ctc_loss(*case)


def on_gpu(call):
    options = {k: v.cuda() if torch.is_tensor(v) else v for k, v in call.options.items()}
    call = call._replace(inputs=[x.cuda() for x in call.inputs], options=options)
    leaves = call.leaves()

    def step():
        loss = call(*leaves)
        return [loss.detach(), *torch.autograd.grad(loss, leaves)]

    return call, step


@pytest.mark.parametrize("kind", ["ce-mean", "ce-none", "conditioned-mean"])
@on_both_backends
def test_the_heads_that_skip_no_rows_do_not_synchronise(device, kind):
    _, step = on_gpu(make_call(kind))
    wanted = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, actual, wanted))


@pytest.mark.parametrize("kind", KINDS)
@on_both_backends
def test_a_captured_head_follows_its_masks(device, kind):
    call, step = on_gpu(make_call(kind))
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    if "mask" in call.options:
        call.options["mask"].logical_not_()
    else:
        call.options["input_lengths"][1] -= 1
    graph.replay()
    wanted = differentiate(call, call.inputs, "cuda")
    assert_all_close([result.cpu() for result in results], wanted, 1e-5)
