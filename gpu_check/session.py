"""Runs one stage's commands within its time limit, with their output in the log."""

import contextlib
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
LOG = "stages.log"
_GRACE_SECONDS = 15


class Failure(Exception):
    """Why a stage did not pass."""


class Session:
    def __init__(self, folder: Path, scratch: Path, seconds: float, dry: bool) -> None:
        self.folder, self.scratch, self.dry, self.log = folder, scratch, dry, folder / LOG
        self._deadline, self._start = time.monotonic() + seconds, 0

    def note(self, line: str) -> None:
        with self.log.open("a") as log:
            log.write(f"{line}\n")
            self._start = log.tell()

    def output(self) -> str:
        """That of the last command."""
        return self.log.read_bytes()[self._start :].decode(errors="replace")

    def run(self, command: Sequence[str], **variables: str) -> None:
        """At the time limit, the command is killed with all that it started."""
        self.note(f"$ {shlex.join([*(f'{k}={v}' for k, v in variables.items()), *command])}")
        env = os.environ | {"PYTHONUNBUFFERED": "1"} | variables
        with self.log.open("a") as log:
            try:
                process = subprocess.Popen(
                    command, stdout=log, stderr=log, cwd=ROOT, env=env, start_new_session=True
                )
            except OSError as error:
                raise Failure(f"{command[0]} does not start: {error.strerror}") from None
        try:
            status = process.wait(self._deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGINT)  # pytest then prints its failures
                process.wait(_GRACE_SECONDS)
            raise Failure("it ran out of time") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if status:
            raise Failure(f"a command ended with status {status}")

    def python(self, module: str, *arguments: str) -> None:
        """A dry run stays in this process, which saves importing torch each time."""
        if not self.dry:
            return self.run([sys.executable, "-m", module, *arguments])
        self.note(f"$ python -m {shlex.join([module, *arguments])}")
        with (
            self.log.open("a") as log,
            contextlib.redirect_stdout(log),
            contextlib.redirect_stderr(log),
            mock.patch.object(sys, "argv", [module, *arguments]),
        ):
            try:
                runpy.run_module(module, run_name="__main__")
            except SystemExit as end:
                if end.code:
                    raise Failure(f"{module} ended with: {end.code}") from None

    def tests(
        self,
        arguments: Sequence[str],
        workers: int,
        launcher: Sequence[str] = (),
        may_skip: float = 0.25,
        **variables: str,
    ) -> str:
        """Fails unless tests really ran: at most the share `may_skip` of them may be skipped."""
        if self.dry:
            self.python("pytest", *arguments, "--collect-only", "-q")
            return f"{len(re.findall(r'(?m)^tests/.*::', self.output()))} tests were collected"
        report = self.scratch / "tests.xml"
        options = ["-v", "--tb=short", "-p", "no:benchmark", f"--junitxml={report}"]
        options += ["--maxfail=30"]  # one illegal address fails all of a worker's later tests
        options += ["-n", str(min(workers, os.cpu_count() or 1))]
        self.run([*launcher, sys.executable, "-m", "pytest", *arguments, *options], **variables)
        counts = next(ElementTree.parse(report).iter("testsuite")).attrib
        total, skipped = int(counts["tests"]), int(counts["skipped"])
        if skipped > may_skip * total:
            raise Failure(f"{skipped} of {total} tests were skipped")
        return f"{total - skipped} tests passed, {skipped} skipped"
