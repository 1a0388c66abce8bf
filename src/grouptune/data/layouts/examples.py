"""Tokenize a table's rows as prompts to sample from, with their pictures and tools."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from grouptune.core.boxes import Box
from grouptune.core.episodes import Chat, Image, Prompt, Row
from grouptune.core.errors import InputError
from grouptune.core.image_settings import ImageSettings
from grouptune.data.chat.chat_template import ASKING
from grouptune.data.chat.codec import BREAK, Codec, TemplateInputs
from grouptune.data.chat.dropped_fields import NO_TOOLS, ChatPart, LeftOut, Rendering
from grouptune.data.chat.messages import images_in, place_images, with_text_appended, without_images
from grouptune.data.chat.turn_separators import plain_text
from grouptune.data.images.augmentation import Augmentation
from grouptune.data.images.gold_boxes import read_boxes, with_boxes, write_boxes
from grouptune.data.layouts.columns import image_columns
from grouptune.data.layouts.layout import Content, Example, Layout, as_prompt, is_blank, require_text
from grouptune.data.settings import DataSettings, RowKind
from grouptune.data.sources.generated import EndlessTable
from grouptune.data.sources.table import Table

OPEN_TAG = re.compile(r"<[\w-]+>\s*\Z")
NO_IMAGE_SETTINGS = ImageSettings()
KWARGS = "chat_template_kwargs"


@dataclass(frozen=True)
class ParsedRow:
    """Holds a row while it is being tokenized, with its example, its loaded pictures and its gold boxes."""

    index: int
    row: Row
    example: Example
    images: tuple[Image, ...]
    boxes: tuple[Box, ...] | None
    max_length: int | None  # in tokens. What lies beyond it need not be tokenized
    inputs: TemplateInputs  # the example's tools and variables


class Examples:
    """Gives a table's rows as tokenized prompts. Each is made on demand, so memory does not grow with the table."""

    kind: ClassVar[RowKind] = "prompts"

    def __init__(
        self, table: Table, settings: DataSettings, codec: Codec, images: ImageSettings = NO_IMAGE_SETTINGS
    ) -> None:
        self.table = table
        self.has_images = False  # among the rows that have been read
        self.left_out = LeftOut(table, codec, settings)  # what the rows read so far have lost
        self._codec, self._settings, self._image_settings = codec, settings, images
        self._augmentation_key: tuple[int, int] | None = None
        self._kept_tokens = settings.max_length if settings.cut_prompts else None
        self._token_limit = min(filter(None, (settings.max_length, codec.context_length)), default=None)
        escape = partial(codec.escape, frame=settings.prompt if isinstance(settings.prompt, str) else "")
        self._layout = Layout(table, settings, self.kind, codec.has_chat_template, escape)
        self._layout.require_columns(needs_prompt=self.kind != "prompts")  # an environment may give the prompts
        for key, name in (("images.column", images.column), ("images.boxes", images.boxes)):
            if name:
                table.require(name, key)
        self._image_columns = [name for name in image_columns(table.columns, images) if name not in settings.ignore]
        self._read_columns = {*self._image_columns}

    def augment_for(self, seed: int, step: int) -> None:
        """Seed the `images.augment` changes of the pictures that are read from now on with this seed and step."""
        self._augmentation_key = (seed, step) if self._image_settings.augment else None

    def prompt(self, index: int) -> Prompt:
        """Return the prompt of the row with this index, ready to sample from."""
        with self._reading(index) as source:
            content = self._prompt_content(source)
            text, tools = (
                (self._plain_prompt(source, content), ()) if isinstance(content, str) else self._render(source, content)
            )
            self._refuse_if_far_over(text, self._token_limit)
            return self._tokenized_prompt(source, content, text, tools)

    def opening(self, index: int, observation: Chat, tools: Sequence[Any], continues: bool = False) -> Prompt:
        """Return the first prompt of a conversation: `data.prompt`, if set, and then the environment's observation.

        With neither, it is the row's own prompt. With `continues`, as in TRL, the row's prompt is always used, and
        the observation is appended to its last message. A prompt that overflows the model's context may lack its end.
        """
        continues &= "prompt" in self.table.columns
        has_own = bool(self._layout.templates or continues or not observation)
        with self._reading(index, needs_prompt=has_own) as source:
            own = self._prompt_content(source) if has_own else []
            chat = as_prompt(own.replace(BREAK, "") if isinstance(own, str) else own)
            if chat and observation and (continues or chat[-1]["role"] == observation[0]["role"]):
                first, *observation = observation
                last = chat[-1] if continues else with_text_appended(chat[-1], "\n\n")
                chat[-1] = with_text_appended(last, first["content"])
            chat = [*chat, *observation]
            if not self._codec.has_chat_template and not tools and not source.images and not images_in(chat):
                return self._tokenized_prompt(source, chat, plain_text(self._codec, chat))
            if not images_in(own):  # an environment's text has no marks for images
                chat = self._with_images(source, chat, at_marks=False)
            chat = self._codec.adapted(chat, is_prompt=True)
            return self._tokenized_prompt(source, chat, *self._render(source, chat, tools))

    def row(self, index: int) -> Row:
        """Return a row as rewards get it, with None in each of the table's columns that it lacks."""
        return {**dict.fromkeys(self.table.columns), **self.table[index]}

    def tools(self, index: int) -> Sequence[dict[str, Any]]:
        """Return the JSON schemas of the tools that a row offers the model."""
        with self._reading(index, needs_prompt=False) as source:
            return source.example.tools

    def check(self, index: int) -> None:
        """Raise InputError if a row is malformed, without building the prompt, which needs the environment's reset."""
        with self._reading(index, needs_prompt=bool(self._layout.templates)) as source:
            self._shown_tools(source, is_chat=self._codec.has_chat_template)
            if self._layout.templates and isinstance(content := self._prompt_content(source), list):
                # Some templates show a system message only within the user's, which the environment will give.
                text, _ = self._render(source, content if content[-1]["role"] == "user" else [*content, ASKING])
                self._refuse_if_far_over(text, self._codec.context_length)

    def unread_columns(self) -> list[str]:
        """Return the columns that have not reached the model in any row read so far."""
        return [column for column in self.table.columns if column not in self._read_columns]

    def _refuse_if_far_over(self, prompt: str, limit: int | None) -> None:
        if not self._kept_tokens and len(self._codec.shortened(prompt, limit)) < len(prompt):
            name = "the model's context" if limit == self._codec.context_length else "data.max_length"
            raise InputError(f"the prompt has {len(prompt):,} characters; {name} allows {limit} tokens")

    def _shown_tools(self, source: ParsedRow, is_chat: bool = True) -> Sequence[dict[str, Any]]:
        """Return the row's tools for a prompt. If the chat template cannot be given them, refuse or count the row."""
        if not source.example.tools:
            return ()
        if self._settings.layout == "trl":
            reason = "TRL's prompts do not read it either"
        elif not is_chat:
            reason = "the prompt is not a list of messages"
        elif not self._codec.template.shows_tools:
            reason = NO_TOOLS
        else:
            return source.example.tools
        self.left_out.note(source.index, ChatPart(f"the column 'tools', because {reason}", "tools"))
        source.example.columns.discard("tools")
        return ()

    def _render(self, source: ParsedRow, chat: Chat, tools: Sequence[Any] = ()) -> tuple[str, Sequence[Any]]:
        """Render a prompt with the row's tools and `tools`, and return its text and the schemas that it shows."""

        def render(chat: Chat, inputs: TemplateInputs) -> Rendering:
            return Rendering(self._codec.render(chat, as_prompt=True, inputs=inputs))

        own = self._shown_tools(source)
        last = own if self._settings.is_strict else ()
        by_name = {str(tool.get("function", tool)["name"]): tool for tool in (*own, *tools, *last)}
        text = render(chat, inputs := TemplateInputs(list(by_name.values()), source.inputs.kwargs)).text
        self.left_out.check(source.index, chat, inputs, render)
        return text, inputs.tools

    def _tokenized_prompt(self, source: ParsedRow, content: Content, text: str, tools: Sequence[Any] = ()) -> Prompt:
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
        shown = content.replace(BREAK, "") if isinstance(content, str) else without_images(content)
        place, kwargs = self.table.place(source.index), source.example.template_kwargs
        return Prompt(source.row, place, shown, tokens[start:], lead_in, images, source.boxes, marks, kwargs, (*tools,))

    def _prompt_content(self, source: ParsedRow) -> Content:
        """Return the row's prompt as plain text, or as a chat that has its pictures and suits the chat template."""
        prompt = source.example.prompt or ""
        if isinstance(prompt, str):
            if not source.images:
                require_text(prompt, "the prompt" if self._layout.templates else "'prompt'")
            # An image needs a message, and the rows without one must match.
            if not source.images and (not self._image_columns or self._layout.templates):
                return prompt
        return self._codec.adapted(self._with_images(source, as_prompt(prompt)), is_prompt=True)

    def _plain_prompt(self, source: ParsedRow, text: str) -> str:
        """Return a plain-text prompt as it is. Tools and template variables need a chat, so refuse or count them."""
        if source.example.tools and self.kind != "prompts":
            raise InputError("'tools' needs a prompt that is a list of messages")
        self._shown_tools(source, is_chat=False)
        if source.example.template_kwargs:
            self.left_out.note(
                source.index, ChatPart(f"{KWARGS!r}, because the prompt is not a list of messages", KWARGS)
            )
        return text

    def _with_images(self, source: ParsedRow, chat: Chat, at_marks: bool = True) -> Chat:
        at_marks &= bool(self._image_columns) and self._settings.layout != "literal"
        return place_images(chat, source.images, lambda cell: self._shown(self._image(source.index, cell))[0], at_marks)

    def _image(self, index: int, cell: Any) -> Image:
        self.has_images = True
        codec = self._codec.require_images('images.column = "" leaves a column out.')
        image = codec.read(cell, self.table.folder_of(index), index)
        return replace(image, can_recur=not isinstance(self.table, EndlessTable))

    def _shown(self, image: Image, boxes: tuple[Box, ...] = ()) -> tuple[Image, tuple[Box, ...]]:
        """Apply this step's augmentation, if there is any, to a picture and its gold boxes."""
        if not self._augmentation_key:
            return image, boxes
        rng = np.random.default_rng([*self._augmentation_key, image.row])
        change = Augmentation.draw(self._image_settings.augment, image.size, boxes, rng)
        return self._codec.require_images().augmented(image, change), tuple(map(change.box, boxes))

    @contextmanager
    def _reading(self, index: int, max_length: int | None = None, needs_prompt: bool = True) -> Iterator[ParsedRow]:
        """Yield the parsed row, and add the row's file and line to any InputError that the block raises."""
        if self.kind == "prompts" and needs_prompt and not self._layout.has_prompts:
            self._layout.require_columns()
        with self.table.blaming(index):
            yield (source := self._source(index, self.row(index), max_length, needs_prompt))
        self._read_columns |= source.example.columns

    def _source(self, index: int, row: Row, max_length: int | None, needs_prompt: bool) -> ParsedRow:
        cells = [row[column] for column in self._image_columns if not is_blank(row[column])]
        if len(cells) > 1:
            raise InputError("both 'image' and 'images' are filled; choose one with images.column")
        images = [self._image(index, item) for cell in cells for item in (cell if isinstance(cell, list) else [cell])]
        fields, boxes, column, box_format = row, None, self._image_settings.boxes, self._image_settings.box_format
        if not column or not box_format or (is_blank(row[column]) and row[column] != []):
            images = [self._shown(image)[0] for image in images]
        elif len(images) != 1:
            raise InputError(f"gold boxes need exactly one image, and the row has {len(images)}")
        else:
            images[0], boxes = self._shown(images[0], read_boxes(row[column], box_format, images[0].size))
            if self._augmentation_key:  # users' rewards read the row
                row = {**row, column: with_boxes(row[column], boxes, box_format)}
            fields = {**row, column: write_boxes(row[column], boxes, images[0], self._settings.layout != "literal")}
        example = self._layout.example(fields, needs_prompt)
        for name in example.template_kwargs:
            if self._codec.has_chat_template and not self._codec.template.mentions(name):
                self.left_out.note(
                    index, ChatPart(f"{name!r} of {KWARGS!r}, which the chat template does not use", name)
                )
        inputs = TemplateInputs(example.tools, example.template_kwargs)
        return ParsedRow(index, row, example, tuple(images), boxes, max_length, inputs)
