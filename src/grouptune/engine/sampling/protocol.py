"""What the engine asks of a sampler, and how work reaches one."""

from collections.abc import Sequence
from typing import Protocol

from grouptune.backends.protocol import Backend
from grouptune.core.episodes import Episode
from grouptune.engine.sampling.completions import Completion, Request, StopRules
from grouptune.engine.sampling.draws import Distribution

LONGEST_PATIENCE = 0.05  # seconds that a sampler waits for the other environments of a batch


class Feed(Protocol):
    """A source of completions to write. More may arrive meanwhile, as the turns of a conversation do."""

    def take(self, patience: float) -> tuple[list[Completion], list[Completion]]:
        """New completions, and the finished ones that no later one will continue.

        With nothing being written it blocks, and so returns nothing new only at the end. Otherwise it waits
        for `patience` seconds at most.
        """

    def give(self, completion: Completion) -> None:
        """Hand back a finished completion."""


class Sampler(Protocol):
    """It lives for the whole run, and owns whatever it caches."""

    backend: Backend

    def generate(self, feed: Feed, how: Distribution, rules: StopRules, batch_size: int) -> None:
        """Finish the feed's completions, at most `batch_size` at a time, until it has no more."""

    def weights_changed(self, version: int) -> None:
        """The model has other values now. Later episodes record this version."""

    def release_memory(self) -> None:
        """Free what it keeps between calls. It builds that again when it is next used."""


class _SingleTurns:
    """A `Feed` whose completions are all known at the start."""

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
    """One episode for each request, in order."""
    completions = [Completion(request) for request in requests]
    sampler.generate(_SingleTurns(completions), how, rules, batch_size)
    return [completion.episode() for completion in completions]
