"""A recipe's training or held-out rows, read with its settings and checked in the columns that it uses."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from grouptune.core.fields import is_generated
from grouptune.data.layouts.row_kinds import PAIR, RANKED
from grouptune.data.layouts.template import Template
from grouptune.data.sources.files import load_table
from grouptune.data.sources.generated import SeededTable, generated_table
from grouptune.data.sources.table import Table
from grouptune.recipe.settings import Recipe

log = logging.getLogger(__name__)

SPREADSHEET_ERRORS = {"#N/A", "#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#ERROR!"}
SWALLOWED_BACKSLASH = re.compile(r"[\b\f][a-z]{2}")  # what JSON makes of \boxed, \begin and \frac
MISREAD_UTF8 = re.compile("[ÂÃÐÑ][\x80-\xbf]|â€")  # accents, Cyrillic and curly quotes, read as cp1252 or Latin-1


def load_source(recipe: Recipe, key: Literal["train", "eval"]) -> Table:
    """All the rows of `data.train` or `data.eval`."""
    data = recipe.data
    source, split = (data.train, data.train_split) if key == "train" else (data.eval, data.eval_split)
    if is_generated(source):
        source = _generated(recipe, key, is_held_out=key == "eval")
    table = load_table(source, split, data.subset, data.delimiter, data.encoding, _wanted_columns(recipe))
    return _without_needless_fallbacks(table, recipe)


def hold_out(train: Table, recipe: Recipe, count: int) -> tuple[Table, Table]:
    """The rows of `data.train` that are left to train on, and `count` others."""
    if isinstance(train, SeededTable):
        return train, _generated(recipe, "train", is_held_out=True)
    return train.split(count)


def _generated(recipe: Recipe, key: Literal["train", "eval"], is_held_out: bool) -> Table:
    table = replace(generated_table(recipe, key, is_held_out), wanted=tuple(_wanted_columns(recipe)))
    return _without_needless_fallbacks(table, recipe)


def _without_needless_fallbacks(table: Table, recipe: Recipe) -> Table:
    """If supervised rows have a text or a chat under its exact name, no other column is renamed to take its place."""
    data = recipe.data
    if "messages" not in table.wanted or data.prompt or data.completion or recipe.samples_answers:
        return table
    own = replace(table, wanted=())[0]
    if "completion" in own or not {"messages", data.text_column} & own.keys():
        return table
    return replace(
        table, wanted=tuple(name for name in table.wanted if name not in ("prompt", "completion", "messages"))
    )


def warn_of_same_rows(train: Table, held_out: Table, recipe: Recipe) -> None:
    """Warn if one source gave the same rows for both splits, as a file without splits does."""
    data = recipe.data
    is_one_source = isinstance(data.eval, str) and isinstance(data.train, str) and data.eval == data.train
    if is_one_source and len(train) == len(held_out) and train.digest() == held_out.digest():
        log.warning(f"{held_out.name}: the held-out rows are the training rows. data.hold_out sets some apart.")


def warn_of_suspect_cells(table: Table, recipe: Recipe) -> None:
    """Warn once of each kind of cell that can be used, but is unlikely to be what its writer meant."""
    if_empty = dict.fromkeys(_gold_columns(recipe), "is empty, so a reward has no gold answer")
    if_empty |= dict.fromkeys(_template_fields(recipe), "is empty, which leaves a gap in the template")
    columns = _wanted_columns(recipe)
    counts, first = Counter[tuple[str, str]](), dict[tuple[str, str], int]()
    for index, row in enumerate(table):
        for column in columns:
            if fault := _fault(row.get(column), if_empty.get(column), recipe.data.encoding):
                counts[column, fault] += 1
                first.setdefault((column, fault), index)
    for (column, fault), count in counts.items():
        log.warning(
            f"{table.place(first[column, fault])}: {column!r} {fault}. Rows like this: {count} of {len(table)}."
        )


def _fault(cell: Any, if_empty: str | None, encoding: str | None) -> str | None:
    if if_empty and isinstance(cell, str) and not cell.strip():
        return if_empty
    if isinstance(cell, str) and cell in SPREADSHEET_ERRORS:
        return "holds a spreadsheet's error in place of a value"
    if encoding and any(map(MISREAD_UTF8.search, _texts(cell))):
        return f"looks like UTF-8 that was read as {encoding}. data.encoding applies to all of a recipe's files"
    if any(map(SWALLOWED_BACKSLASH.search, _texts(cell))):
        return r"holds a backspace or a form feed. In JSON, \boxed and \frac must be written \\boxed and \\frac"
    return None


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _template_fields(recipe: Recipe) -> list[str]:
    prompt, completion = recipe.data.prompt, recipe.data.completion
    texts = [message.content for message in prompt] if isinstance(prompt, list) else [prompt or ""]
    templates = [*(Template(text, "data.prompt") for text in texts), Template(completion or "", "data.completion")]
    return [column for template in templates for column in template.columns]


def _gold_columns(recipe: Recipe) -> list[str]:
    names = (reward.gold_column for reward in recipe.rewards)
    return list(filter(None, names)) if recipe.samples_answers else []


def _wanted_columns(recipe: Recipe) -> list[str]:
    """The columns that the recipe names, or falls back on."""
    data = recipe.data
    names = [*_template_fields(recipe), data.balance, recipe.images.column, recipe.images.boxes]
    if not data.prompt and not (recipe.environment and recipe.environment.use):
        names.append("prompt")
    if recipe.samples_answers or recipe.has_held_out:  # on which SFT uses its rewards
        names += [name for reward in recipe.rewards for name in (reward.gold_column, *reward.field_columns)]
    if recipe.method in ("dpo", "reward"):
        names += [*PAIR, RANKED]
    elif recipe.method == "kto":
        names += ["label", None if data.completion else "completion"]
    elif not data.completion and not recipe.samples_answers:
        names += ["completion"] if data.prompt else ["completion", "messages", data.text_column]
    return list(dict.fromkeys(filter(None, names)))
