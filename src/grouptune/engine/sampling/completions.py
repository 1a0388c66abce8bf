"""Describes a request for an answer, the answer while it is being generated, and the rules that end it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from grouptune.core.episodes import Episode, Image, Stop
from grouptune.core.errors import InputError, TrainingError
from grouptune.engine.sampling.draws import Distribution
from grouptune.engine.sampling.even_draws import WHOLE, Window


@dataclass(frozen=True)
class Request:
    """Asks a sampler for one answer to a prompt. Requests with the same `key` use the same random numbers."""

    prompt: tuple[int, ...]
    max_tokens: int
    key: int
    images: tuple[Image, ...] = ()
    window: Window = WHOLE
    how: Distribution | None = None  # in place of the one that the sampler was called with
    stop: tuple[str, ...] = ()  # strings that end this answer, beside the sampler's stop rules
    top_logprobs: int = 0  # how many of the likeliest tokens to record at each position

    def __post_init__(self) -> None:
        if not self.prompt or self.max_tokens < 1:
            found = f"this one has {len(self.prompt)} tokens and room for {self.max_tokens}"
            raise InputError(f"a prompt needs at least one token, and room for one more in its answer; {found}")


@dataclass(frozen=True)
class StopRules:
    """Lists the token ids and the strings that end an answer."""

    ids: frozenset[int]
    strings: Sequence[str] = ()
    decode: Callable[[Sequence[int]], str] | None = None  # needed with strings

    def first_stop(self, answer: Sequence[int], start: int) -> tuple[int, Stop | None]:
        """Find the first token from index `start` on that ends an answer, and return the final length and the reason.

        If none does, the length is the whole answer's and the reason is None.
        """
        # Decoding is slow, so several new tokens are first searched at once. A broken character may hide a string.
        signs = (*self.strings, "\N{REPLACEMENT CHARACTER}")
        may_have_string = len(answer) == start + 1 or self._shows(signs, answer, start + 1, len(answer))
        for end in range(start + 1, len(answer) + 1):
            if answer[end - 1] in self.ids:
                return end, Stop.TOKEN
            if may_have_string and self._shows(self.strings, answer, end, end):
                return end, Stop.STRING
        return len(answer), None

    @cached_property
    def _span(self) -> int:
        # A string spans at most one token for each of its bytes, and a decoder may trim the first token.
        return 1 + max(len(string.encode()) for string in self.strings)

    def _shows(self, signs: Sequence[str], answer: Sequence[int], first_end: int, last_end: int) -> bool:
        """Tell whether any of these strings is in the decoded text of an answer's tokens up to `last_end`."""
        if not self.strings or not self.decode:
            return False
        text = self.decode(answer[max(0, first_end - self._span) : last_end])
        return any(sign in text for sign in signs)


class Completion:
    """Collects the tokens that a sampler draws for one request, until `stop` says why the answer has ended."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.answer: list[int] = []
        self.window = request.window  # of the tokens that are still to be drawn
        self.stop: Stop | None = None
        self.weights_version: int | None = None
        self.is_cancelled = False
        self.cached_tokens = 0  # how many of the prompt's tokens the sampler did not have to compute
        self.logprobs: list[float] = []
        self.top_logprobs: list[list[tuple[int, float]]] = []  # at each position, pairs of a token and its log-prob
        self._entropies: list[float] = []

    @property
    def tokens(self) -> tuple[int, ...]:
        """The prompt's tokens followed by the answer so far."""
        return self.request.prompt + tuple(self.answer)

    @property
    def room(self) -> int:
        """The number of tokens that the answer may still get before it reaches its length limit."""
        return self.request.max_tokens - len(self.answer)

    def cancel(self) -> None:
        """Have the sampler give up this answer soon, and give it back as an error. Any thread may call this."""
        self.is_cancelled = True

    def extend(self, tokens: list[int], logprobs: list[float], entropies: list[float], rules: StopRules) -> None:
        """Add drawn tokens to the answer, up to the first that ends it."""
        start = len(self.answer)
        self.answer += tokens[: self.room]
        rules = replace(rules, strings=[*rules.strings, *self.request.stop]) if self.request.stop else rules
        end, stop = rules.first_stop(self.answer, start)
        del self.answer[end:]
        self.logprobs += logprobs[: end - start]
        self._entropies += entropies[: end - start]
        self.stop = stop or (Stop.LENGTH if self.room <= 0 else Stop.ERROR if self.is_cancelled else None)
        if math.isnan(sum(logprobs[: end - start])):
            raise TrainingError(
                "The model's logits are not finite. Lower optimizer.learning_rate, "
                "or use a model.dtype with more range than float16."
            )

    def episode(self) -> Episode:
        """Return the finished answer with its prompt as an episode to train on."""
        assert self.stop is not None
        tokens = self.tokens
        positions = tuple(range(len(self.request.prompt), len(tokens)))
        drawn = tuple(self.logprobs), tuple(self._entropies)
        versions = () if self.weights_version is None else (self.weights_version,) * len(positions)
        return Episode(tokens, positions, self.stop, *drawn, self.request.images, weights_versions=versions)
