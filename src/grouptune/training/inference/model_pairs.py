"""Finds the two models that `compare` is asked about, and the one recipe that scores both."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path

from grouptune.core.errors import InputError, suggestion
from grouptune.recipe.loading import RecipeSource, override_key
from grouptune.recipe.settings import Recipe
from grouptune.runs.folder import model_source
from grouptune.runs.record import is_run, named_run
from grouptune.training.inference.saved_model import SavedModel, find_model, holds_model

# How a model is asked is part of what was trained, so a run keeps its own values of these keys.
ASKING = ("data.prompt", "data.chat_template_kwargs", "images.processor", "sampling.max_tokens", "sampling.stop")
# These say what is measured, which must be the same for both.
MEASURING = ("method", "data.eval", "data.hold_out", "data.eval_rows", "data.completion", "sampling.eval_temperature")
SCORERS = ("rewards", "environment", "agent", "tasks", "preference.reference", "distillation.teacher")


@dataclass(frozen=True)
class ModelPair:
    """Two models whose recipes have the same rows, rewards and seed."""

    models: tuple[SavedModel, SavedModel]
    labels: tuple[str, str]
    folder: Path  # the output_dir of the recipe that scores them
    notes: list[str]  # on how the runs' own recipes differ


def find_pair(sources: Sequence[RecipeSource], recipe: RecipeSource | None, overrides: Sequence[str]) -> ModelPair:
    """Find two models, or a run's starting model and its own. `recipe` scores them, or else that of the last run."""
    keys = set(map(override_key, overrides))
    if "model.name" in keys:
        raise InputError("name the other model as an argument, in place of model.name: grouptune compare MODEL RUN")
    candidates = [recipe] if recipe else [own for own in reversed(sources) if _has_recipe(own)]
    if not candidates:
        raise InputError(f"{sources[-1]} is not a run, so nothing says how to score it. Add --recipe FILE")
    for judged_by in candidates:
        if (judge := find_model(judged_by, overrides)).recipe.has_held_out:
            break
    else:
        raise InputError("there are no held-out rows to compare on; set data.eval or data.hold_out")
    # Other overrides may not fit the recipe of the run that is only scored.
    of_model = [each for each in overrides if override_key(each).startswith("model.")]
    runs = [
        judge if own is judged_by else find_model(own, of_model, runnable=False) if _has_recipe(own) else None
        for own in sources
    ]
    models, labels, notes = [], [], []
    if len(sources) == 1:
        if not runs[0] or runs[0].is_untrained:
            raise InputError(f"{sources[0]} has no trained run to compare with its start. Name a second model")
        start = runs[0].start
        runs.insert(0, replace(runs[0], recipe=runs[0].recipe.changed(model=start), name=model_source(start.name)))
    for side, run, source in zip("AB", runs, [sources[0], sources[-1]], strict=True):
        model = _as_judged(run, judge, keys) if run else _plain_model(str(source), judge, keys)
        is_start = run and (run.is_untrained or (side == "A" and len(sources) == 1))
        models.append(model)
        labels.append(_shown(model.name) + " (the starting model)" * bool(is_start))
        if run and run.recipe.output_dir != judge.recipe.output_dir:
            notes += _notes(side, run.recipe, model.recipe, judge.recipe, keys)
    return ModelPair((models[0], models[1]), (labels[0], labels[1]), Path(judge.recipe.output_dir), notes)


def _has_recipe(source: RecipeSource) -> bool:
    """Return whether a source is a recipe, a run or one of a run's checkpoints, and not just a model."""
    if isinstance(source, Mapping) or str(source).endswith(".toml"):
        return True
    if holds_model(source):
        return bool(named_run(Path(os.path.realpath(source)).parent))
    is_missing = not os.path.exists(source) and Path(source).parent.name  # a bare name may be on the Hub
    if is_missing and (runs := [own.name for own in Path(source).parent.glob("*") if is_run(own)]):
        raise InputError(f"there is no run {source}. {suggestion(Path(source).name, runs)}")
    return os.path.exists(source)


def _plain_model(name: str, judge: SavedModel, keys: set[str]) -> SavedModel:
    revision = judge.start.revision if name == judge.start.name or "model.revision" in keys else None
    recipe = judge.recipe.changed(model=judge.start.changed(name=name, revision=revision))
    return replace(judge, recipe=recipe, name=name)


def _as_judged(run: SavedModel, judge: SavedModel, keys: set[str]) -> SavedModel:
    """Return a run's model with the judging recipe, in which the model is loaded and asked as in its own run."""
    own, recipe = run.recipe, judge.recipe.changed(model=run.recipe.model)
    if own.method_spec.head != recipe.method_spec.head:
        raise InputError("a reward model gives scores and not tokens, so it compares only with another reward model")
    # A template is for rows with certain columns, so it carries over only where both runs have one.
    is_alike = not (own.tasks or recipe.tasks) and bool(own.data.prompt) == bool(recipe.data.prompt)
    for table, name in (key.split(".") for key in _asking_keys(own, keys) if is_alike):
        value = getattr(getattr(own, table), name)
        recipe = recipe.changed(**{table: getattr(recipe, table).changed(**{name: value})})
    return replace(judge, recipe=recipe, name=run.name)


def _asking_keys(recipe: Recipe, overridden: set[str]) -> list[str]:
    """Return the keys that say how a recipe asks its model. One that never samples has no say in sampling."""
    is_sampled = recipe.method_spec.samples or recipe.rewards
    return [key for key in _without(ASKING, overridden) if is_sampled or not key.startswith("sampling.")]


def _without(keys: Sequence[str], overridden: set[str]) -> list[str]:
    return [key for key in keys if not any(f"{other}.".startswith(f"{key}.") for other in overridden)]


def _notes(side: str, own: Recipe, used: Recipe, judge: Recipe, overridden: set[str]) -> list[str]:
    """Say where a run's own recipe differs from the one that scores it."""

    def differing(first: Recipe, second: Recipe, keys: Sequence[str]) -> str:
        return ", ".join(key for key in keys if attrgetter(key)(first) != attrgetter(key)(second))

    notes, name = [], _shown(judge.output_dir)
    if replaced := differing(own, used, [*_without(MEASURING + SCORERS, overridden), *_asking_keys(own, overridden)]):
        notes.append(f"Both are scored by the recipe of {name}. {side}'s own run differs in {replaced}.")
    if kept := differing(used, judge, ASKING):
        notes.append(f"{side} is asked as in its own run, which differs in {kept}. An override applies to both.")
    return notes


def _shown(name: str) -> str:
    """Return a model's name, as a path from the working directory if it lies in that."""
    return os.path.relpath(name) if Path(name).is_relative_to(Path.cwd()) else name
