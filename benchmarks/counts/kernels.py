"""The rows that come from executing the kernels' machine code.

An instruction counts once for each warp that reaches it. "An element" divides 32 times that by the
elements, so idle lanes count too.
"""

from collections import Counter

import torch

from benchmarks.counts.calls import OWSM, Call, call_of, executed, mix_of, ours
from benchmarks.counts.targets import Counts
from devtools.machine_code.registers import WARP
from devtools.recorder import GPU, PRODUCT, Access, Event

_BARE_PRODUCTS = 3


def _per_element(launches: list[Event], elements: int) -> tuple[float, list[str]]:
    total = 0.0
    lines = []
    for name, done in ours(launches):
        share = WARP * done.instructions.sum() / elements
        total += share
        shape = f"grid {list(done.launch.grid)} of {done.launch.block[0]} threads"
        lines.append(f"{name}, {shape}: {share:.1f} instructions")
        if share >= 1:
            lines.append(mix_of(done.opcodes(), elements / WARP))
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
    sizes = dict(B=2, T=4_096, C=4_096, K=4)
    options = dict(padding="causal", activation="silu")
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


def _buffers(accesses: list[Access]) -> set[int]:
    return {access.buffer for access in accesses}


def _distinct_bytes(accesses: list[Access], without: set[int]) -> int:
    return sum(access.distinct for access in accesses if access.buffer not in without)


def convolution_counts(launches: list[Event], elements: int) -> Counts:
    instructions, lines = _per_element(launches, elements)
    users = Counter(buffer for event in launches for buffer in _buffers(event.reads + event.writes))
    moved = 0.0
    requested = 0.0
    for event in launches:
        read_and_written = _buffers(event.reads) & _buffers(event.writes)
        scratch = {buffer for buffer in read_and_written if users[buffer] == 1}
        read = _distinct_bytes(event.reads, without=scratch) / elements
        written = _distinct_bytes(event.writes, without=scratch) / elements
        asked = sum(access.size for access in event.reads + event.writes) / elements
        moved = moved + read + written
        requested += asked
        lines.append(f"{event.name}: reads {read:.2f}, writes {written:.2f}, requests {asked:.1f}")
    values = {"instructions an element": instructions, "bytes an element": round(moved, 1)}
    return Counts(values | {"requested bytes an element": round(requested, 1)}, lines)


def _opcodes(launches: list[Event]) -> Counter[str]:
    return sum((done.opcodes() for _, done in ours(launches)), Counter())


def cross_entropy(backend: str) -> Counts:
    """Our launches in the forward pass of `cross_entropy`, on 16 rows of normal logits, plain and
    with a softcap of 30. An element's instructions are the difference between V 50,257 and 115,793.
    "In all" is at the first, with what a row costs once. A row's float64 instructions, conversions
    included, are those of the warp with the most."""
    values = {}
    lines = []
    doubles = 0
    rows = 16
    widths = (50_257, 115_793)
    for suffix, options in (("", {}), (", with a softcap", dict(softcap=30.0))):
        calls = (call_of("cross_entropy", True, options, B=1, T=rows, V=V) for V in widths)
        narrow, wide = (executed(backend, call._replace(upstream=[])) for call in calls)
        before = _opcodes(narrow)
        after = _opcodes(wide)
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
    batch = 2
    time = 32
    launches = executed(backend, call_of("linear_ctc_loss", True, B=batch, T=time, D=16, L=10))
    count, lines = chunk_passes(launches, batch * time * OWSM["V"])
    return Counts({"passes over a CTC head's chunk": count}, lines)


def chunk_passes(launches: list[Event], elements: int) -> tuple[float, list[str]]:
    """Over a chunk of so many bfloat16 elements, beyond the three products."""
    size = 2 * elements
    chunks = {
        access.buffer
        for event in launches
        if event.kind == PRODUCT
        for access in event.writes
        if 4 * access.elements > size
    }
    total = 0.0
    lines = []
    for event in launches:
        read = sum(access.size for access in event.reads if access.buffer in chunks) / size
        written = sum(access.size for access in event.writes if access.buffer in chunks) / size
        if event.name.startswith("addmm") and written and not (read or event.writes[0].contiguous):
            # torch first fills the result with the bias, which the product reads back.
            read = written
            written *= 2
        total += read + written
        if read + written > 0.005:
            lines.append(f"{event.name}: reads it {read:.2f} times, writes it {written:.2f}")
    lines += _per_element(launches, elements)[1]
    return round(total - _BARE_PRODUCTS, 1), lines
