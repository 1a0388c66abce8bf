"""Defer Ctrl-C and SIGTERM to the next point at which the weights are not in the middle of an update."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_received: list[int] = []  # signals belong to the process, and so does this


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number

    def __str__(self) -> str:
        return f"stopped by {signal.Signals(self.number).name}"


def check() -> None:
    """Raise Interrupted if a deferred signal has arrived. Call it often in long work that may be thrown away."""
    if _received:
        raise Interrupted(_received[0])


@contextmanager
def deferred() -> Iterator[None]:
    """Defer SIGINT and SIGTERM in this block until `check` is called. A second Ctrl-C raises at once."""
    if threading.current_thread() is not threading.main_thread():  # only that one may handle signals
        yield
        return
    previous = {number: signal.signal(number, _receive) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
        check()
    finally:
        _received.clear()
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _receive(number: int, _: FrameType | None) -> None:
    if number == signal.SIGINT and number in _received:
        raise KeyboardInterrupt
    _received.append(number)
