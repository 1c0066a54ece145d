"""Cross-entropy inputs and float64 oracles, for the tests and the benchmarks."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

import fastctc
from devtools.cases.ctc import Device, options_on, plain_op, relative_error

Function: TypeAlias = Callable[..., Tensor | tuple[Tensor, ...]]
Upstream: TypeAlias = Tensor | float | None  # the gradient of one result; None stands for ones

torch_ce = plain_op("cross_entropy")
torch_linear_ce = plain_op("linear_cross_entropy")


def make_tokens(
    shape: Sequence[int], classes: int, *names: str, seed: int = 0
) -> tuple[Tensor, dict[str, Any]]:
    """Targets, of which some are ignored, and the named arguments that go with them."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(*size: int) -> Tensor:
        return torch.rand(size, generator=generator)

    target = (uniform(*shape) * classes).long().masked_fill(uniform(*shape) < 0.15, -100)
    values = dict(
        weight=uniform(classes) + 0.2,
        token_weight=(2 * uniform(*shape)).masked_fill(uniform(*shape) < 0.1, 0),
        mask=uniform(*shape) < 0.8,
        label_smoothing=0.15,
        z_loss=0.02,
        softcap=2.5,
        logit_scale=-0.7,
        normalizer=3.5,
    )
    return target, {name: values[name] for name in names}


def make_layer(
    shape: Sequence[int],
    width: int,
    classes: int,
    dtype: torch.dtype = torch.float32,
    spread: float = 1.0,
    seed: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Input, weight and bias, whose logits have a deviation of about `spread`."""
    generator = torch.Generator().manual_seed(seed + 1)
    x = torch.randn((*shape, width), generator=generator)
    weight = torch.randn((classes, width), generator=generator) * spread / width**0.5
    bias = 0.3 * spread * torch.randn(classes, generator=generator)
    return x.to(dtype), weight.to(dtype), bias.to(dtype)


def differentiate(
    op: Function,
    inputs: Iterable[Tensor],
    device: Device = "cpu",
    upstream: Upstream | tuple[Upstream, ...] = None,
    **options: object,
) -> list[Tensor]:
    """The results of `op(*inputs, **options)`, then the gradients of `inputs`, on the CPU."""
    leaves = [x.detach().to(device).requires_grad_() for x in inputs]
    results = op(*leaves, **options_on(device, options))
    if not isinstance(results, tuple):
        results = (results,)
    if not isinstance(upstream, tuple):
        upstream = (upstream,) * len(results)
    seeds = [
        torch.ones_like(result) if given is None else torch.as_tensor(given).to(result)
        for result, given in zip(results, upstream, strict=True)
    ]
    grads = torch.autograd.grad(results, leaves, seeds)
    return [tensor.detach().cpu() for tensor in (*results, *grads)]


def run_ce(
    x: Tensor,
    target: Tensor,
    device: Device = "cpu",
    op: Function = fastctc.cross_entropy,
    **options: Any,
) -> list[Tensor]:
    return differentiate(op, [x], device, target=target, **options)


def expected_ce(x: Tensor, target: Tensor, **options: Any) -> list[Tensor]:
    return run_ce(x.double(), target, op=torch_ce, **options)


def run_linear(
    layer: Iterable[Tensor],
    target: Tensor,
    device: Device = "cpu",
    op: Callable[..., Any] = fastctc.linear_cross_entropy,
    **options: Any,
) -> list[Tensor]:
    def call(
        x: Tensor, matrix: Tensor, bias: Tensor | None = None, *, target: Tensor, **options: object
    ) -> Any:
        return op(x, matrix, target, linear_bias=bias, **options)

    return differentiate(call, layer, device, target=target, **options)


def expected_linear(layer: Iterable[Tensor], target: Tensor, **options: Any) -> list[Tensor]:
    return run_linear([tensor.double() for tensor in layer], target, op=torch_linear_ce, **options)


def assert_all_close(
    actual: Iterable[Tensor], wanted: Iterable[Tensor], tolerance: float = 3e-6
) -> None:
    """Compares each tensor with float64's, by the norm of its error and by its largest error."""
    for index, (ours, exact) in enumerate(zip(actual, wanted, strict=True)):
        assert ours.shape == exact.shape, index
        assert torch.equal(ours.isfinite(), exact.isfinite()), index
        assert torch.equal(ours.isnan(), exact.isnan()), index
        exact = exact.nan_to_num(0, 0, 0)
        error = (ours.double().nan_to_num(0, 0, 0) - exact).abs()
        if error.numel():
            assert error.norm() <= tolerance * exact.norm() + 1e-12, index
            assert error.max() <= 2 * tolerance * exact.abs().max() + 1e-12, index


def assert_as_accurate(
    actual: Iterable[Tensor],
    unfused: Iterable[Tensor],
    wanted: Iterable[Tensor],
    factor: float = 1.5,
) -> None:
    """No error is above `factor` times that of the unfused ops, or else float32's rounding."""
    for index, (ours, theirs, exact) in enumerate(zip(actual, unfused, wanted, strict=True)):
        assert ours.dtype == theirs.dtype, index
        allowed = max(factor * relative_error(theirs, exact), 2e-6)
        assert relative_error(ours, exact) <= allowed, index
