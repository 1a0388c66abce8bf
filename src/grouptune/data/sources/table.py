"""Define the table that holds a run's rows, and that knows each row's file and line for error messages."""

import bisect
import hashlib
import itertools
import json
import logging
import re
import sys
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import PIL.Image

from grouptune.core.episodes import Row, label_text
from grouptune.core.errors import InputError, RowError, first_line, json_fault, suggestion
from grouptune.data.images.photos import UNREADABLE
from grouptune.data.sources.arrow_nulls import without_added_nulls
from grouptune.data.sources.column_names import with_wanted_names

log = logging.getLogger(__name__)

T = TypeVar("T")
FIRST_REPORT, LATER_REPORTS = 2.0, 10.0  # seconds
MAX_ROW_CHARACTERS = 16_000_000  # some four million tokens
MAX_NESTING = 64
TOO_LONG = f"the row has more than {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row's lists and objects are nested more than {MAX_NESTING} deep"


@dataclass(frozen=True)
class Table:
    """Rows from any source, read one at a time. A subset is a copy of the table with other indices in `kept`."""

    name: str
    records: Any  # indexable; a file's records stay on disk
    decode: Callable[[Any], Any] = lambda record: record  # makes a row of a record
    unit: str = "row"
    first_number: int = 1  # of record 0, as the user's editor counts
    kept: Sequence[int] = ()  # the indices of the records that are its rows
    folder: Path | Callable[[int], Path] = Path()  # where relative paths start: for all records, or by record
    place_of: Callable[[int], str] | None = None  # names a record, if its unit and number do not
    arrow_features: Mapping[str, Any] | None = None  # if the records come from Arrow; empty if the types are unknown
    numbers: Sequence[int] | None = None  # of each record, if they do not simply count up from `first_number`
    wanted: tuple[str, ...] = ()  # a column whose name is a near miss of one of these is renamed
    digest_decode: Callable[[Any], Any] | None = None  # gives a row as it was saved, if `decode` tidies it

    def __len__(self) -> int:
        return len(self.kept)

    def __getitem__(self, index: int) -> Row:
        try:
            record = self.records[self._record_number(index)]
            if self.arrow_features is not None:
                record = without_added_nulls(record, self.arrow_features)
            _check_row(row := with_wanted_names(self.decode(record), self.wanted), record)
        except RowError:  # it names the row already
            raise
        except InputError as error:
            raise RowError(f"{self.place(index)}: {error}") from None
        except json.JSONDecodeError as error:
            raise RowError(f"{self.place(index)}: {describe_json_error(error)}") from None
        except RecursionError:
            raise RowError(f"{self.place(index)}: {TOO_DEEP}") from None
        except UNREADABLE as error:  # `datasets` decodes an image when its row is read
            raise RowError(f"{self.place(index)}: cannot be read: {first_line(error)}") from error
        return row

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, self.indices("checking"))

    def indices(self, activity: str = "tokenizing") -> Iterator[int]:
        """Yield the index of each row, and log progress if the loop over them is slow."""
        return with_progress(range(len(self)), f"{self.name}: {activity}", len(self))

    def place(self, index: int) -> str:
        """Say where a row is in the words of the user's editor, such as "train.jsonl, line 7"."""
        record = self._record_number(index)
        if self.place_of:
            return self.place_of(record)
        return f"{self.name}, {self.unit} {self.numbers[record] if self.numbers else record + self.first_number}"

    @contextmanager
    def blaming(self, index: int) -> Iterator[None]:
        """Add the row's file and line to any InputError that the block raises."""
        try:
            yield
        except RowError:  # it names its row already
            raise
        except InputError as error:
            raise RowError(f"{self.place(index)}: {error}") from None

    def folder_of(self, index: int) -> Path:
        """Return the folder at which the relative paths in a row start."""
        return self.folder(self._record_number(index)) if callable(self.folder) else self.folder

    def _record_number(self, index: int) -> int:
        return int(self.kept[index])

    @cached_property
    def columns(self) -> list[str]:
        """Return the name of every column that any row has."""
        return list(dict.fromkeys(column for row in self for column in row))

    @cached_property
    def notes(self) -> dict[str, Any]:
        """Return a cache for results that take a pass over the rows. A copy of the table starts with an empty one."""
        return {}

    def require(self, column: str, purpose: str) -> None:
        """Raise InputError, with the likely cause, if no row has this column."""
        if column not in self.columns:
            hint = suggestion(column, self.columns)
            if len(self.columns) == 1 and re.search(rf"\b{re.escape(column)}\b", str(self.columns[0])):
                hint = f"Its only column is {self.columns[0]!r:.80}; set data.delimiter."
            elif len(self) and column.casefold() in (str(cell).strip().casefold() for cell in self[0].values()):
                hint = "The names seem to be in its second row: remove the title above them."
            raise InputError(f"{self.name}: there is no column {column!r}, which {purpose} needs. {hint}")

    def classes(self, column: str) -> list[str]:
        """Return each row's value in the column by which the rows are balanced."""
        self.require(column, "data.balance")
        classes = [sys.intern(label_text(row.get(column))) for row in self]
        if "" in classes:
            place = self.place(classes.index(""))
            raise InputError(f"{place}: there is no value for {column!r}, which data.balance needs")
        return classes

    def sample(self, count: int | None, balance: str | None = None) -> "Table":
        """Return a table of `count` random rows, balanced over the column `balance` if given.

        They are random because files are often sorted, and the same under any seed so that runs can be compared.
        """
        if count is None or count >= len(self):
            return self
        picks: Any = np.random.RandomState(0).permutation(len(self))
        if balance:  # every class's first row, then every class's second, and so on
            classes, turns = self.classes(balance), defaultdict[str, Iterator[int]](itertools.count)
            picks = sorted(picks, key=lambda pick: next(turns[classes[pick]]))
        return replace(self, kept=array("q", (self.kept[pick] for pick in np.sort(picks[:count]))))

    def split(self, count: int) -> tuple["Table", "Table"]:
        """Set `count` random rows apart, the same under any seed. Return the remaining rows and then those."""
        if count >= len(self):
            raise InputError(f"{self.name}: data.hold_out is {count}, which leaves none of its {len(self)} rows")
        picked = self.sample(count)
        return replace(self, kept=array("q", np.setdiff1d(self.kept, picked.kept))), picked

    def without(self, indices: Sequence[int]) -> Self:
        """Return a table without the rows that have these indices."""
        return replace(self, kept=array("q", np.delete(self.kept, indices))) if len(indices) else self

    def with_rows(self, rows: Sequence[Row]) -> "Table":
        """Return a copy of the table with its rows replaced by `rows`, keeping its name and line numbers."""
        records = dict(zip(self.kept, rows, strict=True))
        return replace(self, records=records, decode=dict, arrow_features=None, digest_decode=None)

    def digest(self) -> str:
        """Hash the rows as their source has them, before any column is renamed or any null is dropped."""
        content, encoder = hashlib.sha256(), json.JSONEncoder(sort_keys=True, default=_stable_text)
        for row in replace(self, arrow_features=None, wanted=(), decode=self.digest_decode or self.decode):
            content.update(encoder.encode(row).encode())
        return content.hexdigest()


def joined(tables: Sequence[Table]) -> Table:
    """Return the rows of several tables, one table after another. Each row keeps its own file, line and folder."""
    starts, name = [0, *itertools.accumulate(map(len, tables))], f"{tables[0].name} and {len(tables) - 1} more"

    def ask(method: Callable[[Table, int], T], record: int) -> T:
        number = bisect.bisect_right(starts, record) - 1
        return method(tables[number], record - starts[number])

    records, place, folder = range(starts[-1]), partial(ask, Table.place), partial(ask, Table.folder_of)
    return Table(name, records, partial(ask, Table.__getitem__), kept=records, folder=folder, place_of=place)


def describe_json_error(error: json.JSONDecodeError) -> str:
    """Say what is wrong with the JSON in a data file, and where."""
    rest = error.doc[error.pos : error.pos + 30].partition("\n")[0]
    return (
        f"not valid JSON ({json_fault(error)}, at character {error.colno}: {rest!r}). "
        "The file must hold one object on each line, or one array of objects."
    )


def with_progress(items: Iterable[T], activity: str, total: int | None = None) -> Iterator[T]:
    """Yield the items, and log how many are done if the loop over them takes more than a few seconds."""
    due = time.monotonic() + FIRST_REPORT
    for count, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) > due:
            log.info(f"{activity}: {count:,}" + (f" of {total:,}" if total else "") + " rows")
            due = now + LATER_REPORTS


def _check_row(row: Any, record: Any) -> None:
    """Raise InputError unless a row is a mapping within the limits on length and nesting."""
    if not isinstance(row, dict | Mapping):
        raise InputError(f"a row must be an object with named fields, not {row!r:.60}")
    is_short = isinstance(record, str) and len(record) <= MAX_ROW_CHARACTERS
    if is_short and record.count("[") + record.count("{") <= MAX_NESTING:
        return
    level, characters = list(row.values()), 0
    for _ in range(MAX_NESTING):
        characters += sum(len(value) for value in level if isinstance(value, str))
        inner = (own.values() if isinstance(own, dict) else own for own in level if isinstance(own, dict | list))
        if not (level := list(itertools.chain.from_iterable(inner))):
            break
    if level or characters > MAX_ROW_CHARACTERS:
        raise InputError(TOO_DEEP if level else TOO_LONG)


def _stable_text(value: Any) -> str:
    if isinstance(value, PIL.Image.Image):
        return hashlib.sha256(value.tobytes()).hexdigest()
    text = str(value)
    return type(value).__name__ if " at 0x" in text else text
