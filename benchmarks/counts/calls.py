"""The calls that are counted: forward and backward, with every gradient."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fastctc
from devtools.machine_code.machine import Execution
from devtools.recorder import GPU, Event, computing, recording

OWSM = dict(B=4, T=376, C=2_048, K=31, V=50_002, D=1_024, L=100)
OPS = [
    "ctc_loss",
    "cross_entropy",
    "linear_cross_entropy",
    "linear_ctc_loss",
    "self_conditioned_ctc",
    "depthwise_conv1d",
    "conv_gate",
    "glu_conv1d",
]
_TOLERANCE = 0.02  # of a result's norm; bfloat16 accounts for a quarter of that


class Call(NamedTuple):
    op: str
    leaves: dict[str, Tensor]
    options: dict[str, Any]
    upstream: list[Tensor]

    def __call__(self) -> list[Tensor]:
        torch.manual_seed(0)
        out = getattr(fastctc, self.op)(**self.leaves, **self.options)
        results = list(out) if isinstance(out, tuple) else [out]
        if not self.upstream:
            return results
        return [*results, *torch.autograd.grad(results, [*self.leaves.values()], self.upstream)]

    def on_host(self) -> "Call":
        """In float32."""

        def moved(x: Tensor) -> Tensor:
            copy = x.detach().cpu()
            return copy.float().requires_grad_(x.requires_grad) if x.is_floating_point() else copy

        leaves = {name: moved(x) for name, x in self.leaves.items()}
        options = {
            name: moved(value) if isinstance(value, Tensor) else value
            for name, value in self.options.items()
        }
        return Call(self.op, leaves, options, list(map(moved, self.upstream)))


def call_of(
    op: str, values: bool = False, options: Mapping[str, object] | None = None, /, **sizes: int
) -> Call:
    """At OWSM-CTC's shape, but for `sizes`. No frame is padding, and no token is masked."""
    B, T, C, K, V, D, L = (OWSM | sizes).values()
    torch.manual_seed(0)

    def floats(*shape: int) -> Tensor:
        make = torch.randn if values else torch.empty
        return make(shape, device=GPU, dtype=torch.bfloat16)

    frames = torch.full((B,), T)
    tokens = dict(target=torch.randint(V, (B, T), device=GPU))
    labels = dict(targets=torch.randint(1, V, (B, L), device=GPU), input_lengths=frames)
    labels |= dict(target_lengths=torch.full((B,), L))
    head = dict(hidden=(B, T, D), linear_weight=(V, D), linear_bias=(V,))
    conv = dict(weight=(C, 1, K), bias=(C,))
    calls: dict[str, tuple[Mapping[str, tuple[int, ...]], Mapping[str, object]]] = {
        "ctc_loss": (dict(log_probs=(B, T, V)), labels | dict(from_logits=True, batch_first=True)),
        "cross_entropy": (dict(input=(B, T, V)), tokens | dict(dim=-1)),
        "linear_cross_entropy": (dict(input=(B, T, D), linear_weight=(V, D)), tokens),
        "linear_ctc_loss": (head, labels),
        "self_conditioned_ctc": (head | dict(cond_weight=(D, V), cond_bias=(D,)), labels),
        "depthwise_conv1d": (dict(x=(B, T, C), **conv), dict(residual=True)),
        "glu_conv1d": (dict(x=(B, T, 2 * C), **conv), dict(lengths=frames.to(GPU))),
        "conv_gate": (
            dict(x=(B, T, 2 * C), norm_weight=(C,), norm_bias=(C,), **conv),
            dict(lengths=frames.to(GPU), activation="gelu", dropout_p=0.1),
        ),
    }
    shapes, rest = calls[op]
    leaves = {name: floats(*shape) for name, shape in shapes.items()}
    if values and "linear_weight" in leaves:
        with computing():
            leaves["linear_weight"] *= D**-0.5
    upstream = [floats(B, T, C) if "conv" in op else torch.ones((), device=GPU)]
    of_conditioning = floats(B, T, D)  # drawn for every op, since later draws depend on it
    if op == "self_conditioned_ctc":
        upstream.append(of_conditioning)
    leaves = {name: x.requires_grad_() for name, x in leaves.items()}
    return Call(op, leaves, {**rest, **(options or {})}, upstream)


def executed(backend: str, call: Call) -> list[Event]:
    """Its launches, ours with their counts. What the machine code computes has to be what the CPU's
    kernels do, which shows that the interpreter has taken the right paths."""
    with recording(backend, executes=True) as found:
        results = call()
    with computing():
        for i, (result, right) in enumerate(zip(results, call.on_host()(), strict=True)):
            error = ((result.detach().cpu().float() - right).norm() / right.norm()).item()
            if not error < _TOLERANCE:
                raise RuntimeError(
                    f"result {i} of {call.op} on {backend} is off by {error:.2g} of its norm: "
                    "either a kernel or the interpreter is wrong"
                )
    return found.launches


def ours(launches: list[Event]) -> list[tuple[str, Execution]]:
    return [(event.name, event.execution) for event in launches if event.execution]


def mix_of(opcodes: Counter[str], unit: float) -> str:
    shares = (f"{name} {count / unit:.3g}" for name, count in opcodes.most_common(16))
    return "    " + ", ".join(shares)
