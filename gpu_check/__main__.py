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

from gpu_check.session import ROOT, Failure, Session
from gpu_check.stages import STAGES

SUMMARY = "stages.json"
DRY = "A dry run on the CPU: nothing here ran on a GPU, or says anything about one."
_UNSET = ("TRITON_INTERPRET", "FASTCTC_BACKEND", "FASTCTC_TEST_DATA", "PYTEST_ADDOPTS")


def _parser() -> argparse.ArgumentParser:
    epilog = f"stages, in order: {', '.join(STAGES)}"
    parser = argparse.ArgumentParser("python -m gpu_check", description=__doc__, epilog=epilog)
    add = parser.add_argument
    add("stages", nargs="*", help="names, or patterns such as 'bench-*' (default: all)")
    add("--out", type=Path, help="the folder that results are added to (default: build/gpu-check)")
    add("--timeout", type=float, default=450, metavar="SECONDS", help="for each stage (450)")
    add("--budget", type=float, default=math.inf, metavar="SECONDS", help="for all stages together")
    add("--dry-run", action="store_true", help="try as much of each stage as a CPU can")
    return parser


def _device(dry: bool) -> str | None:
    for name in _UNSET:
        os.environ.pop(name, None)
    os.environ["HF_HUB_OFFLINE"] = "1"
    if dry:
        os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
        return DRY
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def _run(name: str, folder: Path, seconds: float, dry: bool) -> dict[str, object]:
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        session = Session(folder, Path(scratch), seconds, dry)
        session.note(f"\n===== {name}{f' ({DRY})' * dry}")
        try:
            status, detail = "rehearsed" if dry else "passed", STAGES[name](session)
        except Failure as failure:
            status, detail = "FAILED", str(failure)
            print(*session.output().splitlines()[-25:], sep="\n")
    return dict(status=status, detail=detail, seconds=round(time.monotonic() - start))


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    patterns = args.stages or ["*"]
    for pattern in patterns:
        if not fnmatch.filter(STAGES, pattern):
            parser.error(f"no stage matches {pattern!r}; there are {', '.join(STAGES)}")
    if (device := _device(args.dry_run)) is None:
        parser.error("torch finds no GPU. --dry-run tries the stages without one")
    folder = (args.out or ROOT / "build" / f"gpu-check{'-dry-run' * args.dry_run}").resolve()
    path, summary = folder / SUMMARY, {"device": device, "stages": {}}
    if path.exists() and (summary := json.loads(path.read_text()))["device"] != device:
        parser.error(f"{path} is from another device: choose another folder with --out")
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(ROOT)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the stage is ended too

    print(device, flush=True)
    failed, end = False, time.monotonic() + args.budget
    for name in (name for name in STAGES if any(fnmatch.fnmatch(name, p) for p in patterns)):
        if (seconds := min(args.timeout, end - time.monotonic())) <= 0:
            print(f"{name:<20}not started: the budget is spent")
            failed = True
            continue
        summary["stages"][name] = dict(status="unfinished")
        path.write_text(json.dumps(summary, indent=1) + "\n")
        outcome = summary["stages"][name] = _run(name, folder, seconds, args.dry_run)
        path.write_text(json.dumps(summary, indent=1) + "\n")
        print("{:<20}{status:<10}{seconds:>4} s  {detail}".format(name, **outcome), flush=True)
        failed |= outcome["status"] == "FAILED"
    print(f"The results are in {folder}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
