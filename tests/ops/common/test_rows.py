"""The rows primitive through `ctc_loss`: every tail, alignment, stride and format."""

import math

import pytest
import torch

import fastctc
from devtools.cases.ctc import assert_matches, bfloat16_roundings, by_hand, expected, make_case, run

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def in_nan(x, strides, offset=0):
    """A copy of `x` with these strides, surrounded by NaN."""
    extent = sum((size - 1) * stride for size, stride in zip(x.shape, strides, strict=True))
    return (
        x.new_full((offset + extent + 40,), math.nan).as_strided(x.shape, strides, offset).copy_(x)
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_tail_and_misalignment(device, dtype):
    slow = bfloat16_roundings() == 2
    widths = [2, 7, 9, 16, 23, 4099] if slow else [*range(2, 50), 511, 512, 513, 1041, 4099, 20_001]
    for width in widths:
        case = make_case(1, 9, width, 1, dtype=dtype)
        case.x[0, 0, -1] = case.x[1, 0, 0] = 5  # the maximum in the tail, and in the head
        wanted = expected(case, from_logits=True)
        for stride, offset in ((width, 0), (width + 3, width % 8)):
            x = in_nan(case.x.to(device), (stride, 1, 1), offset)
            actual = run(case.with_x(x), device, from_logits=True)
            assert_matches(actual, wanted, roundings=bfloat16_roundings())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("strides", [(37, 222, 1), (1, 222, 6), (2, 1, 12), (300, 120, 3)])
def test_any_strides(device, dtype, strides):
    case = make_case(2, 6, 37, 2, dtype=dtype)
    x = in_nan(case.x.to(device), strides, 1)
    assert_matches(run(case.with_x(x), device, from_logits=True), expected(case, from_logits=True))


def test_expanded_input(device):
    case = make_case(2, 5, 9, 2)
    x = case.x[:1, :1].to(device).expand(5, 2, 9)
    wanted = expected(case.with_x(x.cpu()), from_logits=True)
    assert_matches(run(case.with_x(x), device, from_logits=True), wanted)


def test_wide_rows_that_rise_fall_or_start_masked(device):
    ramp = torch.linspace(-200, 0, 50_002)
    x = torch.stack([ramp, ramp.flip(0), torch.randn(50_002), torch.randn(50_002)])[:, None]
    x[2, 0, :20_000] = -math.inf
    case, options = by_hand(x, [[50_001, 30_000]]), dict(blank=25_000, from_logits=True)
    wanted = expected(case.with_x(x.clamp(min=-1e4)), **options)
    assert_matches(run(case, device, **options), wanted)


@pytest.mark.long
def test_more_columns_than_a_block(device):
    case = by_hand(torch.randn(640, 1, 700), [range(1, 601)])
    assert_matches(run(case, device, from_logits=True), expected(case, from_logits=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_half_precision_value_is_read_and_written_right(device, dtype):
    """Outside the label columns, torch's form of the gradient is `upstream * exp(x)`."""
    values = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)
    values = values[~((values.abs() > 80) & values.isfinite())]
    x = torch.cat([values.new_zeros(1), values])[None, None]
    _, grad = run(by_hand(x, [[]]), device, upstream=torch.tensor(-0.75), exact_grad=False)
    exact = -0.75 * values.double().exp()
    step = torch.finfo(dtype).eps * exact.abs().clamp(min=torch.finfo(dtype).tiny)
    close = (grad[0, 0, 1:] - exact).abs() <= step * (bfloat16_roundings() / 2 + 0.01)
    rounded = exact.to(dtype)
    assert torch.equal(grad[0, 0, 1:].isnan(), rounded.isnan())
    assert (close | (grad[0, 0, 1:] == rounded) | rounded.isnan()).all()


@pytest.mark.parametrize("batch_first", [False, True])
def test_the_gradient_has_the_layout_of_its_input(device, batch_first):
    x, *rest = make_case(2, 4, 5, 1).to(device)
    x = (x.transpose(0, 1).contiguous() if batch_first else x).requires_grad_()
    (grad,) = torch.autograd.grad(fastctc.ctc_loss(x, *rest, batch_first=batch_first), x)
    assert grad.stride() == x.stride()
