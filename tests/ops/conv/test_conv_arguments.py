"""The forms that the convolutions' arguments take, and the errors for bad ones."""

import functools
import re

import numpy
import pytest
import torch

import fastctc
from devtools.cases.conv import assert_same_bits, depthwise_case, gate_case, glu_case, run
from devtools.cases.ops import AUTOGRAD_OPS
from fastctc._core.routes import ROUTES
from fastctc.autograd import ConvGateFunction, DepthwiseConv1dFunction, GluConv1dFunction

DEPTHWISE, GATE = depthwise_case(2, 5, 4, 3), gate_case(2, 5, 4, 3)
GLU, SEQ_IDX = glu_case(2, 5, 4, 3), torch.tensor([[0, 0, 1, 1, 1], [0, 1, 1, 2, 2]])
ones = torch.ones

OF_ALL = [
    ({"x": [1.0]}, TypeError, "x must be a tensor, not list"),
    ({"x": ones(2, 5, 4, dtype=torch.int64)}, TypeError, "x must be float32"),
    ({"x": ones(5, 4)}, ValueError, "C), not (5, 4)"),
    ({"x": ones(1, 1, 4).expand(1, 2**24 + 1, 4)}, ValueError, "x has 16777217 frames, above"),
    ({"weight": None}, TypeError, "weight must be a tensor, not NoneType"),
    ({"weight": ones(4, 3)}, ValueError, "weight must have shape (4, 1, K)"),
    ({"weight": ones(4, 4, 3)}, ValueError, "not (4, 4, 3)"),
    ({"weight": ones(5, 1, 3)}, ValueError, "x must have its channels last"),
    ({"weight": ones(4, 1, 0)}, ValueError, "weight's kernel size is 0"),
    ({"weight": ones(4, 1, 256)}, ValueError, "size is 256, but must be between 1 and 255"),
    (
        {"weight": ones(4, 1, 3).half()},
        TypeError,
        "weight is torch.float16, but x is torch.float32",
    ),
    ({"weight": ones(4, 1, 3, device="meta")}, ValueError, "weight is on meta, but x on cpu"),
    ({"bias": ones(3)}, ValueError, "bias must have shape (4,), not (3,)"),
    ({"bias": ones(4).double()}, TypeError, "bias is torch.float64"),
    ({"padding": "valid"}, ValueError, "'same', 'causal' or (left, right), not 'valid'"),
    ({"padding": 1}, TypeError, "padding must be 'same', 'causal' or (left, right), not 1"),
    ({"padding": (2,)}, ValueError, "(left, right), not (2,)"),
    ({"padding": (1.0, 1)}, TypeError, "padding[0] must be an integer, not 1.0"),
    ({"padding": (1, 2)}, ValueError, "padding is (1, 2), but must be two non-negative"),
    ({"padding": (-1, 3)}, ValueError, "padding is (-1, 3)"),
    ({"lengths": [5, 6]}, ValueError, "lengths is 6 for sample 1, but must be between 0 and 5"),
    ({"lengths": torch.tensor([-1, 2])}, ValueError, "lengths is -1 for sample 0"),
    ({"lengths": [5, 2**70]}, ValueError, "for sample 1, which does not fit"),
    ({"lengths": [5]}, ValueError, "lengths must have shape (2,)"),
    ({"lengths": ones(2, 5, dtype=torch.int64)}, ValueError, "each sample of x, not (2, 5)"),
    ({"lengths": ones(2)}, TypeError, "lengths must hold integers, not torch.float32"),
    ({"lengths": ones(2, 5, dtype=torch.bool)}, TypeError, "must hold integers, not torch.bool"),
    ({"lengths": ones(2, device="meta").long()}, ValueError, "lengths is on the meta device"),
]
OF_DEPTHWISE = [
    ({"gate": ones(2, 5, 1)}, ValueError, "gate must have shape (2, 5, 4), not (2, 5, 1)"),
    ({"gate": ones(2, 5, 4).half()}, TypeError, "gate is torch.float16"),
    ({"residual": ones(2, 5, 4)}, TypeError, "residual must be True or False"),
    ({"input_gate": ones(2, 5, 1)}, ValueError, "input_gate must have shape (2, 5, 4), not"),
    ({"input_gate": ones(2, 5, 4).half()}, TypeError, "input_gate is torch.float16"),
    ({"input_gate": "silu"}, TypeError, "input_gate must be a tensor, not str"),
    ({"activation": "gelu"}, ValueError, "activation must be None or 'silu', not 'gelu'"),
    ({"activation": torch.nn.SiLU()}, TypeError, "activation must be None or 'silu', not SiLU()"),
    ({"seq_idx": SEQ_IDX[:1]}, ValueError, "seq_idx must have shape (2, 5), an entry for each"),
    ({"seq_idx": SEQ_IDX.tolist()}, TypeError, "seq_idx must be a tensor, not list"),
    ({"seq_idx": SEQ_IDX.float()}, TypeError, "seq_idx must hold integers, not torch.float32"),
    ({"seq_idx": SEQ_IDX > 0}, TypeError, "seq_idx must hold integers, not torch.bool"),
    ({"seq_idx": SEQ_IDX.to("meta")}, ValueError, "seq_idx is on the meta device"),
    ({"seq_idx": SEQ_IDX, "lengths": [5, 5]}, ValueError, "seq_idx cannot go with lengths"),
    ({"seq_idx": SEQ_IDX, "initial_state": ones(2, 1, 4)}, ValueError, "go with initial_state"),
    ({"initial_state": ones(2, 2, 4)}, ValueError, "initial_state must have shape (2, 1, 4), not"),
    ({"initial_state": ones(2, 1, 4).double()}, TypeError, "initial_state is torch.float64"),
]
OF_GLU = [
    ({"x": ones(2, 5, 9)}, ValueError, "x has 9 channels, but needs an even number"),
    ({"x": ones(2, 5, 4)}, ValueError, "weight must have shape (2, 1, K) for x of shape (2, 5, 4)"),
    ({"gate": "gelu"}, ValueError, "gate must be 'sigmoid' or 'silu', not 'gelu'"),
    ({"gate": None}, TypeError, "gate must be 'sigmoid' or 'silu', not None"),
    ({"gate": ones(2, 5, 4)}, TypeError, "gate must be 'sigmoid' or 'silu', not tensor"),
]
OF_GATE = [
    ({"x": ones(2, 5, 9)}, ValueError, "x has 9 channels, but needs an even number"),
    ({"norm_weight": ones(8)}, ValueError, "norm_weight must have shape (4,), not (8,)"),
    ({"norm_bias": None}, TypeError, "norm_bias must be a tensor"),
    ({"activation": "relu"}, ValueError, "activation must be None, 'gelu' or 'silu', not 'relu'"),
    ({"activation": "sigmoid"}, ValueError, "must be None, 'gelu' or 'silu', not 'sigmoid'"),
    ({"activation": torch.nn.GELU()}, TypeError, "activation must be None"),
    ({"eps": -1e-5}, ValueError, "eps is -1e-05, but must not be negative"),
    ({"eps": "1e-5"}, TypeError, "eps must be a number, not '1e-5'"),
    ({"dropout_p": 1.5}, ValueError, "dropout_p must be between 0 and 1, not 1.5"),
    ({"dropout_p": float("nan")}, ValueError, "dropout_p must be finite"),
]


def applied(name, **arguments):
    """Through the Function, which takes every argument positionally."""
    bound = AUTOGRAD_OPS[name].signature.bind(**arguments)
    bound.apply_defaults()
    return ROUTES[name].Function.apply(*bound.arguments.values())


@pytest.mark.parametrize(
    ("name", "case", "change", "error", "message"),
    [
        pytest.param(name, case, *row, id=f"{name}-{row[2][:40]}")
        for name, case, rows in [
            ("depthwise_conv1d", DEPTHWISE, OF_DEPTHWISE),
            ("conv_gate", GATE, OF_GATE),
            ("glu_conv1d", GLU, OF_GLU),
        ]
        for row in OF_ALL + rows
    ],
)
def test_bad_input_is_named(name, case, change, error, message):
    for op in (getattr(fastctc, name), functools.partial(applied, name)):
        with pytest.raises(error, match=re.escape(message)):
            op(**case | change)


@pytest.mark.parametrize(
    ("module", "arguments", "options", "message"),
    [
        (fastctc.DepthwiseConv1d, (0, 3), {}, "channels must be positive, not 0"),
        (fastctc.DepthwiseConv1d, (4, 256), {}, "kernel_size is 256"),
        (fastctc.DepthwiseConv1d, (4, 3), {"padding": (0, 0)}, r"padding is \(0, 0\)"),
        (fastctc.DepthwiseConv1d, (4, 3), {"activation": "gelu"}, "not 'gelu'"),
        (fastctc.GluConv1d, (4, 3), {"gate": "tanh"}, "not 'tanh'"),
        (fastctc.GluConv1d, (4, 0), {}, "kernel_size is 0"),
        (fastctc.ConvGate, (7, 3), {}, "size must be a positive even number of channels, not 7"),
        (fastctc.ConvGate, (8, 3), {"activation": "tanh"}, "not 'tanh'"),
        (fastctc.ConvGate, (8, 3), {"dropout_p": -0.1}, "dropout_p must be between"),
        (fastctc.ConvGate, (8, 3), {"eps": float("inf")}, "eps must be finite"),
    ],
)
def test_a_module_refuses_bad_settings_at_once(module, arguments, options, message):
    with pytest.raises(ValueError, match=message):
        module(*arguments, **options)


@pytest.mark.parametrize(
    "lengths",
    [(5, 3), numpy.array([5, 3]), torch.tensor([5, 3]).int(), torch.tensor([5, 0, 3])[::2]],
    ids=["tuple", "numpy", "int32", "strided"],
)
def test_forms_of_lengths(lengths):
    assert_same_bits(run(GATE, lengths=lengths), run(GATE, lengths=[5, 3]))


@pytest.mark.parametrize(
    "seq_idx",
    [SEQ_IDX.int(), SEQ_IDX.to(torch.uint8), SEQ_IDX.T.contiguous().T],
    ids=["int32", "uint8", "strided"],
)
def test_forms_of_seq_idx(seq_idx):
    assert_same_bits(run(DEPTHWISE, seq_idx=seq_idx), run(DEPTHWISE, seq_idx=SEQ_IDX))


def test_the_functions_take_only_the_arguments_that_have_no_default():
    for function, case in [
        (DepthwiseConv1dFunction, DEPTHWISE),
        (ConvGateFunction, GATE),
        (GluConv1dFunction, GLU),
    ]:
        case = {k: v for k, v in case.items() if k != "bias"}
        actual = run(case, op=lambda function=function, **kw: function.apply(*kw.values()))
        assert_same_bits(actual, run(case))


def test_an_eps_too_small_for_float32_still_keeps_a_constant_frame_finite():
    unit = fastctc.ConvGate(8, 3, eps=1e-50)
    assert unit(torch.ones(1, 5, 8)).isfinite().all()


@pytest.mark.parametrize("time", [19, 20])
def test_channels_first_input_to_the_gate_gets_a_hint(time):
    with pytest.raises(ValueError, match=r"channels (must come )?last"):
        fastctc.ConvGate(16, 3)(torch.ones(2, 16, time))
