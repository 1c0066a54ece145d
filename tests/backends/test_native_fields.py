"""The compiled modules read their arguments by name, and refuse any that they do not expect."""

import re
from collections import namedtuple

import pytest
import torch

from devtools.cuda_host import CSRC
from fastctc import backends
from fastctc._primitives import (
    align,
    cells,
    chunks,
    conv,
    ctc_head,
    divergence,
    dropout,
    joiner,
    lattice,
    rows,
    subsample,
    tokens,
    transducer,
)
from fastctc._primitives.rows import RowGradient

PRIMITIVES = (
    align,
    cells,
    chunks,
    conv,
    ctc_head,
    divergence,
    dropout,
    joiner,
    lattice,
    rows,
    subsample,
    tokens,
    transducer,
)
NATIVE = pytest.mark.parametrize("device", ["cpu-baseline", "cuda-forward"], indirect=True)


def declared_structs():
    """The fields of each struct in csrc/bindings, but for those that stand for a call's dict."""
    sources = "".join(path.read_text() for path in (CSRC / "bindings").iterdir())
    found = re.findall(r"(?m)^struct (\w+) \{\s*FASTCTC_FIELDS\(([^)]*)\)", sources)
    return {name: re.findall(r"\w+", fields) for name, fields in found if not name.endswith("Call")}


def test_each_struct_has_the_fields_of_its_named_tuple():
    structs = declared_structs()
    assert "CtcProblem" in structs
    for name, fields in structs.items():
        (named_tuple,) = {vars(module)[name] for module in PRIMITIVES if name in vars(module)}
        assert sorted(fields) == sorted(named_tuple._fields), name


def test_direct_launch_has_the_order_of_a_variant_s_fields():
    launch = pytest.importorskip("fastctc.kernels.common.launch")
    source = (CSRC / "bindings" / "direct_launch.h").read_text()
    in_cpp = re.search(r"enum VariantField \{ (.*) \}", source)[1].split(", ")
    in_python = ["k" + field.title().replace("_", "") for field in launch._Variant._fields]
    assert in_cpp == in_python[: len(in_cpp)]


def gradient_fields():
    """Two frames of three classes, whose gradient is `exp(x)` less the blank's posterior."""
    problem = RowGradient(
        x=torch.zeros(1, 2, 3),
        grad=torch.full((1, 2, 3), 7.0),
        stats=None,
        frames=torch.tensor([2], dtype=torch.int32),
        scale=torch.ones(1),
        upstream=torch.ones(()),
        columns=torch.zeros(1, 1, dtype=torch.int32),
        posterior=torch.ones(1, 2, 1),
        dense="all",
    )
    return problem._asdict()


def row_gradient(fields):
    problem = namedtuple("Changed", fields)(**fields)
    backends.load(backends.requested_backend()).row_gradient(problem)


@NATIVE
def test_the_order_of_the_fields_is_of_no_account(device):
    fields = gradient_fields()
    row_gradient(dict(reversed(fields.items())))
    assert fields["grad"].tolist() == [[[0, 1, 1], [0, 1, 1]]]


@NATIVE
@pytest.mark.parametrize(
    ("removed", "added"), [("scale", None), (None, "factor"), ("scale", "factor")]
)
def test_other_fields_are_refused(device, removed, added):
    fields = gradient_fields()
    if removed:
        del fields[removed]
    if added:
        fields[added] = torch.ones(1)
    with pytest.raises(TypeError, match=r"out of date.* Changed to have exactly the fields x, "):
        row_gradient(fields)
    assert (fields["grad"] == 7).all()


@NATIVE
def test_an_unknown_choice_is_refused(device):
    with pytest.raises(ValueError, match="do not know 'some'"):
        row_gradient(gradient_fields() | {"dense": "some"})
