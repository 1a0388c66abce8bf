"""Let many episodes advance at their own pace, and feed their turns to the sampler."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from grouptune.core import interrupts
from grouptune.engine.sampling.completions import Completion, Request
from grouptune.usercode.threads import Call

MAX_SLEEP = 0.5  # seconds, after which an interrupt is noticed


@dataclass(frozen=True)
class Work:
    """Hands the sampler completions without waiting for them, for an episode that may have several under way."""

    new: Sequence[Completion]
    released: Sequence[Completion]  # finished ones that no later completion will continue
    on_end: Callable[[Completion], None]  # is called with each new one when it has ended


# An episode as a generator. It yields work, or what it waits for: a turn of the policy, a call, or seconds of rest.
Script = Generator[Request | Work | Call | float, Any, None]


class Schedule:
    """Feeds the sampler with the turns of many episodes. They advance in the sampler's thread, so need no locks.

    At most `most_open` scripts run at a time. A call of the sampler may end before they do. They then stand still until
    the next, while their calls of users' code go on.
    """

    def __init__(self, most_open: int) -> None:
        self._unopened, self._most_open = deque[Script](), most_open
        self._open: dict[Script, Completion | None] = {}  # with the latest turn
        self._sampling: dict[Completion, Callable[[Completion], None]] = {}  # with what to call at its end
        self._calling: dict[Script, Call] = {}
        self._sleeping: dict[Script, float] = {}
        self._new: list[Completion] = []
        self._released: list[Completion] = []
        self._last_call = 0.0
        self._uncounted = set[Script]()
        self._is_ending = self._has_fed = False
        self.idle_seconds = 0.0  # for which the sampler had no turn to write, in its latest call

    def add(self, scripts: Iterable[Script], are_single_turns: bool = False) -> None:
        """Queue episodes behind those that have not been opened yet.

        Single turns hold nothing while they wait. So they start at once, and the sampler can put together those that
        share most.
        """
        for script in scripts:
            if are_single_turns:
                self._open[script] = None
                self._uncounted.add(script)
                self._resume(script)
            else:
                self._unopened.append(script)

    def begin_call(self) -> None:
        """Prepare for a call of the sampler, which lasts until all scripts have ended, or until `end_call`."""
        self._is_ending, self._has_fed, self.idle_seconds = False, False, 0.0

    def end_call(self) -> None:
        """Let the sampler finish the turns that it has, and keep later ones for its next call.

        If it has had none, it still gets those that are ready, so that their tools can run in the meantime.
        """
        self._is_ending = True

    def give(self, completion: Completion) -> None:
        self._sampling.pop(completion)(completion)

    def take(self, patience: float) -> tuple[list[Completion], list[Completion]]:
        while True:
            interrupts.check()
            self._advance()
            now = time.monotonic()
            if self._is_ending and self._has_fed:
                released, self._released = self._released, []
                return [], released
            if not self._open:
                break
            wake = min([*self._sleeping.values(), *(call.deadline for call in self._calling.values())], default=now)
            if self._sampling or self._is_ending:
                # Wait briefly for a quick reply, or its episode would fall one forward pass behind its group.
                wake = min(wake, self._last_call + patience) if self._calling else now
                if wake <= now:
                    break
            wake = min(wake, now + MAX_SLEEP)
            if self._calling:
                wait([call.future for call in self._calling.values()], wake - now, FIRST_COMPLETED)
            else:
                time.sleep(max(0.0, wake - now))
            self.idle_seconds += 0.0 if self._sampling else time.monotonic() - now
        self._has_fed |= bool(self._new)
        work, self._new, self._released = (self._new, self._released), [], []
        return work

    def close(self) -> None:
        """End the episodes that are still open, as after an interrupt."""
        with ExitStack() as scripts:
            for script in self._open:
                scripts.callback(script.close)

    def _advance(self) -> None:
        now = time.monotonic()
        for script, call in list(self._calling.items()):
            if call.future.done() or now >= call.deadline:
                del self._calling[script]
                error = call.future.exception() if call.future.done() else call.abandon()
                self._resume(script, None if error else call.future.result(), error)
        for script in [script for script, until in self._sleeping.items() if now >= until]:
            del self._sleeping[script]
            self._resume(script)
        while self._unopened and len(self._open) - len(self._uncounted) < self._most_open:
            self._open[script := self._unopened.popleft()] = None
            self._resume(script)

    def _resume(self, script: Script, value: Any = None, error: BaseException | None = None) -> None:
        try:
            wanted = script.throw(error) if error else script.send(value)
            while isinstance(wanted, Work):
                self._sampling |= dict.fromkeys(wanted.new, wanted.on_end)
                self._new += wanted.new
                self._released += wanted.released
                wanted = next(script)
        except StopIteration:
            self._uncounted.discard(script)
            self._released += filter(None, [self._open.pop(script)])
            return
        if isinstance(wanted, Request):
            self._released += filter(None, [self._open[script]])
            completion = self._open[script] = Completion(wanted)
            self._sampling[completion] = lambda ended: self._resume(script, ended.episode())
            self._new.append(completion)
        elif isinstance(wanted, Call):
            self._calling[script], self._last_call = wanted, time.monotonic()
        else:
            self._sleeping[script] = time.monotonic() + wanted
