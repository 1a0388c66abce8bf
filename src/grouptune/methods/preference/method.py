"""What DPO, KTO and reward modelling share: reading judged answers, and pairing the better with the worse."""

import logging
from abc import abstractmethod
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, groupby
from typing import Any

import torch
from torch import Tensor

from grouptune.core.errors import RowError
from grouptune.core.state import Metrics, TrainerState
from grouptune.data.layouts.preferences import Judged, JudgedExamples
from grouptune.engine.engine import TokenEngine
from grouptune.engine.scoring.batch import MicroBatch, Record
from grouptune.engine.stopwatch import Stopwatch
from grouptune.methods.protocol import EVAL_ROWS_AT_ONCE, Batch, Method, Setup
from grouptune.methods.usable_rows import usable_rows
from grouptune.rollouts.groups import Rollout

log = logging.getLogger(__name__)

MIN_EXTRA_TOKENS, MIN_EXTRA_SHARE = 3, 0.1  # by which an answer must exceed the other to count as the longer


@dataclass(frozen=True, kw_only=True)
class JudgedBatch(Batch):
    """The judged answers of some rows. Every row counts the same, and has one term in the loss.

    Whatever else `loss` records is logged as its mean, under the same name. "length_pairs" gives the length metrics.
    """

    uses_dropout = False  # it would set the policy apart from the reference, and one answer from the other
    asks_for_reference = False

    def update_metrics(self, record: Record) -> Metrics:
        means = {name: own for name, own in record.items() if name not in ("loss", "length_pairs") and len(own)}
        metrics = {name: own.double().mean().item() for name, own in means.items()}
        return metrics | (_length_metrics(record["length_pairs"]) if len(record.get("length_pairs", ())) else {})


@dataclass(frozen=True)
class Pairs:
    """The pairs in a micro-batch: every answer with every worse answer of the same row."""

    chosen: Tensor  # [pairs]: places among the micro-batch's episodes
    rejected: Tensor
    row: Tensor  # [pairs]: counts from 0
    best: Tensor  # [rows]: the place of each row's first answer

    @classmethod
    def of(cls, batch: Batch, part: MicroBatch) -> "Pairs":
        """Find the pairs of a micro-batch, whose rows each list their answers from best to worst."""
        rows = [list(row) for _, row in groupby(range(len(part.members)), lambda n: batch.group_ids[part.members[n]])]
        pairs = [(*pair, number) for number, row in enumerate(rows) for pair in combinations(row, 2)]
        chosen, rejected, row = torch.tensor(pairs).T
        return cls(chosen, rejected, row, torch.tensor([row[0] for row in rows]))

    def row_means(self, values: Tensor) -> Tensor:
        """Average one value for each pair into one value for each row."""
        return values.new_zeros(len(self.best)).index_add(0, self.row, values) / self.row.bincount()


class JudgedMethod(Method[JudgedExamples]):
    """The base of methods that learn from ranked or labelled answers. A subclass gives only `_batch`."""

    def __init__(self, setup: Setup[JudgedExamples]) -> None:
        super().__init__(setup)
        self.rows = self._usable_rows(setup.train) if setup.train else ()
        if setup.held_out:
            self._usable_rows(setup.held_out)

    @abstractmethod
    def _batch(self, engine: TokenEngine, rows: Sequence[Judged]) -> JudgedBatch:
        """Return the batch of these rows, with all that its loss needs from the reference and from the other rows."""

    def collect(
        self, engine: TokenEngine, draws: Iterator[Sequence[int]], state: TrainerState, watch: Stopwatch
    ) -> Sequence[Batch]:
        with watch.stage("data"):
            rows = self._read(self.setup.train, next(draws))
        if not rows:  # generated rows are not all checked beforehand
            step = state.global_step + 1
            raise RowError(f"no row of step {step} has its answers within {self.setup.max_length} tokens")
        with watch.stage("reference"):
            return [self._batch(engine, rows)]

    def _held_out_batch(self, engine: TokenEngine, rows: Sequence[int], rollout: Rollout | None) -> Batch | None:
        return self._batch(engine, judged) if (judged := self._read(self.setup.held_out, rows)) else None

    def _rows_at_once(self) -> int:
        return EVAL_ROWS_AT_ONCE  # on any number of workers, because a row's loss may depend on the rows beside it

    def _read(self, examples: JudgedExamples | None, rows: Sequence[int]) -> list[Judged]:
        """Read the rows, leaving out those that have no answers within the length limit."""
        assert examples is not None
        return [judged for row in rows if (judged := examples.judged(row, self.setup.max_length)).episodes]

    def _fields(self, rows: Sequence[Judged]) -> dict[str, Any]:
        """Return the constructor arguments that every `JudgedBatch` of these rows needs."""
        episodes = [episode for row in rows for episode in row.episodes]
        return {
            "episodes": episodes,
            "weights": torch.full([len(episodes)], 1 / len(rows), dtype=torch.float64),
            "group_ids": [number for number, row in enumerate(rows) for _ in row.episodes],
            "diagnostics": self.setup.diagnostics,
        }

    def _usable_rows(self, examples: JudgedExamples) -> Sequence[int]:
        """Check every row, warn of rows that rank two equal answers, and return those that fit the length limit."""
        usable, alike = array("q"), array("q")
        for row, length, episodes in usable_rows(examples, self.setup.max_length, examples.episodes):
            usable.append(row)
            alike.extend([row] * (len({episode.tokens for episode in episodes}) < len(episodes)))
            self.longest_episode = max(self.longest_episode, length)
        if alike:
            log.warning(f"{len(alike)} rows rank two equal answers, the first at {examples.table.place(alike[0])}.")
        return usable


def length_pairs(chosen_lengths: Tensor, rejected_lengths: Tensor, is_right: Tensor) -> Tensor:
    """Stack each pair's two lengths, and whether the model prefers its chosen answer, for the length metrics."""
    return torch.stack([chosen_lengths.double(), rejected_lengths.double(), is_right.double()], dim=-1)


def _length_metrics(pairs: Tensor) -> Metrics:
    """Return the shares of pairs whose chosen answer is the longer and the shorter, and the accuracy on each kind."""
    chosen, rejected, is_right = pairs.T
    least = (MIN_EXTRA_SHARE * chosen.maximum(rejected)).clamp(min=MIN_EXTRA_TOKENS)
    metrics = {}
    for kind, is_kind in (("longer", chosen - rejected >= least), ("shorter", rejected - chosen >= least)):
        metrics[f"lengths/chosen_{kind}"] = is_kind.double().mean().item()
        if is_kind.any():
            metrics[f"lengths/accuracy_if_{kind}"] = is_right[is_kind].mean().item()
    return metrics
