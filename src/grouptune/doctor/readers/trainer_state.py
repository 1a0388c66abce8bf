"""Any trainer's `trainer_state.json` -> a series for each metric."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, Self

import numpy as np

from grouptune.core.errors import InputError, first_line, json_fault
from grouptune.core.state import STATE_FILE
from grouptune.doctor.readers import names
from grouptune.doctor.readers.names import Kind, Metric
from grouptune.doctor.readers.recipe_facts import read_recipe_facts
from grouptune.doctor.readers.series import Series
from grouptune.runs.record import is_run

Dialect = Literal["recipe", "trl"]

MAX_BYTES = 512 * 2**20  # 100,000 rows of GRPO take 100 to 200 MB
MAX_STEP = 2**53
LARGEST_VALUE = 1e100  # values are kept between this and its inverse, so that squares and ratios stay finite
NO_SETTINGS: Mapping[str, Any] = MappingProxyType({})


@dataclass(frozen=True, eq=False)
class RunLog:
    path: str
    metrics: Mapping[str, Series]  # by the trainer's own names; null is NaN
    steps: int
    planned_steps: int = 0
    dialect: Dialect = "trl"  # whose option names the advice uses
    settings: Mapping[str, Any] = field(default_factory=dict)  # max_tokens, beta and reward_weights, where known
    folder: Path | None = None  # the run folder, if there is one
    best_step: int | None = None  # of the best evaluation, if the trainer was asked to look for it

    @classmethod
    def from_state(
        cls,
        state: Mapping[str, Any],
        path: str,
        dialect: Dialect | None = None,
        settings: Mapping[str, Any] = NO_SETTINGS,
    ) -> Self:
        history = state.get("log_history")
        if not isinstance(history, list) or not all(isinstance(row, Mapping) for row in history):
            raise InputError(f"{path} is JSON, but not a trainer state: it has no log_history that lists rows")
        metrics = _series_by_metric(history)
        steps = max([_step(state.get("global_step")) or 0, *(series.span[1] for series in metrics.values())])
        planned, best = _step(state.get("max_steps")) or 0, _step(state.get("best_global_step"))
        return cls(path, metrics, steps, planned, dialect or "trl", settings, best_step=best)

    @cached_property
    def kind(self) -> Kind:
        return names.kind_of(self.metrics)

    def __getitem__(self, metric: Metric | str) -> Series:
        """The finite values of a metric."""
        series = self.as_logged(metric)
        series = series[np.isfinite(series.values)]
        values = series.values.clip(-LARGEST_VALUE, LARGEST_VALUE)
        return series.with_values(np.where(np.abs(values) < 1 / LARGEST_VALUE, 0.0, values))

    def as_logged(self, metric: Metric | str) -> Series:
        spellings = metric.value if isinstance(metric, Metric) else (metric,)
        return next((self.metrics[name] for name in spellings if name in self.metrics), Series())

    @cached_property
    def rewards(self) -> dict[str, Series]:
        """The mean of each reward function."""
        return {name: self[metric] for name, metric in names.reward_functions(self.metrics).items()}

    @cached_property
    def held_out_losses(self) -> list[Series]:
        return [self[name] for name in names.held_out_losses(self.metrics)]

    @cached_property
    def entropy(self) -> Series:
        negative = self[Metric.NEGATIVE_ENTROPY]
        return self[Metric.ENTROPY] or negative.with_values(-negative.values)

    @cached_property
    def ties(self) -> Series:
        """The share of groups with equal rewards. For older logs it is 1 if all of a row's groups tied, else 0."""
        if logged := self[Metric.TIES]:
            return logged
        spread = self[Metric.REWARD_SPREAD]
        rounding = 1e-6 * spread.values.max(initial=0)
        return Series(Metric.TIES.value[0], spread.steps, (spread.values <= rounding).astype(float))


def read_log(path: str | Path) -> RunLog:
    """Read the log at `path`, which is a trainer_state.json, a checkpoint or a run folder."""
    try:
        file = _state_file(Path(path))
        state = _parse(file)
        folder = _run_folder(file)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    log = RunLog.from_state(state if isinstance(state, dict) else {}, str(path))
    if folder and (facts := read_recipe_facts(folder)) is not None:
        log = replace(log, dialect="recipe", settings=facts)
    return replace(log, folder=folder)


def _state_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    if (path / STATE_FILE).exists():
        return path / STATE_FILE
    # The transformers Trainer leaves its state in the checkpoints only.
    by_step = {
        int(match[1]): file
        for file in path.glob(f"checkpoint-*/{STATE_FILE}")
        if (match := re.fullmatch(r"checkpoint-(\d+)", file.parent.name))
    }
    if not by_step:
        raise InputError(f"{path} holds no {STATE_FILE}, and no checkpoint-N folder with one")
    return by_step[max(by_step)]


def _run_folder(file: Path) -> Path | None:
    if file.name != STATE_FILE:
        return None
    folder = file.absolute().parent
    is_model = folder.name == "final" or folder.name.startswith("checkpoint-")
    return folder.parent if is_model and not is_run(folder) else folder


def _parse(file: Path) -> Any:
    if (size := file.stat().st_size) > MAX_BYTES:
        raise InputError(f"{file} is too large: {size / 2**20:,.0f} MiB, and the limit is {MAX_BYTES // 2**20} MiB")
    if not file.is_file():
        raise InputError(f"{file} is not a regular file")
    content = file.read_bytes()
    if content.startswith(b"version https://git-lfs"):
        raise InputError(f"{file} is a Git LFS pointer, not the log itself. Fetch the log with `git lfs pull`.")
    try:
        return json.loads(content)
    except RecursionError:
        raise InputError(f"{file} is nested too deeply to be a trainer state") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{file} {_describe_json_error(error)}") from None
    except ValueError as error:
        raise InputError(f"{file} is not JSON text: {first_line(error)}") from None


def _describe_json_error(error: json.JSONDecodeError) -> str:
    if not error.doc.strip():
        return "is empty"
    # The parser points at the start of the last token, which the cut may have split.
    at_the_end = re.fullmatch(r"[\w.+-]*\s*", error.doc[error.pos :]) or error.msg.startswith("Unterminated string")
    if at_the_end and error.doc.lstrip().startswith(("{", "[")) and error.msg != "Extra data":
        return f"is cut short: it ends in the middle of the JSON, at line {error.lineno}"
    return f"is not valid JSON: {json_fault(error)} at line {error.lineno}, column {error.colno}"


def _series_by_metric(history: list[Mapping[str, Any]]) -> dict[str, Series]:
    columns: dict[str, dict[int, float]] = defaultdict(dict)  # a step that was run again keeps its newer value
    step = 0
    for row in history:
        logged_step = _step(row.get("step"))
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
    """A logged value as a float. Null, which stands for a non-finite value, gives NaN, and a non-number None."""
    try:
        return math.nan if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _step(value: Any) -> int | None:
    number = _number(value)
    return int(number) if number is not None and 0 <= number <= MAX_STEP else None
