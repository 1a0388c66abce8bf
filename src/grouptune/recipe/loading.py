"""A TOML file, a run folder or a mapping, with overrides -> a Recipe, or one message that says what is wrong."""

import os
import re
import tomllib
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from grouptune.core.errors import InputError
from grouptune.core.validation import validate_settings
from grouptune.recipe.backslashes import ADVICE, misread_backslash
from grouptune.recipe.settings import Recipe
from grouptune.recipe.stored import RECIPE_FILE, named_run, require_whole, stored_values

RecipeSource = str | os.PathLike[str] | Mapping[str, Any]
Override = str | tuple[str, Any]  # "key=value", or the two parsed

MAX_RECIPE_BYTES = 10_000_000


def load_recipe(source: RecipeSource, overrides: Sequence[Override] = (), *, runnable: bool = True) -> Recipe:
    """With `runnable` off, a run's recipe may lack what could not be saved, such as rows that were in memory."""
    if isinstance(source, Mapping):
        run, name, values = None, "recipe", _editable_copy(source)
    else:
        run, name = named_run(source), str(source)
        values = stored_values(run) if run else _read(Path(source))
    for override in overrides:
        _apply_override(*(parse_override(override) if isinstance(override, str) else override), values)
    if run and runnable:
        require_whole(values, run)
    try:
        return validate_settings(Recipe, values, folder=paths_start(source))
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def paths_start(source: RecipeSource) -> Path:
    """The folder at which the relative paths of a recipe and its overrides start."""
    return Path() if isinstance(source, Mapping) or named_run(source) else Path(source).parent


def override_key(override: str) -> str:
    return override.partition("=")[0].strip()


def parse_override(override: str) -> tuple[str, Any]:
    """The key and the value of "key=value". A value that is not valid TOML is a string."""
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
        if path.is_dir():
            hint = f" Its run is {path.parent}." if named_run(path.parent) else ""
            raise InputError(f"{path} is neither a recipe nor a run folder, which has a {RECIPE_FILE}.{hint}")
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
    """A sentence on the likely cause, where the parser's own words do not name it."""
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
    """A copy of a recipe's mapping that overrides may change. Rows and functions inside it are not deep-copied."""
    if isinstance(value, Mapping):
        return {key: _editable_copy(item) for key, item in value.items()}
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
