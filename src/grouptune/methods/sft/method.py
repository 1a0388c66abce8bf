"""Supervised fine-tuning: the episodes come from the data, and every trained token counts the same."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from grouptune.core.episodes import Episode
from grouptune.core.state import Metrics, TrainerState
from grouptune.core.tasks import TaskRow
from grouptune.data.layouts.supervised import SupervisedExamples, pack
from grouptune.engine.engine import TokenEngine
from grouptune.engine.scoring.batch import MicroBatch, Record
from grouptune.engine.scoring.scorers import Scorer, TokenScores
from grouptune.engine.stopwatch import Stopwatch
from grouptune.methods.baselines.loss import loss_baselines
from grouptune.methods.given_answers import GivenAnswers
from grouptune.methods.protocol import Batch, Setup, TaskSetup, token_mean_fields
from grouptune.methods.sft.settings import SftSettings
from grouptune.rollouts.groups import Rollout


@dataclass(frozen=True, kw_only=True)
class SftBatch(Batch):
    """Episodes from the data, with the cross-entropy of their trained tokens as the loss."""

    uses_dropout = True
    settings: SftSettings = field(default_factory=SftSettings)

    def read(self, scorer: Scorer, episodes: Sequence[Episode]) -> TokenScores:
        return (self.read_summarised if self.settings.label_smoothing else super().read)(scorer, episodes)

    def loss(self, part: MicroBatch) -> Record:
        scores, gains = part.scores, part.scores.logprobs
        if self.settings.loss == "dft":  # Wu et al., 2025, arXiv:2508.05629
            gains = gains * gains.detach().exp()
        elif self.settings.label_smoothing:
            gains = gains.lerp(scores.extras["mean_logprob"], self.settings.label_smoothing)
        diagnostics = {"entropy": scores.entropies, "mean_token_accuracy": scores.hits}
        record = {name: values for name, values in diagnostics.items() if values is not None}
        return record | {"loss": -gains * self.by_token(self.weights, part)}


class Sft(GivenAnswers[SupervisedExamples, Sequence[Episode]]):
    """Train on the answers that the rows give. Any rewards only score the model's own answers to held-out rows."""

    def __init__(self, setup: Setup[SupervisedExamples], settings: SftSettings) -> None:
        super().__init__(setup)
        self._settings = settings
        # There is never any padding, so a pack only decides which rows share a step.
        self._packs: dict[str, list[list[int]]] = {}
        for name, task in setup.tasks.items():
            if task.pack_length:
                packs = pack(self._lengths[name], task.pack_length)
                self._packs[name] = [[self.rows[name][place] for place in members] for members in packs]
                self.rows[name] = range(len(packs))

    def collect(
        self, engine: TokenEngine, draws: Iterator[Sequence[TaskRow]], state: TrainerState, watch: Stopwatch
    ) -> Sequence[Batch]:
        rows = [
            TaskRow(task, row)
            for task, number in next(draws)
            for row in (self._packs[task][number] if task in self._packs else [number])
        ]
        return super().collect(engine, iter([rows]), state, watch)

    def _read(self, examples: SupervisedExamples, row: int, max_length: int | None) -> Sequence[Episode] | None:
        return examples.episodes(row, max_length) or None

    def _uncut(self, examples: SupervisedExamples, row: int, max_length: int | None) -> Sequence[Episode]:
        return examples.uncut_episodes(row, max_length)

    def _batch(self, engine: TokenEngine, rows: Sequence[Sequence[Episode]]) -> Batch:
        return SftBatch(**token_mean_fields(rows), diagnostics=self.setup.diagnostics, settings=self._settings)

    def _baselines(
        self, engine: TokenEngine, task: TaskSetup[SupervisedExamples], state: TrainerState, rollout: Rollout | None
    ) -> Metrics:
        assert task.held_out is not None
        of_loss = loss_baselines(engine, task.held_out, self._held_out_rows[task.name], task.max_length)
        return of_loss | super()._baselines(engine, task, state, rollout)
