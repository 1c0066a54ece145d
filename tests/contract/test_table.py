"""The table of ops, which drives the other tests here, and what it registers with torch."""

import functools
import inspect
import subprocess
import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import fastctc
from devtools.cases.ops import AUTOGRAD_OPS
from devtools.cases.tokens import differentiate
from fastctc._core.library import OVERLOAD
from fastctc._core.op import TABLE
from fastctc._core.routes import ROUTES
from fastctc._core.schema import pack, unpack
from op_cases import LABELS, example, slow

NO_OPS = {
    "available_backends",
    "ctc_greedy_decode",
    "global_normalizer",
    "merge_tokens",
    "patch",
    "total_weight",
    "unpatch",
    "use_backend",
}
REGISTERED = sorted(
    name.removeprefix("fastctc::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("fastctc::")
)


def test_every_public_op_is_in_the_table():
    functions = {name for name in fastctc.__all__ if inspect.isfunction(getattr(fastctc, name))}
    assert functions - NO_OPS == set(TABLE)


def test_the_ops_are_registered_and_removed_in_silence():
    """torch takes the library apart as Python exits, where an error is only printed."""
    done = subprocess.run([sys.executable, "-c", "import fastctc"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize("name", AUTOGRAD_OPS)
def test_the_autograd_function_has_the_ops_arguments_and_defaults(name):
    op = AUTOGRAD_OPS[name]
    assert getattr(fastctc.autograd, op.function_name) is ROUTES[name].Function
    public, positional = (
        {k: p.default for k, p in inspect.signature(function).parameters.items() if k != "ctx"}
        for function in (getattr(fastctc, name), ROUTES[name].Function.forward)
    )
    assert positional == public


@pytest.mark.parametrize("shape", [(), (3,), (2, 1), (0, 1), (2, 0, 0)], ids=str)
def test_a_result_in_bytes_is_not_taken_for_a_marker(shape):
    given, result = torch.ones(2), torch.ones(shape, dtype=torch.uint8)
    found = unpack(pack([result, None, given], [given], given), [given])
    assert list(map(id, found)) == list(map(id, [result, None, given]))


def registered_calls(label):
    """The arguments that a training step gives to each registered op."""
    seen = {}

    def note(_, function, types, args=(), kwargs=None):
        if getattr(function, "namespace", None) == "fastctc":
            copies = tree_map_only(
                torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), args
            )
            seen[function.overloadpacket.__name__] = copies
        return function(*args, **kwargs or {})

    above = type("Above", (TorchFunctionMode,), {"__torch_function__": note})
    below = type("Below", (TorchDispatchMode,), {"__torch_dispatch__": note})
    case = example(label)
    with above(), below():
        differentiate(case.loss(), case.tensors)
    return seen


def registered_name(label):
    name, _, variant = label.partition("-")
    suffixes = dict(stats="_with_stats", probabilities="_of_probabilities", several="_of_several")
    return name + suffixes.get(variant, "")


def is_usual(overload):
    return overload.endswith(f".{OVERLOAD}")


def overloads_with_examples():
    """An op that belongs to no entry of the table gets the first example, and fails."""
    for overload in REGISTERED:
        packet = overload.partition(".")[0]
        name = packet.removeprefix("_").removesuffix("_forward").removesuffix("_backward")
        labels = [label for label in LABELS if registered_name(label) == name]
        if packet != "_refuse":
            for label in labels[: None if is_usual(overload) else 1] or LABELS[:1]:
                yield overload, label


def opcheck(overload, label, checks):
    packet, _, name = overload.partition(".")
    arguments = registered_calls(label)[packet]
    if packet.endswith("_backward"):  # autograd runs it with gradients off
        arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
    op = getattr(getattr(torch.ops.fastctc, packet), name)
    assert set(torch.library.opcheck(op, arguments, test_utils=checks).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("overload", "label"),
    [p if p[1] in AUTOGRAD_OPS and is_usual(p[0]) else slow(*p) for p in overloads_with_examples()],
)
def test_opcheck(overload, label):
    opcheck(overload, label, ["test_schema", "test_autograd_registration", "test_faketensor"])


@pytest.mark.parametrize(
    ("overload", "label"),
    [
        p if p == (f"cross_entropy.{OVERLOAD}", "cross_entropy") else slow(*p)
        for p in overloads_with_examples()
    ],
)
def test_opcheck_under_aot_autograd(overload, label, monkeypatch, request):
    """This compares the saved tensors, whose entries for padding are neither written nor read. So
    fresh memory is filled with NaN, which is taken to equal NaN."""
    lenient = functools.partial(torch.testing.assert_close, equal_nan=True)
    monkeypatch.setattr(torch.testing, "assert_close", lenient)
    torch.use_deterministic_algorithms(True)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    opcheck(overload, label, ["test_aot_dispatch_dynamic"])


def test_the_op_that_only_raises_can_be_traced():
    """opcheck needs an op that returns."""
    like, upstream = torch.ones(2, 3), torch.ones(())
    assert torch.ops.fastctc._refuse("op", like.to("meta"), upstream.to("meta")).shape == (2, 3)
    with pytest.raises(RuntimeError, match=r"fastctc\.op has no second derivative"):
        torch.ops.fastctc._refuse("op", like, upstream)
