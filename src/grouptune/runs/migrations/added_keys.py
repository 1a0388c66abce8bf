"""Keeps a run's behaviour when a key that it never had arrives with a default that would change its results."""

from typing import Any

from grouptune.core.tables import dotted_keys

# Each value gives the behaviour from before its key existed.
ADDED_KEYS = {
    "data.layout": "literal",
    "data.keep_summary_rows": True,
    "data.eval_trained_rows": True,
    "sampling.even_draws": False,
    "objective.sampler_correction": "none",
    "distillation.stop_at_teacher_end": False,
    "adapter.strict": False,
    "environment.on_failure": "unscored",
    "environment.trl_tools": True,
    "rewards.*.on_failure": "unscored",
}


def with_added_keys(record: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a recipe.json with a default for each added key that its recipe's tables lack."""
    recipe = record["recipe"]
    keys = {key: value for key, value in ADDED_KEYS.items() if isinstance(recipe.get(key.partition(".")[0]), dict)}
    for place, reward in enumerate(recipe.get("rewards", ())):
        keys[f"rewards.{place}.on_failure"] = ADDED_KEYS["rewards.*.on_failure"]
        if reward["use"] == "detection":
            keys[f"rewards.{place}.labels"] = False
    known = dotted_keys(recipe)
    return record | {"defaults": {key: value for key, value in keys.items() if key not in known} | record["defaults"]}
