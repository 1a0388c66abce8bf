"""Matches the column names that a recipe asks for with those that people type."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

USUAL_NAMES = ("prompt", "completion", "messages", "text", "label")
LONGEST_NAME = 200


def folded(name: str) -> str:
    """The form in which names are compared: "Gold answer " equals "gold_answer"."""
    return re.sub(r"[\s_\ufeff\u200b]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()


def count_wanted(names: Collection[str], wanted: Collection[str]) -> int:
    """How many of the `wanted` columns are among `names`. If none are given, the usual ones are looked for."""
    return len({folded(name) for name in names if len(name) <= LONGEST_NAME} & set(map(folded, wanted or USUAL_NAMES)))


def with_wanted_names(row: Any, wanted: tuple[str, ...]) -> Any:
    """The row with its columns spelt as in `wanted`. A name that fits two columns is given to neither."""
    if not isinstance(row, Mapping) or not (sources := _sources(tuple(row), wanted)):
        return row
    kept = {name: value for name, value in row.items() if name in wanted or name not in sources.values()}
    return kept | {name: row[source] for name, source in sources.items()}


@lru_cache(maxsize=64)
def _sources(names: tuple[Any, ...], wanted: tuple[str, ...]) -> dict[str, Any]:
    fits = {name: [own for own in names if folded(str(own)) == folded(name)] for name in wanted if name not in names}
    return {name: own[0] for name, own in fits.items() if len(own) == 1}
