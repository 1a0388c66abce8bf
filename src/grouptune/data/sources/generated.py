"""Make tables from a row function or a reasoning-gym task, either all at once or lazily from seeds."""

import importlib.util
import inspect
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal

from grouptune.core.episodes import Row
from grouptune.core.errors import InputError, RowError, first_line, suggestion
from grouptune.core.fields import GYM_PREFIX, callable_name
from grouptune.data.settings import DataSettings
from grouptune.data.sources.table import Table
from grouptune.usercode.calling import Aborted, Importer, contained

log = logging.getLogger(__name__)

# Held-out rows take their seeds below SEEDS_PER_RUN, and training rows from there up, so the two never share one.
SEEDS_PER_RUN = 100_000_000
FIRST_HELD_OUT_SEEDS = {"test": 0, "validation": SEEDS_PER_RUN // 2}
HELD_OUT_ROWS = 200  # if the recipe does not say
CHECKED_ROWS = 64
REMEMBERED_SEEDS = 64
# A compromise: some reasoning-gym tasks make a whole set at once, and others read files anew for each set.
SEEDS_PER_SET = 64
# These draw from sets of strings, whose order differs from one process to the next.
HASH_DEPENDENT_TASKS = ("isomorphic_strings", "polynomial_multiplication", "ransom_note", "word_ladder")


@dataclass(frozen=True)
class SeededTable(Table):
    """A table whose rows a function makes from consecutive seeds, each when it is read."""


@dataclass(frozen=True)
class EndlessTable(SeededTable):
    """A table with a generated row at every index. Its length counts only the first rows, which are checked early."""

    def _record_number(self, index: int) -> int:
        return index


class SeededRows:
    """Gives indexed access to the rows that a function makes from consecutive seeds, equally many from each."""

    def __init__(self, name: str, make: Callable[..., Any], first_seed: int) -> None:
        self._name, self._make, self._first_seed = name, make, first_seed
        self._remembered = lru_cache(REMEMBERED_SEEDS)(self._rows_of)
        first, again = self._remembered(first_seed), self._rows_of(first_seed)
        digests = {Table(name, rows, kept=range(len(rows))).digest() for rows in (first, again)}
        if len(digests) > 1:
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
        if isinstance(made := _call(name, make), str | Mapping) or not isinstance(made, Iterable):
            raise InputError(f"{name} has no parameter 'seed', so it must return a list of all the rows: {made!r:.60}")
        rows = _call(name, partial(list, made))
        return Table(name, rows, kept=range(len(rows)), folder=folder)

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
    records = SeededRows(name, make, first_seed)
    return kind(name, records, kept=range(count), folder=folder, place_of=records.place)


def _find_function(source: Any, kwargs: Mapping[str, Any]) -> tuple[str, Callable[..., Any], Path]:
    """Find a function that makes rows. Return its name, the function with `kwargs` bound, and its file's folder."""
    if "seed" in kwargs:
        raise InputError("data.source_kwargs cannot set 'seed', which differs for each row; set data.seed")
    if callable(source):
        name, function, folder = f"the function {callable_name(source)}", source, Path()
    elif source.startswith(GYM_PREFIX):
        return source, _gym_task(source.removeprefix(GYM_PREFIX), kwargs), Path()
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


def _gym_task(task: str, options: Mapping[str, Any]) -> Callable[[int], Row]:
    """Return a function that makes a reasoning-gym task's row from a seed. `options` go into the task's config."""
    if importlib.util.find_spec("reasoning_gym") is None:
        raise InputError(f"the task {task!r} needs reasoning-gym: install grouptune with the extra 'reasoning-gym'")
    from reasoning_gym.factory import DATASETS, create_dataset

    if task not in DATASETS:
        raise InputError(f"reasoning-gym has no task {task!r}. {suggestion(task, DATASETS)}")
    known = [field.name for field in fields(DATASETS[task][1]) if field.name not in ("seed", "size")]
    if unknown := sorted(options.keys() - known):
        raise InputError(f"data.source_kwargs: {task} has no option {unknown[0]!r}. {suggestion(unknown[0], known)}")

    if task in HASH_DEPENDENT_TASKS and not os.environ.get("PYTHONHASHSEED", "").isdigit():
        log.warning(f"The rows of {task} differ between processes. To resume or use workers, set PYTHONHASHSEED=0.")

    @lru_cache(1)
    def entries_from(first_seed: int) -> Any:
        return create_dataset(task, seed=first_seed, size=SEEDS_PER_SET, **options)

    try:
        entries_from(0)
    except (AssertionError, TypeError, ValueError) as error:  # a config is validated by assertions
        raise InputError(f"data.source_kwargs: {task} refuses these options: {first_line(error)}") from None

    def row(seed: int) -> Row:
        place = seed % SEEDS_PER_SET  # an entry is drawn from its set's seed plus its index
        return {**entries_from(seed - place)[place], "task": task, "options": dict(options)}

    return row


def _call(place: str, function: Callable[[], Any]) -> Any:
    try:
        return contained(function)
    except Aborted as error:
        raise RowError(f"{place}: {first_line(error)}") from error
    except Exception as error:
        raise RowError(f"{place}: it raised {type(error).__name__}: {first_line(error)}") from error
