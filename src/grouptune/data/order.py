"""Decide which rows each step trains on, from the seed and the step alone, so that resuming needs no state."""

import math
from array import array
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import islice, pairwise

import numpy as np
from numpy.typing import NDArray

from grouptune.core.tasks import TaskRow

SPARE_ROWS = 50_000_000, 100_000_000  # the index range of an endless table's spare rows, which no step reaches


class EndlessOrder:
    """Gives each step the next rows of a table without end. Each row is taken once, and the run is one epoch."""

    def __init__(self, per_step: int, steps: int, seed: int) -> None:
        self._per_step, self.steps_per_epoch, self._seed = per_step, steps, seed

    def rows(self, step: int) -> list[int]:
        """Return the indices of the rows that a step trains on. The first step is 1."""
        return list(range((step - 1) * self._per_step, step * self._per_step))

    def draws(self, step: int) -> Iterator[list[int]]:
        """Yield a step's rows, and then any number of batches of random spare rows, without affecting later steps."""
        yield self.rows(step)
        rng = np.random.default_rng([self._seed, step])
        while True:
            yield rng.integers(*SPARE_ROWS, size=self._per_step).tolist()

    def row(self, draw: int) -> int:
        """Return the index of the row that is drawn after `draw` others."""
        return draw


class RowOrder:
    """Gives each step its rows from a finite table. An epoch has as many draws as rows; its last step may be short.

    With `classes`, indexed by row, the classes are drawn in rotation: rare ones repeat within an epoch, and common ones
    continue in the next.
    """

    def __init__(
        self,
        rows: Sequence[int],
        per_step: int,
        seed: int,
        shuffle: bool = True,
        classes: Sequence[str] | None = None,
        drop_last: bool = False,
    ) -> None:
        self._size, self._per_step, self._seed, self._shuffle = len(rows), per_step, seed, shuffle
        self.steps_per_epoch = len(rows) // per_step if drop_last else math.ceil(len(rows) / per_step)
        members: dict[str, array[int]] = {}
        for row in rows:
            members.setdefault(classes[row] if classes else "", array("q")).append(row)
        self._members = [np.array(group) for group in members.values()]
        self._current: dict[int, tuple[int, NDArray[np.int64]]] = {}  # class -> (lap, its rows in that lap)

    def rows(self, step: int) -> list[int]:
        """Return the indices of the rows that a step trains on. The first step is 1."""
        epoch, place = divmod(step - 1, self.steps_per_epoch)
        first = epoch * self._size + place * self._per_step
        return [self.row(draw) for draw in range(first, min(first + self._per_step, (epoch + 1) * self._size))]

    def draws(self, step: int) -> Iterator[list[int]]:
        """Yield a step's rows, and then any number of batches of random spare rows, without affecting later steps."""
        yield self.rows(step)
        rng = np.random.default_rng([self._seed, step])
        while True:
            classes = rng.integers(len(self._members), size=self._per_step)
            yield [int(rng.choice(self._members[which])) for which in classes]

    def row(self, draw: int) -> int:
        """Return the index of the row that is drawn after `draw` others."""
        turn, which = divmod(draw, len(self._members))
        members = self._members[which]
        lap, place = divmod(turn, len(members))
        if not self._shuffle:
            return int(members[place])
        if which not in self._current or self._current[which][0] != lap:
            self._current[which] = lap, np.random.default_rng([self._seed, which, lap]).permutation(members)
        return int(self._current[which][1][place])


class TaskOrder:
    """Gives each step its rows from a run's one task, in that task's own order."""

    def __init__(self, orders: Mapping[str, RowOrder | EndlessOrder], steps_per_epoch: int) -> None:
        self._orders, self.steps_per_epoch = orders, steps_per_epoch

    def rows(self, step: int) -> list[TaskRow]:
        """Return the rows that a step trains on. The first step is 1."""
        return [TaskRow(task, row) for task, order in self._orders.items() for row in order.rows(step)]

    def draws(self, step: int) -> Iterator[list[TaskRow]]:
        """Yield a step's rows, and then any number of batches that hold a step's worth of spare rows for each task."""
        yield self.rows(step)
        spares = {task: islice(order.draws(step), 1, None) for task, order in self._orders.items()}
        while True:
            yield [TaskRow(task, row) for task, batches in spares.items() for row in next(batches)]


class MixedOrder(TaskOrder):
    """Deals the rows of every step out to several tasks, in proportion to their weights.

    Each task goes through its own order, and starts it again when it runs out. However many rows have been dealt,
    a task's count differs from its share by fewer rows than there are tasks.
    """

    def __init__(
        self,
        orders: Mapping[str, RowOrder | EndlessOrder],
        weights: Mapping[str, float],
        per_step: int,
        steps_per_epoch: int,
        seed: int,
    ) -> None:
        super().__init__(orders, steps_per_epoch)
        self._per_step = per_step
        # Each task takes an evenly spaced part of the rows that the lighter ones leave, from a random offset.
        tasks = sorted(weights, key=weights.__getitem__)
        exact = [Fraction(weights[task]) for task in tasks]
        offsets = np.random.default_rng(seed).random(len(tasks)).tolist()
        self._parts = {task: (exact[n] / sum(exact[n:]), Fraction(offsets[n])) for n, task in enumerate(tasks)}

    def rows(self, step: int) -> list[TaskRow]:
        counts = map(self._counts, range((step - 1) * self._per_step, step * self._per_step + 1))
        return [
            TaskRow(task, self._orders[task].row(before[task]))
            for before, after in pairwise(counts)
            for task in before
            if after[task] > before[task]
        ]

    def _counts(self, rows: int) -> dict[str, int]:
        """Return how many of the run's first `rows` rows each task gets."""
        counts = {}
        for task, (part, offset) in self._parts.items():
            counts[task] = math.floor(rows * part + offset)
            rows -= counts[task]
        return counts
