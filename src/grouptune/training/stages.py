"""Handles a command with several recipes, such as a sweep. All are checked, without weights, before any starts.

A later recipe may start from a model that an earlier one has yet to train. That model will have the tokenizer and the
shape of the one that its own run starts from, so the check reads those.
"""

import difflib
import gc
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from grouptune.core.errors import InputError, TrainingError, suggestion
from grouptune.core.tasks import AVERAGED, TASK_KEY, naming_task
from grouptune.engine.optimizer import check_optimizer
from grouptune.engine.parallel.launchers import launched_world_size
from grouptune.engine.parallel.workers import Workers
from grouptune.engine.startup.starting import check_start
from grouptune.models.loading.classifiers import holds_classifier
from grouptune.models.loading.pretrained import base_model_name, load_info
from grouptune.models.lora.adapters import require_bitsandbytes
from grouptune.models.settings import AdapterSettings, ModelSettings
from grouptune.recipe.settings import Recipe
from grouptune.rewards.registry import reward_names
from grouptune.runs.checkpoints import FINAL_FOLDER
from grouptune.runs.folder import model_source
from grouptune.training.context import on_workers
from grouptune.training.job import check_names
from grouptune.training.loop.trackers import tracker_callbacks
from grouptune.training.recipe_run import RecipeRun, run_recipe
from grouptune.training.task_job import load_task_tables

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlannedRun:
    """Holds one of the recipes that a command will train."""

    name: str  # in messages
    recipe: Recipe
    folder: Path = field(default_factory=Path)  # at which its relative paths start


@dataclass(frozen=True)
class _Shape:
    """Describes a model that is not trained yet, by the existing model that has the same tokenizer and layers."""

    model: ModelSettings
    adapter: AdapterSettings | None
    is_classifier: bool


def run_sweep(recipes: Sequence[Recipe]) -> list[str]:
    """Check all the recipes and train each to its end. Return the names of those that failed, which stop no other."""
    if not all(recipe.has_held_out for recipe in recipes):
        raise InputError("a sweep ranks its runs on held-out rows; set data.eval or data.hold_out")
    stages = [PlannedRun(Path(recipe.output_dir).name, recipe) for recipe in recipes]
    check_stages(stages)
    failed = []
    for number, stage in enumerate(stages, 1):
        log.info(f"Run {number} of {len(stages)}: {stage.name}")
        try:
            run_recipe(stage.recipe)
        except TrainingError as error:
            if launched_world_size() > 1:  # the workers may have stopped at different places
                raise
            log.warning(f"{stage.name} failed: {error}")
            failed.append(stage.name)
        gc.collect()  # the next run's token budget is chosen from the memory that is free
    return failed


def check_stages(stages: Sequence[PlannedRun]) -> None:
    """Raise InputError for the first mistake in any of several recipes, and name the recipe that has it."""
    runs = [Path(stage.recipe.output_dir) for stage in stages]
    if any(earlier.is_relative_to(run) for place, run in enumerate(runs) for earlier in runs[:place]):
        raise InputError("each recipe needs an output_dir of its own")
    for stage in stages:  # what is quick comes first
        with _naming(stage):
            check_names(stage.recipe)
    pending: dict[Path, _Shape] = {}  # the earlier runs that have no final model yet
    for stage, run in zip(stages, runs, strict=True):
        with _naming(stage), on_workers(stage.recipe) as workers:
            shape = _shape(stage, pending)
            if awaited := _check(stage, shape, pending, workers):
                log.info(f"{stage.name} reads from {awaited}, so the rest of it is checked when that has finished.")
        if not (run / FINAL_FOLDER).is_dir():
            pending[run] = shape


def _check(stage: PlannedRun, shape: _Shape, pending: Mapping[Path, _Shape], workers: Workers) -> Path | None:
    """Check one recipe as far as is possible now. Return the earlier run that the remaining checks wait for, if any."""
    recipe, model = stage.recipe, shape.model
    try:
        if awaited := _awaited_run(stage, pending):
            load_task_tables(recipe.by_task, True, {})
            return awaited
        name, processor = model_source(model.name), recipe.images.processor
        info = load_info(name, model.chat_template, processor, model.trust_remote_code, revision=model.revision)
        if (run := RecipeRun(recipe, workers, info)).has_finished():
            return None
    except InputError as error:
        if awaited := next((run for run in pending if _is_for_lack_of(run, error, stage.folder)), None):
            return awaited
        raise
    run.resume_point()
    workers.on_rank_zero(lambda: len(tracker_callbacks(recipe)))
    _check_model_files(name, shape)
    check_start(replace(run.job.engine_plan(model_name=name), model=model.changed(name=name), adapter=shape.adapter))
    check_optimizer(recipe.optimizer, run.job.steps)
    _check_best_metric(recipe)
    return None


def _shape(stage: PlannedRun, pending: Mapping[Path, _Shape]) -> _Shape:
    """Describe the model that a recipe will train. If it starts from a pending run, use that run's starting model."""
    recipe, own, is_classifier = stage.recipe, stage.recipe.model, stage.recipe.method_spec.head == "score"
    if not (run := _maker(stage, "model.name", own.name, pending, None if is_classifier else False)):
        return _Shape(own, recipe.adapter, is_classifier)
    first = pending[run].model
    inherited = {key: getattr(own, key) or getattr(first, key) for key in ("quantization", "chat_template")}
    model = own.changed(name=first.name, revision=first.revision, **inherited)
    return _Shape(model, pending[run].adapter or recipe.adapter, is_classifier)


def _awaited_run(stage: PlannedRun, pending: Mapping[Path, _Shape]) -> Path | None:
    """Return a pending earlier run whose model this recipe needs as teacher, reference, reward model or template."""
    recipe, second = stage.recipe, stage.recipe.method_spec.second_model
    runs = [
        _maker(stage, "rewards.model", reward.model, pending, True)
        for task in recipe.by_task.values()
        for reward in task.rewards
        if reward.use == "model"
    ]
    runs += [_maker(stage, second, attrgetter(second)(recipe), pending, False)] if second else []
    runs += [_maker(stage, "model.chat_template", recipe.model.chat_template, pending, None)]
    return next(filter(None, runs), None)


def _maker(
    stage: PlannedRun, key: str, name: Any, pending: Mapping[Path, _Shape], is_classifier: bool | None
) -> Path | None:
    """Return the earlier run that will train the model `name`, if any. Raise InputError if it is the wrong kind."""
    # A short path that does not exist yet has been taken for a hub id.
    path = Path(os.path.realpath(stage.folder / name)) if isinstance(name, str) else Path()
    run = path.parent if path not in pending and re.fullmatch(rf"{FINAL_FOLDER}|checkpoint-\d+", path.name) else path
    if run in pending and is_classifier not in (None, pending[run].is_classifier):
        wanted = "a reward model" if is_classifier else "a model that writes text"
        raise InputError(f"{key} must be {wanted}, and the recipe that trains {name} does not make one")
    return run if run in pending else None


def _is_for_lack_of(run: Path, error: BaseException, folder: Path) -> bool:
    """Return whether an error is about a missing file that the earlier run `run` will write."""
    is_about_model = str(error).startswith("model ")  # which `_maker` would have found
    if f"{run}{os.sep}" in str(error) and not is_about_model:
        return True
    names = "|".join(re.escape(name) for name in {os.path.relpath(run, folder), os.path.relpath(run)})
    cause = error.__cause__
    return cause is not None and bool(re.search(rf"(?<![\w.-])({names})(?![\w.-])", str(cause)))


def _check_model_files(name: str, shape: _Shape) -> None:
    """Raise the InputError that loading the weights of the model `name` would, without loading them."""
    if os.path.isdir(name) and not any(Path(name).glob("*.safetensors")):
        raise InputError(f"model {name}: it has no weights in safetensors files")
    if not shape.is_classifier and os.path.isdir(name) and holds_classifier(name):
        raise InputError(f"model {name}: it is a reward model or another classifier, and cannot write text")
    if shape.model.quantization == "4bit":
        require_bitsandbytes("model.quantization")
    if shape.model.quantization and not shape.adapter and not base_model_name(name, shape.model.revision):
        raise InputError(f"model {name}: quantised weights cannot be trained, so it needs an adapter")


def _check_best_metric(recipe: Recipe) -> None:
    """Raise InputError if `run.keep_best` is plainly not the name of a metric that the evaluation will give."""
    if not (metric := recipe.run.keep_best):
        return
    if key := TASK_KEY.fullmatch(metric):
        names = [task.name for task in recipe.tasks]
        if key["task"] not in names:
            raise InputError(f"run.keep_best: there is no task {key['task']!r}. {suggestion(key['task'], names)}")
        with naming_task(key["task"]):
            _check_task_metric(recipe.by_task[key["task"]], key["held_out"] + key["metric"])
    elif not recipe.tasks:
        _check_task_metric(recipe, metric)
    elif metric not in (means := [f"eval_{name}" for name in AVERAGED]):
        known = [*means[:2], *(f"eval_tasks/{task.name}/reward" for task in recipe.tasks)]
        raise InputError(f"run.keep_best: a mixture's evaluation has no metric {metric!r}. {suggestion(metric, known)}")


def _check_task_metric(recipe: Recipe, metric: str) -> None:
    named = [f"eval_rewards/{name}/" for name in reward_names(recipe.rewards)]
    has_turns = bool(recipe.environment or recipe.agent)
    usual = ["eval_loss"] * (not recipe.method_spec.needs_rewards) + ["eval_reward"] * bool(named or has_turns)
    usual += [f"{prefix}mean" for prefix in named]
    # The user's own code can log metrics of any name.
    has_own_code = has_turns or any(".py:" in str(reward.use) for reward in recipe.rewards)
    if metric.startswith("eval_rewards/"):
        # A method without [[rewards]] may have rewards of its own, as DPO does.
        is_wrong = bool(named) and not has_own_code and not metric.startswith(tuple(named))
    else:
        near = difflib.get_close_matches(metric, ["eval_loss", "eval_reward"], n=1, cutoff=0.85)
        is_wrong = not metric.startswith("eval_") or (bool(near) and metric not in usual)
    if is_wrong:
        raise InputError(f"run.keep_best: evaluation has no metric {metric!r}. {suggestion(metric, usual)}")


@contextmanager
def _naming(stage: PlannedRun) -> Iterator[None]:
    """Put the recipe's name in front of any InputError from this block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{stage.name}: {error}") from error
