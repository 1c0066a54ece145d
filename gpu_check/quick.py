"""`--quick`: the most evidence on Triton's kernels that 90 seconds can give, with no build.

Each workload is checked in a process of its own, so they all compile at once and a fault in one
cannot hide the others. One more process then times those that passed, with the GPU to itself.
"""

import contextlib
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu_check.session import ROOT
from gpu_check.workloads import workloads

LOG = "quick.log"
SECONDS = 85  # from the command's start, which leaves time to end its processes
_CHECKS_SHARE = 0.75


class QuickRun:
    """In a dry run, `simulation` has the variables that start Python on the simulated GPU."""

    def __init__(self, folder: Path, simulation: dict[str, str] | None) -> None:
        self._log = folder / LOG
        self._lock = threading.Lock()
        self._options = ["--tiny"] if simulation else []
        self._variables = os.environ | (simulation or {}) | {"FASTCTC_BACKEND": "triton"}
        self._variables |= {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}

    def say(self, line: str) -> None:
        with self._lock, self._log.open("a") as log:
            print(line, flush=True)
            print(line, file=log)

    def run(self, start: float, seconds: float) -> bool:
        """Whether every workload passed and was timed, within `seconds` after `start`."""
        names = list(workloads())
        checks_end = start + _CHECKS_SHARE * seconds
        timer = self._start("time")  # it imports torch now, and waits to be given names
        try:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                outcomes = list(pool.map(lambda name: self._check(name, checks_end), names))
            passed = [name for name, has_passed in zip(names, outcomes, strict=True) if has_passed]
            self.say(f"{len(passed)} of {len(names)} passed after {time.monotonic() - start:.0f} s")
            is_timed = self._finish("the timings", timer, " ".join(passed), start + seconds)
        finally:
            timer.kill()
        self.say(f"It took {time.monotonic() - start:.0f} s")
        return is_timed and passed == names

    def _check(self, name: str, deadline: float) -> bool:
        if time.monotonic() >= deadline:
            self.say(f"{name}: not started, for lack of time")
            return False
        return self._finish(name, self._start("check"), name, deadline)

    def _start(self, task: str) -> "subprocess.Popen[str]":
        return subprocess.Popen(
            [sys.executable, "-m", "gpu_check.quick_worker", task, *self._options],
            cwd=ROOT,
            env=self._variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def _finish(
        self, title: str, process: "subprocess.Popen[str]", names: str, deadline: float
    ) -> bool:
        """Gives a worker its workloads, and passes on its lines until it ends or has to."""
        assert process.stdin is not None
        assert process.stdout is not None
        left = min(deadline - time.monotonic(), threading.TIMEOUT_MAX)
        alarm = threading.Timer(left, process.terminate)  # a worker then shows where it was
        alarm.start()
        try:
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(names)
            for line in process.stdout:
                self.say(line.rstrip())
            status = process.wait()
        finally:
            alarm.cancel()
        if status < 0:
            is_late = time.monotonic() >= deadline
            self.say(f"{title}: {'ran out of time' if is_late else f'ended by signal {-status}'}")
        return status == 0
