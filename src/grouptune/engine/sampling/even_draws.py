"""Spreads a group's answers evenly over the model's distribution, while each remains an exact sample of it.

All possible answers lie side by side between 0 and 1, in the order of their token ids, each as wide as its probability
(arithmetic sampling: Vilnis et al., 2023, arXiv:2210.15458). A group of k takes k evenly spaced windows of that line,
and each answer is drawn at random from within its window. Windows are used in place of points because rounding would
move a point into another answer after a few tokens.
"""

import random
from functools import lru_cache
from typing import NamedTuple

from grouptune.engine.sampling.draws import random_key

WINDOWS_PER_ANSWER = 8  # with more, the spacing is more even, and rounding changes a sample more often


class Window(NamedTuple):
    """Confines an answer's remaining tokens to a range of their cumulative distribution, which runs from 0 to 1."""

    low: float
    high: float

    @property
    def is_whole(self) -> bool:
        """Whether the window leaves nothing out."""
        return self.low <= 0 and self.high >= 1


WHOLE = Window(-1.0, 2.0)  # wider than the distribution, so that rounding trims nothing from it


class Seat(NamedTuple):
    """Identifies an episode by its place in a group whose draws are spread evenly."""

    group_key: int
    place: int
    size: int

    def window(self, *turn: int) -> Window:
        """Return the episode's window in one turn. Each turn deals the windows anew, so turns stay independent."""
        return even_windows(random_key(self.group_key, *turn), self.size)[self.place]


@lru_cache(1024)
def even_windows(group_key: int, size: int) -> tuple[Window, ...]:
    """Return evenly spaced windows for a group's answers, each of which is as likely to get one window as another."""
    rng, count = random.Random(group_key), size * WINDOWS_PER_ANSWER
    starts = rng.sample(range(rng.randrange(WINDOWS_PER_ANSWER), count, WINDOWS_PER_ANSWER), size)
    return tuple(Window(start / count, (start + 1) / count) for start in starts)
