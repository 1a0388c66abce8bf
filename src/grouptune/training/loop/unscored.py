"""Stops a run whose rewards give no numbers, which would otherwise finish without having learned.

None is a legitimate score where a reward does not apply, so a gap counts only when it is too long to be chance.
"""

import logging
import math
from collections.abc import Iterable, Sequence

from grouptune.core.episodes import is_missing
from grouptune.core.errors import Outage
from grouptune.core.state import Metrics, TrainerState
from grouptune.core.tasks import naming_task, task_metrics
from grouptune.doctor.log import Dialect
from grouptune.rewards.registry import reward_names
from grouptune.training.job import Job
from grouptune.training.task_job import TaskJob

log = logging.getLogger(__name__)

CHANCE, CHANCE_AT_THE_END = 1e-5, 1e-3  # a gap that is less likely than this stops the run
ENOUGH_PROMPTS = 48  # to say that a reward never applies


def require_scores(
    job: Job, state: TrainerState, unlogged: Sequence[Metrics], batch: Metrics, dialect: Dialect
) -> None:
    """Raise Outage if a reward has given no scores for too long, judging by the log and a new batch's metrics."""
    for name, task in job.tasks.items() if job.recipe.method_spec.needs_rewards else ():
        own = task_metrics(batch, name)
        if "frac_unscored" in own and not own.get("environment/errors"):
            with naming_task(name):
                rows = (task_metrics(row, name) for row in (*state.log_history, *unlogged))
                _require_task_scores(job, task, state, rows, own, dialect)


def _require_task_scores(
    job: Job, task: TaskJob, state: TrainerState, earlier: Iterable[Metrics], batch: Metrics, dialect: Dialect
) -> None:
    weights = zip(reward_names(task.recipe.rewards), task.recipe.rewards, strict=True)
    silent = [name for name, reward in weights if reward.weight and not _has_score(batch, name)]
    if not silent or any(batch[f"rewards/{name}/errors"] for name in silent):  # the runner deals with those
        return
    rows = [row for row in (*earlier, batch) if "frac_unscored" in row]
    updates, is_shuffled = job.method.updates, task.recipe.data.shuffle
    prompts = task.setup.share * job.recipe.run.prompts_per_step
    is_last = state.global_step + updates >= state.max_steps
    has_seen_many = (state.global_step // updates + 1) * prompts >= ENOUGH_PROMPTS
    has_seen_all = state.global_step + updates >= job.steps_per_pass(task)
    is_fair_sample = is_shuffled or has_seen_all  # a file may well be sorted by the reward that applies to its rows

    def has_stopped(shares: Sequence[float], trials: int) -> bool:
        return any(shares) and _chance_of_gap(shares, trials) < (CHANCE_AT_THE_END if is_last else CHANCE)

    shares = {name: [_has_score(row, name) for row in rows] for name in silent}
    never = [name for name in silent if not any(shares[name])]
    stopped = [name for name in silent if has_stopped(shares[name], 1)]
    dead: list[str] = []
    if batch["frac_unscored"] == 1:  # nothing is learned from this batch
        scored = [1 - row["frac_unscored"] for row in rows]
        if not any(scored) and (is_last or (has_seen_many and is_fair_sample)):
            dead = silent
        elif has_stopped(scored, max(1, int(prompts))):
            stopped, dead = silent, silent if is_shuffled else []
    if not dead and dialect != "trl":  # TRL runs such a script to its end, and it learns from its other rewards
        is_due = (has_seen_many and has_seen_all) or (is_last and (has_seen_all or (has_seen_many and is_shuffled)))
        dead = (never if is_due else []) or (stopped if is_shuffled else [])
    if dead:
        raise Outage(f"{_describe(dead, rows)} Mend it, or have it return 0 where that is meant.")
    for names in filter(None, (never, stopped) if is_last else ()):
        log.warning(_describe(names, rows))


def _has_score(row: Metrics, name: str) -> bool:
    return not is_missing(row.get(f"rewards/{name}/mean"))


def _chance_of_gap(shares: Sequence[float], trials: int) -> float:
    """Estimate the chance that the latest steps all lack a score by luck, given how often earlier steps had one.

    Each share is the fraction of a step's `trials` that got a score. The estimate is Laplace's rule of succession.
    """
    end = max(index for index, share in enumerate(shares) if share) + 1
    earlier, misses = end * trials, (end - sum(shares[:end])) * trials
    return math.prod((misses + 1 + more) / (earlier + 2 + more) for more in range((len(shares) - end) * trials))


def _describe(names: Sequence[str], rows: Sequence[Metrics]) -> str:
    subject = f"Reward {names[0]!r} has" if len(names) == 1 else f"The rewards {' and '.join(map(repr, names))} have"
    if any(_has_score(row, name) for row in rows for name in names):
        return f"{subject} stopped giving scores: every answer now gets None or NaN."
    return f"{subject} given only None or NaN, and never a score."
