"""Threads for rewards. They are daemons, because Python joins a pool's threads at exit, and a call may never return."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, as_completed, wait
from functools import partial
from typing import TypeVar

from grouptune.usercode.calling import contained

T = TypeVar("T")
R = TypeVar("R")


class CallTimeout(TimeoutError):
    """A reward's call took longer than the recipe allows."""


def in_background(work: Callable[[], R]) -> Future[R]:
    return _start(work)[0]


def within(seconds: float, work: Callable[[], R]) -> R:
    """The result of user code, which runs in another thread. Raises CallTimeout if it does not come in time."""
    future, thread = _start(partial(contained, work))  # also once it has been left behind
    if not wait([future], seconds).done:
        # This takes effect at the thread's next line of Python. An endless loop would slow the rest of the run.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
        raise CallTimeout(f"no result within {seconds:g} s (rewards.timeout)")
    return future.result()


def map_concurrently(function: Callable[[T], R], items: Sequence[T], concurrency: int) -> list[R]:
    """`function` of each item, in order. After an error or an interrupt, no further call is begun."""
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


def _start(work: Callable[[], R]) -> tuple[Future[R], threading.Thread]:
    future = Future[R]()

    def run() -> None:
        try:
            result = work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)

    (thread := threading.Thread(target=run, daemon=True)).start()
    return future, thread
