"""What `forced_align` accepts and refuses, and `merge_tokens`."""

from math import inf

import pytest
import torch

import fastctc
from devtools.cases.align import assert_best, random_case
from fastctc import TokenSpan
from torch_features import needs_jit_trace

X, TARGETS = random_case(2, 9, 5, 3)
ONE = torch.ones(1, 1, 1)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (dict(log_probs=X[0]), ValueError, r"\(B, T, V\), not \(9, 5\).*log_probs\[None\]"),
        (dict(log_probs=X.transpose(0, 1)), ValueError, r"targets must have shape \(9, L\)"),
        (dict(log_probs=X.long()), TypeError, "log_probs must be float32"),
        (dict(log_probs=X.to("meta")), TypeError, "needs the values of log_probs"),
        (dict(log_probs=ONE.expand(2, 2**24 + 1, 5)), ValueError, "frames, above the limit"),
        (dict(log_probs=ONE.expand(2, 9, 2**30 + 1)), ValueError, "classes, above the limit"),
        (dict(targets=TARGETS[:, :1].expand(2, 2**20 + 1)), ValueError, "labels, above the limit"),
        (dict(targets=TARGETS[0]), ValueError, r"targets must have shape \(2, L\)"),
        (dict(targets=TARGETS.float()), TypeError, "targets must hold class indices"),
        (dict(targets=TARGETS.tolist()), TypeError, "targets must be a tensor"),
        (dict(input_lengths=[9]), ValueError, "input_lengths has 1 entries"),
        (dict(target_lengths=[1.5, 2]), TypeError, r"target_lengths\[0\] must be an integer"),
        (dict(blank=5), ValueError, "blank is 5, but log_probs has 5 classes"),
        (dict(wildcard=0), ValueError, "wildcard is 0, but that is the blank"),
        (dict(wildcard="*"), TypeError, "wildcard must be an integer"),
        (dict(wildcard=2**63), ValueError, "wildcard is .* does not fit in int64"),
        (dict(strict="no"), TypeError, "strict must be True or False"),
    ],
)
def test_bad_arguments_are_refused_before_any_kernel(calls, changes, error, message):
    with pytest.raises(error, match=message):
        fastctc.forced_align(**dict(log_probs=X, targets=TARGETS) | changes)
    assert not calls


def test_other_forms_of_the_arguments():
    class Tagged(torch.Tensor):
        pass

    targets, frames = TARGETS.to(torch.int16).mT.contiguous().mT, torch.tensor([9, 0, 7])[::2]
    with torch.inference_mode(), torch.autocast("cpu"):
        result = fastctc.forced_align(X.as_subclass(Tagged), targets, frames, (3, 2))
    assert_best(result, X, TARGETS, [9, 7], [3, 2])
    assert not fastctc.forced_align(X[:1], torch.tensor([[]]))[0].any()


def test_the_longest_target_is_taken():
    targets = TARGETS[:, :1].expand(2, 2**20)
    assert fastctc.forced_align(X, targets, None, [2**20, 1], strict=False)[1][1].isfinite().all()


def test_compiled_code_runs_it_between_graphs():
    compiled = torch.compile(lambda x: fastctc.forced_align(2 * x, TARGETS), backend="eager")
    for x in (X, X.flip(1)):
        assert_best(compiled(x), 2 * x, TARGETS)
    compiled = torch.compile(fastctc.forced_align, backend="eager")
    assert (compiled(X, torch.full((2, 1), -1), wildcard=-1)[0] == -1).all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "tool",
    [
        pytest.param(lambda f, x: torch.jit.trace(f, x), marks=needs_jit_trace, id="trace"),
        pytest.param(lambda f, x: torch.func.vmap(f)(x[None]), id="vmap"),
    ],
)
def test_tracing_and_transforms_raise(tool):
    with pytest.raises(TypeError, match="cannot be traced"):
        tool(lambda x: fastctc.forced_align(x, TARGETS), X)


def test_merge_tokens():
    tokens = torch.tensor([2, 2, 0, 2, 1, 1, 1, 0, 0, 3], dtype=torch.int32)
    scores = torch.tensor([1, 2, -inf, -inf, 3, 4, 8, 0, 0, 7], dtype=torch.bfloat16)
    spans = fastctc.merge_tokens(tokens, scores.requires_grad_())
    wanted = [(2, 0, 2, 1.5), (2, 3, 4, -inf), (1, 4, 7, 5.0), (3, 9, 10, 7.0)]
    assert spans == [TokenSpan(*fields) for fields in wanted]
    assert list(map(len, spans)) == [2, 1, 3, 1]
    assert [span.token for span in fastctc.merge_tokens(tokens, scores, blank=2)] == [0, 1, 0, 3]
    assert fastctc.merge_tokens(tokens[:0], scores[:0]) == []
    for bad in [(tokens[None], scores[None]), (tokens, scores[1:])]:
        with pytest.raises(ValueError, match=r"must both have shape \(T,\)"):
            fastctc.merge_tokens(*bad)
    with pytest.raises(TypeError, match="tokens must hold class indices"):
        fastctc.merge_tokens(scores, tokens)
