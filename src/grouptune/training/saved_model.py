"""Finds and loads the model that `eval`, `generate` or `chat` is asked about, with the recipe that made it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from grouptune.core.errors import InputError
from grouptune.core.fields import Section
from grouptune.engine.engine import TokenEngine
from grouptune.engine.parallel.workers import launched_workers
from grouptune.engine.startup.starting import load_frozen_engine
from grouptune.models.loading.pretrained import ModelInfo
from grouptune.models.lora.adapters import ADAPTER_CONFIG
from grouptune.models.settings import ModelSettings
from grouptune.recipe.loading import RecipeSource, override_key
from grouptune.recipe.settings import Recipe
from grouptune.runs.checkpoints import newest_model
from grouptune.runs.folder import model_source
from grouptune.runs.record import named_run
from grouptune.training.job import Job, model_info
from grouptune.training.recipes import open_recipe

S = TypeVar("S", bound=Section)


@dataclass(frozen=True)
class SavedModel:
    """Names a model on disk or on the Hub, together with the recipe by which it reads rows."""

    recipe: Recipe
    name: str  # to load it by
    start: ModelSettings  # of the model that the run began with
    is_overridden: bool = False  # it was named by an override of model.name
    is_untrained: bool = False  # the recipe has no run, so this is its starting model

    def info(self) -> ModelInfo:
        """Load the model's tokenizer and config, without its weights."""
        return model_info(self.recipe, self.name)

    def engine(self, job: Job) -> TokenEngine:
        """Load the model, to sample from it and to score with it."""
        plan = job.engine_plan(model_name=self.name)
        if self.start.name in (self.recipe.preference.reference, self.recipe.distillation.teacher):
            # As in training, that model has the revision and the quantisation of [model].
            plan = replace(plan, second_model=changed(self.start, name=model_source(self.start.name)))
        return load_frozen_engine(plan)


def changed(section: S, **values: Any) -> S:
    """Return a copy of a table of settings with some values replaced."""
    return section.model_copy(update=values)


def holds_model(folder: RecipeSource) -> bool:
    """Return whether a folder holds a model or an adapter itself, unlike a run's folder."""
    files = () if isinstance(folder, Mapping) else ("config.json", ADAPTER_CONFIG)
    return any(os.path.isfile(os.path.join(str(folder), name)) for name in files)


def find_model(source: RecipeSource, overrides: Sequence[str], *, runnable: bool = True) -> SavedModel:
    """Return the model that a command is asked about: `model.name=...`, a named checkpoint, or else a run's newest.

    With `runnable` off, the run's recipe may lack what only training needs, such as its rewards.
    """
    checkpoint = None
    if holds_model(source) and (run := named_run(Path(os.path.realpath(str(source))).parent)):
        source, checkpoint = run, os.path.realpath(str(source))
    recipe, keys = open_recipe(source, overrides, runnable=runnable), set(map(override_key, overrides))
    if "model.name" in keys:
        return _overridden(recipe, source, overrides, runnable)

    workers, run = launched_workers(recipe.model.device), Path(recipe.output_dir)
    # A machine that does not see the run must fail, and not take the starting model.
    if trained := checkpoint or workers.on_rank_zero(lambda: newest_model(run)):
        if named_run(source) and "model.chat_template" not in keys:  # it is saved with the model, and may be gone
            recipe = changed(recipe, model=changed(recipe.model, chat_template=None))
        return SavedModel(_with_reference(recipe, recipe.model.name), trained, recipe.model)
    if named_run(source):
        raise InputError(f"{run} has saved no model yet. Train it: grouptune train {source}")
    start = recipe.model
    return SavedModel(_with_reference(recipe, start.name), model_source(start.name), start, is_untrained=True)


def _overridden(recipe: Recipe, source: RecipeSource, overrides: Sequence[str], runnable: bool) -> SavedModel:
    """Return the model that an override of `model.name` names, still compared with the recipe's own reference."""
    start = recipe.model
    if _start_is_reference(recipe):
        others = [override for override in overrides if override_key(override) not in ("model.name", "model.revision")]
        start = open_recipe(source, others, runnable=runnable).model
        recipe = _with_reference(recipe, start.name)
    if "model.revision" not in map(override_key, overrides):  # the recipe's is another model's
        recipe = changed(recipe, model=changed(recipe.model, revision=None))
    return SavedModel(recipe, model_source(recipe.model.name), start, is_overridden=True)


def _with_reference(recipe: Recipe, start: str) -> Recipe:
    """Name `start` as the reference, if the run compared with the model that it began with."""
    if not _start_is_reference(recipe):
        return recipe
    return changed(recipe, preference=changed(recipe.preference, reference=start))


def _start_is_reference(recipe: Recipe) -> bool:
    return recipe.method_spec.second_model == "preference.reference" and recipe.preference.reference is None
