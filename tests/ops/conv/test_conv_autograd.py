"""The convolutions among torch's other machinery."""

import pytest
import torch

import fastctc
from devtools.cases.conv import (
    assert_matches,
    assert_same_bits,
    depthwise_case,
    expected,
    gate_case,
    ours,
    run,
    upstream_for,
)
from fastctc.backends import cpu

DEPTHWISE, GATE = depthwise_case(2, 7, 8, 4, gate=True), gate_case(2, 7, 8, 4)
on_both_ops = pytest.mark.parametrize("case", [DEPTHWISE, GATE], ids=["depthwise", "gate"])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


def leaves(case, device="cpu"):
    return {k: v.to(device, copy=True).requires_grad_() for k, v in case.items()}


@pytest.mark.parametrize(
    ("make", "options"),
    [(depthwise_case, {"residual": True}), (gate_case, {"activation": "gelu", "dropout_p": 0.3})],
)
def test_gradcheck(make, options):
    case = leaves(make(2, 4, 3, 2, dtype=torch.float64))

    def op(*tensors):
        torch.manual_seed(0)
        return ours(**dict(zip(case, tensors, strict=True)), lengths=[4, 3], **options)

    assert torch.autograd.gradcheck(op, list(case.values()))


@on_both_ops
@pytest.mark.parametrize("compiled", [False, True])
def test_no_gradient_is_computed_that_nobody_needs(monkeypatch, case, compiled):
    asked, real = [], cpu.backend.conv_backward
    monkeypatch.setitem(
        vars(cpu.backend), "conv_backward", lambda *args: asked.append(args[3]) or real(*args)
    )
    op = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not op(**leaves(case)).requires_grad
    run(case, op=op, frozen=case.keys() - {"weight"})
    (grads,) = asked
    assert [name for name, grad in grads._asdict().items() if grad is not None] == ["weight"]


def test_backward_twice_after_the_lengths_changed(device):
    tensors, lengths = leaves(GATE, device), torch.tensor([7, 3], device=device)
    out = ours(**tensors, lengths=lengths)
    lengths.fill_(10**6)
    out *= 0.5
    for _ in range(2):
        out.backward(upstream_for(GATE).to(device), retain_graph=True)
    actual = {"out": 2 * out.detach().cpu()} | {k: v.grad.cpu() for k, v in tensors.items()}
    assert_matches(actual, expected(GATE, lengths=[7, 3]))


def test_only_the_inputs_and_the_frames_stats_are_saved(device):
    tensors = leaves(GATE, device)
    out = ours(**tensors, activation="gelu", dropout_p=0.1, lengths=[7, 3])
    inputs = {tensor.data_ptr() for tensor in tensors.values()}
    saved = [tensor for tensor in out.grad_fn.saved_tensors if tensor is not None]
    shapes = [tensor.shape for tensor in saved if tensor.data_ptr() not in inputs]
    assert sorted(shapes) == [(), (2,), (2, 7, 2)]


def test_a_time_major_view_gets_a_time_major_gradient():
    x = GATE["x"].transpose(0, 1).contiguous().transpose(0, 1)
    assert run(GATE | {"x": x})["x"].stride() == x.stride()


@on_both_ops
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_autocast(device, case, dtype):
    """The frames are cast, as by F.conv1d. float32 parameters and their gradients are not."""
    rounded = {k: v.half() if k in ("x", "gate") else v for k, v in case.items()}
    given = {k: v.to(dtype) if k in ("x", "gate") else v for k, v in case.items()}
    upstream = upstream_for(rounded)
    op = torch.autocast(device.type, torch.float16)(ours)
    actual = run(given, device, op=op, upstream=upstream)
    assert actual["out"].dtype == torch.float16
    assert all(actual[name].dtype == tensor.dtype for name, tensor in given.items())
    assert_matches({k: v.to(rounded.get(k, v)) for k, v in actual.items()}, expected(rounded))


def test_a_loss_scaler_skips_the_step_that_overflows():
    module = fastctc.ConvGate(16, 3)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    for scale, steps in [(2.0**40, False), (2.0**8, True)]:
        scaler, before = torch.amp.GradScaler("cpu", init_scale=scale), module.conv.weight.clone()
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = module(GATE["x"]).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        assert torch.equal(module.conv.weight, before) != steps


@pytest.mark.release
def test_inductor_with_changing_shapes_and_dropout():
    gate = fastctc.ConvGate(16, 5, activation="gelu", dropout_p=0.5)
    merge = fastctc.DepthwiseConv1d(8, 4, residual=True)

    def layers(x, lengths):
        gated = gate(x.transpose(0, 1), lengths)
        return merge(gated, lengths), gated

    compiled = torch.compile(layers, fullgraph=True, dynamic=True)
    for turn, (batch, time) in enumerate([(2, 11), (3, 30), (6, 17)]):
        x = torch.randn(time, batch, 16, requires_grad=True)
        inputs, lengths = [x, *gate.parameters(), *merge.parameters()], time - torch.arange(batch)
        with torch._dynamo.config.patch(error_on_recompile=turn > 0):
            torch.manual_seed(turn)
            (out, gated), (other, _) = compiled(x, lengths), compiled(x, lengths)
            torch.manual_seed(turn)
            assert torch.equal(compiled(x, lengths)[0], out)
        assert not torch.equal(out, other)
        # Inductor has its own way from torch's generator to the seed, and so its own mask.
        wanted = merge(gate.eval()(x.transpose(0, 1), lengths) * (gated != 0) * 2, lengths)
        gate.train()
        results = [(y, *torch.autograd.grad(y.square().sum(), inputs)) for y in (out, wanted)]
        torch.testing.assert_close(*results)


def test_compiled_with_the_input_as_its_own_gate_lists_and_errors():
    def op(x, weight, bias, lengths):
        return fastctc.depthwise_conv1d(x, weight, bias, lengths=lengths, padding=(1, 2), gate=x)

    case = depthwise_case(2, 7, 8, 4)
    compiled = torch.compile(op, fullgraph=True, backend="aot_eager")
    assert_same_bits(run(case, op=compiled, lengths=[7, 3]), run(case, op=op, lengths=[7, 3]))
    with pytest.raises(ValueError, match="lengths is 8 for sample 0"):
        compiled(**case, lengths=torch.tensor([8, 3]))


def test_compiled_with_dynamic_weights_under_autocast():
    op = torch.autocast("cpu", torch.bfloat16)(ours)
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled = torch.autocast("cpu", torch.bfloat16)(compiled)
    for case in (GATE, gate_case(3, 9, 5, 7)):
        options = dict(eps=1e-3, activation="silu")
        assert_same_bits(run(case, op=compiled, **options), run(case, op=op, **options))


def test_two_compiled_gates_with_the_same_settings():
    def twice(x, dropout_p, **rest):
        first = ours(x=x, dropout_p=dropout_p, **rest)
        return ours(x=torch.cat([first, first], -1), dropout_p=dropout_p, **rest)

    compiled = torch.compile(twice, fullgraph=True, dynamic=True, backend="aot_eager")
    for p in (0.1, 0.2):
        results = []
        for op in (compiled, twice):
            torch.manual_seed(1)
            results.append(run(GATE, op=op, dropout_p=p, eps=p / 10))
        assert_same_bits(*results)


def test_dropout_on_the_meta_device():
    module = fastctc.ConvGate(16, 3, dropout_p=0.1, device="meta")
    x = torch.empty(2, 7, 16, device="meta", requires_grad=True)
    out = module(x, [7, 3])
    assert out.shape == (2, 7, 8)
    assert torch.autograd.grad(out.sum(), x)[0].shape == x.shape
