"""Distillation on answers that the student samples, or on those that the rows give."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch

from grouptune.core.episodes import Episode
from grouptune.core.state import Metrics, TrainerState
from grouptune.data.chat.codec import Codec
from grouptune.data.layouts.examples import Examples
from grouptune.data.layouts.supervised import SupervisedExamples
from grouptune.engine.scoring.scorers import TokenScores
from grouptune.methods.distillation.batch import DistillationBatch
from grouptune.methods.grpo.losses import LOSSES
from grouptune.methods.grpo.metrics import answer_metrics, conversation_metrics, reward_metrics
from grouptune.methods.protocol import IMAGE_ROWS_AT_ONCE, Batch, Engine, Evaluation, Ranks, Stopwatch
from grouptune.methods.sft.method import EVAL_ROWS_AT_ONCE, Sft
from grouptune.models.loading.pretrained import ModelInfo
from grouptune.recipe.settings import Recipe
from grouptune.rollouts.groups import Rollout, joined
from grouptune.rollouts.sampled import Rollouts


class SampledDistillation:
    """Rewards, if the recipe has any, only measure: they are logged for the held-out rows."""

    updates = 1
    uses_sampler, uses_reference = True, False

    def __init__(
        self,
        recipe: Recipe,
        codec: Codec,
        info: ModelInfo,
        train: Examples | None,
        held_out: Examples | None,
        workers: Ranks,
    ) -> None:
        self._recipe, self._train, self._held_out, self._workers = recipe, train, held_out, workers.count
        self._rollouts = Rollouts(recipe, codec, info, [source for source in (train, held_out) if source], workers)
        self.rows: Sequence[int] = range(len(train.table) if train else 0)
        self.longest_episode = self._rollouts.longest_prompt + recipe.sampling.max_tokens
        self.vocabulary: int | None = _vocabulary(codec)

    def collect(
        self, engine: Engine, draws: Iterator[Sequence[int]], state: TrainerState, watch: Stopwatch
    ) -> Sequence[Batch]:
        assert self._train is not None
        sampling = self._recipe.sampling
        how: dict[str, Any] = {"size": sampling.group_size, "temperature": sampling.temperature}
        with engine.sampling() as sampler:
            rollout = self._rollouts.run(
                sampler, self._train, next(draws), state, watch, key=state.global_step + 1, **how
            )
        samples = [group.saved for group in rollout.groups]
        return [replace(self._batch(engine, rollout), metrics=self._metrics(rollout), samples=samples)]

    def restore(self, episodes: Sequence[Episode], saved: Mapping[str, Any]) -> NoReturn:
        raise AssertionError("a batch serves one update, so no checkpoint holds one")

    def late_in_training(self) -> None:
        return None

    def evaluate(self, engine: Engine, state: TrainerState, most: int | None = None) -> Evaluation:
        """Every evaluation uses the same random draws, so that they compare."""
        assert self._held_out is not None
        sampling, rows = self._recipe.sampling, range(len(self._held_out.table))[:most]
        how: dict[str, Any] = {"size": sampling.eval_group_size, "temperature": sampling.eval_temperature}
        at_once = self._workers * (IMAGE_ROWS_AT_ONCE if self._held_out.has_images else EVAL_ROWS_AT_ONCE)
        rollouts, by_row = [], []
        for start in rows[::at_once]:
            with engine.sampling() as sampler:
                part, watch = rows[start : start + at_once], Stopwatch(engine.backend)
                rollout = self._rollouts.run(sampler, self._held_out, part, state, watch, key="eval", **how)
            by_row += _scored_rows(engine, self._batch(engine, rollout), [len(own.episodes) for own in rollout.groups])
            rollouts.append(rollout.for_other_ranks())  # which lets go of the pictures
        rollout = joined(rollouts)
        metrics = _held_out_metrics(by_row) | self._metrics(rollout)
        if names := list(self._rollouts.rewards):
            metrics |= reward_metrics(names, rollout.scores, rollout.totals, with_errors=True)
        return Evaluation(metrics, len(rows), [group.saved for group in rollout.groups])

    def _batch(self, engine: Engine, rollout: Rollout) -> DistillationBatch:
        batch = _batch(self._recipe, engine, [episode for group in rollout.groups for episode in group.episodes])
        return replace(batch, sampled_by=[group.worker for group in rollout.groups for _ in group.episodes])

    def _metrics(self, rollout: Rollout) -> Metrics:
        metrics = answer_metrics([answer for answer in rollout.answers if not answer.has_failed])
        lengths = {name: value for name, value in metrics.items() if name.startswith("completions/")}
        return conversation_metrics(rollout.answers) | lengths if self._recipe.environment else lengths


class GivenDistillation(Sft):
    """On the rows and the tokens that SFT would train on."""

    def __init__(
        self,
        recipe: Recipe,
        codec: Codec,
        context_length: int | None,
        train: SupervisedExamples | None,
        held_out: SupervisedExamples | None,
        workers: Ranks,
    ) -> None:
        super().__init__(recipe, context_length, train, held_out, workers)
        self._recipe, self.vocabulary = recipe, _vocabulary(codec)

    def collect(
        self, engine: Engine, draws: Iterator[Sequence[int]], state: TrainerState, watch: Stopwatch
    ) -> Sequence[Batch]:
        return [_batch(self._recipe, engine, own.episodes) for own in super().collect(engine, draws, state, watch)]

    def evaluate(self, engine: Engine, state: TrainerState, most: int | None = None) -> Evaluation:
        assert self._held_out is not None
        held_out, by_row = self._held_out_rows[:most], []
        at_once = self._workers.count * (IMAGE_ROWS_AT_ONCE if self._held_out.has_images else EVAL_ROWS_AT_ONCE)
        for start in range(0, len(held_out), at_once):
            rows = [self._held_out.episodes(row, self._max_length) for row in held_out[start : start + at_once]]
            batch = _batch(self._recipe, engine, [episode for row in rows for episode in row])
            by_row += _scored_rows(engine, batch, map(len, rows))
        return Evaluation(_held_out_metrics(by_row), len(held_out))


def _vocabulary(codec: Codec) -> int:
    """The two heads may have different numbers of spare rows, so both leave them out."""
    return int(max(codec.tokenizer.get_vocab().values())) + 1


def _batch(recipe: Recipe, engine: Engine, episodes: Sequence[Episode]) -> DistillationBatch:
    assert engine.frozen_scorer is not None
    return DistillationBatch(
        episodes=episodes,
        weights=LOSSES["dapo"].token_weights(
            torch.tensor([len(episode.loss_positions) for episode in episodes]), max_tokens=0
        ),
        temperature=recipe.sampling.temperature,
        teacher=engine.frozen_scorer,
        beta=recipe.distillation.beta,
    )


def _scored_rows(engine: Engine, batch: DistillationBatch, sizes: Iterable[int]) -> list[TokenScores]:
    """The scores of each row that has any token. `sizes` are the rows' numbers of episodes."""
    places, rows = batch.unmasked(), [row for row, size in enumerate(sizes) for _ in range(size)]
    owners = [batch.sampled_by[place] for place in places] if batch.sampled_by else []
    scored = engine.read_each(batch.read, [batch.episodes[place] for place in places], owners=owners)
    by_row: dict[int, list[TokenScores]] = {}
    for place, scores in zip(places, scored, strict=True):
        by_row.setdefault(rows[place], []).append(scores)
    return [TokenScores.joined(parts) for parts in by_row.values()]


def _held_out_metrics(rows: Sequence[TokenScores]) -> Metrics:
    if not rows:
        return {"loss": math.nan}
    every = TokenScores.joined(rows)
    assert every.entropies is not None
    series = {
        "loss": every.extras["divergence"],
        "entropy": every.entropies,
        "teacher_agreement": every.extras["agreement"],
    }
    metrics = {name: values.double().mean().item() for name, values in series.items()}
    # The tokens of a row are not independent, so the error comes from the rows' sums.
    residuals = torch.stack([(row.extras["divergence"].double() - metrics["loss"]).sum() for row in rows])
    error = residuals.std().item() * math.sqrt(len(rows)) / len(every.entropies) if len(rows) > 1 else math.nan
    return metrics | {"loss_stderr": error}
