"""`ctc_loss` beside torch: `pytest benchmarks`. A workload fails if it misses its "must"."""

import itertools
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import fastctc
from ctc_cases import assert_matches, expected, make_case, relative_error, run
from measure import peak_bytes, race

MIB = 1 << 20


class Workload(NamedTuple):
    name: str
    shape: tuple[int, int, int, int]  # B, T, V, L
    must: float  # speed, in multiples of the fastest peer's
    aim: float
    fused: bool = True  # or behind torch's log_softmax


CPU = [
    Workload("ctc-char", (16, 750, 32, 200), 12, 30),
    Workload("ctc-drop-in", (16, 750, 32, 200), 8, 20, fused=False),
    Workload("ctc-bpe", (16, 400, 500, 80), 8, 15),
    Workload("ctc-owsm", (4, 376, 50_002, 100), 4, 10),
    Workload("ctc-long", (2, 6_000, 32, 1_500), 4, 15),
    Workload("ctc-tiny", (4, 50, 32, 10), 1, 2),
]
GPU = [
    Workload("ctc-char", (32, 750, 32, 200), 4, 4),
    Workload("ctc-bpe", (32, 400, 500, 80), 4, 4),
    Workload("ctc-owsm", (4, 376, 50_002, 100), 4, 4),
    Workload("ctc-owsm-32", (32, 376, 50_002, 100), 4, 4),
]
RUNS = [pytest.param(w, "cpu", torch.float32, id=f"{w.name}-cpu") for w in CPU]
if torch.cuda.is_available():
    RUNS += [
        pytest.param(w, "cuda", dtype, id=f"{w.name}-cuda-{str(dtype).removeprefix('torch.')}")
        for w, dtype in itertools.product(GPU, (torch.bfloat16, torch.float16))
    ]


def contenders(workload, case, device):
    x, *rest = case.to(device)
    # On a GPU, enough copies of the input that none is still in the L2 cache when its turn comes.
    copies = 1 + 128 * MIB // x.nbytes if device.type == "cuda" else 1
    inputs = itertools.cycle([x.clone().requires_grad_() for _ in range(copies)])

    def step(loss_of):
        return lambda: torch.autograd.grad(loss_of(x := next(inputs)), x)[0]

    def behind_softmax(op, *args):
        return step(lambda x: op(x.log_softmax(-1, torch.float32), *args))

    fused = step(lambda x: fastctc.ctc_loss(x, *rest, from_logits=True))
    steps = {
        "fastctc": fused if workload.fused else behind_softmax(fastctc.ctc_loss, *rest),
        "torch": behind_softmax(F.ctc_loss, *rest),
    }
    if device.type == "cuda":  # torch takes its cuDNN path for int32 concatenated targets
        _, *flat = case.concatenated()
        steps["cudnn"] = behind_softmax(F.ctc_loss, *(tensor.int() for tensor in flat))

        def on_cuda():
            with fastctc.use_backend("cuda"):
                return fused()

        if "cuda" in fastctc.available_backends(device):
            steps["fastctc-cuda"] = on_cuda
    return steps


@pytest.mark.parametrize(("workload", "device", "dtype"), RUNS)
def test_speed(request, benchmark, report, workload, device, dtype):
    device = torch.device(device)
    assert fastctc.available_backends(device)[0] != "reference"
    case = make_case(*workload.shape, ragged=False, dtype=dtype)
    steps = contenders(workload, case, device)
    exact_loss, exact = expected(case, from_logits=True)
    loss, _ = run(case, device, from_logits=True)
    for name in (name for name in steps if "fastctc" in name):
        assert_matches((loss, steps[name]().cpu()), (exact_loss, exact), tolerance=1e-5)
    errors = {name: relative_error(step().cpu(), exact) for name, step in steps.items()}
    del exact

    peaks = {name: peak_bytes(step, device) for name, step in steps.items()}
    seconds = race(benchmark, steps, device)
    ratio = min(t for name, t in seconds.items() if "fastctc" not in name) / seconds["fastctc"]
    benchmark.extra_info.update(seconds=seconds, peak_bytes=peaks, errors=errors, speed_up=ratio)
    report(f"{request.node.callspec.id}: {ratio:.1f}x (must {workload.must}, aim {workload.aim})")
    for name in steps:
        time, memory = 1e3 * seconds[name], peaks[name] / MIB
        report(f"  {name:<13}{time:9.2f} ms{memory:9.2f} MiB   gradient error {errors[name]:.1e}")
    assert ratio >= workload.must
    if workload.name == "ctc-long":
        assert peaks["fastctc"] <= peaks["torch"] / 2


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_nothing_vocabulary_wide_is_allocated(report, device):
    """Beyond the gradient, ten times the vocabulary adds no memory."""
    device = torch.device(device)
    for backend in fastctc.available_backends(device):
        extra = []
        for width in (5_002, 50_002):
            case = make_case(4, 376, width, 100, ragged=False)
            with fastctc.use_backend(backend):
                step = contenders(CPU[0], case, device)["fastctc"]
                extra.append(peak_bytes(step, device) - case.x.nbytes)
        report(f"ctc-owsm-{device} on {backend}: {extra[1] / MIB:.1f} MiB beyond the gradient")
        assert extra[1] <= extra[0] + MIB
