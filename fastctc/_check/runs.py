"""One case, run through the public API: its errors against float64, and its time."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

import fastctc
from fastctc._check.cases import Case
from fastctc._core.examples import Maker
from fastctc._core.op import TABLE, Arguments
from fastctc._linear.head import Head

Step: TypeAlias = Callable[[], list[Tensor]]  # gives the results, and then any gradients

# Relative L2 errors. Half precision is allowed its rounding, or where torch's own error is larger,
# as it is behind a product, twice that.
_TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2.0**-7, torch.float16: 2.0**-10}
_PRODUCT_ERRORS = 8  # a fused head may be off by this many times a single float32 product's error
_LOSS_SCALE = 1024.0  # as in training, or a mean's float16 gradient would underflow


class Errors(NamedTuple):
    result: float
    gradient: float | None
    torchs_gradient: float | None
    verdict: str  # "ok", or what is wrong


def differentiable(results: Any) -> tuple[Tensor, ...]:
    """Those of an op's results that have gradients."""
    if isinstance(results, fastctc.TokenStats):
        results = results.log_probs, results.logsumexp, results.entropy
    return results if isinstance(results, tuple) else (results,)


def run_of(case: Case, make: Maker) -> "GradientRun | ResultRun":
    return GradientRun(case, make) if TABLE[case.op].differentiable else ResultRun(case, make)


def _example(case: Case, make: Maker) -> Arguments:
    op = TABLE[case.op]
    arguments = op.example(make, *case.sizes.values())
    if case.dropout_p:
        name = "dropout" if "dropout" in op.signature.parameters else "dropout_p"
        arguments[name] = case.dropout_p
    return arguments


class GradientRun:
    """Forward and backward, beside the op's plain equivalent."""

    def __init__(self, case: Case, make: Maker) -> None:
        op = TABLE[case.op]
        assert op.plain is not None
        self._case = case
        self._make = make
        self._op = op
        self._function: Callable[..., Any] = getattr(fastctc, case.op)
        self._plain = op.plain
        self._arguments = _example(case, make)
        self._upstream: list[Tensor] = []
        self.ours: Step = lambda: self._step(self._function, case.dtype)
        self.torchs: Step | None = lambda: self._step(self._plain, case.dtype)

    def errors(self, repeats: int) -> Errors:
        # torch drops other elements than fastctc does, whose float64 reference then stands in.
        has_dropout = self._case.dropout_p > 0
        reference = self._function if has_dropout else self._plain
        with fastctc.use_backend("reference"):
            exact = _seeded(lambda: self._step(reference, torch.float64))
        found = _seeded(self.ours)
        ours = list(map(_error, found, exact))
        torchs = [0.0] * len(ours)
        if not has_dropout:
            torchs = list(map(_error, self._step(self._plain, self._case.dtype), exact))

        results = len(self._upstream)
        allowed = [self._allowed(error, index < results) for index, error in enumerate(torchs)]
        is_close = all(error <= bound for error, bound in zip(ours, allowed, strict=True))
        return Errors(
            result=max(ours[:results]),
            gradient=max(ours[results:]),
            torchs_gradient=max(torchs[results:]) or None,
            verdict=_verdict(is_close, self.ours, found, repeats),
        )

    def _step(self, function: Callable[..., Any], dtype: torch.dtype) -> list[Tensor]:
        leaves = {
            name: self._arguments[name].detach().to(dtype).requires_grad_()
            for name in self._op.differentiable
            if name in self._arguments
        }
        results = differentiable(function(**self._arguments | leaves))
        if not self._upstream:
            self._upstream = [self._upstream_for(result) for result in results]
        upstream = [
            gradient.to(result.dtype)
            for gradient, result in zip(self._upstream, results, strict=True)
        ]
        gradients = torch.autograd.grad(results, list(leaves.values()), upstream)
        return [*(result.detach() for result in results), *gradients]

    def _upstream_for(self, result: Tensor) -> Tensor:
        if result.dim():
            return self._make.normal(*result.shape)
        return torch.full_like(result, _LOSS_SCALE if self._case.dtype is torch.float16 else 1)

    def _allowed(self, torchs_error: float, is_result: bool) -> float:
        dtype = self._case.dtype
        if not self._op.rounds_inside:
            return _TOLERANCE[torch.float32 if is_result else dtype]
        if dtype is not torch.float32:
            return max(_TOLERANCE[dtype], 2 * torchs_error)
        if isinstance(self._op, Head):
            return max(_TOLERANCE[dtype], _PRODUCT_ERRORS * _product_error(self._make.device))
        return _TOLERANCE[dtype]


class ResultRun:
    """An op with no gradient, beside the reference backend. Its integers must be exact."""

    torchs: Step | None = None

    def __init__(self, case: Case, make: Maker) -> None:
        self._function: Callable[..., Sequence[Tensor]] = getattr(fastctc, case.op)
        self._arguments = _example(case, make)
        self.ours: Step = lambda: list(self._function(**self._arguments))

    def errors(self, repeats: int) -> Errors:
        in_float64 = {name: _widened(value) for name, value in self._arguments.items()}
        with fastctc.use_backend("reference"):
            exact = self._function(**in_float64)
        found = self.ours()
        errors = []
        is_close = True
        for result, expected in zip(found, exact, strict=True):
            if result.is_floating_point():
                errors.append(_error(result.cpu(), expected))
                is_close &= errors[-1] <= _TOLERANCE[torch.float32]
            else:
                is_close &= torch.equal(result.cpu(), expected)
        return Errors(
            max(errors, default=0.0), None, None, _verdict(is_close, self.ours, found, repeats)
        )


def _widened(value: object) -> object:
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.cpu().double()
    return value


def _seeded(step: Step) -> list[Tensor]:
    torch.manual_seed(0)
    return step()


def _error(value: Tensor, exact: Tensor) -> float:
    return float((value.double() - exact).norm() / exact.norm())


def _product_error(device: torch.device | str) -> float:
    """Of torch's float32 product as it is set up now, which may round its operands to TF32."""
    x = Maker(device, torch.float32).normal(256, 256)
    return _error(x @ x.mT.flip(0), x.double() @ x.double().mT.flip(0))


def _verdict(is_close: bool, step: Step, first: Sequence[Tensor], repeats: int) -> str:
    if not is_close:
        return "MISMATCH"
    is_repeatable = all(all(map(torch.equal, first, _seeded(step))) for _ in range(repeats))
    return "ok" if is_repeatable else "VARIES"


def milliseconds(steps: Sequence[Step], device: torch.device, seconds: float) -> list[float]:
    """The median time of each. They run in turn, at least three times and for `seconds`."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    times: list[list[float]] = [[] for _ in steps]
    deadline = time.perf_counter() + seconds
    while len(times[0]) < 3 or time.perf_counter() < deadline:
        for step, record in zip(steps, times, strict=True):
            wait()
            start = time.perf_counter()
            step()
            wait()
            record.append(time.perf_counter() - start)
    return [1e3 * statistics.median(record) for record in times]
