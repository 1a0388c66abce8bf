"""Read Excel workbooks as tables, with each cell as text, like those of a CSV file."""

import re
import warnings
from collections.abc import Collection, Iterator
from datetime import datetime, time
from pathlib import Path
from typing import Any

import numpy as np
import openpyxl
from openpyxl.utils.escape import unescape

from grouptune.core.errors import InputError
from grouptune.data.sources.column_names import DEFAULT_SPLITS, count_wanted, folded, may_stand_in
from grouptune.data.sources.grids import GridRow, find_header, grid_table, head_of
from grouptune.data.sources.table import Table


def read_workbook(path: Path, wanted: Collection[str], split: str, keeps_summaries: bool) -> Table:
    """Return the rows of the sheet that is named `split`, or else of the only sheet that has the wanted columns."""
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions that it would not save
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        sheet = _choose_sheet(sheets, wanted, split, path)
        name = f"{path}, sheet {sheet.title!r}" if len(sheets) > 1 else str(path)
        return grid_table(name, _rows(sheet), wanted, keeps_summaries)


def _choose_sheet(sheets: list[Any], wanted: Collection[str], split: str, path: Path) -> Any:
    if named := [sheet for sheet in sheets if folded(sheet.title) == folded(split)]:
        return named[0]
    if len(sheets) == 1 and split in DEFAULT_SPLITS:
        return sheets[0]
    ranks = {}
    for sheet in sheets:
        head = head_of(_rows(sheet))
        header = head[find_header(head, wanted)].cells if head else []
        ranks[sheet] = (count_wanted(header, wanted), sheet.sheet_state == "visible", len(head) > 1)
    best = [sheet for sheet in sheets if ranks[sheet] == max(ranks.values())]
    if len(best) > 1 or not may_stand_in(best[0].title, split):
        titles = [sheet.title for sheet in sheets]
        raise InputError(
            f"{path}: there is no sheet {split!r}. Name one of {titles!r:.200} in data.train_split or data.eval_split."
        )
    return best[0]


def _rows(sheet: Any) -> Iterator[GridRow]:
    sheet.reset_dimensions()  # some programs state too few rows, and formatting alone can state a million
    for number, cells in enumerate(sheet.iter_rows(), 1):
        yield GridRow(number, ["" if cell.value is None else _text(cell.value, cell.number_format) for cell in cells])


def _text(value: Any, number_format: str) -> str:
    """Return a cell's value as it was most likely typed, with dates in ISO form and numbers unrounded."""
    if isinstance(value, str):
        return unescape(value)  # Excel stores a carriage return as _x000D_
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    if not isinstance(value, int | float):
        return str(value)
    if re.fullmatch(r"[#,0.]+ ?%", number_format):
        return f"{_number(value * 100)}%"
    return _number(value).zfill(len(number_format) if re.fullmatch("0+", number_format) else 0)


def _number(value: float) -> str:
    # Excel keeps 15 digits, and shows 0.1 + 0.2 as 0.3.
    return str(value) if isinstance(value, int) else np.format_float_positional(float(f"{value:.15g}"), trim="-")
