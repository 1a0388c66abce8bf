"""Names the rows and the metrics of a run's tasks. A recipe without [[tasks]] has one task, whose name is empty."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from grouptune.core.errors import InputError, TrainingError
from grouptune.core.state import Metrics

SOLE_TASK = ""
TASK_KEY = re.compile(r"(?P<held_out>eval_|)tasks/(?P<task>[\w-]+)/(?P<metric>.+)", re.DOTALL)

# The metrics that a mixture also logs as a mean over its tasks.
AVERAGED = (
    "reward",
    "loss",
    "entropy",
    "frac_reward_zero_std",
    "completions/mean_length",
    "completions/clipped_ratio",
    "mean_token_accuracy",
    "accuracy",
    "rewards/accuracies",
    "rewards/margins",
)

T = TypeVar("T")


class TaskRow(NamedTuple):
    """Identifies a row by the name of its task and its index among that task's rows."""

    task: str
    row: int


def by_task(items: Iterable[tuple[str, T]]) -> dict[str, list[T]]:
    """Collect the values of (task, value) pairs into a list for each task, keeping their order."""
    lists: dict[str, list[T]] = {}
    for task, item in items:
        lists.setdefault(task, []).append(item)
    return lists


@contextmanager
def naming_task(task: str) -> Iterator[None]:
    """Put a task's name, if it has one, before the message of an InputError or a TrainingError from this block."""
    try:
        yield
    except (InputError, TrainingError) as error:
        if task:
            error.args = (f"task {task!r}: {error}",)
        raise


def task_key(task: str, metric: str) -> str:
    """Return the name under which a task's metric is logged, such as "tasks/maths/reward"."""
    return f"tasks/{task}/{metric}" if task else metric


def task_setting(task: str, key: str) -> str:
    """Return the dotted key of a task's setting, such as "tasks.maths.data.train"."""
    return f"tasks.{task}.{key}" if task else key


def task_file(task: str, name: str) -> str:
    """Return the name of a task's own file in a run's folder, such as "tied_rows.maths.json" for "tied_rows.json"."""
    return name.replace(".", f".{task}.", 1) if task else name


def task_metrics(row: Mapping[str, T], task: str) -> dict[str, T]:
    """Return a task's own metrics from a row of the log, under the names that they have outside a mixture."""
    prefix = task_key(task, "")
    return {key.replace(prefix, "", 1): row[key] for key in row if key.startswith((prefix, f"eval_{prefix}"))}


def run_metrics(row: Mapping[str, T]) -> dict[str, T]:
    """Return the metrics of a row that are about the whole run, such as the gradient's norm, and no task has too."""
    matches = {key: TASK_KEY.fullmatch(key) for key in row}
    of_tasks = {match["held_out"] + match["metric"] for match in matches.values() if match}
    return {key: value for key, value in row.items() if not matches[key] and key not in of_tasks}


def task_names(keys: Iterable[str]) -> list[str]:
    """Return the names of the tasks that have metrics among these keys of a log."""
    return list(dict.fromkeys(match["task"] for key in keys if (match := TASK_KEY.fullmatch(key))))


def mixed_metrics(metrics: Mapping[str, Metrics], weights: Mapping[str, float]) -> Metrics:
    """Put each task's metrics under its name, and add the weighted means over the tasks of those in AVERAGED."""
    means: Metrics = {}
    for name in AVERAGED if SOLE_TASK not in metrics else ():
        if tasks := [task for task, own in metrics.items() if not math.isnan(own.get(name, math.nan))]:
            shares = {task: weights[task] / sum(weights[each] for each in tasks) for task in tasks}
            means[name] = math.fsum(share * metrics[task][name] for task, share in shares.items())
            if all((error := f"{name}_stderr") in metrics[task] for task in tasks):
                means[error] = math.hypot(*(share * metrics[task][error] for task, share in shares.items()))
    return means | {task_key(task, name): value for task, own in metrics.items() for name, value in own.items()}
