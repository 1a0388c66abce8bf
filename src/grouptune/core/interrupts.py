"""Makes Ctrl-C and SIGTERM stop a run promptly, and never in the middle of an update or a save.

Inside `deferred`, a signal is only noted, and the next `check` raises it. Users' code has no `check`, so it runs in an
`interruptible` block, where the signal is raised at once. C code ignores that, and so does a bare `except`. If such a
block goes on, a watchdog thread saves the run and ends the process.
"""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM)
GIVE_UP = 3.0  # seconds that users' code may go on for after a signal


class Interrupted(KeyboardInterrupt):
    """Raised for Ctrl-C or SIGTERM at a point where the run can still be saved."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number

    def __str__(self) -> str:
        return f"stopped by {signal.Signals(self.number).name}"


@dataclass
class _Deferral:
    """Holds the signal that a run has received, and whether the main thread may be interrupted now."""

    is_only_worker: bool
    earlier_handlers: dict[signal.Signals, Any] = field(default_factory=dict)
    number: int = 0  # of the first signal
    has_had_ctrl_c: bool = False
    interruptible_since: float | None = None
    saving: threading.Lock = field(default_factory=threading.Lock)  # held while the watchdog saves
    ended: threading.Event = field(default_factory=threading.Event)

    def handle(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and self.has_had_ctrl_c:
            raise KeyboardInterrupt
        self.has_had_ctrl_c |= number == signal.SIGINT
        self.number = self.number or number
        if self.interruptible_since is not None:
            raise Interrupted(self.number)

    def watch(self, wakeups: socket.socket, save: Callable[[], None]) -> None:
        """Wait for a signal, and then save the run and end the process if the main thread stays in users' code."""
        # `handle` does not run while the main thread is in C code, but the signal's number is written to this socket.
        number = next((sent[0] for sent in iter(lambda: wakeups.recv(1), b"") if sent[0] in SIGNALS), 0)
        while number and not self.ended.wait(GIVE_UP):
            with self.saving:
                if self.interruptible_since is not None and time.monotonic() - self.interruptible_since >= GIVE_UP:
                    try:
                        save()
                    except Exception as error:
                        print(f"error: the run could not be saved: {error}", file=sys.stderr, flush=True)
                    os._exit(128 + number)


_deferral: _Deferral | None = None  # signals belong to the process, and so does this


@contextmanager
def deferred(save: Callable[[], None], is_only_worker: bool = True) -> Iterator[None]:
    """Hold back SIGINT and SIGTERM in this block until it is safe to raise them. A second Ctrl-C raises at once.

    The watchdog calls `save` before it ends the process. There is none in a notebook, whose process holds the user's
    other work, or on several workers, which can only save together.
    """
    global _deferral
    if not _in_main_thread() or _deferral:  # only that thread may handle signals
        yield
        return
    deferral = _Deferral(is_only_worker)
    with _watchdog(deferral, save) if is_only_worker and not hasattr(sys, "ps1") else nullcontext():
        deferral.earlier_handlers = {number: signal.signal(number, deferral.handle) for number in SIGNALS}
        _deferral = deferral
        try:
            yield
            check()
        finally:
            _stop_deferring()


def check() -> None:
    """Raise Interrupted if a signal is being held back. Call it often in long work that may be thrown away."""
    if (deferral := _deferral) and deferral.number:
        raise Interrupted(deferral.number)


def interruptible(on_any_worker: bool = False) -> AbstractContextManager[None]:
    """Mark a block of users' code, in which a signal raises Interrupted at once.

    With several workers it has no effect, unless `on_any_worker` says that the others will learn of the exception.
    """
    return _block(time.monotonic()) if _deferral and (_deferral.is_only_worker or on_any_worker) else nullcontext()


def protected() -> AbstractContextManager[None]:
    """Mark a block that a signal must not cut short, even inside users' code. Only `check` raises in it."""
    return _block(None)


def is_from_signal(error: BaseException) -> bool:
    """Return whether an exception comes from a real Ctrl-C or SIGTERM, and not from code that raised it itself."""
    could_be_ctrl_c = _in_main_thread() and (_deferral is None or _deferral.number > 0)
    return isinstance(error, Interrupted) or (isinstance(error, KeyboardInterrupt) and could_be_ctrl_c)


@contextmanager
def _block(interruptible_since: float | None) -> Iterator[None]:
    if not (deferral := _deferral) or not _in_main_thread():
        yield
        return
    outer = deferral.interruptible_since
    try:
        with deferral.saving:
            deferral.interruptible_since = interruptible_since
        yield
    finally:
        with deferral.saving:
            deferral.interruptible_since = outer


@contextmanager
def _watchdog(deferral: _Deferral, save: Callable[[], None]) -> Iterator[None]:
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    (thread := threading.Thread(target=deferral.watch, args=(reader, save), daemon=True)).start()
    earlier = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    with reader, writer:
        try:
            yield
        finally:
            signal.set_wakeup_fd(earlier)
            deferral.ended.set()
            writer.shutdown(socket.SHUT_WR)
            thread.join()


def _stop_deferring() -> None:
    global _deferral
    handlers, _deferral = _deferral.earlier_handlers if _deferral else {}, None
    for number, handler in handlers.items():
        signal.signal(number, handler or signal.SIG_DFL)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    """Give a forked process the usual handlers, because a reward's process pool ends its workers with SIGTERM."""
    if _deferral:
        signal.set_wakeup_fd(-1)
        _stop_deferring()
    _after_fork()


_forking = threading.local()
if os.name == "posix":
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
