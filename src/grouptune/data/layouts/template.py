"""Fill the templates `data.prompt` and `data.completion` with a row's values."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import accumulate
from string import Formatter
from typing import Any

from grouptune.core.episodes import Row, is_missing
from grouptune.core.errors import InputError
from grouptune.data.settings import DataSettings

BRACES = "Write {{ and }} for literal braces."
STAND_IN = "1"  # for a field: valid both inside a JSON string and as a value
JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
JSON_START = re.compile(r"[{\[]")


def as_text(value: Any) -> str:
    """Return a cell as text, with a list or an object written as JSON."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


class Template:
    """A text whose {column} fields are filled from a row. A field is a whole column name, spaces and dots included."""

    def __init__(self, text: str, key: str) -> None:
        try:
            parts = list(Formatter().parse(text))
        except ValueError as error:
            raise InputError(f"{key}: {error}. {BRACES}") from None
        if any(column == "" or spec or conversion for _, column, spec, conversion in parts):
            raise InputError(f"{key}: a field must be a bare column name, as in {{text}}. {BRACES}")
        self._parts = [(literal, column) for literal, column, _, _ in parts]
        self.key = key
        self.columns = [column for _, column in self._parts if column]

    def fill(self, row: Row, escape: Callable[[str], str] = str) -> str:
        """Return the text with the row's values in its fields, each passed through `escape`."""
        if empty := [column for column in self.columns if is_missing(row.get(column))]:
            raise InputError(f"there is no value for {empty[0]!r}, which {self.key} needs")
        return "".join(
            literal + (escape(self._text(part, row[column])) if column else "")
            for part, (literal, column) in enumerate(self._parts)
        )

    def _text(self, part: int, value: Any) -> str:
        return as_text(value)


class CompletionTemplate(Template):
    """A template for an answer, which quotes and escapes the row's values so that any JSON in it stays valid."""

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


def prompt_templates(settings: DataSettings) -> list[tuple[str, Template]]:
    """Return the role and the template of each message of `data.prompt`. A single text is the user's message."""
    prompt = settings.prompt or []
    messages = [("user", prompt)] if isinstance(prompt, str) else [(item.role, item.content) for item in prompt]
    return [(role, Template(text, "data.prompt")) for role, text in messages]


def template_fields(settings: DataSettings) -> list[str]:
    """Return the columns that `data.prompt` and `data.completion` read."""
    templates = [template for _, template in prompt_templates(settings)]
    templates.append(Template(settings.completion or "", "data.completion"))
    return list(dict.fromkeys(column for template in templates for column in template.columns))


def _json_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each outermost JSON object or array in `text`."""
    end = 0
    while found := JSON_START.search(text, end):
        try:
            end = json.JSONDecoder().raw_decode(text, found.start())[1]
            yield found.start(), end
        except (ValueError, RecursionError):
            end = found.end()


def _json_value(cell: Any) -> str:
    """Write a cell as a JSON value. Text that spells one, as a CSV file's "12.5" or "TRUE" does, gets no quotes."""
    if isinstance(cell, str):
        spelt = cell.strip().lower() if cell.strip().lower() in ("true", "false") else cell.strip() or "null"
        try:
            json.loads(spelt, parse_constant=int)  # which refuses NaN and Infinity
            return spelt
        except (ValueError, RecursionError):
            pass
    return json.dumps(cell, ensure_ascii=False, default=str)
