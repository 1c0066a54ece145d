"""Builds, tests, sanitizes, trains and benchmarks fastctc on a GPU, with no network."""

import argparse
import fnmatch
import json
import math
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from devtools import simulated_gpu
from gpu_check.session import ROOT, Failure, Session, Unavailable
from gpu_check.stages import STAGES

SUMMARY = "stages.json"
DRY = "A dry run on a simulated device: nothing here ran on a GPU."
_UNSET = (
    "TRITON_INTERPRET",
    "FASTCTC_BACKEND",
    "FASTCTC_TEST_DATA",
    "FASTCTC_VERIFY",
    "PYTEST_ADDOPTS",
)


class Outcome(NamedTuple):
    status: str
    detail: str
    seconds: int


class Summary:
    """The file that has the outcome of each stage. Runs on one device add to it."""

    def __init__(self, folder: Path, device: str) -> None:
        self.path = folder / SUMMARY
        self.device = device
        self._stages: dict[str, dict[str, object]] = {}
        if self.path.exists():
            saved = json.loads(self.path.read_text())
            self.device = saved["device"]
            self._stages = saved["stages"]

    def save(self, stage: str, **fields: object) -> None:
        self._stages[stage] = fields
        contents = {"device": self.device, "stages": self._stages}
        self.path.write_text(json.dumps(contents, indent=1) + "\n")


def _parser() -> argparse.ArgumentParser:
    epilog = f"stages, in order: {', '.join(STAGES)}"
    parser = argparse.ArgumentParser("python -m gpu_check", description=__doc__, epilog=epilog)
    parser.add_argument(
        "stages", nargs="*", help="names, or patterns such as 'bench-*' (default: all)"
    )
    parser.add_argument(
        "--out", type=Path, help="the folder that results are added to (default: build/gpu-check)"
    )
    parser.add_argument(
        "--timeout", type=float, default=450, metavar="SECONDS", help="for each stage (450)"
    )
    parser.add_argument("--budget", type=float, metavar="SECONDS", help="for all stages together")
    parser.add_argument(
        "--quick",
        action="store_true",
        help="in place of the stages: check and time Triton's kernels in 90 s, with no build",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="run the stages on the tests' simulated GPU"
    )
    return parser


def _simulation(parser: argparse.ArgumentParser, args: argparse.Namespace) -> dict[str, str] | None:
    """The variables of a dry run. A run that was started on the simulated GPU is one too."""
    if simulated_gpu.is_active():
        return {name: os.environ[name] for name in simulated_gpu.environment()}
    if not args.dry_run:
        return None
    if reason := simulated_gpu.why_unavailable():
        parser.error(reason)
    # Only the interpreter needs no compiled module.
    return simulated_gpu.environment("interpret" if args.quick else "specialise")


def _gpu_name() -> str | None:
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def _plan(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[str]:
    """The stages, in order."""
    if args.quick and args.stages:
        parser.error("--quick runs no stages")
    patterns = args.stages or ["*"]
    for pattern in patterns:
        if not fnmatch.filter(STAGES, pattern):
            parser.error(f"no stage matches {pattern!r}; there are {', '.join(STAGES)}")
    return [name for name in STAGES if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]


def _run(name: str, folder: Path, seconds: float, simulation: dict[str, str] | None) -> Outcome:
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        session = Session(folder, Path(scratch), seconds, simulation)
        title = f"{name} ({DRY})" if session.dry else name
        session.note(f"\n===== {title}")
        try:
            detail = STAGES[name](session)
            status = "rehearsed" if session.dry else "passed"
        except Failure as failure:
            detail = str(failure)
            status = failure.status
    return Outcome(status, detail, seconds=round(time.monotonic() - start))


def _run_stages(
    plan: list[str],
    summary: Summary,
    simulation: dict[str, str] | None,
    timeout: float,
    deadline: float,
) -> int:
    folder = summary.path.parent
    print(summary.device, flush=True)
    failed = False
    for name in plan:
        seconds = min(timeout, deadline - time.monotonic())
        if seconds <= 0:
            print(f"{name:<20}not started: the budget is spent")
            failed = True
            continue
        summary.save(name, status="unfinished")
        outcome = _run(name, folder, seconds, simulation)
        summary.save(name, **outcome._asdict())
        print(f"{name:<20}{outcome.status:<12}{outcome.seconds:>4} s  {outcome.detail}", flush=True)
        failed |= outcome.status not in ("passed", "rehearsed", Unavailable.status)
    print(f"The results are in {folder}")
    return int(failed)


def _quick(
    folder: Path, device: str, simulation: dict[str, str] | None, start: float, budget: float | None
) -> int:
    from gpu_check import quick  # it imports torch, which counts toward its time

    if budget is None:
        budget = math.inf if simulation else quick.SECONDS
    run = quick.QuickRun(folder, simulation)
    run.say(device)
    return int(not run.run(start, budget))


def main() -> int:
    start = time.monotonic()
    parser = _parser()
    args = parser.parse_args()
    plan = _plan(parser, args)
    simulation = _simulation(parser, args)
    for name in _UNSET:
        os.environ.pop(name, None)
    os.environ["HF_HUB_OFFLINE"] = "1"
    cache = tempfile.TemporaryDirectory()  # so that no earlier pass spares a kernel its check
    os.environ["FASTCTC_CACHE_DIR"] = cache.name
    device = DRY if simulation else _gpu_name()
    if device is None:
        parser.error("torch finds no GPU. --dry-run tries the stages without one")
    default_folder = ROOT / "build" / ("gpu-check-dry-run" if simulation else "gpu-check")
    folder = (args.out or default_folder).resolve()
    summary = Summary(folder, device)
    if summary.device != device:
        parser.error(f"{summary.path} is from another device: choose another folder with --out")
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(ROOT)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the stage is ended too

    if args.quick:
        return _quick(folder, device, simulation, start, args.budget)
    deadline = math.inf if args.budget is None else start + args.budget
    return _run_stages(plan, summary, simulation, args.timeout, deadline)


if __name__ == "__main__":
    sys.exit(main())
