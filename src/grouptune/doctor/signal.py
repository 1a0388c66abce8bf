"""Checks on the learning signal: tied groups, entropy collapse, constant answers, and dead or failing rewards."""

import re

import numpy as np

from grouptune.doctor.advice import diagnosis, finding
from grouptune.doctor.findings import Finding, Severity, figure
from grouptune.doctor.progress import AMPLE_STEPS
from grouptune.doctor.statistics import change_point, level, rises
from grouptune.runlog.names import REWARD_FAILURES, Metric
from grouptune.runlog.reading import RunLog
from grouptune.runlog.series import Series

PATIENCE = 15  # steps; a reward may well miss the first few batches
PENALTY = re.compile(r"penal|overlong|punish|repetition|^length(_\d+)?$", re.IGNORECASE)


@diagnosis(
    "Most groups have nothing to learn from",
    rank=120,
    usual=(
        "Answers with equal rewards all have an advantage of 0. The prompts are too easy or too hard, the reward is "
        "too coarse, or the answers are all alike.",
        "Read {answers}. Raise {temperature} or {group}, give partial credit, and drop prompts that always tie.",
    ),
    learned=(
        "Groups tie once the model answers a prompt the same way every time, as it does when it has learned it.",
        "Stop here, or go on with harder prompts. If the reward could be higher, raise {temperature} or {group}.",
    ),
)
def no_signal(log: RunLog) -> Finding | None:
    ties = log.ties
    if len(ties) < 3 or ties.duration < PATIENCE:
        return None
    has_learned = rises(log[Metric.REWARD], 0.01)
    # Binary rewards tie in half of the groups of many a healthy run, so a run that learns gets more room.
    limit = 0.8 if has_learned or ties.duration < AMPLE_STEPS else 0.6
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
    if has_learned and not from_the_start:
        return finding(log, "no_signal/learned", _severity_after_learning(log, tied), tied.span, evidence, ties)
    return finding(log, "no_signal", "warning", tied.span, evidence, ties)


@diagnosis(
    "Entropy collapsed",
    rank=110,
    usual=(
        "The policy became certain too early and stopped exploring, usually from a learning rate that is too high.",
        "Go back to a checkpoint before it. Lower {rate}, and raise {temperature} or {beta}.",
    ),
    learned=(
        "The policy grew certain as it learned, and now seldom tries anything new.",
        "Nothing, while the reward still rises. If it stalls too low, raise {temperature} or {beta}, or lower {rate}.",
    ),
)
def entropy_collapse(log: RunLog) -> Finding | None:
    entropy = log.entropy
    if log.kind != "rl" or len(entropy) < 8:
        return None
    start = entropy[: min(5, max(1, len(entropy) // 10))].median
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
    if not is_sudden and rises(log[Metric.REWARD], 0.01):
        return finding(log, "entropy_collapse/learned", _severity_after_learning(log, low), low.span, evidence, entropy)
    return finding(log, "entropy_collapse", "warning", low.span, evidence, entropy)


@diagnosis(
    "One answer to everything",
    rank=90,
    explains=("reward_flat", "no_signal", "entropy_collapse", "saturated"),
    usual=(
        "The policy settled on one safe answer, such as the commonest label. A high learning rate does this early.",
        "Lower {rate}, {balance}, and check that the prompt holds the question. Raise {temperature} or {beta}.",
    ),
)
def constant_answer(log: RunLog) -> Finding | None:
    share = log[Metric.COMMONEST_ANSWER]
    varied = np.flatnonzero(share.values < 0.75)
    # The prompts of one step may share their right answer by chance, but not those of a dozen steps in a row.
    same = share[varied[-1] + 1 :] if len(varied) else share
    if len(same) < 3 or same.duration < max(12, share.duration / 10) or same.mean < 0.9:
        return None
    evidence = f"{same.mean:.0%} of each step's answers are the same text, although the prompts differ."
    return finding(log, "constant_answer", "warning", same.span, evidence, share)


@diagnosis(
    "A reward almost never fires",
    rank=80,
    usual=(
        "Its pattern does not match what the model writes, or the model cannot yet do what it asks.",
        "Read {answers} and run the function on one. Mend the pattern or the prompt, give partial credit, or teach "
        "the format with SFT first.",
    ),
)
def dead_reward(log: RunLog) -> Finding | None:
    weights = log.settings.get("reward_weights", {})
    # A penalty that never applies is good news, and a function without weight is only watched.
    paying = {
        name: curve
        for name, curve in (log.rewards or {"reward": log[Metric.REWARD]}).items()
        if curve and weights.get(name, 1) > 0 and not PENALTY.search(name)
    }
    dead = {name: curve for name, curve in paying.items() if _is_dead(log, name, curve)}
    if not dead:
        return None
    evidence = " ".join(
        f"{name} is 0 in {(curve.values == 0).sum():,} of {len(curve):,} logged steps (mean {figure(curve.mean)})."
        for name, curve in dead.items()
    )
    severity: Severity = "error" if len(dead) == len(paying) and log.ties and log.ties.mean > 0.9 else "warning"
    curves = [*dead.values(), *([log[Metric.REWARD]] if len(log.rewards) == 1 else [])]
    return finding(log, "dead_reward", severity, curves[0].span, evidence, *curves)


@diagnosis(
    "A reward function fails",
    rank=60,
    usual=(
        "The function meets answers or rows that it cannot handle, and these teach nothing.",
        "Read {answers}. Return a low score for a malformed answer, and mend the rows that have no gold value.",
    ),
)
def reward_errors(log: RunLog) -> Finding | None:
    failures = {
        f"{name} {verb}": counts
        for name in log.rewards
        for suffix, verb in REWARD_FAILURES.items()
        if (counts := log[f"rewards/{name}/{suffix}"]).values.any()
    }
    if (lost := log["environment/errors"]).values.any():
        failures["The environment failed on"] = lost
    if not failures:
        return None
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


def _severity_after_learning(log: RunLog, stretch: Series) -> Severity:
    """Severity "warning" if `stretch` is much of the run and the reward stalls in it, else "info".

    Ties and low entropy are normal once a task is learned.
    """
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
        fired = curve[curve.values > 0].values ** 2
        return bool(np.sum(fired / (fired + spread.values[curve.values > 0] ** 2)) / len(curve) < 0.01)
    total_spread = log[Metric.REWARD_SPREAD]
    is_negligible = bool(total_spread) and curve.mean < 0.02 * total_spread.mean
    return bool(np.mean(curve.values > 0) <= (0.5 if is_negligible else 0.05))
