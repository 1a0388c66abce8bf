"""Check preference runs for falling log-probs, a margin that does not generalise, and a bias for length."""

import math

from grouptune.doctor.findings import Finding, Severity, figure, finding
from grouptune.doctor.log import Metric, RunLog, Series
from grouptune.doctor.statistics import Estimate, falls, level, noise, rises

MIN_ROWS = 6
CHANCE = 0.5
USUAL_PAIRS = 200  # held out, if the log does not say
MEMORISED = 0.15  # by which training accuracy exceeds the held-out one
CARRIED_OVER = 0.25  # the least share of the gain over chance that held-out pairs should show
ONE_SIDED = 0.85  # the share of pairs that length must decide
OTHER_SIDE = {"longer": "shorter", "shorter": "longer"}


def logps_falling(log: RunLog) -> Finding | None:
    """Detect a preference run in which the chosen answers grow less likely along with the rejected ones."""
    chosen, rejected = log["logps/chosen"], log["logps/rejected"]
    if log.kind != "preference" or min(len(chosen), len(rejected)) < MIN_ROWS:
        return None
    # A reward is relative to the reference on the same answers, so batches of longer ones do not move it.
    witnesses = [curve for curve in (chosen, rejected, log["rewards/chosen"]) if curve]
    start, end = _start(chosen), _end(chosen)
    luck = 2 * noise(chosen.head(0.25, 3).values) / math.sqrt(len(chosen.head(0.1, 2)))
    # A slow drift down is usual in DPO, and harmless.
    if start - end < max(0.25 * abs(start), luck, 1.0) or not all(falls(curve, 0.01) for curve in witnesses):
        return None
    evidence = (
        f"The log-prob of chosen answers falls from {figure(start)} to {figure(end)}, and that of rejected ones from "
        f"{figure(_start(rejected))} to {figure(_end(rejected))}."
    )
    severity: Severity = "warning" if start - end >= 0.5 * abs(start) else "info"
    return finding(log, "logps_falling", severity, chosen.span, evidence, chosen, rejected)


def margin_only(log: RunLog) -> Finding | None:
    """Detect a preference margin that grows on the training pairs without a gain on held-out ones."""
    margin = log[Metric.PREFERENCE_MARGIN]
    if log.kind != "preference" or len(margin) < MIN_ROWS or not rises(margin, 0.01):
        return None
    name = "accuracy" if margin.name == "margin" else "rewards/accuracies"
    if held_out := log[f"eval_{name}"]:
        return _accuracy_stays(log, margin, log[name], held_out)
    return _held_out_margin_stays(log, margin, log[f"eval_{margin.name}"])


def length_explains(log: RunLog) -> Finding | None:
    """Detect preference labels, or a trained model, that mostly follow the length of the answers."""
    for side, other in OTHER_SIDE.items():
        if found := _labels_follow_length(log, side, other) or _model_follows_length(log, side, other):
            return found
    return None


def _start(curve: Series) -> float:
    return curve.head(0.1, 2).mean


def _end(curve: Series) -> float:
    return curve.tail(0.25, 2).mean


def _held_out_rows(log: RunLog) -> float:
    seconds, speed = log["eval_runtime"], log["eval_samples_per_second"]
    return max(1.0, seconds.values[-1] * speed.values[-1]) if seconds and speed else USUAL_PAIRS


def _share(value: float, count: float) -> Estimate:
    """Estimate a share of `count` trials, with the error of Agresti and Coull, which does not vanish at 0 and 1."""
    centre = (min(max(value, 0), 1) * count + 2) / (count + 4)
    return Estimate(value, math.sqrt(centre * (1 - centre) / (count + 4)), count + 4)


def _accuracy_stays(log: RunLog, margin: Series, trained: Series, held_out: Series) -> Finding | None:
    last, later = held_out.span[1], held_out[held_out.steps > 0]
    margin, trained = margin.between(0, last), trained.between(0, last)
    if not later or len(margin) < MIN_ROWS:
        return None
    final = _share(later.tail(0.25).mean, _held_out_rows(log))
    # Every run's margin outgrows its accuracy. The fault is in a gap between the pairs that it has seen and others.
    seen = _end(trained) if trained else min(1.0, CHANCE + _end(margin) / 4)
    if seen - final.value < max(MEMORISED, 2 * final.error):
        return None
    # A single evaluation shows no trend, so it is judged by how much of the training pairs' gain it has.
    if not final.exceeds(CHANCE, 0.05) or (len(later) == 1 and final.value - CHANCE < CARRIED_OVER * (seen - CHANCE)):
        since, then = margin.span[0], _start(margin)
        severity: Severity = "warning" if final.upper_bound(0.05) < seen - MEMORISED else "info"
        outcome = f"is {final.value:.0%} ± {final.error:.0%}, little or no better than chance"
    else:
        # Before training, a policy equals its reference and wins no pair, which says nothing.
        first = held_out if held_out.values[0] > CHANCE else later
        since = first.span[0]
        then = margin.between(0, max(since, margin.span[0])).tail(0.25).mean
        if len(first) < 2 or final.value > first.values[0] + max(0.02, final.error) or _end(margin) < 2 * then:
            return None
        losses = log["eval_loss"].between(since, last)
        severity = "info" if losses and losses.values[-1] < losses.values[0] else "warning"
        outcome = f"goes from {first.values[0]:.0%} to {final.value:.0%} ± {final.error:.0%}"
    evidence = f"The margin grows from {figure(then)} to {figure(_end(margin))}, while held-out accuracy {outcome}."
    evidence += f" On the training pairs it is {seen:.0%}." if trained else ""
    return finding(log, "margin_only", severity, (since, last), evidence, margin, held_out)


def _held_out_margin_stays(log: RunLog, margin: Series, held_out: Series) -> Finding | None:
    """Detect a margin that grows only on the training rows. This is for KTO, which logs no accuracy."""
    if not held_out or len(margin := margin.between(0, held_out.span[1])) < MIN_ROWS:
        return None
    final = held_out.tail(0.25).mean
    if _end(margin) < 0.5 or final > 0.15 * _end(margin):
        return None
    evidence = (
        f"The margin grows from {figure(_start(margin))} to {figure(_end(margin))}, while on held-out rows it is "
        f"{figure(final)}."
    )
    return finding(log, "margin_only", "warning", margin.span, evidence, margin, held_out)


def _held_out_accuracy(log: RunLog, side: str) -> Estimate | None:
    """Estimate the last held-out accuracy on the pairs whose chosen answer is the longer, or else the shorter."""
    share, accuracy = log[f"eval_lengths/chosen_{side}"], log[f"eval_lengths/accuracy_if_{side}"]
    if not share or not accuracy or not accuracy.span[1]:
        return None
    return _share(accuracy.values[-1], max(0.0, share.values[-1]) * _held_out_rows(log))


def _labels_follow_length(log: RunLog, side: str, other: str) -> Finding | None:
    share = log[f"lengths/chosen_{side}"]
    if len(share) < 3 or share.mean < ONE_SIDED or not level(share).exceeds(0.75, 0.05):
        return None
    against = _held_out_accuracy(log, other)
    if against and against.exceeds(CHANCE, 0.05):  # the model has learned more than length
        return None
    evidence = f"The chosen answer is clearly the {side} one in {share.mean:.0%} of the training pairs."
    if against:
        evidence += f" Where it is the {other}, held-out accuracy is {against.value:.0%} ± {against.error:.0%}."
    return finding(log, "length_explains", "warning", share.span, evidence, share)


def _model_follows_length(log: RunLog, side: str, other: str) -> Finding | None:
    along, against = _held_out_accuracy(log, side), _held_out_accuracy(log, other)
    if not along or not against or not along.exceeds(0.65, 0.05) or against.upper_bound(0.05) >= 0.4:
        return None
    evidence = (
        f"Held-out accuracy is {along.value:.0%} ± {along.error:.0%} where the chosen answer is the {side} one, and "
        f"{against.value:.0%} ± {against.error:.0%} where it is the {other}."
    )
    curves = [log[f"eval_lengths/accuracy_if_{name}"] for name in (side, other)]
    step = curves[0].span[1]
    return finding(log, "length_explains/model", "warning", (step, step), evidence, *curves)
