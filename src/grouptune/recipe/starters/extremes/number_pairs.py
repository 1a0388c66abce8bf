"""Pairs in which the chosen answer is the number that was asked for, and the rejected one is another of the list."""

import random


def pair(seed: int) -> dict[str, str]:
    """Either extreme is asked for as often, so the two answers alone do not tell which is right."""
    rng = random.Random(seed)
    numbers = rng.sample(range(10, 100), 4)
    wanted, right = rng.choice([("smallest", min(numbers)), ("largest", max(numbers))])
    wrong = rng.choice([number for number in numbers if number != right])
    return {"wanted": wanted, "numbers": ", ".join(map(str, numbers)), "chosen": str(right), "rejected": str(wrong)}
