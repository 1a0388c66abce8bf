"""Distillation on answers that the student samples, or on those that the rows give."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from grouptune.core.episodes import Episode
from grouptune.core.state import Metrics, TrainerState
from grouptune.core.tasks import TaskRow
from grouptune.data.layouts.examples import Examples
from grouptune.data.layouts.supervised import SupervisedExamples
from grouptune.engine.engine import TokenEngine
from grouptune.engine.stopwatch import Stopwatch
from grouptune.methods.distillation.batch import DistillationBatch
from grouptune.methods.distillation.settings import DistillationSettings
from grouptune.methods.protocol import Batch, Method, Setup, TaskSetup, token_mean_fields
from grouptune.methods.sft.method import Sft
from grouptune.methods.sft.settings import SftSettings
from grouptune.rollouts.groups import Group, Rollout
from grouptune.rollouts.metrics import conversation_metrics, length_metrics


class SampledDistillation(Method[Examples]):
    """Train the student to match its teacher on answers that the student writes. Any rewards are only logged."""

    def __init__(self, setup: Setup[Examples], settings: DistillationSettings) -> None:
        super().__init__(replace(setup, baselines=False))
        assert setup.rollouts is not None
        self._rollouts, self._beta = setup.rollouts, settings.beta
        self.vocabulary = setup.tokenizer_size  # the two heads may have different numbers of spare rows

    def collect(
        self, engine: TokenEngine, draws: Iterator[Sequence[TaskRow]], state: TrainerState, watch: Stopwatch
    ) -> Sequence[Batch]:
        drawn = self._rollouts.run(engine, next(draws), state, watch, state.global_step + 1, self.setup.temperature)
        metrics, samples = drawn.metrics(self._training_metrics), [group.saved for group in drawn.groups]
        return [replace(self._batch(engine, drawn.groups), metrics=metrics, samples=samples)]

    def _training_metrics(self, task: str, rollout: Rollout) -> Metrics:
        metrics = conversation_metrics(rollout) if self._rollouts.tasks[task].has_turns else {}
        return metrics | length_metrics(rollout.answers)

    def _held_out_batch(
        self, engine: TokenEngine, task: TaskSetup[Examples], rows: Sequence[int], rollout: Rollout | None
    ) -> Batch:
        assert rollout is not None
        return self._batch(engine, rollout.groups)

    def _rows_with_loss(self, task: TaskSetup[Examples], rows: Sequence[int]) -> Sequence[int]:
        return rows

    def _batch(self, engine: TokenEngine, groups: Sequence[Group]) -> Batch:
        batch = _batch(engine, [group.episodes for group in groups], self.setup.temperature, self._beta)
        own = [groups[row] for row in batch.row_ids]
        return replace(batch, sampled_by=[group.worker for group in own], tasks=[group.task for group in own])


class GivenDistillation(Sft):
    """Train the student to match its teacher on the rows and the tokens that SFT would train on."""

    def __init__(self, setup: Setup[SupervisedExamples], settings: DistillationSettings) -> None:
        super().__init__(replace(setup, baselines=False), SftSettings())
        self._beta, self.vocabulary = settings.beta, setup.tokenizer_size

    def _batch(self, engine: TokenEngine, rows: Sequence[Sequence[Episode]]) -> Batch:
        return _batch(engine, rows, self.setup.temperature, self._beta)


def _batch(engine: TokenEngine, rows: Sequence[Sequence[Episode]], temperature: float, beta: float) -> Batch:
    assert engine.second
    teacher = engine.second.scorer
    return DistillationBatch(**token_mean_fields(rows), temperature=temperature, teacher=teacher, beta=beta)
