"""Convolution inputs and float64 oracles, for the tests and the benchmarks.

A case is a dict of an op's tensor arguments. It is for `conv_gate` if it has `norm_weight`.
"""

import torch

import fastctc
from ctc_cases import UNIT_ROUNDOFF, bfloat16_roundings
from fastctc._core.op import TABLE


def _random(shapes, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    return {k: torch.randn(shape, generator=generator).to(dtype) for k, shape in shapes.items()}


def depthwise_case(batch, time, channels, size, *, gate=False, dtype=torch.float32, seed=0):
    """N(0, 1) throughout: weights near zero, as models start with, would hide a wrong tap."""
    shapes = {"x": (batch, time, channels), "weight": (channels, 1, size), "bias": (channels,)}
    return _random(shapes | ({"gate": shapes["x"]} if gate else {}), dtype, seed)


def gate_case(batch, time, channels, size, *, dtype=torch.float32, seed=0):
    shapes = {"x": (batch, time, 2 * channels), "norm_weight": (channels,)}
    shapes |= {"norm_bias": (channels,), "weight": (channels, 1, size), "bias": (channels,)}
    return _random(shapes, dtype, seed)


def upstream_for(case):
    shape = (*case["x"].shape[:2], len(case["weight"]))
    return _random({"": shape}, case["x"].dtype, 99)[""]


def padding_mask(x, lengths):
    return (torch.arange(x.shape[1]) >= torch.as_tensor(lengths)[:, None])[..., None]


def poisoned(case, lengths):
    """With NaN in the padding frames."""
    mask = padding_mask(case["x"], lengths)
    return case | {k: case[k].masked_fill(mask, torch.nan) for k in ("x", "gate") if k in case}


def ours(**arguments):
    op = fastctc.conv_gate if "norm_weight" in arguments else fastctc.depthwise_conv1d
    return op(**arguments)


def torchs(lengths=None, **arguments):
    """Plain PyTorch. With lengths, it runs each sample alone."""
    op = TABLE["conv_gate" if "norm_weight" in arguments else "depthwise_conv1d"].plain
    if lengths is None:
        return op(**arguments)
    x, channels = arguments["x"], len(arguments["weight"])
    out = x.new_zeros(*x.shape[:2], channels)
    for b, length in enumerate(lengths):
        clip = {k: v[b : b + 1, :length] for k, v in arguments.items() if k in ("x", "gate")}
        if length:
            out[b : b + 1, :length] = op(**arguments | clip)
    return out


def run(case, device="cpu", *, upstream=None, op=ours, frozen=(), **options):
    """The result, as "out", and the gradient of each tensor that is not frozen; on the CPU."""
    tensors = {k: v.to(device).detach().requires_grad_(k not in frozen) for k, v in case.items()}
    out = op(**tensors, **options)
    upstream = upstream_for(case) if upstream is None else upstream
    leaves = {k: v for k, v in tensors.items() if v.requires_grad}
    grads = torch.autograd.grad(out, list(leaves.values()), upstream.to(out))
    return {k: v.detach().cpu() for k, v in zip(["out", *leaves], [out, *grads], strict=True)}


def expected(case, *, upstream=None, op=torchs, **options):
    """What torch gives in float64."""
    upstream = upstream_for(case) if upstream is None else upstream
    return run({k: v.double() for k, v in case.items()}, upstream=upstream, op=op, **options)


def assert_matches(actual, wanted, *, tolerance=2e-6):
    """Compares each result with float64's, by its norm and by its largest error.

    A half-precision result may be off by one rounding in each entry.
    """
    assert actual.keys() == wanted.keys()
    for name, exact in wanted.items():
        assert actual[name].shape == exact.shape, name
        error, dtype = (actual[name].double() - exact).abs(), actual[name].dtype
        if dtype in UNIT_ROUNDOFF:
            rounding = bfloat16_roundings() * UNIT_ROUNDOFF[dtype]
            error = (error - rounding * exact.abs().clamp(min=torch.finfo(dtype).tiny)).clamp(min=0)
        assert error.norm() <= tolerance * exact.norm() + 1e-12, name
        assert error.max() <= 2 * tolerance * exact.abs().max() + 1e-12, name


def check(case, device, **options):
    assert_matches(run(case, device, **options), expected(case, **options))


def assert_same_bits(actual, wanted):
    torch.testing.assert_close(actual, wanted, rtol=0, atol=0)
