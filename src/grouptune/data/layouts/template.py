"""Fill the templates `data.prompt` and `data.completion` with a row's values."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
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
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)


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
        self._writers: list[Callable[[Any], str]] = [as_text] * len(parts)  # of each part's value
        self.key = key
        self.columns = [column for _, column in self._parts if column]

    def fill(self, row: Row, escape: Callable[[str], str] = str) -> str:
        """Return the text with the row's values in its fields, each passed through `escape`."""
        if empty := [column for column in self.columns if is_missing(row.get(column))]:
            raise InputError(f"there is no value for {empty[0]!r}, which {self.key} needs")
        parts = zip(self._parts, self._writers, strict=True)
        return "".join(literal + (escape(write(row[name])) if name else "") for (literal, name), write in parts)


class CompletionTemplate(Template):
    """A template for an answer, which quotes and escapes the row's values so that any JSON in it stays valid."""

    def __init__(self, text: str) -> None:
        super().__init__(text, "data.completion")
        pieces = [literal + STAND_IN * bool(column) for literal, column in self._parts]
        ends, sample = list(accumulate(map(len, pieces))), "".join(pieces)
        writers: list[Callable[[Any], str]] = [as_text] * len(sample)  # for a field at each place in the sample
        for start, end in _json_spans(sample):
            if '"' in sample[start:end]:  # or it may be "[{label}]", which was not meant as JSON
                writers[start:end] = [_json_value] * (end - start)
            for string in JSON_STRING.finditer(sample, start, end):
                writers[string.start() : string.end()] = [_inside_json_string] * len(string[0])
        self._writers = [writers[end - 1] for end in ends]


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


def _inside_json_string(cell: Any) -> str:
    return json.dumps(as_text(cell), ensure_ascii=False)[1:-1]


def _json_value(cell: Any) -> str:
    """Write a cell as a JSON value. Text that spells one, as a CSV file's "12.5" or "TRUE" does, gets no quotes."""
    if isinstance(cell, str):
        spelt = cell.strip().lower() if cell.strip().lower() in ("true", "false") else cell.strip() or "null"
        with suppress(ValueError, RecursionError):
            json.loads(spelt, parse_constant=int)  # which refuses NaN and Infinity
            return spelt
    return json.dumps(cell, ensure_ascii=False, default=str)
