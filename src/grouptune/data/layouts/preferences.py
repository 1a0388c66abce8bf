"""Tokenize a table's rows as the episodes of answers that are ranked, or marked as good or bad."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from grouptune.core.episodes import Chat, Episode
from grouptune.core.errors import InputError
from grouptune.data.chat.messages import has_loss, reasoning_of
from grouptune.data.layouts.examples import ParsedRow
from grouptune.data.layouts.layout import Content, is_blank, shared_start
from grouptune.data.layouts.supervised import AnswerExamples, trained_from, truncate


@dataclass(frozen=True)
class Judged:
    """The tokenized answers of one row, and how they were judged."""

    episodes: Sequence[Episode]  # the best first. Empty if the length limit leaves nothing of one of them
    is_good: bool = True  # for a row with a single answer
    answer: tuple[int, ...] = ()  # and that answer's tokens, which may run past the length limit
    margin: float = 0.0  # by which a reward model should prefer the better answer


class JudgedExamples(AnswerExamples):
    """The base class for rows with ranked or labelled answers. Each answer becomes one episode after its prompt."""

    def judged(self, index: int, max_length: int | None = None) -> Judged:
        """Return the answers of the row with this index, cut to `max_length` tokens."""
        with self._reading(index, max_length or self._token_limit) as source:
            row = self._judged(source)
            cut = [self._within(episode, max_length or len(episode.tokens)) for episode in row.episodes]
        return replace(row, episodes=cut if all(episode.loss_positions for episode in cut) else [])

    def episodes(self, index: int, max_length: int | None = None) -> list[Episode]:
        return list(self.judged(index, max_length).episodes)

    def _judged(self, source: ParsedRow) -> Judged:
        raise NotImplementedError

    def _within(self, episode: Episode, length: int) -> Episode:
        return truncate(episode, length)

    def _answer_episodes(self, source: ParsedRow) -> list[Episode]:
        if source.example.prompt == []:
            raise InputError("the answers are whole chats, so they must begin with the same messages")
        prompt, answers = self._prompt_content(source), source.example.answers
        if isinstance(prompt, str):
            return [self._plain_exchange(source, prompt, str(answer)) for answer in answers.values()]
        return [self._chat_episode(source, prompt, answer, column) for column, answer in answers.items()]

    def _chat_episode(self, source: ParsedRow, prompt: Chat, answer: Content, column: str) -> Episode:
        chat = [*prompt, *self._answer_messages(answer, column)]
        if (role := chat[len(prompt)]["role"]) != "assistant":
            raise InputError(f"after the prompt, {column!r} must go on with the assistant's message, not {role!r}")
        if not (spans := self._trained_spans(chat, len(prompt))):
            raise InputError(f"every message of {column!r} is marked as not to be trained on")
        *earlier, last = self._exchanges(source, chat, spans, may_continue=spans[0][0] == len(prompt))
        return self._with_rewritten_turns(last, earlier, chat[len(prompt) :], column) if earlier else last

    def _with_rewritten_turns(self, last: Episode, earlier: list[Episode], answer: Chat, column: str) -> Episode:
        """Merge a multi-turn answer into one episode, by finding the rewritten earlier turns in the last episode."""
        turns = [message for message in answer if message["role"] == "assistant" and has_loss(message)]
        positions, tokens = set(last.loss_positions), last.tokens
        for episode in earlier:
            start = min(shared_start([episode.tokens, tokens]), episode.loss_positions[0])
            end = next((n for n in range(start, len(tokens)) if tokens[n] in self._codec.stop_ids), start)
            positions.update(range(start, end + 1))
        merged = replace(last, loss_positions=tuple(sorted(positions)))
        trained = self._codec.decode([token for token in merged.loss_tokens if token >= 0])
        stops = sum(token in self._codec.stop_ids for token in merged.loss_tokens)
        texts = [text.strip() for turn in turns for text in (turn["content"], reasoning_of(turn))]
        if stops != len(turns) or not all(text in trained for text in texts):
            raise InputError(
                f"the chat template drops a part of an earlier turn of {column!r}, such as its reasoning, so the "
                "answer cannot be scored as one text. Move the earlier turns into the prompt"
            )
        return merged


class RankedExamples(JudgedExamples):
    """Gives the episodes of rows with `chosen` and `rejected`, or with any number of answers in `ranked`, for DPO."""

    kind = "rankings"

    def _judged(self, source: ParsedRow) -> Judged:
        if source.example.prompt is not None:
            return Judged(self._answer_episodes(source))
        if source.images:
            raise InputError("an image needs a 'prompt', or answers that are whole chats")
        # Whole texts may part in the middle of a word, so each is tokenized as it stands.
        wholes = [self._codec.shortened(str(text), source.max_length) for text in source.example.answers.values()]
        texts = [self._with_eos(self._codec.encode(text)) for text in wholes]
        common = wholes[0][: shared_start(wholes)].removesuffix(" ")  # tokenizers give a space to the next word
        start = shared_start([(*ids, None) for ids in (self._codec.encode(common), *texts)])
        return Judged([trained_from(max(1, start), tokens) for tokens in texts])


class RewardExamples(RankedExamples):
    """Gives ranked rows to a reward model, which reads a whole text or chat and scores it at its last token.

    An episode's one loss position follows that token, and may lie just past its end.
    """

    def _judged(self, source: ParsedRow) -> Judged:
        texts = [episode.tokens for episode in source.example.tokenized] or self._texts(source)
        if self.has_images:
            raise InputError('a reward model reads text only. images.column = "" leaves a column out')
        # As in transformers, the last token is the last that is not the pad token.
        tokenizer = self._codec.tokenizer
        pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        ends = [max((place for place, token in enumerate(ids) if token != pad), default=0) + 1 for ids in texts]
        episodes = [Episode(ids, (end,)) for ids, end in zip(texts, ends, strict=True)]
        source.example.columns.add("margin")
        margin: Any = None if "margin" in self._settings.ignore else source.row.get("margin")
        with suppress(TypeError, ValueError):
            if math.isfinite(number := 0.0 if is_blank(margin) else float(margin)):
                return Judged(episodes, margin=number)
        raise InputError(f"'margin' must be a number, not {margin!r:.60}")

    def _texts(self, source: ParsedRow) -> list[tuple[int, ...]]:
        example = source.example
        # Whole texts and whole chats need nothing in common.
        prompt = example.prompt if example.prompt in (None, []) else self._prompt_content(source)
        if not isinstance(prompt, list):
            start = self._plain_prompt(source, prompt or "")
            texts = [f"{start}{answer}" for answer in example.answers.values()]
            return [self._with_eos(self._codec.encode(text, limit=source.max_length)) for text in texts]
        chats = [[*prompt, *self._answer_messages(answer, column)] for column, answer in example.answers.items()]
        if not example.is_whole_chat and any(chat[len(prompt)]["role"] != "assistant" for chat in chats):
            raise InputError("after the prompt, each answer must go on with the assistant's message")
        return [self._whole_chat(source, chat, first_trained=len(chat) - 1) for chat in chats]

    def _within(self, episode: Episode, length: int) -> Episode:
        """Drop a text that is too long, because cutting it would lose what its score is about."""
        return episode if len(episode.tokens) <= length else replace(episode, loss_positions=())


class MarkedExamples(JudgedExamples):
    """Gives the episodes of rows with one answer and a `label` that says whether it is good, for KTO."""

    kind = "labels"

    def _judged(self, source: ParsedRow) -> Judged:
        [episode] = self._answer_episodes(source)
        return Judged([episode], source.example.is_good, tuple(episode.loss_tokens))
