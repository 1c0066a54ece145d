"""The transducer losses name what is wrong with their arguments."""

import pytest
import torch

import fastctc
from devtools.cases.transducer import fused, untrained_joiner


def with_logits(**changes):
    arguments = dict(
        logits=torch.zeros(2, 4, 3, 6),
        targets=torch.ones(2, 2, dtype=torch.int32),
        logit_lengths=[4, 3],
        target_lengths=[2, 1],
    )
    return fastctc.rnnt_loss(**arguments | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (dict(logits=torch.zeros(2, 4, 6)), ValueError, r"shape \(B, T, U \+ 1, V\)"),
        (dict(logits=torch.zeros(2, 4, 2, 6)), ValueError, "is 2 for sample 0.*2 states of logits"),
        (dict(logits=torch.zeros(2, 4, 3, 6).long()), TypeError, "logits must be float32"),
        (dict(targets=torch.ones(3).long()), ValueError, r"targets must have shape \(2, U\)"),
        (dict(targets=torch.ones(2, 2)), TypeError, "targets must hold class indices"),
        (dict(targets=torch.ones(2, 1).long()), ValueError, "the width of targets"),
        (dict(targets=torch.full((2, 2), 6)), ValueError, "label 6 in sample 0 at position 0"),
        (dict(targets=torch.full((2, 2), 4), durations=(0, 1)), ValueError, "classes 0 to 3"),
        (dict(logit_lengths=[4, 5]), ValueError, "logit_lengths is 5 for sample 1"),
        (dict(logit_lengths=[4]), ValueError, "logit_lengths has 1 entries"),
        (dict(target_lengths=[2, -1]), ValueError, "target_lengths is -1 for sample 1"),
        (dict(blank=6), ValueError, "blank is 6, but logits has 6 classes$"),
        (dict(blank=-5, durations=[0, 1]), ValueError, "of which 2 are durations"),
        (dict(durations=5), TypeError, "durations must be a sequence"),
        (dict(durations=(0, 1.5)), TypeError, "each of durations must be an integer"),
        (dict(durations=(0,)), ValueError, "one above 0"),
        (dict(durations=(1, 1)), ValueError, "distinct"),
        (dict(durations=(-1, 1)), ValueError, "between 0 and"),
        (dict(durations=range(33)), ValueError, "above the limit of 32"),
        (dict(fastemit_lambda=-0.1), ValueError, "must not be negative"),
        (dict(sigma=float("nan")), ValueError, "sigma must be finite"),
        (dict(reduction="mean_batch"), ValueError, "reduction must be"),
    ],
)
def test_rnnt_loss(changes, error, message):
    with pytest.raises(error, match=message):
        with_logits(**changes)


@pytest.mark.parametrize(
    ("index", "shape", "message"),
    [
        (0, (2, 4), r"encoder must have shape \(B, T, H\)"),
        (1, (2, 3, 6), r"predictor must have shape \(2, U \+ 1, 5\)"),
        (1, (2, 2, 5), "2 states of predictor"),
        (2, (5, 9), r"linear_weight must have shape \(V, D\) for encoder"),
        (3, (8,), r"linear_bias must have shape \(9,\)"),
    ],
)
def test_the_joiner_s_shapes(index, shape, message):
    joiner, labels = untrained_joiner(2, 4, 2, 5, 9)
    joiner[index] = torch.zeros(shape)
    with pytest.raises(ValueError, match=message):
        fused(*joiner, **labels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(activation="gelu"), "activation must be one of .'relu'"),
        (dict(activation=torch.relu), "activation must be one of .'relu'"),
        (dict(dropout=1.5), "between 0 and 1"),
    ],
)
def test_the_joiner_s_options(options, message):
    joiner, labels = untrained_joiner(2, 4, 2, 5, 9)
    with pytest.raises(ValueError, match=message):
        fused(*joiner, **labels, **options)
