"""The built-in environment `consulting`, a small game of six turns. docs/guide/environments.md gives its rules."""

import random
from dataclasses import dataclass

from grouptune.core.episodes import Row
from grouptune.rollouts.environments.protocol import FIRST_TRAINING_SEED

MAX_ACTIONS = 6
RULES = (
    "You run a consulting project. Hire the specialist that the problem needs, research it where the facts are, "
    "analyse, and present, within the budget and the deadline. A review before presenting improves the work. "
    "Reply with one action: "
)
PROBLEMS = {
    "hire accountant": ("costs keep rising", "cash is running out", "profit margins are thin", "debts are piling up"),
    "hire marketer": (
        "nobody knows the brand",
        "adverts bring no sales",
        "a new product must launch",
        "the image is dated",
    ),
    "hire engineer": ("machines break down", "the software crashes", "the network is slow", "products have defects"),
}
SOURCES = {
    "survey": (
        "thousands of shoppers",
        "the general public",
        "a large crowd of users",
        "households across the country",
    ),
    "interview": ("three senior managers", "a few directors", "the two founders", "a handful of executives"),
    "audit": ("the company's files", "old written records", "archived documents", "the logs and ledgers"),
}
CLIENTS = ("a bakery", "an airline", "a hotel", "a shipyard", "a dairy", "a publisher", "a clinic", "a brewery")
HELD_OUT_CLIENTS = ("a cinema", "a railway", "a vineyard", "a pharmacy")
BUDGETS, DEADLINES = (60, 70, 80, 90), (12, 14, 16, 18, 20)


@dataclass(frozen=True)
class Phase:
    """A part of the engagement: the phase that must come before it, what it costs, and the reply when it is done."""

    needs: str | None
    cost: int  # in thousands
    days: int
    report: str


PHASES = {
    "team": Phase(None, 30, 2, "Hired"),
    "research": Phase("team", 20, 5, "Researched"),
    "analysis": Phase("research", 10, 4, "Analysed"),
    "review": Phase("analysis", 10, 4, "Reviewed"),
    "presentation": Phase("analysis", 0, 1, "Presented"),
}
ACTIONS = {
    **dict.fromkeys(PROBLEMS, "team"),
    **dict.fromkeys(SOURCES, "research"),
    **{"analyse": "analysis", "review": "review", "present": "presentation"},
}
IN_ORDER, OUT_OF_ORDER = 0.05, -0.05
FITS, MISFITS, REVIEWED = 0.2, -0.1, 0.1
KEPT_LIMIT = 0.15  # for each of the budget and the deadline


@dataclass(frozen=True)
class Scenario:
    """A client's brief, the actions that suit it, and its budget and deadline."""

    brief: str
    specialist: str  # the actions that suit the brief
    method: str
    budget: int
    deadline: int


def scenario(seed: int) -> Scenario:
    """Draw the scenario for a seed. The seeds of evaluation have clients that training never sees."""
    rng = random.Random(seed)
    specialist, method = rng.choice(list(PROBLEMS)), rng.choice(list(SOURCES))
    budget, deadline = rng.choice(BUDGETS), rng.choice(DEADLINES)
    client = rng.choice(CLIENTS if seed >= FIRST_TRAINING_SEED else HELD_OUT_CLIENTS)
    brief = (
        f"The client is {client} where {rng.choice(PROBLEMS[specialist])}. "
        f"The facts lie with {rng.choice(SOURCES[method])}. You have {budget}k and {deadline} days."
    )
    return Scenario(brief, specialist, method, budget, deadline)


class Consulting:
    """An environment in which the policy runs a consulting project within a budget and a deadline."""

    def reset(self, seed: int, row: Row) -> str:
        self._scenario = scenario(seed)
        self._money, self._days, self._actions_left = self._scenario.budget, self._scenario.deadline, MAX_ACTIONS
        self._taken: set[str] = set()
        return f"{RULES}{', '.join(ACTIONS)}.\n\n{self._scenario.brief}"

    def step(self, text: str) -> tuple[str, dict[str, float], bool]:
        reward = dict.fromkeys(("order", "quality", "budget", "time"), 0.0)
        action = " ".join(text.casefold().split()).rstrip(".")
        self._actions_left -= 1
        if objection := self._why_illegal(action):
            return objection, reward | {"order": OUT_OF_ORDER}, not self._actions_left

        name = ACTIONS[action]
        if name != "review" and name not in self._phases_done:
            reward["order"] = IN_ORDER
        self._taken.add(action)
        self._money -= PHASES[name].cost
        self._days -= PHASES[name].days
        if name in ("team", "research"):
            reward["quality"] = FITS if action in (self._scenario.specialist, self._scenario.method) else MISFITS
        elif name == "review":
            reward["quality"] = REVIEWED
        elif name == "presentation":
            reward |= {"budget": KEPT_LIMIT * (self._money >= 0), "time": KEPT_LIMIT * (self._days >= 0)}
        status = f"{PHASES[name].report}. {self._money}k, {self._days} days left."
        return status, reward, name == "presentation" or not self._actions_left

    def legal_actions(self) -> list[str]:
        return [action for action in ACTIONS if not self._why_illegal(action)]

    @property
    def _phases_done(self) -> set[str]:
        return {ACTIONS[action] for action in self._taken}

    def _why_illegal(self, action: str) -> str | None:
        if action not in ACTIONS:
            return "No such action."
        if action in self._taken:
            return "Done already."
        needs = PHASES[ACTIONS[action]].needs
        return f"No {needs} yet." if needs and needs not in self._phases_done else None
