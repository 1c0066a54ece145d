"""Runs the benchmarks on this machine's best device, and writes JSON, a table and plots.
It fails only on an error or a wrong result.
`python -m benchmarks counts` is a command of its own, for what can be counted without a GPU."""

import argparse
import importlib.util
import sys
from pathlib import Path

import pytest

from benchmarks import results, table
from benchmarks.counts import command as counts

HERE = Path(__file__).parent


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", help="names, or patterns such as 'ctc-*' (default: all)"
    )
    parser.add_argument(
        "--without", nargs="+", default=[], metavar="WORKLOAD", help="names or patterns to omit"
    )
    parser.add_argument(
        "--out", type=Path, help="the folder that results are added to (default: build/benchmarks)"
    )
    depth = parser.add_mutually_exclusive_group()
    depth.add_argument("--quick", action="store_true", help="a short headline table, in minutes")
    depth.add_argument("--strict", action="store_true", help="also fail if a must is missed")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if there is one")
    parser.add_argument(
        "--tiny", choices=["cpu", "gpu"], help="only try the code of that device's rows, shrunk"
    )
    parser.add_argument(
        "--redraw", action="store_true", help="run nothing: redraw the folder's table and plots"
    )
    parser.add_argument("--seed", type=int, help="of the calls in `wide` (default: a fresh one)")
    parser.add_argument("--no-plots", action="store_true", help="write only the JSON and the table")
    parser.add_argument(
        "-k", metavar="EXPRESSION", default="", help="only the rows that match, as in pytest"
    )
    return parser


def _draw(folder: Path, with_plots: bool) -> None:
    saved = results.load(folder)
    table.write(folder, saved)
    if with_plots and importlib.util.find_spec("matplotlib") is None:
        print("There are no plots without matplotlib. Install it, then run again with --redraw.")
    elif with_plots:
        from benchmarks import plots

        plots.write(folder, saved)
    if not saved["tiny"]:
        for lines in filter(None, table.headlines(saved)):
            print("\n".join(lines), end="\n\n")
    print(f"The report is {folder / table.FILE}")


def main() -> int:
    if sys.argv[1:2] == ["counts"]:
        return counts.main(sys.argv[2:])
    parser = _parser()
    args = parser.parse_args()
    default = "benchmarks" + (f"-tiny-{args.tiny}" if args.tiny else "")
    if args.quick:
        default += "-quick"
    folder = args.out or HERE.parent / "build" / default
    options = [f"--out={folder}", "-k", args.k]
    if args.quick:
        options.append("--quick")
    if args.strict:
        options.append("--strict-musts")
    if args.device:
        options.append(f"--device={args.device}")
    if args.seed is not None:
        options.append(f"--wide-seed={args.seed}")
    if args.tiny:
        options.append(f"--tiny={args.tiny}")
    options += [f"--workload={pattern}" for pattern in args.workloads]
    options += [f"--except-workload={pattern}" for pattern in args.without]
    if args.redraw and not (folder / results.FILE).exists():
        parser.error(f"there is no {folder / results.FILE} to draw from")
    status: int = 0
    if not args.redraw:
        quiet = ["--tb=short", "--benchmark-quiet", "--disable-warnings"]
        status = pytest.main([str(HERE), "-v", *quiet, *options])
    if status != pytest.ExitCode.USAGE_ERROR and (folder / results.FILE).exists():
        _draw(folder, not args.no_plots)
    return int(status)


if __name__ == "__main__":
    sys.exit(main())
