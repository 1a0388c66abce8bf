"""Notices the rows of a spreadsheet that are not data: units below the header, and totals."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

NUMBER = re.compile(r"[-+(]?[$€£]? ?\d[\d., \u00a0]{0,30}(?:[eE][-+]?\d{1,3})?[%$€£)]?")
TOTAL = re.compile(
    r"(?:(?:grand |sub-?)?totals?|sum|average|mean|count|"
    r"gesamt|summe|totale|totaal|somme|suma|итого|合计|总计|合計|합계)"
    r"(?: rows)?\W*\d*",
    re.IGNORECASE,
)
UNIT = re.compile(r"\(.+\)|\[.+\]|<.+>|[-\u2013:%]+|str(?:ing)?|text|int(?:eger)?|float|number|category", re.IGNORECASE)
LONGEST_LABEL = 24
MOST_REPORTED = 5


@dataclass
class _NumericColumn:
    total: float = 0.0
    nonzero: int = 0
    filled: int = 0


class StrayRows:
    """Is shown each row once, and keeps only the first, the last and the columns' sums."""

    def __init__(self) -> None:
        self._first: tuple[int, list[str]] | None = None
        self._last: tuple[int, list[str]] | None = None
        self._numeric: dict[int, _NumericColumn] = {}  # by place; those with only numbers below the first row
        self._totals: list[int] = []

    def see(self, number: int, cells: list[str]) -> None:
        cells = [cell.strip() for cell in cells]
        if self._first is None:
            self._first, self._numeric = (number, cells), {place: _NumericColumn() for place in range(len(cells))}
            return
        self._last = (number, cells)
        for place, column in list(self._numeric.items()):
            if NUMBER.fullmatch(cells[place]):
                column.total += (value := _value(cells[place]))
                column.nonzero += value != 0
                column.filled += 1
            elif cells[place] and not TOTAL.fullmatch(cells[place]):
                del self._numeric[place]
        if _starts_with_total(cells) and sum(1 for cell in cells if cell and not NUMBER.fullmatch(cell)) == 1:
            self._totals.append(number)

    def found(self) -> Iterator[tuple[int, str]]:
        """The number of each suspect row, and what it seems to hold."""
        if self._first is None or self._last is None:
            return
        if self._are_units(self._first[1]):
            yield self._first[0], "units"
        yield from ((number, "totals") for number in self._totals[:MOST_REPORTED])
        if self._last[0] not in self._totals and self._are_totals(self._last[1], self._first[1]):
            yield self._last[0], "totals"

    def _are_units(self, cells: list[str]) -> bool:
        above_numbers = [cells[place] for place, column in self._numeric.items() if column.filled > 1]
        are_short = all(len(cell) <= LONGEST_LABEL for cell in cells)
        if any(above_numbers) and not any(map(NUMBER.fullmatch, above_numbers)):
            return are_short or sum(map(bool, above_numbers)) > 1
        return are_short and all(UNIT.fullmatch(cell) for cell in cells if cell)

    def _are_totals(self, cells: list[str], first: list[str]) -> bool:
        if _starts_with_total(cells):
            return True
        for place, column in self._numeric.items():  # in any language: the last number is the sum of those above it
            top, last = _value(first[place]), _value(cells[place])
            addends = column.nonzero - 1 + (top != 0)  # two are too few: the ids 1 and 2 add up to 3
            if last and addends > 2 and math.isclose(top + column.total - last, last):
                return True
        return False


def _starts_with_total(cells: list[str]) -> bool:
    return len(cells) > 1 and bool(TOTAL.fullmatch(next(filter(None, cells))))


def _value(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return 0.0
