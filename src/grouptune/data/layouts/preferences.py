"""A table's rows -> the episodes of answers that are ranked, or marked as good or bad."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from grouptune.core.episodes import Chat, Episode, is_missing, label_text
from grouptune.core.errors import InputError
from grouptune.core.image_settings import ImageSettings
from grouptune.data.chat.codec import Codec
from grouptune.data.chat.messages import ROLE_ALIASES, images_in
from grouptune.data.layouts.examples import NO_IMAGE_SETTINGS, Source
from grouptune.data.layouts.json_template import CompletionTemplate
from grouptune.data.layouts.row_kinds import PAIR, RANKED, TOKENIZED_PAIR
from grouptune.data.layouts.supervised import AnswerExamples, trained_from, truncate
from grouptune.data.settings import DataSettings
from grouptune.data.sources.table import Table

LABELS = {"true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True)
class Judged:
    """One row's answers to one prompt."""

    episodes: Sequence[Episode]  # the best first. Empty if the length limit leaves nothing of one of them
    is_good: bool = True  # for a row with a single answer
    answer: tuple[int, ...] = ()  # and that answer's tokens, which may run past the length limit
    margin: float = 0.0  # by which a reward model should prefer the better answer


class JudgedExamples(AnswerExamples):
    """Rows whose answers were judged. Each answer is one episode, after the prompt that sampling would give it."""

    def judged(self, index: int, max_length: int | None = None) -> Judged:
        with self._reading(index) as source:
            row = self._judged(replace(source, max_length=max_length or self._token_limit))
            cut = [self._within(episode, max_length or len(episode.tokens)) for episode in row.episodes]
        return replace(row, episodes=cut if all(episode.loss_positions for episode in cut) else [])

    def episodes(self, index: int, max_length: int | None = None) -> list[Episode]:
        return list(self.judged(index, max_length).episodes)

    def _judged(self, source: Source) -> Judged:
        raise NotImplementedError

    def _within(self, episode: Episode, length: int) -> Episode:
        return truncate(episode, length)

    def _answer_episode(self, source: Source, prompt: str | Chat, answer: Any, name: str) -> Episode:
        if isinstance(prompt, str):
            return self._plain_exchange(source, prompt, answer)
        chat = [*prompt, *self._answer_messages(source, answer, name)]
        return self._exchanges(source, chat, [(len(prompt), len(chat))], may_continue=True)[0]

    def _answer_messages(self, source: Source, answer: Any, name: str) -> Chat:
        given = [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer
        messages = self._chat(given, name, source.index)
        if (role := messages[0]["role"]) != "assistant":
            raise InputError(f"after the prompt, {name!r} must go on with the assistant's message, not {role!r}")
        if images_in(messages):
            raise InputError(f"{name!r} holds an image after the prompt, which all of a row's answers must share")
        return messages

    def _own_prompt(self, source: Source, answers: Sequence[Any]) -> str | Chat:
        """The row's prompt, as a chat if an answer is one."""
        prompt = self._content(source)
        if isinstance(prompt, str) and any(isinstance(answer, list) for answer in answers):
            return self._chat([{"role": "user", "content": prompt}], "prompt", source.index)
        if isinstance(prompt, str) and source.row.get("tools"):
            raise InputError("'tools' needs a prompt that is a list of messages")
        return prompt


class RankedExamples(JudgedExamples):
    """Rows with `chosen` and `rejected`, or with any number of answers in `ranked`."""

    def __init__(
        self, table: Table, settings: DataSettings, codec: Codec, images: ImageSettings = NO_IMAGE_SETTINGS
    ) -> None:
        super().__init__(table, settings, codec, images)
        for column in () if RANKED in table.columns or self._is_tokenized else PAIR:
            table.require(column, f"a table without {RANKED!r}")

    @property
    def _is_tokenized(self) -> bool:
        return False

    def _read_columns(self) -> set[str]:
        return {*super()._read_columns(), *PAIR, RANKED, "tools"}

    def _judged(self, source: Source) -> Judged:
        prompt, answers = self._prompt_and_answers(source)
        if prompt is not None:
            return Judged([self._answer_episode(source, prompt, answer, name) for name, answer in answers.items()])
        # Whole texts may part in the middle of a word, so each is tokenized as it stands.
        wholes = [self._codec.shortened(text, source.max_length) for text in answers.values()]
        texts = [self._with_eos(self._codec.encode(text)) for text in wholes]
        start = _common_length([self._codec.encode(_common_text(wholes)), *texts])
        return Judged([trained_from(max(1, start), tokens) for tokens in texts])

    def _prompt_and_answers(self, source: Source) -> tuple[str | Chat | None, dict[str, Any]]:
        """The answers come by name, the best first. The prompt is None if they are whole texts that hold it."""
        answers = _ranked_answers(source)
        values = list(answers.values())
        has_template = bool(self._text or self._messages)
        if all(isinstance(answer, list) for answer in values) and not _starts_as_assistant(values[0]):
            if has_template:
                raise InputError("the answers are whole chats, which leave no place for data.prompt")
            if not (length := _prompt_length(values)):
                raise InputError("the answers are whole chats, so they must begin with the same messages")
            prompt = self._chat(values[0][:length], next(iter(answers)), source.index, source.images)
            self._require_same_prompt(source, prompt)
            return prompt, {name: answer[length:] for name, answer in answers.items()}
        if has_template or "prompt" in self.table.columns:
            return self._own_prompt(source, values), answers
        if source.images or not all(isinstance(answer, str) and answer for answer in values):
            raise InputError("there is no 'prompt', so each answer must be a whole text or chat that starts with it")
        return None, answers

    def _require_same_prompt(self, source: Source, implied: Chat) -> None:
        """Data sets often repeat the question as text beside whole chats. Messages that the chats lack are a fault."""
        if isinstance(given := source.row.get("prompt"), list) and given:
            own = self._chat(given, "prompt", source.index, source.images)
            if own != implied[: len(own)]:
                raise InputError("after 'prompt', each answer must go on with the assistant's message")


class RewardExamples(RankedExamples):
    """Ranked rows for a reward model, which reads a whole text or chat and scores it at its last token.

    An episode's one chosen position follows that token, and may lie just past its end.
    """

    @property
    def _is_tokenized(self) -> bool:
        return {*TOKENIZED_PAIR} <= {*self.table.columns}

    def _read_columns(self) -> set[str]:
        return {*(TOKENIZED_PAIR if self._is_tokenized else super()._read_columns()), "margin"}

    def _judged(self, source: Source) -> Judged:
        texts = [_token_ids(source, name) for name in TOKENIZED_PAIR] if self._is_tokenized else self._texts(source)
        if self.has_images:
            raise InputError('a reward model reads text only. images.column = "" leaves a column out')
        # As in transformers, the last token is the last that is not the pad token.
        tokenizer = self._codec.tokenizer
        pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        ends = [max((place for place, token in enumerate(ids) if token != pad), default=0) + 1 for ids in texts]
        return Judged([Episode(ids, (end,)) for ids, end in zip(texts, ends, strict=True)], margin=_margin(source))

    def _texts(self, source: Source) -> list[tuple[int, ...]]:
        codec, answers = self._codec, _ranked_answers(source)
        has_prompt = self._text or self._messages or isinstance(source.row.get("prompt"), list)
        if not has_prompt and all(
            isinstance(each, list) and not _starts_as_assistant(each) for each in answers.values()
        ):
            chats = [
                self._chat(chat, name, source.index) for name, chat in answers.items()
            ]  # they need nothing in common
            return [self._whole_chat(source, chat) for chat in chats]
        prompt, answers = self._prompt_and_answers(source)
        if not isinstance(prompt, list):
            start = "" if prompt is None else self._plain_prompt(source, prompt)
            return [
                self._with_eos(codec.encode(start + answer, limit=source.max_length)) for answer in answers.values()
            ]
        chats = [[*prompt, *self._answer_messages(source, answer, name)] for name, answer in answers.items()]
        return [self._whole_chat(source, chat) for chat in chats]

    def _within(self, episode: Episode, length: int) -> Episode:
        """A text that is cut has lost what its score is about, so it is dropped."""
        return episode if len(episode.tokens) <= length else replace(episode, loss_positions=())


class MarkedExamples(JudgedExamples):
    """Rows with a prompt, a completion, and a `label` that says whether that is good."""

    def __init__(
        self, table: Table, settings: DataSettings, codec: Codec, images: ImageSettings = NO_IMAGE_SETTINGS
    ) -> None:
        super().__init__(table, settings, codec, images)
        self._completion = CompletionTemplate(settings.completion) if settings.completion else None
        self._answer_columns = self._completion.columns if self._completion else ["completion"]
        self._require_prompt()
        for column in (*self._answer_columns, "label"):
            table.require(column, "KTO")

    def _read_columns(self) -> set[str]:
        return {*super()._read_columns(), *self._answer_columns, "label", "tools"}

    def _judged(self, source: Source) -> Judged:
        if (is_good := LABELS.get(label_text(label := source.row.get("label")))) is None:
            raise InputError(f"'label' must be true or false, or 1 or 0, not {label!r:.60}")
        answer = self._completion.fill(source.fields) if self._completion else source.row.get("completion")
        prompt = self._own_prompt(source, [_checked(answer, "completion")])
        if self._completion and isinstance(prompt, str):
            answer = self._completion.fill(source.fields, self._escape)
        episode = self._answer_episode(source, prompt, answer, "completion")
        return Judged([episode], is_good, tuple(episode.loss_tokens))


def _ranked_answers(source: Source) -> dict[str, Any]:
    row = source.row
    if is_missing(ranked := row.get(RANKED)) and any(name in row for name in PAIR):
        return {name: _checked(row.get(name), name) for name in PAIR}
    if not isinstance(ranked, list) or len(ranked) < 2:
        raise InputError(f"{RANKED!r} must be a list of at least two answers, the best first, not {ranked!r:.60}")
    if not all(is_missing(row.get(name)) for name in PAIR):
        raise InputError(f"give either {RANKED!r}, or 'chosen' and 'rejected'")
    named = {f"{RANKED}[{place}]": answer for place, answer in enumerate(ranked)}
    return {name: _checked(answer, name) for name, answer in named.items()}


def _checked(answer: Any, name: str) -> Any:
    if not isinstance(answer, str) and not (isinstance(answer, list) and answer):
        raise InputError(f"{name!r} must be text or a list of messages, not {answer!r:.60}")
    return answer


def _starts_as_assistant(messages: list[Any]) -> bool:
    """True for an answer alone, and False for a whole chat."""
    role = isinstance(first := messages[0], dict) and (first.get("role") or first.get("from"))
    return not role or ROLE_ALIASES.get(str(role).casefold()) == "assistant"  # without one, reading it says so


def _common_length(sequences: Sequence[Sequence[Any]]) -> int:
    columns = zip(*sequences, strict=False)
    differing = (place for place, items in enumerate(columns) if any(item != items[0] for item in items))
    return next(differing, min(map(len, sequences)))


def _prompt_length(answers: Sequence[Sequence[Any]]) -> int:
    """The characters or messages of the common start, which leaves each answer at least one."""
    return min(_common_length(answers), min(map(len, answers)) - 1)


def _common_text(texts: Sequence[str]) -> str:
    """Without a last space, which tokenizers give to the next word."""
    return texts[0][: _prompt_length(texts)].removesuffix(" ")


def _token_ids(source: Source, name: str) -> tuple[int, ...]:
    ids = source.row.get(name)
    if not isinstance(ids, list) or not ids or not all(isinstance(token, int) and token >= 0 for token in ids):
        raise InputError(f"{name!r} must be a list of token ids")
    return tuple(ids)


def _margin(source: Source) -> float:
    given: Any = source.row.get("margin")
    try:
        margin = 0.0 if is_missing(given) or given == "" else float(given)
    except (TypeError, ValueError):
        margin = math.nan
    if not math.isfinite(margin):
        raise InputError(f"'margin' must be a number, not {given!r:.60}")
    return margin
