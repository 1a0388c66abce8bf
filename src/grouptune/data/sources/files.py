"""Load data files, Hub data sets and rows in memory as tables, with their values as they were written."""

import glob
import hashlib
import stat
from collections import Counter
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
from grouptune.data.settings import DataSettings
from grouptune.data.sources.csv_files import read_csv
from grouptune.data.sources.json_files import read_json
from grouptune.data.sources.table import TOO_DEEP, Table, joined
from grouptune.data.sources.text_files import DECOMPRESSORS, cache_folder, format_suffix, table_of_lines
from grouptune.data.sources.workbooks import read_workbook

DEFAULTS = DataSettings()
BINARY_SUFFIXES = (".parquet", ".xlsx", ".xlsm")


def load_table(
    source: Any, split: str = "train", settings: DataSettings = DEFAULTS, wanted: Sequence[str] = ()
) -> Table:
    """Return the rows of a file's absolute path, a list of such paths, a Hub id, a Dataset or a list of rows.

    `wanted` are the columns that the caller will ask for. They show which row is the header and which sheet has the
    data, and a column that differs from one of them only in case or spacing takes its name.
    """
    if isinstance(source, Table):
        table, wanted = source, source.wanted
    elif isinstance(source, datasets.Dataset):
        table = _from_dataset("the data set", source)
    elif isinstance(source, list) and source and all(isinstance(item, str) for item in source):
        if repeated := [name for name, count in Counter(source).items() if count > 1]:
            raise InputError(f"{repeated[0]} is in the list of files twice")
        tables = [load_table(item, split, settings, wanted) for item in source]
        table = joined(tables) if len(tables) > 1 else tables[0]
    elif isinstance(source, list):
        table = Table("the list of rows", source, kept=range(len(source)))
    elif not isinstance(source, str):
        raise InputError(f"data must be a file, a hub id, a Dataset or a list of rows, not {source!r:.60}")
    else:
        with _as_input_errors(source, settings.encoding or "UTF-8"):
            if (path := Path(source)).is_absolute():
                table = replace(_from_file(path, split, settings, wanted), folder=path.parent)
            else:
                dataset = datasets.load_dataset(source, settings.subset, split=split)
                table = _from_dataset(f"{source} ({split})", dataset)
    if not len(table):
        raise InputError(f"{table.name}: there are no rows")
    return replace(table, wanted=tuple(wanted))


def _from_file(path: Path, split: str, settings: DataSettings, wanted: Sequence[str]) -> Table:
    suffix, encoding = format_suffix(path), settings.encoding or "UTF-8"
    try:
        mode = path.stat().st_mode
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if not stat.S_ISREG(mode):
        kind = "a folder; name a file in it" if stat.S_ISDIR(mode) else "a pipe or a device; save its rows as a file"
        raise InputError(f"{path}: this is {kind}")
    if suffix not in DATA_SUFFIXES or (suffix in BINARY_SUFFIXES and suffix != path.suffix.lower()):
        raise InputError(
            f"{path}: unknown kind of file. Save it as one of {', '.join(DATA_SUFFIXES)}. "
            f"A text file's name may go on with {', '.join(DECOMPRESSORS)}."
        )
    with path.open("rb") as file:
        if not (start := file.read(64)):
            return Table(str(path), [])
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the data itself. Fetch the data with `git lfs pull`.")
    if suffix == ".parquet":
        with path.open("rb") as file:  # `datasets` would key its cache on the time, which is constant in archives
            cache = cache_folder() / hashlib.file_digest(file, "sha256").hexdigest()[:32]
        return _from_dataset(str(path), datasets.Dataset.from_parquet(glob.escape(str(path)), cache_dir=str(cache)))
    if suffix in (".xlsx", ".xlsm"):
        return read_workbook(path, wanted, split, settings.keep_summary_rows)
    if suffix in (".csv", ".tsv"):
        return read_csv(path, encoding, wanted, settings)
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
        caches = {"HF_DATASETS_CACHE": datasets.config.HF_DATASETS_CACHE, "HF_HUB_CACHE": constants.HF_HUB_CACHE}
        if fault := cache_fault(error, **caches):
            raise InputError(f"{source}: {fault}") from error
        wrapped = isinstance(error, datasets.exceptions.DatasetGenerationError)
        cause = error.__cause__ if wrapped and error.__cause__ else error
        if isinstance(cause, UnicodeError):
            raise InputError(
                f"{source}: the file is not {encoding} text. Name its encoding in data.encoding, such as "
                '"cp1252" for a CSV file from Excel in Western Europe or America, or "utf-16".'
            ) from None
        raise InputError(f"{source}: cannot be read: {first_line(cause)}") from error
