"""An answer while it is being written, and the rules that end it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from grouptune import interrupts
from grouptune.episodes import Episode, Image, Stop
from grouptune.errors import TrainingError
from grouptune.models.policy import Policy
from grouptune.models.vision.families import placeholders
from grouptune.sampling.draws import Distribution, draw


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
        drawn = tuple(self._logprobs), tuple(self._entropies)
        return Episode(tokens, chosen, self.stop, *drawn, self.request.images, weights_version=self.weights_version)


class Drawer:
    """Adds tokens to completions, under the settings of one call of a sampler."""

    def __init__(self, policy: Policy, how: Distribution, rules: StopRules, weights_version: int) -> None:
        self._backend, self._rules, self._weights_version = policy.backend, rules, weights_version
        self._how = replace(how, banned=placeholders(policy.model.config))

    def advance(self, completions: Sequence[Completion], logits: Tensor, rows: Sequence[int]) -> None:
        """Give completion i one more token, drawn from logits[rows[i]]."""
        interrupts.check()
        keys = [completion.request.key for completion in completions]
        positions = [len(completion.answer) for completion in completions]
        row_ids, key_ids, position_ids = torch.tensor([rows, keys, positions], device=logits.device)
        draws = draw(self._backend, logits, row_ids, key_ids, position_ids, self._how)
        results = (draws.tokens.tolist(), draws.logprobs.tolist(), draws.entropies.tolist())
        for completion, token, logprob, entropy in zip(completions, *results, strict=True):
            completion.weights_version = self._weights_version
            completion.append(token, logprob, entropy, self._rules)
