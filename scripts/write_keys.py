"""Write docs/reference/keys.md from the settings classes. Run it after changing a key or its docstring."""

import ast
import inspect
import itertools
import json
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from grouptune.core.fields import Section
from grouptune.core.validation import inner_section
from grouptune.recipe.settings import Recipe
from grouptune.rewards.registry import BUILT_IN

PAGE = Path(__file__).resolve().parents[1] / "docs" / "reference" / "keys.md"
HEADER = """# Recipe keys

<!-- Written by scripts/write_keys.py. Edit the docstrings in the settings classes, and run that again. -->

These are all the keys of a [recipe](recipes.md). A key with no default shown is unset unless you give it.
"""
TYPE_NAMES = {str: "text", int: "whole number", float: "number", bool: "`true` or `false`", dict: "table"}
BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}
UNBOUNDED = 10**9  # a limit from here on only keeps out absurd numbers, and the page on recipes lists those


@cache
def descriptions(kind: type[Section]) -> dict[str, str]:
    """Return the docstring of each field of a settings class, which is the string on the line after the field."""
    found = {}
    for base in reversed(kind.__mro__[: kind.__mro__.index(Section)]):
        body = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0].body
        for field, text in itertools.pairwise(body):
            if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr):
                found[field.target.id] = " ".join(text.value.value.split())
    return found


def type_name(annotation: Any, limits: Sequence[Any] = ()) -> str:
    """Describe in words the values that a recipe file may give for a type. Python objects are left out."""
    origin, inner = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated:
        return type_name(inner[0], [limit for extra in inner[1:] for limit in getattr(extra, "metadata", [extra])])
    if origin in (Union, UnionType):
        return "; or ".join(dict.fromkeys(filter(None, map(type_name, inner))))
    if origin is Literal:
        return ", ".join(f"`{json.dumps(value)}`" for value in inner)
    if origin is list:
        return f"list ({type_name(inner[0])})"
    if origin is tuple:
        return f"list of {len(inner)} numbers"
    if origin in (NoneType, Callable):
        return ""
    bounds = [(word, getattr(limit, name)) for limit in limits for name, word in BOUNDS.items() if hasattr(limit, name)]
    name = "table" if inner_section(annotation) else TYPE_NAMES.get(origin, "text")
    return ", ".join([name, *(f"{word} {value:,.15g}" for word, value in bounds if abs(value) < UNBOUNDED)])


def default_text(field: FieldInfo, description: str) -> str:
    """Return a field's default as it would be written in TOML, unless its description says that it depends."""
    if re.search(r"default \[?depends", description):
        return "varies"
    if field.is_required():
        return "required"
    return (
        ""
        if isinstance(field.default, Section) or field.default in (None, [], {})
        else f"`{json.dumps(field.default).replace('e-0', 'e-')}`"
    )


def rows(kind: type[Section], prefix: str) -> Iterator[tuple[str, ...]]:
    """Yield the key, type, default and description of each field. The recipe's own tables are left out."""
    for name, field in kind.model_fields.items():
        if prefix or not inner_section(field.annotation):
            words, description = type_name(field.annotation, field.metadata), descriptions(kind).get(name, "")
            yield f"`{prefix}{name}`", words, default_text(field, description), description


def tables() -> dict[str, type[Section]]:
    """Return the settings class of each of the recipe's tables."""
    return {name: kind for name, field in Recipe.model_fields.items() if (kind := inner_section(field.annotation))}


def markdown_table(header: Sequence[str], lines: Iterator[Sequence[str]]) -> str:
    """Lay rows of cells out as a Markdown table."""
    cells = ([cell.replace("|", "\\|") for cell in line] for line in (header, ["---"] * len(header), *lines))
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def built_in_rewards() -> Iterator[tuple[str, ...]]:
    """Yield the name, the summary and the own keys of each built-in reward."""
    for name, (make, keys) in sorted(BUILT_IN.items()):
        summary = " ".join((inspect.getdoc(make) or "").partition("\n\n")[0].split())
        yield f"`{name}`", summary, ", ".join(f"`{key}`" for key in keys)


def page() -> str:
    """Return the whole text of the page."""
    header = ("Key", "Type", "Default", "Meaning")
    parts = [HEADER, "## Top level\n", markdown_table(header, rows(Recipe, ""))]
    for name, kind in tables().items():
        parts.append(f"## {name}\n")
        parts += [f"{descriptions(Recipe)[name]}\n"] if name in descriptions(Recipe) else []
        parts.append(markdown_table(header, rows(kind, f"{name}.")))
    parts += ["## Built-in rewards\n", "Name one in `rewards.use`. The [guide](../guide/rewards.md) describes each.\n"]
    return "\n".join([*parts, markdown_table(("Reward", "What it does", "Its own keys"), built_in_rewards())])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
