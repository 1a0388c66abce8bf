"""Reads a recipe from a TOML file or a mapping, applies overrides, and checks it."""

import fnmatch
import json
import os
import re
import tomllib
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from grouptune.core.errors import InputError
from grouptune.core.fields import Section
from grouptune.core.files import to_json
from grouptune.core.tables import dotted_keys, with_task_names
from grouptune.core.validation import S, validate_settings
from grouptune.recipe.backslashes import ADVICE, misread_backslash
from grouptune.recipe.settings import Recipe
from grouptune.recipe.task_settings import CHOICE, chosen_places, hand_down_data, override_targets, task_tables

RecipeSource = str | os.PathLike[str] | Mapping[str, Any]
Override = str | tuple[str, Any]  # "key=value", or the two parsed

MAX_RECIPE_BYTES = 10_000_000


def load_recipe(source: RecipeSource, overrides: Sequence[Override] = (), defaults: Mapping[str, Any] = {}) -> Recipe:
    """Return the recipe in a TOML file or a mapping, or raise an InputError that names its first mistake."""
    return build_recipe(recipe_values(source, overrides), source, paths_start(source), defaults)


def recipe_values(source: RecipeSource, overrides: Sequence[Override] = ()) -> dict[str, Any]:
    """Return the tables of a TOML file or a mapping, with the overrides applied and nothing checked yet."""
    values: dict[str, Any] = _editable_copy(source) if isinstance(source, Mapping) else _read(Path(source))
    hand_down_data(values)
    parsed = [parse_override(override) if isinstance(override, str) else override for override in overrides]
    choice = dict(parsed).get(CHOICE)
    for key, value in parsed:
        for target in override_targets(values, key, chosen_places(values, choice)) if key != CHOICE else ():
            _apply_override(target, value, values)
    hand_down_data(values)  # an override may have given the tasks
    if choice is not None:
        values["tasks"] = [values["tasks"][place] for place in chosen_places(values, choice)]
    return values


def build_recipe(
    values: Mapping[str, Any], source: RecipeSource, folder: Path, defaults: Mapping[str, Any] = {}
) -> Recipe:
    """Check the tables that were read from `source`, and return them as a recipe whose paths start at `folder`.

    `defaults`, by dotted key, replace the usual defaults of the keys that `values` leave out. A key may have a `*`.
    """
    try:
        recipe = validate_settings(Recipe, values, folder=folder)
        usual = unset_values(recipe) if defaults else {}
        wanted = {key: value for pattern, value in defaults.items() for key in fnmatch.filter(usual, pattern)}
        if other := [(key, value) for key, value in wanted.items() if usual[key] != value]:
            recipe = _with_given_keys(validate_settings(Recipe, _with_values(values, other), folder=folder), recipe)
    except InputError as error:
        message = with_task_names(str(error), [task.get("name") for task in task_tables(values)])
        raise InputError(f"{'recipe' if isinstance(source, Mapping) else source}: {message}") from None
    return recipe


def unset_values(recipe: Recipe) -> dict[str, Any]:
    """Return the value that a recipe has for each key that its author left out, by dotted key and as in JSON."""
    given = dotted_keys(recipe.model_dump(exclude_unset=True))
    return {
        key: value for key, value in dotted_keys(json.loads(to_json(recipe.model_dump()))).items() if key not in given
    }


def _with_values(values: Mapping[str, Any], changes: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """Return a copy of a recipe's tables with exactly these dotted keys changed, and no task's in their place."""
    copy: dict[str, Any] = _editable_copy(values)
    for key, value in changes:
        _apply_override(key, value, copy)
    return copy


def _with_given_keys(settings: S, written: S) -> S:
    """Make `settings` count as explicitly set only the keys that `written` does, so that the rest remain defaults."""
    for name, table in written:
        own = getattr(settings, name)
        for pair in zip(own, table, strict=True) if name in ("rewards", "tasks") else [(own, table)]:
            if isinstance(pair[1], Section):
                _with_given_keys(*pair)
    settings.model_fields_set.intersection_update(written.model_fields_set)
    return settings


def paths_start(source: RecipeSource) -> Path:
    """Return the base folder for a recipe's relative paths: a TOML file's own, or the working directory."""
    return Path() if isinstance(source, Mapping) else Path(source).parent


def override_key(override: str) -> str:
    """Return the key of an override "key=value"."""
    return override.partition("=")[0].strip()


def parse_override(override: str) -> tuple[str, Any]:
    """Return the key and the value of "key=value". A value that is not valid TOML is a string."""
    key, (_, equals, text) = override_key(override), override.partition("=")
    if not equals or not key:
        raise InputError(f"override {override!r} is not of the form key=value")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return key, text
    if problem := misread_backslash(f"value = {text}"):
        raise InputError(f"override {key}{problem.removeprefix('value')}")
    return key, value


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_RECIPE_BYTES:
            raise InputError(f"{path}: a recipe may have up to 10 MB. Is this a data file?")
        values = tomllib.loads(text := path.read_text(encoding="utf-8-sig"))
        if problem := misread_backslash(text):
            raise InputError(f"{path}: {problem}")
        return values
    except RecursionError:
        raise InputError(f"{path}: its lists or tables are nested too deeply") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: the file is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}{_toml_hint(error, text)}") from None


def _toml_hint(error: tomllib.TOMLDecodeError, text: str) -> str:
    """Return a hint on the likely cause of a TOML error, or nothing if the parser's own message is enough."""
    if twice := re.match(r"Cannot declare \('(\w+)',\) twice", str(error)):
        return f". Write [{twice[1]}] once, with all its keys under it."
    if re.match("Unescaped|Invalid hex value|Escaped character", str(error)):
        return f". {ADVICE}"
    number = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(number[1]) - 1] if number else ""
    if line.startswith("```"):
        return ". Remove the code fence."
    if pasted := re.search("[\u00a0\u200b\u2018\u2019\u201c\u201d\u2212]", line):
        return f". The line has a {unicodedata.name(pasted[0]).lower()}; type the plain character instead."
    return ""


def _editable_copy(value: Any) -> Any:
    """Return a copy of a recipe's mapping that overrides may change. Rows and functions in it are shared."""
    if isinstance(value, Mapping):
        copy = {key: _editable_copy(item) for key, item in value.items()}
        return copy | ({"tasks": list(map(_editable_copy, tasks))} if (tasks := task_tables(copy)) else {})
    if isinstance(value, list | tuple):
        return [dict(item) if isinstance(item, Mapping) else item for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _apply_override(key: str, value: Any, values: dict[str, Any]) -> None:
    *parents, last = key.split(".")
    table: Any = values
    try:
        for part in parents:
            table = table[int(part)] if isinstance(table, list) else table.setdefault(part, {})
        table[int(last) if isinstance(table, list) else last] = _editable_copy(value)
    except (ValueError, IndexError, TypeError, AttributeError):
        raise InputError(
            f"override {key!r} names nothing in the recipe. Items of a list count from 0, as in rewards.0.weight"
        ) from None
    if parents == ["run"] and last in ("steps", "epochs"):  # either one replaces the other
        table.pop("epochs" if last == "steps" else "steps", None)
