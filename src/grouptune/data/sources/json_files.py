"""Read JSON files as tables: an object on each line, an array of objects, or one of the layouts that pandas writes."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from grouptune.core.errors import InputError
from grouptune.data.sources.column_names import choose_split, count_wanted, folded, names_a_split
from grouptune.data.sources.table import TOO_DEEP, Table, describe_json_error
from grouptune.data.sources.text_files import BYTE_ORDER_MARK, format_suffix, open_text, read_lines, table_of_lines

MAX_DOCUMENT_BYTES = 2**30  # unlike lines, a document is held in memory
LINE_SUFFIXES = (".jsonl", ".ndjson")
TEXT_COLUMNS = ("text", "prompt", "completion", "messages")  # in one row, these are text or a chat
NOT_BLANK = re.compile(rf"[^\s{BYTE_ORDER_MARK}]")


def read_json(path: Path, encoding: str, wanted: Collection[str], split: str) -> Table:
    """Return a JSON file's rows. Its content decides the layout, because `.json` and `.jsonl` are used for either."""
    if _has_an_object_on_each_line(path, encoding):
        # Arrow's reader would turn "2024-05-01" into a timestamp and 1 into 1.0 beside a float, and would not say
        # which line is broken.
        return table_of_lines(path, encoding, json.loads)
    with open_text(path, encoding) as file:  # a compressed file is measured as it is read
        text = file.read(MAX_DOCUMENT_BYTES + 1) if path.stat().st_size <= MAX_DOCUMENT_BYTES else None
    if text is None or len(text) > MAX_DOCUMENT_BYTES:
        raise InputError(f"{path}: JSON may have up to 1 GB, unless each line holds one row. Save it in that way.")
    line = text.count("\n", 0, found.start() if (found := NOT_BLANK.search(text)) else 0) + 1
    try:
        values = list(_values(text))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: {describe_json_error(error)}") from None
    except RecursionError:
        raise InputError(f"{path}, line {line}: {TOO_DEEP}") from None
    if len(values) == 1 and isinstance(values[0], dict):
        is_line = format_suffix(path) in LINE_SUFFIXES and "\n" not in text.strip()
        rows = _rows_of_split(values[0], wanted, split, path)
        if rows is None and (rows := _rows_inside(values[0], wanted, path, is_line)) is None:
            return Table(str(path), values, unit="line", first_number=line, kept=range(1))
    else:
        rows = [row for value in values for row in (value if isinstance(value, list) else [value])]
    return Table(str(path), rows, unit="item", kept=range(len(rows)))


def _has_an_object_on_each_line(path: Path, encoding: str) -> bool:
    lines = filter(str.strip, read_lines(path, encoding, MAX_DOCUMENT_BYTES))  # one line may be the whole document
    first, second = next(lines, ""), next(lines, "")
    if not second or first.lstrip().startswith("["):
        return False
    try:
        json.loads(first)
    except json.JSONDecodeError as error:
        return error.pos < len(first.rstrip())  # else the value goes on in the next line
    except RecursionError:
        pass  # it is reported with its line
    return True


def _values(text: str) -> Iterator[Any]:
    """Yield the JSON values that follow one another in `text`, as `jq` writes them."""
    decoder, end = json.JSONDecoder(), 0
    while found := NOT_BLANK.search(text, end):
        value, end = decoder.raw_decode(text, found.start())
        yield value


def _rows_of_split(document: dict[str, Any], wanted: Collection[str], split: str, path: Path) -> list[Any] | None:
    """Return the rows that a JSON object keeps under one key, such as "train" or "data", or None if it has none."""
    if count_wanted(document, wanted):
        return None
    parts: dict[str, Any] = {}
    for key, value in document.items():
        is_split = folded(key) == folded(split) or names_a_split(key)
        if isinstance(value, list) and _is_one_rows_list(key, value):
            return None
        is_rows = isinstance(value, list) and all(isinstance(row, dict) for row in value)
        if (is_rows and (value or is_split)) or (isinstance(value, dict) and is_split):
            parts[key] = value
    if not parts:
        return None

    def rows_under(key: str) -> list[Any]:
        rows = parts[key] if isinstance(parts[key], list) else _rows_inside(parts[key], wanted, path)
        return [parts[key]] if rows is None else rows

    def has_columns(key: str) -> bool:
        return any(count_wanted(row, wanted) for row in rows_under(key)[:1])

    return rows_under(choose_split(parts, split, has_columns, f"{path}: there is no split"))


def _rows_inside(
    document: dict[str, Any], wanted: Collection[str], path: Path, is_line: bool = False
) -> list[Any] | None:
    """Return the rows of a JSON object of columns, or None if it is one row. `is_line` is for a line of JSONL."""
    names, data = document.get("columns"), document.get("data")
    if isinstance(names, list) and isinstance(data, list) and all(isinstance(cells, list) for cells in data):
        names = list(map(str, names))  # pandas' orient="split"
        if len(set(names)) < len(names) or any(len(cells) != len(names) for cells in data):
            raise InputError(f"{path}: 'columns' must name each value of each list in 'data' once")
        return [dict(zip(names, cells, strict=True)) for cells in data]

    def as_columns(names: Collection[str]) -> tuple[int, bool]:
        return count_wanted(names, wanted), not all(name.isdigit() for name in names)

    if (kinds := {type(value) for value in document.values()}) == {list}:
        is_row = any(_is_one_rows_list(*column) for column in document.items())
        if is_row or (is_line and not count_wanted(document, TEXT_COLUMNS)):
            return None
        document = {column: dict(enumerate(cells, 1)) for column, cells in document.items()}
    elif kinds != {dict}:
        return None
    inner = dict.fromkeys(key for value in document.values() for key in value)
    if kinds == {dict} and inner and as_columns(inner) > as_columns(document):  # {index: {column: value}}
        return list(document.values())
    try:
        return [{column: cells[index] for column, cells in document.items()} for index in inner]
    except KeyError as error:
        [column, *_] = [name for name, cells in document.items() if error.args[0] not in cells]
        fault = f"its columns must be equally long, but {column!r:.80} has no row {error!s:.80}"
        raise InputError(f"{path}: {fault}. If the file is one row, put it in [ ].") from None


def _is_one_rows_list(key: str, items: list[Any]) -> bool:
    """Return True if a list is a single row's chat or token ids, rather than a column with a value for each row."""
    first = items[0] if items else None
    if isinstance(first, dict):
        return {"role", "content"} <= first.keys() or {"from", "value"} <= first.keys()
    return key == "input_ids" and isinstance(first, int)
