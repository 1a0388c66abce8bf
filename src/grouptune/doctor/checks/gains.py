"""A gain or a fall on held-out rows that the first and the last evaluation show alone, however short the run."""

import math

from grouptune.doctor.checks.levels import task_levels
from grouptune.doctor.findings import figure
from grouptune.doctor.readers.names import Metric
from grouptune.doctor.readers.series import Series
from grouptune.doctor.readers.trainer_state import RunLog

SURE, SURE_OF_FALL = 2.5, 3  # standard errors; a run that is watched gets many chances to raise an alarm
# Without standard errors, a clear gain is this share of the larger score, and for a reward also this much.
LOSS_SHARE, REWARD_SHARE, LEAST_REWARD = 0.1, 0.25, 0.1


def held_out_gain(log: RunLog) -> str:
    """A sentence such as "Held-out reward rose from 0.36 to 0.92", or "" if there is no clear gain."""
    for name, curve in _held_out_scores(log).items():
        if len(curve) > 1 and curve.span[1] == log.as_logged(curve.name).span[1] and _gains_clearly(log, curve):
            verb = "fell" if curve.name.endswith("loss") else "rose"
            return f"Held-out {name} {verb} from {figure(curve.values[0])} to {figure(curve.values[-1])}"
    return ""


def held_out_fall(log: RunLog) -> str:
    """A sentence if the held-out reward ends clearly below its start, going by its standard errors, or else ""."""
    curve = log[Metric.HELD_OUT_REWARD]
    if len(curve) < 2 or (error := _error_of_change(log, curve)) is None:
        return ""
    first, last = curve.values[0], curve.values[-1]
    is_clear = first - last > SURE_OF_FALL * error
    return f"The held-out reward fell from {figure(first)} to {figure(last)}." * bool(is_clear)


def is_held_out_unchanged(log: RunLog) -> bool:
    """True if the held-out reward ends at most one standard error above its value before training."""
    curve, errors = log[Metric.HELD_OUT_REWARD], log["eval_reward_stderr"]
    if len(curve) < 2 or curve.span[0] > 0:
        return False
    return bool(curve.values[-1] - curve.values[0] <= (errors.values[-1] if errors else 0))


def _held_out_scores(log: RunLog) -> dict[str, Series]:
    """Those that measure the task, by name. A total that form alone has raised is no gain."""
    if log.kind == "rl":
        levels = task_levels(log)
        tasks = {level.name: curve for level in levels if (curve := log[f"eval_{level.curve.name}"])}
        is_singled_out = tasks and len(levels) < len(log.rewards) and (len(levels) == 1 or levels[0].role == "task")
        return tasks if is_singled_out else {"reward": log[Metric.HELD_OUT_REWARD]}
    accuracy = log["eval_rewards/accuracies"] or log["eval_accuracy"]
    # Before any update, DPO's pairs all tie with the reference and count as wrong.
    if log.kind == "preference" and accuracy and accuracy.values[0] > 0:
        return {"accuracy": accuracy}
    return {curve.name.removeprefix("eval_"): curve for curve in log.held_out_losses}


def _gains_clearly(log: RunLog, curve: Series) -> bool:
    first, last, is_loss = curve.values[0], curve.values[-1], curve.name.endswith("loss")
    gain, size = first - last if is_loss else last - first, max(abs(first), abs(last))
    if (error := _error_of_change(log, curve)) is not None:
        return bool(gain > SURE * error)
    return bool(gain > (LOSS_SHARE * size if is_loss else max(REWARD_SHARE * size, LEAST_REWARD)))


def _error_of_change(log: RunLog, curve: Series) -> float | None:
    """The standard error of the last value minus the first, or None if the log lacks that of either."""
    errors = log[f"{curve.name.removesuffix('/mean')}/stderr"] or log[f"{curve.name}_stderr"]
    return math.hypot(errors.values[0], errors.values[-1]) if errors and errors.span == curve.span else None
