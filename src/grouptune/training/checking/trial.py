"""Takes the trial steps of `check`, as large as the device can afford, and scales their cost up to a whole run."""

import math
import time
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from grouptune.core.samples import SavedGroup
from grouptune.core.state import Metrics, merge_rows
from grouptune.core.tasks import by_task
from grouptune.doctor.findings import Finding
from grouptune.doctor.log import RunLog
from grouptune.doctor.preflight import preflight
from grouptune.doctor.settings import KnownSettings
from grouptune.engine.engine import TokenEngine
from grouptune.methods.protocol import Batch, Method
from grouptune.rollouts.lookahead import draws_in_flight
from grouptune.training.checking.peak_memory import peak_memory
from grouptune.training.disk import DiskUse, disk_use, require_room
from grouptune.training.job import Job
from grouptune.training.loop.step import Progress, take_step

# The rows of a full trial step, unless the sampler's batch holds more groups, and of a full trial evaluation.
GROUPS, SFT_ROWS, EVAL_ROWS = 4, 32, 64
FEWEST_ROWS, FEWEST_EVAL_ROWS = 2, 16
BY_CHANCE = ("dead_reward", "no_signal", "no_gradient")  # findings that a few groups can show in a sound recipe
STEP_SECONDS = 30  # what a step may take, if it had to start with fewer rows than the full number


@dataclass(frozen=True)
class CostEstimate:
    """Holds the time, memory and disk that a whole run is expected to take."""

    steps: int
    first_step_seconds: float
    later_step_seconds: float  # once the policy's answers have grown alike
    evaluations: int
    evaluation_seconds: float
    memory: int  # in bytes
    device: str
    disk: DiskUse

    @property
    def step_seconds(self) -> float:
        return (self.first_step_seconds + self.later_step_seconds) / 2

    @property
    def seconds(self) -> float:
        return self.steps * self.step_seconds + self.evaluations * self.evaluation_seconds


class Trial:
    """Trains a job for a few small steps at a learning rate of 0, and keeps their log and their batches.

    A large model on a slow device gets fewer rows in a step. It then takes more steps only while the rewards seem to
    give no signal, so that such a finding rests on as many groups as ever.
    """

    def __init__(self, job: Job, engine: TokenEngine) -> None:
        self._job, self._engine, self._progress = job, engine, Progress()
        self.state, self.batches = job.fresh_state(), list[Batch]()
        sampling, self._real_rows, self._rows_tried = job.recipe.sampling, len(job.order.rows(1)), 0
        self._most = max(GROUPS, sampling.batch_size // sampling.group_size) if job.method.uses_sampler else SFT_ROWS
        self._full = min(self._most, self._real_rows)

    @property
    def groups(self) -> list[SavedGroup]:
        """The groups that have been sampled. A student's are left out, since rewards do not judge them."""
        needs_rewards = self._job.recipe.method_spec.needs_rewards
        return [group for batch in self.batches for group in batch.samples] if needs_rewards else []

    def findings(self) -> list[Finding]:
        """Return what the doctor finds in the steps so far."""
        facts, state = KnownSettings.of_recipe(self._job.recipe.model_dump()), {"log_history": self.state.log_history}
        return preflight(RunLog.from_state(state, "the trial", "recipe", facts), self.groups)

    def run(self) -> CostEstimate:
        """Take the steps and a small evaluation, and return what the whole run will cost."""
        job, engine, sampling = self._job, self._engine, self._job.recipe.sampling
        disk = disk_use(engine, job.recipe.run, self.state)
        require_room(Path(job.recipe.output_dir), engine, job.recipe.run, self.state)
        engine.start_training(job.steps)
        other_answers = (sampling.group_size - 1) * sampling.max_tokens if engine.plan.samples else 0
        rows = self._affordable_rows(3 * (engine.plan.longest_episode + other_answers), FEWEST_ROWS, self._most)
        # The first step checks the sampler against the scorer, and warms up for the second.
        row_seconds = self._logged_step(rows) * job.method.updates / self._real_rows
        rows = max(rows, min(self._most, int(STEP_SECONDS / row_seconds)))
        seconds = self._logged_step(rows)
        while rows < self._full and self._rows_tried < 2 * self._full and self._may_be_unlucky():
            self._logged_step(rows)
        mean_rows = self._rows_tried / len(self.batches)
        later = job.method.late_in_training() if rows >= self._full else None
        later_seconds = self._step(later, rows)[2] if later else seconds
        evaluations = 1 + math.ceil(job.steps / self.state.eval_steps) if job.has_held_out else 0
        evaluation_seconds = self._evaluation_seconds() if evaluations else 0.0
        batches, scale = self.batches[1:] if job.recipe.tasks else self.batches, self._real_rows / mean_rows
        memory = peak_memory(engine, batches, scale, job.steps, max(1, self._full / rows))
        return CostEstimate(
            job.steps, seconds, later_seconds, evaluations, evaluation_seconds, memory, engine.backend.name, disk
        )

    def _may_be_unlucky(self) -> bool:
        return bool(self.groups) and any(finding.code in BY_CHANCE for finding in self.findings())

    def _affordable_rows(self, tokens: int, fewest: int, most: int) -> int:
        """Return how many rows the device can soon compute, if each costs a forward pass over this many tokens."""
        operations = 2 * self._engine.policy.model.num_parameters() * max(1, tokens)
        return max(fewest, int(min(most, self._engine.backend.runtime.trial_operations / operations)))

    def _logged_step(self, rows: int) -> float:
        batch, metrics, seconds = self._step(self._job.method, rows)
        self.batches.append(batch)
        self.state.global_step = len(self.batches)
        self.state.log(metrics)
        self._rows_tried += min(rows, self._real_rows)
        return seconds

    def _step(self, method: Method[Any], rows: int) -> tuple[Batch, Metrics, float]:
        """Take all the updates on one small batch, and return it, its metrics and the time of a full-sized update."""
        job, taken, start = self._job, self.state.global_step, time.perf_counter()
        is_new = job.order.steps_per_epoch > taken + 1  # an epoch's last step may be short
        draws = job.draws(taken * method.updates if is_new else 0)
        drawn, seen = next(draws), 0 if is_new else self._rows_tried % self._real_rows
        tried = [*drawn[seen:], *drawn[:seen]][:rows]
        if job.recipe.tasks and not taken:  # every task gets enough rows to be judged by, whatever its weight
            spare = by_task((row.task, row) for row in next(draws)).values()
            tried = [row for each in zip(*spare, strict=True) for row in each][: rows * len(spare)]
        draws = chain([tried], draws)
        updates = [
            take_step(job.recipe, method, self._engine, self.state, self._progress, draws, lambda _: None, 0.0)
            for _ in range(method.updates)
        ]
        logs, scale = [metrics for _, metrics in updates], max(1, self._real_rows / rows)
        fixed = sum(metrics["time/optimizer"] for metrics in logs)
        whole, waiting = fixed + (time.perf_counter() - start - fixed) * scale, logs[0].get("time/waiting", 0) * scale
        # The trial waits for all its episodes. With staleness, the steps whose episodes are open together share a wait.
        in_flight = draws_in_flight(job.recipe.sampling.max_staleness, method.updates)
        overlap = max(1, min(in_flight, self._most / self._real_rows))
        return updates[0][0], merge_rows(logs), max(whole - waiting, whole / overlap) / len(logs)

    def _evaluation_seconds(self) -> float:
        """Evaluate a few held-out rows, and return the time that all of them would take."""
        job, start = self._job, time.perf_counter()
        rows = self._affordable_rows(self._engine.plan.longest_episode, FEWEST_EVAL_ROWS, EVAL_ROWS)
        tried = job.method.evaluate(self._engine, replace(self.state, global_step=0), rows).rows
        held_out_rows = sum(len(task.held_out.table) for task in job.tasks.values() if task.held_out)
        return (time.perf_counter() - start) * held_out_rows / tried
