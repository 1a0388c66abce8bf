"""Detect the rows of a spreadsheet that are not data: units below the header, subtotals and totals."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

NUMBER = re.compile(r"[-+(]?[$€£]? ?\d[\d., \u00a0]{0,30}(?:[eE][-+]?\d{1,3})? ?[%$€£)]?")
TOTAL_WORD = r"(?:(?:sub-?)?totals?|gesamt|(?:zwischen)?summe|totale|totaal|итого|всего|[合总小]计|[合小]計|합계)"
TOTAL = re.compile(rf"(?:grand )?{TOTAL_WORD}(?: rows)?\W*\d*", re.IGNORECASE)
MAY_BE_TOTAL = re.compile(rf"(?:[\w.]+ )?(?:{TOTAL_WORD}|sum|somme|suma)(?: for)?(?: \w+)?\W*\d*", re.IGNORECASE)
STATISTIC = re.compile(r"(?:average|avg|mean|count)\W*", re.IGNORECASE)  # these are common words too
REMARK = re.compile(r"[(\[<][^\d()\[\]<>]{1,22}[)\]>]|[-\u2013:]{3,}|")  # "(free text)", "---" or a blank
UNIT = re.compile(
    rf"{REMARK.pattern}|[%$€£]|str(?:ing)?|text|int(?:eger)?|float|number|category|bool(?:ean)?|"
    r"[kcm]?m|[km]?g|m?[ls]|sec|min|h|°[CF]|usd|eur|gbp|pcs|points|years",
    re.IGNORECASE,
)
LONGEST_LABEL = 24


@dataclass
class _Column:
    """Running statistics of one column's numbers, over the data rows seen so far."""

    total: float = 0.0
    subtotal: float = 0.0  # since the last row of totals
    largest: float = 0.0
    count: int = 0


def summary_rows(cells_of: Callable[[int], list[str]], count: int) -> Iterator[tuple[int, str, bool]]:
    """Yield the index and kind of each of `count` rows that holds units or totals, and whether that is certain."""
    if count < 2 or (width := len(cells_of(0))) < 2:
        return
    columns, last_total = [_Column() for _ in range(width)], None
    for index in range(count):
        cells = [cell.strip() for cell in cells_of(index)]
        numbers = [(own, _value(cell)) for own, cell in zip(columns, cells, strict=True) if NUMBER.fullmatch(cell)]
        texts = [cell for cell in cells if cell.strip("-\u2013") and not NUMBER.fullmatch(cell)]
        label = texts[0] if texts and len(texts[0]) <= LONGEST_LABEL and (numbers or len(texts) == 1) else ""
        is_statistic = len(texts) == 1 and bool(STATISTIC.fullmatch(label))
        if _adds_up(label, len(texts) == 1, numbers, last_total is not None) or (
            is_statistic and last_total == index - 1
        ):
            yield index, "totals", True
            last_total = index
            for column in columns:
                column.subtotal = 0.0
            continue
        if TOTAL.fullmatch(label) or (index == count - 1 and _may_summarise(cells, numbers, is_statistic)):
            yield index, "totals", False
        for column, value in numbers:
            column.total, column.subtotal = column.total + value, column.subtotal + value
            column.largest, column.count = max(column.largest, abs(value)), column.count + 1
    first, second = ([cell.strip() for cell in cells_of(index)] for index in (0, 1))
    is_above_numbers = any(
        cell and UNIT.fullmatch(cell) and own.count > max(1, count / 2)
        for own, cell in zip(columns, first, strict=True)
    )
    are_units = all(map(UNIT.fullmatch, first)) and not all(map(UNIT.fullmatch, second))
    if are_units or (is_above_numbers and max(map(len, first)) <= LONGEST_LABEL):
        yield 0, "units", are_units and (is_above_numbers or all(map(REMARK.fullmatch, first)))


def _adds_up(label: str, is_only_text: bool, numbers: Sequence[tuple[_Column, float]], has_totals: bool) -> bool:
    """Return True if a row is labelled as a total, and one of its numbers is the sum of those above it.

    "May total" is a label, but "Total Recall" is data, and the ids 1 and 2 add up to 3. So unless the table has other
    totals or the row says only "Total", its number must exceed 3 and all those above it, as no id or class does.
    """
    is_plain = bool(TOTAL.fullmatch(label))
    is_clear = has_totals or (is_plain and is_only_text)
    return (is_plain or (is_only_text and bool(MAY_BE_TOTAL.fullmatch(label)))) and any(
        math.isclose(value, own.total) or math.isclose(value, own.subtotal)
        for own, value in numbers
        if own.count and (is_clear or abs(value) > max(own.largest, 3))
    )


def _may_summarise(cells: list[str], numbers: Sequence[tuple[_Column, float]], is_statistic: bool) -> bool:
    """Return True if the last row may be a summary: a labelled mean or count, or a sum beside a one-word label."""
    if is_statistic:
        return any(n == own.count or math.isclose(n * own.count, own.total, rel_tol=0.05) for own, n in numbers)
    words = [cell for cell in cells if not NUMBER.fullmatch(cell)]
    is_short = any(word.isalpha() or not word for word in words) and not any(" " in word for word in words)
    # Two addends prove nothing: the ids 1 and 2 add up to 3. And a column of a few small values is of classes.
    sums = [(own, value) for own, value in numbers if own.count > 2 and math.isclose(value, own.total)]
    return is_short and any(value > max(own.largest, own.count + 1) for own, value in sums)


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
