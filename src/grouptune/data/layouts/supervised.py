"""Tokenize a table's rows as episodes that train on their given answers."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

from grouptune.core.episodes import Chat, Episode, Image
from grouptune.core.errors import InputError
from grouptune.data.chat.assistant_turns import Exchange, TurnWriter
from grouptune.data.chat.codec import TemplateInputs
from grouptune.data.chat.dropped_fields import REASONING, ChatPart, Rendering
from grouptune.data.chat.messages import has_loss, images_in
from grouptune.data.layouts.examples import Examples, ParsedRow
from grouptune.data.layouts.layout import Content, as_answer, require_text

GREETING = ChatPart("the loss of an assistant's message that starts the chat, because no prompt comes before it")


class AnswerExamples(Examples):
    """The base class for tokenizing rows that hold answers as well as prompts."""

    def episodes(self, index: int, max_length: int | None = None) -> list[Episode]:
        """Return the episodes of the row with this index, cut to `max_length` tokens."""
        raise NotImplementedError

    def _answer_messages(self, answer: Content, column: str) -> Chat:
        if images_in(messages := as_answer(answer)):
            raise InputError(f"{column!r} holds an image after the prompt; only a prompt or a whole chat can hold one")
        return self._codec.adapted(messages)

    def _trained_spans(self, chat: Chat, first: int, by_turns: bool = False) -> list[tuple[int, int]]:
        """Return the start and end of each run of messages to train on, from the message `first` on.

        These are the assistant's turns that the row does not exclude. Under the "trl" and "literal" layouts, an answer
        with no excluded message is one run, unless `by_turns` is set.
        """
        if not by_turns and not self._settings.is_strict and all(map(has_loss, chat[first:])):
            return [(first, len(chat))]
        return [(n, n + 1) for n in range(first, len(chat)) if chat[n]["role"] == "assistant" and has_loss(chat[n])]

    def _whole_rendering(self, first_trained: int, chat: Chat, inputs: TemplateInputs) -> Rendering:
        text = TurnWriter(self._codec, inputs).whole(chat)
        return Rendering(text, dict.fromkeys(range(first_trained, len(chat)), text))

    def _whole_chat(self, source: ParsedRow, chat: Chat, first_trained: int = 0) -> tuple[int, ...]:
        """Return the tokens of a finished chat, as its template renders it."""
        whole, inputs = partial(self._whole_rendering, first_trained), source.inputs
        text = whole(chat, inputs).text
        self.left_out.check(source.index, chat, inputs, whole, first_trained)
        return self._codec.encode(text, images_in(chat), source.max_length)

    def _exchanges(
        self, source: ParsedRow, chat: Chat, spans: Sequence[tuple[int, int]], may_continue: bool
    ) -> list[Episode]:
        """Return episodes that train on the messages of each span, which is given as its start and end.

        Each span follows the exact prompt that sampling would give it, so the template needs no generation marks.
        Spans join into one episode unless the template rewrites earlier ones, as Qwen3's drops their reasoning. Then
        they stay apart, and the prefix tree shares what they still have in common.
        """

        def exchanges(chat: Chat, inputs: TemplateInputs) -> Iterator[Exchange]:
            writer = TurnWriter(self._codec, inputs)
            for start, end in spans:
                yield writer.exchange(chat[:start], chat[start:end], may_continue and start == spans[0][0])

        def rendering(chat: Chat, inputs: TemplateInputs) -> Rendering:
            parts = list(exchanges(chat, inputs))
            trained = {place: part.written for span, part in zip(spans, parts, strict=True) for place in range(*span)}
            return Rendering("".join(part.prompt + part.written for part in parts), trained)

        @cache
        def last_prompt() -> tuple[int, ...]:
            return self._codec.encode(self._codec.render(chat[: spans[-1][0]], True, False, inputs), limit=limit)

        inputs = source.inputs
        limit = None if images_in(chat) else source.max_length  # an image beyond the limit must be refused
        episodes: list[Episode] = []
        for count, ((start, end), exchange) in enumerate(zip(spans, exchanges(chat, inputs), strict=True), 1):
            prompt = self._codec.encode(exchange.prompt, images := images_in(chat[:start]), source.max_length)
            written = self._codec.encode_after(exchange.prompt, exchange.written, source.max_length)
            episode = trained_from(len(prompt), prompt + self._with_chat_eos(written), images)
            if episodes and prompt[: len(episodes[-1].tokens)] == episodes[-1].tokens:
                episode = replace(episode, loss_positions=episodes.pop().loss_positions + episode.loss_positions)
            episodes.append(episode)
            # Later turns lie past the limit too, unless dropped reasoning shortens their prompts: check the last.
            if limit and count < len(spans) and len(prompt) >= limit and prompt[:limit] == last_prompt()[:limit]:
                chat, spans = chat[:end], spans[:count]
                break
        self.left_out.check(source.index, chat, inputs, rendering, (*spans, may_continue))
        return episodes

    def _plain_exchange(self, source: ParsedRow, prompt: str, completion: str) -> Episode:
        """Return an episode that trains on `completion` after a prompt that is no chat."""
        ids = self._codec.encode(self._plain_prompt(source, prompt), limit=source.max_length)
        written = self._codec.encode_after(prompt, completion, source.max_length)
        return trained_from(len(ids), ids + self._with_eos(written))

    def _with_chat_eos(self, ids: tuple[int, ...]) -> tuple[int, ...]:
        return ids if self._codec.turn_ends.answer else self._with_eos(ids)

    def _with_eos(self, ids: tuple[int, ...]) -> tuple[int, ...]:
        end = self._codec.tokenizer.eos_token_id
        return ids if end is None or (ids and ids[-1] in self._codec.stop_ids) else (*ids, end)


class SupervisedExamples(AnswerExamples):
    """Gives a table's rows as the episodes that SFT and distillation train on."""

    kind = "answers"

    def episodes(self, index: int, max_length: int | None = None) -> list[Episode]:
        """Return a row's episodes, usually one, without those whose trained tokens all lie beyond `max_length`."""
        with self.table.blaming(index):
            cut = [truncate(each, max_length or len(each.tokens)) for each in self.uncut_episodes(index, max_length)]
        return [episode for episode in cut if episode.loss_positions]

    def uncut_episodes(self, index: int, max_length: int | None) -> list[Episode]:
        """Return a row's episodes before they are cut. One that is far longer than `max_length` may lack its end."""
        with self._reading(index, max_length) as source:
            example = source.example
            if example.prompt is not None:
                whole = self._conversation(source) if example.is_whole_chat else self._prompt_completion(source)
            elif source.images:
                raise InputError("an image needs messages, or a prompt and a completion")
            else:
                whole = list(example.tokenized) or self._plain_text(source)
        if self._settings.train_on == "all":
            whole = [trained_from(1, episode.tokens, episode.images) for episode in whole]
        return [episode for episode in whole if episode.loss_positions]

    def _plain_text(self, source: ParsedRow) -> list[Episode]:
        if (train_on := self._settings.train_on) in ("completion", "assistant"):
            raise InputError(f"plain text has no {train_on} part to train on alone")
        texts = [str(text) for text in source.example.answers.values() if text]  # corpora have blank lines
        return [trained_from(1, self._with_eos(self._codec.encode(text, limit=source.max_length))) for text in texts]

    def _conversation(self, source: ParsedRow) -> list[Episode]:
        example, train_on = source.example, self._settings.train_on
        messages = [own for part in (example.prompt or [], *example.answers.values()) for own in as_answer(part)]
        chat = self._codec.adapted(self._with_images(source, messages))
        if train_on == "completion":
            return self._assistant_turns(source, chat, max(1, len(chat) - 1))
        if self._has_excluded_messages(chat) or train_on == "assistant" or self._loses_reasoning(source, chat):
            if chat[0]["role"] == "assistant" and has_loss(chat[0]):
                self.left_out.note(source.index, GREETING)
            return self._assistant_turns(source, chat, 1)
        return [trained_from(1, self._with_chat_eos(self._whole_chat(source, chat)), images_in(chat))]

    def _has_excluded_messages(self, chat: Chat) -> bool:
        if (has_excluded := not all(map(has_loss, chat))) and self._settings.train_on == "all":
            raise InputError('a message is marked as not to be trained on, which data.train_on = "all" contradicts')
        return has_excluded

    def _loses_reasoning(self, source: ParsedRow, chat: Chat) -> bool:
        """Return True if the template drops reasoning from the whole chat, which training turn by turn would keep."""
        if self._settings.train_on != "auto" or not self.left_out.is_refused(REASONING) or len(chat) < 3:
            return False
        whole = partial(self._whole_rendering, 0)
        return REASONING in self.left_out.missing(chat, source.inputs, whole, 0)

    def _prompt_completion(self, source: ParsedRow) -> list[Episode]:
        prompt, [(column, answer)] = self._prompt_content(source), source.example.answers.items()
        if isinstance(prompt, str):
            return [self._plain_exchange(source, prompt, require_text(answer, "the completion of a plain prompt"))]
        completion = self._answer_messages(answer or require_text(answer, "the completion"), column)
        chat, first, train_on = [*prompt, *completion], len(prompt), self._settings.train_on
        if train_on == "assistant" and len(completion) > 1:
            return self._assistant_turns(source, chat, first)
        if (role := completion[0]["role"]) != "assistant":
            raise InputError(f"a completion must start with the assistant's message, not the role {role!r}")
        is_whole = not self._has_excluded_messages(chat) and train_on == "all"
        spans = [(first, len(chat))] if is_whole else self._trained_spans(chat, first)
        return self._exchanges(source, chat, spans, may_continue=spans[0][0] == first) if spans else []

    def _assistant_turns(self, source: ParsedRow, chat: Chat, first: int) -> list[Episode]:
        if not any(message["role"] == "assistant" for message in chat[first:]):
            raise InputError("there is no assistant message to train on")
        spans = self._trained_spans(chat, first, by_turns=True)
        return self._exchanges(source, chat, spans, may_continue=False) if spans else []


def trained_from(start: int, tokens: tuple[int, ...], images: tuple[Image, ...] = ()) -> Episode:
    """Return an episode that trains on the tokens from `start` on, except image tokens, which are input only."""
    return Episode(tokens, tuple(place for place in range(start, len(tokens)) if tokens[place] >= 0), images=images)


def truncate(episode: Episode, length: int) -> Episode:
    """Cut an episode to its first `length` tokens. Raise InputError if that would cut an image."""
    if min(episode.tokens[length:], default=0) < 0:
        raise InputError(f"the row has {len(episode.tokens)} tokens, and keeping {length} would cut an image")
    trained = episode.loss_positions[: bisect.bisect_left(episode.loss_positions, length)]
    return replace(episode, tokens=episode.tokens[:length], loss_positions=trained)


def pack(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Group rows into packs of at most `capacity` tokens by best-fit decreasing, and return each pack's indices."""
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
