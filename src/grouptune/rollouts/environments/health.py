"""Tell a failed episode from an outage of the whole environment, and wait for an outage to end."""

import time
from collections import Counter
from collections.abc import Generator, Sequence
from functools import cached_property

from grouptune.core.episodes import Answer, ToolUse
from grouptune.rollouts.environments.protocol import Unavailable
from grouptune.usercode.outages import SHORTEST_PAUSE, OutageWatch

FIRST_CONTACT_TIMEOUT = 10.0  # seconds; a server that has never answered is more likely a wrong address
FAILED_CALLS = 16  # of a tool that has never worked, after which its error is shown
CLOSING_TIME = 10.0  # for all environments together, when training ends early


class Health:
    """Watch a task's environment, tools or agent, report their first errors, and pace the retries while they are down.

    `table` is the recipe's table that names them.
    """

    def __init__(self, table: str, max_outage: float, tolerate_first_failure: bool) -> None:
        self._table = table
        self._batches = OutageWatch(f"The {table}", "episode", max_outage, tolerate_first_failure)
        self._connections = OutageWatch(f"The {table}", "connection", max_outage)
        self.warn_once = self._batches.warn_once
        self._next_try = 0.0
        self._working_tools: set[str] = set()
        self._tool_failures: Counter[str] = Counter()

    def reached(self) -> None:
        """Record that an environment has answered, which ends any wait for its server."""
        self._connections.worked()
        self._next_try = 0.0

    def begin_batch(self) -> None:
        """Record that sampling begins. An episode that is still queueing for its server could not retry meanwhile."""
        self._connections.restart_wait()

    def wait_to_retry(self, cause: Unavailable) -> Generator[float, None, None]:
        """Yield seconds to sleep until this episode may connect again. Episodes take turns, to spare the server."""
        watch = self._connections
        limit = None if watch.has_worked or cause.is_full else min(watch.max_outage, FIRST_CONTACT_TIMEOUT)
        pause = watch.next_pause(cause, limit, quietly=cause.is_full)
        while time.monotonic() < self._next_try:
            yield SHORTEST_PAUSE
        self._next_try = time.monotonic() + pause

    def accepts(self, answers: Sequence[Answer]) -> bool:
        """Return True if a batch of episodes can be used, or False, after a pause, if it should be played again."""
        conversations = [answer.conversation for answer in answers if answer.conversation]
        self._watch_tools([use for conversation in conversations for use in conversation.tool_uses])
        if errors := [answer.fault for answer in answers if answer.fault]:
            self.warn_once(
                f"The {self._table} failed with {type(errors[0]).__name__}. Such episodes are counted in "
                f"environment/errors, and scored as {self._table}.on_failure says. The first traceback:",
                errors[0],
            )
        if len(errors) == len(answers):
            return self._batches.accepts_lost_batch(errors[0])
        self._batches.worked()
        return True

    def closing_time(self) -> float:
        """Return the seconds for which an environment may still take to close, once training is ending early."""
        return max(0.1, self._closing_deadline - time.monotonic())

    @cached_property
    def _closing_deadline(self) -> float:
        return time.monotonic() + CLOSING_TIME

    def _watch_tools(self, uses: Sequence[ToolUse]) -> None:
        """Show the error of a tool that has failed often and never worked. Otherwise only the policy would read it."""
        for use in uses:
            if not use.error:
                self._working_tools.add(use.tool)
            elif use.tool and use.tool not in self._working_tools:
                self._tool_failures[use.tool] += 1
                if self._tool_failures[use.tool] == FAILED_CALLS:
                    self.warn_once(f"The tool {use.tool} failed in all of its first {FAILED_CALLS} calls: {use.error}")
