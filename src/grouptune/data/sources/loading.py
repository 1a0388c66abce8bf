"""Load a run's training and held-out rows, and check them in the columns that the run uses."""

import logging
import re
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import compress
from typing import Any, Literal

import numpy as np

from grouptune.core.errors import InputError
from grouptune.core.fields import is_generated
from grouptune.data.layouts.columns import PAIR, RANKED
from grouptune.data.layouts.layout import Layout, with_chats_split
from grouptune.data.layouts.template import template_fields
from grouptune.data.layouts.unread_columns import check_unread_columns, without_bad_answers
from grouptune.data.settings import DataRequest
from grouptune.data.sources.files import load_table
from grouptune.data.sources.generated import EndlessTable, SeededTable, generated_table
from grouptune.data.sources.row_hashes import RowHashes, hash_rows
from grouptune.data.sources.table import Table

log = logging.getLogger(__name__)

SPREADSHEET_ERRORS = {"#N/A", "#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#ERROR!"}
SWALLOWED_BACKSLASH = re.compile(r"\x08(?:oxed|egin|eta|inom|ar|ig)|\f(?:rac|orall)\b")  # JSON's \boxed and \frac
MISREAD_UTF8 = re.compile("[ÂÃÐÑ][\x80-\xbf]|â€")  # accents, Cyrillic and curly quotes, read as cp1252 or Latin-1
LITERAL = 'If the cell is meant as it stands, set data.layout = "literal".'


def load_tables(request: DataRequest, for_training: bool, earlier: Mapping[str, RowHashes]) -> dict[str, Table]:
    """Return the checked rows under the keys "data.train" and "data.eval", where the run has them.

    Held-out rows are left out if this run trains on them, or one of the `earlier` runs that made its model did.
    """
    data, train, held_out = request.data, None, None
    training_episodes, held_out_episodes = request.episodes
    if training_episodes:
        train = _empty_rows("training", training_episodes)
    elif for_training or data.eval is None:
        train = load_source(request, "train")
        if data.hold_out and isinstance(train, SeededTable):
            held_out = _generated(request, "train", is_held_out=True)
        elif data.hold_out:
            train, held_out = train.split(data.hold_out)
    if data.eval is not None:
        held_out = load_source(request, "eval")
    elif held_out_episodes:
        held_out = _empty_rows("evaluation", held_out_episodes)

    train = _checked(train, request, data.train_rows) if train and for_training else None
    held_out = held_out and _checked(held_out, request, data.eval_rows)
    if held_out and not (held_out := without_trained_rows(held_out, train, earlier, request)) and not for_training:
        raise InputError("there are no held-out rows that the model was not trained on, so there is nothing to score")
    return {key: table for key, table in (("data.train", train), ("data.eval", held_out)) if table}


def load_source(request: DataRequest, key: Literal["train", "eval"]) -> Table:
    """Return all the rows of `data.train` or `data.eval`, with their columns spelt as the recipe spells them."""
    data = request.data
    source, split = (data.train, data.train_split) if key == "train" else (data.eval, data.eval_split)
    if is_generated(source):
        source = _generated(request, key, is_held_out=key == "eval")
    return _without_needless_renames(load_table(source, split, data, _wanted_columns(request)), request)


def _generated(request: DataRequest, key: Literal["train", "eval"], is_held_out: bool) -> Table:
    table = generated_table(request.data, request.seed, key, is_held_out)
    return _without_needless_renames(replace(table, wanted=tuple(_wanted_columns(request))), request)


def _empty_rows(name: str, count: int) -> Table:
    """Return a table of empty rows, for an environment that makes its tasks from seeds alone."""
    return Table(name, [{}] * count, unit="episode", kept=range(count))


def _wanted_columns(request: DataRequest) -> list[str]:
    """Return the columns that the recipe names or falls back on, by which a file's header is recognised."""
    data = request.data
    names = [*template_fields(data), data.balance, request.images.column, request.images.boxes]
    names += [*["prompt"] * (not data.prompt and not request.has_environment), *request.reward_columns]
    if request.kind == "rankings":
        names += [*PAIR, RANKED]
    elif request.kind == "labels":
        names += ["label", None if data.completion else "completion"]
    elif request.kind == "answers" and not data.completion:
        names += ["completion"] if data.prompt else ["completion", "messages", data.text_column]
    return list(dict.fromkeys(filter(None, names)))


def _without_needless_renames(table: Table, request: DataRequest) -> Table:
    """Keep a column such as "Completion" from replacing a text or a chat that SFT's rows have under its exact name."""
    data = request.data
    if request.kind != "answers" or "messages" not in table.wanted or data.prompt or data.completion:
        return table
    own = replace(table, wanted=())[0]
    if "completion" in own or not {"messages", data.text_column} & own.keys():
        return table
    return replace(
        table, wanted=tuple(name for name in table.wanted if name not in ("prompt", "completion", "messages"))
    )


def _checked(table: Table, request: DataRequest, count: int | None) -> Table:
    """Pick `count` of the rows that the method can learn from, and check their cells."""
    if request.has_environment and not table.columns:
        return table
    Layout(table, request.data, request.kind).require_columns(needs_prompt=not request.has_environment)
    table = without_bad_answers(table, request).sample(count, request.data.balance)
    if request.kind == "prompts" and "completion" in request.reward_columns:  # the gold is a chat's last answer
        table = with_chats_split(table, request.data)
    table = _without_error_cells(table, request, check_cells(table, request))
    check_unread_columns(table, request)
    return table


def without_trained_rows(
    held_out: Table, train: Table | None, earlier: Mapping[str, RowHashes], request: DataRequest
) -> Table:
    """Leave out the held-out rows that are among the training rows of this run or an earlier one, and say so."""
    has_own = train is not None and not isinstance(train, EndlessTable)  # whose seeds are never held out
    if not (earlier or has_own) or not (hashes := hash_rows(held_out, request)):
        return held_out
    own = hash_rows(train, request) if train and has_own else None
    is_new = np.ones(len(held_out), bool)
    for run, trained in [*([("this run", own)] if own else []), *earlier.items()]:
        if not (found := hashes.found_in(trained, by_answers=not request.has_rewards) & is_new).any():
            continue
        is_new &= ~found
        result = (
            "Their scores flatter the model."
            if request.data.eval_trained_rows
            else f"They are left out of the held-out scores, which {is_new.sum():,} rows are left for."
            if is_new.any()
            else "That leaves none, so there is no held-out score. Set some rows apart with data.hold_out, or "
            "score the training rows with data.eval_trained_rows = true."
        )
        log.warning(
            f"{found.sum():,} of the {len(held_out):,} held-out rows are among the training rows of {run}, such as "
            f"{held_out.place(int(found.argmax()))}. {result}"
        )
    if is_new.all() or request.data.eval_trained_rows:
        return held_out
    return replace(held_out, kept=array("q", compress(held_out.kept, is_new)))


def check_cells(table: Table, request: DataRequest) -> list[int]:
    """Refuse garbled text, warn of empty template fields, and return the rows that hold a spreadsheet's error."""
    data, columns = request.data, [name for name in _wanted_columns(request) if name in table.columns]
    fields, with_errors = template_fields(data), []
    found: dict[tuple[str, str], tuple[int, int]] = {}  # the first row and the count
    for index, row in enumerate(table):
        for column in columns:
            cell = row.get(column)
            if (fault := _garbling(cell, data.encoding)) and data.is_strict:
                raise InputError(f"{table.place(index)}: {column!r} {fault}. {LITERAL}")
            if isinstance(cell, str) and cell in SPREADSHEET_ERRORS:
                fault = "holds a spreadsheet's error in place of a value"
                with_errors.append(index)
            elif column in fields and isinstance(cell, str) and not cell.strip():
                fault = "is empty, which leaves a gap in the template"
            if fault:
                first, count = found.get((column, fault), (index, 0))
                found[column, fault] = first, count + 1
    for (column, fault), (first, count) in found.items():
        log.warning(f"{table.place(first)}: {column!r} {fault}. Rows like this: {count} of {len(table)}.")
    return with_errors


def _without_error_cells(table: Table, request: DataRequest, with_errors: list[int]) -> Table:
    if not with_errors or not request.data.is_strict:
        return table
    if not len(kept := np.delete(table.kept, with_errors)) or isinstance(table, EndlessTable):
        raise InputError(f"{table.place(with_errors[0])}: a spreadsheet's error cannot be trained on. {LITERAL}")
    log.warning(f"{table.name}: the rows with a spreadsheet's error are neither trained on nor scored.")
    return replace(table, kept=array("q", kept))


def _garbling(cell: Any, encoding: str | None) -> str | None:
    for text in _texts(cell):
        if encoding and not encoding.casefold().startswith("utf") and MISREAD_UTF8.search(text):
            return f"looks like UTF-8 that was read as {encoding}. data.encoding applies to all of a recipe's files"
        if SWALLOWED_BACKSLASH.search(text):
            return r"holds a backspace or a form feed. In JSON, \boxed and \frac must be written \\boxed and \\frac"
    return None


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
