"""Ctrl-C and SIGTERM stop a run promptly, and never in the middle of an update or a save.

In `deferred`, a signal is raised as Interrupted at the next `check`. Code that may never reach one runs in an
`Abortable` block, where it is raised wherever the code is. If the block still goes on, another thread saves the run.
"""

import atexit
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

exit_now = os._exit  # `usercode` replaces that while user code runs

SIGNALS = (signal.SIGINT, signal.SIGTERM)
IS_POSIX = os.name == "posix"
REPEAT = 0.25  # seconds after which Interrupted is raised again, since code may catch it, or hang while it cleans up
GRACE = 1.0  # for a block that begins after the signal, such as one that closes an environment
GIVE_UP = 2.0  # for code that Interrupted does not end, and for threads that hold up the exit


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number

    def __str__(self) -> str:
        return f"stopped by {signal.Signals(self.number).name}"


class Abortable:
    """A block in which a deferred signal is raised at any point, `patience` seconds after it came. Blocks nest.

    `is_idle` says that nothing in it computes with the model, so that another thread could save that.
    """

    def __init__(self, patience: float = 0.0, is_idle: bool = True) -> None:
        self.patience, self.is_idle = patience, is_idle

    def __enter__(self) -> None:
        self._deferral = _deferral if _in_main_thread() else None
        if deferral := self._deferral:
            self.earliest = time.monotonic() + GRACE if deferral.number else 0.0
            with deferral.rescuing:
                self._outer, deferral.block = deferral.block, self

    def __exit__(self, *_: object) -> None:
        if deferral := self._deferral:
            with deferral.rescuing:
                deferral.block = self._outer


def protected() -> Abortable:
    """A block that only `check` can interrupt, even inside an abortable one."""
    return Abortable(math.inf)


@dataclass
class _Deferral:
    handlers: dict[signal.Signals, Any] = field(default_factory=dict)  # the ones to put back
    number: int = 0  # of the first signal
    arrival: float = math.inf
    has_had_ctrl_c: bool = False
    last_raised: float = -math.inf
    block: Abortable | None = None  # the innermost
    rescuing: threading.Lock = field(default_factory=threading.Lock)  # keeps the main thread in its block
    ended: threading.Event = field(default_factory=threading.Event)

    def note(self, number: int) -> None:
        if not self.number:
            self.number, self.arrival = number, time.monotonic()

    def overdue(self) -> float:
        """The seconds for which the present block should have been over. Negative if it may go on."""
        block = self.block
        return time.monotonic() - max(block.earliest, self.arrival + block.patience) if block else -math.inf

    def receive(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and self.has_had_ctrl_c:
            raise KeyboardInterrupt
        self.has_had_ctrl_c |= number == signal.SIGINT
        self.note(number)
        if self.overdue() >= 0 and time.monotonic() - self.last_raised >= REPEAT:
            self.last_raised = time.monotonic()
            raise Interrupted(self.number)

    def watch(self, wakeups: socket.socket, rescue: Callable[[], None] | None) -> None:
        """Learns of a signal from `wakeups`, because Python's handler does not run while C code holds the thread."""
        while not self.number:
            if not (received := wakeups.recv(1)):
                return
            if received[0] in SIGNALS:
                self.note(received[0])
        while not self.ended.wait(REPEAT / 2):
            with self.rescuing:
                if rescue and self.block and self.block.is_idle and self.overdue() > GIVE_UP:
                    try:
                        rescue()
                    except Exception as error:
                        print(f"error: the run could not be saved: {error}", file=sys.stderr)
                    _exit_by(self.number)
            if self.overdue() >= 0 and IS_POSIX:  # which also ends a system call
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


_deferral: _Deferral | None = None  # signals belong to the process, and so does this


def check() -> None:
    """Raise Interrupted if a deferred signal has arrived. Call it often in long work that may be thrown away."""
    if (deferral := _deferral) and deferral.number:
        raise Interrupted(deferral.number)


def is_from_signal(error: BaseException) -> bool:
    """False for a KeyboardInterrupt that code has raised by itself, where that can be told."""
    could_be_ctrl_c = _in_main_thread() and (_deferral is None or _deferral.number > 0)
    return isinstance(error, Interrupted) or (isinstance(error, KeyboardInterrupt) and could_be_ctrl_c)


@contextmanager
def deferred(rescue: Callable[[], None] | None = None) -> Iterator[None]:
    """Defer SIGINT and SIGTERM in this block. A second Ctrl-C raises at once.

    If an idle block cannot be ended, another thread calls `rescue`, and the process exits.
    """
    global _deferral
    if not _in_main_thread() or _deferral:  # only that thread may handle signals
        yield
        return
    deferral, (reader, writer) = _Deferral(), socket.socketpair()
    rescue = None if hasattr(sys, "ps1") else rescue  # a notebook's process holds the user's other work
    watcher = threading.Thread(target=deferral.watch, args=(reader, rescue), daemon=True)
    with reader, writer:
        writer.setblocking(False)
        watcher.start()
        wakeup = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        deferral.handlers = {number: signal.signal(number, deferral.receive) for number in SIGNALS}
        _deferral = deferral
        try:
            yield
            check()
        finally:
            deferral.block = None
            deferral.ended.set()
            signal.set_wakeup_fd(wakeup)
            writer.shutdown(socket.SHUT_WR)
            watcher.join()
            _stop_deferring()
            if deferral.last_raised > -math.inf and IS_POSIX:
                threading._register_atexit(_limit_wait_for_threads, deferral.number)  # type: ignore[attr-defined]


def _stop_deferring() -> None:
    global _deferral
    handlers, _deferral = _deferral.handlers if _deferral else {}, None
    for number, handler in handlers.items():
        signal.signal(number, handler or signal.SIG_DFL)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _limit_wait_for_threads(number: int) -> None:
    """Python joins the threads of a pool before it exits, and the call that was interrupted may hang in one."""
    signal.signal(signal.SIGALRM, lambda *_: _exit_by(number))
    signal.setitimer(signal.ITIMER_REAL, GIVE_UP)
    atexit.register(signal.setitimer, signal.ITIMER_REAL, 0)  # which runs once they are joined


def _exit_by(number: int) -> None:
    sys.stderr.flush()
    exit_now(128 + number)


def _after_fork_in_child() -> None:
    """A reward's pool of processes ends them with SIGTERM. They must obey, and not wake the parent's watcher."""
    if _deferral:
        signal.set_wakeup_fd(-1)
        _stop_deferring()
    _unblock()


def _block() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


_forking = threading.local()
if IS_POSIX:
    os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_after_fork_in_child)
