"""What a recipe's run notes in its folder, and recalls from it, before its next step."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from grouptune.core.errors import InputError
from grouptune.core.state import TrainerState
from grouptune.engine.parallel.workers import Workers
from grouptune.models.loading.pretrained import FINGERPRINTER
from grouptune.recipe.loading import unset_values
from grouptune.recipe.settings import Recipe
from grouptune.runs.checkpoints import best_saved_step, checkpoint_path
from grouptune.runs.folder import LOCK_FILE, RunFolder, locked
from grouptune.runs.record import SavedRun
from grouptune.training.host import BestRule
from grouptune.training.job import Job
from grouptune.training.trained_rows import record_trained_rows


def run_folder(recipe: Recipe) -> RunFolder:
    """Return the recipe's output folder, ready to be checked against the recipe and to record it."""
    return RunFolder(SavedRun.of(recipe.model_dump(), unset_values(recipe)), FINGERPRINTER)


@contextmanager
def locked_for_all(run: Path, workers: Workers) -> Iterator[None]:
    """Hold the lock of the folder `run` on rank 0, and raise InputError unless all workers share that folder."""
    with workers.enter_on_rank_zero(lambda: locked(run)):
        if workers.count > 1:
            _require_shared(run, workers)
        yield


def _require_shared(run: Path, workers: Workers) -> None:
    """Test with a new file of rank 0's, because a mere copy of the folder would have all the older ones."""
    marker = workers.on_rank_zero(lambda: run.absolute() / f"{LOCK_FILE}-{uuid.uuid4().hex}")
    workers.on_rank_zero(marker.touch)
    # Listing a folder makes NFS look again. Workers read by their own path, and write by rank 0's.
    sees = workers.gather(all(place.is_dir() and marker.name in os.listdir(place) for place in (run, marker.parent)))
    workers.on_rank_zero(marker.unlink)
    if not all(sees):
        raise InputError(
            f"output_dir {marker.parent} must be on a file system that all machines share, at the same path: "
            f"worker {sees.index(False)} does not see it"
        )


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
