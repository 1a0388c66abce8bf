"""Turns sampled token ids into an assistant's message, when they are finished and while they are being written."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from grouptune.core.episodes import THINK_TAGS, Episode, ReasoningMarks, Stop
from grouptune.core.errors import first_line
from grouptune.data.chat.call_formats import response_template
from grouptune.data.chat.call_reader import PROMPT_END
from grouptune.data.chat.codec import Codec
from grouptune.engine.sampling.completions import Request
from grouptune.engine.sampling.draws import random_key
from grouptune.server.calls import ChatCall
from grouptune.server.chat_model import ChatModel

TEXT_FIELDS = ("reasoning_content", "content")
BROKEN = "\N{REPLACEMENT CHARACTER}"


@dataclass(frozen=True)
class Choice:
    """One finished answer to a call."""

    episode: Episode  # only its sampled tokens carry loss, and not the opening of a required call
    message: dict[str, Any]  # in the form of a call's own messages
    finish_reason: Literal["stop", "length", "tool_calls"]
    problem: Exception | None = None  # why its tool call could not be read. The message then has it as text


class _Splitter:
    """Sorts an answer's text into reasoning and content as it comes, up to where `call_start` finds a tool call."""

    def __init__(self, codec: Codec, marks: ReasoningMarks | None, call_start: Mapping[str, Any] | None) -> None:
        self._marks, self._has_call, self._texts = marks, False, dict.fromkeys(TEXT_FIELDS, "")
        self._parser: Any = marks and codec.tokenizer.get_response_parser(
            response_template(call_start, marks), prefix=""
        )

    def feed(self, text: str, is_last: bool = False) -> dict[str, str]:
        """Take more text, and return the reasoning and the content so far, without what may be the start of a mark."""
        if not self._marks:
            self._texts["content"] += text
            return dict(self._texts)
        events = [] if self._has_call else self._parser.feed(text) + (self._parser.finalize()[1] if is_last else [])
        for event in events:
            self._has_call |= event["field"] not in TEXT_FIELDS
            if event["type"] == "region_chunk" and not self._has_call:
                self._texts[event["field"]] += event["text"]
        reasoning, content = (self._texts[field].strip() for field in TEXT_FIELDS)
        for header in (self._marks.bridge.strip(), self._marks.answer_start.strip()):
            may_be_header = header.startswith(content) and (self._has_call or not is_last)
            content = "" if may_be_header else content.removeprefix(header).strip()
        return dict(zip(TEXT_FIELDS, (reasoning, content), strict=True))


class AnswerReader:
    """Reads the answers to one call. The last `opening` tokens of its prompt begin each answer."""

    def __init__(self, model: ChatModel, call: ChatCall, prompt: Sequence[int], opening: int) -> None:
        codec, start = model.codec, len(prompt) - opening
        self.codec, self._model, self._call = codec, model, call
        self._prompt, self.opening = prompt[:start], prompt[start:]
        self._calls = model.call_reader if call.inputs.tools else None
        self._marks = marks = codec.reasoning_marks or (THINK_TAGS if self._calls else None)
        is_reasoning = marks and marks.is_opened_by(codec.show(self._prompt[-PROMPT_END:]))
        self.lead_in = marks.start.strip() if marks and is_reasoning else ""
        self.endings = [*call.stop, *codec.stop_strings, codec.turn_ends.before_stop]  # none of which the client gets

    def choice(self, episode: Episode, request: Request) -> Choice:
        """Read a finished answer. One that was cut off, or whose tool call is malformed, is all text."""
        turn = replace(episode, loss_positions=tuple(range(len(self._prompt), len(episode.tokens))))
        is_cut, calls, problem = episode.stop is Stop.LENGTH, [], None
        try:
            calls = [] if is_cut else self._tool_calls(turn, request.key)
        except Exception as error:  # each format's parser has its own
            problem = ValueError(f"The tool call is malformed: {first_line(error)}")
        text = self._model.text_of(turn)
        text = text[: min((text.index(stop) for stop in self._call.stop if stop in text), default=None)]
        fields = {**self.splitter(ends_at_call=bool(calls)).feed(self.lead_in + text, True), "tool_calls": calls}
        message = {"role": "assistant", "content": ""} | {name: value for name, value in fields.items() if value}
        return Choice(episode, message, "tool_calls" if calls else "length" if is_cut else "stop", problem)

    def splitter(self, ends_at_call: bool) -> _Splitter:
        """Make a splitter for the text of one answer."""
        return _Splitter(self.codec, self._marks, self._calls.call_start if self._calls and ends_at_call else None)

    def _tool_calls(self, turn: Episode, key: int) -> list[dict[str, Any]]:
        parsed = self._calls.read(self._prompt, turn.loss_tokens, self._call.inputs.tools) if self._calls else {}
        found, calls = parsed.get("tool_calls") or [], []
        for place, call in enumerate(found if isinstance(found, list) else [found]):
            name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if not isinstance(name, str) or not isinstance(arguments, dict):
                raise ValueError("it needs a name, and its arguments as an object")
            # NaN or half of a character would be refused when the client sends the call back.
            json.dumps([name, arguments], allow_nan=False, ensure_ascii=False).encode()
            own_id = f"{random_key(key, hash(turn.tokens), place) % 16**9:09x}"  # Mistral's have nine characters
            calls.append({"id": own_id, "type": "function", "function": {"name": name, "arguments": arguments}})
        return calls if self._call.body.parallel_tool_calls else calls[:1]


class TextStream:
    """Follows an answer that is being written, and gives each piece of its text once no later token can change it.

    It holds back half a character, what may become a stop string, and all from the first tool call on.
    """

    def __init__(self, reader: AnswerReader) -> None:
        self._reader, self._splitter = reader, reader.splitter(ends_at_call=True)
        self._tokens, self._held = list(reader.opening), reader.lead_in
        self._context = self._decoded = 0  # a token's text depends on those before it, from `_context` on
        self._sent = dict.fromkeys(TEXT_FIELDS, 0)

    def feed(self, tokens: Sequence[int]) -> dict[str, str]:
        """Take the answer's next tokens, and return the text that can now be sent, by field."""
        text = self._held + self._decode(tokens)
        end = len(text) - max(_overlap(text, ending) for ending in self._reader.endings)
        self._held = text[end:]
        return self.rest(self._splitter.feed(text[:end]))

    def rest(self, message: Mapping[str, Any]) -> dict[str, str]:
        """Return the text of a message that has not been sent yet, by field, and count it as sent."""
        new = {field: message.get(field, "")[self._sent[field] :] for field in TEXT_FIELDS}
        self._sent = {field: self._sent[field] + len(text) for field, text in new.items()}
        return {field: text for field, text in new.items() if text}

    def _decode(self, tokens: Sequence[int]) -> str:
        self._tokens += tokens
        decode = self._reader.codec.decode
        before, text = decode(self._tokens[self._context : self._decoded]), decode(self._tokens[self._context :])
        if len(text) <= len(before) or text.endswith(BROKEN):
            return ""
        self._context, self._decoded = self._decoded, len(self._tokens)
        return text[len(before) :]


def _overlap(text: str, ending: str) -> int:
    """Return the length of the longest end of `text` with which `ending` begins."""
    return next((size for size in range(min(len(text), len(ending)), 0, -1) if text.endswith(ending[:size])), 0)
