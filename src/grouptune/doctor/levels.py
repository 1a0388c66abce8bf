"""Judge how high each reward ends, compared with the most that it could be."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Literal

import numpy as np

from grouptune.doctor.findings import figure
from grouptune.doctor.log import Metric, RunLog, Series

Role = Literal["task", "form", "penalty", "other"]
Standing = Literal["top", "short", "low", "unknown"]

# Shares of the way from a reward's floor to its top.
NEAR_TOP, LOW, UNEARNED = 0.85, 0.5, 0.05
LOW_BESIDE_BEST = 0.3  # the best row may be a lucky batch of easy prompts

PENALTY = re.compile(r"penal|overlong|punish|repetition|^length(_\d+)?$", re.IGNORECASE)
FORM = re.compile(r"format|xml|json|structure|style|length|(?<![a-z])tags?(?![a-z])", re.IGNORECASE)
TASK = re.compile(
    r"accura|correct|exact|success|(?<![a-z])(acc|answer|iou|f1|label|math|pass|solved?|task)(?![a-z])", re.IGNORECASE
)
# The role and the top of each built-in reward.
BUILT_IN: dict[str, tuple[Role, float | None]] = {
    **dict.fromkeys(("label", "math", "iou", "detection", "reasoning-gym"), ("task", 1.0)),
    **dict.fromkeys(("json", "match", "tests", "judge"), ("task", 1.0)),
    "model": ("task", None),
    "format": ("form", 1.0),
    "length": ("penalty", 0.0),
}


@dataclass(frozen=True)
class Level:
    """Where one reward ends, and the highest value that it can have, which is called its top."""

    name: str
    role: Role
    curve: Series
    final: float
    top: float
    basis: str  # how the top is known, as the end of a sentence
    is_top_sure: bool  # if not, the top is at least `top`

    @property
    def share(self) -> float:
        """How far the reward got, from 0 at its floor to 1 at its top. The floor is 0, or the lowest row if below."""
        floor = min(0.0, self.curve.values.min())
        if self.top <= floor:  # never anything but 0, or but one fine
            return 0.0 if self.final == 0 else 1.0
        return float((self.final - floor) / (self.top - floor))

    @property
    def standing(self) -> Standing:
        if self.share < (LOW if self.is_top_sure else LOW_BESIDE_BEST):
            return "low"
        if not self.is_top_sure:
            return "unknown"
        return "top" if self.share >= NEAR_TOP else "short"

    def __str__(self) -> str:
        start = f"{self.name} ends at {figure(self.final)}"
        if not self.curve.values.any():
            return f"{self.name} was never earned."
        if self.is_top_sure:
            return f"{start} of a possible {figure(self.top)}{self.basis}."
        if self.standing == "low":
            return f"{start}, although {figure(self.top)} can be earned{self.basis}."
        return f"{start}; the log cannot tell whether this is the top."


def role_of(log: RunLog, name: str) -> Role:
    """Return whether a reward function scores the task, the format or a fault, guessing from its name if need be."""
    if built_in := _built_in(log, name):
        return built_in[0]
    patterns: dict[Role, re.Pattern[str]] = {"penalty": PENALTY, "form": FORM, "task": TASK}
    return next((role for role, pattern in patterns.items() if pattern.search(name)), "other")


def should_pay(log: RunLog, name: str) -> bool:
    """Return whether a reward function is meant to be earned, unlike a penalty or a function without weight."""
    return log.settings.weight(name) > 0 and role_of(log, name) != "penalty"


@lru_cache(maxsize=1)  # several checks ask about one log
def task_levels(log: RunLog) -> tuple[Level, ...]:
    """Return the levels of the rewards that score the task, or else those of the nearest role, or else the total's."""
    curves = {name: curve for name, curve in log.rewards.items() if curve}
    for role in ("task", "other", "form"):
        # A task's reward that has no weight is there to be watched.
        weights = {name: log.settings.weight(name) for name in curves if role_of(log, name) == role}
        if names := [name for name, weight in weights.items() if weight > 0 or (weight == 0 and role == "task")]:
            return tuple(_level(log, name, curves[name]) for name in names)
    total = log[Metric.REWARD]
    return (_level(log, "The reward", total),) if total and log.kind == "rl" and not curves else ()


def failed_tasks(log: RunLog, has_failed: Callable[[Level], bool]) -> list[Level]:
    """Return the task's rewards for which `has_failed` holds.

    If no name shows which reward is the task's, all must have failed, because one of them may be a rare bonus.
    """
    levels = task_levels(log)
    failed = list(filter(has_failed, levels))
    return failed if len(failed) == len(levels) or levels[0].role == "task" else []


def standing(log: RunLog) -> Standing:
    """Return how high a run ends on its task. It is "top" only if every reward of the task is known to be."""
    if failed_tasks(log, lambda level: level.standing == "low"):
        return "low"
    standings = {level.standing for level in task_levels(log)}
    return "top" if standings == {"top"} else "short" if standings & {"short", "low"} else "unknown"


def describe_levels(log: RunLog) -> str:
    """Say in sentences where each reward of the task ends, compared with its highest possible value."""
    return " ".join(map(str, task_levels(log)))


def _built_in(log: RunLog, name: str) -> tuple[Role, float | None] | None:
    return BUILT_IN.get(log.settings.reward_uses.get(name, ""))


def _level(log: RunLog, name: str, curve: Series) -> Level:
    role, final, best = role_of(log, name), curve.ending.mean, curve.values.max()
    with_top = partial(Level, name, role, curve, final)
    if (built_in := _built_in(log, name)) and built_in[1] is not None:
        return with_top(built_in[1], "", True)
    spread = log[f"rewards/{name}/std" if log.rewards else Metric.REWARD_SPREAD]
    has_spread = np.array_equal(spread.steps, curve.steps) and curve.values.min() >= 0 < best
    if has_spread and (prize := _binary_reward(curve, spread)):
        # Any other value may be partial credit, beside a full mark that was never earned.
        is_sure = prize == 1 or (role == "task" and prize > 1)
        return with_top(prize, " (its spread shows that answers earn that or 0)", is_sure)
    # If all rewards are tiny, they were probably scaled down, and then a name says nothing of the top.
    has_usual_scale = any(other.values.max(initial=0) >= 0.1 for other in log.rewards.values())
    if role == "task" and not built_in and curve.values.min() >= 0 and best <= 1 and has_usual_scale:
        return with_top(1, " (going by its name)", True)
    if has_spread and (rare := _rare_prize(curve, spread, final)) > best:
        return with_top(rare, " (as its spread shows)", False)
    return with_top(best, f" (the mean at step {curve.steps[curve.values.argmax()]:,})", False)


def _binary_reward(curve: Series, spread: Series) -> float | None:
    """Return c if a reward seems to give only 0 or c, which makes each row's variance mean x (c - mean)."""
    means, variances = curve.values, spread.values**2
    if np.count_nonzero(variances) < 5:
        return None
    mark = max(means.max(), np.sum(means**2 + variances) / means.sum())
    if np.abs(variances - means * (mark - means)).sum() > 0.2 * variances.sum():
        return None
    # Sample variances are a little too large, and those of rows that average several steps too small.
    whole = round(mark)
    return float(whole if whole >= means.max() and abs(mark - whole) < 0.15 * whole else mark)


def _rare_prize(curve: Series, spread: Series, final: float) -> float:
    """Estimate a high score that only a few answers earned, from rows whose spread is far above their mean.

    For rewards of 0 or more, the highest is at least the mean square over the mean. Without such rows, return 0.
    """
    is_skewed = (spread.values > 2 * curve.values) & (curve.values > 0)
    if is_skewed.sum() < 3:
        return 0.0
    means, spreads = curve.values[is_skewed], spread.values[is_skewed]
    if final > np.median(means + spreads / 2):  # the spread may have come from fines
        return 0.0
    return float(np.median(means + spreads**2 / means))
