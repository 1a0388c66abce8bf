"""The base of methods whose answers come from the data. It checks every row at the start, and reads a step's rows."""

import logging
import math
from abc import abstractmethod
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Generic, TypeVar

from grouptune.core.episodes import Episode
from grouptune.core.errors import InputError, RowError
from grouptune.core.state import TrainerState
from grouptune.core.tasks import TaskRow, naming_task
from grouptune.data.layouts.supervised import AnswerExamples
from grouptune.engine.engine import TokenEngine
from grouptune.engine.stopwatch import Stopwatch
from grouptune.methods.protocol import Batch, Method, Setup, TaskSetup
from grouptune.rollouts.groups import Rollout

log = logging.getLogger(__name__)

A = TypeVar("A", bound=AnswerExamples)
R = TypeVar("R")  # a row as it has been read


class GivenAnswers(Method[A], Generic[A, R]):
    """The base class of methods that train on answers from the data. A subclass defines `_read` and `_batch`."""

    batch_stage = "data"  # the stage under which `_batch` is timed

    def __init__(self, setup: Setup[A]) -> None:
        super().__init__(setup)
        self._lengths: dict[str, Sequence[int]] = {}  # by task, of the rows in `rows`
        self._held_out_rows: dict[str, Sequence[int]] = {}
        self.longest_episode = 0
        for name, task in setup.tasks.items():
            with naming_task(name):
                self.rows[name], self._lengths[name] = self._usable_rows(task.train, task.max_length)
                self._held_out_rows[name], held_out_lengths = self._usable_rows(task.held_out, task.max_length)
            self.longest_episode = max(chain([self.longest_episode], self._lengths[name], held_out_lengths))

    @abstractmethod
    def _read(self, examples: A, row: int, max_length: int | None) -> R | None:
        """Read a row, or return None if it has nothing to train on within `max_length` tokens."""

    @abstractmethod
    def _batch(self, engine: TokenEngine, rows: Sequence[R]) -> Batch:
        """Build the training batch for these rows, with anything that its loss needs, such as reference log-probs."""

    def _uncut(self, examples: A, row: int, max_length: int | None) -> Sequence[Episode]:
        """Return a row's episodes before any cut at the length limit."""
        return examples.episodes(row)

    def collect(
        self, engine: TokenEngine, draws: Iterator[Sequence[TaskRow]], state: TrainerState, watch: Stopwatch
    ) -> Sequence[Batch]:
        with watch.stage("data"):
            rows = [(row.task, read) for row in next(draws) if (read := self._training_row(row))]
        if not rows:  # generated rows are not all checked beforehand
            step = state.global_step + 1
            raise RowError(f"step {step} has nothing to train on within {self.setup.max_length} tokens")
        with watch.stage(self.batch_stage):
            batch = self._batch(engine, [read for _, read in rows])
        return [replace(batch, tasks=[rows[row][0] for row in batch.row_ids or batch.group_ids])]

    def _training_row(self, row: TaskRow) -> R | None:
        task = self.setup.tasks[row.task]
        assert task.train is not None
        return self._read(task.train, row.row, task.max_length)

    def _held_out_batch(
        self, engine: TokenEngine, task: TaskSetup[A], rows: Sequence[int], rollout: Rollout | None
    ) -> Batch | None:
        assert task.held_out is not None
        usable = [read for row in rows if (read := self._read(task.held_out, row, task.max_length))]
        return self._batch(engine, usable) if usable else None

    def _rows_with_loss(self, task: TaskSetup[A], rows: Sequence[int]) -> Sequence[int]:
        usable = self._held_out_rows[task.name]
        return usable[bisect_left(usable, rows[0]) : bisect_right(usable, rows[-1])]

    def _usable_rows(self, examples: A | None, most: int | None) -> tuple["array[int]", "array[int]"]:
        """Return the rows that have something to train on, and their lengths. Warn of dropped and cut ones."""
        rows, lengths, dropped, alike = (array("q") for _ in range(4))  # a list takes five times the memory
        if not examples:
            return rows, lengths
        table, limit, cut = examples.table, most or math.inf, 0
        for row in table.indices():
            episodes = self._uncut(examples, row, most)
            longest = max((len(episode.tokens) for episode in episodes), default=0)
            if not (episodes := examples.episodes(row, most) if longest > limit else episodes):
                dropped.append(row)
                continue
            cut += longest > limit
            rows.append(row)
            lengths.append(int(min(longest, limit)))
            if len(episodes) > 1 and len({(item.tokens, item.loss_positions) for item in episodes}) < len(episodes):
                alike.append(row)
        within = f"to train on within {most} tokens (data.max_length, or the model's context)"
        if len(dropped) == len(table):
            raise InputError(f"{table.name}: no row has anything {within}")
        if dropped:
            log.warning(f"Dropped {len(dropped)} rows with nothing {within}, the first at {table.place(dropped[0])}.")
        if cut:
            log.warning(f"{table.name}: {cut} of {len(table)} rows are cut at {most} tokens.")
        if alike:
            log.warning(f"{len(alike)} rows rank two equal answers, the first at {table.place(alike[0])}.")
        return rows, lengths
