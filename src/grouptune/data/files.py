"""Data files and hub sets -> tables, with values as they were written."""

import csv
import glob
import hashlib
import json
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import datasets

from grouptune.data.table import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG, Table
from grouptune.episodes import Row
from grouptune.errors import InputError, first_line
from grouptune.recipe.settings import DATA_SUFFIXES

ENCODING = "utf-8-sig"
MAX_LINE = 6 * MAX_ROW_CHARACTERS  # JSON may spell a character with six
MAX_ARRAY_BYTES = 2**30  # a .json file with one array is the only kind that is held in memory


def load_table(source: Any, split: str = "train", subset: str | None = None, delimiter: str | None = None) -> Table:
    if isinstance(source, Table):
        table = source
    elif isinstance(source, datasets.Dataset):
        table = _from_dataset("the data set", source)
    elif isinstance(source, list):
        table = Table("the list of rows", source, decode=lambda row: row, kept=range(len(source)))
    elif not isinstance(source, str):
        raise InputError(f"data must be a file, a hub id, a Dataset or a list of rows, not {source!r:.60}")
    else:
        with _as_input_errors(source):
            if Path(source).is_absolute():
                table = replace(_from_file(Path(source), delimiter), folder=Path(source).parent)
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
        return _from_dataset(name, datasets.Dataset.from_parquet(**_cached_load_arguments(path)))

    with path.open(encoding=ENCODING) as file:
        lines = enumerate(iter(partial(file.readline, MAX_LINE), ""), 1)
        start, first = next(((number, line) for number, line in lines if line.strip()), (0, None))
        is_array = suffix == ".json" and (first or "").lstrip().startswith("[")
        for number, line in () if first is None or is_array else chain([(start, first)], lines):
            if len(line) == MAX_LINE:
                raise InputError(f"{name}, line {number}: {TOO_LONG}")
    if first is None:
        return Table(name, [])
    if "\0" in first:
        raise InputError(f"{name}: the file is not UTF-8 text; save it as UTF-8")
    if suffix in (".csv", ".tsv"):
        return _from_csv(path, delimiter or ("\t" if suffix == ".tsv" else ","), first.strip())
    if is_array:
        if path.stat().st_size > MAX_ARRAY_BYTES:
            raise InputError(f"{name}: an array may have up to 1 GB. Save the rows as .jsonl, which has no limit.")
        rows = json.loads(path.read_text(encoding=ENCODING))
        return Table(name, rows, decode=lambda row: row, unit="item", kept=range(len(rows)))

    # JSON lines are parsed one at a time: Arrow's reader would turn "2024-05-01" into a timestamp
    # and 1 into 1.0 beside a float, and would not say which line is broken.
    records = datasets.Dataset.from_text(**_cached_load_arguments(path), encoding=ENCODING)
    decode = dict if suffix == ".txt" else lambda record: json.loads(record["text"])
    return Table(name, records, decode, unit="line", kept=_non_blank_indices(records))


def _from_csv(path: Path, delimiter: str, header: str) -> Table:
    spaced = header.count(delimiter) == header.count(f"{delimiter} ") > 0  # then the space is part of the separator
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL
    try:
        skipped, names = _check_csv(path, delimiter, quoting, spaced)
    except csv.Error as error:
        if delimiter != "\t":
            raise InputError(
                f"{path}, {error}. A cell with a quote in it must be quoted, and its quotes doubled."
            ) from None
        quoting = csv.QUOTE_NONE  # by its standard, TSV has no quoting; only spreadsheets add it
        skipped, names = _check_csv(path, delimiter, quoting, spaced)
    if not names:
        return Table(str(path), [])
    records = datasets.Dataset.from_csv(
        **_cached_load_arguments(path),
        # Every cell is text, so that "NA" and "007" stay as typed.
        features=datasets.Features({name: datasets.Value("string") for name in names}),
        na_filter=False,
        sep=delimiter,
        quoting=quoting,
        skipinitialspace=spaced,
        encoding=ENCODING,
        header=None,
        names=names,
        skiprows=skipped,
        skip_blank_lines=False,
    )
    return Table(str(path), records, first_number=skipped + 1, kept=_non_blank_indices(records)[1:])


def _check_csv(path: Path, delimiter: str, quoting: Literal[0, 3], spaced: bool) -> tuple[int, list[str]]:
    """Validate every row, and return the number of blank rows above the header and the column names.

    pandas would silently merge, pad or shift malformed rows.
    """
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    skipped, names, line = 0, list[str](), 1
    with path.open(encoding=ENCODING, newline="") as file:
        reader = csv.reader(file, delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=True)
        try:
            for cells in reader:
                if not "".join(cells).strip():
                    skipped += not names
                elif not names:
                    names = [cell.strip() or f"column {number}" for number, cell in enumerate(cells, 1)]
                elif len(cells) != len(names):
                    raise InputError(
                        f"{path}, line {line}: {len(cells)} cells, but the header has {len(names)}. The first row "
                        f"must be the header, a cell that holds {delimiter!r} must be quoted, and another "
                        "separator needs data.delimiter."
                    )
                line = reader.line_num + 1
        except csv.Error as error:
            if "field limit" in str(error):
                raise InputError(f"{path}, line {line}: {TOO_LONG}, or a quote that is never closed") from None
            raise csv.Error(f"line {line}: {error}") from None
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{path}: the header has two columns named {repeated[0]!r}")
    return skipped, names


def _cached_load_arguments(path: Path) -> dict[str, str]:
    """Arguments for the `datasets` loaders, with a cache folder keyed on the file's content.

    `datasets` would key it on the modification time, which is constant in archives and container images.
    """
    with path.open("rb") as file:
        content = hashlib.file_digest(file, "sha256").hexdigest()[:32]
    cache = Path(datasets.config.HF_DATASETS_CACHE) / "grouptune" / content
    return {"path_or_paths": glob.escape(str(path)), "cache_dir": str(cache)}


def _non_blank_indices(records: datasets.Dataset) -> Sequence[int]:
    """The indices of the records that are not blank."""
    rows = (row for batch in records.iter(256) for row in zip(*batch.values(), strict=True))
    return array("q", (index for index, cells in enumerate(rows) if any(cell and cell.strip() for cell in cells)))


def _from_dataset(name: str, dataset: datasets.Dataset) -> Table:
    classes = {column: kind for column, kind in dataset.features.items() if isinstance(kind, datasets.ClassLabel)}

    def with_class_names(record: dict[str, Any]) -> Row:
        for column, kind in classes.items():
            number = record[column]
            record[column] = None if number is None or number < 0 else kind.int2str(number)
        return record

    return Table(name, dataset, with_class_names, kept=range(len(dataset)), arrow_features=dataset.features)


@contextmanager
def _as_input_errors(source: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except RecursionError:
        raise InputError(f"{source}: {TOO_DEEP}") from None
    except Exception as error:  # `datasets` passes on the errors of Arrow, pandas and the hub's client
        wrapped = isinstance(error, datasets.exceptions.DatasetGenerationError)
        cause = error.__cause__ if wrapped and error.__cause__ else error
        if isinstance(cause, UnicodeError):
            raise InputError(f"{source}: the file is not UTF-8 text; save it as UTF-8") from None
        raise InputError(f"{source}: cannot be read: {first_line(cause)}") from error
