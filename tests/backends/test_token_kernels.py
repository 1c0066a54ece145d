"""Triton's fused chunk and its total, beside float64."""

from math import inf, nan

import pytest
import torch

from devtools.cases.ctc import UNIT_ROUNDOFF
from devtools.cases.tokens import assert_all_close, expected_ce, make_tokens, run_ce
from fastctc import backends
from fastctc._linear.memory import padded_stride
from fastctc._ops.tokens.statistics import empty_stats
from fastctc._primitives.tokens import TokenChunk, TokenOptions, TokenProblem, Tokens

pytest.importorskip("triton")
from fastctc.kernels.tokens import chunk, cross_entropy, total

pytestmark = pytest.mark.parametrize("device", ["triton"], indirect=True)

PLAIN = TokenOptions(1.0, 0.0, 0.0, 0.0)
EVERYTHING = TokenOptions(0.7, 9.0, 0.1, 1e-3)
# Several rows in a tile, one whole block, a row that is held, and one that is partly read twice.
WIDTHS = [37, 4_096, 9_001, 33_003]


@pytest.fixture
def launched(monkeypatch):
    """The names of the token kernels that are launched."""
    names = []
    for module in (cross_entropy, chunk, total):

        def launch(kernel, *args, real=module.launch, **settings):
            names.append(kernel.__name__)
            real(kernel, *args, **settings)

        monkeypatch.setattr(module, "launch", launch)
    return names


def run_chunk(backend, device, logits, tokens, options, upstream):
    """The losses, the gradient and the statistics. The chunk's padding is NaN."""
    count, width = logits.shape
    real = torch.promote_types(logits.dtype, torch.float32)

    def placed(x):
        return None if x is None else x.to(device, real if x.is_floating_point() else x.dtype)

    padded = logits.new_full((count, padded_stride(width)), nan, device=device)[:, :width]
    padded.copy_(logits)
    losses = padded.new_empty(count, dtype=real)
    stats = empty_stats(padded, count)
    problem = TokenProblem(padded, Tokens(*map(placed, tokens)), -100, options, stats)
    backend.token_chunk(
        TokenChunk(problem, losses, True, placed(upstream), placed(torch.tensor(2.5)))
    )
    return losses.cpu(), padded.cpu(), *(x.cpu() for x in stats)


@pytest.fixture
def both(device, calls):
    """Runs a chunk on Triton, and on the reference in float64."""

    def run(logits, tokens, options=PLAIN, upstream=None):
        rest = (tokens, options, torch.ones(()) if upstream is None else upstream)
        wanted = run_chunk(backends.load("reference"), "cpu", logits.double(), *rest)
        calls.clear()
        return run_chunk(backends.load("triton"), device, logits, *rest), wanted

    return run


@pytest.mark.parametrize("options", [PLAIN, EVERYTHING], ids=["plain", "everything"])
@pytest.mark.parametrize("width", WIDTHS)
def test_one_kernel_gives_a_chunk_s_losses_and_gradient(both, launched, width, options):
    logits = 3 * torch.randn(4, width)
    logits[0] += torch.linspace(-20, 20, width)
    target = torch.tensor([0, width - 1, -100, width // 2])
    weights = (torch.rand(4), torch.rand(width)) if options.smoothing else (None, None)
    logits[2] = nan
    actual, wanted = both(logits, (target, None, *weights), options, torch.tensor([1, -2, 3, 0.0]))
    assert launched == ["_token_chunk_kernel"]
    assert_all_close([x.double() for x in actual], [x.double() for x in wanted], 1e-5)
    assert not actual[1][2:].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("width", [50_257, 66_001])
def test_half_precision(both, width, dtype):
    logits, target = (2 * torch.randn(2, width)).to(dtype), torch.tensor([5, width - 1])
    actual, wanted = both(logits, (target, None, None, None), upstream=torch.tensor(4096.0))
    assert_all_close(actual[:1], wanted[:1])
    assert_all_close(actual[1:2], wanted[1:2], 2 * UNIT_ROUNDOFF[dtype])


@pytest.mark.parametrize("width", WIDTHS)
def test_a_confident_row_keeps_its_digits(both, width):
    logits, target = torch.randn(3, width), torch.tensor([0, width // 2, width - 1])
    logits[range(3), target] = torch.tensor([24.0, 25, 26])
    logits[1, : width // 2] = -inf
    actual, wanted = both(logits, (target, None, None, None))
    assert wanted[0].max() < 1e-5
    for ours, exact in zip(actual[:4], wanted[:4], strict=True):
        torch.testing.assert_close(ours.double(), exact, rtol=2e-5, atol=0)


@pytest.mark.parametrize("width", WIDTHS)
def test_ties_go_to_the_lowest_class(both, width):
    places = [0, 1, 9, width // 2, width - 2, width - 1]
    logits = torch.randn(len(places), width)
    for row in range(len(places)):
        logits[row, places[row:]] = 30
    actual, wanted = both(logits, (torch.tensor(places), None, None, None))
    assert actual[4].tolist() == places
    assert_all_close(actual[:2], wanted[:2])


@pytest.mark.parametrize("width", WIDTHS)
def test_a_bad_logit_or_label_spoils_only_its_row(both, width):
    logits, target = torch.randn(5, width), torch.tensor([1, 1, 1, width, 1])
    logits[0, 3], logits[1, -1], logits[2, -2] = nan, nan, inf
    (losses, grad, *_), wanted = both(logits, (target, None, None, None))
    assert losses[:4].isnan().all()
    assert grad[:4].isnan().all()
    assert_all_close([losses[4], grad[4]], [wanted[0][4], wanted[1][4]])


@pytest.mark.parametrize(
    "options",
    [{}, dict(reduction="sum"), dict(normalizer=3.5), dict(normalizer=0)],
    ids=["mean", "sum", "normalizer", "zero"],
)
@pytest.mark.parametrize(("count", "totals"), [(2_100, 1), (2_101, 2)])
def test_many_tokens_are_added_up_in_parts(device, monkeypatch, launched, count, totals, options):
    monkeypatch.setattr(total, "SPAN", 2_100)
    target, weights = make_tokens((count,), 3, "weight", "token_weight")
    x = torch.randn(count, 3)
    actual = run_ce(x, target, device, **weights, **options)
    assert launched == ["_token_loss_kernel", *["_total_kernel"] * totals, "_token_gradient_kernel"]
    if options.get("normalizer") == 0:
        assert not any(result.any() for result in actual)
    else:
        assert_all_close(actual, expected_ce(x, target, **weights, **options))


def test_the_total_of_a_head_s_losses(device, launched):
    losses = torch.rand(3 * total.SPAN + 5)
    found = backends.load("triton").total(losses.to(device), torch.tensor(7.0, device=device))
    assert launched == ["_total_kernel"] * 2
    assert_all_close([found.cpu()], [losses.double().sum() / 7], 3e-7)
