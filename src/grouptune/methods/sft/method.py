"""Supervised fine-tuning: the episodes come from the data, and every trained token counts the same."""

import logging
import math
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grouptune.core.episodes import Episode
from grouptune.core.errors import InputError, RowError
from grouptune.core.state import Metrics, TrainerState
from grouptune.data.layouts.supervised import SupervisedExamples, pack
from grouptune.engine.scoring.scorers import Scorer, TokenScores
from grouptune.methods.baselines import baselines_are_due
from grouptune.methods.grpo.losses import LOSSES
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
from grouptune.methods.sft.baselines import loss_baselines
from grouptune.recipe.settings import Recipe

log = logging.getLogger(__name__)

EVAL_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class TokenLoss:
    """The cross-entropy, or one of two variants of it."""

    uses_dft: bool = False  # weighs it by the token's probability (Wu et al., 2025, arXiv:2508.05629)
    smoothing: float = 0.0  # the share of the target that is spread over the whole vocabulary

    def read(self, describe: bool, scorer: Scorer, episodes: Sequence[Episode]) -> TokenScores:
        if not self.smoothing or self.uses_dft:
            return scorer.score(episodes, 1.0, describe)
        features = scorer.features(episodes)
        means = scorer.policy.head.summaries(features.values, 1.0).mean_logprobs[features.rows]
        return replace(scorer.score_features(features, episodes, 1.0, describe), extras={"mean_logprobs": means})

    def of(self, scores: TokenScores) -> Tensor:
        if self.uses_dft:
            return -scores.logprobs * scores.logprobs.detach().exp()
        return (
            -scores.logprobs.lerp(scores.extras["mean_logprobs"], self.smoothing)
            if self.smoothing
            else -scores.logprobs
        )


@dataclass(frozen=True, kw_only=True)
class SftBatch(Batch):
    uses_dropout = True
    token_loss: TokenLoss = field(default_factory=TokenLoss)

    def read(self, scorer: Scorer, episodes: Sequence[Episode]) -> TokenScores:
        return self.token_loss.read(self.diagnostics, scorer, episodes)

    def loss(self, part: MicroBatch) -> Record:
        return {
            "loss": self.token_loss.of(part.scores) * self.by_token(self.weights, part),
            **_diagnostics(part.scores),
        }

    def update_metrics(self, record: Record) -> Metrics:
        return {name: values.double().mean().item() for name, values in record.items() if name != "loss"}


def _diagnostics(scores: TokenScores) -> Record:
    """Values for each token, under the names of the metrics that are their means. Empty unless they were asked for."""
    named = {"entropy": scores.entropies, "mean_token_accuracy": scores.hits}
    return {name: values for name, values in named.items() if values is not None}


class Sft:
    vocabulary: int | None = None  # the usual cross-entropy, over the whole head
    updates = 1
    uses_sampler = uses_reference = False

    def __init__(
        self,
        recipe: Recipe,
        context_length: int | None,
        train: SupervisedExamples | None,
        held_out: SupervisedExamples | None,
        workers: Ranks,
    ) -> None:
        self._recipe, self._workers = recipe, workers
        self._token_loss = TokenLoss(recipe.extras.uses_dft, recipe.extras.label_smoothing_factor)
        self._train, self._held_out, self._diagnostics = train, held_out, recipe.run.diagnostics
        self._max_length = min(filter(None, (recipe.data.max_length, context_length)), default=None)
        self.rows, lengths = self._usable_rows(train) if train else ((), ())
        self._held_out_rows, held_out_lengths = self._usable_rows(held_out) if held_out else ((), ())
        self.longest_episode = max(max(lengths, default=0), max(held_out_lengths, default=0))
        # There is never any padding, so a pack only decides which rows share a step.
        self._packs: list[list[int]] | None = None
        if recipe.data.packing and recipe.data.max_length:
            packs = pack(lengths, recipe.data.max_length)
            self._packs = [[self.rows[index] for index in members] for members in packs]
            self.rows = range(len(packs))

    def collect(
        self, engine: Engine, draws: Iterator[Sequence[int]], state: TrainerState, watch: Stopwatch
    ) -> Sequence[Batch]:
        assert self._train is not None
        rows = next(draws)
        if self._packs:
            rows = [row for number in rows for row in self._packs[number]]
        with watch.stage("data"):
            episodes = [episode for row in rows for episode in self._train.episodes(row, self._max_length)]
        if not episodes:  # generated rows are not all checked beforehand
            raise RowError(f"step {state.global_step + 1} has nothing to train on within {self._max_length} tokens")
        lengths = torch.tensor([len(episode.loss_positions) for episode in episodes])
        weights = LOSSES["dapo"].token_weights(lengths, max_tokens=0)
        return [
            SftBatch(episodes=episodes, weights=weights, diagnostics=self._diagnostics, token_loss=self._token_loss)
        ]

    def restore(self, episodes: Sequence[Episode], saved: Mapping[str, Any]) -> Batch:
        weights = torch.tensor(saved["weights"], dtype=torch.float64)
        return SftBatch(episodes=episodes, weights=weights, diagnostics=self._diagnostics, token_loss=self._token_loss)

    def late_in_training(self) -> None:
        return None

    def evaluate(self, engine: Engine, state: TrainerState, most: int | None = None) -> Evaluation:
        assert self._held_out is not None
        held_out, diagnostics = self._held_out_rows[:most], defaultdict[str, float](float)
        sums, counts = np.zeros((2, len(held_out)))  # each row's loss and tokens
        at_once = self._workers.count * (IMAGE_ROWS_AT_ONCE if self._held_out.has_images else EVAL_ROWS_AT_ONCE)
        for start in range(0, len(held_out), at_once):
            placed = [
                (place, episode)
                for place, row in enumerate(held_out[start : start + at_once], start)
                for episode in self._held_out.episodes(row, self._max_length)
            ]
            scored = engine.read_each(
                partial(self._token_loss.read, self._diagnostics), [episode for _, episode in placed]
            )
            for (place, _), scores in zip(placed, scored, strict=True):
                sums[place] += self._token_loss.of(scores).double().sum().item()
                counts[place] += len(scores.logprobs)
                for name, values in _diagnostics(scores).items():
                    diagnostics[name] += values.double().sum().item()
        rows, tokens = len(held_out), float(counts.sum())
        loss = float(sums.sum()) / tokens
        # The tokens of a row are not independent, so this is the error of a ratio of sums over rows.
        residuals = np.square(sums - loss * counts).sum()
        error = math.sqrt(residuals * rows / (rows - 1)) / tokens if rows > 1 else math.nan
        means = {name: total / tokens for name, total in diagnostics.items()}
        metrics = {"loss": loss, "loss_stderr": error, **means}
        if baselines_are_due(self._recipe, state):
            metrics |= loss_baselines(engine, self._held_out, held_out, self._max_length)
        return Evaluation(metrics, rows)

    def _usable_rows(self, examples: SupervisedExamples) -> tuple[Sequence[int], Sequence[int]]:
        """The rows that have something to train on within the length limit, and their lengths."""
        table, limit = examples.table, self._max_length or math.inf
        usable, sizes, dropped, cut = array("q"), array("q"), array("q"), 0  # a list would take five times the memory
        for row in table.indices():
            lengths = [len(episode.tokens) for episode in examples.uncut_episodes(row, self._max_length)]
            if max(lengths, default=0) > limit and not examples.episodes(row, self._max_length):
                lengths = []
            if lengths:
                usable.append(row)
                sizes.append(int(min(max(lengths), limit)))
                cut += max(lengths) > limit
            else:
                dropped.append(row)
        within = f"within {self._max_length} tokens (data.max_length, or the model's context)"
        if not usable:
            raise InputError(f"{table.name}: no row has anything to train on {within}")
        if dropped:
            first = table.place(dropped[0])
            log.warning(f"Dropped {len(dropped)} rows with nothing to train on {within}, the first at {first}.")
        if cut:
            log.warning(f"{table.name}: {cut} of {len(table)} rows are cut at {self._max_length} tokens.")
        return usable, sizes
