"""Check each reward function, for a score that never changes and for errors."""

from collections.abc import Mapping

import numpy as np

from grouptune.doctor.findings import Finding, Severity, figure, finding
from grouptune.doctor.levels import failed_tasks, role_of, should_pay, task_levels
from grouptune.doctor.log import REWARD_FAILURES, Metric, RunLog, Series
from grouptune.doctor.statistics import PATIENCE, rises

ROUNDING = 1e-6  # of a mean in fp32, as a share of it


def dead_reward(log: RunLog) -> Finding | None:
    """Detect a reward function that almost always gives the same score, whether 0 or another."""
    curves = log.rewards or {"reward": log[Metric.REWARD]}
    constants = {name: _constant_score(log, name, curve) for name, curve in curves.items()}
    dead = {name: value for name, value in constants.items() if value is not None and is_a_fault(log, name, value)}
    if not dead:
        return None
    resting = {name: curves[name][_distance(curves[name], value).values == 0] for name, value in dead.items()}
    evidence = " ".join(
        f"{name} has a mean of {figure(curves[name].mean)}, and is {figure(value)} in {len(resting[name]):,} of "
        f"{len(curves[name]):,} logged steps."
        for name, value in dead.items()
    )
    is_any_alive = any(constants[name] is None for name, curve in curves.items() if curve and should_pay(log, name))
    severity: Severity = "error" if not is_any_alive and log.ties and log.ties.mean > 0.9 else "warning"
    shown = [*(curves[name] for name in dead), *([log[Metric.REWARD]] if len(log.rewards) == 1 else [])]
    first = min((resting[name] or curves[name]).span[0] for name in dead)
    return finding(log, dead_case(log, dead), severity, (first, shown[0].span[1]), evidence, *shown)


def is_a_fault(log: RunLog, name: str, score: float) -> bool:
    """Return whether a function should not give every answer this score.

    A format may be mastered from the start, and a penalty may never be due.
    """
    if score == 0:
        return should_pay(log, name)
    is_side_issue = role_of(log, name) in ("form", "penalty") and name not in {task.name for task in task_levels(log)}
    return log.settings.weight(name) != 0 and not (score > 0 and is_side_issue)


def dead_case(log: RunLog, dead: Mapping[str, float]) -> str:
    """Choose the catalogue's text for dead functions, given the score of each. The task's own matters most."""
    tasks = [level.name for level in failed_tasks(log, lambda level: level.name in dead)] if log.rewards else [*dead]
    if tasks:
        return "dead_reward/constant" if all(dead[name] for name in tasks) else "dead_reward"
    return "dead_reward/constant_side" if all(dead.values()) else "dead_reward/side"


def reward_errors(log: RunLog) -> Finding | None:
    """Detect a reward function, an environment or an agent that raises, times out or gives no score."""
    failures = {
        f"{name} {verb}": counts
        for name in log.rewards
        for suffix, verb in REWARD_FAILURES.items()
        if (counts := log[f"rewards/{name}/{suffix}"]).values.any()
    }
    if (lost := log["environment/errors"]).values.any():
        failures["The environment or agent failed on"] = lost
    if not failures:
        return _function_without_scores(log)
    evidence = " ".join(
        f"{what} {figure(counts.mean)} answers a step, in {np.count_nonzero(counts.values):,} of {len(counts):,} "
        "logged steps."
        for what, counts in failures.items()
    )
    if (unscored := log[Metric.UNSCORED]).values.any():
        evidence += f" {unscored.mean:.1%} of all answers went unscored."
    is_common = any(len(counts) >= 3 and counts.tail(0.5, 3).median >= 1 for counts in failures.values())
    steps = np.concatenate([counts.steps[counts.values != 0] for counts in failures.values()])
    span = int(steps.min()), int(steps.max())
    case = "reward_errors/episodes" if len(failures) == 1 and lost.values.any() else "reward_errors"
    return finding(log, case, "warning" if is_common else "info", span, evidence, *failures.values())


def _function_without_scores(log: RunLog) -> Finding | None:
    """Detect a reward function that never gives a score, while the total reward is still a number."""
    silent = {name: log.as_logged(curve.name) for name, curve in log.rewards.items() if not curve}
    if not silent or not log[Metric.REWARD] or (longest := max(silent.values(), key=len)).duration < PATIENCE:
        return None
    evidence = " ".join(f"{name} has no score in any of {len(curve):,} logged steps." for name, curve in silent.items())
    return finding(log, "reward_errors/silent", "warning", longest.span, evidence, *silent.values())


def _constant_score(log: RunLog, name: str, curve: Series) -> float | None:
    """Return the score that a function has given to nearly all answers, or None if its scores differ."""
    if curve.duration < PATIENCE:
        return None
    spread = log[f"rewards/{name}/std"] or (Series() if len(log.rewards) > 1 else log[Metric.REWARD_SPREAD])
    score = 0.0 if curve.values.min() == 0 else curve.median
    distance = _distance(curve, score)
    resting = distance[distance.values == 0]
    # A level mean may hide scores that differ, as after normalising.
    if (spread[np.isin(spread.steps, resting.steps)].values > ROUNDING * abs(score)).any():
        return None
    if len(resting) == len(curve):
        return score
    if score >= 0 and (curve.values[distance.values > 0] < score).any():  # it is the top, and seldom missed
        return None
    is_usual = score == 0 or len(resting) > len(curve) / 2
    return score if is_usual and _seldom_fires(log, distance, log[f"rewards/{name}/std"]) else None


def _distance(curve: Series, score: float) -> Series:
    distances = np.abs(curve.values - score)
    return curve.with_values(np.where(distances > ROUNDING * abs(score), distances, 0.0))


def _seldom_fires(log: RunLog, curve: Series, spread: Series) -> bool:
    """Return whether a reward that is mostly 0 is earned too seldom to teach, and is not taking off."""
    is_taking_off = curve[-5:].median > 5 * curve.mean or rises(curve, 0.01)
    if curve.duration < 2 * PATIENCE or is_taking_off:
        return False
    if np.array_equal(spread.steps, curve.steps) and len(curve) == curve.duration:
        # A reward of 0 or c that fires on a share q of the answers has mean² / (mean² + variance) = q.
        fired = curve.positive.values**2
        return bool(np.sum(fired / (fired + spread.values[curve.values > 0] ** 2)) / len(curve) < 0.01)
    total_spread = log[Metric.REWARD_SPREAD]
    is_negligible = bool(total_spread) and curve.mean < 0.02 * total_spread.mean
    return bool(np.mean(curve.values > 0) <= (0.5 if is_negligible else 0.05))
