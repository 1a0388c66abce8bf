"""Defines the interface of a sampler, and of the feed from which it takes its work."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

import torch

from grouptune.core.episodes import Episode
from grouptune.engine.sampling.bursts import Drawer
from grouptune.engine.sampling.completions import Completion, Request, StopRules
from grouptune.engine.sampling.draws import Distribution
from grouptune.models.policy import Policy

LONGEST_PATIENCE = 0.05  # seconds that a sampler waits for the other environments of a batch


class Feed(Protocol):
    """Supplies a sampler with completions to generate. More may arrive meanwhile, as a conversation's turns do."""

    def take(self, patience: float) -> tuple[list[Completion], list[Completion]]:
        """Return the new completions, and the finished ones whose cached tokens no later completion will need.

        While the sampler has unfinished completions, this waits for `patience` seconds at most. Otherwise it waits for
        more work, and returns no new completions only when all work is done.
        """

    def give(self, completion: Completion) -> None:
        """Receive a completion that the sampler has finished."""


class Sampler(ABC):
    """Generates answers from the policy. One sampler serves a whole run, and owns whatever it caches."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self.backend, self._weights_version = policy, policy.backend, 0

    @torch.inference_mode()
    def generate(self, feed: Feed, how: Distribution, rules: StopRules, batch_size: int) -> None:
        """Finish the feed's completions, at most `batch_size` at a time, until it has no more.

        If memory is short it runs fewer at a time, and keeps the tokens that it has drawn.
        """
        self._policy.model.eval()
        self._serve(feed, Drawer(self._policy, how, rules, self._weights_version), batch_size)

    def weights_changed(self, version: int) -> None:
        """Tell the sampler that the weights changed, so that new episodes record `version`."""
        self._weights_version = version

    def cache_bytes(self, tokens: int) -> int:
        """Return the memory that the sampler's caches take for this many distinct tokens, or 0 if it is not known."""
        return 0

    def release_memory(self) -> None:  # noqa: B027
        """Free any memory that the sampler keeps between calls. The next call builds its contents again."""

    @abstractmethod
    def _serve(self, feed: Feed, drawer: Drawer, batch_size: int) -> None:
        """Generate every completion that the feed supplies, and give each back to the feed when it has ended."""


class _SingleTurns:
    """Feeds a sampler with completions that are all known at the start."""

    def __init__(self, completions: list[Completion]) -> None:
        self._new, self._finished = completions, list[Completion]()

    def take(self, patience: float) -> tuple[list[Completion], list[Completion]]:
        work, self._new, self._finished = (self._new, self._finished), [], []
        return work

    def give(self, completion: Completion) -> None:
        self._finished.append(completion)


def sample(
    sampler: Sampler, requests: Sequence[Request], how: Distribution, rules: StopRules, batch_size: int
) -> list[Episode]:
    """Generate an answer for each request, and return them as episodes in the same order."""
    completions = [Completion(request) for request in requests]
    sampler.generate(_SingleTurns(completions), how, rules, batch_size)
    return [completion.episode() for completion in completions]
