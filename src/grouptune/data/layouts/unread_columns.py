"""Find columns that were meant for the model, but that the row's layout does not read."""

import logging
import re
from array import array
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from grouptune.core.episodes import Row, label_text
from grouptune.core.errors import InputError
from grouptune.data.chat.dropped_fields import MEDIA_FIELDS
from grouptune.data.chat.messages import REASONING_FIELDS, parse_written_chat
from grouptune.data.layouts import columns as names
from grouptune.data.layouts.layout import VERDICTS, Example, Layout, is_blank
from grouptune.data.layouts.template import template_fields
from grouptune.data.settings import DataRequest
from grouptune.data.sources.column_names import folded
from grouptune.data.sources.generated import EndlessTable
from grouptune.data.sources.table import Table

log = logging.getLogger(__name__)

MATERIAL = ("history", "contexts", "passage", "passages", "document", "documents", "article", "choices", "options")
PROMPT_PARTS = ("prompt", "text", *names.QUESTIONS, *names.INSTRUCTION_INPUTS, *names.SYSTEM, *MATERIAL)
ANSWER_PARTS = ("completion", *REASONING_FIELDS, "rationale", "cot", "complex_cot", "tool_calls")
WEIGHTS = ("weight", "weights", "sample_weight", "loss_weight")
MEDIA = tuple(name for name in MEDIA_FIELDS if name not in names.IMAGE_COLUMNS)
METADATA = re.compile(
    r"\b(?:u?u?id|idx|index|source|origin|data ?set|subset|split|category|topic|tags?|model|author|annotator|"
    r"licen[cs]e|url|date|time|timestamp|language|notes?|comments?|meta|metadata)\b"
)
PROSE = re.compile(r"\w\s+\w|[^\x00-\u2dff]{3}")  # several words, also in a script without spaces


def check_unread_columns(table: Table, request: DataRequest) -> None:
    """Refuse rows in which a column such as `context` or `weight` holds something that the model would not get.

    A column is fine if the example already has its text, or if the recipe names it. Where a script or the user's own
    code may read it, this only warns.
    """
    data = request.data
    if data.layout == "literal" or request.has_environment:
        return
    layout = Layout(table, data, request.kind)
    named = {*data.ignore, *template_fields(data), *request.reward_columns, data.balance, request.images.boxes}
    named |= {*names.image_columns(table.columns, request.images)}
    first = layout.example_at(0)
    columns = [column for column in table.columns if column not in named]
    lacks_prompt = request.kind == "rankings" and first.prompt is None
    suspects = _suspects(columns, request, first) + [
        column for column in columns if lacks_prompt and not METADATA.search(folded(str(column)))
    ]
    suspects = [column for column in dict.fromkeys(suspects) if column not in first.answers]
    is_prompt_alone = len(suspects) == 1 and suspects[0] in first.columns & {"prompt", *names.CHATS, *names.QUESTIONS}
    if not suspects or is_prompt_alone or first.tokenized:
        return
    for index in table.indices("checking the columns"):
        row, example = table[index], layout.example_at(index)
        for column in [column for column in suspects if column not in example.columns]:
            if not _is_lost(column, row, example, needs_prose=lacks_prompt):
                continue
            fault = f"{table.place(index)}: the column {column!r} does not reach the model"
            if not data.is_strict or request.has_own_code:
                log.warning(f"{fault}.")
                suspects.remove(column)
                continue
            is_text = folded(column) not in map(folded, (*WEIGHTS, *MEDIA, "margin"))
            use = f"Use it as {{{column}}} in data.prompt or data.completion, or" if is_text else "It is not supported:"
            raise InputError(f"{fault}. {use} add {column!r} to data.ignore to go on without it.")


def _suspects(columns: list[str], request: DataRequest, first: Example) -> list[str]:
    """Return the columns whose names say that they belong to the prompt, the answer or the loss."""
    data, kind = request.data, request.kind
    known = [*MEDIA, *WEIGHTS * (kind != "prompts"), *["margin"] * (kind == "rankings" and not request.has_score_head)]
    if not data.prompt:  # which says what the prompt is made of
        known += [*PROMPT_PARTS, *names.CHATS * (kind != "prompts")]
    if kind in ("answers", "labels") and not data.completion:
        known += [*ANSWER_PARTS, *names.COMPLETIONS * (not first.answers or first.prompt is None)]
    return [column for column in columns if folded(str(column)) in map(folded, known)]


def _is_lost(column: str, row: Row, example: Example, needs_prose: bool) -> bool:
    name, cell = folded(column), row.get(column)
    if is_blank(cell):
        return False
    if name in map(folded, (*WEIGHTS, "margin")):
        return label_text(cell) not in (("0", "0.0") if name == "margin" else ("1", "1.0"))
    with suppress(InputError):
        cell = parse_written_chat(cell, column)
    shown = [*_texts([example.prompt, *example.answers.values()])]
    own = [text for text in _texts(cell) if not needs_prose or PROSE.search(text) or name in PROMPT_PARTS]
    copied = shown if name == "text" else [*_texts(example.prompt)] if name == "prompt" else []
    if own and any(copied) and all(text in own[0] for text in copied):  # the same row, as its author rendered it
        return False
    everything = "\n".join(shown)
    return name in MEDIA or any(text not in everything for text in own)


def _texts(value: Any) -> Iterator[str]:
    """Yield each text in a cell, in lower case and with single spaces. The roles of messages are not texts."""
    if isinstance(value, str):
        yield " ".join(value.casefold().split())
    elif isinstance(value, Mapping):
        is_message = bool(value.keys() & {"role", "from"})
        keys = ("content", "value", *REASONING_FIELDS) if is_message else value.keys() - {"type"}
        yield from _texts([value.get(key) for key in keys])
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)


def without_bad_answers(table: Table, request: DataRequest) -> Table:
    """Leave out the rows whose `label` says that their answer is bad, for a method that imitates every answer."""
    data = request.data
    named = {*data.ignore, *template_fields(data), *request.reward_columns, data.balance}
    column = next((name for name in table.columns if folded(str(name)) in map(folded, names.LABELS)), None)
    if request.kind != "answers" or data.layout == "literal" or column is None or column in named:
        return table
    if Layout(table, data, request.kind).example_at(0).prompt is None:  # the label of a plain text is its class
        return table
    good, bad = array("q"), None
    for index in table.indices("reading the labels"):
        label = table[index].get(column)
        is_class = label_text(label) not in VERDICTS or (data.completion and label_text(label).isdigit())
        if is_class and not is_blank(label):
            return table
        if VERDICTS.get(label_text(label), True):
            good.append(table.kept[index])
        elif bad is None:
            bad = index, label
    if bad is None:
        return table
    other = f"If {column!r} means something else, add it to data.ignore."
    if not good or label_text(bad[1]) == "0" or data.completion or isinstance(table, EndlessTable):
        raise InputError(
            f"{table.place(bad[0])}: {column!r} is {bad[1]!r}, so SFT may be about to teach a bad answer. Remove such "
            f'rows, or learn from both kinds with method = "kto" (KTOTrainer). {other}'
        )
    log.warning(
        f"{len(table) - len(good):,} of {len(table):,} rows are left out because their {column!r} is false, the first "
        f'at {table.place(bad[0])}. To learn from bad answers too, use method = "kto" (KTOTrainer). {other}'
    )
    return replace(table, kept=good)
