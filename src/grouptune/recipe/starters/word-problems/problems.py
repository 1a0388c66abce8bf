"""Word problems in which a count changes several times, each with its answer and a worked solution."""

import random

NAMES = ["Amir", "Bea", "Carl", "Dina", "Emil", "Flora", "Hugo", "Iris"]
THINGS = ["coins", "beads", "marbles", "stickers", "buttons", "pencils"]
CHANGES = [
    ("{name} finds {amount} more.", 1),
    ("{name} buys {amount} {things}.", 1),
    ("{name} gets {amount} from {friend}.", 1),
    ("{name} loses {amount} of them.", -1),
    ("{name} sells {amount} {things}.", -1),
    ("{name} gives {amount} away.", -1),
]
# Two sentences of each story change nothing. A misleading one has a number in it.
PLAIN_ASIDES = ["{name} puts them in a box.", "{friend} looks at the {things}.", "{name} eats some grapes."]
MISLEADING_ASIDES = [
    "{friend} wins {amount} {things}.",
    "{name} eats {amount} grapes.",
    "{friend} draws {amount} cats.",
]


def rows(seed: int, changes: int = 3, misleading: bool = True) -> dict[str, str]:
    rng = random.Random(seed)
    (name, friend), things, count = rng.sample(NAMES, 2), rng.choice(THINGS), rng.randint(10, 15)
    asides = [rng.choice(PLAIN_ASIDES), rng.choice(MISLEADING_ASIDES)] if misleading else rng.sample(PLAIN_ASIDES, 2)
    events = [*rng.sample(CHANGES, changes), *((aside, 0) for aside in asides)]
    rng.shuffle(events)
    story, steps = [f"{name} has {count} {things}."], [f"{name} starts with {count}."]
    for wording, sign in events:
        amount = rng.randint(2, 5) if sign >= 0 else min(rng.randint(2, 5), count)
        story.append(wording.format(name=name, friend=friend, amount=amount, things=things))
        working = f"{count} {'+' if sign > 0 else '-'} {amount} = " if sign else ""
        count += sign * amount
        steps.append(f"{story[-1]} So {name} {'now' if sign else 'still'} has {working}{count}.")
    return {
        "question": " ".join([*story, f"How many {things} does {name} have now?"]),
        "answer": str(count),
        "worked": "\n".join(["<think>", *steps, "</think>", f"<answer>{count}</answer>"]),
    }
