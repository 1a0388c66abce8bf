"""Make tables of the rows that a function returns: all at once, or from seeds and without end."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal

from grouptune.core.errors import InputError, RowError, first_line, suggestion
from grouptune.core.fields import GYM_PREFIX, callable_name
from grouptune.data.settings import DataSettings
from grouptune.data.sources.gym_tasks import gym_task
from grouptune.data.sources.table import Table
from grouptune.usercode.calling import Aborted, Importer, contained

# Held-out rows take their seeds below SEEDS_PER_RUN, and training rows from there up, so the two never share one.
SEEDS_PER_RUN = 100_000_000
FIRST_HELD_OUT_SEEDS = {"test": 0, "validation": SEEDS_PER_RUN // 2}
HELD_OUT_ROWS = 200  # if the recipe does not say
CHECKED_ROWS = 64
REMEMBERED_SEEDS = 64


@dataclass(frozen=True)
class SeededTable(Table):
    """A table whose rows a function makes from consecutive seeds, each when it is read."""

    def place(self, index: int) -> str:
        return self.records.place(self._record_number(index))


@dataclass(frozen=True)
class EndlessTable(SeededTable):
    """A table with a generated row at every index. Its length counts only the first rows, which are checked early."""

    def _record_number(self, index: int) -> int:
        return index


class SeededRows:
    """Calls a function with consecutive seeds, and numbers the rows. It gives one row or equally many for each seed."""

    def __init__(self, name: str, make: Callable[..., Any], first_seed: int) -> None:
        self._name, self._make, self._first_seed = name, make, first_seed
        self._remembered = lru_cache(REMEMBERED_SEEDS)(self._rows_of)
        first, again = self._remembered(first_seed), self._rows_of(first_seed)
        if _digest(name, first) != _digest(name, again):
            raise InputError(
                f"{name} gave different rows for the same seed, so workers and resumed runs would not agree. "
                "Draw all that is random from random.Random(seed) or numpy.random.default_rng(seed)."
            )
        self._per_seed = len(first)

    def __getitem__(self, number: int) -> Any:
        offset, place = divmod(number, self._per_seed)
        if len(rows := self._remembered(seed := self._first_seed + offset)) != self._per_seed:
            raise RowError(
                f"{self._name} gave {len(rows)} rows for the seed {seed}, and {self._per_seed} for "
                f"{self._first_seed}. It must give as many for each."
            )
        return rows[place]

    def place(self, number: int) -> str:
        """Name the function and the seed that give a row."""
        offset, place = divmod(number, self._per_seed)
        return f"{self._name}, seed {self._first_seed + offset}" + f", row {place + 1}" * (self._per_seed > 1)

    def _rows_of(self, seed: int) -> list[Any]:
        made = _call(f"{self._name}, seed {seed}", partial(self._make, seed=seed))
        if isinstance(made, Mapping):
            return [made]
        if not isinstance(made, list) or not made:
            raise RowError(f"{self._name}, seed {seed}: it must return a dict or a list of dicts, not {made!r:.60}")
        return made


def generated_table(data: DataSettings, seed: int, key: Literal["train", "eval"], is_held_out: bool) -> Table:
    """Return the rows of the function that `data.train` or `data.eval` names.

    If it takes a seed, `is_held_out` decides which seeds it gets, and the table is a `SeededTable`.
    """
    name, make, folder = _find_function(getattr(data, key), data.source_kwargs)
    if "seed" not in inspect.signature(make).parameters:
        rows = _call(name, lambda: _listed(make()))
        if not isinstance(rows, list):
            raise InputError(
                f"{name} has no parameter 'seed', so it must return a list of all the rows, not {rows!r:.60}"
            )
        return Table(name, rows, lambda row: row, kept=range(len(rows)), folder=folder)

    kind = SeededTable
    if is_held_out:
        if data.eval_split not in FIRST_HELD_OUT_SEEDS:
            raise InputError(f'data.eval_split must be "test" or "validation" for {name}, not {data.eval_split!r}')
        first_seed = FIRST_HELD_OUT_SEEDS[data.eval_split]
        count = (data.hold_out if key == "train" else data.eval_rows) or HELD_OUT_ROWS
        if count > SEEDS_PER_RUN // 2:
            raise InputError(f"{name}: at most {SEEDS_PER_RUN // 2:,} rows can be held out")
    else:
        first_seed, count = (seed + 1) * SEEDS_PER_RUN, data.train_rows or CHECKED_ROWS
        kind = SeededTable if data.train_rows else EndlessTable
    return kind(name, SeededRows(name, make, first_seed), lambda row: row, kept=range(count), folder=folder)


def _find_function(source: Any, kwargs: Mapping[str, Any]) -> tuple[str, Callable[..., Any], Path]:
    """Find a function that makes rows. Return its name, the function with `kwargs` bound, and its file's folder."""
    if "seed" in kwargs:
        raise InputError("data.source_kwargs cannot set 'seed', which differs for each row; set data.seed")
    if callable(source):
        name, function, folder = f"the function {callable_name(source)}", source, Path()
    elif source.startswith(GYM_PREFIX):
        return source, gym_task(source.removeprefix(GYM_PREFIX), kwargs), Path()
    else:
        name, function, folder = source, Importer().find(source), Path(source.rpartition(":")[0]).parent
    signature = inspect.signature(function)
    try:
        signature.bind_partial(**kwargs)
    except TypeError:
        unknown = min(kwargs.keys() - signature.parameters.keys(), default="")
        hint = suggestion(unknown, signature.parameters)
        raise InputError(f"data.source_kwargs: {name} has no parameter {unknown!r}. {hint}") from None
    return name, partial(function, **kwargs), folder


def _call(place: str, function: Callable[[], Any]) -> Any:
    try:
        return contained(function)
    except Aborted as error:
        raise RowError(f"{place}: {first_line(error)}") from error
    except Exception as error:
        raise RowError(f"{place}: it raised {type(error).__name__}: {first_line(error)}") from error


def _listed(rows: Any) -> Any:
    return list(rows) if isinstance(rows, Iterable) and not isinstance(rows, str | Mapping) else rows


def _digest(name: str, rows: list[Any]) -> str:
    return Table(name, rows, lambda row: row, kept=range(len(rows))).digest()
