"""Check for values that are NaN or infinite."""

import numpy as np

from grouptune.doctor.findings import SEVERITIES, Finding, figure, finding
from grouptune.doctor.log import Metric, RunLog, Series
from grouptune.doctor.statistics import MIN_ROWS, falls

LOSS_SCALE_STEPS = 20  # fp16 may overflow for this long while it searches for a loss scale
FREQUENT_ROWS = 5  # and at least a tenth of all rows


def nonfinite(log: RunLog) -> Finding | None:
    """Detect NaN or infinity in the loss, reward, KL or gradient norm, and report the gravest case."""
    metrics = Metric.LOSS, Metric.REWARD, Metric.KL, Metric.SEQUENCE_KL, Metric.GRADIENT_NORM
    logged = [*map(log.as_logged, metrics), *(log.as_logged(curve.name) for curve in log.held_out_losses)]
    broken = [_nonfinite(log, curve) for curve in logged if not np.isfinite(curve.values).all()]
    # The gravest, and of those the first to appear. A NaN reward makes a NaN loss in the same step.
    return min(
        filter(None, [_loss_dropped_to_zero(log), *broken]),
        key=lambda found: (-SEVERITIES.index(found.severity), found.steps[0], found.case != "nonfinite/unscored"),
        default=None,
    )


def _loss_dropped_to_zero(log: RunLog) -> Finding | None:
    """Detect a loss that drops abruptly to 0, which is how the Trainer logs NaN. A real loss nears 0 first."""
    loss = log[Metric.LOSS]
    zeros = loss.trailing(loss.values == 0)
    if log.kind == "rl" or not 3 <= len(zeros) < len(loss) or (before := loss[: -len(zeros)][-3:].median) < 0.1:
        return None
    if log.kind == "preference" and len(log[Metric.PREFERENCE_MARGIN].between(*zeros.span)) == len(zeros):
        return None  # the model's numbers are finite, and a hinge loss does reach 0
    evidence = f"The loss drops from {figure(before)} to exactly 0 and stays there, which is how the Trainer logs NaN."
    return finding(log, "nonfinite", "error", zeros.span, evidence, loss)


def _nonfinite(log: RunLog, curve: Series) -> Finding:
    is_finite = np.isfinite(curve.values)
    bad, ending = curve[~is_finite], curve.trailing(~is_finite)
    evidence = f"{curve.name} is NaN, infinite or null in {len(bad):,} of {len(curve):,} rows"
    if curve.is_held_out:
        return finding(log, "nonfinite/held_out", "warning" if ending else "info", bad.span, f"{evidence}.", curve)
    is_from_the_start = not is_finite[0] and len(bad) > len(curve) / 2
    is_fatal = len(ending) >= min(2, len(curve))
    if curve.name in Metric.GRADIENT_NORM.value:
        is_fatal &= _has_lost_its_gradient(log, curve, ending)
        is_from_the_start &= not is_finite.any()  # fp16 overflows in the first steps of a healthy run too
    if curve.name in Metric.REWARD.value:
        lasting = survived = "nonfinite/unscored"
    else:
        early = "nonfinite/from_the_start" if bad.span[0] <= 1 else "nonfinite/first_row"
        lasting, survived = early if is_from_the_start else "nonfinite", "nonfinite/survived"
    if is_fatal and is_from_the_start:
        return finding(log, lasting, "error", bad.span, f"{evidence}, from step {bad.span[0]:,} on.", curve)
    if is_fatal:
        evidence = f"{evidence}, and in all from step {ending.span[0]:,}."
        return finding(log, lasting, "error", ending.span, evidence, curve)
    if ending and curve.name in Metric.LOSS.value:
        return finding(log, lasting, "warning", ending.span, f"{evidence}.", curve)
    is_frequent = is_finite.any() and (bad.steps > LOSS_SCALE_STEPS).sum() >= max(FREQUENT_ROWS, len(curve) / 10)
    return finding(log, survived, "warning" if is_frequent else "info", bad.span, f"{evidence}.", curve)


def _has_lost_its_gradient(log: RunLog, norm: Series, ending: Series) -> bool:
    """Return whether a gradient norm that ends as NaN is a fault. One that is never there may not be measured."""
    loss = log[Metric.LOSS]
    if log.kind != "rl" and not loss.tail(0, 2).values.any():  # the Trainer logs a NaN loss as 0
        return True
    if any(own and not np.isfinite(own.values[-2:]).any() for own in map(log.as_logged, (Metric.LOSS, Metric.KL))):
        return True  # it has ruined the weights
    is_measured = np.isfinite(norm.values).any() or (log.kind != "rl" and len(loss) >= 2 * MIN_ROWS and not falls(loss))
    return bool(is_measured) and ending.duration >= LOSS_SCALE_STEPS
