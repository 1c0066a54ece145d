"""Every form of argument that torch takes, and a clear error for the rest."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fastctc
from devtools.cases.ctc import assert_matches, by_hand, expected, make_case, run
from fastctc import backends
from fastctc._primitives.lattice import CtcLabels, CtcOptions, CtcProblem, empty_ctc_results
from fastctc.autograd import CTCLossFunction

X = torch.randn(6, 2, 5, generator=torch.Generator().manual_seed(0)).log_softmax(-1)
TARGETS = torch.tensor([[1, 2, 3], [4, 4, 0]])
GOOD = dict(
    log_probs=X,
    targets=TARGETS,
    input_lengths=torch.tensor([6, 5]),
    target_lengths=torch.tensor([3, 2]),
    blank=0,
    reduction="mean",
    zero_infinity=False,
)
OURS = dict(
    from_logits=False, batch_first=False, exact_grad=None, sample_weight=None, normalizer=None
)
UNBATCHED = dict(log_probs=X[:, 0], input_lengths=(6,), target_lengths=(3,), reduction="none")


@pytest.mark.filterwarnings("ignore:.*elementwise_mean")
@pytest.mark.parametrize(
    "change",
    [
        *({"targets": TARGETS.to(dtype)} for dtype in (torch.int32, torch.uint8, torch.float16)),
        {"targets": TARGETS != 0},
        {"targets": torch.tensor([[1, 2, 3], [4, 4, math.nan]])},
        {"targets": TARGETS.t().contiguous().t()},
        {"targets": F.pad(TARGETS, (0, 70_000), value=-1)},
        {"targets": torch.tensor([1, 9, 2, 9, 3, 9, 4, 9, 4])[::2]},
        {"targets": torch.tensor([]), "target_lengths": torch.tensor([0, 0])},
        {"input_lengths": [6, 5], "target_lengths": (3, 2)},
        {"input_lengths": [np.int32(6), np.int64(5)], "target_lengths": list(torch.tensor([3, 2]))},
        {"input_lengths": torch.tensor([[6], [5]]).short()},
        {"input_lengths": torch.tensor(6).expand(2)},
        {"blank": torch.tensor(0)},
        {"blank": np.int64(0)},
        {"reduction": "elementwise_mean"},
        {**UNBATCHED, "targets": TARGETS[0]},
        {**UNBATCHED, "targets": TARGETS[:1], "reduction": "mean"},
        {
            **UNBATCHED,
            "targets": TARGETS[0],
            "input_lengths": torch.tensor(6),
            "target_lengths": torch.tensor(3),
        },
    ],
)
def test_torchs_argument_forms(change):
    results = []
    for op in (fastctc.ctc_loss, F.ctc_loss):
        arguments = GOOD | change
        x = arguments["log_probs"] = arguments["log_probs"].clone().requires_grad_()
        if op is F.ctc_loss:  # which misreads strided concatenated targets
            arguments["targets"] = arguments["targets"].contiguous()
        loss = op(**arguments)
        results.append((loss, *torch.autograd.grad(loss, x)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("lengths", [[6, 5], np.array([6, 5]), range(6, 4, -1)])
def test_a_list_beside_a_tensor(lengths):
    assert fastctc.ctc_loss(**GOOD | {"input_lengths": lengths}) == fastctc.ctc_loss(**GOOD)


def test_batch_first(device):
    case = make_case(3, 8, 5, 2)
    flipped = case.with_x(case.x.transpose(0, 1).contiguous())
    loss, grad = run(flipped, device, batch_first=True, from_logits=True)
    assert_matches((loss, grad.transpose(0, 1)), expected(case, from_logits=True))


def test_the_default_device_does_not_matter():
    wanted = fastctc.ctc_loss(**GOOD)
    with torch.device("meta"):
        assert fastctc.ctc_loss(**GOOD | {"input_lengths": [6, 5]}, normalizer=2) == wanted


BAD = [
    ({"log_probs": X.tolist()}, TypeError, "log_probs must be a tensor, not list"),
    ({"log_probs": X.long()}, TypeError, "log_probs must be float32.* not torch.int64"),
    ({"log_probs": X.to_sparse()}, TypeError, "log_probs must be a dense tensor"),
    ({"log_probs": X[None]}, ValueError, r"log_probs must have shape \(T, B, V\).*\(1, 6, 2, 5\)"),
    ({"log_probs": X.transpose(0, 1)}, ValueError, "input_lengths has 2 .* 6.*batch_first be True"),
    ({"log_probs": X[:1].expand(2**24 + 1, 2, 5)}, ValueError, "16777217 frames.*limit"),
    ({"log_probs": X[..., :1].expand(6, 2, 2**31)}, ValueError, "2147483648 classes.*limit"),
    ({"log_probs": X[..., :0]}, ValueError, "blank is 0, but log_probs has 0 classes"),
    ({"blank": 5}, ValueError, "blank is 5, but log_probs has 5 classes"),
    ({"blank": -1}, ValueError, "blank is -1"),
    ({"blank": 1.0}, TypeError, "blank must be an integer, not 1.0"),
    ({"blank": torch.tensor(1.0)}, TypeError, "blank must be an integer"),
    ({"blank": True}, TypeError, "blank must be an integer, not True"),
    ({"reduction": "avg"}, ValueError, "reduction must be .* not 'avg'"),
    ({"reduction": None}, TypeError, "reduction must be a string, not None"),
    ({"zero_infinity": "false"}, TypeError, "zero_infinity must be True or False, not 'false'"),
    ({"from_logits": torch.ones(2)}, TypeError, "from_logits must be True or False"),
    ({"targets": [[1], [2]]}, TypeError, "targets must be a tensor, not list"),
    ({"targets": TARGETS[:1]}, ValueError, r"targets must be padded.*\(2, S\).*\(1, 3\)"),
    ({"targets": TARGETS[None]}, ValueError, r"targets must be padded.*\(1, 2, 3\)"),
    ({"targets": TARGETS.flatten()}, ValueError, "targets has 6 .* target_lengths sum to 5"),
    ({"targets": TARGETS[0]}, ValueError, "targets has 3 .* target_lengths sum to 5"),
    ({"targets": torch.tensor([1, 2, 3, 7, 1])}, ValueError, "label 7 in sample 1 at position 0"),
    ({"targets": TARGETS.to("meta")}, ValueError, "targets is on the meta device"),
    ({"input_lengths": [6, 7]}, ValueError, "input_lengths is 7 for sample 1.*between 0 and 6"),
    ({"input_lengths": [-1, 5]}, ValueError, "input_lengths is -1 for sample 0"),
    ({"input_lengths": [6, 2**70]}, ValueError, f"input_lengths is {2**70} for sample 1"),
    ({"input_lengths": [6]}, ValueError, "input_lengths has 1 entries.* batch of 2"),
    ({"input_lengths": [6.0, 5]}, TypeError, r"input_lengths\[0\] must be an integer, not 6.0"),
    ({"input_lengths": torch.ones(2)}, TypeError, "input_lengths must hold integers.*float32"),
    ({"input_lengths": None}, TypeError, "input_lengths must be a tensor, list or tuple"),
    ({"target_lengths": [3, 4]}, ValueError, "target_lengths is 4 for sample 1.*width of targets"),
    ({"target_lengths": [-2, 2]}, ValueError, "target_lengths is -2 for sample 0"),
    ({"target_lengths": [3, 2**40]}, ValueError, f"target_lengths is {2**40} for sample 1"),
    ({"sample_weight": [1, 1]}, TypeError, "sample_weight must be a tensor"),
    ({"sample_weight": torch.ones(3)}, ValueError, r"sample_weight .* \(2,\), not \(3,\)"),
    ({"sample_weight": torch.ones(2, requires_grad=True)}, ValueError, "sample_weight requires"),
    ({"normalizer": torch.ones((), requires_grad=True)}, ValueError, "normalizer requires grad"),
    ({"normalizer": torch.ones(2)}, ValueError, r"normalizer must be .* 0-d .*\(2,\)"),
    ({"normalizer": "2"}, TypeError, "normalizer must be a number"),
    ({"normalizer": 2, "reduction": "none"}, ValueError, "normalizer needs reduction"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD, ids=[row[2] for row in BAD])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_bad_input_is_named(change, error, message, backend):
    arguments = GOOD | OURS | change
    with fastctc.use_backend(backend):
        with pytest.raises(error, match=message):
            fastctc.ctc_loss(**arguments)
        with pytest.raises(error, match=message):
            CTCLossFunction.apply(*arguments.values())


def test_too_long_a_target_is_refused_before_any_allocation(calls):
    x = torch.zeros((), requires_grad=True).expand(2**24, 1, 2**20)  # its posterior would be 4 TB
    with pytest.raises(ValueError, match=r"target_lengths is 65536 for sample 0.*65535"):
        fastctc.ctc_loss(x, torch.ones(1, 65_536), [2**24], [65_536])
    assert not calls


def test_running_out_of_memory_is_an_exception():
    x = torch.zeros((), requires_grad=True).expand(2**24, 128, 2**20)
    with pytest.raises((RuntimeError, MemoryError), match="alloc"):
        fastctc.ctc_loss(x, torch.ones(128, 60_000), [2**24] * 128, [60_000] * 128)


def unchecked(case, device):
    """What happens to values on a GPU, shown on any backend by calling it directly."""
    x, *rest = case.to(device)
    labels, options = CtcLabels(*rest, None, None), CtcOptions(0, 3, "none", True)
    problem = CtcProblem(x.transpose(0, 1), labels, options, True, True)
    results = empty_ctc_results(problem)
    assert not backends.load(backends.requested_backend()).ctc_forward(problem, results)
    return results


@pytest.mark.parametrize("concatenated", [False, True])
@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("targets", label) for label in (5, -1, 2**32 + 1)),
        *(("input_lengths", n) for n in (7, -1, 2**32 + 1)),
        *(("target_lengths", n) for n in (4, -1, 2**32 + 1, 2**63 - 1)),
    ],
)
def test_values_that_nobody_checked_give_nan(device, field, value, concatenated):
    case = by_hand(X, [[1, 2, 3], [4, 2]])
    wanted, _ = expected(case, reduction="none")
    case = case.concatenated() if concatenated else case
    getattr(case, field).view(-1)[4 if field == "targets" else 1] = value
    results = unchecked(case, device)
    if concatenated and field == "target_lengths":  # nobody can tell whose labels are whose
        assert results.loss[0].isnan()
    else:
        assert results.loss[0].item() == pytest.approx(wanted[0].item())
    assert results.loss[1].isnan()
    assert results.scale[1].isnan()
    assert results.frames[1] == 6  # so its gradient is NaN too


@pytest.mark.parametrize("lengths", [[1, 2], [2, 2], [3, 3], [-1, 3]])
def test_unchecked_lengths_that_do_not_add_up_spoil_every_sample(device, lengths):
    case = by_hand(X, [[1, 2, 3], [4, 2]]).concatenated()
    case.target_lengths = torch.tensor(lengths)
    assert unchecked(case, device).loss.isnan().all()


def test_the_module():
    options = dict(from_logits=True, batch_first=True, exact_grad=True)
    module = fastctc.CTCLoss(4, "sum", True, **options)
    x, *rest = make_case(2, 6, 5, 2, blank=4)
    call = dict(sample_weight=torch.tensor([1, 3]), normalizer=2)
    wanted = fastctc.ctc_loss(x.transpose(0, 1), *rest, 4, "sum", True, **options, **call)
    for twin in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert twin(x.transpose(0, 1), *rest, **call) == wanted
    assert isinstance(module, torch.nn.CTCLoss)
    assert not module.state_dict()
    assert "blank=4, reduction='sum'" in repr(module)


def test_the_function_has_the_ops_defaults():
    case = make_case(2, 6, 5, 2).normalised()
    assert_matches(run(case, op=CTCLossFunction.apply), expected(case))
