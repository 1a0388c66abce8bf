"""Make a table of the cells of a CSV file or a sheet, without its titles, repeated headers, units and totals."""

import json
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

from grouptune.core.episodes import Row
from grouptune.core.errors import InputError
from grouptune.data.sources.column_names import KNOWN_NAMES, LONGEST_NAME, USUAL_NAMES, count_wanted, folded
from grouptune.data.sources.summary_rows import summary_rows
from grouptune.data.sources.table import Table
from grouptune.data.sources.text_files import BYTE_ORDER_MARK, table_on_disk

log = logging.getLogger(__name__)

HEAD_ROWS = 50  # the header is looked for among this many
FENCE = "```"
NUMBER_OR_DATE = re.compile(r"[-+]?\d[\d.,:/ -]*")


class GridRow(NamedTuple):
    """One row of a CSV file or a sheet, with every cell as text."""

    number: int  # as the user's editor counts
    cells: list[str]

    @property
    def extent(self) -> int:
        """Count the cells up to the last that is not blank."""
        return next((place for place in range(len(self.cells), 0, -1) if self.cells[place - 1].strip()), 0)


def head_of(rows: Iterable[GridRow]) -> list[GridRow]:
    """Return the first 50 rows that are not blank, among which the header is looked for."""
    return list(islice((row for row in rows if row.extent), HEAD_ROWS))


def find_header(head: Sequence[GridRow], wanted: Collection[str]) -> int:
    """Return the index of the header: the row that names most of the wanted columns, or the first below a title."""
    ranks = {}
    for index, row in enumerate(head):
        if (named := count_wanted(row.cells, wanted)) > 1 or (named and _has_only_titles_above(head, index, wanted)):
            ranks[index] = (named, row.extent > 1)
    if ranks:
        return max(ranks, key=ranks.__getitem__)
    if known := [index for index, row in enumerate(head) if count_wanted(row.cells, KNOWN_NAMES) > 1]:
        return known[0]
    wide = [index for index, row in enumerate(head) if row.extent > 1]
    return wide[0] if len(wide) > 1 and 2 * len(wide) > len(head) - wide[0] + 1 else 0


def _has_only_titles_above(head: Sequence[GridRow], index: int, wanted: Collection[str]) -> bool:
    """Return True if the rows above a candidate header look like titles. If not, the candidate is a row of data."""

    def filled(row: GridRow) -> int:
        return sum(bool(cell.strip()) for cell in row.cells)

    def has_number(row: GridRow) -> bool:
        return any(NUMBER_OR_DATE.fullmatch(cell.strip()) for cell in row.cells)

    row = head[index]
    alike = [above for above in head[:index] if filled(above) >= filled(row) and len(above.cells) == len(row.cells)]
    if not alike:
        return True
    place = next(place for place, cell in enumerate(row.cells) if count_wanted([cell], wanted))
    recurs = any(other.cells != row.cells and other.cells[place : place + 1] == [row.cells[place]] for other in head)
    if recurs or has_number(row):
        return False
    if filled(row) == 1:
        is_set_off = row.number > head[index - 1].number + 1 + "".join(head[index - 1].cells).count("\n")
        return (index == 1 or is_set_off) and sum(other.cells == row.cells for other in head) == 1
    return has_number(alike[0]) or count_wanted(row.cells, [*wanted, *USUAL_NAMES]) > 1


def grid_table(
    name: str, rows: Iterator[GridRow], wanted: Collection[str], keeps_summaries: bool, delimiter: str | None = None
) -> Table:
    """Find the header among the rows, and return the data below it. `delimiter` is None for the rows of a sheet."""
    if not (head := head_of(rows)):
        return Table(name, [])
    unit, start = "line" if delimiter else "row", find_header(head, wanted)
    header, titles = head[start], {_first_cells(row) for row in head[:start]}
    if head[0].cells[0].startswith(FENCE):  # copied from a chat or a README
        titles.add((FENCE,))
    if start:
        log.info(f"{name}: the header is in {unit} {header.number}, and what is above it is left out.")
    names = _column_names(name, header, head[start + 1 : start + 2], from_sheet=not delimiter)
    order, repeats = list(names), list[int]()
    header_names = {folded(header.cells[place]): place for place in names if header.cells[place].strip()}
    known_orders = {tuple(order)}

    def data_rows() -> Iterator[tuple[int, str]]:
        for row in chain(head[start + 1 :], rows):
            if not row.extent:
                continue
            if places := _places_of_names(row, header, header_names):  # joined files may order their columns anew
                order[:] = [places.get(place, place) for place in names]
                if tuple(order) not in known_orders:
                    known_orders.add(tuple(order))
                    log.warning(
                        f"{name}, {unit} {row.number} is taken for a header, so the rows below it are read in the "
                        f"order {list(_first_cells(row))!r:.200}. If it is data, change or remove it."
                    )
            if places or (titles and row.extent < header.extent and _first_cells(row) in titles):
                repeats.append(row.number)
                continue
            if delimiter and not row.extent <= len(names) <= len(row.cells):
                raise InputError(
                    f"{name}, line {row.number}: {len(row.cells)} cells, but the header in line {header.number} has "
                    f"{len(names)}. Remove the line if it is a note. A cell that holds {delimiter!r} must be quoted, "
                    "and another separator needs data.delimiter."
                )
            cells = [row.cells[place] if place < len(row.cells) else "" for place in order]
            if any(map(str.strip, cells)):
                yield row.number, json.dumps(cells)

    def as_saved(record: str) -> Row:
        return dict(zip(names.values(), json.loads(record), strict=True))

    def decode(record: str) -> Row:
        row = as_saved(record)
        return {key: re.sub("\r\n?", "\n", cell) for key, cell in row.items()} if "\\r" in record else row

    table = replace(table_on_disk(name, data_rows(), decode, unit), digest_decode=as_saved)
    if repeats:
        log.info(f"{name}, {unit} {repeats[0]}: a repeated header or title is left out ({len(repeats)} in all).")
    return table if keeps_summaries else _without_summaries(table)


def _without_summaries(table: Table) -> Table:
    """Leave out the rows that hold units or totals. Raise InputError for a row that may be either those or data."""
    keep = "data.keep_summary_rows = true uses every row as data."
    found = sorted(summary_rows(lambda index: json.loads(table.records[index]), len(table)))
    for row, kind, is_sure in found:
        if not is_sure:
            raise InputError(f"{table.place(row)} looks like a row of {kind}. Remove it if it is one. {keep}")
    for row, kind, _ in found[:1]:
        count = f" ({len(found)} rows of units or totals in all)" * (len(found) > 1)
        log.warning(f"{table.place(row)} is a row of {kind}, and is left out{count}. {keep}")
    return table.without([row for row, _, _ in found])


def _column_names(name: str, header: GridRow, below: Sequence[GridRow], from_sheet: bool) -> dict[int, str]:
    """Return the name of each column by its position in the header."""
    cells = [cell.strip() for cell in header.cells]
    if below and header.extent <= len(below[0].cells) < len(cells):  # only the header ends in a separator
        del cells[len(below[0].cells) :]
    # A sheet's columns without a name are margins and remarks.
    names = {place: cell or f"column {place + 1}" for place, cell in enumerate(cells) if cell or not from_sheet}
    if repeated := [column for column, count in Counter(names.values()).items() if count > 1]:
        raise InputError(f"{name}: the header has two columns named {repeated[0]!r:.80}")
    return names


def _first_cells(row: GridRow) -> tuple[str, ...]:
    return tuple(row.cells[: row.extent])


def _places_of_names(row: GridRow, header: GridRow, names: dict[str, int]) -> dict[int, int]:
    """If a row repeats the header in any order, map each column's old position to its new one. Else return nothing."""
    if row.cells == header.cells:
        return {place: place for place in range(len(row.cells))}
    if len(names) == 1:  # a lone word in another spelling is more likely a value
        spellings = [{cell.strip().removeprefix(BYTE_ORDER_MARK) for cell in own.cells} - {""} for own in (row, header)]
        if spellings[0] != spellings[1]:
            return {}
    places = {}
    for place, cell in enumerate(row.cells):
        if cell.strip():
            if len(cell) > LONGEST_NAME or (original := names.get(folded(cell))) is None or original in places:
                return {}
            places[original] = place
    return places if len(places) == len(names) else {}
