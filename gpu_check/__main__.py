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


def _parser() -> argparse.ArgumentParser:
    epilog = f"stages, in order: {', '.join(STAGES)}"
    parser = argparse.ArgumentParser("python -m gpu_check", description=__doc__, epilog=epilog)
    add = parser.add_argument
    add("stages", nargs="*", help="names, or patterns such as 'bench-*' (default: all)")
    add("--out", type=Path, help="the folder that results are added to (default: build/gpu-check)")
    add("--timeout", type=float, default=450, metavar="SECONDS", help="for each stage (450)")
    add("--budget", type=float, metavar="SECONDS", help="for all stages together")
    summary = "in place of the stages: check and time Triton's kernels in 90 s, with no build"
    add("--quick", action="store_true", help=summary)
    add("--dry-run", action="store_true", help="run the stages on the tests' simulated GPU")
    return parser


def _simulation(parser: argparse.ArgumentParser, args: argparse.Namespace) -> dict[str, str] | None:
    """The variables of a dry run. A run that was started on the simulated GPU is one too."""
    if simulated_gpu.is_active():
        return {name: os.environ[name] for name in simulated_gpu.environment()}
    if args.dry_run and (reason := simulated_gpu.why_unavailable()):
        parser.error(reason)
    mode = "interpret" if args.quick else "specialise"  # the first needs no compiled module
    return simulated_gpu.environment(mode) if args.dry_run else None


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
    return [name for name in STAGES if any(fnmatch.fnmatch(name, p) for p in patterns)]


def _run(
    name: str, folder: Path, seconds: float, simulation: dict[str, str] | None
) -> dict[str, object]:
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        session = Session(folder, Path(scratch), seconds, simulation)
        session.note(f"\n===== {name}{f' ({DRY})' * session.dry}")
        try:
            status, detail = "rehearsed" if session.dry else "passed", STAGES[name](session)
        except Failure as failure:
            status, detail = failure.status, str(failure)
    return dict(status=status, detail=detail, seconds=round(time.monotonic() - start))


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
    start, parser = time.monotonic(), _parser()
    args = parser.parse_args()
    plan, simulation = _plan(parser, args), _simulation(parser, args)
    for name in _UNSET:
        os.environ.pop(name, None)
    os.environ["HF_HUB_OFFLINE"] = "1"
    cache = tempfile.TemporaryDirectory()  # so that no earlier pass spares a kernel its check
    os.environ["FASTCTC_CACHE_DIR"] = cache.name
    if (device := DRY if simulation else _gpu_name()) is None:
        parser.error("torch finds no GPU. --dry-run tries the stages without one")
    folder = (args.out or ROOT / "build" / f"gpu-check{'-dry-run' * bool(simulation)}").resolve()
    path, summary = folder / SUMMARY, {"device": device, "stages": {}}
    if path.exists() and (summary := json.loads(path.read_text()))["device"] != device:
        parser.error(f"{path} is from another device: choose another folder with --out")
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(ROOT)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the stage is ended too

    if args.quick:
        return _quick(folder, device, simulation, start, args.budget)
    print(device, flush=True)
    failed = False
    deadline = math.inf if args.budget is None else start + args.budget
    for name in plan:
        if (seconds := min(args.timeout, deadline - time.monotonic())) <= 0:
            print(f"{name:<20}not started: the budget is spent")
            failed = True
            continue
        summary["stages"][name] = dict(status="unfinished")
        path.write_text(json.dumps(summary, indent=1) + "\n")
        outcome = summary["stages"][name] = _run(name, folder, seconds, simulation)
        path.write_text(json.dumps(summary, indent=1) + "\n")
        print("{:<20}{status:<12}{seconds:>4} s  {detail}".format(name, **outcome), flush=True)
        failed |= outcome["status"] not in ("passed", "rehearsed", Unavailable.status)
    print(f"The results are in {folder}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
