"""The rows that come from watching a step, with nothing large computed."""

from collections import Counter

from benchmarks.counts.calls import OPS, call_of
from benchmarks.counts.owsm import owsm_model, owsm_step
from benchmarks.counts.targets import Counts
from devtools.recorder import KINDS, OTHER, Access, Recording, recording


def _watched(backend: str, op: str, **sizes: int) -> Recording:
    call = call_of(op, **sizes)
    with recording(backend) as found:
        call()
    return found


def launches(backend: str) -> Counts:
    """Our kernels, matrix products and torch's other ops on the device, for both passes with every
    gradient: B 4, T 376, C 2,048, K 31, V 50,002, D 1,024, L 100, the reduction "mean". A torch op
    counts once unless it only allocates or makes a view, though a few are several kernels. So does
    the upload of the lengths."""
    values: dict[str, float] = {}
    lines = []
    for op in OPS:
        events = _watched(backend, op).launches
        kinds = Counter(event.kind for event in events)
        values[op] = len(events)
        values |= {f"{op}: {kind}": kinds[kind] for kind in KINDS if 0 < kinds[kind] != values[op]}
        lines += [f"{op}:", *(f"    {event.kind:<16}{event.name}" for event in events)]
    return Counts(values, lines)


def token_launches(backend: str) -> Counts:
    """Those of `cross_entropy` as in the row `launches`, and with 4 million tokens of 4 classes."""
    values: dict[str, float] = {}
    lines = []
    for suffix, sizes in [("", {}), (", 4 million tokens", dict(B=1, T=4_000_000, V=4, C=1, D=1))]:
        events = _watched(backend, "cross_entropy", **sizes).launches
        values[f"launches of cross_entropy{suffix}"] = len(events)
        lines.append(", ".join(event.name for event in events))
    return Counts(values, lines)


def token_waits(backend: str) -> Counts:
    """Times that the host waits for the device in both passes of `linear_cross_entropy`, reduced
    and not, with 256 tokens, V 50,002 and D 1,024. A call of the row `launches`' size is large
    enough to wait, so that it can skip masked tokens."""
    small = call_of("linear_cross_entropy", B=1, T=256)
    options = small.options | dict(reduction="none")
    unreduced = small._replace(options=options, upstream=[small.upstream[0].expand(1, 256)])
    with recording(backend) as found:
        small()
        unreduced()
    large = _watched(backend, "linear_cross_entropy").waits
    values: dict[str, float] = {
        "host waits in small token heads": len(found.waits),
        "host waits in a large token head": len(large),
    }
    return Counts(values, [f"in {found.waits} and {large}"])


def waits(backend: str) -> Counts:
    """Times that the host waits for the device in both passes, at the shape of the row `launches`.
    The larger of two counts: without padding, and with every sample of another length."""
    found = []
    for missing in (0, 30):
        call = call_of("linear_ctc_loss")
        frames = call.options["input_lengths"]
        frames -= frames.new_tensor(range(len(frames))) * missing
        with recording(backend) as step:
            call()
        found.append(step.waits)
    return Counts({"host waits in linear_ctc_loss": max(map(len, found))}, [f"in {found}"])


def weight_copies(backend: str) -> Counts:
    """torch's ops that read one tensor of a head's weight's size and write another: casts, pads and
    copies, of weights or their gradients. It is the second training step of the trainer's OWSM-CTC
    with its five heads, at B 4 and 30 s, in float32 under autocast. Sums of two are shown apart."""
    with recording(backend):
        model = owsm_model(heads=5)
        owsm_step(model, [30.0] * 4, [100] * 4)
    with recording(backend) as found:
        owsm_step(model, [30.0] * 4, [100] * 4)
    size = model.ctc.ctc_lo.weight.numel()

    def weight_sized(accesses: list[Access]) -> int:
        return sum(abs(access.elements / size - 1) < 0.02 for access in accesses)

    copies = []
    sums = []
    for event in found.launches:
        if event.kind != OTHER or not weight_sized(event.writes):
            continue
        if weight_sized(event.reads) == 1:
            copies.append(event.name)
        elif weight_sized(event.reads) > 1:
            sums.append(event.name)
    values: dict[str, float] = {
        "weight-sized copies a step": len(copies),
        "weight-sized sums": len(sums),
    }
    return Counts(values, [*copies, *sums])


def scratch(backend: str) -> Counts:
    """The peak of all that both passes of `ctc_loss` allocate, results included, at B 2, T 6,000,
    V 32, L 1,500. torch's is its float32 log_alpha and log_beta, of B x T x (2 L + 1) each."""
    batch = 2
    time = 6_000
    labels = 1_500
    ours = _watched(backend, "ctc_loss", B=batch, T=time, V=32, L=labels).peak_bytes
    theirs = 2 * 4 * batch * time * (2 * labels + 1)
    lines = [f"{ours / 2**20:.1f} MiB, beside {theirs / 2**20:.1f}"]
    return Counts({"CTC's scratch over torch's": round(ours / theirs, 3)}, lines)
