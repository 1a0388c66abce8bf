"""A table's rows -> prompts to sample from."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from grouptune.boxes import Box
from grouptune.data.chats import images_in, read_chat, without_images
from grouptune.data.codec import Codec
from grouptune.data.gold_boxes import read_boxes, write_boxes
from grouptune.data.table import Table
from grouptune.data.template import Template
from grouptune.data.turn_separators import plain_text
from grouptune.episodes import Chat, Image, Prompt, Row, is_missing
from grouptune.errors import InputError
from grouptune.recipe.settings import DataSettings, ImageSettings

OPEN_TAG = re.compile(r"<[\w-]+>\s*\Z")
IMAGE_COLUMNS = ("images", "image")
NO_IMAGE_SETTINGS = ImageSettings()


@dataclass(frozen=True)
class Source:
    """A row together with its parsed images and gold boxes."""

    index: int
    row: Row
    fields: Row  # for templates: the gold boxes are in the model's coordinates here
    images: tuple[Image, ...]
    boxes: tuple[Box, ...] | None


class Examples:
    """A table's rows as prompts. A row is tokenized on demand, so memory does not grow with the table."""

    def __init__(
        self, table: Table, settings: DataSettings, codec: Codec, images: ImageSettings = NO_IMAGE_SETTINGS
    ) -> None:
        self.table = table
        self.has_images = False  # among the rows that have been read
        self._codec, self._image_settings = codec, images
        self._kept_tokens = settings.max_length if settings.cut_prompts else None
        prompt = settings.prompt
        self._text = Template(prompt, "data.prompt") if isinstance(prompt, str) else None
        self._messages = [
            (message.role, Template(message.content, "data.prompt"))
            for message in (prompt if isinstance(prompt, list) else [])
        ]
        for template in filter(None, (self._text, *(template for _, template in self._messages))):
            for column in template.columns:
                table.require(column, template.key)
        for key, name in (("images.column", images.column), ("images.boxes", images.boxes)):
            if name:
                table.require(name, key)
        usual = [column for column in table.columns if str(column).lower() in IMAGE_COLUMNS]
        self._image_columns = usual if images.column is None else [images.column] if images.column else []

    def prompt(self, index: int) -> Prompt:
        self._require_prompt()
        with self._reading(index) as source:
            return self._tokenized_prompt(source, *self._prompt(source))

    def opening(self, index: int, observation: Chat, tools: Sequence[Any], continues: bool = False) -> Prompt:
        """The first prompt of a conversation: `data.prompt`, if set, followed by the environment's first observation.

        With neither, it is the row's own prompt. With `continues`, as in TRL, the row's prompt is always used, and
        the observation is appended to its last message.
        """
        own: str | Chat = []
        continues &= "prompt" in self.table.columns
        if has_own := bool(self._text or self._messages or continues or not observation):
            self._require_prompt()
        with self._reading(index) as source:
            if has_own:
                own = self._prompt(source)[0]
            chat = [{"role": "user", "content": own}] if isinstance(own, str) else own
            if chat and observation and (continues or chat[-1]["role"] == observation[0]["role"]):
                first, *observation = observation
                chat[-1] = _with_text_appended(chat[-1], first["content"] if continues else f"\n\n{first['content']}")
            chat = [*chat, *observation]
            if not self._codec.has_chat_template and not tools and not source.images:
                return self._tokenized_prompt(source, chat, plain_text(self._codec, chat))
            chat = chat if images_in(chat) else self._chat(chat, "prompt", index, source.images)
            return self._tokenized_prompt(source, chat, self._codec.render(chat, as_prompt=True, tools=tools))

    def row(self, index: int) -> Row:
        # JSON rows need not all have the same fields, but a reward expects every column.
        return {**dict.fromkeys(self.table.columns), **self.table[index]}

    def check(self, index: int) -> None:
        """Validate a row whose full prompt is known only once its environment has been reset."""
        with self._reading(index) as source:
            if self._text or self._messages:
                self._prompt(source)

    def _tokenized_prompt(self, source: Source, content: str | Chat, text: str) -> Prompt:
        if isinstance(content, list) and content[-1]["role"] == "assistant":
            lead_in = content[-1]["content"]
        else:
            lead_in = tag[0] if (tag := OPEN_TAG.search(text[-100:])) else ""
        images = images_in(content)
        tokens = self._codec.encode(text, images)
        start = max(0, len(tokens) - (self._kept_tokens or len(tokens)))
        if min(tokens[:start], default=0) < 0:
            raise InputError(f"the prompt has {len(tokens)} tokens, and keeping {self._kept_tokens} would cut an image")
        shown = content if isinstance(content, str) else without_images(content)
        return Prompt(source.row, self.table.place(source.index), shown, tokens[start:], lead_in, images, source.boxes)

    def _require_prompt(self) -> None:
        if not self._text and not self._messages:
            self.table.require("prompt", "a recipe without data.prompt")

    def _prompt(self, source: Source) -> tuple[str | Chat, str]:
        """The row's prompt, as text or messages, and the rendered text to tokenize."""
        content: Any
        fields = source.fields
        if self._messages:
            content = [{"role": role, "content": template.fill(fields)} for role, template in self._messages]
        elif self._text and (self._codec.has_chat_template or source.images):
            content = [{"role": "user", "content": self._text.fill(fields)}]
        elif self._text:
            return self._text.fill(fields), require_text(self._text.fill(fields, self._codec.escape), "the prompt")
        elif isinstance(content := fields.get("prompt") or "", str):
            if not self._image_columns:  # an image needs a message, and the rows without one must match
                return content, require_text(content, "'prompt'")
            content = [{"role": "user", "content": content if source.images else require_text(content, "'prompt'")}]
        chat = self._chat(content, "prompt", source.index, source.images)
        return chat, self._codec.render(chat, as_prompt=True)

    def _chat(self, messages: Any, column: str, index: int, images: Sequence[Image] = ()) -> Chat:
        chat = read_chat(messages, column, images, partial(self._image, index))
        if not self._codec.has_chat_template:
            raise InputError("these are chat messages, but the model has no chat template; set model.chat_template")
        return chat

    def _image(self, index: int, cell: Any) -> Image:
        self.has_images = True
        return self._codec.require_images().read(cell, self.table.folder, index)

    @contextmanager
    def _reading(self, index: int) -> Iterator[Source]:
        """Yield the parsed row, and prefix any InputError in the block with the row's location."""
        row = self.row(index)
        try:
            yield self._source(index, row)
        except InputError as error:
            raise InputError(f"{self.table.place(index)}: {error}") from None

    def _source(self, index: int, row: Row) -> Source:
        cells = [row[column] for column in self._image_columns if not _is_blank(row[column]) and row[column] != []]
        if len(cells) > 1:
            raise InputError("both 'image' and 'images' are filled; choose one with images.column")
        images = tuple(
            self._image(index, item) for cell in cells for item in (cell if isinstance(cell, list) else [cell])
        )
        column, box_format = self._image_settings.boxes, self._image_settings.box_format
        if not column or not box_format or _is_blank(row[column]):
            return Source(index, row, row, images, None)
        if len(images) != 1:
            raise InputError(f"gold boxes need exactly one image, and the row has {len(images)}")
        boxes = read_boxes(row[column], box_format, images[0].size)
        return Source(index, row, {**row, column: write_boxes(row[column], boxes, images[0])}, images, boxes)


def _with_text_appended(message: dict[str, Any], text: str) -> dict[str, Any]:
    content = message["content"]
    return {**message, "content": content + (text if isinstance(content, str) else [{"type": "text", "text": text}])}


def _is_blank(cell: Any) -> bool:
    return is_missing(cell) or (isinstance(cell, str) and not cell.strip())


def require_text(value: Any, what: str) -> str:
    if value is None or value == "":
        raise InputError(f"{what} is empty")
    if not isinstance(value, str):
        raise InputError(f"{what} must be text, not {value!r:.60}")
    return value
