"""Trains a recipe in its output folder: checks that the two belong together, resumes, and saves the final model."""

import logging
from dataclasses import dataclass
from pathlib import Path

from grouptune.core.errors import InputError
from grouptune.core.files import writing_folder
from grouptune.core.state import TrainerState
from grouptune.engine.parallel.workers import Workers
from grouptune.models.loading.pretrained import FINGERPRINTER, ModelInfo, base_model_name
from grouptune.recipe.loading import unset_values
from grouptune.recipe.settings import Recipe
from grouptune.runs.checkpoints import (
    Checkpoint,
    best_saved_step,
    checkpoint_path,
    copy_model,
    final_model,
    keep_added_files,
    latest_checkpoint,
    remove_unfinished,
)
from grouptune.runs.folder import RunFolder, has_progress, model_source
from grouptune.runs.record import SavedRun
from grouptune.training.context import locked_for_all, on_workers
from grouptune.training.disk import require_room
from grouptune.training.job import Job, model_info
from grouptune.training.loop.host import BestRule, RecipeHost
from grouptune.training.loop.loop import Loop
from grouptune.training.loop.reporter import REPORT_FILE
from grouptune.training.loop.trackers import Trackers, tracker_callbacks
from grouptune.training.trained_rows import record_trained_rows

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    """Holds where a finished run's model is, and the run's log."""

    model_dir: Path  # loads with from_pretrained
    log_history: list[dict[str, float]]  # as in trainer_state.json


def run_recipe(recipe: Recipe) -> Result:
    """Train a recipe to its end, going on from the newest checkpoint in its output folder if there is one."""
    with on_workers(recipe) as workers:
        run = RecipeRun(recipe, workers)
        if run.has_finished():  # this needs no lock, so a finished run may be read-only
            log.info(f"{run.folder.path} has finished already. The model is in {run.folder.final}")
        else:
            run.train()
    return Result(run.folder.final, TrainerState.read(run.folder.final).log_history)


class RecipeRun:
    """Pairs a recipe's job with its output folder. All workers make one, and call the same methods on it.

    Making it reads the rows and raises InputError if the folder holds a different run, but writes nothing.
    `info` describes the starting model, if that cannot be loaded by the recipe's name for it yet.
    """

    def __init__(self, recipe: Recipe, workers: Workers, info: ModelInfo | None = None) -> None:
        self._workers = workers
        workers.on_rank_zero(_output_folder(recipe).check_settings)  # before the rows, which can take minutes
        if info is None:
            info = model_info(recipe)
            if workers.on_rank_zero(lambda: _begins_on_an_adapter(recipe)):
                recipe = recipe.changed(optimizer=recipe.optimizer.or_rate(recipe.method_spec.learning_rates[1]))
        self.folder, self.job = _output_folder(recipe), Job(recipe, info, workers=workers)
        self._digests, self._steps = self.job.digests(), self.job.steps
        workers.on_rank_zero(lambda: self.folder.check_data(self._digests))
        self._final = workers.on_rank_zero(lambda: final_model(self.folder.final))

    def has_finished(self) -> bool:
        """Return whether the folder's final model is the one that the recipe would end with."""
        if self._final is None or self._final.step != self._steps:
            return self._final is not None and self._final.stopped_by in self.job.recipe.run.stop_on
        return not self._workers.on_rank_zero(self.folder.picks_another_model)

    def resume_point(self) -> Checkpoint | None:
        """Return the checkpoint to go on from, or None for a new run. Raise InputError if the run cannot go on."""
        path, resume = self.folder.path, self._workers.on_rank_zero(lambda: latest_checkpoint(self.folder.path))
        if (done := max((saved.step for saved in (self._final, resume) if saved), default=0)) > self._steps:
            raise InputError(f"{path} has taken {done} steps already, more than the {self._steps} asked for")
        if resume is None and (self._final or self._workers.on_rank_zero(self.folder.has_finished)):
            raise InputError(f"{path} has finished, and has no checkpoint to go on from; set another output_dir")
        return resume

    def train(self) -> None:
        """Lock the folder, take the steps that are left, and write the final model."""
        job, folder, workers = self.job, self.folder, self._workers
        callbacks = tracker_callbacks(job.recipe) if workers.is_first else []
        with locked_for_all(folder.path, workers):
            workers.on_rank_zero(folder.check_settings)  # another run may have used it meanwhile
            workers.on_rank_zero(lambda: folder.check_data(self._digests))
            self._final = workers.on_rank_zero(lambda: final_model(folder.final))
            if self.has_finished():
                return
            resume = self.resume_point()
            engine = job.start_engine(resume)
            trackers = Trackers(job.recipe, callbacks, engine.model)
            loop = Loop(job, engine, host := RecipeHost(job, trackers), resume)
            self._recall_best(loop.state, host.best)
            workers.on_rank_zero(lambda: remove_unfinished(folder.path))
            workers.on_rank_zero(lambda: require_room(folder.path, engine, job.recipe.run, loop.state))
            workers.on_rank_zero(lambda: self._record_start(is_resumed=loop.state.global_step > 0))
            with trackers.open():
                loop.run()
                with workers.enter_on_rank_zero(lambda: writing_folder(folder.final)) as final:
                    workers.on_rank_zero(lambda: copy_model(self._result(loop.state), final))
                    loop.write_manifest(final, loop.stopped_by)
                    workers.on_rank_zero(lambda: keep_added_files(folder.final, final))
        log.info(f"The model is in {folder.final}, and the report is {folder.path / REPORT_FILE}")

    def _result(self, state: TrainerState) -> Path:
        """Return the checkpoint with the model that the run ends with: its best if it keeps one, or else its last."""
        best = Path(state.best_model_checkpoint) if state.best_model_checkpoint else None
        return best if best and best.is_dir() else checkpoint_path(self.folder.path, state.global_step)

    def _recall_best(self, state: TrainerState, rule: BestRule | None) -> None:
        """Set the state's best step from the log, since the checkpoint may have chosen its best by another metric."""
        path = self.folder.path
        best = rule and self._workers.on_rank_zero(
            lambda: best_saved_step(state, path, rule.metric, rule.higher_is_better)
        )
        state.best_global_step, state.best_metric = best or (None, None)
        state.best_model_checkpoint = str(checkpoint_path(path, best[0])) if best else None

    def _record_start(self, is_resumed: bool) -> None:
        self.folder.record(self._digests, self.job.has_plain_prompts(), self.job.shared_tools())
        for name, task in self.job.tasks.items():
            record_trained_rows(name, task.tables["data.train"], task.recipe, is_resumed)


def _output_folder(recipe: Recipe) -> RunFolder:
    return RunFolder(SavedRun.of(recipe.model_dump(), unset_values(recipe)), FINGERPRINTER)


def _begins_on_an_adapter(recipe: Recipe) -> bool:
    """Return whether a new run continues training a saved adapter, even if its recipe has no [adapter] table."""
    name, revision = recipe.model.name, recipe.model.revision
    return not has_progress(Path(recipe.output_dir)) and bool(base_model_name(model_source(name), revision))
