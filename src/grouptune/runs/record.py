"""A run's recipe.json, which records its settings and what it was built on. This is the file's only reader."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from grouptune.core.errors import InputError
from grouptune.core.files import to_json, write_file
from grouptune.core.fingerprints import Fingerprint
from grouptune.core.redaction import HIDDEN, without_secrets
from grouptune.core.tables import dotted_keys, map_texts, texts_in, with_task_names, within_task
from grouptune.core.tasks import SOLE_TASK
from grouptune.runs.migrations import FORMAT_VERSION, upgraded

RECIPE_FILE = "recipe.json"
PYTHON_OBJECT = re.compile(r"<rows in memory>|<(?:function|model) .*>")  # as core/fields.py saves one
TEXT_KEYS = ("data.prompt", "data.completion", "data.chat_template_kwargs", "sampling.stop")


def _is_text(key: str) -> bool:
    """Return whether a key holds text that shapes prompts or answers, which is never a path or a placeholder."""
    return within_task(key).startswith(TEXT_KEYS)


def stored_tasks(recipe: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return each task of a saved recipe as a recipe without [[tasks]], by name, as `Recipe.by_task` does."""

    def alone(task: Mapping[str, Any]) -> dict[str, Any]:
        own = {name: table for name, table in task.items() if name not in ("name", "weight")}
        for name in ("sampling", "images"):
            own[name] = recipe[name] | {key: value for key, value in own[name].items() if value is not None}
        own["sampling"]["stop"] = recipe["sampling"]["stop"] + task["sampling"]["stop"]
        return {**recipe, **own, "tasks": []}

    return {task["name"]: alone(task) for task in recipe.get("tasks", ())} or {SOLE_TASK: dict(recipe)}


def is_run(folder: Path) -> bool:
    """Return whether `folder` holds the run of a recipe."""
    return os.path.isfile(folder / RECIPE_FILE)  # unlike Path.is_file, it does not raise for an invalid name


def named_run(source: Any) -> Path | None:
    """Return the run's folder if `source` is that folder or its recipe.json, and None for any other recipe."""
    if isinstance(source, Mapping):
        return None
    folder = Path(source).parent if Path(source).name == RECIPE_FILE else Path(source)
    return Path(os.path.realpath(folder)) if is_run(folder) else None


@dataclass(frozen=True)
class SavedRun:
    """The content of a run's recipe.json, in the present format whichever release wrote it."""

    path: Path  # of the run's folder
    recipe: dict[str, Any]  # with every key filled in
    defaults: dict[str, Any]  # the values that the run took for keys that its recipe left out, by dotted key
    hidden: list[str] = field(default_factory=list)  # the keys whose text has "***" in place of a secret
    ignored: list[str] = field(default_factory=list)  # tables that the recipe may have, and that this run never read
    data_digests: dict[str, str] = field(default_factory=dict)
    origins: dict[str, Fingerprint] = field(default_factory=dict)  # by the key that names each model or file
    has_plain_prompts: bool = False
    tools: list[Any] = field(default_factory=list)  # the JSON schemas that the training rows have in common

    @classmethod
    def of(cls, recipe: Mapping[str, Any], defaults: Mapping[str, Any]) -> Self:
        """Make the record of a recipe that has not run yet, with its secrets hidden."""
        plain = json.loads(to_json(recipe))
        safe, texts = without_secrets(plain), dict(texts_in(plain))
        hidden = [key for key, text in texts_in(safe) if text != texts[key] or (text == HIDDEN and "headers." in key)]
        return cls(Path(recipe["output_dir"]), safe, json.loads(to_json(defaults)), hidden)

    @classmethod
    def read(cls, run: Path) -> Self:
        """Read the record in the folder `run`, or raise InputError if it is missing or damaged."""
        file = run / RECIPE_FILE
        try:
            saved = upgraded("record", json.loads(file.read_bytes()), run)
            origins = {key: Fingerprint(**found) for key, found in saved["origins"].items()}
            lists = (list(saved["hidden"]), list(saved["ignored"]))
            digests = dict(saved["data_digests"])
            prompts = saved["plain_prompts"], list(saved.get("tools", ()))
            record = cls(run, saved["recipe"], dict(saved["defaults"]), *lists, digests, origins, *prompts)
            os.fspath(record.settings["output_dir"])
        except InputError:
            raise
        except OSError as error:
            raise InputError(f"{file}: {error.strerror}") from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise InputError(f"{file} is damaged or was not written by grouptune") from None
        return record

    @classmethod
    def find(cls, run: Path) -> Self | None:
        """Read the record in the folder `run`, or return None if it is missing or damaged."""
        try:
            return cls.read(run) if is_run(run) else None
        except InputError:
            return None

    def write(self) -> None:
        """Write the record into the run's folder, atomically."""
        content = asdict(self)
        content["plain_prompts"] = content.pop("has_plain_prompts")
        del content["path"]
        write_file(self.path / RECIPE_FILE, to_json({"format_version": FORMAT_VERSION} | content, indent=2) + "\n")

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The recipe as a flat dict with keys such as "data.train", and paths updated if the project has moved."""
        return dotted_keys(self._relocated())

    @property
    def tasks(self) -> dict[str, dict[str, Any]]:
        """The stored recipe as each of its tasks sees it, by the task's name."""
        return stored_tasks(self.recipe)

    def defaults_for(self, tasks: Sequence[Any]) -> dict[str, Any]:
        """Return `defaults` for a recipe whose tasks have these names. Choosing one task changes its place."""
        own = [task["name"] for task in self.recipe.get("tasks", ())]
        prefixes = {f"tasks.{own.index(name)}.": f"tasks.{place}." for place, name in enumerate(tasks) if name in own}
        prefixes[""] = ""  # of the keys outside the tasks
        return {
            prefixes[prefix] + within_task(key): value
            for key, value in self.defaults.items()
            if (prefix := key.removesuffix(within_task(key))) in prefixes
        }

    def as_written(self) -> dict[str, Any]:
        """Return the recipe as a user would write it: with paths for the run's current location, and no defaults."""

        def given(table: dict[str, Any], prefix: str) -> dict[str, Any]:
            return {key: value for key, value in table.items() if self.defaults.get(prefix + key, ...) != value}

        def written(level: dict[str, Any], prefix: str) -> dict[str, Any]:
            """Take the defaults out of the whole recipe, or out of one task."""
            own = given(level, prefix)
            own["rewards"] = [given(each, f"{prefix}rewards.{place}.") for place, each in enumerate(own["rewards"])]
            own["tasks"] = [written(task, f"tasks.{place}.") for place, task in enumerate(own.get("tasks", ()))]
            tables = {name: given(table, f"{prefix}{name}.") for name, table in own.items() if isinstance(table, dict)}
            # An empty [adapter] still asks for an adapter.
            return {name: value for name, value in (own | tables).items() if value not in ({}, []) or name == "adapter"}

        return written(self._relocated(), "") | {"output_dir": str(self.path)}

    def require_whole(self, values: Mapping[str, Any], texts_only: bool = False) -> None:
        """Raise InputError if `values` from this record still hold a placeholder for a secret or a Python object.

        With `texts_only`, only the keys that shape prompts and answers are checked.
        """
        # Without the task's place, which changes when one task is chosen.
        hidden = {(within_task(key), text) for key, text in texts_in(self.recipe) if key in self.hidden}
        names = [task.get("name") for task in values.get("tasks", ()) if isinstance(task, dict)]
        for place, text in texts_in(values):
            key = with_task_names(place, names)
            is_hidden = (within_task(key), text) in hidden
            if is_hidden and _is_text(key):
                raise InputError(
                    f"{self.path / RECIPE_FILE} has {HIDDEN} in place of a part of {key}. Write the true text there."
                )
            if is_hidden and not texts_only:
                raise InputError(f"{self.path} does not hold the secret in {key}. Give it again: {key}=...")
            if PYTHON_OBJECT.fullmatch(text) and not _is_text(key) and not texts_only:
                raise InputError(
                    f"{self.path} was trained from Python, and could not save {text}. Give it again: {key}=..."
                )

    def _relocated(self) -> dict[str, Any]:
        """Return the recipe with the new path of each file that has moved along with the run."""
        old_run, run = self.recipe["output_dir"], self.path.resolve()

        def moved(key: str, text: str) -> str:
            if _is_text(key) or not os.path.isabs(text) or Path(text).parts[:2] != Path(old_run).parts[:2]:
                return text
            file, colon, name = text.rpartition(":") if ".py:" in text else (text, "", "")
            path = os.path.normpath(run / os.path.relpath(file, old_run))
            return path + colon + name if os.path.exists(path) else text  # the run may have moved alone

        relocated: dict[str, Any] = map_texts(moved, self.recipe)
        return relocated
