"""Supervised fine-tuning: the episodes come from the data, and every trained token counts the same."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from grouptune.core.episodes import Episode
from grouptune.core.errors import RowError
from grouptune.core.state import Metrics, TrainerState
from grouptune.data.layouts.supervised import SupervisedExamples, pack
from grouptune.engine.engine import TokenEngine
from grouptune.engine.scoring.batch import MicroBatch, Record
from grouptune.engine.scoring.scorers import Scorer, TokenScores
from grouptune.engine.stopwatch import Stopwatch
from grouptune.methods.baselines.loss import loss_baselines
from grouptune.methods.protocol import Batch, Method, Setup, equal_token_weights
from grouptune.methods.sft.settings import SftSettings
from grouptune.methods.usable_rows import usable_rows
from grouptune.rollouts.groups import Rollout


@dataclass(frozen=True, kw_only=True)
class SftBatch(Batch):
    """Episodes from the data, with the cross-entropy of their trained tokens as the loss."""

    uses_dropout = True
    settings: SftSettings = field(default_factory=SftSettings)

    def read(self, scorer: Scorer, episodes: Sequence[Episode]) -> TokenScores:
        if not self.settings.label_smoothing:
            return super().read(scorer, episodes)
        features = scorer.features(episodes)
        means = scorer.policy.head.summaries(features.values, 1.0).mean_logprobs[features.rows]
        scores = scorer.score_features(features, episodes, 1.0, self.diagnostics)
        return replace(scores, extras={"mean_logprobs": means})

    def loss(self, part: MicroBatch) -> Record:
        scores, gains = part.scores, part.scores.logprobs
        if self.settings.loss == "dft":  # Wu et al., 2025, arXiv:2508.05629
            gains = gains * gains.detach().exp()
        elif self.settings.label_smoothing:
            gains = gains.lerp(scores.extras["mean_logprobs"], self.settings.label_smoothing)
        diagnostics = {"entropy": scores.entropies, "mean_token_accuracy": scores.hits}
        record = {name: values for name, values in diagnostics.items() if values is not None}
        return record | {"loss": -gains * self.by_token(self.weights, part)}

    def update_metrics(self, record: Record) -> Metrics:
        return {name: values.double().mean().item() for name, values in record.items() if name != "loss"}


class Sft(Method[SupervisedExamples]):
    """Train on the answers that the rows give. Any rewards only score the model's own answers to held-out rows."""

    def __init__(self, setup: Setup[SupervisedExamples], settings: SftSettings) -> None:
        super().__init__(setup)
        self._settings = settings
        self.rows, lengths = self._usable_rows(setup.train)
        self._held_out_rows, held_out_lengths = self._usable_rows(setup.held_out)
        self.longest_episode = max(max(lengths, default=0), max(held_out_lengths, default=0))
        # There is never any padding, so a pack only decides which rows share a step.
        self._packs: list[list[int]] | None = None
        if setup.pack_length:
            self._packs = [[self.rows[index] for index in members] for members in pack(lengths, setup.pack_length)]
            self.rows = range(len(self._packs))

    def collect(
        self, engine: TokenEngine, draws: Iterator[Sequence[int]], state: TrainerState, watch: Stopwatch
    ) -> Sequence[Batch]:
        rows = [row for number in next(draws) for row in (self._packs[number] if self._packs else [number])]
        with watch.stage("data"):
            batch = self._batch_of_rows(engine, self.setup.train, rows)
        if batch is None:  # generated rows are not all checked beforehand
            step = state.global_step + 1
            raise RowError(f"step {step} has nothing to train on within {self.setup.max_length} tokens")
        return [batch]

    def _held_out_batch(self, engine: TokenEngine, rows: Sequence[int], rollout: Rollout | None) -> Batch | None:
        return self._batch_of_rows(engine, self.setup.held_out, rows)

    def _batch_of_rows(
        self, engine: TokenEngine, examples: SupervisedExamples | None, rows: Sequence[int]
    ) -> Batch | None:
        """Read the rows and return their batch, or None if none of them has anything to train on."""
        assert examples is not None
        by_row = [examples.episodes(row, self.setup.max_length) for row in rows]
        if not (episodes := [episode for own in by_row for episode in own]):
            return None
        return replace(self._batch(engine, episodes), row_ids=[n for n, own in enumerate(by_row) for _ in own])

    def _batch(self, engine: TokenEngine, episodes: Sequence[Episode]) -> Batch:
        weights, diagnostics = equal_token_weights(episodes), self.setup.diagnostics
        return SftBatch(episodes=episodes, weights=weights, diagnostics=diagnostics, settings=self._settings)

    def _baselines(self, engine: TokenEngine, state: TrainerState, rollout: Rollout | None) -> Metrics:
        assert self.setup.held_out is not None
        of_loss = loss_baselines(engine, self.setup.held_out, self._held_out_rows, self.setup.max_length)
        return of_loss | super()._baselines(engine, state, rollout)

    def _usable_rows(self, examples: SupervisedExamples | None) -> tuple[Sequence[int], Sequence[int]]:
        """Check every row, and return those that have something to train on, and their lengths."""
        rows, lengths, limit = array("q"), array("q"), self.setup.max_length  # a list takes five times the memory
        if examples:
            for row, length, _ in usable_rows(examples, limit, lambda row: examples.uncut_episodes(row, limit)):
                rows.append(row)
                lengths.append(length)
        return rows, lengths
