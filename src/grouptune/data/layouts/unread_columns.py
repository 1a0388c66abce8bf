"""Find columns that were meant for the model, but that the row's layout does not read."""

import logging
import re
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any

from grouptune.core.episodes import label_text
from grouptune.core.errors import InputError
from grouptune.data.chat.dropped_fields import MEDIA_FIELDS
from grouptune.data.chat.messages import REASONING_FIELDS, parse_written, role_of
from grouptune.data.layouts import columns as names
from grouptune.data.layouts.layout import VERDICTS, Example, Layout, is_blank, shared_start
from grouptune.data.layouts.template import template_fields
from grouptune.data.settings import DataRequest
from grouptune.data.sources.column_names import folded
from grouptune.data.sources.generated import EndlessTable
from grouptune.data.sources.table import Table

log = logging.getLogger(__name__)

MATERIAL = ("contexts", "passage", "passages", "document", "documents", "article", "schema")
OPTIONS = ("choices", "options", "option a", "choice a")
PROMPT_PARTS = ("prompt", "text", *names.QUESTIONS, *names.INSTRUCTION_INPUTS, *MATERIAL, *OPTIONS)
ANSWER_PARTS = ("completion", *REASONING_FIELDS, "rationale", "cot", "complex cot", "tool calls")
NEUTRAL = {"weight": "1", "weights": "1", "sample weight": "1", "loss weight": "1", "margin": "0"}  # no-op values
MEDIA = tuple(name for name in MEDIA_FIELDS if name not in names.IMAGE_COLUMNS)
METADATA = re.compile(
    r"\b(?:u?u?id|idx|index|source|origin|data ?set|subset|split|category|topic|tags?|model|author|annotator|"
    r"licen[cs]e|url|date|time|timestamp|language|notes?|comments?|meta|metadata)\b"
)
PROSE = re.compile(r"\w\s+\w|[^\x00-\u2dff]{3}")  # several words, also in a script without spaces
REFERENCE = re.compile(r"https?://\S+|\S+\.[a-z]{2,4}|\d+")  # says where a text is from, and is not the text


def check_unread_columns(table: Table, request: DataRequest) -> None:
    """Refuse rows in which a column such as `context` or `weight` holds something that the model would not get.

    A column is fine if the example already has its text, or if the recipe names it. Where a script or the user's own
    code may read it, this only warns.
    """
    if request.data.layout == "literal" or request.has_environment:
        return
    layout = Layout(table, request.data, request.kind)
    suspects = _suspects(table, request, layout)
    for index in table.indices("checking the columns") if suspects else ():
        row, example = table[index], layout.example_at(index)
        for column, is_known in list(suspects.items()):
            if column in example.columns or not _is_lost(folded(column), row.get(column), example, is_known):
                continue
            fault = f"{table.place(index)}: the column {column!r} does not reach the model"
            if request.data.is_strict and not request.has_own_code:
                use = f"Use it as {{{column}}} in data.prompt or data.completion, or"
                use = "It is not supported:" if folded(column) in (*NEUTRAL, *MEDIA) else use
                raise InputError(f"{fault}. {use} add {column!r} to data.ignore to go on without it.")
            log.warning(f"{fault}.")
            del suspects[column]


def _named_columns(request: DataRequest) -> set[str | None]:
    data = request.data
    return {*data.ignore, *template_fields(data), *request.reward_columns, data.balance, request.images.boxes}


def _suspects(table: Table, request: DataRequest, layout: Layout) -> dict[str, bool]:
    """Map each column that may be meant for the model to whether its name is a known one, such as `context`."""
    data, kind, first = request.data, request.kind, layout.example_at(0)
    known = [*MEDIA] if first.prompt is not None else []
    known += [name for name in NEUTRAL if name != "margin" and kind != "prompts"]
    known += ["margin"] * (kind == "rankings" and not request.has_score_head)
    if not any(role == "system" for role, _ in layout.templates):
        known += [*names.SYSTEM, "history"]
    if not data.prompt:
        known += [*PROMPT_PARTS, *names.CHATS]
        known += ["A", "B"] if {"A", "B"} <= {*table.columns} else []  # the options of a multiple-choice question
    elif "instruction" in map(folded, template_fields(data)):  # else the template says what the prompt is made of
        known += ["input"]
    if kind in ("answers", "labels") and not data.completion:
        known += [*ANSWER_PARTS, *names.COMPLETIONS * (not first.answers or first.prompt is None)]
    named = _named_columns(request) | {*names.image_columns(table.columns, request.images), *first.answers}
    is_known = {name: folded(name) in map(folded, known) for name in map(str, table.columns) if name not in named}
    lacks_prompt = kind == "rankings" and first.prompt is None  # which may then be under any name
    own = [name for name in is_known if is_known[name] or (lacks_prompt and not METADATA.search(folded(name)))]
    is_prompt_alone = len(own) == 1 and own[0] in first.columns & {"prompt", *names.CHATS, *names.QUESTIONS}
    return {} if is_prompt_alone or first.tokenized else {name: is_known[name] for name in own}


def _is_lost(name: str, cell: Any, example: Example, is_known: bool) -> bool:
    """Return True if a cell of an unread column holds content that is missing from the example."""
    if is_blank(cell):
        return False
    if name in MEDIA:
        return True
    if name in NEUTRAL:
        number = label_text(cell).removesuffix(".0")  # "12 kg" is the weight of something else
        return number != NEUTRAL[name] and not re.fullmatch(r"[\d.]+ ?[a-z]+", number)
    if isinstance(cell := parse_written(cell), list) and name in names.CHATS and not example.answers:
        cell = [*takewhile(lambda message: role_of(message) != "assistant", cell)]  # a prompt ends there
    own, shown = [*_texts(cell)], [*_texts([example.prompt, *example.answers.values()])]
    if not is_known:  # a remark is far shorter than the prompt that whole texts start with
        start = shared_start([str(answer) for answer in example.answers.values()])
        own = [text for text in own if PROSE.search(text) and ("?" in text or 2 * len(text) > start)]
    copied = shown if name == "text" else [*_texts(example.prompt)] if name == "prompt" else []
    if any(copied) and all(text in " ".join(own) for text in copied):  # the same row, as its author rendered it
        return False
    everything = " ".join(shown)
    return any(text not in everything and not (name in MATERIAL and REFERENCE.fullmatch(text)) for text in own)


def _texts(value: Any) -> Iterator[str]:
    """Yield each paragraph in a cell, in lower case and with single spaces, skipping the roles of messages."""
    if isinstance(value, str):
        yield from (" ".join(paragraph.split()) for paragraph in value.casefold().split("\n\n"))
    elif isinstance(value, Mapping):
        keys = ("content", "value", "parts", *REASONING_FIELDS) if role_of(value) else value.keys() - {"type"}
        yield from (text for key in keys for text in _texts(value.get(key)))
    elif isinstance(value, list):
        yield from (text for item in value for text in _texts(str(item) if isinstance(item, int | float) else item))


def without_bad_answers(table: Table, request: DataRequest) -> Table:
    """Leave out the rows whose `label` says that their answer is bad, for a method that imitates every answer."""
    data, column = request.data, next((name for name in table.columns if label_text(name) in names.LABELS), None)
    if request.kind != "answers" or data.layout == "literal" or column is None or column in _named_columns(request):
        return table
    if (layout := Layout(table, data, request.kind)).example_at(0).prompt is None:  # a plain text's label is its class
        return table
    labels = [label_text(row.get(column)) for row in table]
    bad = [index for index, label in enumerate(labels) if not VERDICTS.get(label, True)]
    if not bad or any(label not in VERDICTS or (data.completion and label.isdigit()) for label in {*labels} - {""}):
        return table
    if all([*_texts([*layout.example_at(row).answers.values()])] == [labels[row]] for row in bad):  # it is the answer
        return table
    place, other = table.place(bad[0]), f"If {column!r} means something else, add it to data.ignore."
    if len(bad) == len(table) or labels[bad[0]] != "false" or data.completion or isinstance(table, EndlessTable):
        raise InputError(
            f"{place}: {column!r} is {table[bad[0]][column]!r}, so SFT may be about to teach a bad answer. Remove such "
            f'rows, or learn from both kinds with method = "kto" (KTOTrainer). {other}'
        )
    log.warning(
        f"{len(bad):,} of {len(table):,} rows are left out because their {column!r} is false, the first at {place}. "
        f'To learn from bad answers too, use method = "kto" (KTOTrainer). {other}'
    )
    return table.without(bad)
