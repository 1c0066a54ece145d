"""Runs one stage's commands within its time limit, with their output printed and in the log."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
LOG = "stages.log"
MAY_SKIP = 0.25  # the share of a stage's tests, unless it says otherwise
_GRACE_SECONDS = 15


class Failure(Exception):
    """Why a stage did not pass."""

    status = "FAILED"


class OutOfTime(Failure):
    status = "unfinished"


class Unavailable(Failure):
    """This machine cannot run the stage, which says nothing about fastctc."""

    status = "unavailable"


class Session:
    """In a dry run, `simulation` has the variables that start Python on the simulated GPU."""

    def __init__(
        self, folder: Path, scratch: Path, seconds: float, simulation: dict[str, str] | None = None
    ) -> None:
        self.folder = folder
        self.scratch = scratch
        self.log = folder / LOG
        self.dry = simulation is not None
        self._simulation = simulation or {}
        self._deadline = time.monotonic() + seconds
        self._start = 0  # where in the log the last command's output begins

    def note(self, line: str) -> None:
        with self.log.open("a") as log:
            log.write(f"{line}\n")
            self._start = log.tell()
        print(line, flush=True)

    def output(self) -> str:
        """That of the last command."""
        return self.log.read_bytes()[self._start :].decode(errors="replace")

    def run(self, command: Sequence[str], **variables: str) -> None:
        """At the time limit, the command is killed with all that it started."""
        assignments = [f"{name}={value}" for name, value in variables.items()]
        self.note(f"$ {shlex.join([*assignments, *command])}")
        env = os.environ | {"PYTHONUNBUFFERED": "1"} | variables
        try:
            process = subprocess.Popen(
                command,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                cwd=ROOT,
                env=env,
                start_new_session=True,
            )
        except OSError as error:
            raise Failure(f"{command[0]} does not start: {error.strerror}") from None
        echo = threading.Thread(target=self._echo, args=[process.stdout], daemon=True)
        echo.start()
        try:
            status = process.wait(self._deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGINT)  # pytest then prints its failures
                process.wait(_GRACE_SECONDS)
            raise OutOfTime("it ran out of time") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            echo.join(_GRACE_SECONDS)  # a process in another group may keep the pipe open
        if status:
            raise Failure(f"a command ended with status {status}")

    def _echo(self, output: BinaryIO) -> None:
        """It does not wait for whole lines, since pytest shows its progress in dots."""
        with output, self.log.open("ab", buffering=0) as log:
            while piece := output.read(1 << 16):
                log.write(piece)
                print(piece.decode(errors="replace"), end="", flush=True)

    def python(self, *arguments: str, launcher: Sequence[str] = (), **variables: str) -> None:
        """Runs a module on the GPU, or in a dry run on the simulated one."""
        self.run([*launcher, sys.executable, "-m", *arguments], **self._simulation | variables)

    def tests(
        self,
        arguments: Sequence[str],
        workers: int,
        launcher: Sequence[str] = (),
        may_skip: float = MAY_SKIP,
        **variables: str,
    ) -> str:
        """Fails unless tests really ran: at most the share `may_skip` of them may be skipped."""
        report = self.scratch / "tests.xml"
        options = ["-q", "--tb=short", "--tier=all", "-p", "no:benchmark", f"--junitxml={report}"]
        options += ["--maxfail=30"]  # one illegal address fails all of a worker's later tests
        options += ["-n", "0" if self.dry else str(min(workers, os.cpu_count() or 1))]
        try:
            self.python("pytest", *arguments, *options, launcher=launcher, **variables)
        except Failure as failure:
            if not report.exists():
                raise
            passed, failed, _ = _counts(report)
            kind = Failure if failed else type(failure)
            raise kind(f"{failure}: {passed} tests passed, {failed} failed") from None
        passed, _, skipped = _counts(report)
        if skipped > may_skip * (passed + skipped):
            raise Failure(f"{skipped} of {passed + skipped} tests were skipped")
        return f"{passed} tests passed, {skipped} skipped"


def _counts(report: Path) -> tuple[int, int, int]:
    """Of the tests that passed, failed and were skipped."""
    counts = next(ElementTree.parse(report).iter("testsuite")).attrib
    total = int(counts["tests"])
    skipped = int(counts["skipped"])
    failed = int(counts.get("failures", 0)) + int(counts.get("errors", 0))
    return total - failed - skipped, failed, skipped
