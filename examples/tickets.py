"""Writes the sample rows of `grouptune init tickets`: support tickets that are put together from phrases.

python examples/tickets.py src/grouptune/recipe/starters/tickets
"""

import csv
import random
import sys
from pathlib import Path

PRODUCTS = ["kettle", "toaster", "desk lamp", "router", "keyboard", "backpack", "blender", '27" monitor', '13" laptop']
PROBLEMS = {
    "delivery": [
        "The {} has still not arrived.",
        "Tracking for my {} has not moved in a week.",
        "My {} was left at another address.",
        "Where is the {}? It was due on Monday.",
    ],
    "billing": [
        "I was charged twice for the {}.",
        "The invoice for my {} shows the wrong tax.",
        "My discount was not applied to the {}.",
        "The {} cost more than the site said.",
    ],
    "defect": [
        "The {} stopped working after a day.",
        "My {} came with a crack in it.",
        "There is a loose part in the {}.",
        "The {} smells burnt.",
    ],
    "return": [
        "I no longer need the {}.",
        "How do I send the {} back?",
        "I bought the {} by mistake.",
        "The {} is not to my taste. Can I swap it?",
    ],
}
ORDERS = ["Order {}.", "This is order {}.", "My order number is {}.", "See order #{}."]
ASIDES = ["The {} is fine.", "I am happy with the {}.", "No trouble with the {}."]  # these name another product
FILES = {"tickets.csv": 400, "tickets-test.csv": 100}


def ticket(rng: random.Random) -> dict[str, str]:
    product, other = rng.sample(PRODUCTS, 2)
    problem, order = rng.choice(list(PROBLEMS)), str(rng.randrange(100, 1000))
    sentences = [rng.choice(PROBLEMS[problem]).format(product), rng.choice(ORDERS).format(order)]
    sentences += [rng.choice(ASIDES).format(other)] * (rng.random() < 0.5)
    rng.shuffle(sentences)
    return {"ticket": " ".join(sentences), "product": product, "problem": problem, "order": order}


if __name__ == "__main__":
    rng = random.Random(0)
    for name, count in FILES.items():
        with Path(sys.argv[1], name).open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, ["ticket", "product", "problem", "order"], lineterminator="\n")
            writer.writeheader()
            writer.writerows(ticket(rng) for _ in range(count))
