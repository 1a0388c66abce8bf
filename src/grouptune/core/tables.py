"""Names the values inside nested tables, such as a recipe's, by dotted keys."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any


def dotted_keys(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Return a recipe's values by the keys that a user writes, such as "seed", "run.steps" and "rewards.0.use"."""
    entries = {name: value for name, value in recipe.items() if name not in ("rewards", "tasks")}
    entries |= {f"tasks.{place}": dotted_keys(task) for place, task in enumerate(recipe.get("tasks", ()))}
    entries |= {f"rewards.{place}": reward for place, reward in enumerate(recipe.get("rewards", ()))}
    keys: dict[str, Any] = {}
    for name, entry in entries.items():
        keys |= {f"{name}.{key}": value for key, value in entry.items()} if isinstance(entry, dict) else {name: entry}
    return keys


def within_task(key: str) -> str:
    """Return a dotted key without the task that it belongs to: "data.train" for "tasks.0.data.train"."""
    return re.sub(r"^tasks\.[\w-]+\.", "", key)


def with_task_names(text: str, names: Sequence[Any]) -> str:
    """Rewrite the keys in a message that count a task by its place, so that they give its name."""
    by_place = {
        str(place): name for place, name in enumerate(names) if isinstance(name, str) and names.count(name) == 1
    }
    return re.sub(r"\btasks\.(\d+)\b(?!\.name)", lambda key: f"tasks.{by_place.get(key[1], key[1]):.40}", text)


def texts_in(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield each string inside nested dicts and lists, with its dotted key. Items of a list count from 0."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from texts_in(item, _joined(key, name))


def map_texts(change: Callable[[str, str], str], value: Any, key: str = "") -> Any:
    """Return a copy of nested dicts and lists in which each string is replaced by `change(dotted key, string)`."""
    if isinstance(value, dict):
        return {name: map_texts(change, item, _joined(key, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [map_texts(change, item, _joined(key, place)) for place, item in enumerate(value)]
    return change(key, value) if isinstance(value, str) else value


def _joined(key: str, name: object) -> str:
    return f"{key}.{name}" if key else str(name)
