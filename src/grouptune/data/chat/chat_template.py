"""Apply a tokenizer's chat template, and find out what it can show by trying stand-in messages."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from grouptune.core.episodes import Chat
from grouptune.core.errors import InputError, first_line
from grouptune.data.chat.messages import REASONING_FIELDS, as_parts, reasoning_of

# Stand-in messages. What a template writes around their texts shows how it frames a real message.
QUESTION, ANSWER, ARGUMENT, RESULT, TOOL_NAME = "qzxQuestion", "qzxAnswer", "qzxArgument", "qzxResult", "qzxTool"
ASKING = {"role": "user", "content": QUESTION}
ANSWERING = {"role": "assistant", "content": ANSWER}
SCHEMA = {"name": TOOL_NAME, "description": "", "parameters": {"type": "object", "properties": {}}}
CALL = {"type": "function", "id": "qzxCallId", "function": {"name": TOOL_NAME, "arguments": {"key": ARGUMENT}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RETURNING = {"role": "tool", "name": TOOL_NAME, "tool_call_id": CALL["id"], "content": RESULT}

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
PIECE = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)
RESERVED_KWARGS = ("chat_template", "tokenize", "add_generation_prompt", "continue_final_message", "conversation")


class ChatTemplate:
    """Renders chats with a tokenizer's template, after putting their messages into the form that it reads."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, kwargs: Mapping[str, Any]) -> None:
        self._tokenizer, self._kwargs = tokenizer, dict(kwargs)
        named = tokenizer.chat_template
        self.source: str = "\n".join(named.values()) if isinstance(named, dict) else named or ""
        self.needs_parts = False
        if self.source:
            exchange = self.attempt([ASKING, ANSWERING])
            # Some vision models' templates read only lists of parts, and silently drop plain text.
            self.needs_parts = not (QUESTION in exchange and ANSWER in exchange) and "image" in self.source
            try:
                self.apply([ASKING, ANSWERING])
            except InputError as error:
                raise InputError(f"even for a simple exchange, {error}") from None

    def mentions(self, name: str) -> bool:
        """Return True if a name occurs as a word in the template's source. If not, the template cannot read it."""
        return bool(re.search(rf"\b{re.escape(name)}\b", self.source))

    def names_role(self, role: str) -> bool:
        """Return True if the template's source has this role as a quoted string."""
        return f"'{role}'" in self.source or f'"{role}"' in self.source

    def tests_for_role(self, role: str) -> bool:
        """Return True if the template compares a message's role with this one, and does not just use the word."""
        comparison = r"""role\W{0,4}(?:==|!=|in\b|not in\b)[\s(\[]*(?:['"]\w+['"],\s*)*"""
        return bool(re.search(rf"""{comparison}['"]{re.escape(role)}['"]""", self.source))

    def apply(
        self,
        chat: Chat,
        open_turn: bool = False,
        continued: bool = False,
        tools: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """Render a chat as text. `open_turn` adds the generation prompt, and `kwargs` override the usual ones."""
        kwargs = {**self._kwargs, **(kwargs or {})}
        if reserved := [name for name in RESERVED_KWARGS if name in kwargs]:
            raise InputError(f"chat_template_kwargs cannot set {reserved[0]!r}")
        if any("function" not in tool for tool in tools) and not self._reads_bare_schemas:
            tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
        options = {"add_generation_prompt": open_turn, "continue_final_message": continued}
        return self._render([*map(self._adapted, chat)], **{"tools": list(tools) or None, **kwargs}, **options)

    def attempt(self, chat: Chat, open_turn: bool = False, kwargs: Mapping[str, Any] | None = None) -> str:
        """Render a chat, or return an empty text if the template refuses it."""
        with suppress(InputError):
            return self.apply(chat, open_turn, kwargs=kwargs)
        return ""

    def _render(self, messages: Chat, **options: Any) -> str:
        if self.needs_parts:
            messages = [{**message, "content": as_parts(message["content"])} for message in messages]
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise InputError(f"the chat template refuses these messages: {first_line(error)}") from None

    def _adapted(self, message: dict[str, Any]) -> dict[str, Any]:
        if reasoning := reasoning_of(message):  # each template reads one of these names
            message = {**message, **{name: message.get(name) or reasoning for name in REASONING_FIELDS}}
        if message.get("tool_calls") and self._wants_arguments_as_text:
            message = {**message, "tool_calls": [_with_arguments_as_text(call) for call in message["tool_calls"]]}
        return message

    @cached_property
    def writes_calls(self) -> bool:
        """Return True if the template renders an assistant's tool calls."""
        return ARGUMENT in self.attempt([ASKING, CALLING])

    @cached_property
    def shows_tools(self) -> bool:
        """Return True if the template shows the model the schemas of its tools."""
        return TOOL_NAME in self.attempt([ASKING], kwargs={"tools": [{"type": "function", "function": SCHEMA}]})

    @cached_property
    def needs_call_ids(self) -> bool:
        """Return True if the template refuses a tool call without an id, as Mistral's older ones do."""
        unnamed = {**CALLING, "tool_calls": [{"type": "function", "function": CALL["function"]}]}
        return self.writes_calls and not self.attempt([ASKING, unnamed])

    @cached_property
    def _wants_arguments_as_text(self) -> bool:
        """Return True if the template pastes a call's arguments in as they are, and so needs JSON text for them."""
        with suppress(InputError):
            text = self._render([ASKING, CALLING], **self._kwargs)
            if ARGUMENT in text and repr({"key": ARGUMENT}) not in text:
                return False
        with suppress(InputError):
            as_text = {**CALLING, "tool_calls": [_with_arguments_as_text(CALL)]}
            return json.dumps({"key": ARGUMENT}) in self._render([ASKING, as_text], **self._kwargs)
        return False

    @cached_property
    def _reads_bare_schemas(self) -> bool:
        """Return True if the template also shows a schema that is not wrapped in {"type": "function", ...}."""
        return TOOL_NAME in self.attempt([ASKING], kwargs={"tools": [SCHEMA]})


def _with_arguments_as_text(call: Mapping[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return {**call, "function": {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


def shared_length(first: str, second: str) -> int:
    """Return the length of two texts' common prefix, without splitting a tag or a word."""
    pairs = zip(PIECE.finditer(first), PIECE.finditer(second), strict=False)
    return next((one.start() for one, other in pairs if one[0] != other[0]), min(len(first), len(second)))


def after(marker: str, text: str) -> str:
    """Return the text after the last occurrence of a marker, or nothing if it does not occur."""
    return text.rpartition(marker)[2] if marker in text else ""
