"""The template of a completion, whose JSON stays valid whatever the cells hold."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from grouptune.data.layouts.template import Template, as_text

STAND_IN = "1"  # for a field: valid both inside a JSON string and as a value
JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
JSON_START = re.compile(r"[{\[]")


class CompletionTemplate(Template):
    """A field inside a JSON string is escaped, and one that stands for a value of a JSON object is written as JSON."""

    def __init__(self, text: str) -> None:
        super().__init__(text, "data.completion")
        pieces = [literal + STAND_IN * bool(column) for literal, column in self._parts]
        ends, self._quoted, self._bare = list(accumulate(map(len, pieces))), set[int](), set[int]()
        fields = {end - 1: part for part, end in enumerate(ends) if self._parts[part][1]}
        places, sample = list(fields), "".join(pieces)

        def between(start: int, end: int) -> set[int]:
            return {fields[place] for place in places[bisect_left(places, start) : bisect_left(places, end)]}

        for start, end in _json_spans(sample):
            for string in JSON_STRING.finditer(sample, start, end):
                self._quoted |= between(*string.span())
            if '"' in sample[start:end]:  # or it may be "[{label}]", which was not meant as JSON
                self._bare |= between(start, end) - self._quoted

    def _text(self, part: int, value: Any) -> str:
        if part in self._quoted:
            return json.dumps(as_text(value), ensure_ascii=False)[1:-1]
        return _json_value(value) if part in self._bare else as_text(value)


def _json_spans(text: str) -> Iterator[tuple[int, int]]:
    """The start and end of each outermost JSON object or array in `text`."""
    end = 0
    while found := JSON_START.search(text, end):
        try:
            end = json.JSONDecoder().raw_decode(text, found.start())[1]
            yield found.start(), end
        except (ValueError, RecursionError):
            end = found.end()


def _json_value(cell: Any) -> str:
    """A cell as a JSON value. All of a CSV file's cells are text, so one that spells a value is taken for it."""
    if isinstance(cell, str):
        spelt = cell.strip().lower() if cell.strip().lower() in ("true", "false") else cell.strip() or "null"
        try:
            json.loads(spelt, parse_constant=int)  # which refuses NaN and Infinity
            return spelt
        except (ValueError, RecursionError):
            pass
    return json.dumps(cell, ensure_ascii=False, default=str)
