"""`linear_rnnt_loss` beside float64 over all cells."""

import pytest
import torch

import fastctc
from devtools.cases.heads import Watcher
from devtools.cases.tokens import assert_all_close, assert_as_accurate, differentiate
from devtools.cases.transducer import (
    banded_joiner,
    count_cells,
    expected_joiner,
    fused,
    next_seed,
    recording_work,
    run_joiner,
    unfused,
    untrained_joiner,
)

each_kind = pytest.mark.parametrize("durations", [(), (0, 1, 2)], ids=["rnnt", "tdt"])


@pytest.fixture(params=["dense", "bound"])
def _each_way(request):
    if request.param == "bound":
        request.getfixturevalue("skipping")


each_way = pytest.mark.usefixtures("_each_way")


def check(device, joiner, **options):
    assert_all_close(
        run_joiner(joiner, device, **options), expected_joiner(joiner, **options), 1e-5
    )


@each_way
@pytest.mark.parametrize(
    ("durations", "options"),
    [
        ((), dict()),
        ((0, 1, 2), dict(reduction="none", upstream=torch.tensor([0.5, 0, -2]))),
        ((1, 2), dict(reduction="sum", normalizer=2.5, sample_weight=torch.tensor([0.3, 0, 2]))),
        ((), dict(blank=3, fastemit_lambda=0.3, delay_penalty=0.05)),
        ((0, 2), dict(sigma=0.05, fastemit_lambda=0.1, zero_infinity=True)),
    ],
    ids=["mean", "none", "sum", "regularised", "some without a path"],
)
def test_ragged_batches_that_span_chunks(device, chunk_rows, durations, options):
    chunk_rows(40)
    joiner, labels = untrained_joiner(3, 8, 3, 5, 21, durations, spread=2)
    check(device, joiner, **labels, **options)


@pytest.mark.parametrize("dropout", [0, 0.3])
@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid", "leaky_relu", None])
def test_activations_and_dropout(device, skipping, activation, dropout):
    joiner, labels = untrained_joiner(2, 4, 2, 19, 13)
    options = labels | dict(activation=activation, dropout=dropout)
    wanted = expected_joiner(joiner, **options, seed=next_seed(device))
    assert_all_close(run_joiner(joiner, device, **options), wanted, 1e-5)


def test_dropout_is_drawn_for_each_cell_and_each_call():
    """With ones in the hidden rows and in the weight, the bias's gradient would hide a mask that
    cells shared. The weight's shows how often each channel was kept."""
    joiner, labels = untrained_joiner(1, 300, 0, 64, 5)
    joiner = [torch.ones_like(joiner[0]), *map(torch.zeros_like, joiner[1:])]
    first, second = (run_joiner(joiner, **labels, dropout=0.25) for _ in range(2))
    kept = first[3][0] / first[4][0]
    assert 0.02 < kept.std() < 0.05
    assert kept.mean().item() == pytest.approx(1, abs=0.02)
    assert not torch.equal(first[3], second[3])


@each_way
@pytest.mark.parametrize(("time", "longest"), [(1, 0), (1, 3), (5, 0)])
def test_one_frame_and_no_labels(device, time, longest):
    joiner, labels = untrained_joiner(2, time, longest, 3, 17)
    check(device, joiner, **labels)


@each_way
def test_strided_arguments_and_no_bias(device):
    joiner, labels = untrained_joiner(2, 5, 2, 6, 17, (0, 1))
    check(device, [torch.stack([x, x], -1)[..., 0] for x in joiner[:3]], **labels)


@each_way
@each_kind
def test_padding_and_masked_samples_are_never_used(device, durations):
    joiner, labels = untrained_joiner(3, 6, 3, 4, 21, durations)
    labels["sample_weight"] = torch.tensor([1.0, 1, 0])
    wanted = expected_joiner(joiner, **labels)
    encoder, predictor, _, _ = joiner
    encoder[1, labels["input_lengths"][1] :] = torch.nan
    predictor[1, labels["target_lengths"][1] + 1 :] = torch.nan
    encoder[2] = predictor[2] = torch.nan
    labels["targets"][1, -1] = 1 << 40
    found = run_joiner(joiner, device, **labels)
    assert_all_close(found, wanted, 1e-5)
    assert not found[1][encoder.isnan()].any()
    assert not found[2][predictor.isnan()].any()


@each_way
@pytest.mark.parametrize("spoilt", range(4), ids=["encoder", "predictor", "weight", "bias"])
def test_nan_comes_out_as_nan(device, spoilt):
    """Also from a class that is in no transcript, which the bound does not see."""
    joiner, labels = untrained_joiner(2, 4, 2, 4, 17)
    joiner[spoilt][(0, 1, 2) if spoilt < 2 else 15] = torch.nan
    loss, _, _, of_weight, of_bias = run_joiner(joiner, device, **labels, reduction="none")
    assert loss.isnan().tolist() == [True, spoilt >= 2]
    assert of_weight.isnan().all()
    assert of_bias.isnan().all()


@each_way
def test_a_spoilt_sample_without_an_upstream_gradient_spoils_nothing(device):
    joiner, labels = untrained_joiner(2, 4, 2, 4, 17)
    options = labels | dict(reduction="none", upstream=torch.tensor([0.0, 1]))
    wanted = expected_joiner(joiner, **options)
    joiner[0][0, 1] = torch.nan
    assert_all_close(run_joiner(joiner, device, **options)[1:], wanted[1:], 1e-5)


@each_way
def test_a_sample_without_a_path_is_infinite(device):
    joiner, labels = untrained_joiner(2, 4, 1, 4, 17, (2,))
    loss, of_encoder, *_ = run_joiner(joiner, device, **labels, reduction="none", activation="tanh")
    assert loss[0].isfinite()
    assert loss[1] == torch.inf
    assert of_encoder[0].isfinite().all()
    assert of_encoder[1, :3].isnan().all()


@each_way
@pytest.mark.parametrize("batch", [0, 2], ids=["no samples", "all masked"])
def test_nothing_counts(device, batch):
    joiner, labels = untrained_joiner(batch, 4, 2, 4, 17)
    results = run_joiner(joiner, device, **labels, sample_weight=torch.zeros(batch))
    assert not any(result.any() for result in results)


@each_way
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_as_accurate_as_the_unfused_ops(device, half_products, dtype):
    joiner, labels = untrained_joiner(2, 6, 3, 24, 45, (0, 1, 2))
    joiner = [tensor.to(dtype) for tensor in joiner]
    found = run_joiner(joiner, device, **labels)
    wanted = expected_joiner(joiner, **labels)
    assert_all_close(found[:1], wanted[:1], 2e-3)
    assert_as_accurate(found[1:], differentiate(unfused, joiner, **labels)[1:], wanted[1:], 2)


@each_way
def test_autocast_takes_an_encoder_and_a_predictor_of_different_dtypes():
    joiner, labels = untrained_joiner(2, 6, 3, 24, 45)
    joiner[0] = joiner[0].bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        found = run_joiner(joiner, **labels)
    assert [x.dtype for x in found] == [torch.float32, *(x.dtype for x in joiner)]
    assert_all_close(found, expected_joiner(joiner, **labels), 2e-2)


@each_way
@pytest.mark.parametrize("trained", range(4))
def test_each_gradient_alone(trained):
    joiner, labels = untrained_joiner(2, 5, 2, 4, 17)
    wanted = expected_joiner(joiner, **labels)
    leaf = joiner[trained].requires_grad_()
    assert_all_close(torch.autograd.grad(fused(*joiner, **labels), leaf), [wanted[1 + trained]])


def test_no_tensor_has_all_cells_by_the_classes_or_the_channels(chunk_rows):
    chunk_rows(64)
    joiner, labels = untrained_joiner(2, 60, 20, 48, 64)
    with Watcher() as watcher:
        run_joiner(joiner, **labels)
    cells = 2 * 60 * 21
    assert max(size for size, _ in watcher.tensors) <= 16 * cells  # the lattice's scratch memory


def test_the_products_are_those_of_the_chosen_cells():
    joiner, labels = banded_joiner(2, 80, 25, 64, 257)
    with recording_work() as work, Watcher() as watcher:
        run_joiner(joiner, **labels)
    rows = work.forward_cells() + 3 * work.backward_cells()
    assert watcher.multiplications == rows * 64 * 257
    assert rows < count_cells(labels)


def test_threads_change_nothing_but_the_products(threads):
    joiner, labels = banded_joiner(2, 80, 25, 70, 257, (0, 1, 2))
    results = []
    for count in (1, 3):
        threads(count)
        torch.manual_seed(0)
        results.append(run_joiner(joiner, **labels, dropout=0.1))
    assert_all_close(results[0], [x.double() for x in results[1]], 1e-5)


def test_the_module_drops_only_in_training_and_calls_a_hooked_layer(calls):
    (encoder, predictor, *_), labels = untrained_joiner(2, 5, 2, 4, 17, (0, 1))
    options = dict(durations=labels.pop("durations"), activation="tanh", sigma=0.1)
    module = fastctc.LinearRNNTLoss(4, 17, dropout=0.5, **options)
    wanted = unfused(encoder, predictor, *module.parameters(), **labels, **options)
    assert not torch.allclose(module(encoder, predictor, **labels), wanted)
    torch.testing.assert_close(module.eval()(encoder, predictor, **labels), wanted)
    assert ("cpu", "joiner_rows") in calls

    shapes = []
    module.linear.register_forward_hook(lambda _, inputs, logits: shapes.append(logits.shape))
    torch.testing.assert_close(module(encoder, predictor, **labels), wanted)
    assert shapes == [(2, 5, 3, 17)]
