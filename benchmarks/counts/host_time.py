"""The one row that is a timing."""

from benchmarks.counts.targets import Counts
from benchmarks.test_host_time import OPS, medians


def host_time(backend: str) -> Counts:
    """The host's time for both passes, with Triton's real launcher on a stub driver, over that of
    eager PyTorch on tiny CPU tensors. benchmarks/stub_host.py has the method.
    It needs an idle core."""
    values = {}
    lines = []
    for op in OPS:
        ours, eager, launches = medians(op, seconds=3)
        values[f"time over eager's, {op}"] = round(ours / eager, 2)
        lines.append(
            f"{op}: {1e6 * ours:.0f} µs for {launches} launches; eager {1e6 * eager:.0f} µs"
        )
    return Counts(values, lines)
