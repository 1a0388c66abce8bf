"""Checks all the recipes of a command before the first one starts, as far as that needs no weights.

A later recipe may name a model that an earlier one has yet to train. That model will have the tokenizer and the shape
of the one that its run starts from, which therefore stands in for it.
"""

import difflib
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from grouptune.core.errors import InputError, suggestion
from grouptune.engine.optimizer import check_optimizer
from grouptune.engine.parallel.workers import launched_workers, propagating_failures
from grouptune.engine.startup.starting import check_start
from grouptune.models.loading.classifiers import holds_classifier
from grouptune.models.loading.pretrained import base_model_name
from grouptune.models.lora.adapters import require_bitsandbytes
from grouptune.recipe.settings import Recipe
from grouptune.rewards.registry import reward_names
from grouptune.runs.checkpoints import FINAL_FOLDER, final_model
from grouptune.runs.folder import model_source
from grouptune.training.api import has_finished, resume_point
from grouptune.training.job import Job, model_info
from grouptune.training.recipe_names import check_names
from grouptune.training.run_context import running
from grouptune.training.run_start import run_folder
from grouptune.training.saved_model import changed
from grouptune.training.trackers import tracker_callbacks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stage:
    name: str  # in messages
    recipe: Recipe
    folder: Path = field(default_factory=Path)  # at which its relative paths start


@contextmanager
def _without_repeated_warnings() -> Iterator[None]:
    """The runs of a sweep have the same rows, and would all warn of the same ones."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        known = record.getMessage() in seen
        seen.add(record.getMessage())
        return not known

    handlers = logging.getLogger("grouptune").handlers[:1]
    for handler in handlers:
        handler.addFilter(is_new)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_new)


@running()
@_without_repeated_warnings()
def check_stages(stages: Sequence[Stage]) -> None:
    """Raise InputError, naming the stage, for the first mistake in any of them."""
    runs = [Path(stage.recipe.output_dir) for stage in stages]
    if any(earlier.is_relative_to(run) for place, run in enumerate(runs) for earlier in runs[:place]):
        raise InputError("each recipe needs an output_dir of its own")
    for stage in stages:  # what is quick comes first
        with _naming(stage):
            check_names(stage.recipe)
    pending: dict[Path, Recipe] = {}  # the earlier runs that have no result yet, each with its own stand-ins
    for stage, run in zip(stages, runs, strict=True):
        with _naming(stage):
            recipe = _with_stand_ins(stage, pending)
            try:
                _check(stage.recipe, recipe)
            except InputError as error:
                if not (awaited := next((run for run in pending if _is_for_lack_of(run, error, stage.folder)), None)):
                    raise
                log.info(f"{stage.name} reads from {awaited}, so the rest of it is checked when that has finished.")
        if not (run / FINAL_FOLDER).is_dir():
            pending[run] = recipe


def _check(written: Recipe, recipe: Recipe) -> None:
    """What `run_recipe` checks before its first step. `recipe` is `written` with its stand-ins."""
    folder, workers = run_folder(written), launched_workers(recipe.model.device)
    with propagating_failures(workers):
        workers.on_rank_zero(folder.check_settings)
        job = Job(recipe, model_info(recipe), workers=workers)
        digests, steps = job.digests(), job.steps
        workers.on_rank_zero(lambda: folder.check_data(digests))
        final = workers.on_rank_zero(lambda: final_model(folder.final))
        if has_finished(job, final):
            return
        workers.on_rank_zero(lambda: resume_point(folder, final, steps))
        workers.on_rank_zero(lambda: len(tracker_callbacks(recipe)))
        _check_model_files(recipe)
        check_start(job.engine_plan())
        check_optimizer(recipe.optimizer, steps)
        _check_best_metric(written)


def _with_stand_ins(stage: Stage, pending: dict[Path, Recipe]) -> Recipe:
    def maker(name: Any, key: str, is_reward_model: bool | None) -> Recipe | None:
        """The earlier recipe that will make the model `name`."""
        # A short path that does not exist yet has been taken for a hub id.
        path = Path(os.path.realpath(stage.folder / name)) if isinstance(name, str) else Path()
        is_inside = re.fullmatch(rf"{FINAL_FOLDER}|checkpoint-\d+", path.name)
        found = pending.get(path) or (pending.get(path.parent) if is_inside else None)
        if found and is_reward_model not in (None, found.method == "reward"):
            wanted = "a reward model" if is_reward_model else "a model that writes text"
            raise InputError(f"{key} must be {wanted}, and {name} is trained with the method {found.method}")
        return found

    recipe = stage.recipe
    if first := maker(recipe.model.name, "model.name", None if recipe.method == "reward" else False):
        model = changed(recipe.model, name=first.model.name, revision=first.model.revision)
        model = changed(model, quantization=model.quantization or first.model.quantization)
        recipe = changed(recipe, model=model, adapter=first.adapter or recipe.adapter)
        recipe = changed(recipe, model=changed(model, chat_template=model.chat_template or first.model.chat_template))
    if source := maker(recipe.model.chat_template, "model.chat_template", None):
        recipe = changed(
            recipe, model=changed(recipe.model, chat_template=source.model.chat_template or source.model.name)
        )
    if teacher := maker(recipe.distillation.teacher, "distillation.teacher", False):
        recipe = changed(recipe, distillation=changed(recipe.distillation, teacher=teacher.model.name))
    if reference := maker(recipe.preference.reference, "preference.reference", False):
        recipe = changed(recipe, preference=changed(recipe.preference, reference=reference.model.name))
    rewards = [own for own in recipe.rewards if own.use != "model" or not maker(own.model, "rewards.model", True)]
    return changed(recipe, rewards=rewards)


def _is_for_lack_of(run: Path, error: BaseException, folder: Path) -> bool:
    """True if the error is about a file that `run` will write, which a recipe or the user's own code may read."""
    if f"{run}{os.sep}" in str(error) and not str(error).startswith("model "):  # a model would have its stand-in
        return True
    names = "|".join(re.escape(name) for name in {os.path.relpath(run, folder), os.path.relpath(run)})
    cause = error.__cause__
    return cause is not None and bool(re.search(rf"(?<![\w.-])({names})(?![\w.-])", str(cause)))


def _check_model_files(recipe: Recipe) -> None:
    name = model_source(recipe.model.name)
    if os.path.isdir(name) and not any(Path(name).glob("*.safetensors")):
        raise InputError(f"model {name}: it has no weights in safetensors files")
    if recipe.method != "reward" and os.path.isdir(name) and holds_classifier(name):
        raise InputError(f"model {name}: it is a reward model or another classifier, and cannot write text")
    if recipe.model.quantization:
        require_bitsandbytes("model.quantization")
        if not recipe.adapter and not base_model_name(name):
            raise InputError(f"model {name}: quantised weights cannot be trained, so it needs an adapter")


def _check_best_metric(recipe: Recipe) -> None:
    """Refuse a `run.keep_best` that cannot be a metric. Only an evaluation gives the whole list."""
    if not (metric := recipe.run.keep_best):
        return
    named = [f"eval_rewards/{name}/" for name in reward_names(recipe.rewards)]
    usual = ["eval_loss"] * (not recipe.uses_rewards) + ["eval_reward"] * bool(named or recipe.environment)
    usual += [f"{prefix}mean" for prefix in named]
    # The user's own code can log metrics of any name.
    has_own_code = bool(recipe.environment) or any(".py:" in str(reward.use) for reward in recipe.rewards)
    if metric.startswith("eval_rewards/"):
        is_wrong = recipe.method not in ("dpo", "kto") and not has_own_code and not metric.startswith(tuple(named))
    else:
        near = difflib.get_close_matches(metric, ["eval_loss", "eval_reward"], n=1, cutoff=0.85)
        is_wrong = not metric.startswith("eval_") or (bool(near) and metric not in usual)
    if is_wrong:
        raise InputError(f"run.keep_best: evaluation has no metric {metric!r}. {suggestion(metric, usual)}")


@contextmanager
def _naming(stage: Stage) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{stage.name}: {error}") from error
