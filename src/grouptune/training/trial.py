"""Try a recipe without training it: a few small steps at a learning rate of 0, and nothing is written."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from grouptune.core.episodes import Episode
from grouptune.core.samples import SavedGroup
from grouptune.core.state import Metrics, TrainerState, merge_rows
from grouptune.engine.engine import TokenEngine
from grouptune.methods.protocol import Batch, Method, Stopwatch
from grouptune.training.job import Job

MIN_ROWS = 4
SFT_ROWS = 32
EVAL_ROWS = 64


@dataclass(frozen=True)
class Trial:
    example: Sequence[Episode]  # one sampled episode, or all those of one supervised row
    groups: Sequence[SavedGroup]
    log_history: list[Metrics]
    steps: int
    step_seconds: float
    later_step_seconds: float
    evaluations: int
    evaluation_seconds: float
    memory: int  # in bytes
    device: str


class _Stepper:
    def __init__(self, job: Job, engine: TokenEngine) -> None:
        self._job, self._engine, recipe = job, engine, job.recipe
        engine.start_training(job.steps)
        # One full batch of the sampler: the time of a larger step is in proportion.
        self._most = (
            max(MIN_ROWS, recipe.sampling.batch_size // recipe.sampling.group_size)
            if job.method.uses_sampler
            else SFT_ROWS
        )
        self.memory = 0

    def step(self, method: Method, number: int, state: TrainerState) -> tuple[Batch, Metrics, float]:
        """Take a step on few rows. Returns its batch, its metrics and the seconds that a whole step would take."""
        order, engine = self._job.order, self._engine
        rows, start, watch = [], time.perf_counter(), Stopwatch(engine.backend)
        steps_taken = (number - 1) * method.updates if order.steps_per_epoch > number else 0
        draws = (draw[: self._most] for draw in self._job.draws(steps_taken))
        batches: Sequence[Batch] = ()
        for update in range(method.updates):
            with engine.one_step():
                batches = batches or method.collect(engine, draws, state, watch)
                metrics = engine.forward_backward(batches[update], watch)
            self.memory = max(self.memory, engine.backend.peak_memory())
            with watch.stage("optimizer"):
                rows.append(
                    batches[update].metrics | metrics | {"grad_norm": engine.step(learning_rate=0.0)["grad_norm"]}
                )
        fixed, scale = watch.metrics["time/optimizer"], max(1, len(order.rows(1)) / self._most)
        return batches[0], merge_rows(rows), (fixed + (time.perf_counter() - start - fixed) * scale) / len(batches)


def run_trial(job: Job, engine: TokenEngine) -> Trial:
    method, state, stepper = job.method, job.fresh_state(), _Stepper(job, engine)
    batches = []
    for number in (1, 2):  # the first checks the sampler against the scorer, and warms up for the second
        batch, metrics, seconds = stepper.step(method, number, state)
        state.global_step = number
        state.log(metrics)
        batches.append(batch)
    later = method.late_in_training()
    later_seconds = stepper.step(later, 3, state)[2] if later else seconds
    example = job.first_row_episodes() or [next(episode for episode in batches[0].episodes if episode.loss_positions)]

    evaluations, evaluation_seconds = 0, 0.0
    if job.has_held_out:
        start = time.perf_counter()
        tried = method.evaluate(engine, replace(state, global_step=0), EVAL_ROWS).rows
        evaluation_seconds = (time.perf_counter() - start) * len(job.tables["data.eval"]) / tried
        evaluations = 1 + math.ceil(job.steps / state.eval_steps)
    return Trial(
        example,
        [group for batch in batches for group in batch.samples],
        state.log_history,
        job.steps,
        seconds,
        later_seconds,
        evaluations,
        evaluation_seconds,
        stepper.memory,
        engine.backend.name,
    )
