"""Runs the GPU kernels' sm_90 machine code, and looks for races in it.

    python devtools/simulated_gpu -m devtools.race_check triton [case ...]

prints a line of JSON for each case, with the kernels that ran and their races. To cover a new
kernel, add a line to CASES. Its sizes should give several blocks and turns of each loop.
"""

import argparse
import contextlib
import json
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias
from unittest import mock

import torch
from torch import Tensor

import fastctc
from devtools import recorder
from devtools.machine_code.code import Instruction
from devtools.machine_code.machine import Execution, Launch, execute
from devtools.machine_code.observer import observing
from devtools.machine_code.races import RaceFinder
from devtools.recorder import GPU, computing, recording
from fastctc._core.examples import Maker
from fastctc._core.op import TABLE

Arguments: TypeAlias = dict[str, Any]  # of an op, by name

# The launchers' limits, lowered so that small inputs take several tiles, segments and turns.
LIMITS = {
    "align.viterbi.LEAST_SEGMENT": 144,
    "align.viterbi.MAX_BLOCK": 128,
    "conv.launchers._WAVE": 2,
    "conv.short._MAX_GROUPS": 2,
    "ctc.lattice.MAX_BLOCK": 256,
    "common.rescale._MAX_PROGRAMS": 2,
    "tokens.total.SPAN": 32,
    "transducer.lattice.WIDE": 128,
}


class Case(NamedTuple):
    op: str
    sizes: tuple[int, ...]  # as the op's `example` takes them
    dtype: torch.dtype = torch.bfloat16
    change: Callable[[Arguments], Arguments] = dict  # from the example's to those of the call
    segment_frames: int | None = None  # of CTC's lattice
    trains: bool = True


def given(**options: object) -> Callable[[Arguments], Arguments]:
    return lambda arguments: arguments | options


def normalised(arguments: Arguments) -> Arguments:
    return arguments | dict(log_probs=arguments["log_probs"].log_softmax(-1), from_logits=False)


def with_documents(arguments: Arguments) -> Arguments:
    """Two that span tiles, one that is shorter than a halo, and padding."""
    row = [0] * 50 + [1] * 120 + [2] * 3 + [3] * 120 + [-1] * 7
    return arguments | dict(seq_idx=torch.tensor([row, row], device=arguments["x"].device))


CASES = {
    "ctc": Case("ctc_loss", (2, 40, 32, 12)),
    "ctc-evaluation": Case("ctc_loss", (2, 40, 32, 12), trains=False),
    "ctc-wide": Case("ctc_loss", (2, 6, 9_001, 2)),
    "ctc-leaf": Case("ctc_loss", (2, 6, 9_001, 2), change=normalised),
    "ctc-tiles": Case("ctc_loss", (1, 300, 32, 270), segment_frames=64),
    "ce": Case("cross_entropy", (5, 9_001)),
    "ce-narrow": Case("cross_entropy", (70, 21), torch.float32),
    "linear-ce": Case("linear_cross_entropy", (5, 16, 9_001)),
    "linear-ce-streamed": Case("linear_cross_entropy", (3, 16, 90_001)),
    "linear-ce-narrow": Case("linear_cross_entropy", (70, 16, 21)),
    "log-probs": Case("linear_log_probs", (5, 16, 9_001)),
    "distillation": Case("distillation_loss", (5, 9_001), change=given(beta=0.5)),
    "linear-distillation": Case(
        "linear_distillation_loss", (5, 16, 9_001), change=given(hard_weight=0.5)
    ),
    "linear-distillation-narrow": Case(
        "linear_distillation_loss", (70, 16, 21), change=given(beta=1.0)
    ),
    "linear-ctc": Case("linear_ctc_loss", (2, 8, 16, 50_002, 3)),
    "self-conditioned": Case("self_conditioned_ctc", (2, 8, 16, 5_002, 3)),
    "self-conditioned-narrow": Case("self_conditioned_ctc", (2, 40, 16, 29, 9)),
    "rnnt": Case("rnnt_loss", (2, 9, 4, 301, 0)),
    "tdt-tiles": Case("rnnt_loss", (1, 150, 135, 9, 5), torch.float32),
    "joiner": Case("linear_rnnt_loss", (2, 19, 9, 144, 70, 5), change=given(dropout=0.1)),
    "joiner-float32": Case("linear_rnnt_loss", (1, 3, 130, 48, 280, 0), torch.float32),
    "conv-gate": Case("conv_gate", (2, 300, 64, 31), change=given(dropout_p=0.1)),
    "conv-gate-float32": Case("conv_gate", (2, 300, 32, 31), torch.float32),
    "subsample": Case("subsample_conv2d", (2, 21, 7, 144)),
    "glu": Case("glu_conv1d", (2, 300, 32, 31)),
    "conv-packed": Case("depthwise_conv1d", (2, 300, 32, 31, 3), change=with_documents),
    "conv-short": Case("depthwise_conv1d", (2, 300, 128, 4, 3), change=with_documents),
    "conv-along-time": Case("causal_conv1d_fn", (2, 520, 32, 4)),
    "align": Case("forced_align", (2, 300, 32, 150)),
}


def force_segments(frames: int | None, backend: str) -> contextlib.AbstractContextManager[object]:
    """CTC's lattice is cut into segments of this many frames, unless that is None."""
    if frames is None:
        return contextlib.nullcontext()
    module = "kernels.ctc.lattice" if backend == "triton" else "backends.cuda"
    return mock.patch(f"fastctc.{module}.segment_frames", return_value=frames)


def along_time(make: Maker, batch: int, time: int, channels: int, size: int) -> Sequence[Tensor]:
    x = make.normal(batch, channels, time).requires_grad_()
    weight = make.normal(channels, size).requires_grad_()
    out = fastctc.causal_conv1d_fn(x, weight, activation="silu")
    assert isinstance(out, Tensor)
    return [out, *torch.autograd.grad(out, [x, weight], make.normal(*out.shape))]


def alignment(make: Maker, batch: int, time: int, classes: int, size: int) -> Sequence[Tensor]:
    logits = make.normal(batch, time, classes)
    return fastctc.forced_align(logits, make.labels(classes, batch, size), from_logits=True)


def results_of(case: Case, device: torch.device | str) -> Sequence[Tensor]:
    """All of the op's results, and the gradients of a number that depends on them."""
    torch.manual_seed(0)
    make = Maker(device, case.dtype)
    if case.op == "forced_align":
        return alignment(make, *case.sizes)
    if case.op == "causal_conv1d_fn":
        return along_time(make, *case.sizes)
    op = TABLE[case.op]
    arguments = case.change(op.example(make, *case.sizes))
    leaves = [arguments[name] for name in op.differentiable if name in arguments]
    for leaf in leaves:
        leaf.requires_grad_(case.trains)
    returned = op.function(**arguments)
    results = [returned] if torch.is_tensor(returned) else [x for x in returned if x is not None]
    if not case.trains:
        return results
    loss = sum(x.square().sum() for x in results if x.requires_grad)
    assert isinstance(loss, Tensor)
    return [*results, *torch.autograd.grad(loss, leaves)]


def error_of(results: Sequence[Tensor], case: Case) -> float:
    """Beside the CPU's kernels. A small one shows that the machine code took the right paths."""
    with computing():
        errors = [
            (result.detach().cpu().double() - right.double()).norm() / right.double().norm()
            for result, right in zip(results, results_of(case, "cpu"), strict=True)
        ]
        return torch.stack(errors).max().item()


def execute_without_barriers(launch: Launch, buffers: dict[int, int]) -> Execution:
    def without(instruction: Instruction) -> Instruction:
        if instruction.opcode != "BAR":
            return instruction
        return instruction._replace(opcode="NOP", modifiers=(), operands=())

    kernel = launch.kernel._replace(instructions=list(map(without, launch.kernel.instructions)))
    return execute(launch._replace(kernel=kernel), buffers)


def check(case: Case, backend: str) -> dict[str, object]:
    finder = RaceFinder()
    with (
        force_segments(case.segment_frames, backend),
        observing(finder),
        recording(backend, executes=True) as recorded,
    ):
        results = results_of(case, GPU)
    return dict(
        kernels=sorted({event.name for event in recorded.launches if event.execution}),
        races=[race._asdict() for race in sorted(finder.races)],
        error=error_of(results, case),
    )


def main() -> None:
    parser = argparse.ArgumentParser("devtools.race_check", description=__doc__)
    parser.add_argument("backend", choices=["triton", "cuda"])
    parser.add_argument("cases", nargs="*", help="by default, all")
    parser.add_argument("--without-barriers", action="store_true", help="to see it find races")
    arguments = parser.parse_args()
    for name, limit in LIMITS.items():
        mock.patch(f"fastctc.kernels.{name}", limit).start()
    mock.patch("fastctc._ops.transducer.cell_layer.outweighs_a_wait", return_value=True).start()
    if arguments.without_barriers:
        mock.patch.object(recorder, "execute", execute_without_barriers).start()
    for name in arguments.cases or CASES:
        start = time.perf_counter()
        found = check(CASES[name], arguments.backend)
        seconds = round(time.perf_counter() - start, 1)
        print(json.dumps(dict(case=name, seconds=seconds, **found)), flush=True)


if __name__ == "__main__":
    main()
