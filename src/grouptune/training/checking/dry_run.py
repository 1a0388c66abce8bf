"""Tries a recipe for a few small steps at a learning rate of 0, and reports what they show."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from grouptune.core.samples import SavedGroup
from grouptune.core.state import Metrics, merge_rows
from grouptune.core.tasks import SOLE_TASK, by_task, run_metrics, task_metrics
from grouptune.data.chat.codec import Codec
from grouptune.doctor.findings import Finding
from grouptune.recipe.settings import Recipe
from grouptune.training.checking.trial import CostEstimate, Trial
from grouptune.training.context import running
from grouptune.training.job import Job
from grouptune.training.task_job import TaskJob

OPEN, CLOSE = "⟦", "⟧"
LOOK_ALIKES = {ord(mark): ascii(mark)[1:-1] for mark in (OPEN, CLOSE)}  # so that the data cannot forge a mark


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
    trial = Trial(job, job.start_engine())
    estimate, is_classifier = trial.run(), recipe.method_spec.head == "score"
    findings, groups, first = trial.findings(), trial.groups, trial.batches[0]
    metrics, sampled = merge_rows(trial.state.log_history), by_task(zip(first.tasks, first.episodes, strict=True))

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


def _marked(codec: Codec, tokens: Sequence[int], trained: Sequence[int]) -> str:
    """Decode tokens with the special ones visible, and put brackets around those at the trained positions."""
    text = ""
    for is_trained, places in groupby(range(len(tokens)), key=set(trained).__contains__):
        piece = codec.show([tokens[place] for place in places]).translate(LOOK_ALIKES)
        text += f"{OPEN}{piece}{CLOSE}" if is_trained else piece
    return text
