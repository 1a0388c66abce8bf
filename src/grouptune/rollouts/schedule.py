"""Let many episodes advance at their own pace, and feed their turns to the sampler."""

import math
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
TIMED_REPLIES = 1000  # the latest, from which the usual time of a reply is taken
USUAL_QUANTILE = 0.8  # not the median, because making, resetting and closing an environment are often instant
USUAL_MARGIN = 1.5  # a reply that takes this many times the usual is taken to be a slow one
GATHERING = 0.03  # seconds after an agent's call for which an idle sampler waits for the next agent's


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
        self._last_call = self._last_work = 0.0
        self._uncounted = set[Script]()
        self._called_at: dict[Script, float] = {}  # of the scripts that wait for users' code
        self._reply_seconds = deque[float](maxlen=TIMED_REPLIES)  # the calls' own threads add to this
        self._is_ending = False
        self._fed_at: float | None = None  # if the sampler got new turns when it last asked
        self._longest_pass = 0.0  # the most seconds that it took to ask again after that, in its latest call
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
        self._is_ending, self._fed_at, self._longest_pass, self.idle_seconds = False, None, 0.0, 0.0

    def end_call(self) -> None:
        """Let the sampler finish the turns that it has, and keep later ones for its next call.

        If it has had none, it still gets those that are ready, so that their tools can run in the meantime. It also
        gets those that come soon, where that saves time.
        """
        self._is_ending = True

    def give(self, completion: Completion) -> None:
        self._sampling.pop(completion)(completion)

    def take(self, patience: float) -> tuple[list[Completion], list[Completion]]:
        if self._fed_at is not None:
            self._longest_pass = max(self._longest_pass, time.monotonic() - self._fed_at)
        self._wait(patience)
        released, self._released, self._fed_at = self._released, [], None
        if self._is_ending and self._longest_pass and not self._grace():
            return [], released
        new, self._new = self._new, []
        self._fed_at = time.monotonic() if new else None
        return new, released

    def close(self) -> None:
        """End the episodes that are still open, as after an interrupt."""
        with ExitStack() as scripts:
            for script in self._open:
                scripts.callback(script.close)

    def _wait(self, patience: float) -> None:
        """Let the episodes advance until there are turns for the sampler, or until none are worth waiting for."""
        while True:
            interrupts.check()
            self._advance()
            now = time.monotonic()
            if not self._open:
                return
            wake = min([*self._sleeping.values(), *(call.deadline for call in self._calling.values())], default=now)
            if self._sampling:
                # Wait briefly for a quick reply, or its episode would fall one forward pass behind its group.
                # Agents share the GIL, so their calls come one by one. Decoding meanwhile would slow both down.
                gathering = GATHERING * (len(self._new) == len(self._sampling))
                due = max(self._last_call + patience, self._last_work + gathering)
                wake = min(wake, due) if self._called_at else now
            elif self._is_ending:
                latest = max(self._called_at.values(), default=-math.inf)
                wake = min(wake, latest + max(patience, self._grace()))
            if wake <= now and (self._sampling or self._is_ending):
                return
            wake = min(wake, now + MAX_SLEEP)
            if self._calling:
                wait([call.future for call in self._calling.values()], wake - now, FIRST_COMPLETED)
            else:
                time.sleep(max(0.0, wake - now))
            self.idle_seconds += 0.0 if self._sampling else time.monotonic() - now

    def _grace(self) -> float:
        """Return for how many seconds a reply is still waited for when the sampler's call is to end, which may be 0.

        The next call must read every open episode's history again, which costs about as much as this call's longest
        pass. If replies are usually quicker than that, it is cheaper to let the quick episodes finish.
        """
        replies = sorted(self._reply_seconds)
        usual = USUAL_MARGIN * replies[int(USUAL_QUANTILE * len(replies))] if replies else math.inf
        return usual if usual < self._longest_pass else 0.0

    def _advance(self) -> None:
        now = time.monotonic()
        for script, call in list(self._calling.items()):
            if call.future.done() or now >= call.deadline:
                del self._calling[script]
                self._called_at.pop(script, None)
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
                self._last_work = time.monotonic() if wanted.new else self._last_work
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
            self._calling[script] = wanted
            if wanted.deadline < math.inf:  # without one, the script waits for its own work to end
                self._called_at[script] = self._last_call = start = time.monotonic()
                wanted.future.add_done_callback(lambda _: self._reply_seconds.append(time.monotonic() - start))
        else:
            self._sleeping[script] = time.monotonic() + wanted
