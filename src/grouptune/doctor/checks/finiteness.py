"""The check for values that are NaN or infinite."""

import numpy as np

from grouptune.doctor.advice import Case, diagnosis, finding
from grouptune.doctor.findings import SEVERITIES, Finding, figure
from grouptune.doctor.readers.names import Metric, held_out_losses
from grouptune.doctor.readers.series import Series
from grouptune.doctor.readers.trainer_state import RunLog

LOSS_SCALE_STEPS = 20  # fp16 may overflow for this long while it searches for a loss scale
FREQUENT_ROWS = 5  # and at least a tenth of all rows


@diagnosis(
    "Values are not finite",
    rank=10,
    explains=("reward_flat", "loss_flat", "spike", "weights_frozen", "no_signal"),
    usual=(
        "An overflow, from fp16 or a learning rate that is too high, or a batch with no token to train on.",
        "Go back to a checkpoint before it. Use {precision}, lower {rate}, and look for empty rows.",
    ),
    survived=(
        "Under fp16 the loss scale overflows now and then by design, and the step is skipped.",
        "Nothing, while it stays rare. Otherwise use {precision}.",
    ),
    held_out=(
        "A held-out batch has no token to score, or overflows in fp16.",
        "Look for held-out rows that are empty after the length limit, or use {precision}.",
    ),
    usual_without_fp16=(
        "A learning rate that is too high, or a batch with no token to train on.",
        "Go back to a checkpoint before it. Lower {rate}, and look for empty rows.",
    ),
    survived_without_fp16=(
        "A batch with no token to train on, or a rare overflow. The run went on.",
        "Nothing, while it stays rare. Otherwise look for empty rows, and lower {rate}.",
    ),
    held_out_without_fp16=(
        "A held-out batch has no token to score.",
        "Look for held-out rows that are empty after the length limit.",
    ),
    unscored=Case(
        "The reward functions returned None or NaN, as when the column that they read is empty or they divide by zero.",
        "Run each function on one of {answers}. Return a number, and keep None for rows that it does not apply to.",
        title="The rewards give no score",
    ),
)
def nonfinite(log: RunLog) -> Finding | None:
    logged = [log.as_logged(metric) for metric in (Metric.LOSS, Metric.REWARD, Metric.KL, Metric.GRADIENT_NORM)]
    logged += map(log.as_logged, held_out_losses(log.metrics))
    broken = [curve for curve in logged if not np.isfinite(curve.values).all()]
    findings = [_nonfinite(log, curve) for curve in broken]
    # The gravest, and of those the first to appear. A NaN reward makes a NaN loss in the same step.
    findings.sort(
        key=lambda found: (
            -SEVERITIES.index(found.severity),
            found.steps[0],
            found.metrics[0] not in Metric.REWARD.value,
        )
    )
    return _loss_dropped_to_zero(log) or next(iter(findings), None)


def _loss_dropped_to_zero(log: RunLog) -> Finding | None:
    """Detect a loss that drops abruptly to 0, which is how the Trainer logs NaN. A real loss nears 0 first."""
    loss = log[Metric.LOSS]
    zeros = loss[loss.values.nonzero()[0].max(initial=-1) + 1 :]
    if log.kind == "rl" or not 3 <= len(zeros) < len(loss) or (before := loss[: -len(zeros)][-3:].median) < 0.1:
        return None
    if log.kind == "preference" and len(log[Metric.PREFERENCE_MARGIN].between(*zeros.span)) == len(zeros):
        return None  # the model's numbers are finite, and a hinge loss does reach 0
    evidence = f"The loss drops from {figure(before)} to exactly 0 and stays there, which is how the Trainer logs NaN."
    return finding(log, _nonfinite_case(log, loss, "usual"), "error", zeros.span, evidence, loss)


def _nonfinite(log: RunLog, curve: Series) -> Finding:
    is_finite = np.isfinite(curve.values)
    bad, ending = curve[~is_finite], curve[is_finite.nonzero()[0].max(initial=-1) + 1 :]
    evidence = f"{curve.name} is NaN, infinite or null in {len(bad):,} of {len(curve):,} rows"
    if curve.name.startswith("eval_"):
        case = _nonfinite_case(log, curve, "held_out")
        return finding(log, case, "warning" if ending else "info", bad.span, f"{evidence}.", curve)
    is_fatal, case = len(ending) >= 2, _nonfinite_case(log, curve, "usual")
    if curve.name in Metric.GRADIENT_NORM.value:
        loss = log[Metric.LOSS].tail(0, 2)
        # The Trainer logs a NaN loss as 0. With a real loss, a norm that is never there was just not measured.
        is_loss_gone = log.kind != "rl" and not loss.values.any()
        is_fatal &= is_loss_gone or (ending.duration >= LOSS_SCALE_STEPS and len(bad) < len(curve))
    if is_fatal:
        return finding(log, case, "error", ending.span, f"{evidence}, and in all from step {ending.span[0]:,}.", curve)
    is_frequent = is_finite.any() and (bad.steps > LOSS_SCALE_STEPS).sum() >= max(FREQUENT_ROWS, len(curve) / 10)
    if is_frequent or (ending and curve.name in Metric.LOSS.value):
        return finding(log, case, "warning", bad.span, f"{evidence}.", curve)
    return finding(log, _nonfinite_case(log, curve, "survived"), "info", bad.span, f"{evidence}.", curve)


def _nonfinite_case(log: RunLog, curve: Series, case: str) -> str:
    """Blame fp16 only where it can be at fault: not for a reward, nor in a run that is known to use another dtype."""
    if curve.name in Metric.REWARD.value:
        return "nonfinite/unscored"
    return f"nonfinite/{case}{'_without_fp16' * (log.settings.get('dtype') in ('float32', 'bfloat16'))}"
