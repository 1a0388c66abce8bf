"""Check for a reward or loss that does not improve, has levelled off, or improves on something other than the task."""

import numpy as np

from grouptune.doctor.findings import Finding, Severity, figure, finding
from grouptune.doctor.levels import UNEARNED, Level, describe_levels, failed_tasks, role_of, standing, task_levels
from grouptune.doctor.log import Metric, RunLog, Series
from grouptune.doctor.scores import held_out_fall, held_out_gain, is_negligible_rise, training_loss_around
from grouptune.doctor.statistics import AMPLE_STEPS, MIN_ROWS, MIN_STEPS, falls, noise, rises, rolling_mean, trend

AMPLE_ROWS = 30
WORTHWHILE = 0.15  # the smallest gain that matters, as a share of a reward's top
HIGHEST_USUAL_RATE = 5e-4  # of an adapter
SURE_OF_SMALL_GAIN = 0.002  # the p-value that a gain needs once it is known to be less than worthwhile


def too_short(log: RunLog) -> Finding | None:
    """Detect a log with too few rows or steps to show a trend."""
    curve = log.as_logged(Metric.REWARD if log.kind == "rl" else Metric.LOSS)
    if _can_show_trends(curve):
        return None
    has_steps, lacks = (curve.duration if len(curve) > 1 else log.steps), []
    if len(curve) < MIN_ROWS:
        lacks.append(f"{len(curve)} of the {MIN_ROWS} training rows")
    if has_steps < MIN_STEPS:
        lacks.append(f"{has_steps} of the {MIN_STEPS} steps")
    evidence = f"The log has {' and '.join(lacks)} that a trend needs."
    case = "too_short" if has_steps < MIN_STEPS else "too_short/rows"
    return finding(log, case, "info", (min(1, log.steps), log.steps), evidence)


def reward_flat(log: RunLog) -> Finding | None:
    """Detect a reward that has not risen beyond its noise, in training or on held-out rows."""
    reward, spread = log[Metric.REWARD], log[Metric.REWARD_SPREAD]
    if not _can_show_trends(reward) or _is_warming_up(log) or (spread and not spread.values.any()):
        return None
    # Some trainers log a normalised total, which stays level while its only function rises.
    witnesses = [reward, *(log.rewards.values() if len(log.rewards) == 1 else ())]
    is_small = trend(reward).upper_bound(0.05) < (0.5 * spread.mean if spread else 0)
    p = SURE_OF_SMALL_GAIN if is_small else 0.05
    if any(rises(curve, p) for curve in witnesses) or rises(log[Metric.HELD_OUT_REWARD], 0.01) or held_out_gain(log):
        return None
    if _unlearned_tasks(log):
        return finding(log, "reward_flat/unlearned", "warning", reward.span, describe_levels(log), reward)
    case = "reward_flat/top" if standing(log) == "top" else "reward_flat"
    return _flat_finding(log, case, reward, is_small)


def loss_flat(log: RunLog) -> Finding | None:
    """Detect a supervised or preference loss that has not fallen beyond its noise."""
    loss = log[Metric.LOSS]
    if log.kind == "rl" or not _can_show_trends(loss) or not loss.values.any() or _is_warming_up(log):
        return None
    # Held-out rows are the same each time, so they show a gain that the training batches hide.
    if any(len(curve) > 1 and curve.values[-1] < 0.98 * curve.values[0] for curve in log.held_out_losses):
        return None
    largest_gain = trend(-loss).upper_bound(0.05)
    is_unmoved = any(len(curve) > 2 and np.ptp(curve.values) < 0.005 * curve.mean for curve in log.held_out_losses)
    # A preference loss starts at one value for every pair, so even a negligible fall is significant.
    is_unmoved |= log.kind == "preference" and bool(np.ptp(loss.values) < 0.02 * abs(loss.mean))
    if falls(loss) and not (is_unmoved and largest_gain < 0.15 * abs(loss.mean)):
        return None
    if factor := _missing_factor(log, loss):
        is_sure = is_unmoved or 0 < log.planned_steps <= log.steps or _is_ample(loss)
        evidence = _describe_flat("loss", loss)
        return finding(
            log, "loss_flat/still", "warning" if is_sure else "info", loss.span, evidence, loss, factor=factor
        )
    return _flat_finding(log, "loss_flat", loss, is_unmoved or largest_gain < 0.1 * abs(loss.mean))


def _missing_factor(log: RunLog, loss: Series) -> str:
    """Estimate by what factor the learning rate is too low, or return "" unless it is at least 10.

    Updates of a usual size make a level loss wobble. Tiny ones lower it smoothly, and in proportion to the rate.
    """
    smooth = [curve for curve in log.held_out_losses if len(curve) > 3 and (np.diff(curve.values) <= 0).all()]
    curve, rate = smooth[0] if smooth else loss, log[Metric.LEARNING_RATE]
    if not rate or not (smooth or log.kind == "preference"):
        return ""
    moved, size, peak = np.ptp(curve.values), abs(curve.mean), rate.values.max()
    return next((f"{n}" for n in (100, 30, 10) if n * moved <= 0.5 * size and n * peak <= HIGHEST_USUAL_RATE), "")


def saturated(log: RunLog) -> Finding | None:
    """Detect a reward that made nearly all of its gain in the first quarter of the run."""
    reward = log[Metric.REWARD]
    if not _can_show_trends(reward) or not rises(reward, 0.001):
        return None
    final, scatter = reward.tail(0.25).mean, noise(reward.tail(0.5).values)
    # The fewest first rows that show the gain clearly, since more would already hold a part of it.
    starts = ((rows, reward[:rows].mean) for rows in (1, 3, 9, 27) if rows <= len(reward) / 8)
    start = next((mean for rows, mean in starts if final - mean > (0.5 + 4 / rows**0.5) * scatter), None)
    if start is None:
        return None
    gain = final - start
    width = int(np.clip((scatter / (0.05 * gain)) ** 2, 1, max(1, len(reward) // 20)))
    width = max(width, len(reward) // 50)
    learned = int(np.argmax(rolling_mean(reward.values, width) >= start + 0.9 * gain)) + width // 2
    after = reward[learned + 1 :]
    if len(after) < 8 or after.duration < 0.75 * reward.duration:
        return None
    if abs(final - after.head(0.25).mean) > 0.1 * gain + 2 * scatter / (len(after) / 4) ** 0.5:
        return None
    # While answers still differ as much as before, this may be a plateau that the run will leave.
    exhausted = _answers_agree(log, after)
    if standing(log) == "low" and (exhausted or _unlearned_tasks(log)):  # `no_signal` and `proxy_wins` report these
        return None
    held_out = log[Metric.HELD_OUT_REWARD].between(*after.span)
    still_gains = len(held_out) >= 4 and trend(held_out).exceeds(0.2 * gain, 0.05)
    if after.duration < (20 if exhausted else 2 * AMPLE_STEPS) or still_gains:
        return None
    evidence = (
        f"The reward went from {figure(reward.beginning.mean)} to about {figure(after[: max(width, 10)].mean)} "
        f"by step {reward.steps[learned]:,}. "
        f"After {after.span[1] - reward.steps[learned]:,} more steps it is {figure(reward.ending.mean)}. "
        f"{describe_levels(log)}"
    )
    severity: Severity = "warning" if exhausted and after.duration >= AMPLE_STEPS else "info"
    case = {"top": "saturated", "unknown": "saturated/unknown"}.get(standing(log), "saturated/short")
    return finding(log, case, severity, (int(reward.steps[learned]), after.span[1]), evidence, reward)


def proxy_wins(log: RunLog) -> Finding | None:
    """Detect a total reward that rises while the task's own reward, or the held-out one, does not."""
    reward = log[Metric.REWARD]
    if len(reward) < 5 or not rises(reward):  # no stricter than `reward_flat`, so that no run falls between the two
        return None
    found = _task_was_traded(log, reward) or _task_was_never_learned(log, reward)
    if not found and (fall := held_out_fall(log)):
        held_out = log[Metric.HELD_OUT_REWARD]
        evidence = f"{fall} The training reward is {_start_and_end(reward)}."
        return finding(log, "proxy_wins/held_out", "warning", held_out.span, evidence, held_out)
    if found or not _can_show_trends(reward):
        return found
    return _only_form_rises(log, reward) or _only_training_reward_rises(log, reward)


def overfitting(log: RunLog) -> Finding | None:
    """Detect a held-out loss that has risen from its best while the training loss still falls."""
    if log.kind == "rl":  # a policy loss measures nothing
        return None
    findings = [found for curve in log.held_out_losses if (found := _held_out_loss_rose(log, curve))]
    return max(findings, key=lambda found: found.is_at_least("warning"), default=None)


def _unlearned_tasks(log: RunLog) -> list[Level]:
    """Return the task's rewards that end near 0 and are not rising. One that is always 0 is left to `dead_reward`."""
    return [
        level
        for level in failed_tasks(log, lambda level: level.share < UNEARNED)
        if level.curve.duration >= MIN_STEPS
        and level.curve.values.any()
        and not (rises(level.curve.tail(0.5), 0.01) and level.final > 3 * level.curve.head(0.5).mean)
    ]


def _can_show_trends(curve: Series) -> bool:
    return len(curve) >= MIN_ROWS and curve.duration >= MIN_STEPS


def _is_ample(curve: Series) -> bool:
    return len(curve) >= AMPLE_ROWS and curve.duration >= AMPLE_STEPS


def _is_warming_up(log: RunLog) -> bool:
    rate = log[Metric.LEARNING_RATE].values
    return len(rate) > 1 and bool(rate[-1] > rate[:-1].max())


def _start_and_end(curve: Series) -> str:
    return f"{figure(curve.head(0.25).mean)} in the first quarter and {figure(curve.tail(0.25).mean)} in the last"


def _describe_flat(name: str, curve: Series) -> str:
    return (
        f"The {name} is {_start_and_end(curve)} of {curve.duration:,} steps, "
        f"and varies by {figure(curve.values.std())} from row to row."
    )


def _flat_finding(log: RunLog, case: str, curve: Series, rules_out_a_gain: bool) -> Finding:
    evidence = _describe_flat(case.partition("_")[0], curve)
    is_sure = _is_ample(curve) or (rules_out_a_gain and (len(curve) >= AMPLE_ROWS or curve.duration >= AMPLE_STEPS))
    return finding(log, case, "warning" if is_sure else "info", curve.span, evidence, curve)


def _answers_agree(log: RunLog, after: Series) -> bool:
    ties, spread = log.ties.between(*after.span), log[Metric.REWARD_SPREAD]
    early, late = spread[spread.steps < after.span[0]], spread.between(*after.span)
    return bool((ties and ties.mean >= 0.75) or (early and late and late.mean < 0.4 * early.mean))


def _held_out_loss_rose(log: RunLog, held_out: Series) -> Finding | None:
    if len(held_out) < 2 or (best := int(held_out.values.argmin())) == len(held_out) - 1:
        return None
    lowest, later = held_out.values[best], held_out[best + 1 :]
    rise = later.tail(0.25).mean - lowest
    # Second differences remove the curve's slope. The lowest of n noisy values is about sqrt(2 ln n) deviations low.
    bends = np.abs(np.diff(held_out.values[int(len(held_out) >= 6) :], 2))  # the first fall is steep, and no noise
    scatter = 0.6 * np.median(bends) if len(held_out) >= 5 else 0.01 * abs(lowest)
    luck = scatter * np.sqrt(2 * np.log(len(held_out)))
    moves = np.diff(held_out.values)
    is_clean_turn = (moves[:best] < 0).all() and (moves[best:] > 0).all()
    if rise <= 0.0025 * abs(lowest) or not (is_clean_turn or rise > luck):
        return None
    then, now = training_loss_around(log, int(held_out.steps[best]), later.span[1])
    if not then or not now or now.mean >= then.mean or is_negligible_rise(log, held_out, best):
        return None
    if (
        then.span[0] > held_out.steps[best] and now.mean >= lowest
    ):  # it may only be mending what the first updates broke
        return None
    is_clear = rise > max(luck + 2 * scatter, (0.03 if len(later) > 1 else 0.1) * abs(lowest))
    is_clear |= len(later) >= 3 and later.tail(0.5).values.min() - lowest > 0.1 * abs(lowest)
    evidence = (
        f"{held_out.name} is best at step {held_out.steps[best]:,} ({lowest:.4g}) and ends at {later.values[-1]:.4g}, "
        f"while the training loss falls from {figure(then.mean)} to {figure(now.mean)}."
    )
    steps = (int(held_out.steps[best]), later.span[1])
    return finding(log, "overfitting", "warning" if is_clear else "info", steps, evidence, held_out)


def _rising_proxy(log: RunLog, p: float) -> str | None:
    """Return the name of the reward that rose most, among those that do not score the task."""
    tasks = {level.name for level in task_levels(log)}
    gains = {
        name: log.settings.weight(name) * (curve.tail(0.25).mean - curve.head(0.1).mean)
        for name, curve in log.rewards.items()
        if name not in tasks and log.settings.weight(name) > 0 and rises(curve, p)
    }
    return max(gains, key=gains.__getitem__, default=None)


def _describe_both(log: RunLog, proxy: str, task: Level) -> str:
    return f"{proxy} is {_start_and_end(log.rewards[proxy])}, while {task.name} is {_start_and_end(task.curve)}."


def _task_was_traded(log: RunLog, total: Series) -> Finding | None:
    lost = [level for level in task_levels(log) if level.role == "task" and _has_lost_half(level)]
    if not lost or not (proxy := _rising_proxy(log, 0.001)):
        return None
    task, gamed = lost[0], log.rewards[proxy]
    evidence = (
        f"{proxy} rose from {figure(gamed.beginning.mean)} to {figure(gamed.ending.mean)}, while {task.name} "
        f"fell from {figure(task.curve.beginning.mean)} to {figure(task.final)}."
    )
    return finding(log, "proxy_wins/gamed", "warning", total.span, evidence, gamed, task.curve)


def _has_lost_half(level: Level) -> bool:
    floor = min(0.0, level.curve.values.min())
    return falls(level.curve, 0.01) and level.final - floor < 0.5 * (level.curve.head(0.1).mean - floor)


def _task_was_never_learned(log: RunLog, total: Series) -> Finding | None:
    if not (tasks := _unlearned_tasks(log)) or not (proxy := _rising_proxy(log, 0.01)):
        return None
    evidence = " ".join([_describe_both(log, proxy, tasks[0]), *map(str, tasks)])
    return finding(log, "proxy_wins/unlearned", "warning", total.span, evidence, tasks[0].curve, log.rewards[proxy])


def _only_form_rises(log: RunLog, total: Series) -> Finding | None:
    varying = [level for level in task_levels(log) if len(level.curve) >= MIN_ROWS and np.ptp(level.curve.values)]
    tasks = [level for level in varying if level.role != "form"]
    form = [name for name, curve in log.rewards.items() if role_of(log, name) == "form" and rises(curve, 0.001)]
    improves = (rises(task.curve) or rises(log[f"eval_{task.curve.name}"]) for task in tasks)
    if not form or not tasks or standing(log) == "top" or any(improves):
        return None
    is_flat = all(task.is_top_sure and trend(task.curve).upper_bound(0.05) < WORTHWHILE * task.top for task in tasks)
    severity: Severity = "warning" if _is_ample(total) or (len(total) >= AMPLE_ROWS and is_flat) else "info"
    evidence = f"{_describe_both(log, form[0], tasks[0])} {tasks[0]}"
    return finding(log, "proxy_wins", severity, total.span, evidence, log.rewards[form[0]], tasks[0].curve)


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
    evidence = f"The training reward is {_start_and_end(seen)}, while the held-out one is {_start_and_end(held_out)}."
    return finding(log, "proxy_wins/held_out", "warning" if _is_ample(seen) else "info", seen.span, evidence, held_out)
