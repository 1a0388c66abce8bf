"""Check the learning signal for tied groups, entropy collapse and constant answers."""

import numpy as np

from grouptune.doctor.findings import Finding, Severity, figure, finding
from grouptune.doctor.levels import UNEARNED, describe_levels, standing, task_levels
from grouptune.doctor.log import Metric, RunLog, Series
from grouptune.doctor.scores import held_out_gain, held_out_progress
from grouptune.doctor.statistics import AMPLE_STEPS, MIN_STEPS, PATIENCE, change_point, level, noise, rises

NEARLY_ALL = 0.8  # of the groups


def no_signal(log: RunLog) -> Finding | None:
    """Detect a run in which most groups have equal rewards, and so give no gradient."""
    return _learning_slowly(log) or _stuck_at_a_low_reward(log) or _groups_tie(log)


def _learning_slowly(log: RunLog) -> Finding | None:
    """Detect a run that gains although most of its groups tie, far below the top of the task's reward."""
    tied = log.ties.tail(0.5, PATIENCE)
    if standing(log) != "low" or len(tied) < 3 or tied.duration < PATIENCE:
        return None
    # If no group differs any more, the gain is a thing of the past.
    if not (tied.mean >= 0.7 and level(tied).exceeds(0.6, 0.05)) or tied.tail(0.5, 3).mean > 0.97:
        return None
    if not (progress := _progress(log, tied)):
        return None
    evidence = f"{progress} {_describe_ties(log, tied)}"
    return finding(log, "no_signal/slow", "warning", tied.span, evidence, tied, log[Metric.HELD_OUT_REWARD])


def _progress(log: RunLog, stretch: Series) -> str:
    """Say in a sentence that the task's score went on rising during a stretch, or return "" if it did not."""
    # A score that is next to nothing, or only recovering from a fall, is no sign of learning.
    tasks = [task for task in task_levels(log) if task.share >= UNEARNED]
    held_out = log[Metric.HELD_OUT_REWARD].values[-1:] if len(log.rewards) <= 1 else ()
    is_earned = tasks or any(score >= UNEARNED * task.top for task in task_levels(log) for score in held_out)
    if not is_earned or _has_lost_its_start(log[Metric.REWARD]):
        return ""
    rising = [task.name for task in tasks if rises(task.curve.between(*stretch.span), 0.01)]
    return held_out_progress(log, stretch.span[0]) or (f"{rising[0]} is still rising." if rising else "")


def _has_lost_its_start(reward: Series) -> bool:
    return len(reward) > 3 and reward.values[0] - reward.ending.mean > 3 * noise(reward[1:].values)


def _stuck_at_a_low_reward(log: RunLog) -> Finding | None:
    """Detect groups whose answers once differed and now tie, far below the top of the task's reward."""
    if standing(log) != "low" or len(ties := _agreement(log)) < 5:
        return None
    tied = ties[change_point(ties.values) :]
    before, share = ties[: -len(tied)], min(tied.mean, tied.tail(0.25, 3).mean)
    # While some groups still differ, only a long wait shows that nothing comes of them.
    least = 0.75 if tied.duration >= AMPLE_STEPS or not log[Metric.TIES] else 0.9
    if len(tied) < 3 or tied.duration < PATIENCE or share < least or before.mean >= 0.75:
        return None
    is_chance = tied.mean - before.mean < 3 * noise(tied.values) * (1 / len(before) + 1 / len(tied)) ** 0.5
    curves = [task.curve for task in task_levels(log) if task.standing == "low"]
    if is_chance or any(rises(curve.between(*tied.span).tail(0.75), 0.01) for curve in curves):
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
    # Binary rewards tie in half of the groups of many a healthy run, so a run that learns gets more room.
    without_a_gain = float(np.interp(ties.duration, [MIN_STEPS, AMPLE_STEPS], [NEARLY_ALL, 0.6]))
    limit = NEARLY_ALL if rises(log[Metric.REWARD], 0.01) or held_out_gain(log) else without_a_gain
    from_the_start = min(ties.mean, ties.head(0.25).mean + 0.1) >= limit
    tied = ties if from_the_start else ties[change_point(ties.values) :]
    if len(tied) < 3 or tied.duration < PATIENCE or tied.mean < (limit if from_the_start else NEARLY_ALL):
        return None
    if tied.tail(0.25, 5).mean < 0.5 or not level(tied).exceeds(0.5, 0.02):
        return None
    severity: Severity = "warning"
    case = "no_signal" if tied.mean >= NEARLY_ALL else "no_signal/many"
    if not from_the_start and _comes_with_learning(log, tied):
        case, severity = "no_signal/settled", _severity_after_a_rise(log, tied)
    if standing(log) == "top":
        case = "no_signal/learned"
    return finding(log, case, severity, tied.span, _describe_ties(log, tied), ties)


def _describe_ties(log: RunLog, tied: Series) -> str:
    if log[Metric.TIES]:
        share = f"In {tied.mean:.0%} of the groups every answer has the same reward."
    else:
        share = f"{int(tied.values.sum()):,} of {len(tied):,} logged steps have no spread in reward."
    return f"{share} {describe_levels(log)}".rstrip()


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
    if log.ties[:3].values.min() >= NEARLY_ALL and not (is_sudden and standing(log) == "low"):
        return None  # the groups tied before the entropy fell
    evidence = f"Entropy fell from {figure(start)} to {figure(low.tail(0.5).median)}, and {tied:.0%} of the groups tie."
    if not is_sudden and _comes_with_learning(log, low):
        return finding(log, "entropy_collapse/settled", _severity_after_a_rise(log, low), low.span, evidence, entropy)
    case = "entropy_collapse/sudden" if is_sudden else "entropy_collapse"
    severity: Severity = "error" if is_sudden and standing(log) == "low" else "warning"
    return finding(log, case, severity, low.span, evidence, entropy)


def constant_answer(log: RunLog) -> Finding | None:
    """Detect a policy that gives the same answer to nearly every prompt."""
    if not (share := log[Metric.COMMONEST_ANSWER]):
        return _constant_held_out_answer(log)
    # The prompts of one step may share their right answer by chance, but not those of a dozen steps in a row.
    same = share.trailing(share.values >= 0.75)
    if len(same) < 3 or same.duration < max(12, share.duration / 10) or same.mean < 0.9:
        return None
    evidence = f"{same.mean:.0%} of each step's answers are the same text, although the prompts differ."
    return finding(log, "constant_answer", "warning", same.span, evidence, share)


def _constant_held_out_answer(log: RunLog) -> Finding | None:
    """Detect the same from the last evaluation, for steps that have one prompt, as a small task of a mixture does."""
    share, ties = log["eval_frac_commonest_answer"], log.ties[-12:]
    if len(share) < 2 or share.values[-1] < 0.9 or len(ties) < 12 or ties.mean < 0.9 or standing(log) == "top":
        return None
    evidence = f"{share.values[-1]:.0%} of the held-out answers are the same text, although the prompts differ."
    return finding(log, "constant_answer", "warning", ties.span, evidence, share)


def _comes_with_learning(log: RunLog, stretch: Series) -> bool:
    """Return whether a stretch of ties or low entropy may just be what learning looks like.

    Unless the reward is low, this is assumed while the run is too short to show a trend.
    """
    if standing(log) == "low":
        return bool(_progress(log, stretch))
    p = 0.2 if stretch.duration < MIN_STEPS else 0.01
    return log.steps <= MIN_STEPS or rises(log[Metric.REWARD], p) or bool(held_out_progress(log))


def _severity_after_a_rise(log: RunLog, stretch: Series) -> Severity:
    """Rate a stretch of ties or low entropy, which are normal after learning unless they stall much of the run."""
    is_long = stretch.duration >= max(AMPLE_STEPS, log.steps / 2)
    return "warning" if is_long and not rises(log[Metric.REWARD].between(*stretch.span)) else "info"
