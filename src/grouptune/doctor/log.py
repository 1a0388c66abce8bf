"""A run's log as the doctor sees it, whichever trainer wrote it: one series of values for each metric."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from grouptune.core.errors import InputError
from grouptune.core.tasks import SOLE_TASK, run_metrics, task_key, task_metrics, task_names
from grouptune.doctor.settings import UNKNOWN, KnownSettings

Dialect = Literal["recipe", "trl"]
Kind = Literal["rl", "preference", "supervised", "distillation", "unknown"]
Values = NDArray[np.float64]

MAX_STEP = 2**53
MAX_ENDING_ROWS = 50
LARGEST_VALUE = 1e100  # values are kept between this and its inverse, so that squares and ratios stay finite
REWARD_FAILURES = {"errors": "raised on", "timeouts": "timed out on", "no_gold": "had no gold value for"}
PREFERENCE_METRICS = {"margin", "eval_rewards/chosen"} | {
    f"rewards/{name}" for name in ("margins", "accuracies", "chosen", "rejected")
}
REWARD_FUNCTION = re.compile(r"rewards/(.+)/mean|rewards/([^/]+)", re.DOTALL)


class Metric(Enum):
    """A metric that the doctor reads. Its value lists the names that trainers log it under, the current one first."""

    LOSS = ("loss",)  # not train_loss, which is the mean of a whole run
    GRADIENT_NORM = ("grad_norm",)
    LEARNING_RATE = ("learning_rate", "lr")
    REWARD = ("reward", "objective/scores", "ppo/mean_scores")
    HELD_OUT_REWARD = ("eval_reward",)
    # Within groups before TRL 0.27 and over the batch since. Either way, 0 means that every group tied.
    REWARD_SPREAD = ("reward_std",)
    TIES = ("frac_reward_zero_std",)
    KL = ("kl", "k3_kl")  # for each token
    SEQUENCE_KL = ("objective/kl",)  # PPO and the first RLOO sum over the answer
    ENTROPY = ("entropy", "policy/entropy_avg")
    NEGATIVE_ENTROPY = ("entropy_loss",)
    LENGTH = ("completions/mean_length", "completion_length", "mean_completion_length")
    LONGEST = ("completions/max_length", "max_completion_length")
    TRUNCATED = ("completions/clipped_ratio", "clipped_completions_ratio")  # not clip_ratio, which is the policy's
    PREFERENCE_MARGIN = ("rewards/margins", "margin")
    PREFERENCE_ACCURACY = ("rewards/accuracies",)
    TEACHER_AGREEMENT = ("teacher_agreement",)
    SAMPLER_GAP = ("sampling/sampling_logp_difference/mean",)
    WEIGHT_CHANGE = ("weight_change",)
    COMMONEST_ANSWER = ("frac_commonest_answer",)
    UNSCORED = ("frac_unscored",)


@dataclass(frozen=True, eq=False)
class Series:
    """A metric's values at strictly increasing steps. A metric that was not logged is an empty, falsy series."""

    name: str = ""
    steps: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    values: Values = field(default_factory=lambda: np.empty(0))

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | NDArray[np.bool_] | NDArray[np.int64]) -> Self:
        return type(self)(self.name, self.steps[rows], self.values[rows])

    def __neg__(self) -> Self:
        return self.with_values(-self.values)

    def __abs__(self) -> Self:
        return self.with_values(np.abs(self.values))

    def with_values(self, values: Values) -> Self:
        return type(self)(self.name, self.steps, values)

    def head(self, share: float, at_least: int = 1) -> Self:
        """Return the first rows, given as a share of all rows."""
        return self[: max(at_least, round(share * len(self)))]

    def tail(self, share: float, at_least: int = 1) -> Self:
        return self[-max(at_least, round(share * len(self))) :]

    def between(self, first: int, last: int) -> Self:
        return self[(self.steps >= first) & (self.steps <= last)]

    def trailing(self, holds: NDArray[np.bool_]) -> Self:
        """Return the unbroken run of rows at the end for which `holds` is true."""
        return self[np.flatnonzero(~holds).max(initial=-1) + 1 :]

    @property
    def is_held_out(self) -> bool:
        return self.name.startswith("eval_")

    @property
    def beginning(self) -> Self:
        """The rows whose mean says where a noisy curve starts. They are few, since a curve is steepest there."""
        return self.head(0.1)[:5]

    @property
    def ending(self) -> Self:
        """The last rows, whose mean is the one figure that is given for where a noisy curve ends."""
        return self.tail(0.15, min(3, len(self) // 3 + 1))[-MAX_ENDING_ROWS:]

    @property
    def positive(self) -> Self:
        return self[self.values > 0]

    @property
    def span(self) -> tuple[int, int]:
        return int(self.steps[0]), int(self.steps[-1])

    @property
    def duration(self) -> int:
        """The number of steps that the rows cover. Each row summarises the steps since the row before it."""
        if len(self) < 2:
            return len(self)
        return int(self.steps[-1] - self.steps[0] + min(self.steps[1] - self.steps[0], self.steps[0]))

    @property
    def mean(self) -> float:
        return float(self.values.mean())

    @property
    def median(self) -> float:
        return float(np.median(self.values))


@dataclass(frozen=True, eq=False)
class RunLog:
    """The metrics and known settings of one run. `log[metric]` gives a metric's finite values as a series."""

    path: str
    metrics: Mapping[str, Series]  # by the trainer's own names; null is NaN
    steps: int
    planned_steps: int = 0
    dialect: Dialect = "trl"  # whose option names the advice uses
    settings: KnownSettings = UNKNOWN
    folder: Path | None = None  # the run folder, if there is one
    best_step: int | None = None  # of the best evaluation, if the trainer was asked to look for it
    task: str = SOLE_TASK  # the name of the task, if this is one of a mixture's `tasks`

    @classmethod
    def from_state(
        cls, state: Mapping[str, Any], path: str, dialect: Dialect = "trl", settings: KnownSettings = UNKNOWN
    ) -> Self:
        """Build a log from the fields of a transformers `TrainerState`. Only `log_history` is required."""
        history = state.get("log_history")
        if not isinstance(history, list) or not all(isinstance(row, Mapping) for row in history):
            raise InputError(f"{path} is JSON, but not a trainer state: it has no log_history that lists rows")
        metrics = _series_by_metric(history)
        steps = max([as_step(state.get("global_step")) or 0, *(series.span[1] for series in metrics.values())])
        planned, best = as_step(state.get("max_steps")) or 0, as_step(state.get("best_global_step"))
        return cls(path, metrics, steps, planned, dialect, settings, best_step=best)

    def __getitem__(self, metric: Metric | str) -> Series:
        """Return the rows of a metric whose values are finite."""
        series = self.as_logged(metric)
        series = series[np.isfinite(series.values)]
        values = series.values.clip(-LARGEST_VALUE, LARGEST_VALUE)
        return series.with_values(np.where(np.abs(values) < 1 / LARGEST_VALUE, 0.0, values))

    def as_logged(self, metric: Metric | str) -> Series:
        """Return all rows of a metric, including those that are NaN or infinite."""
        spellings = metric.value if isinstance(metric, Metric) else (metric,)
        return next((self.metrics[name] for name in spellings if name in self.metrics), Series())

    @cached_property
    def tasks(self) -> dict[str, Self]:
        """A log for each task of a mixture, in which its metrics have their usual names, beside those of the run."""
        logs, shared = {}, run_metrics(self.metrics)
        for task in task_names(self.metrics):
            own = {name: replace(series, name=name) for name, series in task_metrics(self.metrics, task).items()}
            settings = replace(self.settings.tasks.get(task, self.settings), is_trial=self.settings.is_trial)
            logs[task] = replace(self, metrics=shared | own, settings=settings, task=task)
        return logs

    def name_of(self, task: str, metric: str) -> str:
        """Return the name in this log of what a task's own log calls `metric`."""
        own = metric.removeprefix("eval_")
        name = metric.removesuffix(own) + task_key(task, own)
        return name if name in self.metrics else metric

    @cached_property
    def kind(self) -> Kind:
        """The kind of training, as judged from the names of the metrics."""
        if self.tasks:
            return next(iter(self.tasks.values())).kind
        names = self.metrics
        if not PREFERENCE_METRICS.isdisjoint(names):  # first, since online DPO logs scores too
            return "preference"
        if any(name.endswith("teacher_agreement") for name in names):  # its rewards only measure
            return "distillation"
        # Beside a held-out loss with a standard error, as in SFT, held-out rewards only measure the model.
        held_out = () if "eval_loss_stderr" in names else Metric.HELD_OUT_REWARD.value
        if any(name in names for name in (*Metric.REWARD.value, *held_out, *Metric.LENGTH.value)):
            return "rl"
        return "supervised" if "loss" in names or self.held_out_losses else "unknown"

    @cached_property
    def rewards(self) -> dict[str, Series]:
        """The mean of each reward function, by the function's name."""
        names = self.metrics if self.kind == "rl" else ()  # DPO's rewards/chosen is not a function
        return {match[1] or match[2]: self[name] for name in names if (match := REWARD_FUNCTION.fullmatch(name))}

    @cached_property
    def held_out_losses(self) -> list[Series]:
        """The loss on each evaluation set. A set also logs a runtime, unlike a loss term such as eval_nll_loss."""
        names = [name for name in self.metrics if name.startswith("eval_") and name.endswith("_loss")]
        return [self[name] for name in names if name == "eval_loss" or f"{name[:-4]}runtime" in self.metrics]

    @cached_property
    def entropy(self) -> Series:
        return self[Metric.ENTROPY] or -self[Metric.NEGATIVE_ENTROPY]

    @cached_property
    def ties(self) -> Series:
        """The share of groups with equal rewards. For older logs it is 1 if all of a row's groups tied, else 0."""
        if logged := self[Metric.TIES]:
            return logged
        spread = self[Metric.REWARD_SPREAD] or self["critic/advantages/max"]  # the second is verl's
        rounding = 1e-6 * spread.values.max(initial=0)
        return Series(Metric.TIES.value[0], spread.steps, (spread.values <= rounding).astype(float))


def _series_by_metric(history: list[Mapping[str, Any]]) -> dict[str, Series]:
    columns: dict[str, dict[int, float]] = defaultdict(dict)  # a step that was run again keeps its newer value
    step = 0
    for row in history:
        logged_step = as_step(row.get("step"))
        step = step + 1 if logged_step is None else logged_step
        for name, value in row.items():
            if name != "step" and (number := value if type(value) is float else _number(value)) is not None:
                columns[name][step] = number
    metrics = {}
    for name, column in columns.items():
        steps, values = np.fromiter(column, np.int64), np.fromiter(column.values(), np.float64)
        order = steps.argsort(kind="stable")
        metrics[name] = Series(name, steps[order], values[order])
    return metrics


def _number(value: Any) -> float | None:
    """Convert a logged value to a float, or to None if it is no number. Trainers write null for NaN."""
    try:
        return math.nan if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def as_step(value: Any) -> int | None:
    """Convert a logged value to a step number, or to None if it cannot be one."""
    number = _number(value)
    return int(number) if number is not None and 0 <= number <= MAX_STEP else None
