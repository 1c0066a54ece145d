"""The counts of the kernels over vocabulary-wide rows that say whether memory is kept busy."""

import math
import re
import subprocess
import tempfile
from unittest import mock

import numpy as np
import torch
import triton
from torch import Tensor

import fastctc
from benchmarks.counts.calls import Call, call_of, executed
from benchmarks.counts.kernels import chunk_passes
from benchmarks.counts.targets import STARVED, Counts
from devtools.machine_code.machine import Execution, Launch
from devtools.machine_code.registers import WARP
from fastctc._ops.tokens.head import TokenLayer

_SIZES = dict(B=1, T=4, V=50_257, D=16, L=2)
_ENOUGH_PROGRAMS = 2
_ENOUGH_BYTES = 32 << 10
# What a multiprocessor of sm_90 has, and the unit in which a thread gets registers.
_WARPS = 64
_REGISTERS = 64 << 10
_REGISTER_UNIT = 8
_SHARED_BYTES = 228 << 10
_RESERVED_SHARED_BYTES = 1 << 10
_ROW_KERNELS = {
    "cross_entropy": ("token_loss", "token_gradient"),
    "linear_cross_entropy": ("token_chunk",),
    "linear_log_probs": ("token_loss", "token_chunk"),
    "ctc_loss": ("stats", "gradient"),
    "linear_ctc_loss": ("ctc_chunk",),
    "self_conditioned_ctc": ("ctc_chunk", "ctc_chunk"),
}


class _LogProbs(Call):
    """`linear_log_probs`, with gradients from the log-probabilities and the entropy."""

    def __call__(self) -> list[Tensor]:
        stats = getattr(fastctc, self.op)(**self.leaves, **self.options, entropy=True)
        total = (stats.log_probs + stats.entropy).sum()
        grads = torch.autograd.grad(total, [*self.leaves.values()])
        return [stats.log_probs, stats.entropy, *grads]

    def on_host(self) -> Call:
        return _LogProbs(*super().on_host())


def _call(op: str, **sizes: int) -> Call:
    if op == "linear_log_probs":
        return _LogProbs(*_call("linear_cross_entropy", **sizes)._replace(op=op))
    return call_of(op, True, **_SIZES | sizes)


def token_passes(backend: str) -> Counts:
    """As in the row `passes`, for 64 tokens without a bias, at V 50,257 and D 16. The forward pass
    of `linear_log_probs`, which reads its own chunk once, is left out. At V 128,256 a row does not
    fit on the chip."""
    found = Counts({}, [])
    for label, op, width in [
        ("a token head's chunk", "linear_cross_entropy", 50_257),
        ("the chunk of linear_log_probs' backward", "linear_log_probs", 50_257),
        ("a token head's chunk, V 128,256", "linear_cross_entropy", 128_256),
    ]:
        # One chunk stands for the many of a large call, whose logits are not kept.
        with mock.patch.object(TokenLayer, "keep", lambda _, saved, needs: saved):
            launches = executed(backend, _call(op, T=64, V=width))
        if op == "linear_log_probs":
            forward = next(i for i, event in enumerate(launches) if "token_loss" in event.name)
            launches = launches[forward + 1 :]
        found.values[f"passes over {label}"], lines = chunk_passes(launches, 64 * width)
        found.details.extend([f"{label}:", *lines])
    return found


def _registers(cubin: bytes) -> int:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        (count,) = re.findall(r"REG:(\d+)", subprocess.check_output(command, text=True))
    return int(count)


def _programs(launch: Launch, registers: int) -> int:
    """How many fit on a multiprocessor at once."""
    allocated = (
        math.ceil(registers / _REGISTER_UNIT) * _REGISTER_UNIT * WARP * launch.warps_per_block
    )
    shared = max(launch.kernel.static_shared_bytes, _RESERVED_SHARED_BYTES) + launch.shared_bytes
    return min(_REGISTERS // allocated, _SHARED_BYTES // shared, _WARPS // launch.warps_per_block)


def bytes_in_flight(done: Execution) -> int:
    """Of one program, whose warps are taken to be like its first."""
    flights = np.sort(done.flights)
    median = flights[np.searchsorted(flights.cumsum(), flights.sum() / 2)]
    return int(median) * done.launch.warps_per_block


def occupancy(backend: str) -> Counts:
    """Each op's kernels over whole rows, at V 50,257, with a bias in the CTC heads. A kernel is
    starved if a multiprocessor has room for only one of its programs, by registers and shared
    memory, and that has less than 32 KiB of loads in flight. Those are the loads that it has issued
    when it has to wait for one, after which all have arrived. Half of the bytes that it loads are
    in flights of at least the size shown."""
    values: dict[str, float] = {STARVED: 0}
    lines = []
    for op, kernels in _ROW_KERNELS.items():
        names = [f"_{kernel}_kernel" for kernel in kernels]
        events = [event for event in executed(backend, _call(op)) if event.name in names]
        assert [event.name for event in events] == names, f"{op} runs other kernels"
        passes = ("forward", "backward") if len(events) > 1 else ("both passes",)
        for event, direction in zip(events, passes, strict=True):
            assert event.execution is not None
            registers = _registers(event.cubin)
            programs = _programs(event.execution.launch, registers)
            in_flight = bytes_in_flight(event.execution)
            values[STARVED] += programs < _ENOUGH_PROGRAMS and in_flight < _ENOUGH_BYTES
            values[f"programs, {op} {direction}"] = programs
            values[f"KiB in flight for each, {op} {direction}"] = round(in_flight / 1024)
            lines.append(f"{op} {direction}: {event.name}, {registers} registers a thread")
    return Counts(values, lines)
