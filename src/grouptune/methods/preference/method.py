"""What DPO, KTO and reward modelling share: reading judged answers, and pairing the better with the worse."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, groupby
from typing import Any

import torch
from torch import Tensor

from grouptune.core.state import Metrics
from grouptune.data.layouts.preferences import Judged, JudgedExamples
from grouptune.engine.scoring.batch import MicroBatch, Record
from grouptune.methods.given_answers import GivenAnswers
from grouptune.methods.protocol import EVAL_ROWS_AT_ONCE, Batch, TaskSetup

MIN_EXTRA_TOKENS, MIN_EXTRA_SHARE = 3, 0.1  # by which an answer must exceed the other to count as the longer


@dataclass(frozen=True, kw_only=True)
class JudgedBatch(Batch):
    """The judged answers of some rows. Every row counts the same, and has one term in the loss.

    Whatever else `loss` records is logged as its mean, under the same name. "length_pairs" gives the length metrics.
    """

    uses_dropout = False  # it would add noise to the gaps from the reference and within a pair
    asks_for_reference = False

    def update_metrics(self, record: Record) -> Metrics:
        pairs = record.get("length_pairs")
        return super().update_metrics(record) | (_length_metrics(pairs) if pairs is not None and len(pairs) else {})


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


class JudgedMethod(GivenAnswers[JudgedExamples, Judged]):
    """The base class of methods that learn from ranked or labelled answers. A subclass defines only `_batch`."""

    batch_stage = "reference"

    def _rows_at_once(self, task: TaskSetup[JudgedExamples]) -> int:
        return EVAL_ROWS_AT_ONCE  # on any number of workers, because a row's loss may depend on the rows beside it

    def _read(self, examples: JudgedExamples, row: int, max_length: int | None) -> Judged | None:
        return judged if (judged := examples.judged(row, max_length)).episodes else None

    def _fields(self, rows: Sequence[Judged]) -> dict[str, Any]:
        """Return the constructor arguments that every `JudgedBatch` of these rows needs."""
        episodes = [episode for row in rows for episode in row.episodes]
        return {
            "episodes": episodes,
            "weights": torch.full([len(episodes)], 1 / len(rows), dtype=torch.float64),
            "group_ids": [number for number, row in enumerate(rows) for _ in row.episodes],
            "diagnostics": self.setup.diagnostics,
        }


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
