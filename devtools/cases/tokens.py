"""Cross-entropy inputs and float64 oracles, for the tests and the benchmarks."""

import torch

import fastctc
from devtools.cases.ctc import relative_error
from fastctc._core.op import TABLE

torch_ce, torch_linear_ce = TABLE["cross_entropy"].plain, TABLE["linear_cross_entropy"].plain


def make_tokens(shape, classes, *names, seed=0):
    """Targets, of which some are ignored, and the named arguments that go with them."""
    generator = torch.Generator().manual_seed(seed)

    def rand(*size):
        return torch.rand(size, generator=generator)

    target = (rand(*shape) * classes).long().masked_fill(rand(*shape) < 0.15, -100)
    values = dict(
        weight=rand(classes) + 0.2,
        token_weight=(2 * rand(*shape)).masked_fill(rand(*shape) < 0.1, 0),
        mask=rand(*shape) < 0.8,
        label_smoothing=0.15,
        z_loss=0.02,
        softcap=2.5,
        logit_scale=-0.7,
        normalizer=3.5,
    )
    return target, {name: values[name] for name in names}


def make_layer(shape, width, classes, dtype=torch.float32, spread=1.0, seed=0):
    """Input, weight and bias, whose logits have a deviation of about `spread`."""
    generator = torch.Generator().manual_seed(seed + 1)
    x, weight, bias = (
        torch.randn(size, generator=generator)
        for size in ((*shape, width), (classes, width), classes)
    )
    return x.to(dtype), (weight * spread / width**0.5).to(dtype), (0.3 * spread * bias).to(dtype)


def differentiate(op, inputs, device="cpu", upstream=None, **options):
    """The results of `op(*inputs, **options)`, then the gradients of `inputs`, on the CPU."""
    leaves = [x.detach().to(device).requires_grad_() for x in inputs]
    options = {k: v.to(device) if torch.is_tensor(v) else v for k, v in options.items()}
    results = op(*leaves, **options)
    results = results if isinstance(results, tuple) else (results,)
    upstream = upstream if isinstance(upstream, tuple) else (upstream,) * len(results)
    seeds = [
        torch.ones_like(r) if u is None else torch.as_tensor(u).to(r)
        for r, u in zip(results, upstream, strict=True)
    ]
    grads = torch.autograd.grad(results, leaves, seeds)
    return [tensor.detach().cpu() for tensor in (*results, *grads)]


def run_ce(x, target, device="cpu", op=fastctc.cross_entropy, **options):
    return differentiate(op, [x], device, target=target, **options)


def expected_ce(x, target, **options):
    return run_ce(x.double(), target, op=torch_ce, **options)


def run_linear(layer, target, device="cpu", op=fastctc.linear_cross_entropy, **options):
    def call(x, matrix, bias=None, *, target, **options):
        return op(x, matrix, target, linear_bias=bias, **options)

    return differentiate(call, layer, device, target=target, **options)


def expected_linear(layer, target, **options):
    return run_linear([t.double() for t in layer], target, op=torch_linear_ce, **options)


def assert_all_close(actual, wanted, tolerance=3e-6):
    """Each tensor beside float64's, by the norm of its error and by its largest error."""
    for i, (ours, exact) in enumerate(zip(actual, wanted, strict=True)):
        assert ours.shape == exact.shape, i
        assert torch.equal(ours.isfinite(), exact.isfinite()), i
        assert torch.equal(ours.isnan(), exact.isnan()), i
        exact = exact.nan_to_num(0, 0, 0)
        error = (ours.double().nan_to_num(0, 0, 0) - exact).abs()
        if error.numel():
            assert error.norm() <= tolerance * exact.norm() + 1e-12, i
            assert error.max() <= 2 * tolerance * exact.abs().max() + 1e-12, i


def assert_as_accurate(actual, unfused, wanted, factor=1.5):
    """No error is above `factor` times that of the unfused ops, or else float32's rounding."""
    for i, (ours, theirs, exact) in enumerate(zip(actual, unfused, wanted, strict=True)):
        assert ours.dtype == theirs.dtype, i
        assert relative_error(ours, exact) <= max(factor * relative_error(theirs, exact), 2e-6), i
