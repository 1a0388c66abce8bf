"""A table's rows -> prompts to sample from, or supervised episodes."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from grouptune.data.codec import Codec
from grouptune.data.table import Table
from grouptune.data.template import Template
from grouptune.episodes import Chat, Episode, Prompt, Row
from grouptune.errors import InputError
from grouptune.recipe.settings import DataSettings

OPEN_TAG = re.compile(r"<[\w-]+>\s*\Z")


class Examples:
    """Rows are tokenized when asked for, so memory does not grow with the table."""

    def __init__(self, table: Table, settings: DataSettings, codec: Codec) -> None:
        self.table = table
        self._codec = codec
        prompt, completion = settings.prompt, settings.completion
        self._text = Template(prompt, "data.prompt") if isinstance(prompt, str) else None
        self._messages = [
            (message.role, Template(message.content, "data.prompt"))
            for message in (prompt if isinstance(prompt, list) else [])
        ]
        self._completion = Template(completion, "data.completion") if completion else None
        for template in (self._text, self._completion, *(template for _, template in self._messages)):
            if template:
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
            return Prompt(row, self.table.place(index), content, self._codec.encode(text), lead_in)

    def supervised(self, index: int, max_length: int | None) -> Episode | None:
        """None if the length limit leaves no token to train on."""
        columns, row = self.table.columns, self.table[index]
        paired = self._completion or self._text or self._messages or "completion" in columns
        if paired:
            self._require_prompt()
            if not self._completion:
                self.table.require("completion", "a recipe without data.completion")
        elif "text" not in columns:
            self.table.require("messages", "SFT without data.prompt and data.completion")

        with self._at(index):
            if row.get("tools"):
                raise InputError("rows with 'tools' are not supported; render them into a 'text' column")
            if paired:
                prompt, completion = self._pair(row)
            else:
                whole = self._whole_text(row, "messages" if "messages" in columns else "text")
                prompt, completion = whole[:1], whole[1:]
        tokens = (prompt + completion)[:max_length]
        return Episode(tokens, tuple(range(len(prompt), len(tokens)))) if len(tokens) > len(prompt) else None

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
            return self._text.fill(row), _filled(self._text.fill(row, self._codec.escape), "the prompt")
        elif isinstance(content := row.get("prompt") or "", str):
            return content, _filled(content, "'prompt'")
        return content, self._codec.render(self._chat(content, "prompt"), as_prompt=True)

    def _pair(self, row: Row) -> tuple[tuple[int, ...], tuple[int, ...]]:
        content, prompt = self._prompt(row)
        completion = self._completion.fill(row) if self._completion else row.get("completion")
        if not isinstance(content, str):
            text = self._chat_completion(content, prompt, completion)
            return self._codec.encode(prompt), self._chat_ended(self._codec.encode_after(prompt, text))
        if self._completion:
            completion = self._completion.fill(row, lambda value: self._codec.escape(value, in_answer=True))
        text = _filled(completion, "the completion of a plain prompt")
        return self._codec.encode(prompt), self._ended(self._codec.encode_after(prompt, text))

    def _chat_completion(self, chat: Chat, prompt: str, completion: Any) -> str:
        if not isinstance(completion, list):
            completion = [{"role": "assistant", "content": _filled(completion, "the completion")}]
        first, *rest = self._chat(completion, "completion")
        if chat[-1]["role"] == "assistant":
            chat, opening = chat[:-1], {**first, "content": chat[-1]["content"] + first["content"]}
        else:
            opening = first
        whole = self._codec.render([*chat, opening, *rest], as_prompt=False)
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # Some templates open a turn to be sampled differently from a finished one, such as with "<think>".
        written = self._codec.escape(first["content"], in_answer=True).strip()
        if rest or (start := whole.rfind(written)) < 0:
            raise InputError("the chat template rewrites the prompt or the completion when it joins them")
        lead_in = OPEN_TAG.search(prompt[-100:])
        text = whole[start:]
        return text.removeprefix(lead_in[0].strip()).lstrip() if lead_in else text

    def _whole_text(self, row: Row, column: str) -> tuple[int, ...]:
        if column == "text":
            return self._ended(self._codec.encode(_filled(row.get("text"), "'text'")))
        text = self._codec.render(self._chat(row.get(column), column), as_prompt=False)
        return self._chat_ended(self._codec.encode(text))

    def _chat_ended(self, ids: tuple[int, ...]) -> tuple[int, ...]:
        return ids if self._codec.turn_ends_in_token else self._ended(ids)

    def _ended(self, ids: tuple[int, ...]) -> tuple[int, ...]:
        end = self._codec.tokenizer.eos_token_id
        return ids if end is None or ids[-1] in self._codec.stop_ids else (*ids, end)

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


def _filled(value: Any, what: str) -> str:
    if value is None or value == "":
        raise InputError(f"{what} is empty")
    if not isinstance(value, str):
        raise InputError(f"{what} must be text, not {value!r:.60}")
    return value
