"""Find the parts of a chat that do not reach the model.

A unique marker word is added to each part, and the chat is rendered again to see which markers survive. Looking for the
part's own text would not do: a template may escape it, and a short text is found anywhere.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from grouptune.core.episodes import THINK_TAGS, Chat
from grouptune.core.errors import InputError
from grouptune.data.chat.codec import Codec, TemplateInputs
from grouptune.data.chat.messages import REASONING_FIELDS, ROLES, reasoning_of
from grouptune.data.chat.template_marks import reasoning_switch
from grouptune.data.settings import DataSettings
from grouptune.data.sources.table import Table


@dataclass(frozen=True)
class Rendering:
    """The text that a model gets for a chat."""

    text: str
    trained: Mapping[int, str] = field(default_factory=dict)  # message index -> the text that it is trained in


class ChatPart(NamedTuple):
    """A part of a row, such as its reasoning or its tools, that may not reach the model."""

    description: str
    name: str | None = None  # for `data.ignore`. None if the row loses nothing that it was meant to teach
    advice: str = ""


Render = Callable[[Chat, TemplateInputs], Rendering]

FIRST_WORD = re.compile(r"(?:\s*<[^<>]*>)*\s*[^\s<]*")  # a template may look at the tags that a text starts with
BOOKKEEPING = ("role", "content", "tool_calls", "tool_call_id", "id", "weight", *REASONING_FIELDS)
# A message's other fields, such as a time or a language, are taken for the user's own metadata.
MEANINGFUL_FIELDS = ("name", "text", "value", "context", "documents", "attachments", "refusal", "train_detail")
MEDIA_FIELDS = ("image", "images", "audio", "audios", "video", "videos")
NO_TOOLS = 'the chat template leaves out tools or their calls; set model.chat_template, to "with-tools" to add them'
REASONING = ChatPart("an assistant's reasoning", "reasoning")
EARLIER_REASONING = ChatPart(
    "the reasoning of an earlier turn, which the chat template also drops when the model is used"
)
TOOLS = ChatPart("the tools' schemas", "tools", "The chat template does not show them.")
CALL = ChatPart("a tool call")
REMEMBERED_SHAPES = 4096


class LeftOut:
    """Refuses rows that would lose a part on the way to the model, or counts them where the settings allow it."""

    def __init__(self, table: Table, codec: Codec, settings: DataSettings) -> None:
        self._table, self._codec, self._settings = table, codec, settings
        self._rows: dict[ChatPart, bytearray] = defaultdict(lambda: bytearray(len(table)))  # a flag for each row
        self._by_shape: dict[tuple[Any, ...], list[ChatPart]] = {}

    def check(self, index: int, chat: Chat, inputs: TemplateInputs, render: Render, use: Any = None) -> None:
        """Render the chat of the row `index`, and refuse or count the row for each part that is left out."""
        for part in self.missing(chat, inputs, render, use):
            # A template that writes calls and shows no schemas expects those in the system message.
            if part == CALL or (part == TOOLS and not self._codec.template.writes_calls):
                raise InputError(NO_TOOLS)
            if part.name and part == _text_of(part.name) and part.name not in (*ROLES[:3], "developer"):
                raise InputError(f"the chat template leaves out a message of the role {part.name!r}")
            self.note(index, part._replace(advice=self._advice_on_reasoning) if part == REASONING else part)

    def missing(self, chat: Chat, inputs: TemplateInputs, render: Render, use: Any = None) -> list[ChatPart]:
        """Return the parts that `render` leaves out. `use` is a cache key for the way in which it renders."""
        marker = _Marker(self._codec)
        tools = [marker.function(tool, TOOLS) for tool in inputs.tools]
        marked = [marker.message(message) for message in chat]
        shape = (use, *marker.parts, *(message["role"] for message in chat), repr(inputs.kwargs))
        if (known := self._by_shape.get(shape)) is not None:
            return known
        found, missing = render(marked, replace(inputs, tools=tools)), []
        for number, (place, part) in enumerate(marker.parts):
            if _word(number) in found.trained.get(place, found.text):
                continue
            if place > max(found.trained, default=place):  # no trained token comes after it
                part = part._replace(name=None, advice="")
            missing.append(EARLIER_REASONING if part == REASONING and place not in found.trained else part)
        if len(self._by_shape) < REMEMBERED_SHAPES:
            self._by_shape[shape] = missing
        return missing

    def is_refused(self, part: ChatPart) -> bool:
        """Return True if the settings do not allow a row to lose this part."""
        return bool(part.name) and self._settings.is_strict and part.name not in self._settings.ignore

    def note(self, index: int, part: ChatPart) -> None:
        """Count a part that the row `index` loses, or raise InputError if the settings do not allow that."""
        if self.is_refused(part):
            remedy = f"To go on without it, add {part.name!r} to data.ignore"
            raise InputError(f"the model would not get {part.description}. {part.advice}".strip() + f" {remedy}")
        if index < len(self._table):  # an endless table reports only its first rows
            self._rows[part][index] = 1

    def describe(self) -> list[str]:
        """Return a sentence for each kind of part that the rows read so far have lost."""
        table = self._table
        return sorted(
            f"Left out of {rows.count(1):,} of {len(table):,} rows, the first at {table.place(rows.index(1))}: "
            f"{part.description}. {part.advice}".strip()
            for part, rows in self._rows.items()
        )

    @cached_property
    def _advice_on_reasoning(self) -> str:
        if not (marks := self._codec.reasoning_marks):
            return "The chat template has no place for it, so write it into the answer's text."
        advice = ["The chat template drops it."]
        if self._settings.train_on == "all" or not self._settings.is_strict:
            advice.append('SFT trains that of earlier turns with data.train_on = "assistant".')
        if switch := reasoning_switch(self._codec.template, marks):
            advice.append(f"There is no room for any unless {switch} is true in chat_template_kwargs.")
        return " ".join(advice)


class _Marker:
    """Copies messages with a numbered word added to each part, which shows whether the part survives rendering."""

    def __init__(self, codec: Codec) -> None:
        self._codec, self._place = codec, -1
        self.parts: list[tuple[int, ChatPart]] = []  # for each marker word, its message's index and its part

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
                name = key if key in (*MEANINGFUL_FIELDS, *MEDIA_FIELDS) else None
                part = ChatPart(f"the field {key!r} of a message of the role {role!r}", name)
                if isinstance(value, str):
                    marked[key] = self._text(value, part)
                if not self._codec.template.mentions(key):
                    self._new_word(part)  # never written, so the field counts as missing
        return marked

    def function(self, item: dict[str, Any], part: ChatPart) -> dict[str, Any]:
        """Copy a tool's schema or a call, with a word added to its name and another to a call's arguments."""
        if "function" in item:
            return {**item, "function": self.function(item["function"], part)}
        marked = {**item, "name": f"{item.get('name', '')}{self._new_word(part)}"}
        if isinstance(arguments := item.get("arguments"), dict) and arguments:
            marked["arguments"] = {**arguments, self._new_word(part): "?"}
        return marked

    def _answer(self, content: str) -> str:
        """Add a marker word to each piece of an answer between reasoning tags, since a template may drop any piece."""
        marks = self._codec.reasoning_marks or THINK_TAGS
        start, end = marks.start.strip(), marks.end.strip()
        pieces = re.split(f"({re.escape(start)}|{re.escape(end)})", self._codec.escape(content))
        for place in range(0, len(pieces), 2):
            is_reasoning = end in pieces[place:]
            pieces[place] = self._text(pieces[place], REASONING if is_reasoning else _text_of("assistant"))
        return "".join(pieces)

    def _text(self, text: str, part: ChatPart) -> str:
        return FIRST_WORD.sub(lambda first: first[0] + self._new_word(part), text, count=1) if text.strip() else text

    def _new_word(self, part: ChatPart) -> str:
        self.parts.append((self._place, part))
        return _word(len(self.parts) - 1)


def _word(number: int) -> str:
    return f"qzx{number}xzq"


def _text_of(role: str) -> ChatPart:
    return ChatPart(f"the text of a message of the role {role!r}", role, "The chat template drops it.")
