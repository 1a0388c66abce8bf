"""An answer while it is being written, and the rules that end it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from grouptune import interrupts
from grouptune.episodes import Episode, Image, Stop
from grouptune.errors import TrainingError
from grouptune.sampling.draw import Distribution, draw


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    max_tokens: int
    key: int  # of its random draws
    images: tuple[Image, ...] = ()


@dataclass(frozen=True)
class StopRules:
    ids: frozenset[int]
    strings: Sequence[str] = ()
    decode: Callable[[Sequence[int]], str] | None = None  # needed with strings

    def check(self, answer: Sequence[int]) -> Stop | None:
        if answer[-1] in self.ids:
            return Stop.TOKEN
        if self.strings and self.decode:
            # A string spans at most one token for each of its bytes, and a decoder may trim the first token.
            tail = self.decode(answer[-1 - max(len(string.encode()) for string in self.strings) :])
            if any(string in tail for string in self.strings):
                return Stop.STRING
        return None


class Draft:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.answer: list[int] = []
        self.stop: Stop | None = None
        self._logprobs: list[float] = []
        self._entropies: list[float] = []

    def append(self, token: int, logprob: float, entropy: float, rules: StopRules) -> None:
        if math.isnan(logprob):
            raise TrainingError(
                "The model's logits are not finite. Lower optimizer.learning_rate, "
                "or use a model.dtype with more range than float16."
            )
        self.answer.append(token)
        self._logprobs.append(logprob)
        self._entropies.append(entropy)
        full = len(self.answer) >= self.request.max_tokens
        self.stop = rules.check(self.answer) or (Stop.LENGTH if full else None)

    def episode(self) -> Episode:
        assert self.stop is not None
        tokens = (*self.request.prompt, *self.answer)
        chosen = tuple(range(len(self.request.prompt), len(tokens)))
        return Episode(tokens, chosen, self.stop, tuple(self._logprobs), tuple(self._entropies), self.request.images)


class Feed(Protocol):
    """Drafts that arrive while others are being written: the turns of conversations."""

    def take(self, patience: float) -> tuple[list[Draft], list[Draft]]:
        """New drafts, and the given ones that no later draft will continue.

        With nothing being written it blocks, and so returns no new draft only at the end. Otherwise it waits
        for `patience` seconds at most.
        """

    def give(self, draft: Draft) -> None:
        """Hand back a finished draft."""


def advance(drafts: Sequence[Draft], logits: Tensor, rows: Sequence[int], how: Distribution, rules: StopRules) -> None:
    """Give draft i one more token, drawn from logits[rows[i]]."""
    interrupts.check()
    keys = [draft.request.key for draft in drafts]
    positions = [len(draft.answer) for draft in drafts]
    row_ids, key_ids, position_ids = torch.tensor([rows, keys, positions], device=logits.device)
    draws = draw(logits, row_ids, key_ids, position_ids, how)
    results = (draws.tokens.tolist(), draws.logprobs.tolist(), draws.entropies.tolist())
    for draft, token, logprob, entropy in zip(drafts, *results, strict=True):
        draft.append(token, logprob, entropy, rules)
