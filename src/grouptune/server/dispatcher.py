"""Carries calls from the server's thread to the sampler's, and their answers back."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

from grouptune.core.errors import InputError
from grouptune.engine.sampling.completions import Completion, Request
from grouptune.server.answers import AnswerReader, Choice
from grouptune.server.calls import ChatCall
from grouptune.server.errors import CONTEXT_LENGTH_EXCEEDED, ApiError
from grouptune.server.sessions import Session

log = logging.getLogger(__name__)


class LiveCompletion(Completion):
    """A completion whose first `readable` tokens another thread may read while it is being written."""

    def __init__(self, request: Request, on_start: Callable[[], None] | None) -> None:
        super().__init__(request)
        self._on_start, self.readable = on_start, 0

    def extend(self, *args: Any, **kwargs: Any) -> None:
        super().extend(*args, **kwargs)
        if not self.stop:  # the last tokens may hold a stop string, so they are sent with the finished answer
            is_first, self.readable = not self.readable, len(self.answer)
            if is_first and self._on_start:
                self._on_start()


class Exchange:
    """One call on its way through the sampler. It ends with `choices`, or with an `error`.

    The sampler's thread calls `notify` when it ends, and when a streamed answer has its first token.
    """

    reader: AnswerReader  # once there are completions

    def __init__(self, session: Session, call: ChatCall, notify: Callable[[], None]) -> None:
        self.session, self.call, self.notify = session, call, notify
        self.completions: list[LiveCompletion] = []
        self.choices: list[Choice] = []
        self.error: ApiError | None = None
        self.is_cancelled = False

    @property
    def has_ended(self) -> bool:
        return bool(self.choices or self.error)

    def start(self) -> None:
        """Tokenize the call, and make a completion for each of its answers."""
        session, call, model = self.session, self.call, self.session.model
        try:
            opening = model.call_opening(call)
            prompt = session.prompt(call) + opening
            if len(prompt) >= model.context_length:
                message = (
                    f"This model's maximum context length is {model.context_length} tokens. However, your messages "
                    f"resulted in at least {len(prompt)} tokens. Please reduce the length of the messages."
                )  # OpenAI's words, for which some frameworks search
                raise ApiError(message, "messages", CONTEXT_LENGTH_EXCEEDED)
            self.reader = AnswerReader(model, call, prompt, len(opening))
            on_start = self.notify if call.body.stream else None
            self.completions = [LiveCompletion(session.request(call, prompt, n), on_start) for n in range(call.n)]
        except (InputError, ApiError) as error:
            refusal = error if isinstance(error, ApiError) else ApiError(f"Invalid request: {error}.")
            session.refused(call, refusal)
            self.fail(refusal)

    def finish(self) -> None:
        """Read the finished completions, and hand them to the session and to the client."""
        choices = [self.reader.choice(each.episode(), each.request) for each in self.completions]
        self.session.answered(self.call, choices)
        self.choices = choices
        self.notify()

    def cancel(self) -> None:
        """Stop writing the answers, which nobody will read. Any thread may call this."""
        self.is_cancelled = True
        for completion in self.completions:
            completion.cancel()

    def fail(self, error: ApiError) -> None:
        """End the call with an error."""
        self.cancel()
        self.error = error
        self.notify()


class Dispatcher:
    """Owns one session's calls that are under way, and decides which finished turns stay in the sampler's cache.

    A turn stays until a later call continues it or the dispatcher is closed. Beyond `kept_tokens`, the oldest go
    first. Any thread may call `submit` and `wake`. All else belongs to the sampler's thread.
    """

    def __init__(self, session: Session, kept_tokens: int | None = None) -> None:
        self.session, self._kept_tokens = session, kept_tokens
        self.news = Future[None]()  # done once there is a reason to call `take`, which replaces it
        self.last_error = ""  # that a client with its key was sent, which the client may not show
        self._arrivals = deque[Exchange]()
        self._writing: dict[Completion, Exchange] = {}  # those that the sampler has not given back
        self._new: list[Completion] = []
        self._kept: dict[LiveCompletion, tuple[int, ...]] = {}  # the oldest first, with its tokens in the tree
        self._released: list[Completion] = []
        self._refusal: ApiError | None = None  # once it is closed

    @property
    def is_busy(self) -> bool:
        """Whether the sampler has completions that it has not given back."""
        return bool(self._writing)

    @property
    def under_way(self) -> list[Exchange]:
        """The calls whose answers the sampler is writing."""
        return list(dict.fromkeys(self._writing.values()))

    def submit(self, exchange: Exchange) -> None:
        """Queue a call for the sampler."""
        self._arrivals.append(exchange)
        if self._refusal:
            exchange.fail(self._refusal)
        self.wake()

    def wake(self) -> None:
        """Wake whoever waits for `news`."""
        with suppress(InvalidStateError):
            self.news.set_result(None)

    def take(self) -> tuple[list[Completion], list[Completion]]:
        """Return at once the completions of the calls that have arrived, and those that the cache need not keep."""
        if self.news.done():
            self.news = Future()
        for _ in range(len(self._arrivals)):
            if not (exchange := self._arrivals.popleft()).is_cancelled:
                self._guarded(exchange, exchange.start)
            if exchange.completions and not exchange.is_cancelled:
                self._writing |= dict.fromkeys(exchange.completions, exchange)
                self._new += exchange.completions
                self._release_continued(exchange)
        work, self._new, self._released = (self._new, self._released), [], []
        return work

    def give(self, completion: Completion) -> None:
        """Receive a completion from the sampler, and answer its call if it was the last."""
        exchange = self._writing.pop(completion)
        if any(other in self._writing for other in exchange.completions):
            return
        self.wake()
        if exchange.is_cancelled:
            self._released += exchange.completions
            return
        self._kept |= {each: each.tokens[:-1] for each in exchange.completions}
        self._guarded(exchange, exchange.finish)
        excess = 0 if self._kept_tokens is None else sum(map(len, self._kept.values())) - self._kept_tokens
        while excess > 0:
            self._released.append(oldest := next(iter(self._kept)))
            excess -= len(self._kept.pop(oldest))

    def start_over(self, lost: Sequence[Exchange], error: ApiError) -> None:
        """After the sampler has failed and dropped its cache, end the `lost` calls and queue the others again."""
        for exchange in lost:
            exchange.fail(error)
        for completion in [each for each in self._writing if each.stop or each.is_cancelled]:
            self.give(completion)
        self._new, self._kept, self._released = list(self._writing), {}, []

    def close(self, error: ApiError) -> None:
        """Fail every call that is under way and each that arrives from now on, and free the finished turns."""
        self._refusal = error
        for exchange in (*self.under_way, *self._arrivals.copy()):
            exchange.fail(error)
        self._release(list(self._kept))

    def _release_continued(self, exchange: Exchange) -> None:
        """Release the turns that a new prompt contains, since its own path will hold their tokens."""
        prompt = exchange.completions[0].request.prompt
        self._release([each for each, tokens in self._kept.items() if prompt[: len(tokens)] == tokens])

    def _release(self, completions: list[LiveCompletion]) -> None:
        for completion in completions:
            del self._kept[completion]
        self._released += completions

    def _guarded(self, exchange: Exchange, work: Callable[[], None]) -> None:
        """Do some work for one call. If it raises, only that call fails."""
        try:
            work()
        except Exception as error:
            log.exception("A call could not be answered.")
            exchange.fail(ApiError.internal(error))
