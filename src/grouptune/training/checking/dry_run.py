"""Tries a recipe for a few small steps at a learning rate of 0, and estimates what the whole run will cost."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from grouptune.core.samples import SavedGroup
from grouptune.core.state import Metrics, TrainerState, merge_rows
from grouptune.core.tasks import SOLE_TASK, by_task, run_metrics, task_metrics
from grouptune.data.chat.codec import Codec
from grouptune.doctor.findings import Finding
from grouptune.doctor.log import RunLog
from grouptune.doctor.preflight import preflight
from grouptune.doctor.settings import KnownSettings
from grouptune.engine.engine import TokenEngine
from grouptune.methods.protocol import Batch, Method
from grouptune.recipe.settings import Recipe
from grouptune.rollouts.lookahead import draws_in_flight
from grouptune.training.checking.peak_memory import peak_memory
from grouptune.training.context import running
from grouptune.training.disk import DiskUse, disk_use, require_room
from grouptune.training.job import Job
from grouptune.training.loop.step import Progress, take_step
from grouptune.training.task_job import TaskJob

MIN_ROWS = 4
SFT_ROWS = 32
EVAL_ROWS = 64
OPEN, CLOSE = "⟦", "⟧"
LOOK_ALIKES = {ord(mark): ascii(mark)[1:-1] for mark in (OPEN, CLOSE)}  # so that the data cannot forge a mark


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


@dataclass(frozen=True)
class CheckResult:
    """Holds what a dry run of a recipe showed: the doctor's findings, sampled answers, metrics, time and memory."""

    findings: list[Finding]
    metrics: Metrics  # the means over the trial steps, named as in a run's log
    samples: Sequence[SavedGroup]  # empty unless the method learns from rewards
    estimate: CostEstimate
    example: list[str]  # each episode of one row as the model reads it, with the trained tokens in ⟦ ⟧
    spelt_out: list[str]  # special tokens whose text is in the example, and is read as ordinary text
    unread_columns: list[str]
    dropped_fields: list[str]  # a sentence for each part of the chats that the chat template leaves out
    # Of a mixture: each task's own result, which alone has the four fields above.
    tasks: Mapping[str, "CheckResult"] = field(default_factory=dict)


@running()
def check_recipe(recipe: Recipe) -> CheckResult:
    """Take a few steps of a recipe at a learning rate of 0, and return what they show. Nothing is written."""
    job = Job(recipe)
    state, batches, estimate = _try_steps(job, job.start_engine())
    # A student's samples are not judged by their rewards.
    groups = [group for batch in batches for group in batch.samples] if recipe.method_spec.needs_rewards else []
    facts, is_classifier = KnownSettings.of_recipe(recipe.model_dump()), recipe.method_spec.head == "score"
    findings = preflight(RunLog.from_state({"log_history": state.log_history}, "the trial", "recipe", facts), groups)
    metrics, sampled = merge_rows(state.log_history), by_task(zip(batches[0].tasks, batches[0].episodes, strict=True))

    def result_of(name: str, task: TaskJob) -> CheckResult:
        trained = (episode.branches for episode in sampled.get(name, ()) if episode.loss_positions)
        example, codec = task.first_row_episodes() or next(trained, []), task.codec
        return CheckResult(
            findings=[finding for finding in findings if finding.task == name],
            metrics=run_metrics(metrics) | task_metrics(metrics, name),
            samples=[group for group in groups if group.task == name],
            estimate=estimate,
            example=[_marked(codec, each.tokens, () if is_classifier else each.loss_positions) for each in example],
            spelt_out=sorted({token for episode in example for token in codec.spelt_out(episode.tokens)}),
            unread_columns=task.train.unread_columns() if task.train else [],
            dropped_fields=task.left_out(),
        )

    tasks = {name: result_of(name, task) for name, task in job.tasks.items()}
    return tasks.get(SOLE_TASK) or CheckResult(findings, metrics, groups, estimate, [], [], [], [], tasks)


def _try_steps(job: Job, engine: TokenEngine) -> tuple[TrainerState, list[Batch], CostEstimate]:
    """Take two or three small steps and a small evaluation. Return their log, their batches and the run's cost."""
    state, progress, sampling = job.fresh_state(), Progress(), job.recipe.sampling
    disk = disk_use(engine, job.recipe.run, state)
    require_room(Path(job.recipe.output_dir), engine, job.recipe.run, state)
    engine.start_training(job.steps)
    # Try one full batch of the sampler, and scale its time up to a whole step.
    rows = max(MIN_ROWS, sampling.batch_size // sampling.group_size) if job.method.uses_sampler else SFT_ROWS
    scale = max(1, len(job.order.rows(1)) / rows)
    # The trial waits for all its episodes. With staleness, the steps whose episodes are open together share one wait.
    overlap = max(1, min(draws_in_flight(sampling.max_staleness, job.method.updates), rows / len(job.order.rows(1))))

    def step(method: Method[Any]) -> tuple[Batch, Metrics, float]:
        """Take all the updates on one small batch, and return it, its metrics and the time of a full-sized update."""
        taken, start = state.global_step, time.perf_counter()
        steps_taken = taken * method.updates if job.order.steps_per_epoch > taken + 1 else 0  # the last may be short
        draws = job.draws(steps_taken)
        tried = next(draws)[:rows]
        if job.recipe.tasks and not taken:  # every task gets enough rows to be judged by, whatever its weight
            spare = by_task((row.task, row) for row in next(draws)).values()
            tried = [row for each in zip(*spare, strict=True) for row in each][: rows * len(spare)]
        draws = chain([tried], draws)
        updates = [
            take_step(job.recipe, method, engine, state, progress, draws, lambda _: None, 0.0)
            for _ in range(method.updates)
        ]
        logs = [metrics for _, metrics in updates]
        fixed = sum(metrics["time/optimizer"] for metrics in logs)
        whole, waiting = fixed + (time.perf_counter() - start - fixed) * scale, logs[0].get("time/waiting", 0) * scale
        return updates[0][0], merge_rows(logs), max(whole - waiting, whole / overlap) / len(logs)

    batches = []
    for number in (1, 2):  # the first checks the sampler against the scorer, and warms up for the second
        batch, metrics, seconds = step(job.method)
        state.global_step = number
        state.log(metrics)
        batches.append(batch)
    later_seconds = step(later)[2] if (later := job.method.late_in_training()) else seconds
    evaluations, evaluation_seconds = 0, 0.0
    if job.has_held_out:
        held_out_rows = sum(len(task.held_out.table) for task in job.tasks.values() if task.held_out)
        start = time.perf_counter()
        tried = job.method.evaluate(engine, replace(state, global_step=0), EVAL_ROWS).rows
        evaluation_seconds = (time.perf_counter() - start) * held_out_rows / tried
        evaluations = 1 + math.ceil(job.steps / state.eval_steps)
    memory = peak_memory(engine, batches[1:] if job.recipe.tasks else batches, scale, job.steps)
    estimate = CostEstimate(
        job.steps, seconds, later_seconds, evaluations, evaluation_seconds, memory, engine.backend.name, disk
    )
    return state, batches, estimate


def _marked(codec: Codec, tokens: Sequence[int], trained: Sequence[int]) -> str:
    """Decode tokens with the special ones visible, and put brackets around those at the trained positions."""
    text = ""
    for is_trained, places in groupby(range(len(tokens)), key=set(trained).__contains__):
        piece = codec.show([tokens[place] for place in places]).translate(LOOK_ALIKES)
        text += f"{OPEN}{piece}{CLOSE}" if is_trained else piece
    return text
