"""Let many episodes advance at their own pace, and feed their turns to the sampler."""

import time
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import ExitStack
from typing import Any

from grouptune.core import interrupts
from grouptune.engine.sampling.completions import Completion, Request
from grouptune.usercode.threads import Call

MAX_SLEEP = 0.5  # seconds, after which an interrupt is noticed

# An episode as a generator. It yields what it waits for: a turn of the policy, a call, or seconds of rest.
Script = Generator[Request | Call | float, Any, None]


class Schedule:
    """Feeds the sampler with the turns of many episodes. They advance in the sampler's thread, so need no locks.

    At most `most_open` of `scripts` run at a time. Those in `at_once` are single turns, which hold nothing while they
    wait. They all start at once, so that the sampler can put together those that share most.
    """

    def __init__(self, scripts: Iterable[Script], most_open: int, at_once: Iterable[Script] = ()) -> None:
        self._unopened, self._most_open = deque(scripts), most_open
        self._open: dict[Script, Completion | None] = {}  # with the latest turn
        self._sampling: dict[Completion, Script] = {}
        self._calling: dict[Script, Call] = {}
        self._sleeping: dict[Script, float] = {}
        self._new: list[Completion] = []
        self._released: list[Completion] = []
        self._last_call = 0.0
        self._uncounted = set[Script]()
        for script in at_once:
            self._open[script] = None
            self._uncounted.add(script)
            self._resume(script)

    def give(self, completion: Completion) -> None:
        self._resume(self._sampling.pop(completion), completion.episode())

    def take(self, patience: float) -> tuple[list[Completion], list[Completion]]:
        while True:
            interrupts.check()
            self._advance()
            now = time.monotonic()
            if not self._open:
                break
            wake = min([*self._sleeping.values(), *(call.deadline for call in self._calling.values())], default=now)
            if self._sampling:
                # Wait briefly for a quick reply, or its episode would fall one forward pass behind its group.
                wake = min(wake, self._last_call + patience) if self._calling else now
                if wake <= now:
                    break
            wake = min(wake, now + MAX_SLEEP)
            if self._calling:
                wait([call.future for call in self._calling.values()], wake - now, FIRST_COMPLETED)
            else:
                time.sleep(max(0.0, wake - now))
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
        except StopIteration:
            self._uncounted.discard(script)
            self._released += filter(None, [self._open.pop(script)])
            return
        if isinstance(wanted, Request):
            self._released += filter(None, [self._open[script]])
            completion = self._open[script] = Completion(wanted)
            self._sampling[completion] = script
            self._new.append(completion)
        elif isinstance(wanted, Call):
            self._calling[script], self._last_call = wanted, time.monotonic()
        else:
            self._sleeping[script] = time.monotonic() + wanted
