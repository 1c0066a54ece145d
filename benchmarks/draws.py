"""Calls of every op at random sizes, dtypes and layouts, each beside eager PyTorch."""

import math
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

import fastctc
from benchmarks.contenders import Step, products_ceiling
from fastctc._core.examples import Maker
from fastctc._core.op import TABLE, Arguments
from fastctc._linear.plan import plan_chunks

Sizes: TypeAlias = dict[str, int]


class Family(NamedTuple):
    """How the calls of one op are drawn."""

    ranges: dict[str, tuple[int, int]]  # for the sizes of its example, evenly in their logarithms
    variants: tuple[Arguments, ...] = ({},)  # further arguments


class Draw(NamedTuple):
    label: str
    ours: Step
    eager: Step
    four_products: Step | None = None  # for a head that computes its logits again in backward


_TOKENS = dict(N=(16, 16_384), V=(2, 150_000))
_TOKEN_HEAD = dict(N=(16, 8_192), D=(16, 2_048), V=(2, 150_000))
_CTC_HEAD = dict(B=(1, 64), T=(20, 1_000), D=(16, 1_024), V=(8, 50_000), L=(1, 200))
_CONVOLUTION = dict(B=(1, 64), T=(8, 8_000), C=(4, 4_096), K=(2, 63))
_REDUCTIONS: tuple[Arguments, ...] = ({}, dict(reduction="sum"), dict(reduction="none"))
_BETAS: tuple[Arguments, ...] = ({}, dict(beta=0.5), dict(beta=1.0))
_PROBABILITIES = "probabilities"  # as a target, which stands for drawn ones
FAMILIES = {
    "ctc_loss": Family(dict(B=(1, 512), T=(10, 2_000), V=(3, 50_000), L=(1, 400)), _REDUCTIONS),
    "linear_ctc_loss": Family(_CTC_HEAD, _REDUCTIONS),
    "self_conditioned_ctc": Family(_CTC_HEAD),
    "ctc_greedy_decode": Family(dict(B=(1, 64), T=(20, 2_000), V=(8, 50_000))),
    "rnnt_loss": Family(dict(B=(1, 16), T=(10, 300), U=(1, 80), V=(8, 4_000), durations=(0, 0))),
    "linear_rnnt_loss": Family(
        dict(B=(1, 16), T=(10, 300), U=(1, 80), H=(16, 640), V=(8, 4_000), durations=(0, 0))
    ),
    "cross_entropy": Family(
        _TOKENS, (*_REDUCTIONS, dict(label_smoothing=0.1), dict(target=_PROBABILITIES))
    ),
    "linear_cross_entropy": Family(_TOKEN_HEAD, _REDUCTIONS),
    "linear_log_probs": Family(_TOKEN_HEAD, (dict(entropy=False),)),
    "distillation_loss": Family(_TOKENS, _BETAS),
    "linear_distillation_loss": Family(_TOKEN_HEAD, _BETAS),
    "depthwise_conv1d": Family(_CONVOLUTION, ({}, dict(lengths=None, gate=None))),
    "causal_conv1d_fn": Family(_CONVOLUTION | dict(K=(2, 4))),
    "glu_conv1d": Family(_CONVOLUTION, ({}, dict(lengths=None))),
    "conv_gate": Family(_CONVOLUTION, ({}, dict(lengths=None))),
    "subsample_conv2d": Family(dict(B=(1, 32), T=(16, 3_000), F=(16, 128), C=(4, 512))),
}
_DTYPES = (torch.float32, torch.float32, torch.float32, torch.bfloat16, torch.float16)
# These keep eager within a second on two cores. Some processors have no fast half precision.
_MOST_ELEMENTS = 1 << 24
_MOST_MULTIPLY_ADDS = {4: 1 << 32, 2: 1 << 24}  # by the dtype's bytes


def _cross_entropy(input: Tensor, target: Tensor, **options: Any) -> Tensor:
    return F.cross_entropy(input, target, **options)


def _linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, linear_bias: Tensor, **others: Any
) -> Tensor:
    return F.cross_entropy(F.linear(input, linear_weight, linear_bias), **others)


def _linear_log_probs(entropy: bool, **others: Any) -> Tensor:
    return -_linear_cross_entropy(**others, reduction="none")


def _greedy_decode(input: Tensor, input_lengths: Tensor) -> list[Tensor]:
    rows = zip(input.argmax(-1), input_lengths.tolist(), strict=True)
    paths = [row[:length].unique_consecutive() for row, length in rows]
    return [path[path != 0] for path in paths]


# The other ops' plain equivalents do no more than a user's own code would.
_EAGER: dict[str, Callable[..., Any]] = {
    "cross_entropy": _cross_entropy,
    "linear_cross_entropy": _linear_cross_entropy,
    "linear_log_probs": _linear_log_probs,
    "ctc_greedy_decode": _greedy_decode,
}


def draws(name: str, seed: int, device: torch.device) -> Iterator[Draw]:
    """An endless sequence of calls of this op."""
    generator = random.Random(f"{name} {seed}")
    family = FAMILIES[name]
    while True:
        dtype = generator.choice(_DTYPES)
        sizes = _affordable_sizes(generator, family, dtype)
        variant = generator.choice(family.variants)
        arguments = _arguments(name, sizes, variant, Maker(device, dtype, seed), generator)
        is_transposed = generator.random() < 0.25
        if is_transposed:
            _swap_in_memory(arguments)
        trains = name in TABLE and generator.random() < 0.7

        described = [f"{letter} {size:,}" for letter, size in sizes.items() if size]
        described += [str(dtype).removeprefix("torch.")]
        described += [f"{option}={value}" for option, value in variant.items()]
        described += ["transposed"] if is_transposed else []
        described += [] if trains else ["no gradient"]
        differentiable = TABLE[name].differentiable if trains else ()
        yield Draw(
            label=f"{name}: {', '.join(described)}",
            ours=_step(getattr(fastctc, name), arguments, differentiable),
            eager=_step(_EAGER.get(name) or _plain(name), arguments, differentiable),
            four_products=_four_products(name, arguments) if trains else None,
        )


def _plain(name: str) -> Callable[..., Any]:
    plain = TABLE[name].plain
    assert plain is not None
    return plain


def log_uniform(generator: random.Random, low: int, high: int) -> int:
    if low == high:
        return low
    return round(math.exp(generator.uniform(math.log(low), math.log(high))))


def _affordable_sizes(generator: random.Random, family: Family, dtype: torch.dtype) -> Sizes:
    while True:
        sizes = {name: log_uniform(generator, *span) for name, span in family.ranges.items()}
        rows = math.prod(sizes.get(name, 1) for name in "NBTUF")
        width = math.prod(sizes.get(name, 1) for name in "DH")
        classes = sizes.get("V") or sizes["C"]
        elements = max(rows * classes, rows * width, rows * 2 * sizes.get("L", 0), width * classes)
        multiply_adds = rows * classes * width * sizes.get("K", 1)
        is_affordable = multiply_adds <= _MOST_MULTIPLY_ADDS[dtype.itemsize]
        has_paths = 4 * sizes.get("L", 0) <= sizes.get("T", 0)
        if is_affordable and has_paths and elements <= _MOST_ELEMENTS:
            return sizes


def _arguments(
    name: str, sizes: Sizes, variant: Arguments, make: Maker, generator: random.Random
) -> Arguments:
    if name in TABLE:
        arguments = TABLE[name].example(make, *sizes.values())
    else:
        batch, time, _ = sizes.values()
        arguments = dict(
            input=make.normal(*sizes.values()), input_lengths=make.lengths(batch, time)
        )
    for key, lengths in arguments.items():
        if key.endswith("lengths"):  # the first is the longest, and up to a quarter is padding
            longest = int(lengths[0])
            others = [generator.randint(-(-3 * longest // 4), longest) for _ in lengths[1:]]
            arguments[key] = torch.tensor([longest, *others])
    arguments |= variant
    if variant.get("target") == _PROBABILITIES:
        arguments["target"] = make.normal(*sizes.values()).softmax(1)
    return arguments


def _swap_in_memory(arguments: Arguments) -> None:
    """The first two dimensions of the input, as between batch-first and time-first code."""
    name = next(key for key in ("x", "input", *arguments) if key in arguments)
    arguments[name] = arguments[name].transpose(0, 1).contiguous().transpose(0, 1)


def _step(
    function: Callable[..., Any], arguments: Arguments, differentiable: tuple[str, ...]
) -> Step:
    names = [name for name in differentiable if arguments.get(name) is not None]
    leaves = {name: arguments[name].detach().requires_grad_() for name in names}
    upstream: list[Tensor] = []

    def step() -> object:
        with torch.set_grad_enabled(bool(leaves)):
            found = function(**arguments | leaves)
        if not leaves:
            return found
        if isinstance(found, fastctc.TokenStats):
            found = found.log_probs
        results = found if isinstance(found, tuple) else (found,)
        if not upstream:
            upstream.extend(torch.rand_like(result) + 0.5 for result in results)
        return torch.autograd.grad(results, list(leaves.values()), upstream)

    return step


def _four_products(name: str, arguments: Arguments) -> Step | None:
    is_scalar = name.endswith(("_loss", "_entropy")) and arguments.get("reduction") != "none"
    if is_scalar or name not in ("linear_ctc_loss", "linear_cross_entropy", "linear_log_probs"):
        return None
    hidden = arguments["hidden" if "hidden" in arguments else "input"]
    weight = arguments["linear_weight"]
    plan = plan_chunks(hidden.shape[:-1].numel(), len(weight) * weight.itemsize, hidden.is_cpu)
    return products_ceiling(hidden, weight, 4) if plan.chunks > 1 else None
