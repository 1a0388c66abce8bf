"""Takes from a run's saved recipe the few settings that the doctor needs and a log lacks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from grouptune.runs.record import SavedRun


def recipe_facts(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """`RunLog.settings` for a recipe as it is saved, with its defaults filled in."""
    weights: dict[str, float] = {}
    uses: dict[str, str] = {}
    for reward in recipe["rewards"]:  # named as in rewards/registry.py
        name = base = reward["name"] or reward["use"].rpartition(":")[2].removeprefix("<function ").removesuffix(">")
        copy = 1
        while name in weights:
            copy += 1
            name = f"{base}_{copy}"
        weights[name], uses[name] = float(reward["weight"]), str(reward["use"])
    return {
        "max_tokens": int(recipe["sampling"]["max_tokens"]),
        "beta": float(recipe["objective"]["beta"]),
        "reward_weights": weights,
        "reward_uses": uses,
        "dtype": str(recipe["model"]["dtype"]),
    }


def read_recipe_facts(run: Path) -> dict[str, Any] | None:
    """`recipe_facts` of the run's saved recipe, or None if grouptune wrote none. The doctor works without them."""
    try:
        return recipe_facts(SavedRun.read(run).recipe)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        return None
