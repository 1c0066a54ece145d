"""The `fastctc` command."""

import argparse
from collections.abc import Sequence

import fastctc
from fastctc._check import check


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fastctc", description=fastctc.__doc__)
    parser.add_argument("--version", action="version", version=f"fastctc {fastctc.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "show the backends, then check and time each op on this machine's best device"
    commands.add_parser("check", help=summary, description=summary)
    parser.parse_args(arguments)
    return 0 if check() else 1
