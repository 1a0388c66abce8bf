"""An answer while it is being written, and the rules that end it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grouptune.backends.protocol import Draws
from grouptune.core import interrupts
from grouptune.core.episodes import Episode, Image, Stop
from grouptune.core.errors import TrainingError
from grouptune.engine.sampling.draws import Distribution, draw, draw_noise, token_ids
from grouptune.models.policy import Policy
from grouptune.models.vision.families import placeholders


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


class Completion:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.answer: list[int] = []
        self.stop: Stop | None = None
        self.weights_version: int | None = None
        self._logprobs: list[float] = []
        self._entropies: list[float] = []

    @property
    def room(self) -> int:
        """How many more tokens it may have."""
        return self.request.max_tokens - len(self.answer)

    def append(self, token: int, logprob: float, entropy: float, rules: StopRules) -> None:
        if math.isnan(logprob):
            raise TrainingError(
                "The model's logits are not finite. Lower optimizer.learning_rate, "
                "or use a model.dtype with more range than float16."
            )
        self.answer.append(token)
        self._logprobs.append(logprob)
        self._entropies.append(entropy)
        self.stop = rules.check(self.answer) or (Stop.LENGTH if self.room <= 0 else None)

    def episode(self) -> Episode:
        assert self.stop is not None
        tokens = (*self.request.prompt, *self.answer)
        chosen = tuple(range(len(self.request.prompt), len(tokens)))
        drawn = tuple(self._logprobs), tuple(self._entropies)
        return Episode(tokens, chosen, self.stop, *drawn, self.request.images, weights_version=self.weights_version)


class Drawer:
    """Adds tokens to completions, under the settings of one call of a sampler."""

    def __init__(self, policy: Policy, how: Distribution, rules: StopRules, weights_version: int) -> None:
        self.backend, self.rules, self.weights_version = policy.backend, rules, weights_version
        self.how = replace(how, banned=placeholders(policy.model.config))

    def advance(self, completions: Sequence[Completion], logits: Tensor, rows: Sequence[int]) -> None:
        """Give completion i one more token, drawn from logits[rows[i]]."""
        Burst(self, completions, 1, logits, rows).finish()


class Burst:
    """The next `length` tokens of some completions, which stay on the device until all are drawn.

    The first are drawn at once, that of completion i from logits[rows[i]].
    """

    def __init__(
        self, drawer: Drawer, completions: Sequence[Completion], length: int, logits: Tensor, rows: Sequence[int]
    ) -> None:
        interrupts.check()
        self._drawer, self._completions, self.length = drawer, completions, length
        keys = [completion.request.key for completion in completions]
        written = [len(completion.answer) for completion in completions]
        row_ids, key_ids, positions = drawer.backend.upload(np.array([rows, keys, written], dtype=np.int64))
        steps = torch.arange(length, device=logits.device)[:, None]
        self._noise = draw_noise(key_ids, positions + steps, logits.shape[1])  # [length, completions, numbers]
        self._draws: list[Draws] = []
        self._is_stop = _stop_mask(drawer.rules.ids, logits) if length > 1 else None
        self.has_stopped = torch.zeros_like(row_ids, dtype=torch.bool)  # by a token. The host finds the other stops
        self._seen = drawer.backend.upload(_seen_ids(completions)) if drawer.how.repetition_penalty != 1 else None
        self.draw(logits, row_ids)

    @property
    def tokens(self) -> Tensor:
        """The latest."""
        return self._draws[-1].tokens

    def draw(self, logits: Tensor, rows: Tensor) -> None:
        drawer = self._drawer
        self._draws.append(draw(drawer.backend, logits, rows, self._noise[len(self._draws)], drawer.how, self._seen))
        if self._seen is not None and len(self._draws) < self.length:
            self._seen = torch.cat([self._seen, self.tokens[:, None]], dim=1)
        if self._is_stop is not None:
            self.has_stopped |= self._is_stop[self.tokens]

    def finish(self) -> None:
        """Wait for the device, and give each completion its tokens up to its end."""
        tokens, logprobs, entropies = (torch.stack(parts, dim=1) for parts in zip(*self._draws, strict=True))
        # One tensor, so one wait. Ids are exact in fp32.
        drawn = torch.stack([tokens.float(), logprobs, entropies], dim=2).tolist()
        for completion, own in zip(self._completions, drawn, strict=True):
            completion.weights_version = self._drawer.weights_version
            for token, logprob, entropy in own:
                completion.append(int(token), logprob, entropy, self._drawer.rules)
                if completion.stop:
                    break


def _seen_ids(completions: Sequence[Completion]) -> NDArray[np.int64]:
    """[completions, most]: the distinct ids of each prompt and answer, except images', repeated to fill the row."""
    of_prompt = cache(lambda prompt: {token for token in prompt if token >= 0})
    seen = [np.fromiter(of_prompt(each.request.prompt).union(each.answer), np.int64) for each in completions]
    width = max(map(len, seen))
    return np.stack([np.resize(ids, width) for ids in seen])


def _stop_mask(ids: frozenset[int], logits: Tensor) -> Tensor:
    """[vocabulary]"""
    stops = token_ids(tuple(sorted(token for token in ids if token < logits.shape[1])), logits.device)
    return logits.new_zeros(logits.shape[1], dtype=torch.bool).index_fill_(0, stops, True)
