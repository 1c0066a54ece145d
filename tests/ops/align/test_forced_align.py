"""`forced_align` finds the best path on every backend."""

import itertools
import pickle
import signal
import subprocess
import sys
import time
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F

import fastctc
from devtools.cases.align import assert_best, random_case, spoken_case
from devtools.cases.ctc import collapse
from fastctc._primitives import align as reference
from fastctc.backends import cpu

GPU = torch.cuda.is_available()
CPU = [f"cpu-{isa}" for isa in cpu.SUPPORTED]


def on(*backends):
    return pytest.mark.parametrize("device", backends, indirect=True)


# The cuda backend has no kernel of its own.
everywhere = on(*CPU, "triton", "reference", *["reference-gpu"] * GPU)


def align(device, x, targets, *rest, **options):
    results = fastctc.forced_align(x.to(device), targets.to(device), *rest, **options)
    assert {result.device for result in results} == {device}
    return tuple(result.cpu() for result in results)


def by_the_reference(x, targets, frames, sizes):
    lengths = torch.as_tensor(frames), torch.as_tensor(sizes)
    out = torch.empty(x.shape[:2]).long(), torch.empty(x.shape[:2]), torch.empty(len(x)).bool()
    problem = reference.AlignProblem(x, targets, *lengths, 0, targets.shape[1], False)
    reference.align(problem, reference.Alignment(*out))
    return out[:2]


def assert_equal(results, wanted):
    for result, right in zip(results, wanted, strict=True):
        assert torch.equal(result, right)


@everywhere
@pytest.mark.parametrize("blank", [0, 2])
def test_against_every_path(device, blank):
    """Every target of up to three labels in five frames, on scores with many ties and some -inf."""
    others = [label for label in range(3) if label != blank]
    wanted = [list(t) for size in range(4) for t in itertools.product(others, repeat=size)]
    x = -torch.randint(3, (len(wanted), 5, 3)).float()
    x[torch.rand(x.shape) < 0.1] = -inf
    targets = torch.tensor([target + [-1] * (3 - len(target)) for target in wanted])
    labels, scores = align(device, x, targets, None, list(map(len, wanted)), blank, strict=False)

    def rank(path, rows):
        """Its score, and then how far along it is at each frame, from the last to the first."""
        ends = range(len(path), 0, -1)
        states = [2 * len(collapse(path[:t], blank)) - (path[t - 1] != blank) for t in ends]
        return sum(row[label] for row, label in zip(rows, path, strict=True)), states

    for b, rows in enumerate(x.tolist()):
        paths = itertools.product(range(3), repeat=5)
        best = max((rank(p, rows), p) for p in paths if collapse(p, blank) == wanted[b])
        assert scores[b].sum() == best[0][0]
        assert labels[b].tolist() == ([blank] * 5 if best[0][0] == -inf else list(best[1]))
    assert 0 < scores.sum(1).isinf().sum() < len(x) / 2


@everywhere
@pytest.mark.parametrize(
    ("dtype", "width", "blank"),
    [(torch.float32, 7, 0), (torch.bfloat16, 3, 2), (torch.float16, 1100, 40)],
)
def test_a_ragged_batch_never_uses_its_padding(device, dtype, width, blank):
    x, targets = random_case(4, 45, width, 14, blank=blank, dtype=dtype)
    frames, sizes = [45, 32, 7, 0], [14, 9, 0, 0]
    for b in range(4):
        x[b, frames[b] :], targets[b, sizes[b] :] = nan, -(10**12)
    result = align(device, x, targets, frames, torch.tensor(sizes, device=device), blank)
    assert [part.dtype for part in result] == [torch.int64, torch.float32]
    assert_best(result, x, targets, frames, sizes, blank)


@everywhere
def test_exactly_enough_frames(device):
    x, targets = random_case(2, 7, 4, 5)[0], torch.tensor([[1, 1, 2, 2, 3], [1, 2, 3, 1, 2]])
    labels, _ = align(device, x, targets.int(), [7, 5])
    assert labels.tolist() == [[1, 0, 1, 2, 0, 2, 3], [1, 2, 3, 1, 2, 0, 0]]


@everywhere
@pytest.mark.parametrize("shape", [(0, 5, 2), (2, 0, 0), (2, 5, 0)])
def test_no_samples_frames_or_labels(device, shape):
    x, targets = random_case(*shape[:2], 3, shape[2])
    assert_best(align(device, x, targets), x, targets)


@everywhere
@pytest.mark.parametrize("mask", [-inf, torch.finfo(torch.float32).min])
def test_masked_classes_and_one_that_is_certain(device, mask):
    x, targets = random_case(2, 30, 5, 6)
    x = torch.cat([x, torch.zeros(2, 30, 1)], -1)
    targets[:, 3] = 5
    x[0, :, 0], targets[0] = mask, torch.tensor([1, 2, 1, 5, 2, 1])  # no blank at all
    x[1, ::2, 1:5] = mask
    assert_best(align(device, x, targets), x, targets)


@everywhere
@pytest.mark.parametrize("order", [(1, 0, 2), (2, 1, 0)], ids=["time first", "classes first"])
def test_logits_with_any_strides(device, order):
    x, targets = random_case(2, 21, 19, 5)
    logits = (x + 30 * torch.randn(2, 21, 1)).permute(order).contiguous().permute(order)
    logits[1, 17:] = nan
    labels, scores = align(device, logits.requires_grad_(), targets, [21, 17], from_logits=True)
    exact = by_the_reference(logits.detach().double().log_softmax(-1), targets, [21, 17], [5, 5])
    assert torch.equal(labels, exact[0])
    assert not scores.requires_grad
    torch.testing.assert_close(scores, exact[1], rtol=1e-6, atol=0)


@everywhere
def test_a_small_difference_beside_a_large_score(device):
    """In float32 the first frame would swallow all the others."""
    x, targets = random_case(1, 20, 4, 5)
    x[0, 0] = -1e9
    assert_best(align(device, x, targets), x, targets)


@everywhere
@pytest.mark.parametrize("from_logits", [False, True])
def test_a_sample_without_an_alignment(device, from_logits):
    x, targets = random_case(6, 7, 6, 4)[0], torch.tensor([[1, 2, 2, 3]] * 6)
    frames = [7, 4, 7, 6, 7, 7]
    x[2, 3, 5], x[3, 5, 1], x[4, :, 3], x[5, 2] = nan, inf, -inf, -inf
    labels, scores = align(device, x, targets, frames, from_logits=from_logits, strict=False)
    assert_equal(
        (labels[:1], scores[:1]), align(device, x[:1], targets[:1], from_logits=from_logits)
    )
    assert not labels[1:].any()
    assert scores[1:].tolist() == [[-inf] * n + [0] * (7 - n) for n in frames[1:]]
    reasons = ["4 frames, but its 4 labels need 5", "NaN in frame 3", r"\+inf in frame 5"]
    for b, reason in enumerate([*reasons, "every path .* -inf"], 1):
        with pytest.raises(ValueError, match=f"sample 1 has no alignment: .*{reason}"):
            align(device, x[[0, b]], targets[:2], [7, frames[b]], from_logits=from_logits)


@pytest.mark.parametrize("caught", [ValueError, RuntimeError])
def test_too_few_frames_is_an_error_that_torchaudios_users_catch_too(caught):
    with pytest.raises(caught, match="it has 2 frames") as raised:
        fastctc.forced_align(*random_case(1, 2, 5, 3))
    assert type(pickle.loads(pickle.dumps(raised.value))) is raised.type  # as from a worker


def with_a_certain_class(x, targets, frames, sizes, wildcard, from_logits):
    """What a wildcard means: in float64, one more class whose log-probability is zero."""
    log_probs = x.double().log_softmax(-1) if from_logits else x.double()
    extra = x.shape[2]
    case = (F.pad(log_probs, (0, 1)), targets.where(targets != wildcard, extra), frames, sizes)
    labels, scores = by_the_reference(*case)
    return labels.where(labels != extra, wildcard), scores


def assert_wildcard_is_certain(device, x, targets, frames, sizes, wildcard, from_logits):
    options = dict(wildcard=wildcard, from_logits=from_logits)
    labels, scores = align(device, x, targets, frames, sizes, **options)
    wanted = with_a_certain_class(x, targets, frames, sizes, **options)
    assert torch.equal(labels, wanted[0])
    torch.testing.assert_close(scores, wanted[1], rtol=1e-6, atol=0)
    for b, size in enumerate(sizes):
        spans = fastctc.merge_tokens(labels[b], scores[b].exp())
        assert [span.token for span in spans] == targets[b, :size].tolist()
        assert {span.score for span in spans if span.token == wildcard} == {1}


@everywhere
@pytest.mark.parametrize("from_logits", [False, True])
@pytest.mark.parametrize(
    ("dtype", "width", "wildcard"),
    [
        (torch.float32, 7, 7),
        (torch.bfloat16, 16, 3),
        (torch.float16, 1100, -1),
        (torch.float32, 40, 1 << 32 | 1),
    ],
)
def test_a_wildcard(device, dtype, width, wildcard, from_logits):
    x, targets = random_case(3, 45, width, 14)
    x = (x + 9 * torch.randn(3, 45, 1) if from_logits else x).to(dtype)
    targets[0, [0, 13]], targets[1, 4:6], targets[2, 0] = wildcard, wildcard, wildcard
    x[1, 39:] = nan
    assert_wildcard_is_certain(device, x, targets, [45, 39, 6], [14, 9, 1], wildcard, from_logits)


@on(*CPU, "triton")
@pytest.mark.long
@pytest.mark.parametrize("width", [5, 1023, 1024])  # around the size of a CPU's table
def test_wildcards_across_tiles_and_segments(device, threads, width):
    threads(2)
    x, targets = random_case(1, 2300, width, 1100)
    targets[0, 5::97] = -1
    assert_wildcard_is_certain(device, x + 3, targets, [2300], [1100], -1, from_logits=True)


@everywhere
@pytest.mark.parametrize("from_logits", [False, True])
def test_a_wildcard_covers_an_impossible_frame_but_not_nan(device, from_logits):
    x, targets = random_case(2, 5, 4, 3)[0], torch.tensor([[1, -1, 2]] * 2)
    x[0, 2], x[1, 2, 3] = -inf, nan
    labels, scores = align(device, x, targets, wildcard=-1, from_logits=from_logits, strict=False)
    assert labels.tolist() == [[1, -1, -1, -1, 2], [0] * 5]
    assert scores[0, 1:4].tolist() == [0, 0, 0]
    targets[0, 0] = -2
    with pytest.raises(ValueError, match="label -2 in sample 0 at position 0"):
        align(device, x, targets, wildcard=-1, from_logits=from_logits, strict=False)


@everywhere
@pytest.mark.parametrize(
    ("label", "frames", "size", "message"),
    [
        (4, 6, 2, "label 4 in sample 1 at position 1, but log_probs has classes 0 to 3"),
        (-(1 << 40), 6, 2, "label -1099511627776 in sample 1"),
        (1 << 32 | 1, 6, 2, "label 4294967297 in sample 1"),
        (0, 6, 2, "label 0 in sample 1 at position 1, but that is the blank"),
        (1, 1 << 32, 2, "input_lengths is 4294967296 for sample 1"),
        (1, -1, 0, "input_lengths is -1 for sample 1"),
        (1, 6, 3, "target_lengths is 3 for sample 1"),
        (1, 6, -1, "target_lengths is -1 for sample 1"),
    ],
)
def test_a_bad_value_is_an_error_even_if_not_strict(device, label, frames, size, message):
    x, targets = random_case(2, 6, 4, 2)
    targets[1, 1] = label
    lengths = (torch.tensor(pair, device=device) for pair in ([6, frames], [2, size]))
    with pytest.raises(ValueError, match=message):
        align(device, x, targets, *lengths, strict=False)


@on("triton")
def test_tritons_tiles_and_segments(device, monkeypatch):
    from fastctc.kernels.align import viterbi as kernels

    for name, value in dict(MIN_BLOCK=16, MAX_BLOCK=16, LEAST_SEGMENT=8).items():
        monkeypatch.setattr(kernels, name, value)
    x, targets = random_case(3, 64, 9, 47)
    x, targets[1, 14:16] = x.round(), 3  # ties, and a repeat across the edge of a tile
    x[2, 40] = -inf
    lengths = ([64, 43, 50], [47, 30, 17])
    result = align(device, x, targets, *lengths, strict=False)
    assert result[1].sum(1).isinf().tolist() == [False, False, True]
    assert_equal(result, by_the_reference(x, targets, *lengths))
    x, targets = random_case(2, 64, 9, 40)
    targets[:, [14, 29]] = -1
    assert_wildcard_is_certain(device, x + 3, targets, [64, 50], [40, 30], -1, from_logits=True)


@pytest.fixture(scope="module", params=[(1100, 5, 600), (2300, 1500, 2100)], ids=["narrow", "wide"])
def tied(request):
    """A case whose scores are whole numbers, and the reference's results."""
    time, _, size = request.param
    x, targets = random_case(2, *request.param)
    case = (x.round(), targets, [time, time - 77], [size, size // 2 - 1])
    return *case, by_the_reference(*case)


@on(*CPU, "triton")
@pytest.mark.long
def test_tiles_and_threads_change_no_tie(device, threads, tied):
    x, targets, *lengths, wanted = tied
    for count in (1, 2, 5):
        threads(count)
        assert_equal(align(device, x, targets, *lengths), wanted)
        alone = align(device, x[:1], targets[:1])
        assert_equal(alone, [part[:1] for part in wanted])


@on(*CPU, "triton")
@pytest.mark.long
def test_every_length_around_a_vector_and_a_checkpoint(device):
    frames = torch.arange(100).repeat(3)
    sizes = frames * torch.tensor([1, 2, 4]).repeat_interleave(100) // 4
    x = random_case(300, 99, 6, 1)[0]
    targets = 1 + torch.randint(1, 5, (300, 99)).cumsum(1) % 5  # no repeats, so all can be aligned
    assert_best(align(device, x, targets, frames, sizes), x, targets, frames, sizes)


@on(CPU[-1], "triton")
@pytest.mark.long
def test_a_long_recording_with_a_right_and_a_wrong_transcript(device, threads):
    threads(2)
    x, targets, path = spoken_case(34_000, 32, 1_200)
    assert torch.equal(align(device, x, targets)[0][0], path)
    targets[0, 400:] = targets[0, 400:].flip(0)
    assert_best(align(device, x, targets), x, targets)


def test_float64_runs_on_the_reference(calls):
    x, targets = random_case(2, 40, 5, 9, dtype=torch.float64)
    result = fastctc.forced_align(x, targets)
    assert (result[1].dtype, calls) == (torch.float64, [("reference", "align")])
    assert_best(result, x, targets)


INTERRUPTED = """
import signal, torch, fastctc
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
torch.set_num_threads(2)
x, targets = torch.randn(1, 2_000_000, 4), 1 + torch.arange(300_000)[None] % 3
try:
    print("starting", flush=True)
    fastctc.forced_align(x, targets)
except KeyboardInterrupt:
    print(fastctc.forced_align(x[:, :2], targets[:, :2])[0].tolist(), flush=True)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_stops_a_long_alignment():
    """Left alone, the call takes minutes."""
    command = [sys.executable, "-c", INTERRUPTED]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "starting\n"
            time.sleep(0.5)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=20)[0] == "[[1, 2]]\n"
        finally:
            process.kill()
