"""The recipe that a run folder holds, as it would be written by hand for the folder's present place."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic_core import to_jsonable_python

from grouptune.core.errors import InputError
from grouptune.core.fields import Section
from grouptune.recipe.settings import Recipe

RECIPE_FILE = "recipe.json"
FORMAT_VERSION = 1
PYTHON_OBJECT = re.compile(r"<rows in memory>|<(?:function|model) .*>")  # as `fields.py` saves one
HIDDEN_SECRET = re.compile(r"://\*\*\*@|[?&][\w-]+=\*\*\*|^(?:Bearer )?\*\*\*$")  # as `redaction.py` leaves one


def named_run(source: Any) -> Path | None:
    """The run that `source` names by its folder or by its saved recipe. None for any other source of a recipe."""
    if isinstance(source, Mapping):
        return None
    path = Path(source)
    folder = path.parent if path.name == RECIPE_FILE else path
    return Path(os.path.realpath(folder)) if os.path.isfile(folder / RECIPE_FILE) else None


def stored_values(run: Path) -> dict[str, Any]:
    """The keys of the run's recipe that differ from their defaults, with paths that hold where the run now is."""
    saved = _read(run)["recipe"]
    return relocated(_without_defaults(saved, Recipe), saved["output_dir"], run) | {"output_dir": str(run)}


def stored_digests(run: Path) -> dict[str, str]:
    return _read(run).get("data_digests", {})


def moved_with(model: Path, path: str) -> str:
    """Where `path` is now, if it was recorded in `model`, a model folder of a run that may have moved since."""
    if (run := named_run(model.parent)) is None:
        return path
    return relocated(path, _read(run)["recipe"]["output_dir"], run)


def relocated(value: Any, old_run: str, run: Path) -> Any:
    """`value` with each path that has moved along with the run changed to its new place.

    If only the run has moved, nothing is at that place, and the path stays.
    """
    if isinstance(value, dict):
        return {key: relocated(item, old_run, run) for key, item in value.items()}
    if isinstance(value, list):
        return [relocated(item, old_run, run) for item in value]
    if not isinstance(value, str) or not os.path.isabs(value) or Path(value).parts[:2] != Path(old_run).parts[:2]:
        return value
    file, colon, name = value.rpartition(":") if ".py:" in value else (value, "", "")
    moved = os.path.normpath(run / os.path.relpath(file, old_run))
    return moved + colon + name if os.path.exists(moved) else value


def require_whole(values: Mapping[str, Any], run: Path) -> None:
    """Refuse a stored recipe that still has a value which could not be saved."""
    for key, text in _texts(values):
        if PYTHON_OBJECT.fullmatch(text) and not key.startswith(("data.prompt", "data.completion", "sampling")):
            raise InputError(f"{run} was trained from Python, and could not save {text}. Give it again: {key}=...")
        if key.startswith(("rewards", "environment")) and HIDDEN_SECRET.search(text):
            raise InputError(f"{run} does not hold the secret in {key}. Give it again: {key}=...")


def _read(run: Path) -> dict[str, Any]:
    file = run / RECIPE_FILE
    try:
        saved: dict[str, Any] = json.loads(file.read_bytes())
        version, _ = saved["format_version"], os.fspath(saved["recipe"]["output_dir"])
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{file} is damaged or was not written by grouptune") from None
    if version != FORMAT_VERSION:
        raise InputError(f"{file} has format version {version}, which needs a newer grouptune")
    return saved


def _without_defaults(values: Any, section: type[Section]) -> Any:
    """A saved recipe has every key, and some may be given only for certain methods or rewards."""
    if isinstance(values, list):
        return [_without_defaults(item, section) for item in values]
    if not isinstance(values, dict):
        return values
    kept = {}
    for key, value in values.items():
        field = section.model_fields.get(key)
        if field and not field.is_required() and value == to_jsonable_python(field.default):
            continue
        kinds = (field.annotation, *get_args(field.annotation)) if field else ()
        inner = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)
        value = _without_defaults(value, inner) if inner else value
        if not (field and isinstance(field.default, Section) and value == {}):  # saved before the table had all keys
            kept[key] = value
    return kept


def _texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, Mapping | list):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _texts(item, f"{key}.{name}" if key else str(name))
