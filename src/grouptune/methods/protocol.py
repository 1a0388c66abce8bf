"""What the loop asks of a training method, and what it offers one. It knows nothing else about the task."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

from grouptune.core.episodes import Episode
from grouptune.core.samples import GroupRewards, SavedGroup
from grouptune.core.state import Metrics, TrainerState
from grouptune.engine.engine import TokenEngine
from grouptune.engine.scoring.batch import LossBatch
from grouptune.engine.scoring.batch import MicroBatch as MicroBatch
from grouptune.engine.scoring.batch import Record as Record
from grouptune.engine.stopwatch import Stopwatch as Stopwatch

IMAGE_ROWS_AT_ONCE = 16  # in evaluation: a row of a `datasets` image column holds its decoded picture

T = TypeVar("T")
Engine = TokenEngine


@dataclass(frozen=True, kw_only=True)
class Batch(LossBatch):
    """The episodes of one optimizer step with their loss, and what the loop logs of collecting them."""

    metrics: Metrics = field(default_factory=dict)
    samples: Sequence[SavedGroup] = ()
    rewards_by_row: Sequence[GroupRewards] = ()  # of every group drawn for it, also those that resampling replaced

    def prepared(self, engine: TokenEngine, latest: Metrics) -> "Batch":
        """Return the batch with whatever its loss needs from the present weights. `latest` has the last metrics."""
        return self

    def saved(self) -> dict[str, Any]:
        """Return what a checkpoint must hold beside the episodes, as JSON values. `Method.restore` reads it."""
        return {"weights": self.weights.tolist()}


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics
    rows: int
    samples: Sequence[SavedGroup] = ()


class Ranks(Protocol):
    """The workers of a run, as far as a method needs them. `distributed.workers` explains each member."""

    @property
    def rank(self) -> int: ...

    @property
    def count(self) -> int: ...

    def run_on_all(self, work: Callable[[], T]) -> list[T]: ...

    def assign_ranks(self, costs: Sequence[int]) -> list[int]: ...


class Evaluator(Protocol):
    def evaluate(self, engine: TokenEngine, state: TrainerState, most: int | None = None) -> Evaluation:
        """On the held-out rows, or on the first `most` of them."""


class Method(Evaluator, Protocol):
    rows: Sequence[int]  # the training rows that can be used
    longest_episode: int  # in tokens
    vocabulary: int | None  # how many ids the policy may choose from, if not all of its head's
    updates: int  # optimizer steps for each call of `collect`
    uses_sampler: bool
    uses_reference: bool

    def collect(
        self, engine: TokenEngine, draws: Iterator[Sequence[int]], state: TrainerState, watch: Stopwatch
    ) -> Sequence[Batch]:
        """The batches of the next `updates` steps. `draws` gives their rows first, and spare ones after."""

    def restore(self, episodes: Sequence[Episode], saved: Mapping[str, Any]) -> Batch:
        """A batch that was collected before a checkpoint, and is used after it."""

    def late_in_training(self) -> "Method | None":
        """A stand-in whose steps cost what this one's will late in a run, if that differs. `check` times it."""


def timed_evaluation(
    evaluator: Evaluator, engine: TokenEngine, state: TrainerState, rows_per_step: int, prefix: str = "eval"
) -> Evaluation:
    """Evaluate on the held-out rows, add the speed to the metrics, and put `prefix` before their names."""
    start = time.perf_counter()
    evaluation = evaluator.evaluate(engine, state)
    seconds = time.perf_counter() - start
    rate = evaluation.rows / seconds
    metrics = evaluation.metrics | {
        "runtime": seconds,
        "samples_per_second": rate,
        "steps_per_second": rate / rows_per_step,
    }
    return replace(evaluation, metrics={f"{prefix}_{name}": value for name, value in metrics.items()})
