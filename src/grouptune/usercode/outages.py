"""Decide what happens when a reward or an environment fails on everything: wait for it, then stop the run."""

import logging
import time

from grouptune.core.errors import Outage, first_line
from grouptune.core.redaction import warn_redacted

log = logging.getLogger(__name__)

LOST_BATCHES = 2  # in a row are tolerated, since their rows or answers may be at fault
SHORTEST_PAUSE, LONGEST_PAUSE = 0.02, 2.0  # seconds


class OutageWatch:
    """Track the failures of one reward or environment, and decide whether to go on, to wait or to stop the run.

    `subject` names it in messages, and `unit` is what it works on, such as "answer". Code that has never worked is
    taken to have a bug, and is not waited for. One worker of many sees too few answers to tell, so it begins with
    `has_worked` set.
    """

    def __init__(self, subject: str, unit: str, max_outage: float, has_worked: bool = False) -> None:
        self.max_outage, self.has_worked = max_outage, has_worked
        self._subject, self._unit = subject, unit
        self._lost_batches = 0
        self._waiting_since: float | None = None
        self._warned: set[str] = set()

    def worked(self) -> None:
        """Record a success, which ends any outage."""
        self.has_worked, self._lost_batches, self._waiting_since = True, 0, None

    def restart_wait(self) -> None:
        """Count any outage from its next failure, because the time until now was not spent on waiting for it."""
        self._waiting_since = None

    def accepts_lost_batch(self, error: BaseException) -> bool:
        """Return True if the run may go on after a whole batch failed. Otherwise pause, and return False for a retry.

        Raise Outage if the code has never worked, or has been failing for too long.
        """
        if not self.has_worked:
            problem = f"{self._subject} failed on every {self._unit}, so nothing can be learned"
            raise Outage(f"{problem}. {_describe(error)}") from error
        self._lost_batches += 1
        if self._lost_batches <= LOST_BATCHES:
            self._waiting_since = None
            return True
        time.sleep(self.next_pause(error))
        return False

    def next_pause(self, error: BaseException, max_outage: float | None = None, quietly: bool = False) -> float:
        """Return the seconds to wait before the next try. Raise Outage if the outage has lasted too long."""
        limit = self.max_outage if max_outage is None else max_outage
        self._waiting_since = self._waiting_since or time.monotonic()
        problem = f"{self._subject} now fails on every {self._unit}"
        if (waited := time.monotonic() - self._waiting_since) >= limit:
            raise Outage(f"{problem}, and did not recover in {waited:.0f} s. {_describe(error)}") from error
        if not quietly:
            self.warn_once(f"{problem}, so the run waits for up to {limit:g} s. {_describe(error)}", key="waiting")
        return min(max(SHORTEST_PAUSE, waited / 3), LONGEST_PAUSE)

    def warn_once(self, text: str, error: BaseException | None = None, key: str = "") -> None:
        """Log a warning with the traceback of `error`, unless one with the same key or text was logged before."""
        if (key or text) not in self._warned:
            self._warned.add(key or text)
            warn_redacted(log, text, error)


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error):.1000}"
