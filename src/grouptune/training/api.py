"""Defines the public functions that train, check and use a recipe, which the command line also calls."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import overload

from transformers import TrainerCallback

from grouptune.core.errors import InputError
from grouptune.core.files import writing_folder
from grouptune.core.samples import SavedAnswer
from grouptune.core.state import TrainerState
from grouptune.engine.parallel.workers import launched_workers, propagating_failures
from grouptune.engine.startup.starting import load_engine
from grouptune.recipe.loading import RecipeSource
from grouptune.recipe.settings import Recipe
from grouptune.runs.checkpoints import Checkpoint, final_model, keep_added_files, latest_checkpoint
from grouptune.runs.folder import RunFolder
from grouptune.training.check import CheckResult, check_recipe, score_answers
from grouptune.training.evaluation import evaluate_model
from grouptune.training.host import RecipeHost
from grouptune.training.job import Job, model_info
from grouptune.training.loop import Loop
from grouptune.training.recipes import open_recipe
from grouptune.training.reporter import REPORT_FILE
from grouptune.training.run_context import running
from grouptune.training.run_start import locked_for_all, recall_best, record_start, run_folder
from grouptune.training.trackers import Trackers, tracker_callbacks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    model_dir: Path  # loads with from_pretrained
    log_history: list[dict[str, float]]  # as in trainer_state.json


def train(recipe: RecipeSource, *overrides: str) -> Result:
    """Run a recipe, given as a TOML file, a dict or a run's folder, to its end. A run that was stopped goes on."""
    return run_recipe(open_recipe(recipe, overrides))


@running()
def run_recipe(settings: Recipe) -> Result:
    folder, workers = run_folder(settings), launched_workers(settings.model.device)
    with propagating_failures(workers):
        workers.on_rank_zero(folder.check_settings)
        job = Job(settings, model_info(settings), workers=workers)
        digests, steps = job.digests(), job.steps
        workers.on_rank_zero(lambda: folder.check_data(digests))

        # A finished run needs no lock, and so may be read-only.
        if has_finished(job, workers.on_rank_zero(lambda: final_model(folder.final))):
            log.info(f"{folder.path} has finished already. The model is in {folder.final}")
            return Result(folder.final, TrainerState.read(folder.final).log_history)
        callbacks = tracker_callbacks(settings) if workers.is_first else []
        with locked_for_all(folder.path, workers):
            workers.on_rank_zero(lambda: folder.check(digests))  # another run may have used the folder meanwhile
            final = workers.on_rank_zero(lambda: final_model(folder.final))
            if not has_finished(job, final):
                _run(job, folder, workers.on_rank_zero(lambda: resume_point(folder, final, steps)), digests, callbacks)
    return Result(folder.final, TrainerState.read(folder.final).log_history)


def has_finished(job: Job, final: Checkpoint | None) -> bool:
    if final is None or final.step != job.steps:
        return final is not None and final.stopped_by in job.recipe.run.stop_on
    return not job.workers.on_rank_zero(run_folder(job.recipe).picks_another_model)


def resume_point(folder: RunFolder, final: Checkpoint | None, steps: int) -> Checkpoint | None:
    resume = latest_checkpoint(folder.path)
    if (done := max((saved.step for saved in (final, resume) if saved), default=0)) > steps:
        raise InputError(f"{folder.path} has taken {done} steps already, more than the {steps} asked for")
    if resume is None and (final or folder.has_finished()):
        raise InputError(f"{folder.path} has finished, and has no checkpoint to go on from; set another output_dir")
    return resume


def _run(
    job: Job, folder: RunFolder, resume: Checkpoint | None, digests: dict[str, str], callbacks: list[TrainerCallback]
) -> None:
    engine, workers = load_engine(job.engine_plan(resume.token_budget if resume else None)), job.workers
    trackers = Trackers(job.recipe, callbacks, engine.model)
    loop = Loop(job, engine, host := RecipeHost(job, trackers), resume)
    recall_best(job, folder, loop.state, host.best)
    workers.on_rank_zero(lambda: record_start(job, folder, loop.state, digests))
    with trackers.open():
        loop.run()
        with workers.enter_on_rank_zero(lambda: writing_folder(folder.final)) as final:
            engine.save(final)
            loop.write_manifest(final, loop.stopped_by)
            workers.on_rank_zero(lambda: keep_added_files(folder.final, final))
    log.info(f"The model is in {folder.final}, and the report is {folder.path / REPORT_FILE}")


@running()
def evaluate(
    recipe: RecipeSource, *overrides: str, predictions: str | os.PathLike[str] | None = None
) -> dict[str, float]:
    """Score the held-out rows of a recipe, a run folder or a checkpoint. The metrics have their names in the log.

    The model is the run's newest, or `model.name` if that is overridden. If a recipe has no run, it is `model.name`
    too, with a warning and the entry "is_starting_model". The answers are saved in the run's folder, or in the .jsonl
    or .csv file `predictions`.
    """
    return evaluate_model(recipe, overrides, None if predictions is None else Path(predictions))


@overload
def check(recipe: RecipeSource, *overrides: str) -> CheckResult: ...


@overload
def check(recipe: RecipeSource, *overrides: str, answers: str | os.PathLike[str]) -> dict[str, SavedAnswer]: ...


def check(
    recipe: RecipeSource, *overrides: str, answers: str | os.PathLike[str] | None = None
) -> CheckResult | dict[str, SavedAnswer]:
    """Try a recipe without training it, and return the findings, sampled answers, metrics and estimated cost.

    With a file of `answers`, load no weights, and return each answer with its rewards under its file and line.
    """
    settings = open_recipe(recipe, overrides)
    return check_recipe(settings) if answers is None else score_answers(settings, Path(answers))
