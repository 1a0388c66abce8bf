"""Remembers sampled answers, so that a call which sends one back gets its token ids and not a new tokenization."""

import json
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import xxhash

from grouptune.core.episodes import Chat, Episode, Image
from grouptune.core.errors import InputError
from grouptune.data.chat.turn_separators import turn_separator_ids
from grouptune.server.answers import Choice
from grouptune.server.calls import ChatCall
from grouptune.server.chat_model import ChatModel

Message = Mapping[str, Any]


@dataclass(frozen=True)
class _Recorded:
    """An answer that was sent to a client."""

    turn: Episode  # with its prompt. Its loss positions are the whole answer, a required call's opening included
    reasoning: str


class History:
    """Builds the prompts of calls from the ids of the earlier answers that they contain.

    A client sends an answer back as text, which may have other tokens than those that were sampled. It may also strip
    the text, add the stop string, drop the reasoning, and write tool calls with other ids or as other JSON. Such an
    answer is still recognised, and the chat template renders only the messages around it.
    """

    def __init__(self, model: ChatModel) -> None:
        self._model = model
        self._answers: dict[Hashable, _Recorded] = {}  # by what came before each, and what it said

    def prompt(self, call: ChatCall) -> tuple[int, ...]:
        """Return the token ids of a call's messages, up to where the answer begins."""
        with suppress(InputError):  # the template refuses some messages without those before them
            if tokens := self._from_recorded(call):
                return tokens
        return self._model.prompt(call)

    def record(self, call: ChatCall, choices: Sequence[Choice]) -> None:
        """Remember the answers to a call."""
        opening, context = len(self._model.call_opening(call)), _contexts(call)[-1]
        for choice in choices:
            episode, message = choice.episode, choice.message
            positions = tuple(range(episode.loss_positions[0] - opening, len(episode.tokens)))
            recorded = _Recorded(Episode(episode.tokens, positions, episode.stop), _reasoning(message))
            text, written = message["content"], self._model.codec.decode(episode.loss_tokens)
            before = {stop: written.partition(stop)[0] for stop in call.stop if stop in written}
            stopped = [own + stop for stop in before for own in (before[stop], text.rstrip())]
            for said in {_said({**message, "content": content}) for content in (text, *stopped)}:
                self._answers[context, said] = self._answers[_anywhere(call, said, recorded.reasoning)] = recorded

    def _from_recorded(self, call: ChatCall) -> tuple[int, ...]:
        """Join recorded answers and the messages between them, or return no ids if the call has no such answer."""
        messages, contexts = call.messages, _contexts(call)
        said = {place: _said(own) for place, own in enumerate(messages[:-1]) if own["role"] == "assistant" and place}
        turn, end = None, 0  # `turn` holds the ids of the messages before `end`
        for place in reversed(said):
            known = self._answers.get((contexts[place], said[place]))
            if known and _reasoning(messages[place]) in ("", known.reasoning):
                turn, end = known.turn, place + 1
                break
        # The answers after that one have been moved, or the messages before them have been changed.
        for place in said:
            known = self._answers.get(_anywhere(call, said[place], _reasoning(messages[place])))
            if known and place > end:
                prompt = self._continued(call, turn, end, place)
                if len(prompt) >= self._model.context_length:
                    return prompt
                tokens = (*prompt, *known.turn.loss_tokens)
                turn, end = Episode(tokens, tuple(range(len(prompt), len(tokens))), known.turn.stop), place + 1
        return self._continued(call, turn, end, len(messages)) if turn else ()

    def _continued(self, call: ChatCall, turn: Episode | None, start: int, end: int) -> tuple[int, ...]:
        """Return the prompt of the messages before `end`, given the turn that holds those before `start`."""
        if not turn:
            return self._model.prompt(replace(call, messages=call.messages[:end]))
        following = _with_tool_names(call.messages[start:end], call.messages[start - 1])
        return turn.tokens + turn_separator_ids(self._model.codec, turn, following, call.inputs.kwargs)


def same_messages(first: Chat, second: Chat) -> int:
    """Count the messages with which two chats begin alike, however a client has written the answers among them."""
    pairs = zip(map(_meaning, first), map(_meaning, second), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _meaning(message: Message) -> tuple[str, Any]:
    return message["role"], _said(message) if message["role"] == "assistant" else message["content"]


def _contexts(call: ChatCall) -> list[bytes]:
    """Return, for each message and for the answer, a hash of all that the model is shown before it."""
    digest = xxhash.xxh3_128(_json([call.inputs.tools, call.inputs.kwargs]))
    contexts = [digest.digest()]
    for message in call.messages:
        digest.update(_json([*_meaning(message), message.get("name"), _reasoning(message)]))
        contexts.append(digest.digest())
    return contexts


def _anywhere(call: ChatCall, said: str, reasoning: str) -> Hashable:
    """Return the key of an answer outside its context. It needs the reasoning, as many turns may say the same."""
    return _json(call.inputs.kwargs), said, reasoning


def _said(message: Message) -> str:
    """Return an answer's text and tool calls in a form that does not depend on how a client has written them."""
    calls = [[call["function"]["name"], call["function"]["arguments"]] for call in message.get("tool_calls", ())]
    calls = json.loads(json.dumps(calls), parse_float=_number)
    return json.dumps([message["content"].strip(), calls], sort_keys=True)


def _number(text: str) -> float:
    """Read 2.0 as 2, which is how JavaScript writes it back."""
    return int(number) if (number := float(text)).is_integer() else number


def _reasoning(message: Message) -> str:
    return str(message.get("reasoning_content", "")).strip()


def _json(value: Any) -> bytes:
    return json.dumps(value, default=lambda own: own.digest if isinstance(own, Image) else repr(own)).encode()


def _with_tool_names(messages: Chat, answer: Message) -> Chat:
    """Give each tool result the name of its call in `answer`, which the template is not shown and may need."""
    names = {call.get("id"): call["function"]["name"] for call in answer.get("tool_calls", ())}
    named = ((names.get(own.get("tool_call_id")) if own["role"] == "tool" else None, own) for own in messages)
    return [{"name": name, **own} if name else own for name, own in named]
