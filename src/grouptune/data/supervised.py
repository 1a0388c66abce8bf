"""A table's rows -> supervised episodes."""

import bisect
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

from grouptune.data.chats import images_in, read_objects
from grouptune.data.codec import Codec
from grouptune.data.examples import NO_IMAGE_SETTINGS, OPEN_TAG, Examples, Source, require_text
from grouptune.data.table import Table
from grouptune.data.template import Template
from grouptune.data.turn_separators import stop_token_before
from grouptune.episodes import Chat, Episode, Image
from grouptune.errors import InputError
from grouptune.recipe.settings import DataSettings, ImageSettings

IGNORED_LABEL = -100


class SupervisedExamples(Examples):
    def __init__(
        self, table: Table, settings: DataSettings, codec: Codec, images: ImageSettings = NO_IMAGE_SETTINGS
    ) -> None:
        super().__init__(table, settings, codec, images)
        self._completion = Template(settings.completion, "data.completion") if settings.completion else None
        self._text_column, self._train_on = settings.text_column, settings.train_on
        columns = table.columns
        if settings.prompt or self._completion or ("completion" in columns and "input_ids" not in columns):
            self._read = self._prompt_completion
            self._require_prompt()
            for column in self._completion.columns if self._completion else ["completion"]:
                table.require(column, "data.completion" if self._completion else "a recipe without data.completion")
        elif "input_ids" in columns:
            self._read = self._tokenized
        elif "messages" in columns or self._text_column not in columns:
            table.require("messages", f"SFT without data.completion or a {self._text_column!r} column")
            self._read = self._conversation
        else:
            self._read = self._plain_text

    def episodes(self, index: int, max_length: int | None = None) -> list[Episode]:
        """The row's episodes, usually one. An episode is dropped if `max_length` cuts off all its trained tokens."""
        with self._reading(index) as source:
            if source.row.get("chat_template_kwargs"):
                raise InputError("rows with 'chat_template_kwargs' are not supported; render them into a 'text' column")
            if source.images and self._read not in (self._prompt_completion, self._conversation):
                raise InputError("an image needs messages, or a prompt and a completion")
            whole = self._read(source)
            if self._train_on == "all":
                whole = [_trained_from(1, episode.tokens, episode.images) for episode in whole]
            cut = [_truncate(episode, max_length or len(episode.tokens)) for episode in whole]
        return [episode for episode in cut if episode.chosen]

    def _plain_text(self, source: Source) -> list[Episode]:
        row = source.row
        if self._train_on in ("completion", "assistant"):
            raise InputError(f"plain text has no {self._train_on} part to train on alone")
        if row.get(self._text_column) == "":  # corpora have blank lines
            return []
        text = require_text(row.get(self._text_column), repr(self._text_column))
        return [_trained_from(1, self._with_eos(self._codec.encode(text)))]

    def _conversation(self, source: Source) -> list[Episode]:
        chat = self._chat(source.row.get("messages"), "messages", source.index, source.images)
        tools = read_objects(source.row, "tools")
        if self._train_on == "assistant":
            return self._assistant_turns(chat, tools, first=1)
        if self._train_on == "completion":
            return self._assistant_turns(chat, tools, first=len(chat) - 1)
        ids = self._codec.encode(self._codec.render(chat, as_prompt=False, tools=tools), images_in(chat))
        return [_trained_from(1, self._with_chat_eos(ids), images_in(chat))]

    def _tokenized(self, source: Source) -> list[Episode]:
        row = source.row
        tokens = tuple(row.get("input_ids") or ())
        masks = [[label != IGNORED_LABEL for label in row["labels"]]] if row.get("labels") else []
        masks += [row[column] for column in ("completion_mask", "assistant_masks") if row.get(column)]
        if not all(isinstance(token, int) and token >= 0 for token in tokens) or {*map(len, masks)} - {len(tokens)}:
            raise InputError("'input_ids' must be token ids, and their labels and masks as many")
        if any(
            label not in (IGNORED_LABEL, token) for label, token in zip(row.get("labels") or (), tokens, strict=False)
        ):
            raise InputError(f"each of the 'labels' must be its own token or {IGNORED_LABEL}")
        trained = map(all, zip(range(len(tokens)), *masks, strict=True))  # position 0 is falsy: nothing predicts it
        return [Episode(tokens, tuple(compress(range(len(tokens)), trained)))]

    def _prompt_completion(self, source: Source) -> list[Episode]:
        (content, prompt), row = self._prompt(source), source.fields
        completion: Any = self._completion.fill(row) if self._completion else row.get("completion")
        if isinstance(content, str):
            if source.row.get("tools"):
                raise InputError("'tools' needs a prompt that is a list of messages")
            if self._completion:
                completion = self._completion.fill(row, lambda value: self._codec.escape(value, in_answer=True))
            text = require_text(completion, "the completion of a plain prompt")
            ids = self._codec.encode(prompt)
            return [_trained_from(len(ids), ids + self._with_eos(self._codec.encode_after(prompt, text)))]
        if not isinstance(completion, list):
            completion = [{"role": "assistant", "content": require_text(completion, "the completion")}]
        completion = self._chat(completion, "completion", source.index)
        if images_in(completion):
            raise InputError("a completion cannot hold an image; give the whole chat as 'messages'")
        tools = read_objects(source.row, "tools")
        if self._train_on == "assistant" and len(completion) > 1:
            return self._assistant_turns([*content, *completion], tools, first=len(content))
        return [self._exchange(content, completion, tools)]

    def _assistant_turns(self, chat: Chat, tools: Sequence[Any], first: int) -> list[Episode]:
        """Episodes that train on the assistant turns from message `first` on.

        Each turn follows the exact prompt that sampling would give it, so the template needs no generation marks.
        Turns join into one episode unless the template rewrites earlier ones, as Qwen3's drops their reasoning. Then
        they stay apart, and the prefix tree shares what they still have in common.
        """
        episodes: list[Episode] = []
        for turn in range(max(first, 1), len(chat)):
            if chat[turn]["role"] == "assistant":
                episode = self._exchange(chat[:turn], [chat[turn]], tools, continued=False)
                following = next((m for m in chat[turn + 1 : turn + 2] if m["role"] != "assistant"), None)
                is_open = following and not self._codec.turn_ends_in_token
                if following and is_open and (end := stop_token_before(self._codec, following)) is not None:
                    episode = replace(episode, tokens=(*episode.tokens[:-1], end))
                if episodes and episode.tokens[: len(episodes[-1].tokens)] == episodes[-1].tokens:
                    episode = replace(episode, chosen=episodes.pop().chosen + episode.chosen)
                episodes.append(episode)
        if not episodes:
            raise InputError("there is no assistant message to train on")
        return episodes

    def _exchange(self, chat: Chat, completion: Chat, tools: Sequence[Any], continued: bool = True) -> Episode:
        prompt = self._codec.render(chat, as_prompt=True, may_continue=continued, tools=tools)
        first, *rest = completion
        opening = first
        if continued and chat[-1]["role"] == "assistant":
            chat, opening = chat[:-1], {**first, "content": chat[-1]["content"] + first["content"]}
        whole = self._codec.render([*chat, opening, *rest], as_prompt=False, tools=tools)
        written = self._codec.escape(first["content"], in_answer=True).strip()
        reasoning = written.rpartition("</think>")[0].removeprefix("<think>").strip()
        if whole.startswith(prompt) and (rest or reasoning in whole[len(prompt) :]):
            text = whole[len(prompt) :]
        elif rest or first.get("tool_calls"):
            raise InputError(
                "the chat template rewrites the prompt or the completion when it joins them. If it opens a reasoning "
                'block, switch that off in data.chat_template_kwargs, or give messages with data.train_on = "all"'
            )
        else:  # some templates open a turn to be sampled differently from a finished one, or drop its reasoning
            lead_in = OPEN_TAG.search(prompt[-100:])
            text = (written.removeprefix(lead_in[0].strip()).lstrip() if lead_in else written) + self._codec.closing
        ids = self._codec.encode(prompt, images := images_in(chat))
        return _trained_from(len(ids), ids + self._with_chat_eos(self._codec.encode_after(prompt, text)), images)

    def _with_chat_eos(self, ids: tuple[int, ...]) -> tuple[int, ...]:
        return ids if self._codec.turn_ends_in_token else self._with_eos(ids)

    def _with_eos(self, ids: tuple[int, ...]) -> tuple[int, ...]:
        end = self._codec.tokenizer.eos_token_id
        return ids if end is None or (ids and ids[-1] in self._codec.stop_ids) else (*ids, end)


def _trained_from(start: int, tokens: tuple[int, ...], images: tuple[Image, ...] = ()) -> Episode:
    """An episode that trains on the tokens from `start` on, except image tokens, which are input only."""
    return Episode(tokens, tuple(place for place in range(start, len(tokens)) if tokens[place] >= 0), images=images)


def _truncate(episode: Episode, length: int) -> Episode:
    if min(episode.tokens[length:], default=0) < 0:
        raise InputError(f"the row has {len(episode.tokens)} tokens, and keeping {length} would cut an image")
    return replace(
        episode, tokens=episode.tokens[:length], chosen=episode.chosen[: bisect.bisect_left(episode.chosen, length)]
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
