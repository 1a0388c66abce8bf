"""The base classes of training methods, with the one evaluation loop that all of them use."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

import torch

from grouptune.core.episodes import Episode
from grouptune.core.samples import GroupRewards, RowScores, SavedGroup
from grouptune.core.state import Metrics, TrainerState
from grouptune.core.tasks import TaskRow, mixed_metrics, task_key
from grouptune.data.layouts.examples import Examples
from grouptune.engine.engine import TokenEngine
from grouptune.engine.parallel.workers import Workers
from grouptune.engine.scoring.batch import LossBatch, MicroBatch, Record
from grouptune.engine.scoring.scorers import Scorer, TokenScores
from grouptune.engine.stopwatch import Stopwatch
from grouptune.methods.baselines.rewards import reward_baselines
from grouptune.rollouts.groups import Rollout, joined
from grouptune.rollouts.metrics import standard_error
from grouptune.rollouts.sampled import IMAGE_ROWS_AT_ONCE, Rollouts
from grouptune.rollouts.tasks import Task

EVAL_ROWS_AT_ONCE = 256
USUAL_CONVERSATION = 1280  # tokens; a guess that sizes micro-batches, since observations are not known ahead

E = TypeVar("E", bound=Examples)


@dataclass(frozen=True, kw_only=True)
class Batch(LossBatch):
    """The episodes of one optimizer step with their loss, and what the loop logs about collecting them.

    The "loss" that `loss` returns has a term for each trained token or for each row, and the terms add up to a mean.
    """

    row_metrics: ClassVar[Sequence[str]] = ()  # recorded once for each row. Evaluation gives their standard errors
    row_ids: Sequence[int] = ()  # the row of each episode, counted from 0, if a row can have several
    tasks: Sequence[str] = ()  # the name of each episode's task
    metrics: Metrics = field(default_factory=dict)
    samples: Sequence[SavedGroup] = ()
    # By task, of every group drawn for it, also those that resampling replaced.
    rewards_by_row: Mapping[str, Sequence[GroupRewards]] = field(default_factory=dict)

    def prepared(self, engine: TokenEngine, latest: Metrics) -> Self:
        """Return the batch with whatever its update needs from the present weights or from the latest metrics."""
        return self

    def update_metrics(self, record: Record) -> Metrics:
        """Return the mean of each list of values that `loss` recorded beside the loss itself, under the same name."""
        lists = {name: own for name, own in record.items() if name != "loss" and own.ndim == 1 and len(own)}
        return {name: own.double().mean().item() for name, own in lists.items()}

    def subset_metrics(self, record: Record, members: Sequence[int]) -> Metrics:
        """Return each task's mean loss, and its mean of whatever else `loss` recorded for every token or every row."""
        if not any(self.tasks):
            return {}
        names, row_ids = list(dict.fromkeys(self.tasks)), self.row_ids or self.group_ids or range(len(self.episodes))
        lengths = torch.tensor([len(self.episodes[place].loss_positions) for place in members])
        of_tokens = torch.tensor([names.index(self.tasks[place]) for place in members]).repeat_interleave(lengths)
        of_rows = torch.tensor([*{row_ids[place]: names.index(self.tasks[place]) for place in members}.values()])
        metrics = {}
        for name, values in (record | {"loss": record["loss"] * len(record["loss"])}).items():
            if (tasks := next((own for own in (of_tokens, of_rows) if own.shape == values.shape), None)) is not None:
                for task in tasks.unique().tolist():
                    metrics[task_key(names[task], name)] = values[tasks == task].double().mean().item()
        return metrics

    def read_summarised(self, scorer: Scorer, episodes: Sequence[Episode]) -> TokenScores:
        """Score episodes, and add each position's "entropy" and "mean_logprob" over the vocabulary, with gradients."""
        features = scorer.features(episodes)
        entropies, means = scorer.policy.head.summaries(features.values, self.temperature)
        scores = scorer.score_features(features, episodes, self.temperature, self.diagnostics)
        return replace(scores, extras={"entropy": entropies[features.rows], "mean_logprob": means[features.rows]})

    def scored_whole(self, engine: TokenEngine) -> MicroBatch:
        """Score all unmasked episodes without gradients, and return them as if they were one micro-batch."""
        places = self.unmasked()
        group_ids, owners = ([own[place] for place in places if own] for own in (self.group_ids, self.sampled_by))
        scored = engine.logprobs([self.episodes[n] for n in places], self.read, group_ids=group_ids, owners=owners)
        return MicroBatch(places, TokenScores.joined(scored), None, is_on_policy=False)

    def saved(self) -> dict[str, Any]:
        """Return what a checkpoint must hold beside the episodes, as JSON values. `Method.restore` reads it."""
        return {"weights": self.weights.tolist()} | ({"tasks": self.tasks} if any(self.tasks) else {})


@dataclass(frozen=True)
class Evaluation:
    """The result of evaluating a model on held-out rows."""

    metrics: Metrics
    rows: int
    samples: Sequence[SavedGroup] = ()
    row_scores: Mapping[TaskRow, RowScores] = field(default_factory=dict)  # the loss and the batch's `row_metrics`


@dataclass(frozen=True, kw_only=True)
class TaskSetup(Generic[E]):
    """Holds the rows of one of a run's tasks, and what a method must know in order to read them."""

    name: str
    share: float  # of the rows that training draws
    train: E | None  # None when a model is only evaluated
    held_out: E | None
    sampled: Task | None  # if the method samples, or if rewards score its answers to held-out rows
    rows_recur: bool  # a training row can be drawn again later in the run
    max_length: int | None  # of an episode: the recipe's limit or the model's context
    pack_length: int | None  # rows are packed into steps in groups of up to this many tokens


@dataclass(frozen=True, kw_only=True)
class Setup(Generic[E]):
    """Holds what every method is constructed with, apart from its own settings: the tasks and some facts of the run."""

    tasks: Mapping[str, TaskSetup[E]]
    rollouts: Rollouts | None  # if any task is sampled
    workers: Workers
    rows_per_step: int
    temperature: float
    tokenizer_size: int  # the head may have spare rows beyond this
    diagnostics: bool
    baselines: bool  # the last evaluation compares the model with baselines that ignore the input

    @property
    def max_length(self) -> int | None:
        """The most tokens that an episode of any task may have, or None if there is no limit."""
        limits = [task.max_length for task in self.tasks.values()]
        return max(filter(None, limits)) if all(limits) else None


class Evaluator(Protocol):
    """Anything that the training loop can ask for held-out metrics."""

    def evaluate(self, engine: TokenEngine, state: TrainerState, most: int | None = None) -> Evaluation:
        """Evaluate the model on the held-out rows, or on the first `most` of them."""


class Method(ABC, Generic[E]):
    """A training method turns rows into batches with a loss. The loop knows nothing else about the task.

    A subclass is made with a `Setup` and its own settings. It defines `collect` for training and `_held_out_batch` for
    evaluation, and sets the attributes below where its needs differ.
    """

    longest_episode = 0  # in tokens
    vocabulary: int | None = None  # how many ids the policy may choose from, if not all of its head's
    updates = 1  # optimizer steps for each call of `collect`
    uses_reference = False  # the engine must keep the starting weights

    def __init__(self, setup: Setup[E]) -> None:
        self.setup, self.uses_sampler = setup, setup.rollouts is not None
        # By task, the rows that can be trained on.
        self.rows: dict[str, Sequence[int]] = {
            name: range(len(task.train.table) if task.train else 0) for name, task in setup.tasks.items()
        }
        for task in setup.rollouts.tasks.values() if setup.rollouts else ():
            after_prompt = max(task.sampling.max_tokens, USUAL_CONVERSATION if task.has_turns else 0)
            self.longest_episode = max(self.longest_episode, task.longest_prompt + after_prompt)

    @abstractmethod
    def collect(
        self, engine: TokenEngine, draws: Iterator[Sequence[TaskRow]], state: TrainerState, watch: Stopwatch
    ) -> Sequence[Batch]:
        """Return the batches for the next `updates` optimizer steps.

        `draws` yields lists of rows: first those of this step, and then spare ones for resampling.
        """

    @abstractmethod
    def _held_out_batch(
        self, engine: TokenEngine, task: TaskSetup[E], rows: Sequence[int], rollout: Rollout | None
    ) -> Batch | None:
        """Return a batch whose loss evaluates these held-out rows, or None. `rollout` holds any sampled answers."""

    def restore(self, episodes: Sequence[Episode], saved: Mapping[str, Any]) -> Batch:
        """Rebuild a batch that a checkpoint saved before it was used. Only methods with `updates` > 1 need this."""
        raise NotImplementedError

    def late_in_training(self) -> Self | None:
        """Return a copy of the method for timing a run's late steps, or None if they cost the same as early ones."""
        return None

    def evaluate(self, engine: TokenEngine, state: TrainerState, most: int | None = None) -> Evaluation:
        """Measure the loss and any rewards on each task's held-out rows, or on the first `most` of each."""
        tasks = {name: task for name, task in self.setup.tasks.items() if task.held_out}
        results = {name: self._evaluate_task(engine, task, state, most) for name, task in tasks.items()}
        shares = {name: task.share for name, task in tasks.items()}
        return Evaluation(
            mixed_metrics({name: own.metrics for name, own in results.items()}, shares),
            sum(own.rows for own in results.values()),
            [group for own in results.values() for group in own.samples],
            {row: scores for own in results.values() for row, scores in own.row_scores.items()},
        )

    def _evaluate_task(
        self, engine: TokenEngine, task: TaskSetup[E], state: TrainerState, most: int | None
    ) -> Evaluation:
        """Evaluate the model on one task's held-out rows, a part at a time."""
        setup, rollouts = self.setup, self.setup.rollouts
        assert task.held_out is not None
        rows = range(len(task.held_out.table))[:most]
        at_once = setup.workers.count * IMAGE_ROWS_AT_ONCE if task.held_out.has_images else self._rows_at_once(task)
        records, answered, last = list[Record](), list[Rollout](), None
        row_scores: dict[TaskRow, RowScores] = {}
        for part in (rows[start : start + at_once] for start in rows[::at_once]):
            rollout = rollouts.evaluate(engine, task.sampled, part, state) if rollouts and task.sampled else None
            if batch := self._held_out_batch(engine, task, part, rollout):
                records.append(_held_out_record(engine, last := batch))
                own = [TaskRow(task.name, row) for row in self._rows_with_loss(task, part)]
                row_scores |= _row_scores(own, batch, records[-1])
            if rollout:
                answered.append(rollout.without_pictures())
        rollout = joined(answered) if answered else None
        metrics = self._answer_metrics(task.sampled, rollout) if task.sampled and rollout else {}
        metrics |= _held_out_metrics(last, list(filter(None, records))) if last else {}
        if setup.baselines and 0 < state.max_steps <= state.global_step:
            metrics |= self._baselines(engine, task, state, rollout)
        samples = [group.saved for group in rollout.groups] if rollout else ()
        return Evaluation(metrics, len(rows), samples, row_scores)

    def _rows_with_loss(self, task: TaskSetup[E], rows: Sequence[int]) -> Sequence[int]:
        """Return those of some held-out rows that their batch holds, or none if its loss does not measure a model."""
        return ()

    def _rows_at_once(self, task: TaskSetup[E]) -> int:
        """Return how many held-out rows without images are evaluated together."""
        return task.sampled.held_out_rows_at_once if task.sampled else self.setup.workers.count * EVAL_ROWS_AT_ONCE

    def _answer_metrics(self, task: Task, rollout: Rollout) -> Metrics:
        """Summarise the model's answers to a task's held-out rows, and their rewards."""
        return task.metrics(rollout, is_held_out=True)

    def _baselines(
        self, engine: TokenEngine, task: TaskSetup[E], state: TrainerState, rollout: Rollout | None
    ) -> Metrics:
        """Compare the finished model's held-out rewards with those of answers that ignore the input."""
        if not (task.sampled and rollout):
            return {}
        rows = state.global_step / self.updates * self.setup.rows_per_step * task.share if task.sampled.train else 0
        return reward_baselines(engine, task.sampled, state, rollout, rows * task.sampled.sampling.group_size)


def token_mean_fields(rows: Sequence[Sequence[Episode]]) -> dict[str, Any]:
    """Return the arguments of a `Batch` of these rows' episodes, for a loss that is a mean over all trained tokens."""
    episodes, row_ids = [episode for row in rows for episode in row], [n for n, row in enumerate(rows) for _ in row]
    lengths = torch.tensor([len(episode.loss_positions) for episode in episodes], dtype=torch.float64)
    return {"episodes": episodes, "row_ids": row_ids, "weights": torch.where(lengths > 0, 1 / lengths.sum(), 0.0)}


def timed_evaluation(
    evaluator: Evaluator, engine: TokenEngine, state: TrainerState, rows_per_step: int, prefix: str = "eval"
) -> Evaluation:
    """Evaluate on the held-out rows, add the speed to the metrics, and put `prefix` before their names."""
    start = time.perf_counter()
    evaluation = evaluator.evaluate(engine, state)
    seconds = time.perf_counter() - start
    rate = evaluation.rows / seconds
    speed = {"runtime": seconds, "samples_per_second": rate, "steps_per_second": rate / rows_per_step}
    return replace(evaluation, metrics={f"{prefix}_{k}": value for k, value in (evaluation.metrics | speed).items()})


@torch.no_grad()
def _held_out_record(engine: TokenEngine, batch: Batch) -> Record:
    """Compute a held-out batch's metrics without gradients. "loss" holds each row's sum, count and place."""
    if not batch.unmasked():
        return {}
    record = batch.loss(part := batch.scored_whole(engine))
    terms = record["loss"].double() * len(record["loss"])
    rows = torch.arange(len(terms))
    if len(terms) == len(part.scores.logprobs):
        rows = batch.by_token(torch.tensor(batch.row_ids or range(len(batch.episodes))), part).long()
    counts = rows.bincount().double()
    by_row = torch.stack([rows.bincount(terms), counts, torch.arange(len(counts)).double()], dim=-1)
    return record | {"loss": by_row[by_row[:, 1] > 0]}


def _row_scores(rows: Sequence[TaskRow], batch: Batch, record: Record) -> dict[TaskRow, RowScores]:
    """Split the record of a held-out batch of these rows into each row's loss and other scores."""
    if not (rows and record):
        return {}
    others = {name: record[name].tolist() for name in batch.row_metrics}
    return {
        rows[int(place)]: {name: (values[number], 1) for name, values in others.items()} | {"loss": (total, count)}
        for number, (total, count, place) in enumerate(record["loss"].tolist())
    }


def _held_out_metrics(batch: Batch, records: Sequence[Record]) -> Metrics:
    """Join the records of an evaluation's parts, and return the mean loss, the other metrics and standard errors."""
    if not records:
        return {"loss": math.nan}
    record = {name: torch.cat([own[name] for own in records]) for name in records[0]}
    sums, counts, _ = record["loss"].T
    errors = {f"{name}_stderr": standard_error(record[name].double(), counts) for name in batch.row_metrics}
    loss = {"loss": (sums.sum() / counts.sum()).item(), "loss_stderr": standard_error(sums, counts)}
    return loss | batch.update_metrics(record) | errors
