"""Sums of two two-digit numbers. There are too few for seeds to keep held-out ones new, so they are listed."""

import itertools
import random

HELD_OUT_ROWS = 300


def train() -> list[dict[str, str]]:
    return all_sums()[HELD_OUT_ROWS:]


def held_out() -> list[dict[str, str]]:
    return all_sums()[:HELD_OUT_ROWS]


def all_sums() -> list[dict[str, str]]:
    """Each pair of numbers comes once, in one order."""
    rng = random.Random(0)
    pairs = [rng.sample(pair, 2) for pair in itertools.combinations(range(10, 100), 2)]
    rng.shuffle(pairs)
    return [{"problem": f"{a} + {b}", "answer": str(a + b)} for a, b in pairs]
