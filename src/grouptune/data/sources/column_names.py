"""Match the names of columns and splits that a recipe asks for with those that people type."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache, reduce
from operator import getitem
from typing import Any

USUAL_NAMES = ("prompt", "completion", "messages", "text", "label")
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
    """Count the `wanted` columns among `names`. If none are wanted, count the usual ones."""
    return len({folded(name) for name in names if len(name) <= LONGEST_NAME} & set(map(folded, wanted or USUAL_NAMES)))


def with_wanted_names(row: Any, wanted: tuple[str, ...]) -> Any:
    """Give a row the `wanted` columns that it has in another spelling, or inside an object as with "info.answer".

    A name that fits two columns is given to neither.
    """
    if not wanted or not isinstance(row, dict | Mapping):
        return row
    renames, paths = _sources(tuple(row), wanted)
    if renames:
        kept = {name: value for name, value in row.items() if name in wanted or name not in renames.values()}
        row = kept | {name: row[source] for name, source in renames.items()}
    for name, path in paths.items():
        with suppress(KeyError, TypeError):
            row = {**row, name: reduce(getitem, path, row)}
    return row


@lru_cache(maxsize=64)
def _sources(names: tuple[Any, ...], wanted: tuple[str, ...]) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """For the wanted columns that are missing, find a column in another spelling, or else a path into an object."""
    fits = {name: [own for own in names if folded(str(own)) == folded(name)] for name in wanted if name not in names}
    paths = {name: (VERL_GOLD if name in GOLD_NAMES else name).split(".") for name, own in fits.items() if not own}
    renames = {name: own[0] for name, own in fits.items() if len(own) == 1}
    return renames, {name: path for name, path in paths.items() if path[0] in names}


def names_a_split(name: str) -> bool:
    """Return True if the name of a sheet or a key says that it holds training or held-out rows."""
    return bool(_words(name) & (TRAINING_NAMES | HELD_OUT_NAMES))


def may_stand_in(name: str, split: str) -> bool:
    """Return True if a sheet or key may replace a missing default split, because it is not named for the other one."""
    return split in DEFAULT_SPLITS and not _words(name) & (HELD_OUT_NAMES if split == "train" else TRAINING_NAMES)


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.casefold()))
