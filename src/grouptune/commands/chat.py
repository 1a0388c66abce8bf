"""Runs `grouptune chat`, in which a saved model answers what the user types."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import typer

from grouptune.commands.console import read_text
from grouptune.core.episodes import Answer, Chat, Row
from grouptune.core.errors import InputError
from grouptune.core.samples import content_text, prompt_text
from grouptune.data.chat.messages import with_text_appended
from grouptune.data.layouts.examples import Examples
from grouptune.data.layouts.template import prompt_templates, template_fields
from grouptune.data.sources.table import Table
from grouptune.report.terminal import printable
from grouptune.training.context import running
from grouptune.training.inference.generation import Answerer

MESSAGE = "message"  # what is asked for if no template has a field
CLEAR, QUIT = "/clear", ("/exit", "/quit")


def _table(row: Row) -> Table:
    return Table("the chat", [row], unit="message", kept=range(1))


class ChatSession:
    """Turns what the user types into prompts for a saved model, and remembers the earlier turns.

    A run with a prompt template has learned one task, so by default each of its messages stands alone, as a row did.
    """

    @running()
    def __init__(self, source: str, overrides: Sequence[str], keeps_history: bool | None) -> None:
        model = self._model = Answerer(source, overrides)
        self._image_column, self._is_chat = model.image_column, model.reads_chats
        self._templates, self._fields = prompt_templates(model.data), template_fields(model.data)
        self._is_task = bool(self._fields or (self._templates and self._image_column))
        if keeps_history and not self._is_chat:
            raise InputError("--history needs a model that was trained on chats, and this one goes on with plain text")
        self.keeps_history = self._is_chat and not self._is_task if keeps_history is None else keeps_history

        model.images = model.images.changed(column=self._image_column or "", boxes=None)
        model.sampling = model.sampling.changed(eval_group_size=1)
        if model.environment and model.environment.use:  # the user takes its place. Tools alone stay
            model.environment = None
        model.agent = None
        self._untemplated = model.data.changed(prompt=None)
        greeting = Examples(_table({"prompt": "Hello"}), self._untemplated, model.codec)
        model.load(greeting, expects_images=bool(self._image_column))
        self._history: Chat = []
        self._image: str | None = None
        self._turns = 0

    @property
    def asks_for(self) -> list[str]:
        """Return the names of the values that the user must type for the next message."""
        image = [self._image_column] if self._image_column and not self._history else []
        return image + (self._fields or ([] if self._is_task and image else [MESSAGE]))

    def clear(self) -> None:
        self._history = []

    @running()
    def reply(self, values: Mapping[str, str]) -> Answer:
        """Return the model's answer to the message that the typed values make."""
        row: dict[str, Any] = dict(values)
        if self._image_column:
            if not self._history:
                typed = values[self._image_column].strip().strip("'\"")  # as a terminal pastes a file's path
                self._image = typed and os.path.abspath(os.path.expanduser(typed))
            row[self._image_column] = self._image
        is_row = self._is_task and not self._history
        if not is_row:
            row["prompt"] = self._continued(values) if self._is_chat else self._plain_text(values[MESSAGE])
        data = self._model.data if is_row else self._untemplated
        examples = Examples(_table(row), data, self._model.codec, self._model.images)
        self._turns += 1
        [answer] = self._model.answer(examples, [0], key=self._turns).answers
        if self.keeps_history:
            chat, said = answer.prompt.content, {"role": "assistant", "content": answer.text}
            assert isinstance(chat, list)
            later = answer.conversation.messages if answer.conversation else [said]
            self._history = _joined(chat, [{**own, "content": content_text(own["content"])} for own in later], "")
        return answer

    def _plain_text(self, line: str) -> str:
        return "\n\n".join([*(template.fill({}) for _, template in self._templates), line])

    def _continued(self, values: Mapping[str, str]) -> Chat:
        """Return the chat so far with the user's new turn, leaving out a template's opening if it was already said."""
        if not self._fields:
            opening = [{"role": role, "content": template.fill({})} for role, template in self._templates]
            return _joined(self._history or opening, [{"role": "user", "content": values[MESSAGE]}], "\n\n")
        first = next(place for place, (_, template) in enumerate(self._templates) if template.columns)
        return self._history + [{"role": role, "content": text.fill(values)} for role, text in self._templates[first:]]


def _joined(chat: Chat, more: Chat, between: str) -> Chat:
    """Concatenate two chats, and merge the two messages at the seam if they have the same role."""
    if chat and more and chat[-1]["role"] == more[0]["role"]:
        return [*chat[:-1], with_text_appended(chat[-1], between + more[0]["content"]), *more[1:]]
    return [*chat, *more]


def converse(session: ChatSession) -> bool:
    """Answer what the user types until the input ends. Return False if any message was refused."""
    if sys.stdin.isatty():
        memory = f"{CLEAR} starts anew" if session.keeps_history else "Each message stands alone"
        typer.echo(f"{memory}. A line that ends in \\ goes on in the next. Ctrl-D ends.", err=True)
    answered_all = True
    while (values := _read_values(session.asks_for)) is not None:
        if not values:
            session.clear()
            continue
        try:
            answer = session.reply(values)
        except InputError as error:
            typer.echo(f"error: {printable(str(error))}", err=True)
            answered_all = False
            continue
        if answer.conversation and (calls := answer.conversation.messages[:-1]):
            typer.echo(printable(prompt_text(calls)), err=True)
        typer.echo(printable(answer.prompt.lead_in + answer.text))
        if answer.episode.is_truncated:
            typer.echo("(cut off by sampling.max_tokens, or by the model's context)", err=True)
    return answered_all


def _read_values(names: Sequence[str]) -> dict[str, str] | None:
    """Ask the user for a value for each name. Return no values after /clear, and None when the chat ends."""
    values: dict[str, str] = {}
    while not any(value.strip() for value in values.values()):
        for name in names:
            if (text := read_text(printable(name))) is None or text.strip() in QUIT:
                return None
            if text.strip() == CLEAR:
                return {}
            values[name] = text
    return values
