"""Compare two models' scores on the same rows: the mean difference and its interval, with rows as the unit."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.special import stdtrit  # scipy.stats would slow the start of every command

from grouptune.core.samples import RowScores, SavedGroup
from grouptune.core.tasks import by_task
from grouptune.doctor.log import Values

CONFIDENCE = 0.95
FEWEST_CHANGED = 6  # rows. Five that all move one way are no rarer than five coins that all fall alike
ROUNDING = 1e-6  # a row whose score moves by a smaller share has not changed
MAIN_METRICS = ("reward", "rewards/accuracies", "accuracy", "loss", "loss_per_row")  # the most telling first
LOWER_IS_BETTER = ("loss", "loss_per_row")


@dataclass(frozen=True)
class PairedRow:
    """One held-out row, with the scores and any answers of the two models."""

    task: str
    index: int  # among its task's held-out rows
    place: str  # such as "test.jsonl, line 7"
    labels: Mapping[str, str]  # its value in each column by which the rows are grouped
    scores: tuple[RowScores, RowScores]
    groups: tuple[SavedGroup, ...] = ()  # of each model, if they wrote answers
    cells: Mapping[str, str] = field(default_factory=dict)  # filled in for the rows that the page shows

    def means(self, metric: str) -> tuple[float, float]:
        """Return each model's score, which is NaN if it has none."""
        first, second = (own.get(metric, (0, 0)) for own in self.scores)
        return first[0] / (first[1] or math.nan), second[0] / (second[1] or math.nan)

    def is_paired(self, metric: str) -> bool:
        return all(map(math.isfinite, self.means(metric)))

    def gain(self, metric: str) -> float:
        """Return how much better the second model scores than the first, or 0 if the two cannot be told apart."""
        first, second = self.means(metric)
        if not self.is_paired(metric) or math.isclose(first, second, rel_tol=ROUNDING):
            return 0.0
        return first - second if metric in LOWER_IS_BETTER else second - first


@dataclass(frozen=True)
class Difference:
    """The two models' means of one metric on the rows that both have a score for, and the second minus the first."""

    metric: str
    a: float
    b: float
    difference: float
    interval: tuple[float, float]  # NaN if a task has only one row
    rows: int
    higher: int  # rows on which the second model's value is
    lower: int
    only_a: int  # rows that are left out, because only this model has a score
    only_b: int

    @property
    def is_clear(self) -> bool:
        """Whether the difference is more than the choice of rows explains."""
        return self.interval[0] * self.interval[1] > 0 and self.higher + self.lower >= FEWEST_CHANGED

    @property
    def is_gain(self) -> bool:
        return (self.difference < 0) == (self.metric in LOWER_IS_BETTER)


@dataclass(frozen=True)
class Comparison:
    """The results of two models on the same held-out rows. Its properties work out the differences."""

    names: tuple[str, str]
    rows: Sequence[PairedRow]
    shares: Mapping[str, float]  # of each task in an overall score
    notes: Sequence[str]  # on whatever makes the two sides unlike

    @cached_property
    def overall(self) -> list[Difference]:
        """The difference in each metric that all tasks have, the main one first."""
        shared = set.intersection(*(set(_metrics(rows)) for rows in self._by_task.values()))
        return [own for own in self._differences(self.rows) if own.metric in shared]

    @cached_property
    def tasks(self) -> dict[str, list[Difference]]:
        """The differences within each task of a mixture."""
        return {task: self._differences(rows) for task, rows in self._by_task.items() if task}

    @cached_property
    def columns(self) -> dict[str, dict[str, list[Difference]]]:
        """The differences among the rows that share a value, by column and value. Common values come first."""
        columns = {}
        for column in self.rows[0].labels:
            groups = sorted(by_task((row.labels[column], row) for row in self.rows).items(), key=_commonest_first)
            columns[column] = {value: self._differences(rows) for value, rows in groups}
        return columns

    def most_changed(self, most: int) -> tuple[list[PairedRow], list[PairedRow]]:
        """Return the rows that gained most in the main metric, and those that lost most."""
        metric = self.overall[0].metric
        # A loss breaks the many ties in an accuracy.
        ranked = sorted(self.rows, key=lambda row: (-abs(row.gain(metric)), -abs(row.gain("loss"))))
        gains, losses = ([row for row in ranked if sign * row.gain(metric) > 0][:most] for sign in (1, -1))
        return gains, losses

    @cached_property
    def _by_task(self) -> dict[str, list[PairedRow]]:
        return by_task((row.task, row) for row in self.rows)

    def _differences(self, rows: Sequence[PairedRow]) -> list[Difference]:
        # A row stands for its part of its task's share, also in a subset of the rows.
        weights = {task: self.shares[task] / len(own) for task, own in self._by_task.items()}
        return [_difference(metric, rows, weights) for metric in _metrics(rows)]


def _commonest_first(group: tuple[str, list[PairedRow]]) -> tuple[int, str]:
    return -len(group[1]), group[0]


def _metrics(rows: Sequence[PairedRow]) -> list[str]:
    """Return the metrics for which both models have a score on some row, the main one first."""
    names = dict.fromkeys(name for row in rows for name in row.scores[0] if row.is_paired(name))
    main = [name for name in MAIN_METRICS if name in names][:1]
    return [*main, *(name for name in names if name not in main)]


def _difference(metric: str, rows: Sequence[PairedRow], weights: Mapping[str, float]) -> Difference:
    """Compute a paired t interval. Each task is a stratum, and Satterthwaite's rule gives the degrees of freedom."""
    tasks = by_task((row.task, row) for row in rows if row.is_paired(metric))
    sizes = np.array([len(own) for own in tasks.values()])
    shares = sizes * [weights[task] for task in tasks]
    shares /= shares.sum()
    sides = [[_row_values([row.scores[side][metric] for row in own]) for side in (0, 1)] for own in tasks.values()]
    a, b = (shares @ np.array([[values.mean() for values in pair] for pair in sides])).tolist()
    reach = math.nan
    if sizes.min() > 1:
        variances = shares**2 * [np.var(second - first, ddof=1) for first, second in sides] / sizes
        freedom = variances.sum() ** 2 / (variances**2 / (sizes - 1)).sum() if (variances**2).any() else 1
        reach = float(stdtrit(freedom, (1 + CONFIDENCE) / 2) * math.sqrt(variances.sum()))
    higher = Counter(row.means(metric)[1] > row.means(metric)[0] for row in rows if row.gain(metric))
    scored = Counter(tuple(map(math.isfinite, row.means(metric))) for row in rows)
    counts = higher[True], higher[False], scored[True, False], scored[False, True]
    return Difference(metric, a, b, b - a, (b - a - reach, b - a + reach), int(sizes.sum()), *counts)


def _row_values(scores: Sequence[tuple[float, float]]) -> Values:
    """Return a value for each row, such that their mean and its variance are those of the mean over all terms.

    This is the delta method for a ratio. Where all rows have equally many terms, the values are the rows' own means.
    """
    sums, counts = np.array(scores, float).T
    mean = sums.sum() / counts.sum()
    return mean + (sums - mean * counts) / counts.mean()
