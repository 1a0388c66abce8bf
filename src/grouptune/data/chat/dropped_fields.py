"""Find the parts of a chat that do not reach the model.

Each part gets a word of its own, and the chat is rendered again. Looking for the part's own text would not do: a
template may quote it, and a short one is found anywhere.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from grouptune.core.episodes import THINK_TAGS, Chat
from grouptune.core.errors import InputError
from grouptune.data.chat.codec import Codec, TemplateInputs
from grouptune.data.chat.messages import REASONING_FIELDS, reasoning_of
from grouptune.data.chat.reasoning import reasoning_switch
from grouptune.data.sources.table import Table


@dataclass(frozen=True)
class Rendering:
    text: str  # all that the model gets of a chat
    trained: Mapping[int, str] = field(default_factory=dict)  # for each message that is trained apart, its own text


Render = Callable[[Chat, TemplateInputs], Rendering]

FIRST_WORD = re.compile(r"(?:\s*<[^<>]*>)*\s*[^\s<]*")  # a template may look at the tags that a text starts with
BOOKKEEPING = ("role", "content", "tool_calls", "tool_call_id", "id", *REASONING_FIELDS)
REASONING, TOOLS, CALL = "an assistant's reasoning", "the tools' schemas", "a tool call"
NO_TOOLS = 'the chat template leaves out tools or their calls; set model.chat_template, to "with-tools" to add them'
REMEMBERED_SHAPES = 4096


class LeftOut:
    """Counts the rows of a table in which each kind of part does not reach the model."""

    def __init__(self, table: Table, codec: Codec) -> None:
        self._table, self._codec = table, codec
        self._rows: dict[tuple[str, str], bytearray] = {}  # for each fate and kind of part, a flag for each row
        self._by_shape: dict[tuple[Any, ...], set[str]] = {}

    def check(self, index: int, chat: Chat, inputs: TemplateInputs, render: Render, use: Any = None) -> None:
        """Note what `render` leaves out of the row `index`, and refuse it if that is a tool call or its result.

        `use` tells apart the functions `render` that treat one chat differently.
        """
        marker = _Marker(self._codec)
        tools = [marker.function(tool, TOOLS) for tool in inputs.tools]
        marked = [marker.message(message) for message in chat]
        shape = (use, *marker.parts, *(message["role"] for message in chat), repr(inputs.kwargs))
        if (missing := self._by_shape.get(shape)) is None:
            found = render(marked, replace(inputs, tools=tools))
            missing = {
                part
                for number, (place, part) in enumerate(marker.parts)
                if _word(number) not in found.trained.get(place, found.text)
            }
            if len(self._by_shape) < REMEMBERED_SHAPES:
                self._by_shape[shape] = missing
        # A template that writes calls and shows no schemas expects those in the system message.
        if CALL in missing or (TOOLS in missing and not self._codec.template.writes_calls):
            raise InputError(NO_TOOLS)
        for number, message in enumerate(chat):
            is_usual = message["role"] in ("system", "developer", "user", "assistant")
            is_answered = any(later["role"] == "assistant" for later in chat[number:])
            if not is_usual and is_answered and _text_of(message["role"]) in missing:
                raise InputError(f"the chat template leaves out a message of the role {message['role']!r}")
        for part in missing:
            self.note(index, part)

    def note(self, index: int, part: str, fate: str = "Left out of") -> None:
        if index >= len(self._table):  # of rows without end, only those that are read at the start are reported
            return
        if (fate, part) not in self._rows:
            self._rows[fate, part] = bytearray(len(self._table))
        self._rows[fate, part][index] = 1

    def describe(self) -> list[str]:
        """A sentence for each kind of part that was noted in the rows read so far."""
        table = self._table
        return [
            f"{fate} {rows.count(1):,} of {len(table):,} rows, the first at {table.place(rows.index(1))}: {part}."
            + (self._advice() if part == REASONING else "")
            for (fate, part), rows in sorted(self._rows.items())
        ]

    def _advice(self) -> str:
        if not (marks := self._codec.reasoning_marks):
            return " The chat template has no place for it."
        switch = reasoning_switch(self._codec.template, marks)
        return ' Templates drop that of earlier turns, which SFT trains with data.train_on = "assistant".' + (
            f" This one has no room for any unless {switch} is true in chat_template_kwargs." if switch else ""
        )


class _Marker:
    """Makes copies of messages with a numbered word in each part."""

    def __init__(self, codec: Codec) -> None:
        self._codec, self._place = codec, -1
        self.parts: list[tuple[int, str]] = []  # the place of each word's message, and what it stands for

    def message(self, message: dict[str, Any]) -> dict[str, Any]:
        self._place += 1
        role, content = message["role"], message["content"]
        marked = dict(message)
        if isinstance(content, str):
            marked["content"] = self._answer(content) if role == "assistant" else self._text(content, _text_of(role))
        else:
            marked["content"] = [
                {**part, "text": self._text(part["text"], _text_of(role))} if "text" in part else part
                for part in content
            ]
        if reasoning := reasoning_of(message):
            marked |= dict.fromkeys(REASONING_FIELDS, self._text(reasoning, REASONING))
        if message.get("tool_calls"):
            marked["tool_calls"] = [self.function(call, CALL) for call in message["tool_calls"]]
        for key, value in message.items():
            if key not in BOOKKEEPING and (role, key) != ("tool", "name") and value not in ("", []):
                part = f"the field {key!r} of a message of the role {role!r}"
                if isinstance(value, str):
                    marked[key] = self._text(value, part)
                if not self._codec.template.mentions(key):
                    self._new_word(part)  # which is written nowhere
        return marked

    def function(self, item: dict[str, Any], part: str) -> dict[str, Any]:
        """A tool's schema or a call, with a word in its name and another among a call's arguments."""
        if "function" in item:
            return {**item, "function": self.function(item["function"], part)}
        marked = {**item, "name": f"{item.get('name', '')}{self._new_word(part)}"}
        if isinstance(arguments := item.get("arguments"), dict) and arguments:
            marked["arguments"] = {**arguments, self._new_word(part): "?"}
        return marked

    def _answer(self, content: str) -> str:
        """Templates cut an assistant's text at the marks of reasoning, so each piece between those gets a word."""
        marks = self._codec.reasoning_marks or THINK_TAGS
        start, end = marks.start.strip(), marks.end.strip()
        pieces = re.split(f"({re.escape(start)}|{re.escape(end)})", self._codec.escape(content))
        for place in range(0, len(pieces), 2):
            is_reasoning = end in pieces[place:]
            pieces[place] = self._text(pieces[place], REASONING if is_reasoning else _text_of("assistant"))
        return "".join(pieces)

    def _text(self, text: str, part: str) -> str:
        return FIRST_WORD.sub(lambda first: first[0] + self._new_word(part), text, count=1) if text.strip() else text

    def _new_word(self, part: str) -> str:
        self.parts.append((self._place, part))
        return _word(len(self.parts) - 1)


def _word(number: int) -> str:
    return f"qzx{number}xzq"


def _text_of(role: str) -> str:
    return f"the text of a message of the role {role!r}"
