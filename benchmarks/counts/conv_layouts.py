"""The row that compares the causal convolution's two layouts."""

from benchmarks.counts.calls import Call, call_of, executed, ours
from benchmarks.counts.kernels import convolution_counts
from benchmarks.counts.targets import Counts
from devtools.recorder import Event, computing

_SIZES = dict(B=2, T=4_096, C=4_096, K=4)
_INSTRUCTIONS = "instructions an element"
_BYTES = "bytes an element"
_ACCESS_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}


def _call(contiguous: bool) -> Call:
    """On `(B, C, T)` tensors, which are otherwise views of `(B, T, C)` ones."""
    made = call_of("depthwise_conv1d", True, **_SIZES)
    x, weight, bias = (leaf.detach() for leaf in made.leaves.values())
    x = x.mT
    upstream = made.upstream[0].mT
    if contiguous:
        with computing():
            x = x.contiguous()
            upstream = upstream.contiguous()
    leaves = dict(x=x, weight=weight[:, 0], bias=bias)
    leaves = {name: leaf.requires_grad_() for name, leaf in leaves.items()}
    return Call("causal_conv1d_fn", leaves, dict(activation="silu"), [upstream])


def _narrow_share(launches: list[Event], opcode: str) -> float:
    """Of the bytes that these instructions ask for, the percentage in accesses below 16 bytes.
    Lanes that are masked off count too."""
    narrow = 0
    total = 0
    for _, done in ours(launches):
        for instruction, visits in zip(done.launch.kernel.instructions, done.visits, strict=True):
            if instruction.opcode == opcode:
                size = max(_ACCESS_BYTES.get(name, 0) for name in instruction.modifiers) or 4
                total += size * int(visits)
                if size < 16:
                    narrow += size * int(visits)
    return round(100 * narrow / total, 1)


def contiguous(backend: str) -> Counts:
    """The row `causal-conv` through `causal_conv1d_fn`, with a contiguous (B, C, T) input and
    upstream gradient, and over the same with channels last. A narrow access has less than 16 bytes
    for each thread. The frames beside a thread's own are such loads, and come from the cache."""
    elements = _SIZES["B"] * _SIZES["T"] * _SIZES["C"]
    channels_last = convolution_counts(executed(backend, _call(False)), elements).values
    launches = executed(backend, _call(True))
    values, lines = convolution_counts(launches, elements)
    for label in (_INSTRUCTIONS, _BYTES):
        values[f"{label}, over channels-last"] = round(values[label] / channels_last[label], 2)
    values["% of loaded bytes in narrow accesses"] = _narrow_share(launches, "LDG")
    values["% of stored bytes in narrow accesses"] = _narrow_share(launches, "STG")
    return Counts(values, lines)
