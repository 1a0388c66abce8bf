"""Turns overrides that list several values into the recipes of a sweep, one for each combination."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from grouptune.core.errors import InputError
from grouptune.recipe.loading import Override, override_key, parse_override
from grouptune.recipe.settings import Recipe

MAX_RUNS = 1000
LONGEST_NAME = 150  # of a run's folder; file systems allow 255 bytes
PLAIN_VALUE = re.compile(r"[a-z0-9.+_-]{1,30}")  # lower case, because some file systems ignore case


Loader = Callable[[Sequence[Override]], Recipe]  # returns the swept recipe with the given overrides


def sweep_recipes(load: Loader, overrides: Sequence[str]) -> list[Recipe]:
    """Return a recipe for each combination of the listed values, with a folder in OUTPUT_DIR-sweep named by them."""
    keys = [override_key(override) for override in overrides]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise InputError(f"{repeated[0]} is given twice; list its values once, as in {repeated[0]}=1,2")
    values = {key: _listed_values(load, override) for key, override in zip(keys, overrides, strict=True)}
    if not (swept := sorted(key for key in keys if len(values[key]) > 1)):
        raise InputError("list the values of at least one key, as in optimizer.learning_rate=1e-5,3e-5")
    if "output_dir" in swept:
        raise InputError("a sweep names its runs' folders itself, so output_dir takes one value")
    if (count := math.prod(map(len, values.values()))) > MAX_RUNS:
        raise InputError(f"these values make {count:,} runs, and a sweep may have {MAX_RUNS:,}")
    recipes = []
    for combination in itertools.product(*values.values()):
        chosen = dict(zip(keys, combination, strict=True))
        name = _shortened(",".join(f"{key}={_value_name(chosen[key])}" for key in swept))
        folder = Path(f"{load(list(chosen.items())).output_dir}-sweep", name)
        recipes.append(load([*chosen.items(), ("output_dir", str(folder))]))
    return list({recipe.output_dir: recipe for recipe in recipes}.values())


def _listed_values(load: Loader, override: str) -> list[Any]:
    """Return the values of "key=a,b". "key=[a, b]" means the same, unless the key takes that list as one value."""
    key, text = override_key(override), override.partition("=")[2]
    values = parse_override(f"{key}=[{text}]")[1]
    if isinstance(values, str):  # not TOML: bare words, or one bare text
        words = [word.strip() for word in text.split(",")] if "," in text else [text]
        if len(words) > 1 and not all(re.fullmatch(r"[^\s{}]+", word) for word in words):
            raise InputError(f"{key}: put each value in double quotes, to show which commas lie between values")
        if len(words) > 1 and text.strip().startswith("["):
            words[0], words[-1] = words[0].removeprefix("["), words[-1].removesuffix("]")
        return [parse_override(f"{key}={word}")[1] for word in words]
    if len(values) == 1 and isinstance(values[0], list) and values[0]:
        try:
            load([(key, values[0])])
        except InputError:
            return values[0]
    return values or [""]


def _value_name(value: Any) -> str:
    """Return a short name for a value that is safe in a folder's name, and that no other value gets."""
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
    if PLAIN_VALUE.fullmatch(text) and not text.endswith("."):
        return text
    return f"{'-'.join(re.findall(r'[A-Za-z0-9.]+', text))[-24:]}-{_digest(text)}"


def _shortened(name: str) -> str:
    safe = re.sub(r"[^\w.,=+-]", "-", name, flags=re.ASCII)[:LONGEST_NAME]
    return name if safe == name else f"{safe}-{_digest(name)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:6]
