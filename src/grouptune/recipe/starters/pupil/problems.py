"""Sums of two two-digit numbers, in three sets that share no pair of numbers."""

import random

PAIRS = random.Random(1).sample([(a, b) for a in range(10, 100) for b in range(10, a)], 4000)


def test() -> list[dict[str, str]]:
    return rows(PAIRS[:150])


def validation() -> list[dict[str, str]]:
    return rows(PAIRS[150:200])


def train() -> list[dict[str, str]]:
    return rows(PAIRS[200:])


def rows(pairs: list[tuple[int, int]]) -> list[dict[str, str]]:
    """The larger number comes first in every other row."""
    ordered = (pair[:: 1 if place % 2 else -1] for place, pair in enumerate(pairs))
    return [{"problem": " + ".join(map(str, pair)), "answer": str(sum(pair))} for pair in ordered]
