"""Keeps a sampler at work on a dispatcher's calls, whatever one of them does to it."""

import logging
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import replace

from grouptune.core import interrupts
from grouptune.engine.sampling.completions import Completion, StopRules
from grouptune.engine.sampling.draws import Distribution
from grouptune.engine.sampling.protocol import Sampler, sample
from grouptune.server.dispatcher import Dispatcher, Exchange
from grouptune.server.errors import ApiError

log = logging.getLogger(__name__)

MAX_SLEEP = 0.5  # seconds, after which an interrupt is noticed


def answer_calls(
    sampler: Sampler,
    dispatcher: Dispatcher,
    rules: StopRules,
    batch_size: int,
    is_open: Callable[[], bool] = lambda: True,
) -> None:
    """Answer calls for as long as `is_open` says so. A prompt on which the model fails costs only its own call."""

    def fails_alone(exchange: Exchange) -> bool:
        if (first := exchange.completions[0]).answer:  # its prompt has been read
            return False
        try:
            sample(sampler, [replace(first.request, max_tokens=1)], Distribution(), rules, 1)
        except Exception:
            return True
        return False

    while True:
        try:
            sampler.generate(_Feed(dispatcher, is_open), Distribution(), rules, batch_size)
            return
        except Exception as error:
            log.exception("Sampling failed.")
            failure = ApiError.internal(error)
        # Not in the handler, whose traceback holds the failed pass's tensors. With no culprit, all would fail again.
        dispatcher.start_over([*filter(fails_alone, dispatcher.under_way)] or dispatcher.under_way, failure)


class _Feed:
    """Gives a sampler the dispatcher's completions, and waits for a call when there are none."""

    def __init__(self, dispatcher: Dispatcher, is_open: Callable[[], bool]) -> None:
        self._dispatcher, self._is_open = dispatcher, is_open

    def take(self, patience: float) -> tuple[list[Completion], list[Completion]]:
        new, released = self._dispatcher.take()
        while not self._dispatcher.is_busy and self._is_open():
            interrupts.check()
            wait([self._dispatcher.news], MAX_SLEEP)
            new, more = self._dispatcher.take()
            released += more
        return new, released

    def give(self, completion: Completion) -> None:
        self._dispatcher.give(completion)
