"""The settings of runs as their folders and logs record them, and which of them differ."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from grouptune.doctor.readers.names import Metric
from grouptune.doctor.readers.recipe_facts import recipe_facts
from grouptune.doctor.readers.trainer_state import RunLog
from grouptune.runs.record import SavedRun

ABSENT = "-"  # for a key that a run does not have
Settings = Mapping[str, Any]


@dataclass(frozen=True)
class SavedRecipe:
    """A run's `recipe.json`. It is empty for the log of another trainer."""

    settings: Settings = field(default_factory=dict)  # by dotted key; a reward's keys are under its name
    digests: Mapping[str, str] = field(default_factory=dict)  # of the rows of data.train and data.eval


def saved_recipe(log: RunLog) -> SavedRecipe:
    if log.folder is None:
        return SavedRecipe()
    try:
        saved = SavedRun.read(log.folder)
        return SavedRecipe(_flattened(saved.recipe), {key: str(rows) for key, rows in saved.data_digests.items()})
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        return SavedRecipe()


def _flattened(recipe: Settings) -> dict[str, Any]:
    rewards = dict(zip(recipe_facts(recipe)["reward_weights"], recipe["rewards"], strict=False))
    settings: dict[str, Any] = {"rewards": list(rewards)}
    for name, value in (dict(recipe) | {f"rewards.{name}": keys for name, keys in rewards.items()}).items():
        if isinstance(value, dict):  # the table's own entry tells a run that has it from one that does not
            settings |= {name: True} | {f"{name}.{key}": item for key, item in value.items()}
        elif name not in ("rewards", "output_dir"):
            settings[name] = value
    return settings


def differing(runs: Sequence[Settings]) -> list[str]:
    """The keys whose values differ among the runs that have them. A run lacks the keys that are newer than it."""
    keys = dict.fromkeys(key for run in runs for key in run)
    return [key for key in keys if len({json.dumps(run[key], sort_keys=True) for run in runs if key in run}) > 1]


def differing_settings(logs: Sequence[RunLog], recipes: Sequence[SavedRecipe]) -> dict[str, list[str]]:
    """Each setting in which the runs differ -> its value in each run, as text."""
    runs = [dict(recipe.settings) for recipe in recipes]
    if not all(runs):
        runs = [_logged_settings(log) | run for log, run in zip(logs, runs, strict=True)]
    elif not any(key.startswith("data.") for key in differing(runs)):  # a file may have been edited between runs
        for run, recipe in zip(runs, recipes, strict=True):
            run |= {f"digest of {key}": digest[:8] for key, digest in recipe.digests.items()}
    return {key: _as_text(key, runs) for key in differing(runs)}


def _logged_settings(log: RunLog) -> dict[str, Any]:
    """What the log of any trainer shows of its settings."""
    rate = log[Metric.LEARNING_RATE]
    known = {
        "highest learning rate": float(f"{rate.values.max():.3g}") if rate else None,
        "planned steps": log.planned_steps or None,
        "reward functions": sorted(log.rewards) or None,
    }
    return {name: value for name, value in known.items() if value is not None}


def _as_text(key: str, runs: Sequence[Settings]) -> list[str]:
    texts = [_value_text(run[key]) if key in run else ABSENT for run in runs]
    folders = [os.path.dirname(text) for text in texts if os.path.isabs(text)]
    shared = os.path.commonpath(folders) if len({Path(folder).anchor for folder in folders}) == 1 else None
    return [text.removeprefix(shared + os.sep) for text in texts] if shared else texts


def _value_text(value: Any) -> str:
    if value is None:
        return "none"
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        return ", ".join(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
