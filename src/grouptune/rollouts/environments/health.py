"""Distinguishes a failed episode from an outage of the environment, and waits for an outage to end."""

import logging
import time
from collections import Counter
from collections.abc import Generator, Sequence
from functools import cached_property

from grouptune.core.episodes import Answer, ToolUse
from grouptune.core.errors import Outage, first_line
from grouptune.core.redaction import warn_redacted
from grouptune.rollouts.environments.protocol import Unavailable

log = logging.getLogger(__name__)

FIRST_CONTACT_TIMEOUT = 10.0  # seconds; a server that has never answered is more likely a wrong address
LOST_BATCHES = 3  # in a row, after which steps wait instead of passing with nothing to learn from
FAILED_CALLS = 16  # of a tool that has never worked, after which its error is shown
SHORTEST_PAUSE, LONGEST_PAUSE = 0.02, 2.0
CLOSING_TIME = 10.0  # for all environments together, when training ends early


class Health:
    def __init__(self, max_outage: float, tolerate_first_failure: bool) -> None:
        """`tolerate_first_failure` is for one rank of many, which sees too few episodes to give up on a first batch."""
        self._max_outage = max_outage
        self._was_reached, self._has_worked = False, tolerate_first_failure
        self._lost_batches = 0
        self._lost_since: float | None = None
        self._waiting_since: float | None = None
        self._next_try = 0.0
        self._warned: set[str] = set()
        self._working_tools: set[str] = set()
        self._tool_failures: Counter[str] = Counter()

    def reached(self) -> None:
        """Record that an environment has answered, which ends any wait."""
        self._was_reached, self._waiting_since, self._next_try = True, None, 0.0

    def wait_to_retry(self, cause: Unavailable) -> Generator[float, None, None]:
        """Yield seconds to sleep until this episode may retry, or raise Outage once the time limit has passed.

        Episodes retry one at a time, to spare the server.
        """
        self._waiting_since = self._waiting_since or time.monotonic()
        waited = time.monotonic() - self._waiting_since
        limit = self._max_outage if self._was_reached or cause.is_full else min(self._max_outage, FIRST_CONTACT_TIMEOUT)
        if waited > limit:
            raise Outage(f"The environment has been unavailable for {waited:.0f} s: {first_line(cause)}") from cause
        if not cause.is_full:
            self.warn_once(f"Waiting for up to {limit:g} s, because the environment is unavailable: {cause}")
        while time.monotonic() < self._next_try:
            yield SHORTEST_PAUSE
        self._next_try = time.monotonic() + _retry_delay(waited)

    def accepts(self, answers: Sequence[Answer], began: float) -> bool:
        """True if the batch can be used. False, after a pause, if it should be played again."""
        failed = [a.conversation.error for a in answers if a.conversation and a.conversation.error]
        if failed:
            error = failed[0]
            self.warn_once(
                f"The environment failed with {type(error).__name__}. Such episodes are left unscored, and counted "
                "in environment/errors. The first traceback:",
                error,
            )
        self._watch_tools([use for answer in answers if answer.conversation for use in answer.conversation.tool_uses])
        if len(failed) < len(answers):
            self._has_worked, self._lost_batches, self._lost_since = True, 0, None
            return True
        cause = f"{type(error).__name__}: {first_line(error)}"
        if not self._has_worked:
            raise Outage(f"The environment failed in every episode, so nothing can be learned. {cause}") from error
        self._lost_batches, self._lost_since = self._lost_batches + 1, self._lost_since or began
        if (waited := time.monotonic() - self._lost_since) > self._max_outage:
            raise Outage(f"The environment has failed in every episode for {waited:.0f} s. {cause}") from error
        if self._lost_batches >= LOST_BATCHES:
            self.warn_once(f"Every episode fails, so training waits for up to {self._max_outage:g} s.")
            time.sleep(_retry_delay(waited))
        return self._lost_batches < LOST_BATCHES

    def _watch_tools(self, uses: Sequence[ToolUse]) -> None:
        """Show the error of a tool that has failed often and never worked. Otherwise only the policy would read it."""
        for use in uses:
            if not use.error:
                self._working_tools.add(use.tool)
            elif use.tool and use.tool not in self._working_tools:
                self._tool_failures[use.tool] += 1
                if self._tool_failures[use.tool] == FAILED_CALLS:
                    self.warn_once(f"The tool {use.tool} failed in all of its first {FAILED_CALLS} calls: {use.error}")

    def closing_time(self) -> float:
        return max(0.1, self._closing_deadline - time.monotonic())

    @cached_property
    def _closing_deadline(self) -> float:
        return time.monotonic() + CLOSING_TIME

    def warn_once(self, text: str, error: BaseException | None = None) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warn_redacted(log, text, error)


def _retry_delay(waited: float) -> float:
    return min(max(SHORTEST_PAUSE, waited / 4), LONGEST_PAUSE)
