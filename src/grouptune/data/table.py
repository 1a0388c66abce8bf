"""Rows of a file, a hub set or a Python object, with values as they were written."""

import csv
import glob
import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from grouptune.episodes import Row, label_text
from grouptune.errors import InputError, first_line, suggestion
from grouptune.recipe.settings import DATA_SUFFIXES

ENCODING = "utf-8-sig"


@dataclass(frozen=True)
class Table:
    name: str
    records: Any  # indexable; `datasets` keeps a file's records on disk
    decode: Callable[[Any], Any] = dict  # record -> row
    unit: str = "row"
    first_number: int = 1  # of record 0, as the user's editor counts
    kept: Sequence[int] = ()

    def __len__(self) -> int:
        return len(self.kept)

    def __getitem__(self, index: int) -> Row:
        try:
            row = self.decode(self.records[int(self.kept[index])])
        except json.JSONDecodeError as error:
            raise InputError(
                f"{self.place(index)}: not valid JSON ({error.msg}, at character {error.colno}). "
                "The file must hold one object on each line or, as .json, one array of objects."
            ) from None
        if not isinstance(row, Mapping):
            raise InputError(f"{self.place(index)}: a row must be an object with named fields, not {row!r:.60}")
        return row

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))

    def place(self, index: int) -> str:
        return f"{self.name}, {self.unit} {self.kept[index] + self.first_number}"

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self for column in row))

    def require(self, column: str, purpose: str) -> None:
        if column not in self.columns:
            hint = suggestion(column, self.columns)
            if len(self.columns) == 1 and any(mark in self.columns[0] for mark in ";\t|"):
                hint = f"Its only column is {self.columns[0]!r:.80}; set data.delimiter."
            raise InputError(f"{self.name}: there is no column {column!r}, which {purpose} needs. {hint}")

    def classes(self, column: str) -> list[str]:
        """Each row's class, for balancing."""
        self.require(column, "data.balance")
        classes = [label_text(row.get(column)) for row in self]
        if "" in classes:
            place = self.place(classes.index(""))
            raise InputError(f"{place}: there is no value for {column!r}, which data.balance needs")
        return classes

    def sample(self, count: int | None, balance: str | None = None) -> "Table":
        """Random rows, because files are often sorted. The same ones under any seed, so that runs compare."""
        if count is None or count >= len(self):
            return self
        picks = np.random.RandomState(0).permutation(len(self)).tolist()
        if balance:  # every class's first row, then every class's second, and so on
            classes, turns = self.classes(balance), defaultdict[str, Iterator[int]](itertools.count)
            picks.sort(key=lambda pick: next(turns[classes[pick]]))
        return replace(self, kept=[self.kept[pick] for pick in sorted(picks[:count])])

    def digest(self) -> str:
        content = hashlib.sha256()
        for row in self:
            content.update(json.dumps(row, sort_keys=True, default=_stable_text).encode())
        return content.hexdigest()


def _stable_text(value: Any) -> str:
    text = str(value)
    return type(value).__name__ if " at 0x" in text else text


def load_table(source: Any, split: str = "train", subset: str | None = None, delimiter: str | None = None) -> Table:
    if isinstance(source, datasets.Dataset):
        table = _from_dataset("the data set", source)
    elif isinstance(source, list):
        table = Table("the list of rows", source, decode=lambda row: row, kept=range(len(source)))
    elif not isinstance(source, str):
        raise InputError(f"data must be a file, a hub id, a Dataset or a list of rows, not {source!r:.60}")
    else:
        with _reading(source):
            if Path(source).is_absolute():
                table = _from_file(Path(source), delimiter)
            else:
                table = _from_dataset(f"{source} ({split})", datasets.load_dataset(source, subset, split=split))
    if not len(table):
        raise InputError(f"{table.name}: there are no rows")
    return table


def _from_file(path: Path, delimiter: str | None) -> Table:
    name, suffix = str(path), path.suffix.lower()
    if not path.is_file():
        raise InputError(f"{name}: {'this is a folder; name a file in it' if path.exists() else 'no such file'}")
    if suffix not in DATA_SUFFIXES:
        raise InputError(f"{name}: unknown kind of file. The name must end in {', '.join(DATA_SUFFIXES)}.")
    if suffix == ".parquet":
        return _from_dataset(name, datasets.Dataset.from_parquet(glob.escape(name)))

    with path.open(encoding=ENCODING) as file:
        first = next((line.strip() for line in file if line.strip()), None)
    if first is None:
        return Table(name, [])
    if "\0" in first:
        raise InputError(f"{name}: the file is not UTF-8 text; save it as UTF-8")
    if suffix in (".csv", ".tsv"):
        return _from_csv(path, delimiter or ("\t" if suffix == ".tsv" else ","))
    if suffix == ".json" and first.startswith("["):
        rows = json.loads(path.read_text(encoding=ENCODING))
        return Table(name, rows, decode=lambda row: row, unit="item", kept=range(len(rows)))

    # JSON lines are parsed one at a time: Arrow's reader would turn "2024-05-01" into a timestamp
    # and 1 into 1.0 beside a float, and would not say which line is broken.
    lines = datasets.Dataset.from_text(glob.escape(name), encoding=ENCODING)
    decode = dict if suffix == ".txt" else lambda record: json.loads(record["text"])
    return Table(name, lines, decode, unit="line", kept=_filled(lines))


def _from_csv(path: Path, delimiter: str) -> Table:
    with path.open(encoding=ENCODING, newline="") as file:
        rows = enumerate(csv.reader(file, delimiter=delimiter))
        header_row, header = next(((n, row) for n, row in rows if "".join(row).strip()), (0, [""]))
    names = [name.strip() or f"column {number}" for number, name in enumerate(header, 1)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{path}: the header has two columns named {repeated[0]!r}")
    try:
        # Every cell is text, so that "NA" and "007" stay as typed. The header is read as a record,
        # because pandas would otherwise accept rows that are one cell too long, and shift them.
        records = datasets.Dataset.from_csv(
            glob.escape(str(path)),
            features=datasets.Features({name: datasets.Value("string") for name in names}),
            sep=delimiter,
            encoding=ENCODING,
            header=None,
            names=names,
            skiprows=header_row,
            na_filter=False,
            skip_blank_lines=False,
        )
    except datasets.exceptions.DatasetGenerationError as error:
        if not isinstance(error.__cause__, ValueError) or isinstance(error.__cause__, UnicodeError):
            raise
        raise InputError(
            f"{path}: {first_line(error.__cause__).rpartition('error: ')[2]}. The first row must be the header, "
            f"cells that hold {delimiter!r} must be quoted, and another separator needs data.delimiter."
        ) from None
    return Table(str(path), records, first_number=header_row + 1, kept=_filled(records)[1:])


def _filled(records: datasets.Dataset) -> list[int]:
    """The records that are not blank."""
    rows = (row for batch in records.iter(4096) for row in zip(*batch.values(), strict=True))
    return [index for index, cells in enumerate(rows) if any(cell and cell.strip() for cell in cells)]


def _from_dataset(name: str, dataset: datasets.Dataset) -> Table:
    classes = {column: kind for column, kind in dataset.features.items() if isinstance(kind, datasets.ClassLabel)}

    def with_class_names(record: dict[str, Any]) -> Row:
        for column, kind in classes.items():
            number = record[column]
            record[column] = None if number is None or number < 0 else kind.int2str(number)
        return record

    return Table(name, dataset, with_class_names, kept=range(len(dataset)))


@contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # `datasets` passes on the errors of Arrow, pandas and the hub's client
        wrapped = isinstance(error, datasets.exceptions.DatasetGenerationError)
        cause = error.__cause__ if wrapped and error.__cause__ else error
        if isinstance(cause, UnicodeError):
            raise InputError(f"{source}: the file is not UTF-8 text; save it as UTF-8") from None
        raise InputError(f"{source}: cannot be read: {first_line(cause)}") from error
