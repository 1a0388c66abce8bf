"""Finds and loads the model that `eval`, `generate` or `chat` is asked about, with the recipe that made it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from grouptune.core.errors import InputError
from grouptune.engine.engine import TokenEngine
from grouptune.engine.parallel.workers import launched_workers
from grouptune.engine.startup.starting import load_frozen_engine
from grouptune.models.loading.pretrained import ModelInfo
from grouptune.models.lora.adapters import ADAPTER_CONFIG
from grouptune.models.settings import ModelSettings
from grouptune.recipe.loading import RecipeSource, override_key
from grouptune.recipe.settings import Recipe
from grouptune.recipe.task_settings import CHOICE
from grouptune.runs.checkpoints import newest_model
from grouptune.runs.folder import model_source
from grouptune.runs.record import named_run
from grouptune.training.job import Job, model_info
from grouptune.training.recipes import open_recipe


@dataclass(frozen=True)
class SavedModel:
    """Names a model on disk or on the Hub, together with the recipe by which it reads rows."""

    recipe: Recipe
    name: str  # to load it by
    start: ModelSettings  # of the model that the run began with
    is_overridden: bool  # it was named by an override of model.name
    is_untrained: bool  # the recipe has no run, so this is its starting model

    @property
    def is_reference(self) -> bool:
        """Whether this is the very model that its recipe's preference loss compares it with."""
        reference = self.recipe.preference.reference
        return isinstance(reference, str) and os.path.realpath(model_source(reference)) == os.path.realpath(self.name)

    def info(self) -> ModelInfo:
        """Load the model's tokenizer and config, without its weights."""
        return model_info(self.recipe, self.name)

    def engine(self, job: Job) -> TokenEngine:
        """Load the model, to sample from it and to score with it."""
        plan = job.engine_plan(model_name=self.name)
        if self.start.name in (self.recipe.preference.reference, self.recipe.distillation.teacher):
            # As in training, that model has the revision and the quantisation of [model].
            plan = replace(plan, second_model=self.start.changed(name=model_source(self.start.name)))
        return load_frozen_engine(plan)


def holds_model(folder: RecipeSource) -> bool:
    """Return whether a folder holds a model or an adapter itself, unlike a run's folder."""
    files = () if isinstance(folder, Mapping) else ("config.json", ADAPTER_CONFIG)
    return any(os.path.isfile(os.path.join(str(folder), name)) for name in files)


def find_model(source: RecipeSource, overrides: Sequence[str], *, runnable: bool = True) -> SavedModel:
    """Find the model that a command should use: `model.name=...`, a named checkpoint, or else a run's newest.

    With `runnable` off, the run's recipe may lack what only training needs, such as its rewards.
    """
    checkpoint = None
    if holds_model(source) and (run := named_run(Path(os.path.realpath(str(source))).parent)):
        source, checkpoint = run, os.path.realpath(str(source))
    keys = set(map(override_key, overrides))
    unread = [("run.keep_best", None)] * (CHOICE in keys)  # it may be about another task's held-out rows
    recipe = open_recipe(source, [*overrides, *unread], runnable=runnable)
    start, name, is_overridden = recipe.model, None, "model.name" in keys
    start_is_reference = recipe.method_spec.second_model == "preference.reference" and not recipe.preference.reference
    if is_overridden:
        if start_is_reference:  # the other model is still compared with the recipe's own
            others = [each for each in overrides if override_key(each) not in ("model.name", "model.revision")]
            start = open_recipe(source, [*others, *unread], runnable=runnable).model
        if "model.revision" not in keys:  # the recipe's revision belongs to another model
            recipe = recipe.changed(model=recipe.model.changed(revision=None))
    else:
        # A machine that does not see the run must fail, and not take the starting model.
        workers, folder = launched_workers(recipe.model.device), Path(recipe.output_dir)
        name = checkpoint or workers.on_rank_zero(lambda: newest_model(folder))
        if named_run(source) and not name:
            raise InputError(f"{folder} has saved no model yet. Train it: grouptune train {source}")
        if named_run(source) and "model.chat_template" not in keys:  # it is saved with the model, and may be gone
            recipe = recipe.changed(model=recipe.model.changed(chat_template=None))
    if start_is_reference:
        recipe = recipe.changed(preference=recipe.preference.changed(reference=start.name))
    is_untrained = not (name or is_overridden)
    return SavedModel(recipe, name or model_source(recipe.model.name), start, is_overridden, is_untrained)
