"""Checks that a rising reward is a gain on the task, and not on form, a flaw or the training prompts alone."""

import numpy as np

from grouptune.doctor.advice import Case, diagnosis, finding
from grouptune.doctor.checks.gains import held_out_fall
from grouptune.doctor.checks.levels import Level, role_of, standing, task_levels
from grouptune.doctor.checks.progress import (
    AMPLE_ROWS,
    is_ample,
    is_long_enough_for_trends,
    start_and_end,
    unlearned_tasks,
)
from grouptune.doctor.findings import Finding, Severity, figure
from grouptune.doctor.readers.names import Metric
from grouptune.doctor.readers.series import Series
from grouptune.doctor.readers.trainer_state import RunLog
from grouptune.doctor.statistics import MIN_ROWS, falls, rises, trend

WORTHWHILE_GAIN = 0.15  # of a reward's top


@diagnosis(
    "The reward rises, but not on the task",
    rank=140,
    usual=(
        "Form is easier to learn than the task, and is paid for by itself. The task's reward may also be noise.",
        "Read {answers}, and check that the gold answers belong to their rows. Then lower {weights}, or pay for "
        "form only when the answer is right.",
    ),
    unlearned=Case(
        "Right answers are too rare to learn from: the task is beyond the model, or its reward misses them. The "
        "other rewards hide that.",
        "Read {answers} to see that right ones are paid. Teach the task with SFT first, or start with easier "
        "prompts or a stronger model.",
        title="The task was never learned",
        explains=("no_signal", "entropy_collapse", "constant_answer"),
    ),
    gamed=Case(
        "The policy found a way to earn one reward that costs it the task.",
        "Read {answers}. Take the rising reward out, or lower {weights} 10 times, or pay it only when the answer "
        "is right.",
        title="A reward is being gamed",
        explains=("truncation", "length_drift", "no_signal", "entropy_collapse", "constant_answer", "dead_reward"),
    ),
    held_out=(
        "The policy is learning the training prompts or a flaw of the reward, and not the task.",
        "Read {answers}. Add more prompts, and keep the best checkpoint with {keep_best}.",
    ),
)
def proxy_wins(log: RunLog) -> Finding | None:
    reward = log[Metric.REWARD]
    if len(reward) < 5 or not rises(reward):  # no stricter than `reward_flat`, so that no run falls between the two
        return None
    found = _task_was_traded(log, reward) or _task_was_never_learned(log, reward)
    if not found and (fall := held_out_fall(log)):
        held_out = log[Metric.HELD_OUT_REWARD]
        evidence = f"{fall} The training reward is {start_and_end(reward)}."
        return finding(log, "proxy_wins/held_out", "warning", held_out.span, evidence, held_out)
    if found or not is_long_enough_for_trends(reward):
        return found
    return _only_form_rises(log, reward) or _only_training_reward_rises(log, reward)


def _rising_proxy(log: RunLog, p: float) -> str | None:
    """Of the rewards that do not stand for the task, the one that rose most."""
    tasks, weights = {level.name for level in task_levels(log)}, log.settings.get("reward_weights", {})
    gains = {
        name: weights.get(name, 1) * (curve.tail(0.25).mean - curve.head(0.1).mean)
        for name, curve in log.rewards.items()
        if name not in tasks and weights.get(name, 1) > 0 and rises(curve, p)
    }
    return max(gains, key=gains.__getitem__, default=None)


def _beside(log: RunLog, proxy: str, task: Level) -> str:
    return f"{proxy} is {start_and_end(log.rewards[proxy])}, while {task.name} is {start_and_end(task.curve)}."


def _task_was_traded(log: RunLog, total: Series) -> Finding | None:
    lost = [level for level in task_levels(log) if level.role == "task" and _has_lost_half(level)]
    if not lost or not (proxy := _rising_proxy(log, 0.001)):
        return None
    task, gamed = lost[0], log.rewards[proxy]
    evidence = (
        f"{proxy} rose from {figure(gamed.head(0.1).mean)} to {figure(gamed.tail(0.15).mean)}, while {task.name} "
        f"fell from {figure(task.curve.head(0.1).mean)} to {figure(task.final)}."
    )
    return finding(log, "proxy_wins/gamed", "warning", total.span, evidence, gamed, task.curve)


def _has_lost_half(level: Level) -> bool:
    floor = min(0.0, level.curve.values.min())
    return falls(level.curve, 0.01) and level.final - floor < 0.5 * (level.curve.head(0.1).mean - floor)


def _task_was_never_learned(log: RunLog, total: Series) -> Finding | None:
    if not (tasks := unlearned_tasks(log)) or not (proxy := _rising_proxy(log, 0.01)):
        return None
    evidence = " ".join([_beside(log, proxy, tasks[0]), *map(str, tasks)])
    return finding(log, "proxy_wins/unlearned", "warning", total.span, evidence, tasks[0].curve, log.rewards[proxy])


def _only_form_rises(log: RunLog, total: Series) -> Finding | None:
    tasks = [
        level
        for level in task_levels(log)
        if level.role != "form" and len(level.curve) >= MIN_ROWS and np.ptp(level.curve.values)
    ]
    form = [name for name, curve in log.rewards.items() if role_of(log, name) == "form" and rises(curve, 0.001)]
    if not form or not tasks or standing(log) == "top" or any(_improves(log, task) for task in tasks):
        return None
    is_sure = is_ample(total) or (len(total) >= AMPLE_ROWS and all(map(_rules_out_a_gain, tasks)))
    severity: Severity = "warning" if is_sure else "info"
    evidence = f"{_beside(log, form[0], tasks[0])} {tasks[0]}"
    return finding(log, "proxy_wins", severity, total.span, evidence, log.rewards[form[0]], tasks[0].curve)


def _rules_out_a_gain(task: Level) -> bool:
    return task.is_top_sure and trend(task.curve).upper_bound(0.05) < WORTHWHILE_GAIN * task.top


def _improves(log: RunLog, task: Level) -> bool:
    return rises(task.curve) or rises(log[f"eval_{task.curve.name}"])


def _only_training_reward_rises(log: RunLog, total: Series) -> Finding | None:
    held_out = log[Metric.HELD_OUT_REWARD]
    if len(held_out) < 4 or len(seen := total.between(*held_out.span)) < MIN_ROWS:
        return None
    # Greedy evaluation can start at the ceiling that sampling only then climbs to.
    if seen.tail(0.25).mean <= held_out.tail(0.25).mean:
        return None
    gain = trend(seen)
    if not gain.exceeds(0, 0.001) or rises(held_out) or trend(held_out).upper_bound(0.05) > 0.25 * gain.value:
        return None
    evidence = f"The training reward is {start_and_end(seen)}, while the held-out one is {start_and_end(held_out)}."
    return finding(log, "proxy_wins/held_out", "warning" if is_ample(seen) else "info", seen.span, evidence, held_out)
