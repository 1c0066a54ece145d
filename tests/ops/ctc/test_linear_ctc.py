"""`linear_ctc_loss` and `self_conditioned_ctc` beside the unfused ops in float64."""

import pytest
import torch

import fastctc
from benchmarks.measure import watch
from devtools.cases.ctc import UNIT_ROUNDOFF, bfloat16_roundings
from devtools.cases.heads import NAMES, Watcher, expected_head, fused, make_head, run_head, unfused
from devtools.cases.tokens import assert_all_close, assert_as_accurate
from fastctc._linear import selection
from fastctc._ops.ctc import few_classes

both_heads = pytest.mark.parametrize("out", [None, 3], ids=["linear", "conditioned"])


@pytest.fixture(autouse=True)
def through_chunks(monkeypatch):
    """These heads are so small that they would form their logits, as in test_few_classes.py."""
    monkeypatch.setattr(few_classes, "has_few_classes", lambda *_: False)


def upstream_for(head, reduction="mean"):
    batch, time, _ = head[0].shape
    of_loss = torch.randn(batch) if reduction == "none" else 0.7
    return of_loss if len(head) == 3 else (of_loss, torch.randn(batch, time, len(head[3])))


def check(device, head, **options):
    options["upstream"] = upstream_for(head, options.get("reduction"))
    assert_all_close(run_head(head, device, **options), expected_head(head, **options))


@both_heads
@pytest.mark.parametrize(
    ("options", "rows"),
    [
        (dict(), 100),
        (dict(reduction="none", blank=12), 7),
        (dict(reduction="sum", normalizer=2.5, sample_weight=torch.tensor([0.3, 0, 2])), 7),
        (dict(sample_weight=torch.tensor([0.3, 0.1, 0])), 7),
    ],
    ids=["mean", "none", "sum", "weighted"],
)
def test_ragged_batches_whose_recordings_span_chunks(device, chunk_rows, out, options, rows):
    chunk_rows(rows)
    head, labels = make_head(3, 9, 5, 13, 4, out, spread=2)
    labels["targets"] -= int("blank" in options)
    check(device, head, **labels, **options)


@both_heads
def test_a_wide_vocabulary_strided_arguments_and_concatenated_targets(device, out):
    head, labels = make_head(2, 4, 6, 2_203, 2, out, ragged=False)
    head = [torch.stack([tensor, tensor], -1)[..., 0] for tensor in head]
    check(device, head, **labels | dict(targets=labels["targets"].flatten()))


@both_heads
@pytest.mark.parametrize("shift", [0, 1], ids=["aligned", "misaligned"])
@pytest.mark.parametrize("classes", [8_192, 8_203, 33_001])  # a GPU holds all but the last on chip
def test_rows_of_several_blocks_with_a_bias_that_starts_anywhere(device, out, classes, shift):
    head, labels = make_head(1, 3, 2, classes, 2, out, ragged=False)
    labels["targets"][0] = torch.tensor([classes - 1, 4_096])

    def op(hidden, weight, bias, *rest, **options):
        return fused(hidden, weight, torch.cat([bias[:shift], bias])[shift:], *rest, **options)

    labels["upstream"] = upstream_for(head)
    assert_all_close(run_head(head, device, op, **labels), expected_head(head, **labels))


@both_heads
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("half_products", ["WIDE"], indirect=True)
def test_half_precision_rows_of_several_blocks(device, half_products, out, dtype):
    head, labels = make_head(1, 3, 2, 8_203, 2, out, ragged=False, dtype=dtype)
    labels["upstream"] = upstream_for(head)
    pairs = zip(run_head(head, device, **labels), expected_head(head, **labels), strict=True)
    for actual, wanted in pairs:
        assert (actual - wanted).norm() <= 4 * torch.finfo(dtype).eps * wanted.norm()


@pytest.mark.parametrize("lead", [25.0, -200.0], ids=["confident", "hopeless"])
def test_labels_far_from_the_other_classes(device, lead):
    head, labels = make_head(1, 4, 4, 40, 0, ragged=False, reduction="sum")
    head[2][0] += lead
    wanted = -(head[0].double() @ head[1].double().T + head[2]).log_softmax(-1)[..., 0].sum()
    assert run_head(head, device, **labels)[0].item() == pytest.approx(
        wanted.item(), rel=1e-4, abs=0
    )


@both_heads
def test_every_class_is_a_label(device, out):
    head, labels = make_head(2, 9, 4, 3, 5, out, ragged=False)
    check(device, head, **labels | dict(targets=torch.tensor([[1, 2, 1, 1, 2], [2, 2, 2, 1, 2]])))


@both_heads
def test_empty_and_impossible_targets(device, out):
    head, labels = make_head(4, 5, 4, 9, 4, out)
    labels["targets"][2] = 3  # fits its frames only without the blanks between repeats
    labels |= dict(
        input_lengths=torch.tensor([5, 2, 5, 5]), target_lengths=torch.tensor([0, 4, 4, 2])
    )
    check(device, head, **labels, zero_infinity=True)
    upstream = upstream_for(head, "none")
    (upstream if out is None else upstream[0])[1:3] = 0
    options = dict(reduction="none", upstream=upstream, **labels)
    loss, *rest = run_head(head, device, **options)
    assert loss.isposinf().tolist() == [False, True, True, False]
    assert_all_close(rest, expected_head(head, zero_infinity=True, **options)[1:])

    loss, *_, hidden, weight, _ = run_head(head[:3], device, **labels)
    assert loss == torch.inf
    assert hidden.isnan().all(-1).sum(1).tolist() == [0, 2, 5, 0]
    assert weight.isnan().all()


@both_heads
@pytest.mark.parametrize("shape", [(0, 4), (2, 0)])
def test_no_samples_or_no_frames(device, out, shape):
    head, labels = make_head(*shape, 4, 9, 0, out, ragged=False)
    assert not any(result.any() for result in run_head(head, device, **labels))


@pytest.mark.parametrize("skip", [True, False], ids=["skipped", "zeroed"])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_what_is_masked_is_never_used(device, chunk_rows, monkeypatch, reduction, skip):
    monkeypatch.setattr(selection, "can_skip", lambda *args: skip)
    chunk_rows(8)
    (hidden, *rest), labels = make_head(3, 6, 4, 9, 2, sample_weight=torch.tensor([1, 2, 0]))
    labels |= dict(input_lengths=torch.tensor([6, 4, 6]), reduction=reduction)
    wanted = expected_head((hidden, *rest), **labels)
    hidden[1, 4:], hidden[2], labels["targets"][2] = torch.nan, torch.nan, 10**9
    actual = run_head((hidden, *rest), device, **labels)
    assert_all_close(actual, wanted)
    assert not actual[1][hidden.isnan()].any()


@pytest.mark.parametrize("skip", [True, False], ids=["skipped", "zeroed"])
def test_nan_in_padding_stays_out_of_gradients_if_its_conditioning_is_unused(
    device, monkeypatch, skip
):
    monkeypatch.setattr(selection, "can_skip", lambda *args: skip)
    (hidden, *rest), labels = make_head(2, 6, 4, 9, 2, 3)
    labels |= dict(input_lengths=torch.tensor([6, 4]), upstream=upstream_for((hidden, *rest)))
    labels["upstream"][1][1, 4:] = 0
    wanted = expected_head((hidden, *rest), **labels)
    hidden[1, 4:] = wanted[1][1, 4:] = torch.nan
    assert_all_close(run_head((hidden, *rest), device, **labels), wanted)


@both_heads
def test_nan_in_a_class_that_is_no_label_comes_out(device, out):
    head, labels = make_head(1, 4, 4, 9, 1, out)
    head[1][8], labels["targets"][0] = torch.nan, 2
    assert all(result.isnan().all() for result in run_head(head, device, **labels)[:-1])


def test_a_bias_of_minus_infinity_masks_a_class(device):
    head, labels = make_head(2, 4, 4, 9, 1, ragged=False, reduction="none")
    head[2][[5, 7]], labels["targets"][:, 0] = -torch.inf, torch.tensor([2, 5])
    actual = run_head(head, device, **labels, zero_infinity=True)
    head[2][[5, 7]] = -1e4
    wanted = expected_head(head, **labels, upstream=torch.tensor([1.0, 0]))
    assert_all_close(actual, [wanted[0] * torch.tensor([1, 0]), *wanted[1:]])
    head[2][[0, 5]] = -torch.inf  # the blank too: no label column is left in sample 1
    assert run_head(head, device, **labels)[0][1] == torch.inf


@pytest.mark.parametrize("result", [0, 1], ids=["loss", "conditioning"])
def test_a_gradient_through_one_result(device, result):
    head, labels = make_head(2, 5, 4, 9, 2, 3)

    def through(op):
        def call(*head, **labels):
            unused = 0 * (head[3].sum() + head[4].sum())
            return op(*head, **labels)[result].square().sum() + unused

        return call

    wanted = run_head([tensor.double() for tensor in head], op=through(unfused), **labels)
    assert_all_close(run_head(head, device, through(fused), **labels), wanted)


def test_without_targets_there_is_only_conditioning(device):
    head, labels = make_head(2, 5, 4, 9, 2, 3)
    upstream = torch.randn(2, 5, 3)

    def call(*head):
        loss, conditioning = fused(*head, **dict.fromkeys(NAMES))
        assert loss is None
        return conditioning

    wanted = expected_head(head, **labels, upstream=(0.0, upstream))
    assert_all_close(run_head(head, device, call, upstream=upstream), wanted[1:])


@pytest.mark.parametrize("trained", range(5))
def test_each_gradient_alone(trained):
    head, labels = make_head(2, 5, 4, 9, 2, 3)
    upstream = upstream_for(head)

    def call(tensor):
        return fused(*head[:trained], tensor, *head[trained + 1 :], **labels)

    actual = run_head([head[trained]], op=call, upstream=upstream)
    wanted = expected_head(head, **labels, upstream=upstream)
    assert_all_close(actual, [*wanted[:2], wanted[2 + trained]])


def test_heads_that_share_their_weights_in_one_graph(device, chunk_rows):
    chunk_rows(6)
    head, labels = make_head(2, 4, 4, 9, 2, 4)

    def model(op):
        def call(hidden, *weights, **labels):
            total = 0
            for _ in range(2):
                loss, conditioning = op(hidden, *weights, **labels)
                total, hidden = total + loss, torch.tanh(hidden + conditioning)
            return total + op(hidden, *weights[:2], **labels)

        return call

    wanted = run_head([tensor.double() for tensor in head], op=model(unfused), **labels)
    assert_all_close(run_head(head, device, model(fused), **labels), wanted)


@pytest.mark.parametrize(
    ("out", "options", "frozen", "results", "products"),
    [
        (None, {}, [], [0], 3 * 70),
        (None, {}, [1], [0], 2 * 70),
        (None, dict(reduction="none"), [], [0], 4 * 70),
        (None, dict(sample_weight=torch.tensor([0, 1])), [], [0], 3 * 20),
        (8, {}, [], [0, 1], 7 * 100),
        (8, {}, [1, 3], [0, 1], 5 * 100),
        (8, {}, [], [0], 2 * 100 + 3 * 70),
    ],
)
def test_the_number_of_vocabulary_wide_products(
    skipping, chunk_rows, out, options, frozen, results, products
):
    """In rows, of which 70 of the 100 are no padding."""
    chunk_rows(16)
    head, labels = make_head(2, 50, 8, 500, 3, out, ragged=False, **options)
    labels |= dict(input_lengths=torch.tensor([50, 20]), targets=torch.arange(1, 7).view(2, 3))
    with Watcher() as watcher:
        outputs = fused(*(t.requires_grad_(i not in frozen) for i, t in enumerate(head)), **labels)
        outputs = outputs if out else [outputs]
        sum(outputs[i].sum() for i in results).backward()
    assert watcher.multiplications == products * 8 * 500 + 100 * 8 * 4  # and the label columns


@both_heads
def test_one_long_recording_is_chunked(out):
    head, labels = make_head(1, 20_000, 4, 1_000, 30, out)
    with Watcher() as watcher:
        actual = run_head(head, **labels)
    assert max(size for size, _ in watcher.tensors) < 20_000 * 1_000 / 4
    assert_all_close(actual, expected_head(head, **labels), 1e-5)


def test_a_lone_chunk_makes_room_for_the_weight_gradients():
    """Its softmax goes before the second gradient comes, and the padded one is not copied."""
    head, labels = make_head(2, 48, 128, 20_002, 3, 128)
    upstream = (0.7, torch.randn(2, 48, 128))
    wanted = expected_head(head, upstream=upstream, **labels)
    outputs = fused(*(tensor.requires_grad_() for tensor in head), **labels)
    given = (torch.tensor(upstream[0]), upstream[1])
    watched = watch(lambda: torch.autograd.grad(outputs, head, given), head[0].device)
    grads = watched.result
    peak = watched.peak_bytes
    assert 0 < peak < 1.05 * (96 + 2 * 128) * 20_002 * 4
    assert_all_close(grads, wanted[2:], 1e-5)


def test_logits_of_over_16_mib_are_not_kept_for_backward():
    head, labels = make_head(2, 30, 4, 71_000, 3, 4)
    _, conditioning = fused(*(tensor.requires_grad_() for tensor in head), **labels)
    given = {tensor.data_ptr() for tensor in head}
    saved = [t for t in conditioning.grad_fn.saved_tensors if t is not None]
    kept = [t for t in saved if t.data_ptr() not in given]
    assert 0 < sum(tensor.numel() for tensor in kept) < 1_000


@both_heads
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("half_products", ["WIDE"], indirect=True)  # whose chunks are in dtype
def test_half_precision_on_every_backend(device, half_products, chunk_rows, out, dtype):
    chunk_rows(8)
    head, labels = make_head(2, 6, 16, 300, 2, out and 16, dtype=dtype, spread=2)
    labels["upstream"] = 300.0 if out is None else (300.0, (30 * torch.randn(2, 6, 16)).to(dtype))
    actual, wanted = run_head(head, device, **labels), expected_head(head, **labels)
    assert [result.dtype for result in actual] == [torch.float32, *[dtype] * (len(actual) - 1)]
    assert_all_close(actual, wanted, 3 * UNIT_ROUNDOFF[dtype] * bfloat16_roundings())


@both_heads
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_loss_scale(half_products, chunk_rows, out, dtype):
    """Before the scale acts, this gradient is too small for float16."""
    chunk_rows(32)
    head, labels = make_head(4, 40, 16, 300, 9, out and 16, spread=2, normalizer=2.0**20)
    labels["upstream"] = 2.0**26 if out is None else (2.0**26, torch.randn(4, 40, 16).to(dtype))
    with torch.autocast("cpu", dtype):
        actual, theirs = run_head(head, **labels), run_head(head, op=unfused, **labels)
    wanted = expected_head([tensor.to(dtype) for tensor in head], **labels)
    assert_as_accurate(actual[1:], theirs[1:], wanted[1:])
    assert actual[0].dtype == torch.float32


@both_heads
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(targets=torch.tensor([[1, 2], [3, 9]])), "label 9 in sample 1 .* linear_weight has"),
        (dict(input_lengths=[5, 6]), "input_lengths is 6 for sample 1, .* frames of hidden"),
        (dict(target_lengths=[2, 3]), "target_lengths is 3 for sample 1"),
        (dict(targets=torch.tensor([1, 2, 3])), "3 concatenated labels"),
    ],
)
def test_bad_values_get_the_errors_of_ctc_loss(device, out, change, message):
    """The labels are on the host, where they are checked."""
    head, labels = make_head(2, 5, 4, 9, 2, out, ragged=False)
    with pytest.raises(ValueError, match=message):
        fused(*(tensor.to(device) for tensor in head), **labels | change)


@both_heads
def test_a_bad_label_that_nobody_checks_gives_nan(device, monkeypatch, out):
    monkeypatch.setattr("fastctc._ops.ctc.head.check_values", lambda *args: None)
    head, labels = make_head(3, 4, 4, 9, 2, out, ragged=False, reduction="none")
    labels["targets"][0, 1], labels["input_lengths"][2] = 10**10, 77
    assert run_head(head, device, **labels)[0].isnan().tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("index", "value", "error", "message"),
    [
        (0, torch.zeros(5, 4), ValueError, r"hidden must have shape \(B, T, D\)"),
        (0, torch.zeros(5, 2, 4), ValueError, "hidden has a batch of 5: B comes first"),
        (1, torch.zeros(4, 9), ValueError, r"linear_weight must have shape \(V, D\)"),
        (1, torch.zeros(9, 4).double(), TypeError, "linear_weight is torch.float64, but hidden"),
        (2, torch.zeros(4), ValueError, r"linear_bias must have shape \(9,\)"),
        (3, torch.zeros(9, 3), ValueError, r"cond_weight must have shape \(D_out, 9\)"),
        (3, torch.zeros(3, 9, device="meta"), ValueError, "cond_weight is on meta"),
        (4, torch.zeros(9), ValueError, r"cond_bias must have shape \(3,\)"),
    ],
)
def test_bad_layers(index, value, error, message):
    head, labels = make_head(2, 5, 4, 9, 2, 3)
    with pytest.raises(error, match=message):
        fused(*head[:index], value, *head[index + 1 :], **labels)


def test_the_module():
    module = fastctc.LinearCTCLoss(4, 9, blank=0, reduction="sum", dtype=torch.float64)
    (hidden, *_), labels = make_head(2, 5, 4, 9, 2, dtype=torch.float64)
    assert list(module.state_dict()) == ["linear.weight", "linear.bias"]
    wanted = unfused(hidden, *module.parameters(), **labels, reduction="sum", normalizer=2)
    loss = module(hidden, *labels.values(), normalizer=2)
    torch.testing.assert_close(loss, wanted)
    assert "LinearCTC" in loss.grad_fn.name()
    with pytest.raises(ValueError, match="blank is 9, but linear_weight has 9 classes"):
        fastctc.LinearCTCLoss(4, 9, blank=9)(hidden.float(), *labels.values())

    module.linear.register_forward_hook(lambda layer, inputs, logits: 2 * logits)
    doubled = unfused(hidden, *(2 * p for p in module.parameters()), **labels, reduction="sum")
    torch.testing.assert_close(module(hidden, *labels.values()), doubled)
