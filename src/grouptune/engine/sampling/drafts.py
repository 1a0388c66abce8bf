"""Guesses how answers will go on, by finding their latest tokens in their prompt or in its other answers.

The guessed tokens are computed in the same pass as the real ones (prompt lookup: Saxena, 2023). Every token is still
drawn from the model with its own random numbers, so a guess never changes an answer. A right one saves a pass.
"""

import sys
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from grouptune.engine.sampling.completions import Completion

PASS_ROWS = 10  # on a processor, reading the weights for a pass takes about as long as computing this many rows
MOST_ROWS = 64
LONGEST_DRAFT = 8
LEAST_CHANCE = 0.2  # even a row that would be padding has its attention to pay for
MATCH_LENGTHS = (1, 2, 3, 4, 6, 12)
FIRST_HIT_RATES = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7)  # of a guess after a match of each length
HIT_RATE_STEP = 1 / 32
MOST_PEERS = 16  # of a prompt's answers are searched
GAP = chr(sys.maxunicode)  # parts texts, and stands for an image's tokens


@dataclass
class _Text:
    """Holds an answer with a character for each token, so that `str.rfind` can search it, and the last guess at it."""

    prompt: str
    peers: deque["_Text"]
    answer: str = ""
    guess: str = ""
    matched: int = 0  # the length of the match that the guess followed


class Drafter:
    """Proposes drafts for one call of the sampler, and learns in that call how often its guesses are right."""

    def __init__(self) -> None:
        self._texts: dict[Completion, _Text] = {}
        self._hit_rates = list(FIRST_HIT_RATES)

    def propose(
        self, running: Sequence[Completion], chosen: Sequence[Completion], rows: int, padded: Callable[[int], int]
    ) -> list[list[int]]:
        """Return a draft, which may be empty, for each `chosen` one of the running completions.

        The pass has `rows` real tokens, and `padded` gives the size to which a pass is padded in any case.
        """
        self._follow(running)
        guesses = [(chance, place) for place, each in enumerate(chosen) for chance in self._guess(each)]
        guesses.sort(key=lambda guess: -guess[0])
        expected = list(accumulate((chance for chance, _ in guesses[: MOST_ROWS - rows]), initial=rows))
        # As many guesses are made as give the most tokens for the time that the pass takes.
        count = max(range(len(expected)), key=lambda count: expected[count] / (PASS_ROWS + padded(rows + count)))
        drafts: list[list[int]] = [[] for _ in chosen]
        for _, place in guesses[:count]:
            drafts[place].append(ord(self._texts[chosen[place]].guess[len(drafts[place])]))
        return drafts

    def _follow(self, running: Sequence[Completion]) -> None:
        """Bring the texts up to date with the answers, and judge the last guesses by what was drawn."""
        texts = self._texts = {each: self._texts[each] for each in running if each in self._texts}
        if len(texts) < len(running):
            by_prompt = {each.request.prompt: text for each, text in texts.items()}
            for each in (each for each in running if each not in texts):
                peer = by_prompt.get(prompt := each.request.prompt) or _Text(_spelt(prompt), deque(maxlen=MOST_PEERS))
                texts[each] = by_prompt[prompt] = _Text(peer.prompt, peer.peers)
                peer.peers.append(texts[each])
        for completion, text in texts.items():
            drawn = _spelt(completion.answer[len(text.answer) :])
            for depth, (guessed, token) in enumerate(zip(text.guess, drawn, strict=False)):
                kind = _kind(text.matched + depth)
                self._hit_rates[kind] += HIT_RATE_STEP * ((guessed == token) - self._hit_rates[kind])
                if guessed != token:
                    break
            text.answer, text.guess = text.answer + drawn, ""

    def _guess(self, completion: Completion) -> list[float]:
        """Guess an answer's next tokens, and return for each the chance that all up to it are right."""
        text, chances = self._texts[completion], list[float]()
        others = (peer.answer for peer in text.peers if peer.answer != text.answer)
        known = GAP.join([*others, text.prompt + text.answer])
        for length in MATCH_LENGTHS:
            if (start := known.rfind(known[-length:], 0, -1)) < 0:
                break
            text.matched, text.guess = length, known[start + length : start + length + LONGEST_DRAFT]
        text.guess, chance = text.guess.partition(GAP)[0][: completion.room - 1], 1.0  # the last token needs no pass
        for depth in range(len(text.guess)):
            if (chance := chance * self._hit_rates[_kind(text.matched + depth)]) < LEAST_CHANCE:
                break
            chances.append(chance)
        return chances


def _kind(match_length: int) -> int:
    return bisect_right(MATCH_LENGTHS, match_length) - 1


def _spelt(tokens: Iterable[int]) -> str:
    return "".join(chr(token) if 0 <= token < sys.maxunicode else GAP for token in tokens)
