"""A table's rows -> prompts to sample from."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from grouptune.core.boxes import Box
from grouptune.core.episodes import THINK_TAGS, Chat, Image, Prompt, Row, is_missing
from grouptune.core.errors import InputError, RowError
from grouptune.core.image_settings import ImageSettings
from grouptune.data.chat.chat_template import ASKING
from grouptune.data.chat.codec import Codec, TemplateInputs
from grouptune.data.chat.dropped_fields import NO_TOOLS, LeftOut, Rendering
from grouptune.data.chat.messages import (
    FALLBACK_ROLES,
    ROLES,
    images_in,
    read_chat,
    read_objects,
    read_template_kwargs,
    with_reasoning_as_field,
    with_text_appended,
    without_images,
)
from grouptune.data.chat.turn_separators import plain_text
from grouptune.data.images.augmentation import Augmentation
from grouptune.data.images.gold_boxes import read_boxes, with_boxes, write_boxes
from grouptune.data.layouts.template import Template
from grouptune.data.settings import DataSettings
from grouptune.data.sources.generated import EndlessTable
from grouptune.data.sources.table import Table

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
    template_kwargs: Mapping[str, Any]
    max_length: int | None = None  # in tokens. What lies beyond it need not be tokenized


class Examples:
    """A table's rows as prompts. A row is tokenized on demand, so memory does not grow with the table."""

    def __init__(
        self, table: Table, settings: DataSettings, codec: Codec, images: ImageSettings = NO_IMAGE_SETTINGS
    ) -> None:
        self.table = table
        self.has_images = False  # among the rows that have been read
        self.ignores_tools = False  # as TRL's prompts do
        self.left_out = LeftOut(table, codec)  # of those rows too
        self._codec, self._image_settings = codec, images
        self._has_shown_tools = False
        self._augmentation_key: tuple[int, int] | None = None
        self._kept_tokens = settings.max_length if settings.cut_prompts else None
        self._token_limit = min(filter(None, (settings.max_length, codec.context_length)), default=None)
        prompt = settings.prompt
        self._frame = prompt if isinstance(prompt, str) else ""
        self._text = Template(prompt, "data.prompt") if isinstance(prompt, str) else None
        self._messages = [
            (message.role, Template(message.content, "data.prompt"))
            for message in (prompt if isinstance(prompt, list) else [])
        ]
        templates = list(filter(None, (self._text, *(template for _, template in self._messages))))
        self._fields = [column for template in templates for column in template.columns]
        for template in templates:
            for column in template.columns:
                table.require(column, template.key)
        for key, name in (("images.column", images.column), ("images.boxes", images.boxes)):
            if name:
                table.require(name, key)
        usual = [column for column in table.columns if str(column).lower() in IMAGE_COLUMNS]
        self._image_columns = usual if images.column is None else [images.column] if images.column else []

    def augment_for(self, seed: int, step: int) -> None:
        """From now on, change pictures as `images.augment` asks, in the way that the seed, step and row decide."""
        self._augmentation_key = (seed, step) if self._image_settings.augment else None

    def prompt(self, index: int) -> Prompt:
        self._require_prompt()
        with self._reading(index) as source:
            content = self._content(source)
            if isinstance(content, str):
                self._row_tools(source, is_chat=False)
            text = self._plain_prompt(source, content) if isinstance(content, str) else self._render(source, content)
            self._refuse_if_far_over(text, self._token_limit)
            return self._tokenized_prompt(source, content, text)

    def opening(self, index: int, observation: Chat, tools: Sequence[Any], continues: bool = False) -> Prompt:
        """The first prompt of a conversation: `data.prompt`, if set, followed by the environment's first observation.

        With neither, it is the row's own prompt. With `continues`, as in TRL, the row's prompt is always used, and
        the observation is appended to its last message. A prompt that overflows the model's context may lack its end.
        """
        own: str | Chat = []
        continues &= "prompt" in self.table.columns
        if has_own := bool(self._text or self._messages or continues or not observation):
            self._require_prompt()
        with self._reading(index) as source:
            if has_own:
                own = self._content(source)
            chat = [{"role": "user", "content": own}] if isinstance(own, str) else own
            if chat and observation and (continues or chat[-1]["role"] == observation[0]["role"]):
                first, *observation = observation
                chat[-1] = with_text_appended(chat[-1], first["content"] if continues else f"\n\n{first['content']}")
            chat = [*chat, *observation]
            if not self._codec.has_chat_template and not tools and not source.images:
                return self._tokenized_prompt(source, chat, plain_text(self._codec, chat))
            chat = chat if images_in(chat) else self._chat(chat, "prompt", index, source.images)
            return self._tokenized_prompt(source, chat, self._render(source, chat, tools))

    def row(self, index: int) -> Row:
        # JSON rows need not all have the same fields, but a reward expects every column.
        return {**dict.fromkeys(self.table.columns), **self.table[index]}

    def check(self, index: int) -> None:
        """Validate a row whose full prompt is known only once its environment has been reset."""
        with self._reading(index) as source:
            self._row_tools(source, is_chat=self._codec.has_chat_template)
            if (self._text or self._messages) and isinstance(content := self._content(source), list):
                # Some templates show a system message only within the user's, which the environment will give.
                text = self._render(source, content if content[-1]["role"] == "user" else [*content, ASKING])
                self._refuse_if_far_over(text, self._codec.context_length)

    def _refuse_if_far_over(self, prompt: str, limit: int | None) -> None:
        if not self._kept_tokens and len(self._codec.shortened(prompt, limit)) < len(prompt):
            name = "the model's context" if limit == self._codec.context_length else "data.max_length"
            raise InputError(f"the prompt has {len(prompt):,} characters; {name} allows {limit} tokens")

    def unread_columns(self) -> list[str]:
        """The columns of which nothing reaches the model."""
        return [column for column in self.table.columns if column not in self._read_columns()]

    def _read_columns(self) -> set[str]:
        fields = self._fields if self._text or self._messages else ["prompt"]
        return {*fields, *self._image_columns, "chat_template_kwargs", *["tools"] * self._has_shown_tools}

    def _row_tools(self, source: Source, is_chat: bool = True) -> list[dict[str, Any]]:
        """The schemas in the row's `tools` column. If the chat template cannot be given them, the reason is noted."""
        if _is_blank(cell := source.row.get("tools")) or cell in ([], "[]") or "tools" in self._fields:
            return []
        try:
            schemas = read_objects(source.row, "tools")
        except InputError:  # a reward may read a column of this name
            schemas = []
        if not schemas or not all("name" in schema.get("function", schema) for schema in schemas):
            reason = "it holds no list of JSON schemas"
        elif self.ignores_tools:
            reason = "TRL's prompts do not read it either"
        elif not is_chat:
            reason = "the prompt is not a list of messages"
        elif not self._codec.template.shows_tools:
            reason = NO_TOOLS
        else:
            self._has_shown_tools = True
            return schemas
        self.left_out.note(source.index, f"the column 'tools', because {reason}")
        return []

    def _render(self, source: Source, chat: Chat, tools: Sequence[Any] = ()) -> str:
        """The text of a prompt, with the row's tools and `tools`. What the chat template leaves out of it is noted."""

        def render(chat: Chat, inputs: TemplateInputs) -> Rendering:
            return Rendering(self._codec.render(chat, as_prompt=True, inputs=inputs))

        by_name = {str(tool.get("function", tool)["name"]): tool for tool in (*self._row_tools(source), *tools)}
        text = render(chat, inputs := TemplateInputs(list(by_name.values()), source.template_kwargs)).text
        self.left_out.check(source.index, chat, inputs, render)
        return text

    def _tokenized_prompt(self, source: Source, content: str | Chat, text: str) -> Prompt:
        marks = self._codec.reasoning_marks
        if isinstance(content, list) and content[-1]["role"] == "assistant":
            lead_in = content[-1]["content"]
        elif marks and marks.is_opened_by(text):
            lead_in = text[text.rindex(marks.start.strip()) :]
        else:
            lead_in = tag[0] if (tag := OPEN_TAG.search(text[-100:])) else ""
        images = images_in(content)
        if self._kept_tokens:
            tokens = self._codec.encode(self._codec.shortened(text, self._kept_tokens, images, from_end=True), images)
        else:
            tokens = self._codec.encode(text, images, self._codec.context_length)
        start = max(0, len(tokens) - (self._kept_tokens or len(tokens)))
        if min(tokens[:start], default=0) < 0:
            raise InputError(f"the prompt has {len(tokens)} tokens, and keeping {self._kept_tokens} would cut an image")
        shown = content if isinstance(content, str) else without_images(content)
        place = self.table.place(source.index)
        return Prompt(
            source.row, place, shown, tokens[start:], lead_in, images, source.boxes, marks, source.template_kwargs
        )

    def _require_prompt(self) -> None:
        if not self._text and not self._messages:
            self.table.require("prompt", "a recipe without data.prompt")

    def _content(self, source: Source) -> str | Chat:
        """The row's prompt, as text or messages."""
        content: Any
        fields = source.fields
        if self._messages:
            content = [{"role": role, "content": template.fill(fields)} for role, template in self._messages]
        elif self._text and (self._codec.has_chat_template or source.images):
            content = [{"role": "user", "content": self._text.fill(fields)}]
        elif self._text:
            return require_text(self._text.fill(fields), "the prompt")
        elif isinstance(content := fields.get("prompt") or "", str):
            if not self._image_columns:  # an image needs a message, and the rows without one must match
                return require_text(content, "'prompt'")
            content = [{"role": "user", "content": content if source.images else require_text(content, "'prompt'")}]
        return self._chat(content, "prompt", source.index, source.images)

    def _plain_prompt(self, source: Source, content: str) -> str:
        """The text to tokenize for a prompt that is no chat. Values cannot forge the frame that `data.prompt` gives."""
        if source.template_kwargs:
            self.left_out.note(source.index, "'chat_template_kwargs', because the prompt is not a list of messages")
        return self._text.fill(source.fields, self._escape) if self._text else content

    def _escape(self, value: str) -> str:
        return self._codec.escape(value, self._frame)

    def _chat(self, messages: Any, column: str, index: int, images: Sequence[Image] = ()) -> Chat:
        chat = read_chat(messages, column, images, lambda cell: self._shown(self._image(index, cell))[0])
        if not self._codec.has_chat_template:
            raise InputError("these are chat messages, but the model has no chat template; set model.chat_template")
        for number, message in enumerate(chat, 1):
            if (own := message["role"].casefold()) in FALLBACK_ROLES:
                message["role"] = own if self._codec.template.tests_for_role(own) else FALLBACK_ROLES[own]
            if (role := message["role"]) not in ROLES and not self._codec.template.names_role(role):
                raise InputError(
                    f"message {number} of {column!r} has the role {role!r:.60}, which the chat template does not know. "
                    f"The usual ones are {', '.join(ROLES)}"
                )
        if (marks := self._codec.reasoning_marks) and THINK_TAGS.end not in marks.end:
            finished = len(chat) - (column == "prompt")  # a prompt's last message is continued as it stands
            chat[:finished] = map(with_reasoning_as_field, chat[:finished])
        return chat

    def _image(self, index: int, cell: Any) -> Image:
        self.has_images = True
        image = self._codec.require_images().read(cell, self.table.folder, index)
        return replace(image, can_recur=not isinstance(self.table, EndlessTable))

    def _shown(self, image: Image, boxes: tuple[Box, ...] = ()) -> tuple[Image, tuple[Box, ...]]:
        """A picture and its gold boxes after any augmentation."""
        if not self._augmentation_key:
            return image, boxes
        rng = np.random.default_rng([*self._augmentation_key, image.row])
        change = Augmentation.draw(self._image_settings.augment, image.size, boxes, rng)
        return self._codec.require_images().augmented(image, change), tuple(map(change.box, boxes))

    @contextmanager
    def _reading(self, index: int) -> Iterator[Source]:
        """Yield the parsed row, and prefix any InputError in the block with the row's location."""
        row = self.row(index)
        try:
            yield self._source(index, row)
        except InputError as error:
            raise RowError(f"{self.table.place(index)}: {error}") from None

    def _source(self, index: int, row: Row) -> Source:
        cells = [row[column] for column in self._image_columns if not _is_blank(row[column]) and row[column] != []]
        if len(cells) > 1:
            raise InputError("both 'image' and 'images' are filled; choose one with images.column")
        images = tuple(
            self._image(index, item) for cell in cells for item in (cell if isinstance(cell, list) else [cell])
        )
        kwargs = read_template_kwargs(row)
        for name in kwargs:
            if self._codec.has_chat_template and not self._codec.template.mentions(name):
                self.left_out.note(index, f"{name!r} of 'chat_template_kwargs', which the chat template does not use")
        column, box_format = self._image_settings.boxes, self._image_settings.box_format
        if not column or not box_format or _is_blank(row[column]):
            return Source(index, row, row, tuple(self._shown(image)[0] for image in images), None, kwargs)
        if len(images) != 1:
            raise InputError(f"gold boxes need exactly one image, and the row has {len(images)}")
        image, boxes = self._shown(images[0], read_boxes(row[column], box_format, images[0].size))
        if self._augmentation_key:  # users' rewards read the row
            row = {**row, column: with_boxes(row[column], boxes, box_format)}
        return Source(index, row, {**row, column: write_boxes(row[column], boxes, image)}, (image,), boxes, kwargs)


def _is_blank(cell: Any) -> bool:
    return is_missing(cell) or (isinstance(cell, str) and not cell.strip())


def require_text(value: Any, what: str) -> str:
    if value is None or value == "":
        raise InputError(f"{what} is empty")
    if not isinstance(value, str):
        raise InputError(f"{what} must be text, not {value!r:.60}")
    return value
