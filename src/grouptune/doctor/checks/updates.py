"""Check the updates: their gradient and its norm, frozen weights, the reference, the sampler and the KL penalty."""

import numpy as np

from grouptune.doctor.checks.overflows import LOSS_SCALE_STEPS
from grouptune.doctor.checks.stability import HIGH_SUMMED_KL
from grouptune.doctor.findings import Finding, figure, finding
from grouptune.doctor.log import Metric, RunLog, Series
from grouptune.doctor.statistics import MIN_ROWS, change_point, falls, rises, robust_deviation, shift

LOSS_ROUNDING = 1e-4  # the Trainer logs four decimals


def no_gradient(log: RunLog) -> Finding | None:
    """Detect a gradient that is exactly 0 although there is something to learn."""
    norm, loss, rate = log[Metric.GRADIENT_NORM], log[Metric.LOSS], log[Metric.LEARNING_RATE]
    is_zero = bool(norm) and (_is_mostly_zero(norm) or _is_mostly_zero(norm.tail(0.5, 5)))
    # The first steps of fp16 are skipped, and logged with a rate and a norm of 0.
    is_skipping = rate and not rate.values.any() and log.steps <= LOSS_SCALE_STEPS and not log.settings.is_trial
    if is_skipping or (norm and not is_zero) or _has_moved(log):
        return None
    if log.kind == "rl":
        return _rewards_give_no_gradient(log, norm)
    is_masked = len(loss) >= (1 if norm else 2) and _is_mostly_zero(loss)
    # Without a norm, only a loss that no batch changes gives it away.
    is_level = len(loss) >= 2 and bool(np.ptp(loss.values) <= LOSS_ROUNDING)
    is_level &= bool(norm) or (loss.duration > LOSS_SCALE_STEPS and (not rate or bool(rate.values.any())))
    # A few rows will do if each stands for many steps, in which the loss has not fallen.
    is_long = (
        len(norm) >= 3 and norm.duration > LOSS_SCALE_STEPS and bool(loss) and loss.values[-1] > 0.95 * loss.values[0]
    )
    if not (is_masked or is_level or is_long or len(norm) >= 5):
        return None
    evidence = _describe_zeros(norm) if norm else ""
    if is_masked or is_level:
        evidence += f" {_describe_zeros(loss)}" if is_masked else f" The loss is {loss.mean:.4f} throughout."
    case = "no_gradient/masked" if is_masked else "no_gradient/pairs" if log.kind == "preference" else "no_gradient"
    return finding(log, case, "error", (norm or loss).span, evidence.strip(), norm, loss)


def weights_frozen(log: RunLog) -> Finding | None:
    """Detect weights that do not change, although there is a gradient."""
    rate, change, norm = log[Metric.LEARNING_RATE], log[Metric.WEIGHT_CHANGE], log[Metric.GRADIENT_NORM]
    # The Trainer's schedule waits at 0 while fp16 skips its first steps.
    if rate and not rate.values.any() and rate.duration > (4 if change else LOSS_SCALE_STEPS):
        evidence = f"The learning rate is 0 in all {len(rate):,} logged steps."
        return finding(log, "weights_frozen", "error", rate.span, evidence, rate)
    margin = log[Metric.PREFERENCE_MARGIN]
    if margin.duration > LOSS_SCALE_STEPS and len(margin) >= 3 and not margin.values.any():
        return finding(log, "weights_frozen/pairs", "error", margin.span, _describe_zeros(margin), margin)
    # Nothing need move without a gradient, or at the two ends of a schedule.
    due = np.intersect1d(norm.steps[norm.values > 0], rate.steps[rate.values >= 0.1 * rate.values.max(initial=0)])
    change = change[np.isin(change.steps, due)]
    still = change.trailing(change.values == 0)
    if len(still) < 5:
        return None
    evidence = (
        f"weight_change is 0 in {len(still):,} logged steps that had a gradient, "
        f"at a learning rate of {figure(rate.between(*still.span).median)}."
    )
    return finding(log, "weights_frozen", "error", still.span, evidence, change)


def reference_mismatch(log: RunLog) -> Finding | None:
    """Detect a reference model that differs from the policy before the first update."""
    if log.kind == "preference":  # KTO logs its baseline as kl, which is no penalty
        return _rewards_start_off_zero(log)
    if not (kl := log[Metric.KL]):
        return _summed_kl_starts_high(log)
    step, first = kl.span[0], kl.values[0]
    if step <= 1 and first >= 0.1:  # dropout and rounding give about 0.001
        evidence = f"KL is {figure(first)} before any update, and should be 0."
    elif log.dialect == "recipe":  # its reference is the starting model, so later KL comes from the updates
        return None
    elif step <= 25 and len(kl) >= 3 and first >= 0.5 and kl[:3].values.max() < 1.5 * first:
        # The first row holds some updates. KL that they had caused would still be growing.
        evidence = f"KL is {figure(first)} in the first logged row and does not grow, so it was there before training."
    else:
        return None
    return finding(log, "reference_mismatch", "error", (step, step), evidence, kl)


def sampler_mismatch(log: RunLog) -> Finding | None:
    """Detect a gap between the sampler's and the trainer's log-probs that rounding cannot explain."""
    gap = log[Metric.SAMPLER_GAP]
    if not gap or (recent := gap.tail(0.25, 3).median) < 0.1:
        return None
    evidence = f"Their log-probs differ by {figure(recent)} for each token; rounding in bf16 explains about 0.03."
    case = "sampler_mismatch/stale" if log["staleness/mean"].values.any() else "sampler_mismatch"
    return finding(log, case, "warning", gap[gap.values >= 0.1].span, evidence, gap)


def kl_dominates(log: RunLog) -> Finding | None:
    """Detect a KL penalty that outweighs the reward's gradient while the reward does not rise."""
    kl = log[Metric.KL]
    late = kl.tail(0.5, MIN_ROWS)
    if log.kind == "preference" or len(kl) < 2 * MIN_ROWS or late.median < 0.01 or rises(log[Metric.REWARD], 0.01):
        return None
    # Where all groups tie, the gradient is the penalty's alone.
    penalty_only, both = _norms_by_signal(log)
    if min(len(penalty_only), len(both)) >= MIN_ROWS and penalty_only.median >= 0.7 * both.median:
        evidence = (
            f"The gradient norm is {figure(penalty_only.median)} in steps where every group ties and only the "
            f"penalty acts, and {figure(both.median)} in the others."
        )
        return finding(log, "kl_dominates", "warning", kl.span, evidence, kl)
    if (beta := _beta(log)) * late.median >= 0.25:
        evidence = (
            f"The penalty is {figure(beta * late.median)} (beta {figure(beta)} x KL {figure(late.median)}), "
            "beside advantages of about 1."
        )
        return finding(log, "kl_dominates", "warning", late.span, evidence, kl)
    return None


def gradient_growth(log: RunLog) -> Finding | None:
    """Detect a gradient norm that has moved to several times its earlier level and stayed there."""
    _, norm = _norms_by_signal(log)
    if len(norm) < MIN_ROWS:
        return None
    logs = norm.with_values(np.log(norm.values))
    # Norms move fast in the first steps of any run: down from the first loss, or up as an adapter leaves zero.
    settled = len(norm) // 10
    cut = settled + change_point(logs.values[settled:], margin=max(4, len(norm) // 12))
    before, after = slice(settled, cut), slice(cut, None)
    low, high = norm[before].median, norm[after].tail(0.5, 4).median
    is_large = high >= 5 * low and high >= 2 * norm.head(0.1).median
    if not is_large or not shift(logs[before], logs[after]).exceeds(np.log(2), 0.02):
        return None
    onset = np.flatnonzero(norm[:cut].values <= low * (high / low) ** 0.2)[-1] + 1
    evidence = f"The gradient norm rose {high / low:,.0f}-fold, from {figure(low)} to {figure(high)}, and stayed there."
    return finding(log, "gradient_growth", "warning", norm[onset:].span, evidence, norm)


def gradient_scale(log: RunLog) -> Finding | None:
    """Detect a steady, huge gradient norm beside a normal loss, as fp16 loss scaling leaves it."""
    norm, loss = log[Metric.GRADIENT_NORM].positive, log[Metric.LOSS]
    if len(norm) < 5 or not loss or abs(loss.median) > 20:
        return None
    if min(norm.head(0.25).median, norm.tail(0.25).median) < 5e3 or robust_deviation(np.log(norm.values)) > 1:
        return None
    evidence = f"The gradient norm stays near {figure(norm.median)} beside a normal loss of {figure(loss.median)}."
    return finding(log, "gradient_scale", "warning", norm.span, evidence, norm)


def _is_mostly_zero(curve: Series) -> bool:
    return bool(np.mean(curve.values == 0) >= 0.9)


def _describe_zeros(curve: Series) -> str:
    return f"{curve.name} is exactly 0 in {(curve.values == 0).sum():,} of {len(curve):,} logged steps."


def _has_moved(log: RunLog) -> bool:
    """Return whether the model has changed. Some trainers log a norm of 0 because they never measure it."""
    if log.kind == "rl":
        kl = log[Metric.KL]
        return rises(log[Metric.REWARD], 0.002) or (rises(kl, 0.002) and kl.values.max() > 1e-3)
    loss, margin = log[Metric.LOSS], log[Metric.PREFERENCE_MARGIN]
    has_fallen = falls(loss, 0.002) or (len(loss) >= 4 and loss.tail(0.25, 2).values.max() < 0.5 * loss.values[0])
    is_held_out_moving = any(len(c) > 1 and np.ptp(c.values) > 0.005 * abs(c.mean) for c in log.held_out_losses)
    return (has_fallen and not _is_mostly_zero(loss)) or is_held_out_moving or rises(margin, 0.01)


def _rewards_give_no_gradient(log: RunLog, norm: Series) -> Finding | None:
    """Detect a gradient of 0 in steps whose rewards differ. Groups that tie give none anyway."""
    ties, reward = log.ties, log[Metric.REWARD]
    steps_with_signal = (1 - ties.values).sum() if ties else len(np.unique(reward.values)) - 1
    if len(norm) < 3 or norm.values.any() or steps_with_signal < 3:
        return None
    evidence = f"{_describe_zeros(norm)} The rewards differ, so it should not be."
    if (truncated := log[Metric.TRUNCATED]) and truncated.mean >= 0.99:
        return finding(log, "no_gradient/cut_off", "error", norm.span, evidence, norm, truncated)
    return finding(log, "no_gradient", "error", norm.span, evidence, norm)


def _summed_kl_starts_high(log: RunLog) -> Finding | None:
    """Detect a wrong reference in PPO. Its KL sums the rounding of a whole answer, so it must be far from 0."""
    kl = log[Metric.SEQUENCE_KL]
    if not kl or kl.span[0] > 1 or kl.values[0] < HIGH_SUMMED_KL:
        return None
    evidence = f"{kl.name} is {figure(kl.values[0])} before any update, and should be near 0."
    return finding(log, "reference_mismatch", "error", (kl.span[0], kl.span[0]), evidence, kl)


def _rewards_start_off_zero(log: RunLog) -> Finding | None:
    """Detect a preference run whose rewards, which are beta x log(policy / reference), do not start at 0."""
    reward, logprob = log["rewards/chosen"], log["logps/chosen"]
    if len(reward) < 3 or not logprob or abs(first := reward.values[0]) < 0.25:  # rounding gives about 0.02
        return None
    # A later first row holds some updates. A reward that they had caused would still be moving away from 0.
    if (step := reward.span[0]) > 1 and (step > 25 or abs(first) < 1 or np.ptp(reward[:3].values) > 0.15 * abs(first)):
        return None
    # ORPO, CPO and SimPO log beta x the log-prob itself, which is then in a fixed proportion to it.
    if not np.array_equal(reward.steps, logprob.steps) or not logprob.values.all():
        return None
    if np.allclose(ratios := reward.values / logprob.values, ratios[0], rtol=0.05, atol=0):
        return None
    when = "before any update" if step <= 1 else "in the first logged row and stays there"
    evidence = f"{reward.name} is {figure(first)} {when}, and should start at 0."
    return finding(log, "reference_mismatch/pairs", "warning", (step, step), evidence, reward)


def _norms_by_signal(log: RunLog) -> tuple[Series, Series]:
    """Return the gradient norms of the steps in which every group tied, and of the others."""
    norm = log[Metric.GRADIENT_NORM].positive
    is_tied = np.isin(norm.steps, log.ties.steps[log.ties.values == 1])
    return norm[is_tied], norm[~is_tied]


def _beta(log: RunLog) -> float:
    """Return the KL coefficient from the settings, or else inferred from the log, or else 0.

    It can be inferred when the loss equals beta x KL, as it does when each group's advantages cancel.
    """
    if log.settings.beta is not None:
        return log.settings.beta
    loss, kl = log[Metric.LOSS], log[Metric.KL]
    kl = kl[(kl.values > 0) & np.isin(kl.steps, loss.steps)]
    if not kl:
        return 0.0
    ratios = loss.values[np.isin(loss.steps, kl.steps)] / kl.values
    beta = float(np.median(ratios))
    return beta if robust_deviation(ratios) < 0.2 * beta else 0.0
