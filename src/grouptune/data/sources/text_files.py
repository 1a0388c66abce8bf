"""The lines of a text file, and the table that has a record for each."""

import glob
import hashlib
from array import array
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import datasets

from grouptune.core.errors import InputError
from grouptune.data.sources.table import MAX_ROW_CHARACTERS, TOO_LONG, Table

MAX_LINE = 6 * MAX_ROW_CHARACTERS  # JSON may spell a character with six
BYTE_ORDER_MARK = "\ufeff"


def read_lines(path: Path, encoding: str, limit: int = MAX_LINE) -> Iterator[str]:
    """Each line with its own line end, and without the byte order mark that files joined together have inside."""
    with path.open(encoding=encoding, newline="") as file:
        for number, line in enumerate(iter(partial(file.readline, limit), ""), 1):
            if len(line) == limit:
                raise InputError(f"{path}, line {number}: {TOO_LONG}")
            if number == 1 and "\0" in line[:4]:  # UTF-16 or UTF-32, whose bytes can be valid in other encodings
                raise UnicodeError
            yield line.removeprefix(BYTE_ORDER_MARK)


def table_of_lines(path: Path, encoding: str, parse: Callable[[str], Any]) -> Table:
    """A table with the row `parse(line)` for each line that is not blank."""
    kept = array("q", (index for index, line in enumerate(read_lines(path, encoding)) if line.strip()))
    records = datasets.Dataset.from_text(**cached_load_arguments(path), encoding=encoding) if kept else []
    return Table(
        str(path), records, lambda record: parse(record["text"].removeprefix(BYTE_ORDER_MARK)), "line", 1, kept
    )


def cache_folder() -> Path:
    return Path(datasets.config.HF_DATASETS_CACHE) / "grouptune"


def cached_load_arguments(path: Path) -> dict[str, str]:
    """Arguments for the `datasets` loaders, with a cache folder keyed on the file's content.

    `datasets` would key it on the modification time, which is constant in archives and container images.
    """
    with path.open("rb") as file:
        content = hashlib.file_digest(file, "sha256").hexdigest()[:32]
    return {"path_or_paths": glob.escape(str(path)), "cache_dir": str(cache_folder() / content)}
