"""The check on first use reaches the variants of real calls, and passes the kernels that are right.
It warns of a variant that it misses, and a named backend raises for one that fails."""

import threading
import weakref

import pytest
import torch

import fastctc
from devtools import simulated_gpu
from devtools.cases.ops import AUTOGRAD_OPS
from devtools.simulated_gpu.state import HOST, Watcher, is_gpu, place_of, state, tensors_in
from fastctc._check import differentiable
from fastctc._core.examples import Maker
from fastctc._linear import selection
from fastctc._verify import check, gate
from triton_only import is_only_in_triton

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
release = pytest.mark.release
pytestmark = [
    pytest.mark.usefixtures("checking"),
    pytest.mark.filterwarnings("error:.*fastctc"),
    pytest.mark.parametrize("backend", ["triton", pytest.param("cuda", marks=release)]),
]


class Memory(Watcher):
    """The most bytes that the check has had on a simulated device."""

    def __init__(self):
        self.storages, self.peak = weakref.WeakValueDictionary(), 0

    def torch_op(self, op, run, args, kwargs):
        out = run(*args, **kwargs)
        on_host = HOST in map(place_of, tensors_in(args))
        if threading.current_thread().name == check.THREAD and not on_host:
            for storage in (x.untyped_storage() for x in tensors_in(out)):
                self.storages[id(storage)] = storage
            self.measure()
        return out

    def measure(self, kernel=None):
        places = ((s, getattr(s, "simulated_place", None)) for s in self.storages.values())
        self.peak = max(self.peak, sum(s.nbytes() for s, place in places if is_gpu(place)))

    triton_launch = measure


@pytest.fixture(autouse=True)
def _within_its_memory(monkeypatch):
    monkeypatch.setattr(state, "watcher", memory := Memory())
    yield
    print(f"the check's peak: {memory.peak / 2**20:.0f} MiB")
    assert 0 < memory.peak <= 256 << 20 or not simulated_gpu.is_active()


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def transposed(x):
    return x.mT.contiguous().mT


def sliced(x):
    return torch.cat([x, x[..., :3]], -1)[..., : x.shape[-1]]


def far_apart(x):
    """A single sample may have any stride."""
    return x.as_strided(x.shape, [(1 << 32) + 16, *x.stride()[1:]])


def weighted(make, sizes):
    classes, count = sizes[-1], sizes[0]
    weights = dict(weight=make.normal(classes).abs(), token_weight=make.normal(count).abs())
    options = dict(label_smoothing=0.1, z_loss=1e-4, softcap=30.0, normalizer=3.0)
    return weights | options | dict(mask=make.normal(count) > -1)


def by_sample(make, sizes):
    return dict(sample_weight=make.normal(sizes[0]).abs(), zero_infinity=True, reduction="none")


def stateful(make, sizes):
    batch, _, channels, size = sizes
    state = make.normal(batch, size - 1, channels)
    return dict(initial_state=state, padding="causal", activation="silu", residual=True)


def case(op, sizes, dtype=F32, view=None, more=None, slow=True, **options):
    words = [op, *sizes, str(dtype)[6:], *(f.__name__ for f in (view, more) if f), *options]
    values = (op, sizes, dtype, view, more, options)
    return pytest.param(*values, id="-".join(map(str, words)), marks=[release] * slow)


CASES = [
    case("ctc_loss", (2, 9, 6, 3), BF16, misaligned, by_sample, slow=False),
    case("ctc_loss", (1, 1, 2, 1), F16),
    case("ctc_loss", (3, 20, 50_002, 5), BF16),
    case("ctc_loss", (2, 300, 300, 130), F32, transposed, from_logits=False),
    case("ctc_loss", (2, 400, 500, 300), F16, sliced, exact_grad=True, from_logits=False),
    case("ctc_loss", (1, 2_500, 32, 2_000)),
    case("ctc_loss", (1, 600, 5_002, 550)),
    case("ctc_loss", (1, 600, 2, 550), zero_infinity=True),
    case("ctc_loss", (2, 30, 5, 600), zero_infinity=True),
    case("cross_entropy", (5, 50_257), BF16, slow=False),
    case("cross_entropy", (1, 2), F16, reduction="none"),
    case("cross_entropy", (3, 300_001), F32, sliced, weighted),
    case("cross_entropy", (7, 128_256), F16, return_stats=True, reduction="sum"),
    case("cross_entropy", (70_000, 21), F32, transposed, weighted),
    case("cross_entropy", (9, 1_000), BF16, misaligned, inplace_backward=True),
    case("linear_cross_entropy", (9, 8, 50_257), BF16, slow=False),
    case("linear_cross_entropy", (9, 8, 128_256), F16, more=weighted, logit_scale=0.5),
    case("linear_cross_entropy", (20_000, 4, 17), F32, reduction="none"),
    case("linear_cross_entropy", (1, 1, 2), BF16, return_stats=True),
    case("linear_log_probs", (9, 8, 50_257), BF16, softcap=30.0, temperature=0.7),
    case("linear_log_probs", (40, 8, 300), F16),
    case("distillation_loss", (5, 50_257), BF16, slow=False, beta=0.5),
    case("distillation_loss", (1, 2), F16, beta=1.0, reduction="none"),
    case("distillation_loss", (7_000, 21), F32, transposed, hard_weight=0.5, temperature=2.0),
    case("distillation_loss", (9, 1_000), BF16, misaligned, beta=1.0),
    case("distillation_loss", (3, 300_001), F32, sliced),
    case("linear_distillation_loss", (9, 8, 50_257), BF16, slow=False),
    case("linear_distillation_loss", (40, 8, 300), F16, softcap=30.0, beta=0.1, return_stats=True),
    case("linear_distillation_loss", (9, 8, 700), teacher_softcap=3.0, hard_weight=1.0),
    case("linear_ctc_loss", (2, 9, 16, 50_002, 3), BF16, slow=False),
    case("linear_ctc_loss", (2, 300, 3_000, 700, 280), F16, more=by_sample),
    case("linear_ctc_loss", (1, 1, 1, 2, 1)),
    case("self_conditioned_ctc", (2, 9, 16, 50_002, 3), BF16),
    case("self_conditioned_ctc", (3, 40, 24, 29, 9), F16, transposed),
    case("rnnt_loss", (2, 9, 4, 1_030, 5), BF16, slow=False),
    case("rnnt_loss", (1, 1, 0, 2, 0), F16, clamp=0.5),
    case("rnnt_loss", (2, 700, 600, 3, 0), F32, sliced, by_sample),
    case("rnnt_loss", (1, 300, 140, 40, 32), F32, transposed, fused_log_softmax=False),
    case("rnnt_loss", (3, 40, 2, 77, 2), BF16, misaligned, durations=(2, 35)),
    case("linear_rnnt_loss", (2, 9, 4, 640, 8_198, 5), BF16, slow=False, dropout=0.2),
    case("linear_rnnt_loss", (1, 1, 0, 1, 2, 0), activation=None),
    case("linear_rnnt_loss", (2, 9, 200, 77, 501, 0), F16, transposed, activation="tanh"),
    case("linear_rnnt_loss", (2, 50, 40, 320, 300, 32), F32, activation="sigmoid", dropout=1.0),
    case("linear_rnnt_loss", (2, 20, 70, 1_024, 500, 0), BF16, activation="tanh", sigma=0.1),
    case("depthwise_conv1d", (2, 16, 4_096, 4, 2), BF16, slow=False),
    case("depthwise_conv1d", (2, 64, 768, 4), BF16, transposed, stateful),
    case("depthwise_conv1d", (2, 33, 48, 3, 2), F32, transposed),
    case("depthwise_conv1d", (1, 1, 1, 1), F16),
    case("depthwise_conv1d", (1, 9, 32, 31), F32, far_apart, stateful),
    case("depthwise_conv1d", (2, 9, 77, 255), F16, misaligned),
    case("depthwise_conv1d", (40, 376, 64, 9, 3), BF16),
    case("depthwise_conv1d", (24, 376, 1_024, 4), BF16),
    case("glu_conv1d", (2, 9, 1_024, 31), BF16, sliced),
    case("subsample_conv2d", (2, 40, 80, 256), BF16, activation="relu"),
    case("subsample_conv2d", (1, 3, 1, 7), F32, padding="causal"),
    case("glu_conv1d", (2, 9, 6, 4), F32, gate="silu"),
    case("conv_gate", (2, 9, 3_072, 31), BF16, dropout_p=0.1),
    case("conv_gate", (2, 9, 2, 7), F32, transposed, eps=0.0),
    case("conv_gate", (2, 9, 1, 3), F16, dropout_p=1.0),
]


@pytest.mark.parametrize(("op", "sizes", "dtype", "view", "more", "options"), CASES)
def test_a_step(gpu, monkeypatch, backend, op, sizes, dtype, view, more, options):
    if op == "linear_rnnt_loss":
        monkeypatch.setattr(selection, "WORTH_A_WAIT", 0)  # so that the first pass runs
    make, first = Maker(gpu, dtype), AUTOGRAD_OPS[op].differentiable[0]
    arguments = (
        AUTOGRAD_OPS[op].example(make, *sizes) | options | (more(make, sizes) if more else {})
    )
    arguments[first] = view(arguments[first]) if view else arguments[first]
    leaves = [
        arguments[n].requires_grad_() for n in AUTOGRAD_OPS[op].differentiable if n in arguments
    ]
    with fastctc.use_backend(backend):
        results = getattr(fastctc, op)(**arguments)
        results = differentiable(results[0] if options.get("return_stats") else results)
        torch.autograd.grad(sum(result.sum() for result in results), leaves)
    checked = {variant.backend for variant in gate.trusted}
    assert "triton" in checked if is_only_in_triton(op) else checked == {backend}


@pytest.mark.parametrize("is_fused", [False, True])
def test_probability_targets(gpu, backend, is_fused):
    make = Maker(gpu, BF16)
    x, weight = make.normal(9, 8).requires_grad_(), make.normal(300, 8)
    target = make.normal(9, 300).float().softmax(1)
    with fastctc.use_backend(backend):
        if is_fused:
            loss = fastctc.linear_cross_entropy(x, weight, target, **weighted(make, (9, 300)))
        else:
            loss = fastctc.cross_entropy(x @ weight.t(), target)
        loss.backward()
    assert "triton" in {variant.backend for variant in gate.trusted}


@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((2, 48, 64), "BCT"),
        *(pytest.param(shape, "BCT", marks=release) for shape in [(1, 5, 2), (3, 24, 1_001)]),
        *(pytest.param((batch, 16, 36), "CBT", marks=release) for batch in (1, 2)),
    ],
)
def test_a_causal_convolution_with_adjacent_frames(gpu, backend, shape, order):
    make = Maker(gpu, BF16)
    x, weight = make.normal(*shape), make.normal(shape[1], 4)
    if order == "CBT":
        x = x.transpose(0, 1).contiguous().transpose(0, 1)
    with fastctc.use_backend(backend):
        out = fastctc.causal_conv1d_fn(x.requires_grad_(), weight, activation="silu")
    out.backward(torch.ones_like(out))
    assert {variant.backend for variant in gate.trusted} == {backend}


@release
@pytest.mark.parametrize("sizes", [(1, 1, 1, 0), (2, 750, 5_002, 200), (1, 9_000, 32, 3_000)])
@pytest.mark.parametrize("wildcard", [None, 1 << 40])
def test_an_alignment(gpu, backend, sizes, wildcard):
    batch, time, classes, size = sizes
    make = Maker(gpu, BF16)
    targets = make.labels(max(classes, 2), batch, size)
    with fastctc.use_backend(backend):
        logits = make.normal(batch, time, classes)
        fastctc.forced_align(logits, targets, from_logits=True, wildcard=wildcard)
    assert {variant.backend for variant in gate.trusted} == {"triton"}
