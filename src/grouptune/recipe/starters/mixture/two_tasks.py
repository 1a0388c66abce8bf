"""The rows of two tasks. No question comes twice, even with its numbers in another order, so held-out ones are new."""

import itertools
import random

NUMBERS = range(10, 100)


def sums() -> list[dict[str, str]]:
    rng = random.Random(0)
    pairs = (rng.sample(pair, 2) for pair in itertools.combinations(NUMBERS, 2))
    return [{"problem": f"{a} + {b}", "answer": str(a + b)} for a, b in pairs]


def lists() -> list[dict[str, str]]:
    rng = random.Random(0)
    distinct = {frozenset(numbers): numbers for numbers in (rng.sample(NUMBERS, 4) for _ in range(2000))}
    return [{"numbers": ", ".join(map(str, numbers)), "largest": str(max(numbers))} for numbers in distinct.values()]
