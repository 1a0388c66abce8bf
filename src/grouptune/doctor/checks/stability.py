"""Check for divergence and for spikes."""

from collections.abc import Callable

import numpy as np

from grouptune.doctor.findings import Finding, figure, finding
from grouptune.doctor.log import Metric, RunLog, Series
from grouptune.doctor.scores import held_out_fall, is_negligible_rise, training_loss_around
from grouptune.doctor.statistics import (
    MIN_ROWS,
    MIN_STEPS,
    change_point,
    local_median,
    noise,
    rises,
    robust_deviation,
    rolling_mean,
)

SUSTAINED_ROWS = 5
FIRST_STEPS = 5  # a run that breaks within these had a rate that was far too high
HIGH_SUMMED_KL = 20  # PPO sums its KL over an answer, and usually aims at under 10
RELAPSE_ERRORS = 5  # standard errors; the best and worst of many stretches differ by 3 or 4 through chance alone


def divergence(log: RunLog) -> Finding | None:
    """Detect a run that got clearly worse, by its loss or, in RL, by its reward, KL or entropy."""
    of_loss = _loss_jumped_at_the_start, _loss_rose, _held_out_loss_exploded, _summed_kl_exploded
    of_reward = _collapsed_in_first_steps, _reward_fell, _forgot_to_stop, _kl_exploded, _summed_kl_exploded
    checks = (*of_reward, _entropy_exploded, _held_out_fell) if log.kind == "rl" else of_loss
    found = list(filter(None, (check(log) for check in checks)))
    return min(found, key=lambda one: (one.severity != "error", one.steps[0]), default=None)


def _diverged(log: RunLog, has_recovered: bool, steps: tuple[int, int], evidence: str, *curves: Series) -> Finding:
    if has_recovered:
        return finding(log, "divergence/recovered", "warning", steps, evidence, *curves)
    case = "divergence/at_once" if steps[0] <= FIRST_STEPS else "divergence"
    return finding(log, case, "error", steps, evidence, *curves)


def spike(log: RunLog) -> Finding | None:
    """Detect single rows in which the gradient norm, KL or loss jumps far above its neighbours."""
    # Policy losses hover around 0, so their size means nothing. Norms and KL have long tails in any run.
    factors = {Metric.GRADIENT_NORM: 20, Metric.KL: 20, Metric.SEQUENCE_KL: 5}
    factors |= {} if log.kind == "rl" else {Metric.LOSS: 3}
    spikes = [found for metric, factor in factors.items() if (found := _spikes(abs(log[metric]).positive, factor))]
    if not spikes:
        return None
    evidence = " ".join(
        f"{peaks.name} jumps in {len(peaks):,} of its rows, up to {figure(peaks.values.max())} at step "
        f"{peaks.steps[peaks.values.argmax()]:,}, against a usual {figure(log[peaks.name].median)}."
        for peaks in spikes
    )
    span = min(peaks.span[0] for peaks in spikes), max(peaks.span[1] for peaks in spikes)
    return finding(log, "spike", "info", span, evidence, *spikes)


def _loss_rose(log: RunLog) -> Finding | None:
    loss = log[Metric.LOSS].positive
    if len(loss) < MIN_ROWS:
        return _few_rows_rose(log, loss)
    start = loss[:3].median

    def is_large(good: Series, bad: Series) -> bool:
        """Return whether the loss rose by half and undid some of its gain. A loss near 0 doubles too easily."""
        return bad.median >= 1.5 * good.median and bad.median - good.median >= 0.15 * (start - good.median)

    return _relapse(log, loss, loss.with_values(np.log(loss.values)), is_large)


def _few_rows_rose(log: RunLog, loss: Series) -> Finding | None:
    """Detect a loss that has doubled in a log of few rows, each of which is the steady mean of many steps."""
    if len(loss) < 3 or loss.duration < 10 * len(loss):
        return None
    high = loss.trailing(loss.values >= 2 * loss.values[0])
    if len(high) < 2:
        return None
    evidence = f"The loss went from {figure(loss.values[0])} to {figure(loss.values[-1])}."
    return _diverged(log, False, high.span, evidence, loss)


def _held_out_loss_exploded(log: RunLog) -> Finding | None:
    """Detect a held-out loss that has risen by a quarter, and by more than memorising would explain."""
    loss = log[Metric.LOSS].positive
    fit = loss.head(0.05).mean / loss.tail(0.1).mean if loss else 1
    for curve in (curve.positive for curve in log.held_out_losses):
        best = int(curve.values.argmin()) if curve else 0
        bad = curve.trailing(curve.values >= 1.25 * curve.values.min(initial=np.inf))
        if len(bad) < 2 or is_negligible_rise(log, curve, best):
            continue
        then, now = training_loss_around(log, int(curve.steps[best]), bad.span[1])
        lowest = loss.values.min(initial=np.inf) if len(loss) < MIN_ROWS else then.median
        if bad[-2:].mean / curve.values[best] > fit or (now and now.median > 1.25 * lowest):
            evidence = (
                f"{curve.name} went from {figure(curve.values[best])} at step {curve.steps[best]:,} "
                f"to {figure(curve.values[-1])}."
            )
            is_worse = curve.values > 1.1 * curve.values[best]
            return _diverged(log, False, curve.trailing(is_worse).span, evidence, curve)
    return None


def _loss_jumped_at_the_start(log: RunLog) -> Finding | None:
    """Detect first updates that wreck the model. The loss then falls for the rest of the run, as a healthy one does."""
    loss, held_out = log[Metric.LOSS], log["eval_loss"]
    if len(loss) < 8:
        return None
    first, soon, end = loss.values[0], loss[1:5].median, loss.tail(0.15, 3).median
    if first > 0 and soon >= max(4 * first, 2 * end):  # after an easy first batch the loss would stay up
        curve, last = loss, end
    # The first row may hold the jump already. Training rows that are just harder would keep their loss.
    elif len(held_out) > 1 and held_out.span[0] == 0 and soon > 2 * max(held_out.values[0], min(first, end)):
        curve, first, last = held_out, held_out.values[0], held_out.values[-1]
        if last < first and soon < 4 * first:
            return None
    else:
        return None
    shown = last if curve.is_held_out else loss.ending.mean  # as in the report's header
    evidence = (
        f"{curve.name} starts at {figure(first)} and ends at {figure(shown)}. "
        f"The first updates took the training loss to {figure(soon)}."
    )
    return _diverged(log, last <= first, loss.span, evidence, curve)


def _reward_fell(log: RunLog) -> Finding | None:
    reward, spread = log[Metric.REWARD], log[Metric.REWARD_SPREAD]
    if len(reward) < MIN_ROWS:
        return None

    def is_large(good: Series, bad: Series) -> bool:
        """Return whether the fall is large beside both the gain so far and the spread between answers."""
        fall = min(good.median - bad.median, good.mean - bad.mean)
        before = spread[spread.steps <= good.span[1]]
        return fall >= max(0.4 * (good.mean - reward.head(0.05, 3).mean), 0.5 * before.mean if before else 0)

    return _relapse(log, reward, -reward, is_large)


def _relapse(log: RunLog, curve: Series, cost: Series, is_large: Callable[[Series, Series], bool]) -> Finding | None:
    """Detect a stretch of `curve` that is significantly worse than the best one before it.

    `cost` is `curve` transformed so that higher is worse and the noise is even.
    """
    fewest = 3 if curve.duration >= 5 * len(curve) else SUSTAINED_ROWS  # rows that stand for many steps are steadier
    for width in sorted({max(fewest, len(curve) // parts) for parts in (5, 15, 60)}):
        means = rolling_mean(cost.values, width)
        worsening = means[width:] - np.minimum.accumulate(means)[:-width]
        worst = int(worsening.argmax()) + width
        best = int(means[: worst - width + 1].argmin())
        good, bad = slice(best, best + width), slice(worst, worst + width)
        lasting = min(worsening.max(), 1.25 * (cost[bad].median - cost[good].median))  # a spike moves no median
        # Not of the first rows, whose steep fall is no noise.
        scatter = max(noise(cost.values[best:]), noise(cost.values[len(cost) // 10 :]))
        if lasting <= RELAPSE_ERRORS * scatter * (2 / width) ** 0.5 or not is_large(curve[good], curve[bad]):
            continue
        is_bad = means > (means[best] + means[worst]) / 2
        first = np.flatnonzero(~is_bad[:worst])[-1] + 1 + width // 2
        recoveries = np.flatnonzero(means[worst:] < means[best] + worsening.max() / 4)
        last = worst + recoveries[0] + width // 2 if len(recoveries) else len(curve) - 1
        evidence = (
            f"{curve.name} went from {figure(curve[good].median)} around step {curve.steps[best + width // 2]:,} "
            f"to {figure(curve[bad].median)} around step {curve.steps[worst + width // 2]:,}, "
            f"and ends at {figure(curve.ending.mean)}."
        )
        span = int(curve.steps[first]), int(curve.steps[last])
        return _diverged(log, len(recoveries) > 0, span, evidence, curve)
    return None


def _collapsed_in_first_steps(log: RunLog) -> Finding | None:
    """Detect a reward that collapses in the first updates.

    A few good rows may be luck, so the entropy, the held-out reward or a long wait must show the damage too.
    """
    reward, spread, entropy = log[Metric.REWARD], log[Metric.REWARD_SPREAD], log.entropy
    if len(reward) < 8 or reward.span[0] > 2:
        return None
    cut = min(FIRST_STEPS, change_point(reward.values[: 2 * MIN_ROWS]))
    start, rest = reward[:cut].mean, reward[cut + 1 :]
    bar = max(0.5 * (spread[:cut].mean if spread else abs(start)), 3 * noise(rest.values) / cut**0.5)
    if len(rest) < 4 or start - max(rest.mean, rest.tail(0.25).mean) <= bar:
        return None
    evidence = f"The first updates took the reward from {figure(start)} to {figure(rest.mean)}"
    first, soon = (entropy.values[0], entropy[cut + 1 :][:5].median) if len(entropy) >= 8 else (0, 0)
    lowest = min(soon, entropy.tail(0.25).median) if entropy else 0
    if (has_exploded := soon > min(4 * first, max(2 * first, first + 1))) or lowest < first / 4:
        evidence += f", and the entropy went from {figure(first)} to {figure(soon if has_exploded else lowest)}."
    elif fall := held_out_fall(log):
        evidence += f". {fall}"
    elif cut > 1 and len(rest) >= MIN_STEPS and rest.values.max() < reward[:cut].values.min() - bar:
        evidence += ", and no later step came near its start."
    else:
        return None
    return _diverged(log, False, reward[cut:].span, evidence, reward)


def _forgot_to_stop(log: RunLog) -> Finding | None:
    """Detect first updates after which no answer ends, for no more reward. A higher cap would not help."""
    truncated, reward = log[Metric.TRUNCATED], log[Metric.REWARD]
    if len(truncated) < 8 or len(reward) < 8 or truncated.span[0] > 2 or truncated.values[0] > 0.5:
        return None
    soon = truncated.between(4, 12)
    if len(soon) < 3 or min(soon.median, truncated.tail(0.25).mean) < 0.9 or reward[1:].mean > reward.values[0]:
        return None
    evidence = (
        f"The first updates took the share of answers that never end from {truncated.values[0]:.0%} to "
        f"{soon.median:.0%}, and the reward from {figure(reward.values[0])} to {figure(reward[1:].mean)}."
    )
    return _diverged(log, False, truncated[1:].span, evidence, truncated, reward)


def _kl_exploded(log: RunLog) -> Finding | None:
    kl = log[Metric.KL]
    before, high = _jump(kl, factor=10, least=1, rows=SUSTAINED_ROWS)
    if not high:
        return None
    # A policy that learns short answers moves far from the reference, and its reward shows why.
    if high.median < 5 and rises(log[Metric.REWARD].between(before.span[0], log.steps), 0.01):
        return None
    evidence = f"KL went from {figure(before.median)} to {figure(high.median)} for each token."
    return _diverged(log, high.span[1] < kl.span[1], high.span, evidence, kl)


def _summed_kl_exploded(log: RunLog) -> Finding | None:
    """Detect a jump of PPO's KL. That is a sum of log-ratios, which a broken policy can also drive far below 0."""
    kl = log[Metric.SEQUENCE_KL]
    before, high = _jump(abs(kl), factor=5, least=HIGH_SUMMED_KL, rows=3)
    if not high:
        return None
    start, end = (figure(kl.between(*rows.span).median) for rows in (before, high))
    evidence = f"{kl.name} went from {start} to {end} for each answer."
    return _diverged(log, high.span[1] < kl.span[1], high.span, evidence, kl)


def _jump(curve: Series, factor: float, least: float, rows: int) -> tuple[Series, Series]:
    """Return the rows before and after a jump by `factor` to at least `least` for `rows` rows, or two empty series."""
    # The median is the usual level unless the jump came early.
    for usual in (curve.median, 0) if len(curve) > SUSTAINED_ROWS else ():
        is_high = local_median(curve.values, SUSTAINED_ROWS) >= max(least, factor * usual, factor * curve.values[0])
        is_high[0] = False
        onset = int(is_high.argmax())
        before, high = curve[onset // 2 : onset], curve[is_high]
        if len(high) >= rows and high.median >= factor * before.median:
            return before, high
    return Series(), Series()


def _entropy_exploded(log: RunLog) -> Finding | None:
    entropy = log.entropy
    if len(entropy) <= SUSTAINED_ROWS:
        return None
    start = entropy[: min(5, max(1, len(entropy) // 10))].median
    limit = max(2 * start, start + 1)
    if start >= limit or entropy.tail(0.05, SUSTAINED_ROWS).values.min() < limit or rises(log[Metric.REWARD], 0.01):
        return None
    high = entropy.trailing(entropy.values >= limit)
    evidence = f"Entropy went from {figure(start)} to {figure(high.median)}, with no gain in reward."
    return _diverged(log, False, high.span, evidence, entropy)


def _held_out_fell(log: RunLog) -> Finding | None:
    """Detect harm in a run that is too short for a trend. If the training reward rises, `proxy_wins` reports it."""
    if not (evidence := held_out_fall(log)) or rises(log[Metric.REWARD]):
        return None
    held_out = log[Metric.HELD_OUT_REWARD]
    return finding(log, "divergence/held_out", "warning", held_out.span, evidence, held_out)


def _spikes(curve: Series, factor: float) -> Series:
    if len(curve) < MIN_ROWS:
        return Series()
    logs = np.log(curve.values)
    excess = logs - np.maximum(local_median(logs, 9), np.median(logs))
    is_spike = excess > max(np.log(factor), 5 * robust_deviation(np.diff(logs)) / 2**0.5)
    is_spike[:3] = is_spike[-1:] = False  # runs start high, and the last row has had no time to recover
    return curve[is_spike]
