"""Protects an update of the weights from Ctrl-C, and from a direct call of the user's own optimizer."""

import signal
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from grouptune.core.errors import InputError


@contextmanager
def holding_ctrl_c() -> Iterator[None]:
    """Deliver a Ctrl-C that comes in this block only at its end."""
    if threading.current_thread() is not threading.main_thread():  # no other thread is interrupted
        yield
        return
    pressed = []
    handler = signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler or signal.SIG_DFL)
        if pressed:
            signal.raise_signal(signal.SIGINT)


class OwnOptimizerGuard:
    """Makes a user's optimizer refuse a direct `step`, for as long as this object lives.

    In 16 bits such a step would find no gradients, and on several workers it would find only one worker's.
    """

    def __init__(self, optimizer: torch.optim.Optimizer | None) -> None:
        self._is_stepping = is_stepping = threading.Event()

        def refuse(*_: object) -> None:
            if not is_stepping.is_set():
                raise InputError("this optimizer belongs to an engine. Call engine.step() in place of its own step()")

        if optimizer:
            weakref.finalize(self, optimizer.register_step_pre_hook(refuse).remove)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Let the optimizer step in this block."""
        self._is_stepping.set()
        try:
            yield
        finally:
            self._is_stepping.clear()
