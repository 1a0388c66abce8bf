"""Conversations without an environment, for tests of the samplers."""

import pytest

from grouptune.engine.sampling.completions import Completion, Request, StopRules
from grouptune.engine.sampling.draws import Distribution

NEVER = StopRules(frozenset())
LONG = tuple(range(5, 45))


def assert_same_episodes(found, expected):
    assert [(item.tokens, item.stop) for item in found] == [(item.tokens, item.stop) for item in expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.logprobs + ours.entropies == pytest.approx(theirs.logprobs + theirs.entropies, abs=1e-4)


class Conversations:
    """A feed of several turns each, whose environments answer after different numbers of passes."""

    def __init__(self, count, turns, max_tokens):
        self.episodes, self._turns, self._max_tokens = {}, turns, max_tokens
        self._pending = [(0, self._turn(LONG[:9], number, 0), None) for number in range(count)]
        self._writing = 0

    def take(self, patience):
        skipped = 1 if self._writing else min((wait for wait, *_ in self._pending), default=0)
        self._pending = [(wait - skipped, *rest) for wait, *rest in self._pending]
        due = [item for item in self._pending if item[0] <= 0]
        self._pending = [item for item in self._pending if item[0] > 0]
        self._writing += len(due)
        return [turn for _, turn, _ in due], [earlier for *_, earlier in due if earlier]

    def give(self, completion):
        self._writing -= 1
        number, turn = divmod(completion.request.key, 100)
        self.episodes[number, turn] = episode = completion.episode()
        if turn + 1 < self._turns:
            self._pending.append((number % 3, self._turn((*episode.tokens, 8, 9, 10), number, turn + 1), completion))

    def play(self, engine, rules=NEVER, how=None, batch_size=8):
        engine.sampler.generate(self, how or Distribution(), rules, batch_size)
        return [episode for _, episode in sorted(self.episodes.items())]

    def _turn(self, prompt, number, turn):
        return Completion(Request(prompt, self._max_tokens, 100 * number + turn))
