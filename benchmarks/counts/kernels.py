"""The rows that come from executing the kernels' machine code.

An instruction counts once for each warp that reaches it. "An element" divides 32 times that by the
elements, so idle lanes count too.
"""

from collections import Counter

import torch

from benchmarks.counts.calls import OWSM, Call, call_of, executed, mix_of, ours
from benchmarks.counts.targets import Counts
from devtools.machine_code.registers import WARP
from devtools.recorder import GPU, PRODUCT, Event

_BARE_PRODUCTS = 3


def _per_element(launches: list[Event], elements: int) -> tuple[float, list[str]]:
    total, lines = 0.0, []
    for name, done in ours(launches):
        total += (share := WARP * done.instructions.sum() / elements)
        shape = f"grid {list(done.launch.grid)} of {done.launch.block[0]} threads"
        lines.append(f"{name}, {shape}: {share:.1f} instructions")
        lines += [mix_of(done.opcodes(), elements / WARP)] * bool(share >= 1)
    return round(total, 1), lines


def conv_gate_small(backend: str) -> Counts:
    """The row `conv-gate` at B 4, where prologues and partial sums weigh more."""
    return conv_gate(backend, batch=4)


def conv_gate(backend: str, batch: int = 32) -> Counts:
    """All launches of both passes, for an element of the result: B 32, T 376, C 2,048, K 31, with
    GELU, dropout and lengths. Bytes are the 32-byte sectors that a launch reads, plus those that it
    writes, each once. Scratch that only one launch writes and reads is taken to stay in cache.
    The requested bytes leave out nothing: they have that scratch, and each repeated access."""
    return _convolutions(backend, {"": call_of("conv_gate", True, B=batch)})


def glu_conv(backend: str) -> Counts:
    """As in the row `conv-gate`, for `glu_conv1d` with lengths: B 32, T 376, C 1,024, K 31 and 9.
    The least is 16 bytes."""
    calls = {f", K {K}": call_of("glu_conv1d", True, B=32, C=1_024, K=K) for K in (31, 9)}
    return _convolutions(backend, calls)


def causal_conv(backend: str) -> Counts:
    """As in the row `conv-gate`, for a causal `depthwise_conv1d` with SiLU: B 2, T 4,096, C 4,096,
    K 4. Packed, a row has 16 documents of random lengths. The least is 10 bytes."""
    sizes, options = dict(B=2, T=4_096, C=4_096, K=4), dict(padding="causal", activation="silu")
    plain = call_of("depthwise_conv1d", True, **sizes)._replace(options=options)
    starts = torch.stack([torch.randperm(sizes["T"]) < 15 for _ in range(sizes["B"])])
    packed = plain._replace(options=options | dict(seq_idx=starts.cumsum(1).to(GPU)))
    return _convolutions(backend, {", unpacked": plain, ", packed": packed})


def _convolutions(backend: str, calls: dict[str, Call]) -> Counts:
    """Each call's key ends the labels of its counts."""
    found = Counts({}, [])
    for suffix, call in calls.items():
        values, lines = convolution_counts(executed(backend, call), call.upstream[0].numel())
        found.values.update({label + suffix: value for label, value in values.items()})
        found.details.extend(lines)
    return found


def convolution_counts(launches: list[Event], elements: int) -> Counts:
    instructions, lines = _per_element(launches, elements)
    users = Counter(b for e in launches for b in {a.buffer for a in e.reads + e.writes})
    moved = requested = 0.0
    for event in launches:
        both = {a.buffer for a in event.reads} & {a.buffer for a in event.writes}
        read, written = (
            sum(a.distinct for a in part if a.buffer not in both or users[a.buffer] > 1) / elements
            for part in (event.reads, event.writes)
        )
        asked = sum(a.size for a in event.reads + event.writes) / elements
        moved, requested = moved + read + written, requested + asked
        lines.append(f"{event.name}: reads {read:.2f}, writes {written:.2f}, requests {asked:.1f}")
    values = {"instructions an element": instructions, "bytes an element": round(moved, 1)}
    return Counts(values | {"requested bytes an element": round(requested, 1)}, lines)


def cross_entropy(backend: str) -> Counts:
    """Our launches in the forward pass of `cross_entropy`, on 16 rows of normal logits, plain and
    with a softcap of 30. An element's instructions are the difference between V 50,257 and 115,793.
    "In all" is at the first, with what a row costs once. A row's float64 instructions, conversions
    included, are those of the warp with the most."""
    values, lines, doubles, rows, widths = {}, [], 0, 16, (50_257, 115_793)
    for suffix, options in (("", {}), (", with a softcap", dict(softcap=30.0))):
        calls = (call_of("cross_entropy", True, options, B=1, T=rows, V=V) for V in widths)
        narrow, wide = (executed(backend, call._replace(upstream=[])) for call in calls)
        before, after = (
            sum((done.opcodes() for _, done in ours(part)), Counter()) for part in (narrow, wide)
        )
        added = rows * (widths[1] - widths[0]) / WARP
        each = (after.total() - before.total()) / added
        values[f"instructions an element{suffix}"] = round(each, 1)
        values[f"in all{suffix}"], of_all = _per_element(narrow, rows * widths[0])
        doubles = max(doubles, sum(done.float64.max() for _, done in ours(narrow)))
        lines += [f"an added element{suffix}:", mix_of(after - before, added), *of_all]
    return Counts(values | {"float64 instructions a row": doubles}, lines)


def passes(backend: str) -> Counts:
    """Bytes of the chunk that `linear_ctc_loss` with a bias loads and stores, over its size, less
    one pass for each of three products: B 2, T 32, V 50,002, D 16, L 10. The chunk is what the
    products write logits to. cuBLAS adds a bias only to a contiguous result; torch fills any other
    with the bias, which the product reads back."""
    batch, time = 2, 32
    launches = executed(backend, call_of("linear_ctc_loss", True, B=batch, T=time, D=16, L=10))
    count, lines = chunk_passes(launches, batch * time * OWSM["V"])
    return Counts({"passes over a CTC head's chunk": count}, lines)


def chunk_passes(launches: list[Event], elements: int) -> tuple[float, list[str]]:
    """Over a chunk of so many bfloat16 elements, beyond the three products."""
    size = 2 * elements
    chunks = {
        a.buffer for e in launches if e.kind == PRODUCT for a in e.writes if 4 * a.elements > size
    }
    total, lines = 0.0, []
    for event in launches:
        read, written = (
            sum(a.size for a in part if a.buffer in chunks) / size
            for part in (event.reads, event.writes)
        )
        if event.name.startswith("addmm") and written and not (read or event.writes[0].contiguous):
            read, written = written, 2 * written
        total += read + written
        if read + written > 0.005:
            lines.append(f"{event.name}: reads it {read:.2f} times, writes it {written:.2f}")
    lines += _per_element(launches, elements)[1]
    return round(total - _BARE_PRODUCTS, 1), lines
