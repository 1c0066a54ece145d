"""A process of `--quick`. It checks or times the workloads that its standard input names."""

import argparse
import faulthandler
import os
import signal
import sys
import traceback

import torch
from torch import Tensor

from fastctc._check.cases import Case
from fastctc._check.runs import milliseconds, run_of
from fastctc._core.examples import Maker
from fastctc._verify.gate import KernelError
from fastctc.kernels.common import launch
from gpu_check.workloads import workloads

GPU = torch.device("cuda")
_REPEATS = 20
_SECONDS = 0.4  # of timing, for each workload


class OnDevice(Maker):
    """The host would take seconds to draw a billion numbers."""

    def normal(self, *shape: int, scale: float = 1) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype).mul_(scale)


def check(name: str, case: Case, tiny: bool) -> bool:
    """If the check on first use refuses a kernel, its errors are still worth knowing."""
    run = run_of(case, OnDevice(GPU, case.dtype))
    is_admitted = True
    try:
        run.ours()
    except KernelError as refusal:
        print(f"{name:<20} REFUSED   {refusal}")
        os.environ["FASTCTC_VERIFY"] = "0"
        is_admitted = False
    errors = run.errors(repeats=1 if tiny else _REPEATS)
    labels = ("result", "gradient", "torch's gradient")
    pairs = zip(labels, errors[:3], strict=True)
    figures = ", ".join(f"{label} {error:.1e}" for label, error in pairs if error is not None)
    print(f"{name:<20} {errors.verdict:<10}errors against float64: {figures}")
    return is_admitted and errors.verdict == "ok"


def time(name: str, case: Case, tiny: bool) -> bool:
    run = run_of(case, OnDevice(GPU, case.dtype))
    steps = [run.ours] if run.torchs is None else [run.ours, run.torchs]
    for step in steps:
        step()
    if tiny:
        print(f"{name:<20} ran       {case.label()}: a dry run has no timings")
        return True
    ours, *others = milliseconds(steps, GPU, _SECONDS)
    beside = "".join(f", eager {eager:.3f} ms, {eager / ours:.2f}x" for eager in others)
    print(f"{name:<20} {ours:.3f} ms{beside}  ({case.label()})")
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["check", "time"])
    parser.add_argument("--tiny", action="store_true", help="for Triton's interpreter")
    args = parser.parse_args()
    faulthandler.register(signal.SIGTERM, chain=True)
    torch.manual_seed(0)
    torch.zeros(1, device=GPU)  # starts CUDA, while the names may still be unknown
    names = sys.stdin.read().split()
    if args.task == "time" and launch._shortcut is None:
        print("There is no direct launch here, so these times include Triton's Python launcher.")
    task = check if args.task == "check" else time
    has_passed = True
    for name in names:
        workload = workloads()[name]
        case = workload.checked() if args.task == "check" else workload.full
        try:
            has_passed &= task(name, case.tiny() if args.tiny else case, args.tiny)
        except Exception:
            print(f"{name:<20} FAILED    {traceback.format_exc(limit=-3)}")
            has_passed = False
    return int(not has_passed)


if __name__ == "__main__":
    sys.exit(main())
