"""Data files and hub sets -> tables, with values as they were written."""

import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
from huggingface_hub import constants

from grouptune.core.episodes import Row
from grouptune.core.errors import InputError, cache_fault, first_line
from grouptune.core.fields import DATA_SUFFIXES
from grouptune.data.sources.csv_files import read_csv
from grouptune.data.sources.json_files import read_json
from grouptune.data.sources.table import TOO_DEEP, Table
from grouptune.data.sources.text_files import cached_load_arguments, table_of_lines
from grouptune.data.sources.workbooks import read_workbook


def load_table(
    source: Any,
    split: str = "train",
    subset: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    wanted: Sequence[str] = (),
) -> Table:
    """The rows of a file's absolute path, a hub id, a Dataset or a list.

    `wanted` are the columns that the caller will ask for. They show which row is the header and which sheet has the
    data, and a column that differs from one of them only in case or spacing takes its name.
    """
    encoding = encoding or "UTF-8"
    if isinstance(source, Table):
        table, wanted = source, source.wanted
    elif isinstance(source, datasets.Dataset):
        table = _from_dataset("the data set", source)
    elif isinstance(source, list):
        table = Table("the list of rows", source, decode=lambda row: row, kept=range(len(source)))
    elif not isinstance(source, str):
        raise InputError(f"data must be a file, a hub id, a Dataset or a list of rows, not {source!r:.60}")
    else:
        with _as_input_errors(source, encoding):
            if (path := Path(source)).is_absolute():
                table = replace(_from_file(path, split, delimiter, encoding, wanted), folder=path.parent)
            else:
                table = _from_dataset(f"{source} ({split})", datasets.load_dataset(source, subset, split=split))
    if not len(table):
        raise InputError(f"{table.name}: there are no rows")
    return replace(table, wanted=tuple(wanted))


def _from_file(path: Path, split: str, delimiter: str | None, encoding: str, wanted: Sequence[str]) -> Table:
    suffix = path.suffix.lower()
    try:
        mode = path.stat().st_mode
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if not stat.S_ISREG(mode):
        kind = "a folder; name a file in it" if stat.S_ISDIR(mode) else "a pipe or a device; save its rows as a file"
        raise InputError(f"{path}: this is {kind}")
    if suffix not in DATA_SUFFIXES:
        raise InputError(f"{path}: unknown kind of file. Save it as one of {', '.join(DATA_SUFFIXES)}.")
    with path.open("rb") as file:
        if not (start := file.read(64)):
            return Table(str(path), [])
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the data itself. Fetch the data with `git lfs pull`.")
    if suffix == ".parquet":
        return _from_dataset(str(path), datasets.Dataset.from_parquet(**cached_load_arguments(path)))
    if suffix in (".xlsx", ".xlsm"):
        return read_workbook(path, wanted, split)
    if suffix in (".csv", ".tsv"):
        return read_csv(path, encoding, wanted, delimiter)
    if suffix == ".txt":
        return table_of_lines(path, encoding, lambda line: {"text": line})
    return read_json(path, encoding, wanted, split)


def _from_dataset(name: str, dataset: datasets.Dataset) -> Table:
    classes = {column: kind for column, kind in dataset.features.items() if isinstance(kind, datasets.ClassLabel)}

    def with_class_names(record: dict[str, Any]) -> Row:
        for column, kind in classes.items():
            number = record[column]
            record[column] = None if number is None or number < 0 else kind.int2str(number)
        return record

    return Table(name, dataset, with_class_names, kept=range(len(dataset)), arrow_features=dataset.features)


@contextmanager
def _as_input_errors(source: str, encoding: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except RecursionError:
        raise InputError(f"{source}: {TOO_DEEP}") from None
    except Exception as error:  # `datasets` passes on the errors of Arrow and the hub's client
        if fault := cache_fault(
            error, HF_DATASETS_CACHE=datasets.config.HF_DATASETS_CACHE, HF_HUB_CACHE=constants.HF_HUB_CACHE
        ):
            raise InputError(f"{source}: {fault}") from error
        wrapped = isinstance(error, datasets.exceptions.DatasetGenerationError)
        cause = error.__cause__ if wrapped and error.__cause__ else error
        if isinstance(cause, UnicodeError):
            raise InputError(
                f"{source}: the file is not {encoding} text. Name its encoding in data.encoding, such as "
                '"cp1252" for a CSV file from Excel in Western Europe or America, or "utf-16".'
            ) from None
        raise InputError(f"{source}: cannot be read: {first_line(cause)}") from error
