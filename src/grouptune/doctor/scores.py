"""Read a run's held-out scores, and judge by their standard errors whether two of them differ."""

import math
from dataclasses import dataclass

import numpy as np

from grouptune.doctor.findings import figure
from grouptune.doctor.levels import task_levels
from grouptune.doctor.log import Metric, RunLog, Series
from grouptune.doctor.statistics import MIN_ROWS, rises, robust_deviation

CLEAR = 2.5  # standard errors between two scores that clearly differ
CLEAR_FALL = 3  # more, because a run that is watched has many chances to raise a false alarm
# Without standard errors, a clear gain is this share of the larger score, and for a reward also this much.
LOSS_SHARE, REWARD_SHARE, LEAST_REWARD = 0.1, 0.25, 0.1
ACCURACIES = ("eval_accuracy", "eval_mean_token_accuracy", "eval_token_acc", "eval_rewards/accuracies", "eval_f1")


@dataclass(frozen=True)
class Score:
    """The value of a held-out metric in one evaluation, with its standard error."""

    metric: str
    step: int
    value: float
    error: float  # NaN if the log has none

    def __str__(self) -> str:
        return figure(self.value) + (f" ± {self.error:.2g}" if math.isfinite(self.value + self.error) else "")

    @property
    def name(self) -> str:
        return short_name(self.metric)

    @property
    def is_loss(self) -> bool:
        return self.metric.endswith("loss")  # the rule of run.keep_best

    @property
    def merit(self) -> float:
        """The value, negated for a loss so that higher is always better."""
        return -self.value if self.is_loss else self.value

    def margin(self, other: "Score", errors: float = CLEAR) -> float:
        """Return the smallest difference from another score that is not noise, or NaN without standard errors."""
        return errors * math.hypot(self.error, other.error)


def short_name(metric: str) -> str:
    """Return the name that users see for a held-out metric, such as "label" for eval_rewards/label/mean."""
    own = metric.removeprefix("eval_").replace("rewards/accuracies", "accuracy")
    return own.removeprefix("rewards/").removesuffix("/mean") if own.endswith("/mean") else own


def standard_error_names(metric: str) -> tuple[str, str]:
    return f"{metric.removesuffix('/mean')}/stderr", f"{metric}_stderr"


def standard_errors(log: RunLog, curve: Series) -> list[float]:
    """Return the logged standard error of each row of a curve, or NaN where there is none."""
    logged = next((log[name] for name in standard_error_names(curve.name) if name in log.metrics), Series())
    by_step = dict(zip(logged.steps.tolist(), logged.values.tolist(), strict=True))
    return [by_step.get(step, math.nan) for step in curve.steps.tolist()]


def score_at(log: RunLog, curve: Series, row: int) -> Score:
    """Return the score in one row of a curve. Negative rows count from the end."""
    own = curve[np.array([row])]
    return Score(curve.name, own.span[0], float(own.values[0]), standard_errors(log, own)[0])


def main_metric(log: RunLog) -> str:
    """Return the name of the held-out metric that says most about the model, or "" if the log has none."""
    # A preference loss has beta in it, so accuracy goes first. A policy loss measures nothing.
    accuracies = ["eval_rewards/accuracies", "eval_accuracy"] if log.kind == "preference" else []
    losses = [] if log.kind == "rl" else [curve.name for curve in log.held_out_losses]
    return next((name for name in (*Metric.HELD_OUT_REWARD.value, *accuracies, *losses) if name in log.metrics), "")


def held_out_rewards(log: RunLog) -> dict[str, str]:
    """Return the metric that holds each reward function's held-out score, by the function's name."""
    means = [metric for metric in log.metrics if metric.startswith("eval_rewards/") and metric.endswith("/mean")]
    older = {name: f"eval_{curve.name}" for name, curve in log.rewards.items() if f"eval_{curve.name}" in log.metrics}
    return older | {short_name(metric): metric for metric in means}


def kept_step(log: RunLog) -> int | None:
    """Return the step whose model a finished run has kept under `run.keep_best`, or None for any other run."""
    has_ended = log.steps in log["train_runtime"].steps  # which the closing row holds
    return log.best_step if has_ended and log.dialect == "recipe" and log.settings.recipe.get("run.keep_best") else None


def final_score(log: RunLog, metric: str) -> Score | None:
    """Return a metric's score for the model that the run ends with: the one that it kept, or else the last."""
    steps, kept = (curve := log.as_logged(metric)).steps.tolist(), kept_step(log)
    return score_at(log, curve, steps.index(kept) if kept in steps else -1) if metric and curve else None


def held_out_gain(log: RunLog) -> str:
    """Describe a clear gain from the first evaluation to the last in a sentence, or return "" if there is none."""
    for name, curve in _task_scores(log).items():
        if len(curve) < 2 or curve.span[1] < log.as_logged(curve.name).span[1]:
            continue
        first, last = score_at(log, curve, 0), score_at(log, curve, -1)
        if math.isnan(margin := last.margin(first)):
            size = max(abs(first.value), abs(last.value))
            margin = LOSS_SHARE * size if last.is_loss else max(REWARD_SHARE * size, LEAST_REWARD)
        if last.merit - first.merit > margin:
            verb = "fell" if last.is_loss else "rose"
            return f"Held-out {name} {verb} from {figure(first.value)} to {figure(last.value)}"
    return ""


def held_out_progress(log: RunLog, since: int = 0) -> str:
    """Describe a held-out reward that has risen to a new best after step `since`, even if chance could explain it."""
    for name, curve in _task_scores(log).items():
        if len(curve) < 2 or curve.span[1] <= since:
            continue
        first, last = score_at(log, curve, 0), score_at(log, curve, -1)
        error = float(np.nan_to_num(last.error))
        best = curve[curve.steps <= max(since, first.step)].values.max()
        if last.value > max(best, first.value + 0.5 * error) and last.value >= curve.values.max() - error:
            return f"Held-out {name} went from {figure(first.value)} to {figure(last.value)}."
    return ""


def training_gain(log: RunLog) -> str:
    """Describe a strong rise of the task's reward in training, or return "" if there is none."""
    for task in task_levels(log):
        curve, spread = task.curve, log[f"rewards/{task.name}/std"] or log[Metric.REWARD_SPREAD]
        start = curve.beginning.mean
        least = 0.5 * spread.mean if spread else 2 * robust_deviation(np.diff(curve.values, prepend=start))
        least *= 1 if len(curve) >= MIN_ROWS else 4
        if len(curve) >= MIN_ROWS / 2 and task.final - start > least and rises(curve, 0.001):
            return f"{task.name} rose from {figure(start)} to {figure(task.final)}"
    return ""


def held_out_fall(log: RunLog) -> str:
    """Describe a clear fall of the held-out reward in a sentence, or return "" if there is none."""
    if len(curve := log[Metric.HELD_OUT_REWARD]) < 2:
        return ""
    first, last = score_at(log, curve, 0), score_at(log, curve, -1)
    if first.value - last.value > last.margin(first, CLEAR_FALL):
        return f"The held-out reward fell from {figure(first.value)} to {figure(last.value)}."
    if len(curve) < 5:
        return ""
    # Many evaluations show their own noise, and a fall from their peak. Two in a row must agree on each end.
    peak, end = np.minimum(curve.values[1:], curve.values[:-1]).max(), curve.values[-2:].max()
    spread = log["eval_reward_std"] or log[Metric.REWARD_SPREAD]
    size = 0.5 * spread.values.mean() if spread else REWARD_SHARE * max(abs(peak), abs(end))
    luck = CLEAR_FALL * max(robust_deviation(np.diff(curve.values)), float(np.nan_to_num(last.margin(last, 1))))
    if peak - end <= max(size, luck, 0.5 * (peak - first.value)):
        return ""
    return f"The held-out reward fell from {figure(curve.values.max())} to {figure(last.value)}."


def is_negligible_rise(log: RunLog, held_out: Series, best: int) -> bool:
    """Return whether a held-out loss has risen since its row `best` only in the last digits of a solved task."""
    lowest, end = held_out.values[best], held_out.values[-1]
    start = max([held_out.values[0], *log[Metric.LOSS].values[:1]])
    if end < 0.02 * start or (end < 0.01 and end < 1.25 * lowest and best == len(held_out) - 2):
        return True
    accuracy = next(filter(None, (log[name].between(held_out.steps[best], log.steps) for name in ACCURACIES)), None)
    if accuracy is None:
        return False
    top = 100 if accuracy.values.max() > 1 else 1
    return bool(accuracy.values[-1] >= max(0.98 * top, accuracy.values[0] - 0.002 * top))


def training_loss_around(log: RunLog, best: int, last: int) -> tuple[Series, Series]:
    """Return the rows of the training loss near two steps. The first row stands in for any step before it."""
    loss = log[Metric.LOSS]
    then = loss.between(0, best).tail(0.2, 3) or loss[:1]
    return then, loss.between(max([best, *then.steps[-1:]]) + 1, last).tail(0.3)


def is_held_out_unchanged(log: RunLog) -> bool:
    """Return whether the held-out reward ends at most one standard error above its value before training."""
    curve, errors = log[Metric.HELD_OUT_REWARD], log["eval_reward_stderr"]
    if len(curve) < 2 or curve.span[0] > 0:
        return False
    return bool(curve.values[-1] - curve.values[0] <= (errors.values[-1] if errors else 0))


def _task_scores(log: RunLog) -> dict[str, Series]:
    """Return the held-out curves that measure the task, by name. A total that only formatting raised is no gain."""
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
