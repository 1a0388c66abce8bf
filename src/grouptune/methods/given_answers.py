"""The base of methods whose answers come from the data. It checks every row at the start, and reads a step's rows."""

import logging
import math
from abc import abstractmethod
from array import array
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

from grouptune.core.episodes import Episode
from grouptune.core.errors import InputError, RowError
from grouptune.core.state import TrainerState
from grouptune.data.layouts.supervised import AnswerExamples
from grouptune.engine.engine import TokenEngine
from grouptune.engine.stopwatch import Stopwatch
from grouptune.methods.protocol import Batch, Method, Setup
from grouptune.rollouts.groups import Rollout

log = logging.getLogger(__name__)

A = TypeVar("A", bound=AnswerExamples)
R = TypeVar("R")  # a row as it has been read


class GivenAnswers(Method[A], Generic[A, R]):
    """The base class of methods that train on answers from the data. A subclass defines `_read` and `_batch`."""

    batch_stage = "data"  # the stage under which `_batch` is timed

    def __init__(self, setup: Setup[A]) -> None:
        super().__init__(setup)
        self.rows, self._lengths = self._usable_rows(setup.train)
        self._held_out_rows, held_out_lengths = self._usable_rows(setup.held_out)
        self.longest_episode = max(self._lengths + held_out_lengths, default=0)

    @abstractmethod
    def _read(self, examples: A, rows: Sequence[int]) -> Sequence[R]:
        """Read the rows, leaving out those that have nothing to train on within the length limit."""

    @abstractmethod
    def _batch(self, engine: TokenEngine, rows: Sequence[R]) -> Batch:
        """Build the training batch for these rows, with anything that its loss needs, such as reference log-probs."""

    def _uncut(self, examples: A, row: int) -> Sequence[Episode]:
        """Return a row's episodes before any cut at the length limit."""
        return examples.episodes(row)

    def collect(
        self, engine: TokenEngine, draws: Iterator[Sequence[int]], state: TrainerState, watch: Stopwatch
    ) -> Sequence[Batch]:
        assert self.setup.train is not None
        with watch.stage("data"):
            rows = self._read(self.setup.train, next(draws))
        if not rows:  # generated rows are not all checked beforehand
            step = state.global_step + 1
            raise RowError(f"step {step} has nothing to train on within {self.setup.max_length} tokens")
        with watch.stage(self.batch_stage):
            return [self._batch(engine, rows)]

    def _held_out_batch(self, engine: TokenEngine, rows: Sequence[int], rollout: Rollout | None) -> Batch | None:
        assert self.setup.held_out is not None
        return self._batch(engine, read) if (read := self._read(self.setup.held_out, rows)) else None

    def _usable_rows(self, examples: A | None) -> tuple["array[int]", "array[int]"]:
        """Return the rows that have something to train on, and their lengths. Warn of dropped and cut ones."""
        rows, lengths, dropped, alike = (array("q") for _ in range(4))  # a list takes five times the memory
        if not examples:
            return rows, lengths
        table, most, limit, cut = examples.table, self.setup.max_length, self.setup.max_length or math.inf, 0
        for row in table.indices():
            episodes = self._uncut(examples, row)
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
