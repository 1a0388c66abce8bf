"""Writes a model's answers beside the rows that they answer, as JSON lines or as a spreadsheet."""

import csv
import json
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from grouptune.core.episodes import Row
from grouptune.core.errors import InputError
from grouptune.core.files import PARTIAL, to_json
from grouptune.core.redaction import redacted
from grouptune.core.samples import SavedAnswer, SavedGroup
from grouptune.data.sources.table import Table

log = logging.getLogger(__name__)

Record = dict[str, Any]

SUFFIXES = (".jsonl", ".csv")
MARKS = ("prediction", "stop", "source")  # the columns that identify a file of predictions
FORMULA = re.compile(r"(?![+-]?[\d.,]+\Z)\s*[=+\-@]|[\t\r]")  # how text starts that a spreadsheet would compute


def records(table: Table, group: SavedGroup, gold: Any = None, taken: Collection[str] = ()) -> Iterator[Record]:
    """Yield a record for each answer to a row, with the row's cells, the answer and its scores.

    `taken` names the columns of other rows in the same file, which what is added must leave free too.
    """
    row = dict.fromkeys(table.columns) | dict(table[group.row])
    for answer in group.answers:
        record = {str(name): _plain(cell) for name, cell in row.items()}
        added: Record = {"task": group.task} if group.task else {}
        added |= {"prediction": answer.text, **_scores(answer, gold), "stop": answer.stop}
        added |= {"transcript": redacted(answer.messages)} if answer.messages else {}
        added |= {} if "prompt" in row else {"prompt": group.prompt}
        for name, value in (added | {"source": os.path.basename(table.place(group.row))}).items():
            while name in record or name in taken:  # the row's own column stays
                name += "_"
            record[name] = value
        yield record


def _scores(answer: SavedAnswer, gold: Any) -> Record:
    if not answer.rewards:
        return {}
    each = {f"rewards/{name}": value for name, value in (answer.rewards | answer.parts).items()}
    return {"gold": _plain(gold), "reward": answer.reward, **each, **redacted(_plain(answer.extra))}


def _plain(cell: Any) -> Any:
    """Return a cell in which images, bytes and other objects are replaced by the names of their types."""
    if isinstance(cell, Mapping):
        return {str(key): _plain(value) for key, value in cell.items()}
    if isinstance(cell, list | tuple):
        return list(map(_plain, cell))
    return f"<{type(cell).__name__}>" if isinstance(cell, bytes) or " at 0x" in repr(cell)[-20:] else cell


def cell_text(cell: Any) -> str:
    """Return a cell as text to show: a string as it is, and anything else as JSON."""
    return plain if isinstance(plain := _plain(cell), str) else _readable_json(plain)


def check_target(path: Path, sources: Iterable[Any] = ()) -> None:
    """Raise InputError if predictions cannot be written to `path`, or would overwrite any other kind of file."""
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path}: predictions are saved as {' or '.join(SUFFIXES)}")
    try:
        if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise InputError(
                f"{path}: {'its folder cannot be written to' if path.parent.is_dir() else 'no such folder'}"
            )
        _partial(path).exists()  # which raises if that longer name is too long
        if not path.exists():
            return
        if any(isinstance(source, str) and os.path.exists(source) and path.samefile(source) for source in sources):
            raise InputError(f"{path} holds the rows that are being read; name another file")
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            first = file.readline()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if first and not all(re.search(rf'(^|[",]){mark}_*([",]|$)', first) for mark in MARKS):
        raise InputError(f"{path} exists, and is not a file of predictions; name another file")


def write_predictions(path: Path, rows: Iterable[Row]) -> None:
    """Write records with equal keys to a file as they come. The file gets its name only once it is whole."""
    partial, is_csv = _partial(path), path.suffix.lower() == ".csv"
    count = 0
    try:
        # Excel takes a CSV file for UTF-8 only with the mark.
        with partial.open("w", encoding="utf-8-sig" if is_csv else "utf-8", errors="backslashreplace", newline="") as f:
            for row in rows:
                if is_csv:
                    csv.writer(f).writerows(map(_cell, line) for line in [row.keys()] * (count == 0) + [row.values()])
                else:
                    f.write(_readable_json(row) + "\n")
                count += 1
    except BaseException:
        if count:
            log.warning(f"The first {count:,} predictions are in {partial}")
        else:
            partial.unlink(missing_ok=True)
        raise
    partial.replace(path)
    log.info(f"{count:,} predictions are in {path}")


def _partial(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL)


def _cell(value: Any) -> Any:
    """Return a value as a CSV cell that no spreadsheet takes for a formula."""
    if isinstance(value, list | dict):
        return _readable_json(value)
    if isinstance(value, str):
        return f"'{value}" if FORMULA.match(value) else value
    return None if value != value else value  # NaN


def _readable_json(value: Any) -> str:
    return json.dumps(json.loads(to_json(value)), ensure_ascii=False)
