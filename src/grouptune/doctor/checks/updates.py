"""Checks on the updates: frozen weights, reference and sampler mismatch, the KL penalty and the gradient norm."""

import numpy as np

from grouptune.doctor.advice import diagnosis, finding
from grouptune.doctor.checks.finiteness import LOSS_SCALE_STEPS
from grouptune.doctor.findings import Finding, figure
from grouptune.doctor.readers.names import Metric
from grouptune.doctor.readers.series import Series
from grouptune.doctor.readers.trainer_state import RunLog
from grouptune.doctor.statistics import MIN_ROWS, change_point, rises, robust_deviation, shift


@diagnosis(
    "The weights do not change",
    rank=20,
    explains=("reward_flat", "loss_flat", "kl_dominates"),
    usual=(
        "The learning rate is 0, or so small that every update rounds to nothing.",
        "Raise {rate}: about 1e-6 to 1e-5 for all weights, and ten times that for an adapter.",
    ),
)
def weights_frozen(log: RunLog) -> Finding | None:
    rate, change, norm = log[Metric.LEARNING_RATE], log[Metric.WEIGHT_CHANGE], log[Metric.GRADIENT_NORM]
    # The Trainer's schedule waits at 0 while fp16 skips its first steps.
    if rate and not rate.values.any() and rate.duration > (4 if change else LOSS_SCALE_STEPS):
        evidence = f"The learning rate is 0 in all {len(rate):,} logged steps."
        return finding(log, "weights_frozen", "error", rate.span, evidence, rate)
    # Nothing need move without a gradient, or at the two ends of a schedule.
    due = np.intersect1d(norm.steps[norm.values > 0], rate.steps[rate.values >= 0.1 * rate.values.max(initial=0)])
    change = change[np.isin(change.steps, due)]
    still = change[change.values.nonzero()[0].max(initial=-1) + 1 :]
    if len(still) < 5:
        return None
    evidence = (
        f"weight_change is 0 in {len(still):,} logged steps that had a gradient, "
        f"at a learning rate of {figure(rate.between(*still.span).median)}."
    )
    return finding(log, "weights_frozen", "error", still.span, evidence, change)


@diagnosis(
    "The reference is not the starting policy",
    rank=40,
    explains=("kl_dominates",),
    usual=(
        "The reference is another model, as when the policy has an SFT adapter and the reference does not. The "
        "penalty then undoes the earlier training.",
        "{reference}. KL should start near 0.",
    ),
    pairs=(
        "The reference is another model than the one that training starts from. Pairs that it ranks worse then "
        "count as learned already, and teach little.",
        "{pair_reference}, unless you mean it. The rewards should start at 0.",
    ),
)
def reference_mismatch(log: RunLog) -> Finding | None:
    if log.kind == "preference":  # KTO logs its baseline as kl, which is no penalty
        return _rewards_start_off_zero(log)
    if not (kl := log[Metric.KL]):
        return None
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


@diagnosis(
    "Sampler and trainer disagree",
    rank=50,
    usual=(
        "Answers are drawn from another distribution than the one that is trained: other weights or less precision.",
        "Try {full_precision} for a few steps. If the gap closes, sample and train in the same precision.",
    ),
)
def sampler_mismatch(log: RunLog) -> Finding | None:
    gap = log[Metric.SAMPLER_GAP]
    if not gap or (recent := gap.tail(0.25, 3).median) < 0.1:
        return None
    evidence = f"Their log-probs differ by {figure(recent)} for each token; rounding in bf16 explains about 0.03."
    return finding(log, "sampler_mismatch", "warning", gap[gap.values >= 0.1].span, evidence, gap)


@diagnosis(
    "The KL penalty drives the updates",
    rank=130,
    usual=(
        "The penalty is too strong beside the reward's signal, and holds the policy at the reference.",
        "Lower {beta} 10 times, or set it to 0.",
    ),
)
def kl_dominates(log: RunLog) -> Finding | None:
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


@diagnosis(
    "The gradient norm has grown",
    rank=190,
    explains=("spike",),
    usual=(
        "Training is becoming unstable, or the policy is so certain that its rare other tokens dominate the gradient.",
        "Compare with a checkpoint before it. Lower {rate} and keep {clip} on.",
    ),
)
def gradient_growth(log: RunLog) -> Finding | None:
    _, norm = _norms_by_signal(log)
    if len(norm) < MIN_ROWS:
        return None
    logs = norm.with_values(np.log(norm.values))
    # Norms move fast in the first steps of any run: down from the first loss, or up as an adapter leaves zero.
    settled = len(norm) // 10
    cut = settled + change_point(logs.values[settled:], margin=max(4, len(norm) // 12))
    before, after = slice(settled, cut), slice(cut, None)
    low, high = norm[before].median, norm[after].tail(0.5, 4).median
    if (
        high < 5 * low
        or high < 2 * norm.head(0.1).median
        or not shift(logs[before], logs[after]).exceeds(np.log(2), 0.02)
    ):
        return None
    onset = np.flatnonzero(norm[:cut].values <= low * (high / low) ** 0.2)[-1] + 1
    evidence = f"The gradient norm rose {high / low:,.0f}-fold, from {figure(low)} to {figure(high)}, and stayed there."
    return finding(log, "gradient_growth", "warning", norm[onset:].span, evidence, norm)


@diagnosis(
    "The gradient norm is on a strange scale",
    rank=200,
    usual=(
        "The norm was probably taken with fp16 loss scaling still in. If clipping sees it too, it clips every step.",
        "Unscale the gradients before {clip} is applied, or use {precision}.",
    ),
)
def gradient_scale(log: RunLog) -> Finding | None:
    norm, loss = log[Metric.GRADIENT_NORM], log[Metric.LOSS]
    norm = norm[norm.values > 0]
    if len(norm) < 5 or not loss or abs(loss.median) > 20:
        return None
    if min(norm.head(0.25).median, norm.tail(0.25).median) < 5e3 or robust_deviation(np.log(norm.values)) > 1:
        return None
    evidence = f"The gradient norm stays near {figure(norm.median)} beside a normal loss of {figure(loss.median)}."
    return finding(log, "gradient_scale", "warning", norm.span, evidence, norm)


def _rewards_start_off_zero(log: RunLog) -> Finding | None:
    """An answer's reward is beta x log(policy / reference). So it starts at 0."""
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
    """The gradient norms of the steps in which every group tied, and of the others."""
    norm = log[Metric.GRADIENT_NORM]
    norm = norm[norm.values > 0]
    is_tied = np.isin(norm.steps, log.ties.steps[log.ties.values == 1])
    return norm[is_tied], norm[~is_tied]


def _beta(log: RunLog) -> float:
    """The KL coefficient from the settings, or else inferred from the log, or else 0.

    It can be inferred when the loss equals beta x KL, as it does when each group's advantages cancel.
    """
    if "beta" in log.settings:
        return float(log.settings["beta"])
    loss, kl = log[Metric.LOSS], log[Metric.KL]
    kl = kl[(kl.values > 0) & np.isin(kl.steps, loss.steps)]
    if not kl:
        return 0.0
    ratios = loss.values[np.isin(loss.steps, kl.steps)] / kl.values
    beta = float(np.median(ratios))
    return beta if robust_deviation(ratios) < 0.2 * beta else 0.0
