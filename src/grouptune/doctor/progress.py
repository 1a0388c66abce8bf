"""Checks on progress: a flat reward or loss, saturation, reward hacking and overfitting."""

import re

import numpy as np

from grouptune.doctor.advice import diagnosis, finding
from grouptune.doctor.findings import Finding, Severity, figure
from grouptune.doctor.statistics import MIN_ROWS, falls, noise, rises, rolling_mean, trend
from grouptune.runlog.names import Metric
from grouptune.runlog.reading import RunLog
from grouptune.runlog.series import Series

MIN_STEPS = 30
AMPLE_STEPS = 100  # many healthy runs show nothing for some dozens of steps
AMPLE_ROWS = 30
FORMAT_REWARD = re.compile(r"format|xml|json|structure|style|length|(?<![a-z])tags?(?![a-z])", re.IGNORECASE)


@diagnosis(
    "Too short to judge trends",
    rank=220,
    usual=(
        "A trend cannot be told from noise in so few rows.",
        "Train for longer, or lower {log_every}.",
    ),
)
def too_short(log: RunLog) -> Finding | None:
    curve = log.as_logged(Metric.REWARD if log.kind == "rl" else Metric.LOSS)
    if _is_long_enough_for_trends(curve):
        return None
    evidence = (
        f"The log has {len(curve)} of the {MIN_ROWS} training rows and {log.steps:,} of the {MIN_STEPS} steps "
        "that a trend needs."
    )
    return finding(log, "too_short", "info", (min(1, log.steps), log.steps), evidence)


@diagnosis(
    "The reward is not improving",
    rank=160,
    usual=(
        "The updates are too small or too noisy, or the reward does not tell better answers from worse.",
        "Read {answers} to see that better ones score higher. Then raise {rate} 3 to 10 times, or raise {batch}.",
    ),
)
def reward_flat(log: RunLog) -> Finding | None:
    reward, spread = log[Metric.REWARD], log[Metric.REWARD_SPREAD]
    if not _is_long_enough_for_trends(reward) or _is_warming_up(log) or (spread and not spread.values.any()):
        return None
    # Some trainers log a normalised total, which stays level while its only function rises.
    witnesses = [reward, *(log.rewards.values() if len(log.rewards) == 1 else ())]
    if any(map(rises, witnesses)) or rises(log[Metric.HELD_OUT_REWARD], 0.01):
        return None
    worthwhile_gain = 0.5 * spread.mean if spread else 0
    return _flat_finding(log, "reward_flat", reward, trend(reward).upper_bound(0.05) < worthwhile_gain)


@diagnosis(
    "The loss is not improving",
    rank=170,
    usual=(
        "The learning rate is too low, few weights are trainable, or the model fits these rows already.",
        "Raise {rate} 3 to 10 times. Check which weights are trainable and which tokens are trained on.",
    ),
)
def loss_flat(log: RunLog) -> Finding | None:
    loss = log[Metric.LOSS]
    if log.kind == "rl" or not _is_long_enough_for_trends(loss) or _is_warming_up(log) or falls(loss):
        return None
    # Held-out rows are the same each time, so they show a gain that the training batches hide.
    if any(len(curve) > 1 and curve.values[-1] < 0.98 * curve.values[0] for curve in log.held_out_losses):
        return None
    largest_gain = trend(loss.with_values(-loss.values)).upper_bound(0.05)
    return _flat_finding(log, "loss_flat", loss, largest_gain < 0.1 * abs(loss.mean))


@diagnosis(
    "Learning ended long before the run did",
    rank=100,
    explains=("no_signal", "entropy_collapse"),
    usual=(
        "The model has learned what these prompts and rewards can teach it.",
        "Lower {steps} and keep an early checkpoint. To gain more, add harder prompts or a stricter reward.",
    ),
)
def saturated(log: RunLog) -> Finding | None:
    reward = log[Metric.REWARD]
    if not _is_long_enough_for_trends(reward) or not rises(reward, 0.001):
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
    if after.duration < (20 if exhausted else 2 * AMPLE_STEPS) or _rises_on_held_out_rows(log, after, gain):
        return None
    evidence = (
        f"The reward went from {figure(start)} to about {figure(after[: max(width, 10)].mean)} "
        f"by step {reward.steps[learned]:,}. "
        f"After {after.span[1] - reward.steps[learned]:,} more steps it is {figure(final)}."
    )
    severity: Severity = "warning" if exhausted and after.duration >= AMPLE_STEPS else "info"
    return finding(log, "saturated", severity, (int(reward.steps[learned]), after.span[1]), evidence, reward)


@diagnosis(
    "The reward rises, but not on the task",
    rank=140,
    usual=(
        "Form is easier to learn than the task, and is paid for by itself.",
        "Lower {weights}, or pay for form only when the answer is right. Read {answers}.",
    ),
    held_out=(
        "The policy is learning the training prompts or a flaw of the reward, and not the task.",
        "Read {answers}. Add more prompts, and keep the best checkpoint with {keep_best}.",
    ),
)
def proxy_wins(log: RunLog) -> Finding | None:
    reward = log[Metric.REWARD]
    if not _is_long_enough_for_trends(reward) or not rises(reward, 0.01):
        return None
    return _only_format_reward_rises(log, reward) or _only_training_reward_rises(log, reward)


@diagnosis(
    "Held-out loss is past its best",
    rank=150,
    usual=(
        "The model is memorising the training rows.",
        "Use the checkpoint of the best step ({keep_best}). Lower {steps}, add data, or raise {decay}.",
    ),
)
def overfitting(log: RunLog) -> Finding | None:
    if log.kind == "rl":  # a policy loss measures nothing
        return None
    findings = [found for curve in log.held_out_losses if (found := _held_out_loss_rose(log, curve))]
    return max(findings, key=lambda found: found.is_at_least("warning"), default=None)


def _is_long_enough_for_trends(curve: Series) -> bool:
    return len(curve) >= MIN_ROWS and curve.duration >= MIN_STEPS


def _is_ample(curve: Series) -> bool:
    return len(curve) >= AMPLE_ROWS and curve.duration >= AMPLE_STEPS


def _is_warming_up(log: RunLog) -> bool:
    rate = log[Metric.LEARNING_RATE].values
    return len(rate) > 1 and bool(rate[-1] > rate[:-1].max())


def _start_and_end(curve: Series) -> str:
    return f"{figure(curve.head(0.25).mean)} in the first quarter and {figure(curve.tail(0.25).mean)} in the last"


def _flat_finding(log: RunLog, code: str, curve: Series, rules_out_a_gain: bool) -> Finding:
    evidence = (
        f"The {code.removesuffix('_flat')} is {_start_and_end(curve)} of {curve.duration:,} steps, "
        f"and varies by {figure(curve.values.std())} from row to row."
    )
    is_sure = _is_ample(curve) or (rules_out_a_gain and (len(curve) >= AMPLE_ROWS or curve.duration >= AMPLE_STEPS))
    return finding(log, code, "warning" if is_sure else "info", curve.span, evidence, curve)


def _answers_agree(log: RunLog, after: Series) -> bool:
    ties, spread = log.ties.between(*after.span), log[Metric.REWARD_SPREAD]
    early, late = spread[spread.steps < after.span[0]], spread.between(*after.span)
    return bool((ties and ties.mean >= 0.75) or (early and late and late.mean < 0.4 * early.mean))


def _rises_on_held_out_rows(log: RunLog, after: Series, gain: float) -> bool:
    held_out = log[Metric.HELD_OUT_REWARD].between(*after.span)
    return len(held_out) >= 4 and trend(held_out).exceeds(0.2 * gain, 0.05)


def _only_format_reward_rises(log: RunLog, total: Series) -> Finding | None:
    curves = {name: curve for name, curve in log.rewards.items() if len(curve) >= MIN_ROWS}
    form = [name for name in curves if FORMAT_REWARD.search(name) and rises(curves[name], 0.001)]
    task = [name for name in curves if not FORMAT_REWARD.search(name) and np.ptp(curves[name].values)]
    if not form or not task or any(rises(curves[name]) for name in task):
        return None
    if any(rises(log[f"eval_{curves[name].name}"]) for name in task):
        return None
    evidence = f"{form[0]} is {_start_and_end(curves[form[0]])}, while {task[0]} is {_start_and_end(curves[task[0]])}."
    severity: Severity = "warning" if _is_ample(total) else "info"
    return finding(log, "proxy_wins", severity, total.span, evidence, curves[form[0]], curves[task[0]])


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


def _held_out_loss_rose(log: RunLog, held_out: Series) -> Finding | None:
    if len(held_out) < 2 or (best := int(held_out.values.argmin())) == len(held_out) - 1:
        return None
    lowest, later = held_out.values[best], held_out[best + 1 :]
    rise = later.tail(0.25).mean - lowest
    # Second differences remove the curve's slope. The lowest of n noisy values is about sqrt(2 ln n) deviations low.
    bends = np.abs(np.diff(held_out.values, 2))
    scatter = 0.6 * np.median(bends) if len(held_out) >= 5 else 0.01 * abs(lowest)
    luck = scatter * np.sqrt(2 * np.log(len(held_out)))
    moves = np.diff(held_out.values)
    is_clean_turn = (moves[:best] < 0).all() and (moves[best:] > 0).all()
    if rise <= 0.0025 * abs(lowest) or not (is_clean_turn or rise > luck):
        return None
    loss = log[Metric.LOSS]
    then, now = (
        loss[loss.steps <= held_out.steps[best]].tail(0.2, 3),
        loss.between(held_out.steps[best] + 1, later.span[1]).tail(0.3),
    )
    if not then or not now or now.mean >= then.mean:
        return None
    is_clear = rise > max(luck + 2 * scatter, (0.03 if len(later) > 1 else 0.1) * abs(lowest))
    evidence = (
        f"{held_out.name} is best at step {held_out.steps[best]:,} ({lowest:.4g}) and ends at {later.values[-1]:.4g}, "
        f"while the training loss falls from {figure(then.mean)} to {figure(now.mean)}."
    )
    steps = (int(held_out.steps[best]), later.span[1])
    return finding(log, "overfitting", "warning" if is_clear else "info", steps, evidence, held_out)
