"""Times a few small steps at a learning rate of 0, to estimate what a whole run will cost."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from grouptune.core.episodes import Episode
from grouptune.core.samples import SavedGroup
from grouptune.core.state import Metrics, TrainerState, merge_rows
from grouptune.engine.engine import TokenEngine
from grouptune.methods.protocol import Batch, Method
from grouptune.training.job import Job
from grouptune.training.peak_memory import peak_memory
from grouptune.training.progress import Progress
from grouptune.training.step import take_step

MIN_ROWS = 4
SFT_ROWS = 32
EVAL_ROWS = 64


@dataclass(frozen=True)
class Estimate:
    """Holds the time and memory that a whole run is expected to take."""

    steps: int
    first_step_seconds: float
    later_step_seconds: float  # once the policy's answers have grown alike
    evaluations: int
    evaluation_seconds: float
    memory: int  # in bytes
    device: str

    @property
    def step_seconds(self) -> float:
        return (self.first_step_seconds + self.later_step_seconds) / 2

    @property
    def seconds(self) -> float:
        return self.steps * self.step_seconds + self.evaluations * self.evaluation_seconds


@dataclass(frozen=True)
class Trial:
    """Holds what a few trial steps sampled and logged, and the estimate that their times give."""

    example: Sequence[Episode]  # one sampled episode, or all those of one supervised row
    groups: Sequence[SavedGroup]
    log_history: list[Metrics]
    estimate: Estimate


class _Stepper:
    """Takes trial steps on fewer rows than a real step has."""

    def __init__(self, job: Job, engine: TokenEngine) -> None:
        self._job, self._engine, self._progress, sampling = job, engine, Progress(), job.recipe.sampling
        engine.start_training(job.steps)
        # One full batch of the sampler: the time of a larger step is in proportion.
        self._rows = max(MIN_ROWS, sampling.batch_size // sampling.group_size) if job.method.uses_sampler else SFT_ROWS
        self.scale = max(1, len(job.order.rows(1)) / self._rows)

    def step(self, method: Method[Any], state: TrainerState) -> tuple[Batch, Metrics, float]:
        """Take all the updates on one small batch, and return it, its metrics and the time of a full-sized update."""
        job, taken, start = self._job, state.global_step, time.perf_counter()
        steps_taken = taken * method.updates if job.order.steps_per_epoch > taken + 1 else 0  # the last may be short
        draws = (draw[: self._rows] for draw in job.draws(steps_taken))
        updates = [
            take_step(job.recipe, method, self._engine, state, self._progress, draws, lambda _: None, 0.0)
            for _ in range(method.updates)
        ]
        rows = [metrics for _, metrics in updates]
        fixed, scale = sum(row["time/optimizer"] for row in rows), self.scale
        return updates[0][0], merge_rows(rows), (fixed + (time.perf_counter() - start - fixed) * scale) / len(rows)


def run_trial(job: Job, engine: TokenEngine) -> Trial:
    """Take two or three small steps and a small evaluation, and scale their times to the job's whole run."""
    method, state, stepper = job.method, job.fresh_state(), _Stepper(job, engine)
    batches = []
    for number in (1, 2):  # the first checks the sampler against the scorer, and warms up for the second
        batch, metrics, seconds = stepper.step(method, state)
        state.global_step = number
        state.log(metrics)
        batches.append(batch)
    later = method.late_in_training()
    later_seconds = stepper.step(later, state)[2] if later else seconds
    example = job.first_row_episodes() or [next(episode for episode in batches[0].episodes if episode.loss_positions)]

    evaluations, evaluation_seconds = 0, 0.0
    if job.has_held_out:
        start = time.perf_counter()
        tried = method.evaluate(engine, replace(state, global_step=0), EVAL_ROWS).rows
        evaluation_seconds = (time.perf_counter() - start) * len(job.tables["data.eval"]) / tried
        evaluations = 1 + math.ceil(job.steps / state.eval_steps)
    memory = peak_memory(engine, batches, stepper.scale, job.steps)
    estimate = Estimate(job.steps, seconds, later_seconds, evaluations, evaluation_seconds, memory, engine.backend.name)
    return Trial(example, [group for batch in batches for group in batch.samples], state.log_history, estimate)
