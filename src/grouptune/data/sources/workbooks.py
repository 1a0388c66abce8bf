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

from grouptune.data.sources.column_names import DEFAULT_SPLITS, choose_split, count_wanted
from grouptune.data.sources.grids import GridRow, find_header, grid_table, head_of
from grouptune.data.sources.table import Table


def read_workbook(path: Path, wanted: Collection[str], split: str, keeps_summaries: bool) -> Table:
    """Return the rows of the sheet that is named `split`, or else of the only sheet that has the wanted columns."""

    def fit(title: str) -> tuple[int, bool, bool]:
        head = head_of(_rows(sheets[title]))
        header = head[find_header(head, wanted)].cells if head else []
        return count_wanted(header, wanted), sheets[title].sheet_state == "visible", len(head) > 1

    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions that it would not save
        sheets = {each.title: each for each in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets}
        if len(sheets) == 1 and split in DEFAULT_SPLITS:
            return grid_table(str(path), _rows(*sheets.values()), wanted, keeps_summaries)
        title = choose_split(sheets, split, fit, f"{path}: there is no sheet")
        return grid_table(f"{path}, sheet {title!r}", _rows(sheets[title]), wanted, keeps_summaries)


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
