"""The fused output layers beside their peers and their bare matrix products: `pytest benchmarks`.

A workload fails if it misses its "must".
"""

import importlib.util

import pytest
import torch
import torch.nn.functional as F

import fastctc
from ce_cases import assert_all_close, make_layer
from head_cases import fused, make_head
from measure import MIB, compare, gradient_step, on_backend, peak_bytes, with_other_backends

GPU = torch.cuda.is_available()
CPU = pytest.param("cpu", torch.float32, id="cpu")
HALVES = [pytest.param("cuda", d, id=f"cuda-{d}") for d in (torch.bfloat16, torch.float16)] * GPU


def bare_products(hidden, weight, count=3):
    """Products of the whole batch, into preallocated outputs whose rows are aligned: with an odd
    stride they would be slower, and easier to beat."""
    x, classes = hidden.flatten(0, -2), len(weight)
    logits = x.new_zeros(len(x), classes + -classes % 32)[:, :classes]
    dx, dw = torch.zeros_like(x), torch.zeros_like(weight)
    products = [(x, weight.t(), logits), (logits, weight, dx), (logits.t(), x, dw)]

    def run():
        for a, b, out in (3 * products)[:count]:
            torch.mm(a, b, out=out)

    return run


def checked(ours, eager, inputs):
    """The contenders, once ours has matched eager in a wider dtype."""
    steps = with_other_backends(gradient_step(ours, inputs), inputs[0].device)
    narrow = inputs[0].dtype != torch.float32
    wanted = gradient_step(eager, [x.float() if narrow else x.double() for x in inputs])()
    for step in steps.values():
        assert_all_close(step(), wanted, 2e-2 if narrow else 1e-5)
    compiled = torch.compile(eager, dynamic=False)
    return steps | {
        "eager": gradient_step(eager, inputs),
        "compile": gradient_step(compiled, inputs),
    }


def upcast(logits):
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def linear_ce_peers(target):
    peers = {}
    if hasattr(F, "linear_cross_entropy"):
        options = torch.nn.LinearCrossEntropyOptions()
        peers["torch chunked"] = lambda x, w: F.linear_cross_entropy(x, w, target, options=options)
    if target.is_cuda and importlib.util.find_spec("liger_kernel"):
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        peers["liger"] = lambda x, w: liger_fused_linear_cross_entropy(x, w, target)
    if target.is_cuda and importlib.util.find_spec("cut_cross_entropy"):
        from cut_cross_entropy import linear_cross_entropy

        peers["cut cross-entropy"] = lambda x, w: linear_cross_entropy(x, w, target)
    return peers


@pytest.mark.parametrize(("device", "dtype"), [CPU, *HALVES])
def test_linear_ce(request, benchmark, report, device, dtype):
    tokens, width, classes = (2_048, 768, 50_257) if device == "cpu" else (4_096, 4_096, 128_256)
    device, must = torch.device(device), 1.15 if device == "cpu" else 1.10
    inputs = [x.to(device) for x in make_layer((tokens,), width, classes, dtype)[:2]]
    target = torch.randint(classes, (tokens,), device=device)
    half = target.where(torch.randperm(tokens, device=device) % 2 == 0, -100)
    scale = 1024 if dtype == torch.float16 else 1

    def ours(x, weight, target=target):
        return scale * fastctc.linear_cross_entropy(x, weight, target)

    steps = checked(
        ours, lambda x, w: scale * F.cross_entropy(upcast(F.linear(x, w)), target), inputs
    )
    steps |= {name: gradient_step(op, inputs) for name, op in linear_ce_peers(target).items()}
    peers = [name for name in steps if "fastctc" not in name]
    steps["products"] = bare_products(*inputs)
    steps["fastctc masked"] = gradient_step(lambda x, w: ours(x, w, half), inputs)
    if device.type == "cpu":
        steps["fastctc bfloat16"] = gradient_step(ours, [x.bfloat16() for x in inputs])

    def verdict(s):
        text = f"{s['fastctc'] / s['products']:.2f}x the products (must {must}, aim 1.03)"
        text += (
            f", half masked {s['fastctc masked'] / s['fastctc']:.2f}x of that (must 0.65, aim 0.52)"
        )
        if "fastctc bfloat16" in s:
            text += f", bfloat16 {s['fastctc bfloat16'] / s['fastctc']:.2f}x (must 1.5)"
        return text

    title = f"linear-ce-{request.node.callspec.id}"
    seconds, _ = compare(benchmark, report, title, steps, device, verdict)
    assert seconds["fastctc"] <= must * seconds["products"]
    if device.type == "cpu":
        assert seconds["fastctc masked"] <= 0.65 * seconds["fastctc"]
        assert seconds["fastctc bfloat16"] <= 1.5 * seconds["fastctc"]
    else:
        assert 1.6 * seconds["fastctc masked"] <= min(seconds[name] for name in peers)


def owsm_head(batch, device, dtype, conditioned):
    """Our loss, stock code's, and their inputs."""
    out = 1_024 if conditioned else None
    head, labels = make_head(batch, 376, 1_024, 50_002, 100, out, dtype=dtype, ragged=False)
    labels["targets"] = labels["targets"].to(device)
    probe = torch.randn(batch, 376, 1_024, device=device, dtype=dtype)  # for the layers above

    def ours(*head):
        results = fused(*head, **labels)
        return results[0] + upcast(results[1] * probe).sum() if conditioned else results

    def eager(hidden, weight, bias, *conditioning):
        log_probs = upcast(F.linear(hidden, weight, bias)).log_softmax(-1).transpose(0, 1)
        loss = F.ctc_loss(log_probs, **labels)
        if not conditioned:
            return loss
        # ESPnet projects the states again for the softmax.
        fed = F.linear(F.linear(hidden, weight, bias).softmax(-1), *conditioning)
        return loss + upcast(fed * probe).sum()

    return ours, eager, [x.to(device) for x in head]


@pytest.mark.parametrize("name", ["linear-ctc", "self-conditioned"])
@pytest.mark.parametrize("batch", [4, *[32] * GPU])
@pytest.mark.parametrize(("device", "dtype"), [CPU, *HALVES])
def test_ctc_head(request, benchmark, report, device, dtype, batch, name):
    if device == "cpu" and batch > 4:
        pytest.skip("a GPU workload")
    device, conditioned = torch.device(device), name == "self-conditioned"
    ours, eager, inputs = owsm_head(batch, device, dtype, conditioned)
    steps = checked(ours, eager, inputs)
    steps["products"] = bare_products(*inputs[:2], 7 if conditioned else 3)
    cpu_targets = (1.35, None) if conditioned else (None, 1.15)
    least, most = cpu_targets if device.type == "cpu" else (2, 1.15)

    def verdict(s):
        eager = f"{s['eager'] / s['fastctc']:.2f}x eager" + f" (must {least})" * bool(least)
        products = f"{s['fastctc'] / s['products']:.2f}x the products"
        return f"{eager}, {products}" + f" (must {most})" * bool(most)

    seconds, _ = compare(benchmark, report, request.node.callspec.id, steps, device, verdict)
    assert least is None or least * seconds["fastctc"] <= seconds["eager"]
    assert most is None or seconds["fastctc"] <= most * seconds["products"]


@pytest.mark.parametrize("name", ["linear-ce", "linear-ctc", "self-conditioned"])
@pytest.mark.parametrize("device", ["cpu", *["cuda"] * GPU])
def test_ten_times_the_rows_add_nothing_vocabulary_wide(report, device, name):
    device, classes = torch.device(device), 20_000
    for backend in fastctc.available_backends(device):
        extra, chunks = [], 2 if name == "self-conditioned" else 1
        for batch in (4, 40):
            out = 16 if name == "self-conditioned" else None
            rows = 512 if device.type == "cpu" else 1_280
            head, labels = make_head(batch, rows, 16, classes, 10, out, ragged=False)
            head, target = [x.to(device) for x in head], torch.randint(classes, (batch, rows))

            def loss_of(*head, labels=labels, target=target):
                if name == "linear-ce":
                    return fastctc.linear_cross_entropy(*head[:2], target, linear_bias=head[2])
                results = fused(*head, **labels)
                return results if name == "linear-ctc" else results[0] + results[1].sum()

            step = on_backend(backend, gradient_step(loss_of, head))
            extra.append(peak_bytes(step, device) - sum(x.nbytes for x in head))
        sizes = " and ".join(f"{size / MIB:.0f}" for size in extra)
        report(f"{name}-{device} on {backend}: {sizes} MiB for {4 * rows} and {40 * rows} rows")
        chunk = 2 * rows * classes * 4
        assert extra[0] <= (chunks + 0.5) * chunk
        assert extra[1] - extra[0] <= 0.02 * 36 * rows * classes * 4
