import random
import re


class Guess:
    """Find a number from the hints "higher" and "lower". Each episode has an instance of its own."""

    def __init__(self, largest: int = 9) -> None:
        self.largest = largest

    def reset(self, seed: int, row: dict[str, object]) -> str:
        """The first observation. Draw only from `seed`, so that all episodes of a group get the same task."""
        self.secret = random.Random(seed).randint(1, self.largest)
        return f"Guess my number. It is from 1 to {self.largest}. Reply with a number alone."

    def step(self, text: str) -> tuple[str, dict[str, float], bool]:
        """The next observation, the reward by its parts, and whether the episode is over."""
        if not (number := re.search(r"[0-9]{1,9}", text)):  # an exception would end the episode as an error
            return "Reply with a number.", {"format": -0.2}, False
        reward = {"format": 0.0 if text.strip(" .\n") == number[0] else -0.1}
        if int(number[0]) == self.secret:
            return "Right.", reward | {"found": 1.0}, True
        return "Higher." if int(number[0]) < self.secret else "Lower.", reward, False
