"""Scores a saved model on held-out rows, and saves its predictions."""

import logging
import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from grouptune.core.episodes import Row
from grouptune.core.errors import InputError
from grouptune.core.samples import SavedGroup
from grouptune.core.state import Metrics, TrainerState
from grouptune.core.tables import texts_in, within_task
from grouptune.core.tasks import by_task
from grouptune.data.layouts.layout import with_chats_split
from grouptune.data.layouts.template import CompletionTemplate
from grouptune.methods.protocol import timed_evaluation
from grouptune.recipe.loading import RecipeSource, override_key
from grouptune.recipe.settings import Recipe
from grouptune.runs.record import SavedRun, named_run
from grouptune.training.context import on_workers
from grouptune.training.inference.predictions import Record, check_target, records, write_predictions
from grouptune.training.inference.saved_model import SavedModel, find_model
from grouptune.training.job import Job
from grouptune.training.task_job import TaskJob

log = logging.getLogger(__name__)

PREDICTIONS_FOLDER = "predictions"


def evaluate_model(source: RecipeSource, overrides: Sequence[str], file: Path | None) -> Metrics:
    """Return a saved model's held-out metrics, and write its predictions to `file` or into the run's folder."""
    model = find_model(source, overrides)
    recipe, keys = model.recipe, set(map(override_key, overrides))
    if not recipe.has_held_out:
        raise InputError("there are no held-out rows to evaluate on; set data.eval or data.hold_out")
    if file:
        sources = [task.data.model_dump(include={"train", "eval"}) for task in recipe.by_task.values()]
        check_target(file, [path for _, path in texts_in(sources)])
    with on_workers(recipe) as workers:
        job = Job(recipe, model.info(), for_training=False, workers=workers)
        if file and not job.method.uses_sampler:
            raise InputError(
                "this evaluation writes no answers, so there are no predictions. "
                "For SFT, add a [[rewards]] table; or use `grouptune generate`"
            )
        if not any(within_task(key).startswith(("data", "environment", "agent")) for key in keys):
            _warn_of_other_rows(job)
        log.info(f"Evaluating {model.name}")
        evaluation = timed_evaluation(job.method, model.engine(job), TrainerState(), job.recipe.run.prompts_per_step)
        if evaluation.samples:
            workers.on_rank_zero(lambda: _save(model, job, evaluation.samples, file))
    if not model.is_untrained:
        return evaluation.metrics
    state = "holds no trained model" if os.path.exists(recipe.output_dir) else "does not exist"
    log.warning(
        f"output_dir {recipe.output_dir} {state}, so these are NOT a run's scores: they are those of the starting "
        f"model, {recipe.model.name}. To ask for that, override model.name."
    )
    return evaluation.metrics | {"is_starting_model": 1.0}


def _warn_of_other_rows(job: Job) -> None:
    digests = SavedRun.read(run).data_digests if (run := named_run(job.recipe.output_dir)) else {}
    for key, table in job.tables.items():
        if digests.get(key) not in (None, table.digest()):
            log.warning(f"{table.name}: these are not the held-out rows that the run had, so its log does not compare.")


def _records(task: TaskJob, groups: Sequence[SavedGroup], taken: Collection[str]) -> list[Record]:
    """Return a record for each answer to one task's held-out rows."""
    recipe, table = task.recipe, task.tables["data.eval"]
    answered = with_chats_split(table, recipe.data) if not recipe.method_spec.samples else table
    return [record for group in groups for record in records(table, group, _gold(recipe, answered[group.row]), taken)]


def _save(model: SavedModel, job: Job, groups: Sequence[SavedGroup], file: Path | None) -> None:
    recipe = model.recipe
    if file is None and not named_run(recipe.output_dir):  # a file in output_dir would keep a run from starting there
        log.info("There is no run folder to keep the predictions in. --predictions FILE saves them.")
        return
    tasks = by_task((group.task, group) for group in groups)
    taken = {column for table in job.tables.values() for column in table.columns} - {"prompt"}
    rows = [record for name, own in tasks.items() for record in _records(job.tasks[name], own, taken)]
    columns = dict.fromkeys(name for row in rows for name in row)
    try:
        if file is None:
            (file := _usual_file(model)).parent.mkdir(exist_ok=True)
        write_predictions(file, (columns | row for row in rows))
    except OSError as error:  # the scores are still worth having
        log.warning(f"The predictions cannot be saved in {file}: {error.strerror}. Name another place: --predictions")


def _usual_file(model: SavedModel) -> Path:
    """Return the default file for predictions, named after the model and the rows so that others are not replaced."""
    name, tasks = Path(model.name), model.recipe.by_task
    sources = ((task, own.data.eval) for task, own in tasks.items())
    rows = "-".join(
        "-".join(filter(None, [task, Path(file).stem if isinstance(file, str) else "held-out"]))
        for task, file in sources
    )
    who = "-".join(name.parts[-2:]) if model.is_overridden or model.is_untrained else name.name
    return result_file(Path(model.recipe.output_dir), f"{who[-80:]}-on-{rows[-80:]}", ".jsonl")


def result_file(run: Path, stem: str, suffix: str) -> Path:
    """Return a path among a run's predictions, with any character replaced that a file system might refuse."""
    return run / PREDICTIONS_FOLDER / (re.sub(r"[^\w.=-]+", "-", stem, flags=re.ASCII) + suffix)


def _gold(recipe: Recipe, row: Row) -> Any:
    """Return a row's gold answer: the columns that the rewards compare with, or else what SFT would teach."""
    if columns := list(dict.fromkeys(filter(None, [*recipe.data_request.reward_columns, recipe.images.boxes]))):
        return row.get(columns[0]) if len(columns) == 1 else {column: row.get(column) for column in columns}
    if recipe.data.completion:
        with suppress(InputError):  # an empty cell
            return CompletionTemplate(recipe.data.completion).fill(row)
    return row.get("completion")
