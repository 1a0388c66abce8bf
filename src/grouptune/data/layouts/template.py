"""Text with {column} fields."""

import json
from collections.abc import Callable
from string import Formatter
from typing import Any

from grouptune.core.episodes import Row, is_missing
from grouptune.core.errors import InputError

BRACES = "Write {{ and }} for literal braces."


def as_text(value: Any) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


class Template:
    """Text with {column} fields. A field is a whole column name, spaces and dots included, never an attribute."""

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
        if empty := [column for column in self.columns if is_missing(row.get(column))]:
            raise InputError(f"there is no value for {empty[0]!r}, which {self.key} needs")
        return "".join(
            literal + (escape(self._text(part, row[column])) if column else "")
            for part, (literal, column) in enumerate(self._parts)
        )

    def _text(self, part: int, value: Any) -> str:
        return as_text(value)
