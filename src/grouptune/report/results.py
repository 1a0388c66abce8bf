"""A run's results as figures, each of which says what it is: a logged value, or the mean of which steps."""

import math
from dataclasses import dataclass

import numpy as np

from grouptune.doctor.findings import figure
from grouptune.doctor.readers.names import Metric
from grouptune.doctor.readers.series import Series
from grouptune.doctor.readers.trainer_state import LARGEST_VALUE, RunLog
from grouptune.report.recipes import saved_recipe

MOST_ROWS_AVERAGED = 5
MEAN = "mean of steps "
SURE = 2.5  # standard errors, by which two scores differ if they differ clearly
NAMES = {"eval_reward": "reward", "eval_loss": "loss", "eval_rewards/accuracies": "accuracy"}


@dataclass(frozen=True)
class Score:
    """A held-out metric in one evaluation."""

    step: int
    value: float
    error: float  # the standard error; NaN if the log has none

    def __str__(self) -> str:
        return number(self.value) + (f" ± {self.error:.2g}" if math.isfinite(self.value + self.error) else "")

    def is_within_noise_of(self, other: "Score") -> bool:
        return abs(self.value - other.value) <= SURE * math.hypot(self.error, other.error)


@dataclass(frozen=True)
class HeldOut:
    """A held-out metric in a run's first evaluation, and for the model that the run ends with."""

    metric: str
    first: Score
    final: Score

    @property
    def name(self) -> str:
        return held_out_name(self.metric)

    @property
    def is_loss(self) -> bool:
        """True if lower is better, by the rule that `run.keep_best` follows."""
        return self.metric.endswith("loss")


@dataclass(frozen=True)
class Change:
    """Where a curve starts and ends."""

    values: str  # "0.1 → 0.9", or a single value
    basis: str  # which rows they come from


def number(value: float) -> str:
    return figure(value) if math.isfinite(value) else "NaN" if math.isnan(value) else f"{value}".replace("inf", "∞")


def held_out_name(metric: str) -> str:
    own = metric.removeprefix("eval_")
    return NAMES.get(metric) or (own[8:-5] if own.startswith("rewards/") and own.endswith("/mean") else own)


def standard_error_names(metric: str) -> tuple[str, str]:
    return f"{metric.removesuffix('/mean')}/stderr", f"{metric}_stderr"


def standard_errors(log: RunLog, curve: Series) -> Series:
    """The standard error of each row of a curve, or NaN where the log has none."""
    logged = next((log[name] for name in standard_error_names(curve.name) if name in log.metrics), Series())
    by_step = dict(zip(logged.steps.tolist(), logged.values.tolist(), strict=True))
    return curve.with_values(np.array([by_step.get(step, math.nan) for step in curve.steps.tolist()]))


def held_out_rewards(log: RunLog) -> dict[str, str]:
    """The name of each reward function that has a held-out score -> that metric."""
    means = [metric for metric in log.metrics if metric.startswith("eval_rewards/") and metric.endswith("/mean")]
    older = {name: f"eval_{curve.name}" for name, curve in log.rewards.items() if f"eval_{curve.name}" in log.metrics}
    return older | {held_out_name(metric): metric for metric in means}


def main_metric(log: RunLog) -> str | None:
    """The held-out metric that says most about the model. A preference loss has beta in it, so accuracy goes first."""
    accuracies = ["eval_rewards/accuracies", "eval_accuracy"] if log.kind == "preference" else []
    losses = [] if log.kind == "rl" else [curve.name for curve in log.held_out_losses]  # a policy loss measures nothing
    return next((name for name in (*Metric.HELD_OUT_REWARD.value, *accuracies, *losses) if name in log.metrics), None)


def kept_step(log: RunLog) -> int | None:
    """The step whose model a finished run has kept by `run.keep_best`, if it has that key."""
    has_ended = log.steps in log["train_runtime"].steps  # which the closing row holds
    return log.best_step if has_ended and saved_recipe(log).settings.get("run.keep_best") else None


def held_out(log: RunLog, metric: str | None) -> HeldOut | None:
    if metric is None or not (curve := log.as_logged(metric)):
        return None
    errors, steps, kept = standard_errors(log, curve).values, curve.steps.tolist(), kept_step(log)
    first, final = (
        Score(steps[row], float(curve.values[row]), float(errors[row]))
        for row in (0, steps.index(kept) if kept in steps else -1)
    )
    return HeldOut(metric, first, final)


def change_of(log: RunLog, curve: Series) -> Change:
    """The start and end of a curve as it was logged. Training rows are noisy, so a few are averaged at each end."""
    first, last = curve.span
    errors = [f"{error:.2g}" for error in standard_errors(log, curve).values[[0, -1]] if math.isfinite(error)]
    if np.array_equal(curve.values[1:], curve.values[:-1], equal_nan=True):
        basis = f"step {first:,}" if first == last else f"every row of steps {first:,}-{last:,}"
        return Change(number(curve.values[0]), basis + (f", standard error {errors[-1]}" if errors else ""))
    is_noisy = not curve.name.startswith("eval_") and curve.name not in Metric.LEARNING_RATE.value
    rows = _rows_to_average(curve) if is_noisy else 1
    (start, before), (end, after) = _average(curve[:rows], 0), _average(curve[-rows:], -1)
    after = after.removeprefix(MEAN) if before.startswith(MEAN) else after
    noise = f", standard errors {' and '.join(errors)}" if len(errors) == 2 else ""
    return Change(" → ".join(told_apart(start, end)), f"{before} → {after}{noise}")


def describe_kept_model(log: RunLog) -> str:
    """A sentence if the run has kept a model other than its last, which the ends of the curves do not describe."""
    step, score = kept_step(log), held_out(log, main_metric(log))
    if step is None or step == log.steps or score is None:
        return ""
    return f"The run has kept the model of step {step:,}, whose held-out {score.name} is {score.final}."


def training_end(curve: Series) -> Change:
    """The end of a training curve, as in `change_of`."""
    value, basis = _average(curve[-_rows_to_average(curve) :], -1)
    return Change(number(value), basis)


def _rows_to_average(curve: Series) -> int:
    return min(max(1, len(curve) // 10), MOST_ROWS_AVERAGED)


def _average(rows: Series, outermost: int) -> tuple[float, str]:
    """The mean of some rows and what it is, or the outermost row alone if the mean would not be finite."""
    if len(rows) == 1 or not (np.abs(rows.values) < LARGEST_VALUE).all():
        return float(rows.values[outermost]), f"step {rows.steps[outermost]:,}"
    return rows.mean, f"{MEAN}{rows.steps[0]:,}-{rows.steps[-1]:,}"


def told_apart(first: float, second: float) -> tuple[str, str]:
    """Two numbers as text, with more digits than usual if they would otherwise look equal."""
    forms = [(number(first), number(second))]
    forms += [(f"{first:.{digits}g}", f"{second:.{digits}g}") for digits in (4, 5, 6)]
    return next((texts for texts in forms if texts[0] != texts[1]), forms[0])
