"""One case, run through the public API: its errors against float64, and its time."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

import fastctc
from fastctc._check.cases import ALIGN, CAUSAL, Case
from fastctc._core.examples import Maker
from fastctc._core.op import TABLE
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


def run_of(case: Case, make: Maker) -> "OpRun | AlignmentRun":
    return AlignmentRun(case, make) if case.op == ALIGN else OpRun(case, make)


class _Subject(NamedTuple):
    plain: Callable[..., Any]
    arguments: dict[str, Any]
    differentiable: Sequence[str]
    rounds_inside: bool
    has_products: bool


def _subject_of(case: Case, make: Maker) -> _Subject:
    if case.op == CAUSAL:
        batch, frames, channels, size = case.sizes.values()
        inputs = dict(
            x=make.normal(batch, channels, frames),
            weight=make.normal(channels, size, scale=size**-0.5),
            bias=make.normal(channels),
        )
        arguments: dict[str, Any] = inputs | dict(activation="silu")
        return _Subject(
            _plain_causal, arguments, list(inputs), rounds_inside=True, has_products=False
        )
    op = TABLE[case.op]
    arguments = op.example(make, *case.sizes.values())
    if case.dropout_p:
        arguments["dropout_p"] = case.dropout_p
    names = [name for name in op.differentiable if name in arguments]
    return _Subject(op.plain, arguments, names, op.rounds_inside, isinstance(op, Head))


def _plain_causal(x: Tensor, weight: Tensor, bias: Tensor, activation: str) -> Any:
    padded = F.pad(x, (weight.shape[1] - 1, 0))
    return getattr(F, activation)(F.conv1d(padded, weight[:, None], bias, groups=len(weight)))


class OpRun:
    """Forward and backward, beside the op's plain equivalent."""

    def __init__(self, case: Case, make: Maker) -> None:
        self._case = case
        self._make = make
        self._op = _subject_of(case, make)
        self._upstream: list[Tensor] = []
        self.ours: Step = functools.partial(self._step, getattr(fastctc, case.op), case.dtype)
        self.torchs: Step | None = functools.partial(self._step, self._op.plain, case.dtype)

    def _step(self, function: Callable[..., Any], dtype: torch.dtype) -> list[Tensor]:
        names = self._op.differentiable
        leaves = [self._op.arguments[name].detach().to(dtype).requires_grad_() for name in names]
        given = self._op.arguments | dict(zip(names, leaves, strict=True))
        results = differentiable(function(**given))
        if not self._upstream:
            self._upstream = [self._upstream_for(result) for result in results]
        upstream = [x.to(result.dtype) for x, result in zip(self._upstream, results, strict=True)]
        gradients = torch.autograd.grad(results, leaves, upstream)
        return [*(result.detach() for result in results), *gradients]

    def _upstream_for(self, result: Tensor) -> Tensor:
        if result.dim():
            return self._make.normal(*result.shape)
        return torch.full_like(result, _LOSS_SCALE if self._case.dtype is torch.float16 else 1)

    def errors(self, repeats: int) -> Errors:
        # torch drops other elements than fastctc does, whose float64 reference then stands in.
        exactly = getattr(fastctc, self._case.op) if self._case.dropout_p else self._op.plain
        with fastctc.use_backend("reference"):
            exact = _seeded(lambda: self._step(exactly, torch.float64))
        found = _seeded(self.ours)
        ours = list(map(_error, found, exact))
        torchs = [0.0] * len(ours)
        if not self._case.dropout_p:
            torchs = list(map(_error, self._step(self._op.plain, self._case.dtype), exact))
        results = len(self._upstream)
        allowed = [self._allowed(error, i < results) for i, error in enumerate(torchs)]
        is_close = all(error <= bound for error, bound in zip(ours, allowed, strict=True))
        verdict = _verdict(is_close, self.ours, found, repeats)
        return Errors(
            max(ours[:results]), max(ours[results:]), max(torchs[results:]) or None, verdict
        )

    def _allowed(self, torchs_error: float, is_result: bool) -> float:
        dtype = self._case.dtype
        if not self._op.rounds_inside:
            return _TOLERANCE[torch.float32 if is_result else dtype]
        if dtype is not torch.float32:
            return max(_TOLERANCE[dtype], 2 * torchs_error)
        if self._op.has_products:
            return max(_TOLERANCE[dtype], _PRODUCT_ERRORS * _product_error(self._make.device))
        return _TOLERANCE[dtype]


class AlignmentRun:
    """torch has no aligner, so the reference gives the path. The error is that of its scores."""

    torchs: Step | None = None

    def __init__(self, case: Case, make: Maker) -> None:
        batch, frames, classes, size = case.sizes.values()
        self._logits = make.normal(batch, frames, classes)
        targets = make.labels(classes, batch, size)
        self._labels = (targets, make.lengths(batch, frames), make.lengths(batch, size))
        self.ours: Step = lambda: self._align(self._logits)

    def _align(self, logits: Tensor) -> list[Tensor]:
        return list(fastctc.forced_align(logits, *self._labels, from_logits=True))

    def errors(self, repeats: int) -> Errors:
        with fastctc.use_backend("reference"):
            exact_path, exact_scores = self._align(self._logits.cpu().double())
        path, scores = found = self.ours()
        error = _error(scores.cpu(), exact_scores)
        is_close = torch.equal(path.cpu(), exact_path) and error <= _TOLERANCE[torch.float32]
        return Errors(error, None, None, _verdict(is_close, self.ours, found, repeats))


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
