"""Run user code in threads and on an event loop, with time limits.

Python cannot end a thread, so a call that hangs is left behind. All threads here are daemons for that reason: those
of a ThreadPoolExecutor would be joined at exit.
"""

import asyncio
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, as_completed, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from queue import SimpleQueue
from statistics import median
from timeit import repeat
from typing import Any, TypeVar

from grouptune.core.errors import Outage
from grouptune.usercode.calling import Aborted, contained

T = TypeVar("T")
R = TypeVar("R")

RUNAWAY_SECONDS = 30.0  # past its deadline, a call that still computes is taken to loop for ever


class CallTimeout(TimeoutError):
    """A call reached the recipe's time limit, as opposed to raising a TimeoutError of its own."""


@dataclass(frozen=True)
class TimeLimit:
    """The seconds that one call may take, and the recipe key that sets them."""

    seconds: float
    key: str

    def error(self) -> CallTimeout:
        return CallTimeout(f"no reply within {self.seconds:g} s ({self.key})")


@dataclass(frozen=True)
class Call:
    """A call of user code that has been started, and the time by which it must end."""

    future: Future[Any]
    deadline: float  # on the monotonic clock
    limit: TimeLimit

    def result(self) -> Any:
        """Wait for the call and return its result. Raise its exception, or CallTimeout at the deadline."""
        if not wait([self.future], max(0.0, self.deadline - time.monotonic())).done:
            raise self.abandon()
        return self.future.result()

    def abandon(self) -> CallTimeout:
        """Leave a call that has timed out running in its thread, and return the error to report for it."""
        _abandoned.add(self)
        self.future.add_done_callback(lambda _: _abandoned.discard(self))
        return self.limit.error()


_abandoned: set[Call] = set()
_loop_lock = threading.Lock()


def refuse_runaway_calls() -> None:
    """Raise Outage if a call that timed out long ago still loops in Python, which would slow training to a crawl."""
    overdue = [call for call in list(_abandoned) if time.monotonic() > call.deadline + RUNAWAY_SECONDS]
    # While another thread spins, even a short sleep takes a whole switch interval to get the GIL back.
    if overdue and median(repeat(partial(time.sleep, 0.001), number=1, repeat=20)) > sys.getswitchinterval():
        raise Outage(
            f"A call that ran out of time ({overdue[0].limit.key}) is still looping, and Python cannot end it. "
            "Run code that may never end, such as a model's, in a subprocess or with the reward `tests`."
        )


class Caller:
    """Runs plain or async calls on one thread, because objects such as SQLite connections are bound to a thread.

    With `threaded` false, plain functions run in the calling thread, and only coroutines have the time limit.
    """

    def __init__(self, limit: TimeLimit, threaded: bool = True) -> None:
        self._limit, self._threaded = limit, threaded
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._latest: Future[Any] | None = None

    def start(self, function: Callable[[], Any]) -> Call:
        """Start a call without waiting for its result."""
        if self._latest is None or not self._latest.done():  # the thread of a call that hangs is replaced
            self.close()
            self._jobs = SimpleQueue()
            in_background(partial(_serve, self._jobs))
        if not self._threaded:
            _settle(direct := Future[Any](), partial(contained, function))
            function = direct.result
        self._latest = Future()
        self._jobs.put(partial(_settle, self._latest, partial(contained, lambda: finished(function(), self._limit))))
        return Call(self._latest, time.monotonic() + self._limit.seconds, self._limit)

    def close(self) -> None:
        """Let the thread end once its last call has returned."""
        self._jobs.put(None)


def in_background(work: Callable[[], R]) -> Future[R]:
    """Start `work` in a new thread, which uses the same GPU as the calling thread, and return its future."""
    future, torch = Future[R](), sys.modules.get("torch")
    device = torch.cuda.current_device() if torch and torch.cuda.is_initialized() else None

    def run() -> R:
        if torch and device is not None:  # a new thread would use GPU 0
            torch.cuda.set_device(device)
        return work()

    threading.Thread(target=_settle, args=(future, run, BaseException), daemon=True).start()
    return future


def map_concurrently(function: Callable[[T], R], items: Sequence[T], concurrency: int) -> list[R]:
    """Apply `function` to the items in several threads, and return the results in order. An error stops new calls."""
    if concurrency == 1:
        return list(map(function, items))
    waiting, results, stopped = iter(range(len(items))), dict[int, R](), threading.Event()

    def work() -> None:
        while not stopped.is_set() and (index := next(waiting, None)) is not None:
            results[index] = function(items[index])

    try:
        for future in as_completed([in_background(work) for _ in items[:concurrency]]):
            future.result()
    finally:
        stopped.set()
    return [results[index] for index in range(len(items))]


def finished(result: Any, limit: TimeLimit | None = None) -> Any:
    """Return a function's result, after awaiting it if the function was async. At `limit` it is cancelled."""
    if not isinstance(result, Awaitable):
        return result
    with _loop_lock:  # or threads that come here together would each make a loop
        future = asyncio.run_coroutine_threadsafe(_awaited(result, limit), _event_loop())
    try:
        return future.result()
    finally:
        future.cancel()  # after an interrupt


async def _awaited(result: Awaitable[Any], limit: TimeLimit | None) -> Any:
    try:
        async with asyncio.timeout(limit.seconds if limit else None) as timeout:
            return await result
    except TimeoutError:
        if limit and timeout.expired():
            raise limit.error() from None
        raise
    except (SystemExit, KeyboardInterrupt) as error:  # asyncio would not pass these to the waiting thread
        raise Aborted(f"it raised {error!r}") from error


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Return the event loop that all users' coroutines share.

    It has its own thread, because a notebook already runs a loop. It is never closed, because clients bind to it.
    """
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # from a task that a coroutine started, which gets it too
                loop.run_forever()

    in_background(run)
    return loop


def _serve(jobs: SimpleQueue[Callable[[], None] | None]) -> None:
    while job := jobs.get():
        job()


def _settle(future: Future[R], work: Callable[[], R], caught: type[BaseException] = Exception) -> None:
    """Run `work`, and store its result or its exception in `future`."""
    try:
        result = work()
    except caught as error:
        future.set_exception(error)
    else:
        future.set_result(result)
