"""Run calls to user code in threads, concurrently with the decode loop."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from grouptune.usercode.calling import finished


@dataclass(frozen=True)
class Call:
    future: Future[Any]
    deadline: float  # on the monotonic clock


class Caller:
    """Runs all of one episode's calls on one thread, because objects such as SQLite connections are thread-bound.

    A thread pool would not do: Python joins a pool's threads at exit, and a call may never return.
    """

    def __init__(self, timeout: float, threaded: bool) -> None:
        self._timeout, self._threaded = timeout, threaded
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._latest: Future[Any] | None = None

    def call(self, function: Callable[[], Any]) -> Call:
        if self._latest is None or not self._latest.done():  # a thread that hangs is left behind
            self.end()
            self._jobs = SimpleQueue()
            threading.Thread(target=self._serve, args=(self._jobs,), daemon=True).start()
        future = self._latest = Future()
        if self._threaded:
            self._jobs.put((function, future))
        else:
            try:
                result = function()
            except Exception as error:
                future.set_exception(error)
            else:
                self._jobs.put((lambda: result, future))  # it may be a coroutine
        return Call(future, time.monotonic() + self._timeout)

    def end(self) -> None:
        self._jobs.put(None)

    def _serve(self, jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]) -> None:
        while job := jobs.get():
            function, future = job
            try:
                future.set_result(finished(function(), self._timeout))
            except Exception as error:
                future.set_exception(error)
            except BaseException as error:  # such as sys.exit() in code that the policy wrote
                future.set_exception(RuntimeError(f"it raised {error!r}"))
