"""Detect the rows of a spreadsheet that are not data: units below the header, subtotals and totals."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

NUMBER = re.compile(r"[-+(]?[$€£]? ?\d[\d., \u00a0]{0,30}(?:[eE][-+]?\d{1,3})? ?[%$€£)]?")
TOTAL_WORD = r"(?:(?:sub-?)?totals?|gesamt|(?:zwischen)?summe|totale|totaal|итого|всего|[合总小]计|[合小]計|합계)"
BARE_TOTAL = re.compile(rf"(?:grand )?{TOTAL_WORD}(?: rows)?\W*\d*", re.IGNORECASE)
TOTAL = re.compile(rf"(?:[\w.]+ )?{TOTAL_WORD}(?: for)?(?: \w+)?\W*\d*", re.IGNORECASE)  # also "May total"
STATISTIC = re.compile(r"(?:sum|somme|suma|average|avg|mean|count)\W*", re.IGNORECASE)  # these are common words too
UNIT = re.compile(
    r"[(\[<][^\d()\[\]<>]+[)\]>]|[-\u2013:]+|[%$€£]|str(?:ing)?|text|int(?:eger)?|float|number|category|bool(?:ean)?|"
    r"[kcm]?m|[km]?g|m?[ls]|sec|min|h|°[CF]|usd|eur|gbp|pcs|points|years",
    re.IGNORECASE,
)
LONGEST_LABEL = 24


class Finding(NamedTuple):
    """A row that seems to hold units or totals."""

    row: int  # its index among the rows that were seen
    kind: str
    is_sure: bool


@dataclass
class _Sums:
    """The sum of a column's numbers over some rows, and their count."""

    total: float = 0.0
    count: int = 0
    nonzero: int = 0

    def add(self, value: float) -> None:
        self.total, self.count, self.nonzero = self.total + value, self.count + 1, self.nonzero + (value != 0)

    def is_summarised_by(self, cell: str, label: str) -> bool:
        """Return True if the cell holds the sum or, if the label says so, the count or the rounded mean."""
        value, label = _value(cell), label.casefold()
        if label.startswith(("av", "mean")):
            decimals = len(re.split("[.,]", cell)[-1]) if re.search("[.,]", cell) else 0
            return self.count > 1 and abs(value - self.total / self.count) <= 0.5001 * 10**-decimals
        return self.count > 0 and math.isclose(value, self.count if label.startswith("count") else self.total)


@dataclass
class _Column:
    whole: _Sums = field(default_factory=_Sums)
    group: _Sums = field(default_factory=_Sums)  # since the last subtotal
    is_numeric: bool = True  # below the first row


class SummaryRows:
    """Finds units and totals in one pass over a table's rows, without keeping the rows.

    A row of totals is certain if it has a label such as "Total" and its number agrees with those above it. A row with
    only the label is uncertain, and so is a last row with only the number.
    """

    def __init__(self, width: int) -> None:
        self._columns = [_Column() for _ in range(width)]
        self._head: list[list[str]] = []  # the first two rows
        self._totals: list[Finding] = []
        self._last: list[str] | None = None  # unless it is among the totals
        self._count = 0

    def see(self, cells: list[str]) -> None:
        """Take in the next row."""
        cells, self._count = [cell.strip() for cell in cells], self._count + 1
        if self._count <= 2:
            self._head.append(cells)
        numbers = [(column, cell) for column, cell in zip(self._columns, cells, strict=True) if NUMBER.fullmatch(cell)]
        if label := _label(cells):
            sums = [(own, cell) for column, cell in numbers for own in (column.whole, column.group)]
            # A statistic of a single row proves nothing, as with the words "good" and "mean" under one class.
            agrees = any(
                own.is_summarised_by(cell, label) and (own.count > 1 or TOTAL.fullmatch(label)) for own, cell in sums
            )
            if agrees or BARE_TOTAL.fullmatch(label):
                self._totals.append(Finding(self._count - 1, "totals", agrees))
                self._last = None
                for column in self._columns:
                    column.group = _Sums()
                return
        self._last = cells
        for column, cell in numbers:
            column.whole.add(value := _value(cell))
            column.group.add(value)
        if self._count > 1 and len(numbers) < len(cells):
            for column, cell in zip(self._columns, cells, strict=True):
                column.is_numeric = column.is_numeric and (not cell or bool(NUMBER.fullmatch(cell)))

    def found(self) -> Iterator[Finding]:
        """Yield the rows of units and of totals among those that were seen."""
        if self._count < 2 or len(self._columns) < 2:
            return
        first, second = self._head
        above_numbers = [cell for column, cell in zip(self._columns, first, strict=True) if _has_numbers(column)]
        if _are_units(first) and not _are_units(second):
            yield Finding(0, "units", True)
        elif any(map(UNIT.fullmatch, above_numbers)) and all(len(cell) <= LONGEST_LABEL for cell in first):
            yield Finding(0, "units", False)
        yield from self._totals
        if self._last and self._ends_in_sum(self._last):
            yield Finding(self._count - 1, "totals", False)

    def _ends_in_sum(self, cells: list[str]) -> bool:
        """Return True if a number in the last row is the sum of those above it, whatever the row's language."""
        if any(len(cell) > LONGEST_LABEL or (" " in cell and not NUMBER.fullmatch(cell)) for cell in cells):
            return False
        # Two addends prove nothing: the ids 1 and 2 add up to 3. And a column of a few small values is of classes.
        return any(
            _has_numbers(column) and column.whole.nonzero > 3 and _value(cell) > column.whole.nonzero
            for column, cell in zip(self._columns, cells, strict=True)
            if NUMBER.fullmatch(cell) and math.isclose(column.whole.total, 2 * _value(cell))
        ) and any(cell.isalpha() or not cell for cell in cells)


def _has_numbers(column: _Column) -> bool:
    return column.is_numeric and column.whole.count > 1


def _are_units(cells: list[str]) -> bool:
    return all(len(cell) <= LONGEST_LABEL and UNIT.fullmatch(cell) for cell in cells if cell)


def _label(cells: list[str]) -> str:
    """Return a row's first text if it is a word such as "Total" or "Average" beside numbers, or else nothing."""
    texts = [cell for cell in cells if cell.strip("-\u2013") and not NUMBER.fullmatch(cell)]
    if not texts or len(texts[0]) > LONGEST_LABEL:
        return ""
    is_total = TOTAL.fullmatch(texts[0]) and (len(texts) == 1 or any(map(NUMBER.fullmatch, cells)))
    return texts[0] if is_total or (len(texts) == 1 and STATISTIC.fullmatch(texts[0])) else ""


def _value(cell: str) -> float:
    """Read a number as a spreadsheet shows it, such as "1,234.50", "1 234,5 €" or "(12)"."""
    digits = re.sub(r"[^-\d.,eE]", "", cell)
    if re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", digits):
        digits = digits.replace(",", "")
    elif "," in digits or digits.count(".") > 1:
        digits = digits.replace(".", "").replace(",", ".")
    try:
        return -float(digits) if cell.startswith("(") else float(digits)
    except ValueError:
        return 0.0
