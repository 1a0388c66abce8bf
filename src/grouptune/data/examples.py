"""A table's rows -> prompts to sample from."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from grouptune.data.codec import Codec
from grouptune.data.table import Table
from grouptune.data.template import Template
from grouptune.episodes import Chat, Prompt, Row
from grouptune.errors import InputError
from grouptune.recipe.settings import DataSettings

OPEN_TAG = re.compile(r"<[\w-]+>\s*\Z")


class Examples:
    """Rows are tokenized when asked for, so memory does not grow with the table."""

    def __init__(self, table: Table, settings: DataSettings, codec: Codec) -> None:
        self.table = table
        self._codec = codec
        self._kept = settings.max_length if settings.cut_prompts else None
        prompt = settings.prompt
        self._text = Template(prompt, "data.prompt") if isinstance(prompt, str) else None
        self._messages = [
            (message.role, Template(message.content, "data.prompt"))
            for message in (prompt if isinstance(prompt, list) else [])
        ]
        for template in filter(None, (self._text, *(template for _, template in self._messages))):
            for column in template.columns:
                table.require(column, template.key)

    def prompt(self, index: int) -> Prompt:
        self._require_prompt()
        # JSON rows need not all have the same fields, but a reward expects every column.
        row = {**dict.fromkeys(self.table.columns), **self.table[index]}
        with self._at(index):
            content, text = self._prompt(row)
            if isinstance(content, list) and content[-1]["role"] == "assistant":
                lead_in = content[-1]["content"]
            else:
                lead_in = tag[0] if (tag := OPEN_TAG.search(text[-100:])) else ""
            tokens = self._codec.encode(text)
            return Prompt(row, self.table.place(index), content, tokens[-(self._kept or len(tokens)) :], lead_in)

    def _require_prompt(self) -> None:
        if not self._text and not self._messages:
            self.table.require("prompt", "a recipe without data.prompt")

    def _prompt(self, row: Row) -> tuple[str | Chat, str]:
        """What a reward is shown, and the text to tokenize."""
        content: str | Chat
        if self._messages:
            content = [{"role": role, "content": template.fill(row)} for role, template in self._messages]
        elif self._text and self._codec.has_chat_template:
            content = [{"role": "user", "content": self._text.fill(row)}]
        elif self._text:
            return self._text.fill(row), require_text(self._text.fill(row, self._codec.escape), "the prompt")
        elif isinstance(content := row.get("prompt") or "", str):
            return content, require_text(content, "'prompt'")
        return content, self._codec.render(self._chat(content, "prompt"), as_prompt=True)

    def _chat(self, messages: Any, column: str) -> Chat:
        if not isinstance(messages, list) or not messages:
            raise InputError(f"{column!r} must be a list of messages, not {messages!r:.60}")
        for number, message in enumerate(messages, 1):
            if not isinstance(message, Mapping) or not all(
                isinstance(message.get(key), str) for key in ("role", "content")
            ):
                raise InputError(f"message {number} of {column!r} needs a 'role' and a 'content', both text")
        if not self._codec.has_chat_template:
            raise InputError("these are chat messages, but the model has no chat template; set model.chat_template")
        return messages

    @contextmanager
    def _at(self, index: int) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.table.place(index)}: {error}") from None


def require_text(value: Any, what: str) -> str:
    if value is None or value == "":
        raise InputError(f"{what} is empty")
    if not isinstance(value, str):
        raise InputError(f"{what} must be text, not {value!r:.60}")
    return value
