"""`causal_conv1d_fn`, which has the causal-conv1d package's arguments."""

import inspect
import re

import pytest
import torch
import torch.nn.functional as F

from devtools.cases.conv import (
    assert_matches,
    assert_same_bits,
    depthwise_case,
    expected,
    packed,
    run,
)
from fastctc import causal_conv1d_fn
from op_cases import slow

ones = torch.ones


def case_of(batch, time, channels, size, *, state=False, **how):
    """In the package's layout."""
    case = depthwise_case(batch, time, channels, size, state=size - 1 if state else None, **how)
    case |= {"x": case["x"].mT.contiguous(), "weight": case["weight"][:, 0]}
    return case | ({"initial_states": case.pop("initial_state").mT} if state else {})


def plain(x, weight, bias=None, initial_states=None, return_final_states=False, activation=None):
    halo = weight.shape[1] - 1
    frames = F.pad(x, (halo, 0)) if initial_states is None else torch.cat([initial_states, x], 2)
    y = F.conv1d(frames, weight[:, None], bias, groups=len(weight))
    y = F.silu(y) if activation else y
    return (y, frames[..., x.shape[2] :]) if return_final_states else y


def joined(function):
    """With the final states after the result, so that both get an upstream gradient."""
    return lambda **given: torch.cat(function(**given, return_final_states=True), 2)


def compare(case, op, oracle, device="cpu", **options):
    shape = oracle(**{k: v.double() for k, v in case.items()}, **options).shape
    options["upstream"] = torch.randn(shape).to(case["x"].dtype)
    assert_matches(run(case, device, op=op, **options), expected(case, op=oracle, **options))


def test_the_signature_is_the_packages():
    parameters = inspect.signature(causal_conv1d_fn).parameters.values()
    names = "x weight bias seq_idx initial_states return_final_states final_states_out activation"
    assert [p.name for p in parameters] == names.split()
    assert {p.kind for p in parameters} == {inspect.Parameter.POSITIONAL_OR_KEYWORD}


@pytest.mark.parametrize(("size", "activation"), [(4, "swish"), (7, None)])
def test_values_and_gradients(device, size, activation):
    compare(case_of(2, 37, 19, size), causal_conv1d_fn, plain, device, activation=activation)


@pytest.mark.parametrize("state", [False, True])
@pytest.mark.parametrize(("time", "size"), [(9, 4), (3, 4), (2, 4), (1, 6), (5, 1)])
def test_final_states(time, size, state):
    case = case_of(2, time, 8, size, state=state and size > 1)
    compare(case, joined(causal_conv1d_fn), joined(plain), activation="silu")
    _, final = causal_conv1d_fn(**case, return_final_states=True)
    assert final.untyped_storage().nbytes() == final.nbytes


@pytest.mark.parametrize("one_buffer", [False, True])
def test_a_stream_in_pieces_equals_the_whole(one_buffer):
    def in_pieces(x, **rest):
        states, results = x.new_zeros(2, 8, 3), []
        for piece in x.split([5, 1, 0, 2, 12], 2):
            given = dict(initial_states=states, final_states_out=states if one_buffer else None)
            out, final = causal_conv1d_fn(piece, **rest, **given, return_final_states=True)
            assert (final is states) == one_buffer
            states, results = final, [*results, out]
        return torch.cat(results, 2)

    compare(case_of(2, 20, 8, 4), in_pieces, plain, activation="silu")


def test_packed_rows():
    def alone(x, **rest):
        return torch.cat([plain(piece, **rest) for piece in x.split([2, 6, 3], 2)], 2)

    def ours(x, weight, bias, activation):
        seq_idx = packed([2, 6, 3]).int()
        return causal_conv1d_fn(x, weight, bias, seq_idx, None, False, None, activation)

    compare(case_of(1, 11, 8, 4), ours, alone, activation="silu")


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("of_x", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("of_parameters", [torch.float32, torch.bfloat16], ids=str)
def test_the_result_has_the_dtype_of_x_and_parameters_are_not_rounded(
    of_x, of_parameters, autocast
):
    case = {k: v.to(of_x if k == "x" else of_parameters) for k, v in case_of(2, 9, 8, 4).items()}
    op = torch.autocast("cpu", torch.bfloat16, autocast)(causal_conv1d_fn)
    assert op(**case).dtype == of_x
    compare(case, op, plain, activation="silu")
    assert op(**{k: v.to("meta") for k, v in case.items()}).dtype == of_x


class Mixer(torch.nn.Module):
    def forward(self, x, weight, bias, initial_states):
        return joined(causal_conv1d_fn)(
            x=x, weight=weight, bias=bias, initial_states=initial_states, activation="silu"
        )


@pytest.mark.parametrize("way", ["compile", "export", "strict", "vmap"])
@pytest.mark.parametrize("dtype", [slow(torch.float32), torch.bfloat16], ids=str)
def test_traced_and_transformed(way, dtype):
    case = case_of(2, 9, 8, 4, state=True)
    case |= {k: case[k].to(dtype) for k in ("x", "initial_states")}
    if way == "compile":
        torch._dynamo.reset()
        op = torch.compile(Mixer(), fullgraph=True, dynamic=True, backend="aot_eager")
    elif way == "vmap":

        def op(x, weight, bias, initial_states):
            mapped = torch.vmap(Mixer(), (0, None, None, 0))
            return mapped(x[None], weight, bias, initial_states[None])[0]
    else:
        op = torch.export.export(Mixer(), (), case, strict=way == "strict").module()
    upstream = torch.randn(2, 8, 12)
    assert_same_bits(run(case, op=op, upstream=upstream), run(case, op=Mixer(), upstream=upstream))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": ones(8, 5)}, ValueError, "x must have shape (B, C, T), not (8, 5)"),
        (
            {"x": ones(2, 5, 8)},
            ValueError,
            "weight must have shape (5, K) for x of shape (B, C, T)",
        ),
        ({"x": None}, TypeError, "x must be a tensor"),
        ({"weight": ones(8, 1, 4)}, ValueError, "weight must have shape (8, K)"),
        ({"weight": ones(8, 0)}, ValueError, "weight's kernel size is 0"),
        ({"bias": ones(4)}, ValueError, "bias must have shape (8,)"),
        ({"bias": ones(8).long()}, TypeError, "bias must be float32"),
        ({"activation": "relu"}, ValueError, "must be None, 'silu' or 'swish', not 'relu'"),
        ({"initial_states": ones(2, 3, 8)}, ValueError, "initial_states must have shape (2, 8, 3)"),
        ({"initial_states": ones(2, 8, 3).half()}, TypeError, "initial_states is torch.float16"),
        ({"final_states_out": ones(2, 8, 4)}, ValueError, "final_states_out must have shape"),
        ({"return_final_states": "silu"}, TypeError, "return_final_states must be True or False"),
        ({"seq_idx": ones(2, 8).int()}, ValueError, "seq_idx must have shape (2, 5)"),
        ({"seq_idx": ones(2, 5).int(), "return_final_states": True}, ValueError, "cannot go with"),
        ({"seq_idx": ones(2, 5).int(), "initial_states": ones(2, 8, 3)}, ValueError, "cannot go"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        causal_conv1d_fn(**case_of(2, 5, 8, 4) | change)
