"""Read CSV and TSV files as tables, whatever their separator and quoting."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from grouptune.core.errors import InputError
from grouptune.data.settings import DataSettings
from grouptune.data.sources.column_names import count_wanted
from grouptune.data.sources.grids import GridRow, find_header, grid_table, head_of
from grouptune.data.sources.table import MAX_ROW_CHARACTERS, TOO_LONG, Table
from grouptune.data.sources.text_files import format_suffix, read_lines

SEPARATORS = ",;\t|"
QUOTED_CELL = re.compile(r'\s*"[^"]*+(?:""[^"]*+)*+"\s*')


def read_csv(path: Path, encoding: str, wanted: Collection[str], settings: DataSettings) -> Table:
    """Return a CSV or TSV file's rows, with every cell as text, so that "NA" and "007" stay as typed."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    delimiter = settings.delimiter
    if stated := re.fullmatch(r'"?sep=(.)"?\s*', next(read_lines(path, encoding), "")):  # a first line for Excel
        delimiter = delimiter or stated[1]

    def lines() -> Iterator[str]:
        return ("\n" if stated and not index else line for index, line in enumerate(read_lines(path, encoding)))

    heads = {separator: head_of(_loose_rows(lines(), separator)) for separator in delimiter or SEPARATORS}
    if not (headers := {separator: head[find_header(head, wanted)] for separator, head in heads.items() if head}):
        headers = {delimiter or ",": GridRow(1, [])}
    delimiter = _choose_separator(headers, lines, wanted, "\t" if format_suffix(path) == ".tsv" else ",")
    header = headers[delimiter]
    written = next(islice(lines(), header.number - 1, None), "").strip()
    spaced = written.count(delimiter) == written.count(f"{delimiter} ") > 0  # then the space is part of the separator

    def read(**quoting: Any) -> Table:
        rows = _rows(lines(), delimiter=delimiter, skipinitialspace=spaced, strict=True, **quoting)
        return grid_table(str(path), rows, wanted, settings.keep_summary_rows, delimiter)

    if delimiter == "\t" and settings.layout != "literal" and _has_plain_quotes(lines, header, str(path)):
        return read(quoting=csv.QUOTE_NONE)
    try:
        return read()
    except csv.Error as error:
        if "field limit" in str(error):
            line = str(error).partition(":")[0]
            raise InputError(f"{path}, {line}: {TOO_LONG}, or a quote that is never closed") from None
        if delimiter != "\t":
            advice = "A cell with a quote in it must be quoted, and its quotes doubled."
            raise InputError(f"{path}, {error}. {advice}") from None
    return read(quoting=csv.QUOTE_NONE)  # by its standard, TSV has no quoting; only spreadsheets add it


def _has_plain_quotes(lines: Callable[[], Iterable[str]], header: GridRow, name: str) -> bool:
    """Return True if each line of a TSV file is a whole row, and some cell has a quote that no spreadsheet wrote.

    Read with quoting, a cell that starts with a quote would swallow the rows up to the next quote.
    """
    first = None
    for number, line in enumerate(islice(lines(), header.number, None), header.number + 1):
        if line.strip() and line.count("\t") < header.extent - 1:
            return False
        if '"' in line and not all(QUOTED_CELL.fullmatch(cell) for cell in line.split("\t") if '"' in cell):
            first = first or number
    if first and header.extent == 1:  # with one column, nothing shows where a row ends
        with suppress(csv.Error):
            rows = list(_rows(lines(), delimiter="\t", strict=True))
            if joined := next((row for row in rows if "\n" in "".join(row.cells)), None):
                raise InputError(
                    f"{name}, line {joined.number}: a quote opens a cell that ends in a later line, so this may be "
                    "one row or several. Save the file as .csv if it is one, or as .txt if each line is a row."
                )
    return first is not None


def _rows(lines: Iterable[str], **dialect: Any) -> Iterator[GridRow]:
    reader, line = csv.reader(lines, **dialect), 1
    try:
        for cells in reader:
            yield GridRow(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line}: {error}") from None


def _loose_rows(lines: Iterable[str], separator: str) -> Iterator[GridRow]:
    """Yield the rows that a candidate separator would give, and stop quietly at the first CSV error."""
    with suppress(csv.Error):
        yield from _rows(lines, delimiter=separator, skipinitialspace=True)


def _choose_separator(
    headers: dict[str, GridRow], lines: Callable[[], Iterable[str]], wanted: Collection[str], usual: str
) -> str:
    """Choose the separator that gives the wanted header. In a tie, prefer the one whose rows are most alike in width.

    `csv.Sniffer` would not do: it goes by frequency, and prose is full of commas.
    """

    def evenness(separator: str) -> float:
        header, rows = headers[separator], _loose_rows(lines(), separator)
        widths = Counter(len(row.cells) for row in rows if row.number > header.number and row.extent)
        return max((count / widths.total() for width, count in widths.items() if width >= header.extent), default=0)

    ranks = {s: (count_wanted(row.cells, wanted), len(row.cells) > 1, -row.number) for s, row in headers.items()}
    best = sorted((s for s in ranks if ranks[s] == max(ranks.values())), key=lambda s: s != usual)
    return best[0] if len(best) == 1 or evenness(best[0]) == 1 else max(best, key=evenness)
