"""Checks a table of settings, and explains its first mistake in plain words."""

import difflib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from grouptune.core.errors import InputError, suggestion
from grouptune.core.fields import Section
from grouptune.core.redaction import redacted

S = TypeVar("S", bound=Section)

# What a value must be, by the type of pydantic's error. The braces are filled from the error's context.
EXPECTED = {
    "model_type": "a table",
    "dict_type": "a table",
    "list_type": "a list",
    "tuple_type": "a list",
    "string_type": "text",
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a finite number",
    "callable_type": "a function",
    "literal_error": "{expected}",
    "greater_than": "greater than {gt}",
    "greater_than_equal": "at least {ge}",
    "less_than": "less than {lt}",
    "less_than_equal": "at most {le}",
    "string_too_short": "text that is not empty",
    "string_too_long": "text of length {max_length}",
    "string_pattern_mismatch": "text that matches {pattern}",
    "too_short": "of length {min_length} or more",
    "too_long": "of length {max_length} or less",
}


def validate_settings(kind: type[S], values: Any, table: str = "", folder: Path = Path()) -> S:
    """Return `values` as settings of the class `kind`, or raise an InputError that names the key at fault.

    `table`, such as "optimizer", is put before each key in a message. Relative paths start at `folder`.
    """
    try:
        return kind.model_validate(dict(values) if isinstance(values, Mapping) else values, context={"folder": folder})
    except ValidationError as error:
        raise InputError(redacted(_explain(error.errors(), kind, table))) from None


def inner_section(annotation: Any) -> type[Section] | None:
    """Return the settings class inside a type annotation such as `X`, `X | None` or `list[X]`, or None."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(inner_section, get_args(annotation))), None)


def known_keys(kind: type[Section], prefix: str = "") -> Iterator[str]:
    """Yield the dotted name of every key and table in a settings class, at any depth."""
    for name, field in kind.model_fields.items():
        yield prefix + (field.alias or name)
        if inner := inner_section(field.annotation):
            yield from known_keys(inner, f"{prefix}{name}.")


def _explain(problems: list[ErrorDetails], kind: type[Section], table: str) -> str:
    keys = list(known_keys(kind, f"{table}." if table else ""))
    paths = [[table] * bool(table) + _path(problem, kind) for problem in problems]
    # A misspelt key also makes the right one look missing, so unknown keys go first. Of a union's
    # alternatives, the one that got deepest is the one that the user meant.
    path, problem = min(
        zip(paths, problems, strict=True), key=lambda p: (p[1]["type"] != "extra_forbidden", -len(p[0]))
    )
    key, value = ".".join(path), problem["input"]
    if problem["type"] == "extra_forbidden":
        return f"unknown key {key!r}. {_nearest_key([part for part in path if not part.isdigit()], keys)}"
    if problem["type"] == "missing":
        return f"the key {key!r} is missing"
    alternatives = [other for place, other in zip(paths, problems, strict=True) if place == path]
    if own := next((other for other in alternatives if other["type"] not in EXPECTED), None):
        return f"{key}: " * bool(key) + own["msg"].removeprefix("Value error, ")
    if len(path) == 1 and problem["type"] == "model_type" and value and isinstance(value, list):
        return f"[[{key}]] makes a list of tables, but there is only one {key} table. Write [{key}], once."
    if len(path) == 1 and problem["type"] == "list_type" and isinstance(value, dict):
        return f"{key} is a list of tables. Write [[{key}]] above each, with double brackets."
    # If the value has the type of one alternative, only that alternative's limit is of interest.
    near = [other for other in alternatives if not other["type"].endswith(("_type", "literal_error"))]
    expected = dict.fromkeys(EXPECTED[other["type"]].format(**other.get("ctx", {})) for other in near or alternatives)
    return f"{key or 'the settings'}: must be {' or '.join(expected)}, not {value!r:.80}"


def _path(problem: ErrorDetails, kind: type[Section]) -> list[str]:
    """Return the keys that lead to a mistake, without the labels that pydantic adds for a union's alternatives."""
    names = {key.rpartition(".")[2] for key in known_keys(kind)}
    label = re.compile(r".*\[.*|constrained-\w+|str|int|float|bool|callable|[A-Z]\w+(Settings|Template)")
    *parents, last = [str(part) for part in problem["loc"]] or [""]
    path = [part for part in parents if part in names or not label.fullmatch(part)]
    is_key = problem["type"] == "extra_forbidden" or last in names or (last and not label.fullmatch(last))
    return [*path, last] if is_key else path


def _nearest_key(path: list[str], keys: list[str]) -> str:
    known = [key.rpartition(".") for key in keys]
    siblings = {name: f"{table}{dot}{name}" for table, dot, name in known if table == ".".join(path[:-1])}
    anywhere = {name: f"{table}{dot}{name}" for table, dot, name in known} | siblings
    for candidates, cutoff in ((anywhere if len(path) < 3 else {}, 0.85), (siblings, 0.6)):
        if nearest := difflib.get_close_matches(path[-1].lower(), candidates, n=1, cutoff=cutoff):
            return f"Did you mean {candidates[nearest[0]]!r}?"
    return suggestion(path[-1], siblings).replace("Found", "The keys here are")
