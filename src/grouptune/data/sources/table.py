"""A table of rows, which can name each row's file and line in an error message."""

import hashlib
import itertools
import json
import re
import sys
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from grouptune.core.episodes import Row, label_text
from grouptune.core.errors import InputError, RowError, first_line, json_fault, suggestion
from grouptune.data.images.photos import UNREADABLE
from grouptune.data.sources.arrow_nulls import without_added_nulls
from grouptune.data.sources.column_names import with_wanted_names

MAX_ROW_CHARACTERS = 16_000_000  # some four million tokens
MAX_NESTING = 64
TOO_LONG = f"the row has more than {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row's lists and objects are nested more than {MAX_NESTING} deep"


@dataclass(frozen=True)
class Table:
    name: str
    records: Any  # indexable; `datasets` keeps a file's records on disk
    decode: Callable[[Any], Any] = dict  # record -> row
    unit: str = "row"
    first_number: int = 1  # of record 0, as the user's editor counts
    kept: Sequence[int] = ()
    folder: Path = Path()  # where the relative paths in its rows start
    arrow_features: Mapping[str, Any] | None = None  # if the records come from Arrow; empty if the types are unknown
    numbers: Sequence[int] | None = None  # of each record, if they do not simply count up from `first_number`
    wanted: tuple[str, ...] = ()  # a column whose name is a near miss of one of these is renamed
    digest_decode: Callable[[Any], Any] | None = None  # if stored runs hold the digest of rows decoded otherwise

    def __len__(self) -> int:
        return len(self.kept)

    def __getitem__(self, index: int) -> Row:
        try:
            record = self.records[self._record_number(index)]
            if self.arrow_features is not None:
                record = without_added_nulls(record, self.arrow_features)
            row = with_wanted_names(self.decode(record), self.wanted)
        except RowError:  # of a function that makes rows, which names the row itself
            raise
        except json.JSONDecodeError as error:
            raise InputError(f"{self.place(index)}: {describe_json_error(error)}") from None
        except RecursionError:
            raise InputError(f"{self.place(index)}: {TOO_DEEP}") from None
        except UNREADABLE as error:  # `datasets` decodes an image when its row is read
            raise InputError(f"{self.place(index)}: cannot be read: {first_line(error)}") from error
        if not isinstance(row, Mapping):
            raise RowError(f"{self.place(index)}: a row must be an object with named fields, not {row!r:.60}")
        if excess := _limit_violation(row):
            raise RowError(f"{self.place(index)}: {excess}")
        return row

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))

    def place(self, index: int) -> str:
        record = self.kept[index]
        return f"{self.name}, {self.unit} {self.numbers[record] if self.numbers else record + self.first_number}"

    def _record_number(self, index: int) -> int:
        return int(self.kept[index])

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self for column in row))

    def require(self, column: str, purpose: str) -> None:
        if column not in self.columns:
            hint = suggestion(column, self.columns)
            if len(self.columns) == 1 and re.search(rf"\b{re.escape(column)}\b", str(self.columns[0])):
                hint = f"Its only column is {self.columns[0]!r:.80}; set data.delimiter."
            elif len(self) and column.casefold() in (str(cell).strip().casefold() for cell in self[0].values()):
                hint = "The names seem to be in its second row: remove the title above them."
            raise InputError(f"{self.name}: there is no column {column!r}, which {purpose} needs. {hint}")

    def classes(self, column: str) -> list[str]:
        """Each row's class, for balancing."""
        self.require(column, "data.balance")
        classes = [sys.intern(label_text(row.get(column))) for row in self]
        if "" in classes:
            place = self.place(classes.index(""))
            raise InputError(f"{place}: there is no value for {column!r}, which data.balance needs")
        return classes

    def sample(self, count: int | None, balance: str | None = None) -> "Table":
        """A table of `count` random rows, balanced over the column `balance` if given.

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
        """Split into the remaining rows and `count` random ones. Like `sample`, it does not depend on the seed."""
        if count >= len(self):
            raise InputError(f"{self.name}: data.hold_out is {count}, which leaves none of its {len(self)} rows")
        picked = self.sample(count)
        return replace(self, kept=array("q", np.setdiff1d(self.kept, picked.kept))), picked

    def with_rows(self, rows: Sequence[Row]) -> "Table":
        """A table of `rows` that keeps this table's name and row numbers."""
        return replace(
            self, records=dict(zip(self.kept, rows, strict=True)), decode=dict, arrow_features=None, digest_decode=None
        )

    def digest(self) -> str:
        content = hashlib.sha256()
        # Stored runs hold the digest of the rows with Arrow's nulls, and the file's own line ends and column names.
        for row in replace(self, arrow_features=None, wanted=(), decode=self.digest_decode or self.decode):
            content.update(json.dumps(row, sort_keys=True, default=_stable_text).encode())
        return content.hexdigest()


def describe_json_error(error: json.JSONDecodeError) -> str:
    rest = error.doc[error.pos : error.pos + 30].partition("\n")[0]
    return (
        f"not valid JSON ({json_fault(error)}, at character {error.colno}: {rest!r}). "
        "The file must hold one object on each line, or one array of objects."
    )


def _limit_violation(row: Row) -> str | None:
    level, characters = list(row.values()), 0
    for _ in range(MAX_NESTING):
        characters += sum(len(value) for value in level if isinstance(value, str))
        inner = (
            value.values() if isinstance(value, dict) else value for value in level if isinstance(value, dict | list)
        )
        if not (level := list(itertools.chain.from_iterable(inner))):
            return TOO_LONG if characters > MAX_ROW_CHARACTERS else None
    return TOO_DEEP


def _stable_text(value: Any) -> str:
    if isinstance(value, PIL.Image.Image):
        return hashlib.sha256(value.tobytes()).hexdigest()
    text = str(value)
    return type(value).__name__ if " at 0x" in text else text
