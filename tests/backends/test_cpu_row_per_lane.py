"""The C++ cross-entropy kernels that give a row to each lane: csrc/cpu/common/row_per_lane.h.

They take tiles of 128 rows and stage 32 classes at a time. They run where rows are narrow or the
classes are not innermost, so these tests cover both layouts, on each side of any likely threshold.
"""

import itertools
import math

import pytest
import torch
from cpu_builds import on_each_cpu_build

from devtools.cases.ctc import assert_matches
from devtools.cases.tokens import (
    assert_all_close,
    expected_ce,
    expected_linear,
    make_layer,
    make_tokens,
    run_ce,
    run_linear,
)

pytestmark = on_each_cpu_build
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
OPTIONS = ["weight", "token_weight", "mask", "label_smoothing", "z_loss", "softcap"]
both_layouts = pytest.mark.parametrize(
    "layout", [torch.clone, lambda x: x.t().contiguous().t()], ids=["rows", "columns"]
)


def check(x, target, tolerance=3e-6, **options):
    actual = run_ce(x.clone(), target, **options)
    assert_matches(actual, expected_ce(x, target, **options), tolerance=tolerance)
    return actual


@both_layouts
def test_every_width(device, layout):
    for classes in range(1, 421):
        names = [[], OPTIONS, ["label_smoothing"], ["softcap"], []][classes % 5]
        target, options = make_tokens((19,), classes, *names, seed=classes)
        x = 2 * torch.randn(19, classes, dtype=DTYPES[classes % 3])
        check(layout(x), target, reduction="none", upstream=torch.randn(19), **options)


@both_layouts
def test_every_tail_of_rows(device, layout):
    for count in [*range(1, 146), 255, 256, 257]:
        target, options = make_tokens((count,), 35, *OPTIONS[: count % 7], seed=count)
        x = torch.randn(count, 35, dtype=DTYPES[count % 3])
        check(layout(x), target, reduction="none", upstream=torch.randn(count), **options)


@both_layouts
def test_every_combination_of_options(device, layout):
    for i, chosen in enumerate(itertools.product([False, True], repeat=len(OPTIONS) + 1)):
        names, classes = (
            itertools.compress([*OPTIONS, "normalizer"], chosen),
            [3, 32, 33, 70, 200][i % 5],
        )
        target, options = make_tokens((150,), classes, *names, seed=i)
        reduction = ["mean", "sum", "none"][i // 2 % (2 if "normalizer" in options else 3)]
        x = 2 * torch.randn(150, classes, dtype=DTYPES[i % 3])
        check(layout(x), target, reduction=reduction, **options)


@both_layouts
@pytest.mark.parametrize("classes", [2, 33, 260])
@pytest.mark.parametrize("names", [OPTIONS[:3], OPTIONS])
def test_a_row_that_does_not_count_may_hold_anything(device, layout, classes, names):
    target, options = make_tokens((140,), classes, *names)
    unused = (target == -100) | ~options["mask"] | (options["token_weight"] == 0)
    x = torch.randn(140, classes)
    wanted = check(layout(x), target, **options)
    assert not wanted[1][unused].any()
    wild = target.masked_fill(~options["mask"], 2**40)
    for value in (math.nan, math.inf, -math.inf):
        actual = run_ce(layout(x.masked_fill(unused[:, None], value)), wild, **options)
        torch.testing.assert_close(actual, wanted, rtol=0, atol=0)


@both_layouts
@pytest.mark.parametrize("classes", [3, 70, 260])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_nan_that_counts_spoils_only_its_row(device, layout, classes, value):
    x, target = torch.randn(40, classes), torch.ones(40, dtype=torch.int64)
    x[[3, 17, 39], [0, 1, classes - 1]], x[20] = value, -math.inf
    loss, grad = run_ce(layout(x), target, reduction="none")
    bad = ~x.isfinite().all(1)
    assert torch.equal(loss.isnan(), bad)
    assert torch.equal(grad.isnan().any(1), bad)
    assert_matches((loss[~bad], grad[~bad]), expected_ce(x[~bad], target[~bad], reduction="none"))


@both_layouts
@pytest.mark.parametrize("classes", [2, 32, 70, 260])
@pytest.mark.parametrize("names", [[], ["weight", "z_loss"], ["softcap", "label_smoothing"]])
def test_minus_infinity_masks_a_class(device, layout, classes, names):
    """Row i keeps the classes from a start that grows with i, so whole stages are masked."""
    _, options = make_tokens((40,), classes, *names)
    x, target = torch.randn(40, classes), torch.full((40,), classes - 1)
    x[torch.arange(classes) < torch.linspace(0, classes - 1, 40).long()[:, None]] = -math.inf
    for rows, labels in ((x, target), (x.flip(1), 0 * target)):
        check(layout(rows), labels, reduction="none", **options)


@both_layouts
@pytest.mark.parametrize("classes", [2, 70])
def test_minus_infinity_at_the_label_or_under_smoothing_gives_infinity(device, layout, classes):
    x, target = torch.randn(20, classes), torch.arange(20) % 2
    x[:, 0] = -math.inf
    assert torch.equal(check(layout(x), target, reduction="none")[0].isposinf(), target == 0)
    assert check(layout(x), target, reduction="none", label_smoothing=0.1)[0].isposinf().all()


@both_layouts
@pytest.mark.parametrize("classes", [2, 31, 70, 260])
def test_each_confident_row_keeps_its_digits(device, layout, classes):
    """Down to float64's rounding of 1 + loss, in which a wide row adds up."""
    target = torch.arange(50) * 37 % classes
    x = torch.randn(50, classes)
    x[range(50), target] += torch.linspace(8, 60, 50)
    loss, grad = run_ce(layout(x), target, reduction="none")
    others = (x.double() - x.double()[range(50), target, None]).exp().scatter(1, target[:, None], 0)
    total = others.sum(1, keepdim=True)
    exact = others.scatter(1, target[:, None], -total) / (1 + total)
    torch.testing.assert_close(loss.double(), total[:, 0].log1p(), rtol=1e-5, atol=5e-16)
    torch.testing.assert_close(grad.double(), exact, rtol=1e-5, atol=5e-16)


@both_layouts
@pytest.mark.parametrize("names", [[], ["weight", "label_smoothing"]])
def test_rising_falling_tied_and_offset_rows(device, layout, names):
    """The running maximum changes in each stage, in none, or in some lanes alone."""
    ramp = torch.arange(100.0)
    kinds = [ramp, -ramp, 1e-3 * ramp, 0 * ramp, ramp // 40, ramp % 32, 1e4 + ramp % 3, 50 * ramp]
    x = torch.stack(kinds).repeat(5, 1)
    target, options = make_tokens((40,), 100, *names)
    check(layout(x), target, reduction="none", **options)


LAYOUTS = {
    "contiguous": torch.clone,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
    "batch_last": lambda x: x.movedim(0, -1).contiguous().movedim(-1, 0),
    "cropped": lambda x: torch.nn.functional.pad(x, (1, 2, 1, 0), value=7.0)[..., 1:, 1:-2],
    "some_classes": lambda x: torch.nn.functional.pad(x, (0, 0, 0, 0, 1, 2), value=7.0)[:, 1:-2],
    "stepped": lambda x: torch.stack([x, torch.full_like(x, 7)], -1)[..., 0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("in_place", [False, True])
def test_images(device, layout, in_place):
    """A vector of rows may span two images, and in place no store may reach past its rows."""
    shapes = [(3, 21, 5, 7), (2, 2, 16, 16), (20, 4, 1, 1), (9, 40, 1, 3), (2, 250, 3, 6)]
    for shape, dtype in itertools.product(shapes, DTYPES):
        target, options = make_tokens((shape[0], *shape[2:]), shape[1], *OPTIONS[:4])
        values = torch.randn(shape, dtype=dtype)
        x = LAYOUTS[layout](values.clone())
        memory = torch.empty(0, dtype=dtype).set_(x.untyped_storage())
        outside = int((memory == 7).sum())
        actual = run_ce(x, target, inplace_backward=in_place, **options)
        assert_matches(actual, expected_ce(values, target, **options))
        assert int((memory == 7).sum()) == outside
        if layout in ("contiguous", "channels_last") or not in_place:
            assert torch.equal(x, actual[1] if in_place else values)


def test_rows_that_share_their_memory(device):
    target, _ = make_tokens((3, 50), 5)
    for x in (torch.randn(1, 5, 50), torch.randn(3, 5, 1), torch.randn(3, 1, 50)):
        x = x.expand(3, 5, 50)
        assert_matches(run_ce(x, target, inplace_backward=True), expected_ce(x, target))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_chunks_of_a_narrow_output_layer(device, chunk_rows, reduction):
    chunk_rows(192)
    for classes in (1, 2, 31, 33, 97, 200):
        target, options = make_tokens((450,), classes, *OPTIONS, "logit_scale")
        layer, options["reduction"] = make_layer((450,), 6, classes), reduction
        assert_all_close(
            run_linear(layer, target, **options), expected_linear(layer, target, **options)
        )


@pytest.mark.parametrize("shape", [(70_001, 3), (5, 21, 1_501), (2, 260, 700)], ids=str)
def test_any_number_of_threads_gives_the_same_bits(device, threads, shape):
    target, options = make_tokens((shape[0], *shape[2:]), shape[1], *OPTIONS)
    x = torch.randn(shape)
    threads(1)
    first = check(x, target, **options)
    for count in (2, 3, 8):
        threads(count)
        torch.testing.assert_close(run_ce(x, target, **options), first, rtol=0, atol=0)
