"""What a recipe's run notes in its folder, and recalls from it, before its next step."""

from grouptune.core.state import TrainerState
from grouptune.runs.best import best_saved_step
from grouptune.runs.checkpoints import checkpoint_path
from grouptune.runs.folder import RunFolder
from grouptune.training.host import BestRule
from grouptune.training.job import Job
from grouptune.training.trained_rows import record_trained_rows


def recall_best(job: Job, folder: RunFolder, state: TrainerState, rule: BestRule | None) -> None:
    """Set the `best_` fields of `state` by `rule`. Those of a checkpoint may be by another rule, or by none."""
    state.best_global_step = state.best_metric = state.best_model_checkpoint = None
    if rule is None:
        return
    if best := job.workers.on_rank_zero(
        lambda: best_saved_step(state, folder.path, rule.metric, rule.higher_is_better)
    ):
        state.best_global_step, state.best_metric = best
        state.best_model_checkpoint = str(checkpoint_path(folder.path, best[0]))


def record_start(job: Job, folder: RunFolder, state: TrainerState, digests: dict[str, str]) -> None:
    """Write the recipe, what it is built on, and the hashes of the training rows. Only rank 0 calls this."""
    folder.record(digests, job.has_plain_prompts())
    record_trained_rows(job.tables["data.train"], job.recipe, is_resumed=state.global_step > 0)
