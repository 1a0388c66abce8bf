"""Separates the recipes and run folders among a command's arguments from the key=value overrides."""

import os
import re

from grouptune.core.errors import InputError


def split_recipes_and_overrides(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Return the paths and the overrides among the arguments. An existing path with = in its name is a path."""
    overrides = [text for text in arguments if re.match(r"[\w.\s-]+=", text) and not os.path.exists(text)]
    paths = [text for text in arguments if text not in overrides]
    if not paths:
        raise InputError("name a recipe file or a run folder")
    return paths, overrides


def one_recipe(arguments: list[str]) -> tuple[str, list[str]]:
    """Return the one recipe or run folder that the arguments name, and the overrides."""
    recipes, overrides = split_recipes_and_overrides(arguments)
    if len(recipes) > 1:
        raise InputError(f"this command takes one recipe, and {recipes[1]!r} is not of the form key=value")
    return recipes[0], overrides
