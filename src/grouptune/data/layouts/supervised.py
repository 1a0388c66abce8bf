"""A table's rows -> supervised episodes."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import compress
from typing import Any

from grouptune.core.episodes import Chat, Episode, Image
from grouptune.core.errors import InputError, RowError
from grouptune.core.image_settings import ImageSettings
from grouptune.data.chat.assistant_turns import Exchange, TurnWriter
from grouptune.data.chat.codec import Codec, TemplateInputs
from grouptune.data.chat.dropped_fields import Rendering
from grouptune.data.chat.messages import images_in, read_objects
from grouptune.data.layouts.examples import NO_IMAGE_SETTINGS, Examples, Source, require_text
from grouptune.data.layouts.json_template import CompletionTemplate
from grouptune.data.settings import DataSettings
from grouptune.data.sources.table import Table

IGNORED_LABEL = -100
MASK_COLUMNS = ("completion_mask", "assistant_masks")
OTHERS_MESSAGES = (
    "messages of the completion that the model does not write, such as a tool's result. "
    'To leave them out, set data.train_on = "assistant", or assistant_only_loss in a script'
)


class AnswerExamples(Examples):
    """Rows that hold answers as well as prompts."""

    def episodes(self, index: int, max_length: int | None = None) -> list[Episode]:
        """The row's episodes within `max_length`."""
        raise NotImplementedError

    def _whole_chat(self, source: Source, chat: Chat) -> tuple[int, ...]:
        def whole(chat: Chat, inputs: TemplateInputs) -> Rendering:
            return Rendering(TurnWriter(self._codec, inputs).whole(chat))

        text = whole(chat, inputs := _template_inputs(source)).text
        self.left_out.check(source.index, chat, inputs, whole, "whole")
        return self._codec.encode(text, images_in(chat), source.max_length)

    def _exchanges(
        self, source: Source, chat: Chat, spans: Sequence[tuple[int, int]], may_continue: bool
    ) -> list[Episode]:
        """Episodes that train on the messages of each span, given as its start and end.

        Each span follows the exact prompt that sampling would give it, so the template needs no generation marks.
        Spans join into one episode unless the template rewrites earlier ones, as Qwen3's drops their reasoning. Then
        they stay apart, and the prefix tree shares what they still have in common.
        """

        def exchanges(chat: Chat, inputs: TemplateInputs) -> Iterator[Exchange]:
            writer = TurnWriter(self._codec, inputs)
            return (writer.exchange(chat[:start], chat[start:end], may_continue) for start, end in spans)

        def rendering(chat: Chat, inputs: TemplateInputs) -> Rendering:
            parts = list(exchanges(chat, inputs))
            trained = {place: part.written for span, part in zip(spans, parts, strict=True) for place in range(*span)}
            return Rendering("".join(part.prompt + part.written for part in parts), trained)

        @cache
        def last_prompt() -> tuple[int, ...]:
            return self._codec.encode(self._codec.render(chat[: spans[-1][0]], True, may_continue, inputs), limit=limit)

        inputs = _template_inputs(source)
        limit = None if images_in(chat) else source.max_length  # an image beyond the limit must be refused
        episodes: list[Episode] = []
        for count, ((start, end), exchange) in enumerate(zip(spans, exchanges(chat, inputs), strict=True), 1):
            prompt = self._codec.encode(exchange.prompt, images := images_in(chat[:start]), source.max_length)
            written = self._with_chat_eos(
                self._codec.encode_after(exchange.prompt, exchange.written, source.max_length)
            )
            episode = trained_from(len(prompt), prompt + written, images)
            if episodes and prompt[: len(episodes[-1].tokens)] == episodes[-1].tokens:
                episode = replace(episode, loss_positions=episodes.pop().loss_positions + episode.loss_positions)
            episodes.append(episode)
            # A later prompt may be shorter, if the template drops reasoning, but not if the last one starts like this.
            if limit and count < len(spans) and len(prompt) >= limit and prompt[:limit] == last_prompt()[:limit]:
                chat, spans = chat[:end], spans[:count]
                break
        self.left_out.check(source.index, chat, inputs, rendering, (*spans, may_continue))
        return episodes

    def _plain_exchange(self, source: Source, content: str, completion: str) -> Episode:
        """An episode that trains on `completion` after a prompt that is no chat."""
        ids = self._codec.encode(prompt := self._plain_prompt(source, content), limit=source.max_length)
        written = self._codec.encode_after(prompt, completion, source.max_length)
        return trained_from(len(ids), ids + self._with_eos(written))

    def _with_chat_eos(self, ids: tuple[int, ...]) -> tuple[int, ...]:
        return ids if self._codec.turn_ends.answer else self._with_eos(ids)

    def _with_eos(self, ids: tuple[int, ...]) -> tuple[int, ...]:
        end = self._codec.tokenizer.eos_token_id
        return ids if end is None or (ids and ids[-1] in self._codec.stop_ids) else (*ids, end)


class SupervisedExamples(AnswerExamples):
    def __init__(
        self, table: Table, settings: DataSettings, codec: Codec, images: ImageSettings = NO_IMAGE_SETTINGS
    ) -> None:
        super().__init__(table, settings, codec, images)
        self._completion = CompletionTemplate(settings.completion) if settings.completion else None
        self._text_column, self._train_on = settings.text_column, settings.train_on
        self._uses_system_column = False  # among the rows that have been read
        columns = table.columns
        is_sharegpt = "conversations" in columns and not {"messages", self._text_column} & {*columns}
        self._chat_column = "conversations" if is_sharegpt else "messages"
        if settings.prompt or self._completion or ("completion" in columns and "input_ids" not in columns):
            self._read = self._prompt_completion
            self._require_prompt()
            for column in self._completion.columns if self._completion else ["completion"]:
                table.require(column, "data.completion" if self._completion else "a recipe without data.completion")
        elif "input_ids" in columns:
            self._read = self._tokenized
        elif self._chat_column in columns or self._text_column not in columns:
            table.require(self._chat_column, f"SFT without data.completion or a {self._text_column!r} column")
            self._read = self._conversation
        else:
            self._read = self._plain_text

    def episodes(self, index: int, max_length: int | None = None) -> list[Episode]:
        """The row's episodes, usually one. An episode is dropped if `max_length` cuts off all its trained tokens."""
        whole = self.uncut_episodes(index, max_length)
        try:
            cut = [truncate(episode, max_length or len(episode.tokens)) for episode in whole]
        except InputError as error:
            raise RowError(f"{self.table.place(index)}: {error}") from None
        return [episode for episode in cut if episode.loss_positions]

    def uncut_episodes(self, index: int, max_length: int | None) -> list[Episode]:
        """The row's episodes, not yet cut. One that is longer than `max_length` may lack its end."""
        with self._reading(index) as source:
            if source.images and self._read not in (self._prompt_completion, self._conversation):
                raise InputError("an image needs messages, or a prompt and a completion")
            whole = self._read(replace(source, max_length=max_length))
        if self._train_on == "all":
            whole = [trained_from(1, episode.tokens, episode.images) for episode in whole]
        return [episode for episode in whole if episode.loss_positions]

    def _read_columns(self) -> set[str]:
        if self._read == self._prompt_completion:
            return {
                *super()._read_columns(),
                *(self._completion.columns if self._completion else ["completion"]),
                "tools",
            }
        if self._read == self._conversation:
            system = ["system"] if self._uses_system_column else []
            return {self._chat_column, "tools", "chat_template_kwargs", *system, *self._image_columns}
        return {"input_ids", "labels", *MASK_COLUMNS} if self._read == self._tokenized else {self._text_column}

    def _plain_text(self, source: Source) -> list[Episode]:
        row = source.row
        if self._train_on in ("completion", "assistant"):
            raise InputError(f"plain text has no {self._train_on} part to train on alone")
        if row.get(self._text_column) == "":  # corpora have blank lines
            return []
        text = require_text(row.get(self._text_column), repr(self._text_column))
        return [trained_from(1, self._with_eos(self._codec.encode(text, limit=source.max_length)))]

    def _conversation(self, source: Source) -> list[Episode]:
        chat = self._chat(source.row.get(self._chat_column), self._chat_column, source.index, source.images)
        chat = self._with_system_column(source, chat)
        if self._train_on == "assistant" and chat[0]["role"] == "assistant":
            part = "the assistant's message that starts the chat, which has no prompt. Put a system message before it"
            self.left_out.note(source.index, part, "Not trained in")
        if self._train_on in ("assistant", "completion"):
            return self._assistant_turns(source, chat, first=1 if self._train_on == "assistant" else len(chat) - 1)

        return [trained_from(1, self._with_chat_eos(self._whole_chat(source, chat)), images_in(chat))]

    def _with_system_column(self, source: Source, chat: Chat) -> Chat:
        """ShareGPT's rows have their system message in a column of its own."""
        system = source.row.get("system")
        if not isinstance(system, str) or not system.strip() or chat[0]["content"] == system:
            return chat
        is_sharegpt = self._chat_column == "conversations" or source.row[self._chat_column][0].get("from")
        if not is_sharegpt or any(message["role"] in ("system", "developer") for message in chat):
            part = "the column 'system', which is read only for a ShareGPT chat without a system message"
            self.left_out.note(source.index, part)
            return chat
        self._uses_system_column = True
        return [{"role": "system", "content": system}, *chat]

    def _tokenized(self, source: Source) -> list[Episode]:
        row = source.row
        tokens = tuple(row.get("input_ids") or ())
        masks = [[label != IGNORED_LABEL for label in row["labels"]]] if row.get("labels") else []
        masks += [row[column] for column in MASK_COLUMNS if row.get(column)]
        if not all(isinstance(token, int) and token >= 0 for token in tokens) or {*map(len, masks)} - {len(tokens)}:
            raise InputError("'input_ids' must be token ids, and their labels and masks as many")
        if any(
            label not in (IGNORED_LABEL, token) for label, token in zip(row.get("labels") or (), tokens, strict=False)
        ):
            raise InputError(f"each of the 'labels' must be its own token or {IGNORED_LABEL}")
        trained = map(all, zip(range(len(tokens)), *masks, strict=True))  # position 0 is falsy: nothing predicts it
        return [Episode(tokens, tuple(compress(range(len(tokens)), trained)))]

    def _prompt_completion(self, source: Source) -> list[Episode]:
        content, row = self._content(source), source.fields
        completion: Any = self._completion.fill(row) if self._completion else row.get("completion")
        if isinstance(content, str):
            if source.row.get("tools"):
                raise InputError("'tools' needs a prompt that is a list of messages")
            if self._completion:
                completion = self._completion.fill(row, self._escape)
            text = require_text(completion, "the completion of a plain prompt")
            return [self._plain_exchange(source, content, text)]
        if not isinstance(completion, list):
            completion = [{"role": "assistant", "content": require_text(completion, "the completion")}]
        completion = self._chat(completion, "completion", source.index)
        if images_in(completion):
            raise InputError("a completion cannot hold an image; give the whole chat as 'messages'")
        chat, first = [*content, *completion], len(content)
        if self._train_on == "assistant" and len(completion) > 1:
            return self._assistant_turns(source, chat, first)
        if completion[0]["role"] != "assistant":
            raise InputError(
                f"a completion must start with the assistant's message, not the role {completion[0]['role']!r}"
            )
        if self._train_on != "all" and any(message["role"] != "assistant" for message in completion):
            self.left_out.note(source.index, OTHERS_MESSAGES, "Trained in")
        return self._exchanges(source, chat, [(first, len(chat))], may_continue=True)

    def _assistant_turns(self, source: Source, chat: Chat, first: int) -> list[Episode]:
        turns = [(turn, turn + 1) for turn in range(max(first, 1), len(chat)) if chat[turn]["role"] == "assistant"]
        if not turns:
            raise InputError("there is no assistant message to train on")
        return self._exchanges(source, chat, turns, may_continue=False)


def _template_inputs(source: Source) -> TemplateInputs:
    return TemplateInputs(read_objects(source.row, "tools"), source.template_kwargs)


def trained_from(start: int, tokens: tuple[int, ...], images: tuple[Image, ...] = ()) -> Episode:
    """An episode that trains on the tokens from `start` on, except image tokens, which are input only."""
    return Episode(tokens, tuple(place for place in range(start, len(tokens)) if tokens[place] >= 0), images=images)


def truncate(episode: Episode, length: int) -> Episode:
    if min(episode.tokens[length:], default=0) < 0:
        raise InputError(f"the row has {len(episode.tokens)} tokens, and keeping {length} would cut an image")
    return replace(
        episode,
        tokens=episode.tokens[:length],
        loss_positions=episode.loss_positions[: bisect.bisect_left(episode.loss_positions, length)],
    )


def pack(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Indices of rows in packs of at most `capacity` tokens, by best-fit decreasing."""
    packs: list[list[int]] = []
    rooms: list[int] = []  # the distinct amounts of room that packs have left, in order
    by_room: dict[int, list[list[int]]] = {}
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if (place := bisect.bisect_left(rooms, lengths[index])) < len(rooms):
            room = rooms[place]
            chosen = by_room[room].pop()
            if not by_room[room]:
                del by_room[room], rooms[place]
        else:
            room, chosen = capacity, []
            packs.append(chosen)
        chosen.append(index)
        if (room := room - lengths[index]) not in by_room:
            bisect.insort(rooms, room)
        by_room.setdefault(room, []).append(chosen)
    return packs
