"""Try a recipe without training it: two small steps at a learning rate of 0, and nothing is written."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from grouptune.model.hardware import memory_in_use
from grouptune.runlog.samples import SavedGroup
from grouptune.runlog.state import Metrics, merge_rows
from grouptune.training.job import Job
from grouptune.training.learner import Learner
from grouptune.training.method import Stopwatch
from grouptune.training.optimizer import Optimizer

MIN_ROWS = 4
SFT_ROWS = 32
EVAL_ROWS = 32


@dataclass(frozen=True)
class Trial:
    context: str  # of one episode, as the model reads it
    trained: str  # and the tokens of it that carry loss
    groups: Sequence[SavedGroup]
    log_history: list[Metrics]
    steps: int
    step_seconds: float
    evaluations: int
    evaluation_seconds: float
    memory: int  # in bytes
    device: str


def run_trial(job: Job, learner: Learner) -> Trial:
    recipe, method, state = job.recipe, job.method, job.fresh_state()
    scorer = learner.scorer()
    frozen = recipe.optimizer.model_copy(update={"learning_rate": 0.0, "schedule": "constant", "schedule_kwargs": {}})
    optimizer = Optimizer(learner.weights, frozen, job.steps, learner.dtype == torch.float16)
    # One full batch of the sampler: the time of a larger step is in proportion.
    most = max(MIN_ROWS, recipe.sampling.batch_size // recipe.sampling.group_size) if recipe.rewards else SFT_ROWS
    whole = len(job.order.rows(1))

    groups: list[SavedGroup] = []
    memory = 0
    for number in (1, 2):  # the first checks the sampler against the scorer, and warms up for the second
        rows, start = [], time.perf_counter()
        watch = Stopwatch(learner.policy.device)
        draws = (draw[:most] for draw in job.order.draws(number if job.order.steps_per_epoch > 2 else 1))
        batches = method.collect(learner.policy, draws, state, watch, learner.tape)
        for batch in batches:
            rows.append(batch.metrics | scorer.backward(batch, watch, optimizer.scale, check=number == 1))
            memory = max(memory, memory_in_use(learner.policy.device))
            with watch.stage("optimizer"):
                rows[-1]["grad_norm"] = optimizer.step(1)["grad_norm"]
        fixed = watch.metrics["time/optimizer"]
        seconds = (fixed + (time.perf_counter() - start - fixed) * whole / min(whole, most)) / len(batches)
        state.global_step = number
        state.log(merge_rows(rows))
        groups += batches[0].samples
        if number == 1:
            episode = batches[0].episodes[0]

    evaluations, evaluation_seconds = 0, 0.0
    if job.has_held_out:
        start = time.perf_counter()
        tried = method.evaluate(learner.policy, replace(state, global_step=0), learner.token_budget, EVAL_ROWS).rows
        evaluation_seconds = (time.perf_counter() - start) * len(job.tables["data.eval"]) / tried
        evaluations = 1 + math.ceil(job.steps / state.eval_steps)
    decode = job.codec.tokenizer.decode
    return Trial(
        decode(episode.tokens[: episode.chosen[0]]),
        decode(episode.chosen_tokens),
        groups,
        state.log_history,
        job.steps,
        seconds,
        evaluations,
        evaluation_seconds,
        memory,
        f"{learner.policy.device.type}, {str(learner.dtype).removeprefix('torch.')}",
    )
