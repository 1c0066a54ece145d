"""`ctc_greedy_decode` gives what `argmax` and `unique_consecutive` give, sample by sample."""

import pytest
import torch
import torch.nn.functional as F

import fastctc


def plain(scores, lengths, blank):
    paths = [
        rows[:n].argmax(-1).unique_consecutive() for rows, n in zip(scores, lengths, strict=True)
    ]
    return [path[path != blank].tolist() for path in paths]


def as_lists(result, time):
    tokens, lengths = result
    assert tokens.shape == (len(lengths), time)
    assert tokens.dtype is lengths.dtype is torch.int64
    rows = list(zip(tokens.tolist(), lengths.tolist(), strict=True))
    assert all(row[length:] == [-1] * (time - length) for row, length in rows)
    return [row[:length] for row, length in rows]


def test_repeats_merge_unless_a_blank_parts_them():
    scores = F.one_hot(torch.tensor([[2, 2, 0, 2, 1, 1, 0], [0, 0, 0, 0, 0, 0, 0]])).float()
    assert as_lists(fastctc.ctc_greedy_decode(scores), 7) == [[2, 2, 1], []]
    assert as_lists(fastctc.ctc_greedy_decode(scores, [4, 7], blank=2), 7) == [[0], [0]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("classes", [1, 3, 70])
def test_scores_with_ties_and_nan_in_the_padding(classes, dtype):
    torch.manual_seed(classes)
    scores = torch.randint(4, (12, 4, classes)).to(dtype).transpose(0, 1)
    scores[0, 3, classes // 2 :] = -torch.inf
    lengths = [12, 0, 1, 7]
    for rows, length in zip(scores, lengths, strict=True):
        rows[length:] = torch.nan
    found = fastctc.ctc_greedy_decode(scores, lengths, blank=classes - 1)
    assert as_lists(found, 12) == plain(scores, lengths, classes - 1)


def test_hidden_states_go_a_chunk_at_a_time(device, calls, chunk_rows):
    chunk_rows(64)
    torch.manual_seed(0)
    hidden = torch.randint(-3, 4, (3, 90, 5)).float()  # whose products are exact, and have ties
    weight = torch.randint(-3, 4, (40, 5)).float()
    bias = torch.randint(3, (40,)).float()
    lengths = torch.tensor([90, 2, 61])
    wanted = plain(F.linear(hidden, weight, bias).double(), lengths, 0)
    hidden[2, 61:] = torch.nan
    layer = dict(linear_weight=weight.to(device).requires_grad_(), linear_bias=bias.to(device))
    assert as_lists(fastctc.ctc_greedy_decode(hidden.to(device), lengths, **layer), 90) == wanted
    assert sum(kernel in ("token_chunk", "token_loss") for _, kernel in calls) >= 3


def test_a_frame_with_nan_still_gives_a_class(device):
    hidden = torch.randn(1, 2, 4, device=device)
    hidden[0, 0] = torch.nan
    weight = torch.randn(70, 4, device=device)
    weight[9] = torch.nan
    (tokens,) = as_lists(fastctc.ctc_greedy_decode(hidden, linear_weight=weight, blank=69), 2)
    assert all(0 <= token < 69 for token in tokens)


@pytest.mark.parametrize("shape", [(0, 5, 4), (2, 0, 4)])
def test_no_samples_or_no_frames(shape):
    for layer in ({}, dict(linear_weight=torch.ones(3, 4))):
        found = fastctc.ctc_greedy_decode(torch.ones(shape), **layer)
        assert as_lists(found, shape[1]) == [[]] * shape[0]


def test_it_compiles_whole():
    scores = torch.randn(2, 9, 4)
    compiled = torch.compile(fastctc.ctc_greedy_decode, fullgraph=True, backend="aot_eager")
    assert as_lists(compiled(scores, torch.tensor([9, 4])), 9) == plain(scores, [9, 4], 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(input=torch.ones(5, 4)), r"shape \(B, T, V\).*input\[None\]"),
        (dict(input_lengths=[5]), "1 entries, but input has a batch of 2"),
        (dict(input_lengths=[5, 6]), "is 6 for sample 1"),
        (dict(input_lengths=[-1, 2]), "is -1 for sample 0"),
        (dict(blank=4), "blank is 4, but input has 4 classes"),
        (dict(blank=3, linear_weight=torch.ones(3, 4)), "linear_weight has 3 classes"),
        (dict(linear_weight=torch.ones(4, 3)), r"linear_weight must have shape \(V, D\)"),
        (dict(linear_bias=torch.ones(4)), "without linear_weight"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        fastctc.ctc_greedy_decode(**dict(input=torch.ones(2, 5, 4)) | change)
