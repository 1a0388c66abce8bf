"""Load a run's training and held-out rows, and check them in the columns that the run uses."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from grouptune.core.errors import InputError
from grouptune.core.fields import is_generated
from grouptune.core.tables import texts_in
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
ERROR_CELL = "holds a spreadsheet's error in place of a value"
LITERAL = 'If the cell is meant as it stands, set data.layout = "literal".'


def load_tables(request: DataRequest, for_training: bool, earlier: Mapping[str, RowHashes]) -> dict[str, Table]:
    """Return the checked rows under the keys "data.train" and "data.eval", where the run has them.

    A held-out row is dropped if this run trains on it, or if one of the `earlier` runs that made its model did.
    """
    data, train, held_out = request.data, None, None
    training_episodes, held_out_episodes = request.episodes
    if training_episodes:  # the environment makes its tasks from seeds alone, so the rows are empty
        train = Table("training", [{}] * training_episodes, unit="episode", kept=range(training_episodes))
    elif for_training or data.eval is None:
        train = load_source(request, "train")
        if data.hold_out and isinstance(train, SeededTable):
            held_out = load_source(request, "train", is_held_out=True)
        elif data.hold_out:
            train, held_out = train.split(data.hold_out)
    if data.eval is not None:
        held_out = load_source(request, "eval")
    elif held_out_episodes:
        held_out = Table("evaluation", [{}] * held_out_episodes, unit="episode", kept=range(held_out_episodes))

    train = _checked(train, request, data.train_rows) if train and for_training else None
    held_out = held_out and _checked(held_out, request, data.eval_rows)
    held_out = held_out and without_trained_rows(held_out, train, earlier, request)
    return {key: table for key, table in (("data.train", train), ("data.eval", held_out)) if table}


def load_source(request: DataRequest, key: Literal["train", "eval"], is_held_out: bool = False) -> Table:
    """Return all the rows of `data.train` or `data.eval`, with their columns spelt as the recipe spells them."""
    data, wanted = request.data, _wanted_columns(request)
    source, split = (data.train, data.train_split) if key == "train" else (data.eval, data.eval_split)
    if is_generated(source):
        source = replace(generated_table(data, request.seed, key, is_held_out or key == "eval"), wanted=(*wanted,))
    table = load_table(source, split, data, wanted)
    if request.kind == "answers" and "messages" in table.wanted and not data.prompt and not data.completion:
        # A column such as "Completion" must not replace a text or a chat that the rows have under its exact name.
        own = replace(table, wanted=())[0]
        if "completion" not in own and {"messages", data.text_column} & own.keys():
            return replace(table, wanted=tuple(n for n in wanted if n not in ("prompt", "completion", "messages")))
    return table


def _wanted_columns(request: DataRequest) -> list[str]:
    """Return the columns that the run will read, by which a file's header is recognised."""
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


def _checked(table: Table, request: DataRequest, count: int | None) -> Table:
    """Pick `count` of the rows that the method can learn from, and check their cells."""
    if request.has_environment and not table.columns:
        return table
    Layout(table, request.data, request.kind).require_columns(needs_prompt=not request.has_environment)
    table = without_bad_answers(table, request).sample(count, request.data.balance)
    if request.kind == "prompts" and "completion" in request.reward_columns:  # the gold is a chat's last answer
        table = with_chats_split(table, request.data)
    if (with_errors := check_cells(table, request)) and request.data.is_strict:
        if len(with_errors) == len(table) or isinstance(table, EndlessTable):
            raise InputError(f"{table.place(with_errors[0])}: a spreadsheet's error cannot be trained on. {LITERAL}")
        log.warning(f"{table.name}: the rows with a spreadsheet's error are neither trained on nor scored.")
        table = table.without(with_errors)
    check_unread_columns(table, request)
    return table


def without_trained_rows(
    held_out: Table, train: Table | None, earlier: Mapping[str, RowHashes], request: DataRequest
) -> Table:
    """Leave out the held-out rows that are among the training rows of this run or an earlier one, and say so."""
    # Generated held-out rows are a fair sample of their task, repeats included, and their seeds are never trained on.
    if isinstance(train, EndlessTable) and isinstance(held_out, SeededTable):
        train = None
    if not (earlier or train) or not (hashes := hash_rows(held_out, request)):
        return held_out
    own = hash_rows(train, request) if train else None
    is_new = np.ones(len(held_out), bool)
    for run, trained in [*([("this run", own)] if own else []), *earlier.items()]:
        if not (found := hashes.found_in(trained, by_answers=not request.has_rewards) & is_new).any():
            continue
        if run == "this run" and isinstance(train, EndlessTable) and not request.data.eval_trained_rows:
            raise InputError(
                f"{held_out.place(int(found.argmax()))} is among the first rows of {train.name}, so later ones may be "
                "held-out rows too. Take a fixed number with data.train_rows, or set data.eval_trained_rows = true."
            )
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
    return held_out if request.data.eval_trained_rows else held_out.without(np.flatnonzero(~is_new).tolist())


def check_cells(table: Table, request: DataRequest) -> list[int]:
    """Refuse garbled text, warn of empty template fields, and return the rows that hold a spreadsheet's error."""
    data, layout = request.data, Layout(table, request.data, request.kind)
    used = [*_wanted_columns(request), *layout.question_columns, *layout.answer_columns]
    columns, fields = [name for name in table.columns if name in used], template_fields(data)
    found: dict[tuple[str, str], list[int]] = defaultdict(list)
    for index, row in enumerate(table):
        for column in columns:
            if (fault := _garbling(cell := row.get(column), data.encoding)) and data.is_strict:
                raise InputError(f"{table.place(index)}: {column!r} {fault}. {LITERAL}")
            if isinstance(cell, str) and cell in SPREADSHEET_ERRORS:
                fault = ERROR_CELL
            elif column in fields and isinstance(cell, str) and not cell.strip():
                fault = "is empty, which leaves a gap in the template"
            if fault:
                found[column, fault].append(index)
    for (column, fault), rows in found.items():
        log.warning(f"{table.place(rows[0])}: {column!r} {fault}. Rows like this: {len(rows)} of {len(table)}.")
    return sorted({row for (_, fault), rows in found.items() if fault == ERROR_CELL for row in rows})


def _garbling(cell: Any, encoding: str | None) -> str | None:
    for _, text in texts_in(cell):
        if encoding and not encoding.casefold().startswith("utf") and MISREAD_UTF8.search(text):
            return f"looks like UTF-8 that was read as {encoding}. data.encoding applies to all of a recipe's files"
        if SWALLOWED_BACKSLASH.search(text):
            return r"holds a backspace or a form feed. In JSON, \boxed and \frac must be written \\boxed and \\frac"
    return None
