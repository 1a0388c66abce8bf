"""Checks the names in a recipe that other packages define: its rewards, its loss and the findings that stop it."""

from grouptune.core.errors import InputError, suggestion
from grouptune.doctor.diagnose import CODES
from grouptune.recipe.method_keys import check_method_keys
from grouptune.recipe.settings import Recipe
from grouptune.rewards.registry import check_reward


def check_names(recipe: Recipe) -> None:
    check_method_keys(recipe)
    for reward in recipe.rewards:
        check_reward(reward)
    if unknown := [code for code in recipe.run.stop_on if code not in CODES]:
        raise InputError(f"run.stop_on: there is no finding {unknown[0]!r}. {suggestion(unknown[0], CODES)}")
