"""Read the rows' gold values, and check them all before a run starts, so that no bad one is met in the middle."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from grouptune.core.episodes import Row, is_missing
from grouptune.core.errors import InputError
from grouptune.rewards.protocol import RewardSetup

log = logging.getLogger(__name__)


def is_empty(value: Any) -> bool:
    """Return whether a cell is None, NaN or only white space."""
    return is_missing(value) or (isinstance(value, str) and not value.strip())


def single_text(row: Row, column: str) -> str | None:
    """Return a cell's value as text, or None if it is empty. Raise ValueError if it is a list or a dict."""
    if isinstance(row.get(column), list | tuple | dict):
        raise ValueError(f"{column!r} must be a single value, not {row[column]!r:.60}")
    return (listed_texts(row, column) or [""])[0] or None


def listed_texts(row: Row, column: str) -> list[str] | None:
    """Return the value or the list of values in a cell as texts, or None if it is empty."""
    values = cell if isinstance(cell := row.get(column), list | tuple) else [cell]
    if any(isinstance(value, dict | list) for value in values):
        raise ValueError(f"{column!r} must be a text or a list of texts, not {cell!r:.60}")
    whole = (
        int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e16 else value
        for value in values
    )
    return [str(value) for value in whole if not is_empty(value)] or None


def check_gold(setup: RewardSetup, columns: Sequence[str], read: Callable[[Row], object]) -> None:
    """Refuse a missing column or an unreadable row, and warn of rows without a gold value.

    `read` returns a row's gold value or None, and raises ValueError to say what is wrong with it.
    """
    named = " and ".join(map(repr, columns))
    for table in setup.tables:
        for column in columns:
            table.require(column, f"the reward {setup.name!r}")
        empty, count = [], 0
        for count, row in enumerate(table, 1):
            try:
                empty += [count - 1] * (read(row) is None)
            except ValueError as error:
                raise InputError(f"{table.place(count - 1)}: for the reward {setup.name!r}, {error}") from None
        if len(empty) == count:
            raise InputError(f"{table.name}: every row has an empty {named}, which the reward {setup.name!r} needs")
        if empty:
            log.warning(
                f"The reward {setup.name!r} will not score {len(empty)} rows with an empty {named}, "
                f"the first at {table.place(empty[0])}."
            )
