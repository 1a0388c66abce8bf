"""What the methods on judged answers share: their rows, their steps and their evaluation."""

import logging
import math
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, groupby
from typing import Any, NoReturn

import torch
from torch import Tensor

from grouptune.core.episodes import Episode
from grouptune.core.errors import InputError, RowError
from grouptune.core.state import Metrics, TrainerState
from grouptune.data.layouts.preferences import Judged, JudgedExamples
from grouptune.engine.scoring.scorers import TokenScores
from grouptune.methods.preference.lengths import length_metrics
from grouptune.methods.protocol import (
    IMAGE_ROWS_AT_ONCE,
    Batch,
    Engine,
    Evaluation,
    MicroBatch,
    Ranks,
    Record,
    Stopwatch,
)
from grouptune.recipe.settings import Recipe

log = logging.getLogger(__name__)

EVAL_ROWS_AT_ONCE = 256


@dataclass(frozen=True, kw_only=True)
class JudgedBatch(Batch):
    """Every row counts the same. The "loss" of its record has one value for each row."""

    uses_dropout = False  # it would set the policy apart from the reference, and one answer from the other
    asks_for_reference = False

    def whole(self, engine: Engine) -> MicroBatch:
        """The whole batch as one part, scored without gradients."""
        scores = TokenScores.joined(engine.read_each(self.read, self.episodes, self.group_ids))
        return MicroBatch(range(len(self.episodes)), scores, None, is_on_policy=False)

    def update_metrics(self, record: Record) -> Metrics:
        """A record's other values are under the names of the metrics that are their means, except "length_pairs"."""
        means = {name: own for name, own in record.items() if name not in ("loss", "length_pairs") and len(own)}
        metrics = {name: own.double().mean().item() for name, own in means.items()}
        return metrics | (length_metrics(record["length_pairs"]) if len(record.get("length_pairs", ())) else {})


@dataclass(frozen=True)
class Pairs:
    """Every better answer with every worse one of the same row, within a micro-batch."""

    chosen: Tensor  # [pairs]: places among the micro-batch's episodes
    rejected: Tensor
    row: Tensor  # [pairs]: counts from 0
    best: Tensor  # [rows]: the place of each row's first answer

    @classmethod
    def of(cls, batch: Batch, part: MicroBatch) -> "Pairs":
        rows = [list(row) for _, row in groupby(range(len(part.members)), lambda n: batch.group_ids[part.members[n]])]
        pairs = [(*pair, number) for number, row in enumerate(rows) for pair in combinations(row, 2)]
        chosen, rejected, row = torch.tensor(pairs).T
        return cls(chosen, rejected, row, torch.tensor([row[0] for row in rows]))

    def row_means(self, values: Tensor) -> Tensor:
        """[pairs] -> [rows]."""
        return values.new_zeros(len(self.best)).index_add(0, self.row, values) / self.row.bincount()


class JudgedMethod(ABC):
    vocabulary: int | None = None  # as in SFT, the whole head
    updates = 1
    uses_sampler = False
    accuracy: str | None = None  # the metric that is the share of pairs in the right order

    def __init__(
        self,
        recipe: Recipe,
        context_length: int | None,
        train: JudgedExamples | None,
        held_out: JudgedExamples | None,
        workers: Ranks,
    ) -> None:
        self._settings, self._diagnostics = recipe.preference, recipe.run.diagnostics
        self._train, self._held_out, self._workers = train, held_out, workers
        self._max_length = min(filter(None, (recipe.data.max_length, context_length)), default=None)
        self.uses_reference = self._settings.reference is None
        self.longest_episode = 0
        self.rows = self._usable_rows(train) if train else ()
        self._held_out_rows = self._usable_rows(held_out) if held_out else ()

    @abstractmethod
    def _batch(self, engine: Engine, rows: Sequence[Judged]) -> JudgedBatch:
        """The batch of these rows, with all that its loss needs of the reference and of the other rows."""

    def collect(
        self, engine: Engine, draws: Iterator[Sequence[int]], state: TrainerState, watch: Stopwatch
    ) -> Sequence[Batch]:
        assert self._train is not None
        with watch.stage("data"):
            rows = [self._train.judged(row, self._max_length) for row in next(draws)]
        if not (rows := [row for row in rows if row.episodes]):  # generated rows are not all checked beforehand
            raise RowError(f"no row of step {state.global_step + 1} has its answers within {self._max_length} tokens")
        with watch.stage("reference"):
            return [self._batch(engine, rows)]

    def restore(self, episodes: Sequence[Episode], saved: Mapping[str, Any]) -> NoReturn:
        raise AssertionError("a batch serves one update, so no checkpoint holds one")

    def late_in_training(self) -> None:
        return None

    @torch.no_grad()
    def evaluate(self, engine: Engine, state: TrainerState, most: int | None = None) -> Evaluation:
        assert self._held_out is not None
        held_out, records = self._held_out_rows[:most], []
        at_once = IMAGE_ROWS_AT_ONCE * self._workers.count if self._held_out.has_images else EVAL_ROWS_AT_ONCE
        for start in range(0, len(held_out), at_once):
            rows = [self._held_out.judged(row, self._max_length) for row in held_out[start : start + at_once]]
            batch = self._batch(engine, rows)
            record = batch.loss(batch.whole(engine))
            records.append(record | {"loss": record["loss"] * len(rows)})
        record = {name: torch.cat([own[name] for own in records]) for name in records[0]}
        metrics = {"loss": record["loss"].double().mean().item()} | batch.update_metrics(record)
        for name in filter(None, ("loss", self.accuracy)):
            spread = record[name].double().std().item() if len(held_out) > 1 else math.nan
            metrics[f"{name}_stderr"] = spread / math.sqrt(len(held_out))
        return Evaluation(metrics, len(held_out))

    def _fields(self, rows: Sequence[Judged]) -> dict[str, Any]:
        """The fields that every `JudgedBatch` has."""
        episodes = [episode for row in rows for episode in row.episodes]
        return {
            "episodes": episodes,
            "weights": torch.full([len(episodes)], 1 / len(rows), dtype=torch.float64),
            "group_ids": [number for number, row in enumerate(rows) for _ in row.episodes],
            "diagnostics": self._diagnostics,
        }

    def _usable_rows(self, examples: JudgedExamples) -> Sequence[int]:
        """Check every row, and return those that the length limit leaves."""
        table, limit = examples.table, self._max_length or math.inf
        usable, dropped, cut, alike = array("q"), array("q"), 0, array("q")
        for row in table.indices():
            episodes = examples.episodes(row)
            if is_long := any(len(episode.tokens) > limit for episode in episodes):
                episodes = examples.episodes(row, self._max_length)
            (usable if episodes else dropped).append(row)
            cut += is_long and bool(episodes)
            alike.extend([row] * (len({episode.tokens for episode in episodes}) < len(episodes)))
            self.longest_episode = max([self.longest_episode, *(len(episode.tokens) for episode in episodes)])
        within = f"within {self._max_length} tokens (data.max_length, or the model's context)"
        if not usable:
            raise InputError(f"{table.name}: no row's answers can be scored {within}")
        if dropped:
            first = table.place(dropped[0])
            log.warning(f"Dropped {len(dropped)} rows whose answers cannot be scored {within}, the first at {first}.")
        if cut:
            log.warning(f"{table.name}: {cut} of {len(table)} rows are cut at {self._max_length} tokens.")
        if alike:
            log.warning(f"{len(alike)} rows rank two equal answers, the first at {table.place(alike[0])}.")
        return usable
