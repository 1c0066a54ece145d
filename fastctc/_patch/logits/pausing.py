"""Stops fusing a head whose logits are needed anyway, since it would compute them twice."""

import threading

from fastctc._patch.swap.usage import users_line

STEPS = 3  # in a row; a metric that is logged now and then costs less than the memory saved


class Pause:
    """One head's recent steps. A step ends at the first loss after a backward pass, so that it
    includes what is read after that pass. Threads that share the head share its steps."""

    def __init__(self) -> None:
        self.expects_argmax = False  # whether that has been asked for after a loss
        self._lock = threading.Lock()
        self._streak = 0
        self._use: str | None = None  # the first in this step that needed the logits after a loss
        self._had_backward = False
        self._reason: str | None = None

    def note_use(self, use: str) -> None:
        with self._lock:
            self._use = self._use or f"{use}{users_line()}"

    def note_backward(self) -> None:
        with self._lock:
            self._had_backward = True

    def reason(self) -> str | None:
        """Why the loss that comes now should not be fused."""
        with self._lock:
            if self._had_backward:
                self._end_step()
            return self._reason

    def _end_step(self) -> None:
        self._streak = self._streak + 1 if self._use else 0
        self._reason = None
        if self._streak >= STEPS:
            self._reason = (
                f"in each of the last {STEPS} steps, its logits were needed after its loss, so "
                f"fusing would compute them twice: they were {self._use}"
            )
        self._use = None
        self._had_backward = False
