"""`linear_ctc_loss` forms its logits where there are hardly more classes than labels."""

import pytest
import torch

import fastctc
from devtools.cases.heads import expected_head, make_head, run_head
from devtools.cases.tokens import assert_all_close


def kernels(calls):
    return {kernel for _, kernel in calls}


@pytest.mark.parametrize(
    "options",
    [
        dict(),
        dict(reduction="sum", normalizer=2.5, sample_weight=torch.tensor([0.3, 0, 2])),
        dict(zero_infinity=True, input_lengths=torch.tensor([9, 1, 0])),
    ],
)
def test_it_equals_the_unfused_ops(device, calls, options):
    head, labels = make_head(3, 9, 5, 13, 4, spread=2)
    labels |= options | dict(upstream=0.7)
    assert_all_close(run_head(head, device, **labels), expected_head(head, **labels))
    assert "row_gradient" in kernels(calls)
    assert "ctc_chunk" not in kernels(calls)


@pytest.mark.parametrize(
    ("classes", "rows", "is_whole"), [(10, 4, 1), (11, 4, 0), (80, 99, 1), (81, 99, 0)]
)
def test_where_it_ends(calls, chunk_rows, classes, rows, is_whole):
    chunk_rows(rows)
    head, labels = make_head(3, 9, 5, classes, 4, ragged=False)
    run_head(head, "cpu", **labels)
    assert ("ctc_chunk" not in kernels(calls)) == is_whole


def test_what_is_masked_is_never_used(device):
    (hidden, *rest), labels = make_head(3, 6, 4, 9, 2, sample_weight=torch.tensor([1, 2, 0]))
    labels["input_lengths"] = torch.tensor([6, 4, 6])
    wanted = expected_head((hidden, *rest), **labels)
    hidden[1, 4:] = torch.nan
    hidden[2] = torch.inf
    assert_all_close(run_head((hidden, *rest), device, **labels), wanted)


def test_padding_gets_zeros_from_a_frozen_weight_that_is_not_finite():
    (hidden, weight, _), labels = make_head(2, 6, 4, 9, 2)
    labels["input_lengths"] = torch.tensor([6, 4])
    weight[3] = torch.nan
    fastctc.linear_ctc_loss(hidden.requires_grad_(), weight, **labels).backward()
    assert hidden.grad[0].isnan().all()
    assert not hidden.grad[1, 4:].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(device, half_products, dtype):
    head, labels = make_head(2, 9, 8, 13, 4, dtype=dtype)
    pairs = zip(run_head(head, device, **labels), expected_head(head, **labels), strict=True)
    for actual, wanted in pairs:
        assert (actual - wanted).norm() <= 4 * torch.finfo(dtype).eps * wanted.norm()


def test_a_bad_label_is_named():
    head, labels = make_head(2, 9, 8, 13, 4)
    labels["targets"][0, 0] = 13
    with pytest.raises(ValueError, match="linear_weight has classes 0 to 12"):
        run_head(head, "cpu", **labels)
