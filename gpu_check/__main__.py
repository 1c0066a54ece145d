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

from gpu_check.session import ROOT, Failure, Session, Unavailable
from gpu_check.stages import FIRST_RUN, FIRST_RUN_SECONDS, STAGES

SUMMARY = "stages.json"
DRY = "A dry run on a simulated device: nothing here ran on a GPU."
_UNSET = ("TRITON_INTERPRET", "FASTCTC_BACKEND", "FASTCTC_TEST_DATA", "PYTEST_ADDOPTS")


def _parser() -> argparse.ArgumentParser:
    epilog = f"stages, in order: {', '.join(STAGES)}"
    parser = argparse.ArgumentParser("python -m gpu_check", description=__doc__, epilog=epilog)
    add = parser.add_argument
    add("stages", nargs="*", help="names, or patterns such as 'bench-*' (default: all)")
    add("--out", type=Path, help="the folder that results are added to (default: build/gpu-check)")
    add("--timeout", type=float, default=450, metavar="SECONDS", help="for each stage (450)")
    add("--budget", type=float, metavar="SECONDS", help="for all stages together")
    summary = f"what matters most, in that order, within a budget of {FIRST_RUN_SECONDS} s"
    add("--first-run", action="store_true", help=summary)
    add("--dry-run", action="store_true", help="run the stages on the tests' simulated GPU")
    return parser


def _simulation(parser: argparse.ArgumentParser, asked: bool) -> dict[str, str] | None:
    """The variables of a dry run. A run that was started on the simulated GPU is one too."""
    sys.path.append(str(ROOT / "tests" / "support"))
    import simulated_gpu

    if simulated_gpu.is_active():
        return {name: os.environ[name] for name in simulated_gpu.environment()}
    if asked and (reason := simulated_gpu.why_unavailable()):
        parser.error(reason)
    return simulated_gpu.environment() if asked else None


def _gpu_name() -> str | None:
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def _plan(parser: argparse.ArgumentParser, args: argparse.Namespace) -> dict[str, float]:
    """The stages in order, each with the largest share of the budget that it may take."""
    if args.first_run and args.stages:
        parser.error("--first-run chooses the stages itself")
    patterns = args.stages or ["*"]
    for pattern in patterns:
        if not fnmatch.filter(STAGES, pattern):
            parser.error(f"no stage matches {pattern!r}; there are {', '.join(STAGES)}")
    chosen = (name for name in STAGES if any(fnmatch.fnmatch(name, p) for p in patterns))
    return FIRST_RUN if args.first_run else dict.fromkeys(chosen, 1.0)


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
            print(*session.output().splitlines()[-25:], sep="\n")
    return dict(status=status, detail=detail, seconds=round(time.monotonic() - start))


def main() -> int:
    start, parser = time.monotonic(), _parser()
    args = parser.parse_args()
    plan, simulation = _plan(parser, args), _simulation(parser, args.dry_run)
    for name in _UNSET:
        os.environ.pop(name, None)
    os.environ["HF_HUB_OFFLINE"] = "1"
    if (device := DRY if simulation else _gpu_name()) is None:
        parser.error("torch finds no GPU. --dry-run tries the stages without one")
    folder = (args.out or ROOT / "build" / f"gpu-check{'-dry-run' * bool(simulation)}").resolve()
    path, summary = folder / SUMMARY, {"device": device, "stages": {}}
    if path.exists() and (summary := json.loads(path.read_text()))["device"] != device:
        parser.error(f"{path} is from another device: choose another folder with --out")
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(ROOT)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the stage is ended too

    print(device, flush=True)
    usual = FIRST_RUN_SECONDS if args.first_run else math.inf
    failed, budget = False, usual if args.budget is None else args.budget
    for name, share in plan.items():
        if (seconds := min(args.timeout, share * budget, start + budget - time.monotonic())) <= 0:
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
