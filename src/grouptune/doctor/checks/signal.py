"""Check the learning signal for tied groups, entropy collapse, constant answers, and dead or failing rewards."""

import numpy as np

from grouptune.doctor.findings import Finding, Severity, figure, finding
from grouptune.doctor.levels import describe_levels, should_pay, standing, task_levels
from grouptune.doctor.log import REWARD_FAILURES, Metric, RunLog, Series
from grouptune.doctor.statistics import AMPLE_STEPS, PATIENCE, change_point, level, rises


def no_signal(log: RunLog) -> Finding | None:
    """Detect a run in which most groups have equal rewards, and so give no gradient."""
    return _stuck_at_a_low_reward(log) or _groups_tie(log)


def _stuck_at_a_low_reward(log: RunLog) -> Finding | None:
    """Detect groups whose answers once differed and now tie, far below the top of the task's reward."""
    if standing(log) != "low" or len(ties := _agreement(log)) < 5:
        return None
    tied = ties[change_point(ties.values) :]
    if len(tied) < 3 or tied.duration < PATIENCE or min(tied.mean, tied.tail(0.25, 3).mean) < 0.75:
        return None
    curves = [task.curve for task in task_levels(log) if task.standing == "low"]
    if ties[: -len(tied)].mean >= 0.75 or any(rises(curve.between(*tied.span).tail(0.75), 0.01) for curve in curves):
        return None
    agree = f"{tied.mean:.0%} of the groups tie" if log[Metric.TIES] else "the rewards of a group hardly differ"
    evidence = f"From step {tied.span[0]:,} on, {agree}. {describe_levels(log)}"
    return finding(log, "no_signal/stuck", "warning", tied.span, evidence, *curves, log.ties)


def _agreement(log: RunLog) -> Series:
    """Return the share of groups that tie. If it is not logged, return 1 where the rewards' spread has collapsed."""
    if log[Metric.TIES] or not (spread := log[Metric.REWARD_SPREAD]):
        return log.ties
    return spread.with_values((spread.values <= 0.15 * np.quantile(spread.head(0.25).values, 0.9)).astype(float))


def _groups_tie(log: RunLog) -> Finding | None:
    ties = log.ties
    if len(ties) < 3 or ties.duration < PATIENCE:
        return None
    has_risen = rises(log[Metric.REWARD], 0.01)
    # Binary rewards tie in half of the groups of many a healthy run, so a run that learns gets more room.
    limit = 0.8 if has_risen or ties.duration < AMPLE_STEPS else 0.6
    from_the_start = min(ties.mean, ties.head(0.25).mean + 0.1) >= limit
    tied = ties if from_the_start else ties[change_point(ties.values) :]
    if len(tied) < 3 or tied.duration < PATIENCE or tied.mean < (limit if from_the_start else 0.8):
        return None
    if tied.tail(0.25, 5).mean < 0.5 or not level(tied).exceeds(0.5, 0.02):
        return None
    if log[Metric.TIES]:
        evidence = f"In {tied.mean:.0%} of the groups every answer has the same reward."
    else:
        evidence = f"{int(tied.values.sum()):,} of {len(tied):,} logged steps have no spread in reward."
    evidence = f"{evidence} {describe_levels(log)}".rstrip()
    if has_risen and not from_the_start and standing(log) != "low":
        case = "no_signal/learned" if standing(log) == "top" else "no_signal/settled"
        return finding(log, case, _severity_after_a_rise(log, tied), tied.span, evidence, ties)
    return finding(log, "no_signal", "warning", tied.span, evidence, ties)


def entropy_collapse(log: RunLog) -> Finding | None:
    """Detect entropy that has fallen to a fraction of its start while most groups tie."""
    entropy = log.entropy
    if log.kind != "rl" or len(entropy) < 8:
        return None
    # The first row counts alone too, since a collapse may be over by the second.
    start = max(entropy.values[0], entropy[: min(5, max(1, len(entropy) // 10))].median)
    if start <= 0 or entropy.tail(0.1, 5).median > start / 4:
        return None
    is_high = entropy.values >= start / 2
    is_low = (entropy.values <= start / 4) & (np.arange(len(entropy)) > is_high.argmax())
    low = entropy[int(is_low.argmax()) :]
    ties = log.ties.between(*low.span)
    if not is_low.any() or len(low) < 5 or not ties or (tied := ties.tail(0.5, 5).mean) < 0.6:
        return None
    # Learning a task makes a policy certain too, but not within a handful of updates.
    soon = entropy.between(low.span[0], entropy.steps[is_high & (entropy.steps < low.span[0])][-1] + 5)
    is_sudden = bool(soon) and soon.values.min() <= start / 50
    evidence = f"Entropy fell from {figure(start)} to {figure(low.tail(0.5).median)}, and {tied:.0%} of the groups tie."
    if not is_sudden and rises(log[Metric.REWARD], 0.01) and standing(log) != "low":
        return finding(log, "entropy_collapse/risen", _severity_after_a_rise(log, low), low.span, evidence, entropy)
    case = "entropy_collapse/sudden" if is_sudden else "entropy_collapse"
    severity: Severity = "error" if is_sudden and standing(log) == "low" else "warning"
    return finding(log, case, severity, low.span, evidence, entropy)


def constant_answer(log: RunLog) -> Finding | None:
    """Detect a policy that gives the same answer to nearly every prompt."""
    share = log[Metric.COMMONEST_ANSWER]
    # The prompts of one step may share their right answer by chance, but not those of a dozen steps in a row.
    same = share.trailing(share.values >= 0.75)
    if len(same) < 3 or same.duration < max(12, share.duration / 10) or same.mean < 0.9:
        return None
    evidence = f"{same.mean:.0%} of each step's answers are the same text, although the prompts differ."
    return finding(log, "constant_answer", "warning", same.span, evidence, share)


def dead_reward(log: RunLog) -> Finding | None:
    """Detect a reward function that almost always gives 0."""
    curves = log.rewards or {"reward": log[Metric.REWARD]}
    paying = {name: curve for name, curve in curves.items() if curve and should_pay(log, name)}
    dead = {name: curve for name, curve in paying.items() if _is_dead(log, name, curve)}
    if not dead:
        return None
    evidence = " ".join(
        f"{name} has a mean of {figure(curve.mean)}, and is 0 in {(curve.values == 0).sum():,} of {len(curve):,} "
        "logged steps."
        for name, curve in dead.items()
    )
    severity: Severity = "error" if len(dead) == len(paying) and log.ties and log.ties.mean > 0.9 else "warning"
    shown = [*dead.values(), *([log[Metric.REWARD]] if len(log.rewards) == 1 else [])]
    return finding(log, "dead_reward", severity, shown[0].span, evidence, *shown)


def reward_errors(log: RunLog) -> Finding | None:
    """Detect a reward function or an environment that raises, times out or gives no score."""
    failures = {
        f"{name} {verb}": counts
        for name in log.rewards
        for suffix, verb in REWARD_FAILURES.items()
        if (counts := log[f"rewards/{name}/{suffix}"]).values.any()
    }
    if (lost := log["environment/errors"]).values.any():
        failures["The environment failed on"] = lost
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
    return finding(log, "reward_errors", "warning" if is_common else "info", span, evidence, *failures.values())


def _function_without_scores(log: RunLog) -> Finding | None:
    """Detect a reward function that never gives a score, while the total reward is still a number."""
    silent = {name: log.as_logged(curve.name) for name, curve in log.rewards.items() if not curve}
    if not silent or not log[Metric.REWARD] or (longest := max(silent.values(), key=len)).duration < PATIENCE:
        return None
    evidence = " ".join(f"{name} has no score in any of {len(curve):,} logged steps." for name, curve in silent.items())
    return finding(log, "reward_errors/silent", "warning", longest.span, evidence, *silent.values())


def _severity_after_a_rise(log: RunLog, stretch: Series) -> Severity:
    """Rate a stretch of ties or low entropy, which are normal after learning unless they stall much of the run."""
    is_long = stretch.duration >= max(AMPLE_STEPS, log.steps / 2)
    return "warning" if is_long and not rises(log[Metric.REWARD].between(*stretch.span)) else "info"


def _is_dead(log: RunLog, name: str, curve: Series) -> bool:
    if curve.duration < PATIENCE or curve.values.min() < 0:
        return False
    spread = log[f"rewards/{name}/std"]
    if not curve.values.any():
        return not spread.values.any()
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
