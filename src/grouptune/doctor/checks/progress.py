"""Checks on progress: a flat reward or loss, saturation and overfitting."""

import numpy as np

from grouptune.doctor.advice import Case, diagnosis, finding
from grouptune.doctor.checks.gains import held_out_gain
from grouptune.doctor.checks.levels import UNEARNED, Level, describe_levels, failed_tasks, standing
from grouptune.doctor.findings import Finding, Severity, figure
from grouptune.doctor.readers.names import Metric
from grouptune.doctor.readers.series import Series
from grouptune.doctor.readers.trainer_state import RunLog
from grouptune.doctor.statistics import MIN_ROWS, falls, noise, rises, rolling_mean, trend

MIN_STEPS = 30
AMPLE_STEPS = 100  # many healthy runs show nothing for some dozens of steps
AMPLE_ROWS = 30
SURE_OF_SMALL_GAIN = 0.002  # the p-value that a gain needs once it is known to be less than worthwhile


@diagnosis(
    "Too short to judge trends",
    rank=220,
    usual=(
        "A trend cannot be told from noise in so few steps.",
        "Train for longer.",
    ),
    rows=(
        "A trend cannot be told from noise in so few rows.",
        "Lower {log_every}.",
    ),
)
def too_short(log: RunLog) -> Finding | None:
    curve = log.as_logged(Metric.REWARD if log.kind == "rl" else Metric.LOSS)
    if is_long_enough_for_trends(curve):
        return None
    has_steps, lacks = (curve.duration if len(curve) > 1 else log.steps), []
    if len(curve) < MIN_ROWS:
        lacks.append(f"{len(curve)} of the {MIN_ROWS} training rows")
    if has_steps < MIN_STEPS:
        lacks.append(f"{has_steps} of the {MIN_STEPS} steps")
    evidence = f"The log has {' and '.join(lacks)} that a trend needs."
    case = "too_short" if has_steps < MIN_STEPS else "too_short/rows"
    return finding(log, case, "info", (min(1, log.steps), log.steps), evidence)


@diagnosis(
    "The reward is not improving",
    rank=160,
    usual=(
        "The updates are too small or too noisy, or the reward does not tell better answers from worse.",
        "Read {answers} to see that better ones score higher, and that the gold answers belong to their rows. "
        "Then raise {rate} 3 to 10 times, or raise {batch}.",
    ),
    unlearned=Case(
        "Right answers are too rare to learn from: the task is beyond the model, or its reward misses them.",
        "Read {answers} to see that right ones are paid. Teach the task with SFT first, or start with easier "
        "prompts or a stronger model.",
        title="The task was never learned",
    ),
    top=Case(
        "The model could answer these prompts before the run began.",
        "Use harder prompts or a stricter reward.",
        title="The reward starts near its top",
        explains=("no_signal",),
    ),
)
def reward_flat(log: RunLog) -> Finding | None:
    reward, spread = log[Metric.REWARD], log[Metric.REWARD_SPREAD]
    if not is_long_enough_for_trends(reward) or _is_warming_up(log) or (spread and not spread.values.any()):
        return None
    # Some trainers log a normalised total, which stays level while its only function rises.
    witnesses = [reward, *(log.rewards.values() if len(log.rewards) == 1 else ())]
    is_small = trend(reward).upper_bound(0.05) < (0.5 * spread.mean if spread else 0)
    p = SURE_OF_SMALL_GAIN if is_small else 0.05
    if any(rises(curve, p) for curve in witnesses) or rises(log[Metric.HELD_OUT_REWARD], 0.01) or held_out_gain(log):
        return None
    if unlearned_tasks(log):
        return finding(log, "reward_flat/unlearned", "warning", reward.span, describe_levels(log), reward)
    case = "reward_flat/top" if standing(log) == "top" else "reward_flat"
    return _flat_finding(log, case, reward, is_small)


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
    if log.kind == "rl" or not is_long_enough_for_trends(loss) or _is_warming_up(log):
        return None
    # Held-out rows are the same each time, so they show a gain that the training batches hide.
    if any(len(curve) > 1 and curve.values[-1] < 0.98 * curve.values[0] for curve in log.held_out_losses):
        return None
    largest_gain = trend(loss.with_values(-loss.values)).upper_bound(0.05)
    is_unmoved = any(len(curve) > 2 and np.ptp(curve.values) < 0.005 * curve.mean for curve in log.held_out_losses)
    if falls(loss) and not (is_unmoved and largest_gain < 0.15 * abs(loss.mean)):
        return None
    return _flat_finding(log, "loss_flat", loss, is_unmoved or largest_gain < 0.1 * abs(loss.mean))


@diagnosis(
    "Learning ended long before the run did",
    rank=100,
    explains=("no_signal", "entropy_collapse"),
    usual=(
        "The model has learned what these prompts and rewards can teach it.",
        "Lower {steps} and keep an early checkpoint. To gain more, add harder prompts or a stricter reward.",
    ),
    short=Case(
        "The model has stopped gaining, with some of the task still undone.",
        "Read {answers} that score low. If they can be bettered, lower {rate} or raise {temperature} or {group}; "
        "if not, lower {steps}.",
        title="The reward levelled off short of its top",
    ),
    unknown=Case(
        "The model has either solved the task or got stuck, and these numbers look the same in both cases.",
        "Read {answers}. If they are right, lower {steps} or add harder prompts. If not, lower {rate} or raise "
        "{temperature}.",
        title="The reward levelled off; cannot tell whether this is the top",
    ),
)
def saturated(log: RunLog) -> Finding | None:
    reward = log[Metric.REWARD]
    if not is_long_enough_for_trends(reward) or not rises(reward, 0.001):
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
    if standing(log) == "low" and (exhausted or unlearned_tasks(log)):  # `no_signal` and `proxy_wins` tell of these
        return None
    if after.duration < (20 if exhausted else 2 * AMPLE_STEPS) or _rises_on_held_out_rows(log, after, gain):
        return None
    evidence = (
        f"The reward went from {figure(start)} to about {figure(after[: max(width, 10)].mean)} "
        f"by step {reward.steps[learned]:,}. "
        f"After {after.span[1] - reward.steps[learned]:,} more steps it is {figure(final)}. {describe_levels(log)}"
    )
    severity: Severity = "warning" if exhausted and after.duration >= AMPLE_STEPS else "info"
    case = {"top": "saturated", "unknown": "saturated/unknown"}.get(standing(log), "saturated/short")
    return finding(log, case, severity, (int(reward.steps[learned]), after.span[1]), evidence, reward)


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


def unlearned_tasks(log: RunLog) -> list[Level]:
    """The task's rewards that end next to nothing and are not taking off. One that is always 0 is `dead_reward`."""
    return [
        level
        for level in failed_tasks(log, lambda level: level.share < UNEARNED)
        if level.curve.duration >= MIN_STEPS
        and level.curve.values.any()
        and not (rises(level.curve.tail(0.5), 0.01) and level.final > 3 * level.curve.head(0.5).mean)
    ]


def is_long_enough_for_trends(curve: Series) -> bool:
    return len(curve) >= MIN_ROWS and curve.duration >= MIN_STEPS


def is_ample(curve: Series) -> bool:
    return len(curve) >= AMPLE_ROWS and curve.duration >= AMPLE_STEPS


def _is_warming_up(log: RunLog) -> bool:
    rate = log[Metric.LEARNING_RATE].values
    return len(rate) > 1 and bool(rate[-1] > rate[:-1].max())


def start_and_end(curve: Series) -> str:
    return f"{figure(curve.head(0.25).mean)} in the first quarter and {figure(curve.tail(0.25).mean)} in the last"


def _flat_finding(log: RunLog, case: str, curve: Series, rules_out_a_gain: bool) -> Finding:
    evidence = (
        f"The {case.partition('_')[0]} is {start_and_end(curve)} of {curve.duration:,} steps, "
        f"and varies by {figure(curve.values.std())} from row to row."
    )
    is_sure = is_ample(curve) or (rules_out_a_gain and (len(curve) >= AMPLE_ROWS or curve.duration >= AMPLE_STEPS))
    return finding(log, case, "warning" if is_sure else "info", curve.span, evidence, curve)


def _answers_agree(log: RunLog, after: Series) -> bool:
    ties, spread = log.ties.between(*after.span), log[Metric.REWARD_SPREAD]
    early, late = spread[spread.steps < after.span[0]], spread.between(*after.span)
    return bool((ties and ties.mean >= 0.75) or (early and late and late.mean < 0.4 * early.mean))


def _rises_on_held_out_rows(log: RunLog, after: Series, gain: float) -> bool:
    held_out = log[Metric.HELD_OUT_REWARD].between(*after.span)
    return len(held_out) >= 4 and trend(held_out).exceeds(0.2 * gain, 0.05)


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
    loss = log[Metric.LOSS]
    then, now = (
        loss[loss.steps <= held_out.steps[best]].tail(0.2, 3),
        loss.between(held_out.steps[best] + 1, later.span[1]).tail(0.3),
    )
    if not then or not now or now.mean >= then.mean:
        return None
    is_clear = rise > max(luck + 2 * scatter, (0.03 if len(later) > 1 else 0.1) * abs(lowest))
    is_clear |= len(later) >= 3 and later.tail(0.5).values.min() - lowest > 0.1 * abs(lowest)
    evidence = (
        f"{held_out.name} is best at step {held_out.steps[best]:,} ({lowest:.4g}) and ends at {later.values[-1]:.4g}, "
        f"while the training loss falls from {figure(then.mean)} to {figure(now.mean)}."
    )
    steps = (int(held_out.steps[best]), later.span[1])
    return finding(log, "overfitting", "warning" if is_clear else "info", steps, evidence, held_out)
