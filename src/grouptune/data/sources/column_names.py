"""Match the names of columns and splits that a recipe asks for with those that people type."""

import re
import unicodedata
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import lru_cache, reduce
from operator import getitem
from typing import Any

from grouptune.core.errors import InputError

USUAL_NAMES = ("prompt", "completion", "messages", "text", "label")
KNOWN_NAMES = ("instruction", "question", "problem", "query", "input", "output", "response", "answer", "solution")
LONGEST_NAME = 200
DEFAULT_SPLITS = ("train", "test")
TRAINING_NAMES = {"train", "training"}
HELD_OUT_NAMES = {"test", "testing", "validation", "valid", "val", "dev", "eval", "evaluation", "holdout"}
GOLD_NAMES, VERL_GOLD = ("answer", "label"), "reward_model.ground_truth"


@lru_cache(maxsize=1024)
def folded(name: str) -> str:
    """Return a name in the form in which names are compared, so that "Gold answer " equals "gold_answer"."""
    return re.sub(r"[\s_\ufeff\u200b]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()


def count_wanted(names: Collection[str], wanted: Collection[str]) -> int:
    """Count how many of the `wanted` columns are among `names`. With no `wanted`, count those in USUAL_NAMES."""
    return len({folded(name) for name in names if len(name) <= LONGEST_NAME} & set(map(folded, wanted or USUAL_NAMES)))


def with_wanted_names(row: Any, wanted: tuple[str, ...]) -> Any:
    """Return the row with each `wanted` column filled from another spelling, or from a path such as "info.answer".

    A name that matches two columns is left unfilled.
    """
    if not wanted or not isinstance(row, dict | Mapping):
        return row
    found = {}
    for name, path in (paths := _paths(tuple(row), wanted)).items():
        with suppress(KeyError, TypeError):
            found[name] = reduce(getitem, path, row)
    if not found:
        return row
    return {own: row[own] for own in row if own in wanted or [own] not in paths.values()} | found


@lru_cache(maxsize=64)
def _paths(names: tuple[Any, ...], wanted: tuple[str, ...]) -> dict[str, list[Any]]:
    """Return the keys that lead to each missing column: its name in another spelling, or a path into an object."""
    fits = {name: [own for own in names if folded(str(own)) == folded(name)] for name in wanted if name not in names}
    paths = {name: own or (VERL_GOLD if name in GOLD_NAMES else name).split(".") for name, own in fits.items()}
    return {name: path for name, path in paths.items() if path[0] in names and len(fits[name]) < 2}


def names_a_split(name: str) -> bool:
    """Return True if the name of a sheet or a key says that it holds training or held-out rows."""
    return bool(_words(name) & (TRAINING_NAMES | HELD_OUT_NAMES))


def choose_split(names: Collection[str], split: str, fit: Callable[[str], Any], missing: str) -> str:
    """Return the sheet or key that is named `split`, or raise InputError that starts with the text `missing`.

    If "train" or "test" is absent, the one name with the best `fit` is used, unless it names the opposite split.
    """
    if named := [name for name in names if folded(name) == folded(split)]:
        return named[0]
    fits, others = {name: fit(name) for name in names}, HELD_OUT_NAMES if split == "train" else TRAINING_NAMES
    best, *tied = [name for name in names if fits[name] == max(fits.values())]
    if tied or split not in DEFAULT_SPLITS or _words(best) & others:
        raise InputError(f"{missing} {split!r}. Name one of {[*names]!r:.200} in data.train_split or data.eval_split.")
    return best


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.casefold()))
