"""Turns sampled token ids into an assistant's message, when they are finished and while they are being written."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from grouptune.core.episodes import THINK_TAGS, Episode, Stop
from grouptune.core.errors import first_line
from grouptune.data.chat.call_formats import response_template
from grouptune.data.chat.call_reader import PROMPT_END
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
        """Read a finished answer. One that was cut off, or whose tool call is malformed, is plain text."""
        turn = replace(episode, loss_positions=tuple(range(len(self._prompt), len(episode.tokens))))
        text, problem = self._before_stop(self._model.text_of(turn)), None
        if self._calls and episode.stop is not Stop.LENGTH:
            try:
                if message := self._with_calls(turn, request.key):
                    return Choice(episode, message, "tool_calls")
            except Exception as error:  # each format's parser has its own
                problem = ValueError(f"The tool call is malformed: {first_line(error)}")
        texts = {"content": text}
        if parser := self.parser(finds_calls=False):
            parser.feed(self.lead_in + text)
            texts = self.tidied(parser.finalize()[0])
        reason: Literal["stop", "length"] = "length" if episode.stop is Stop.LENGTH else "stop"
        return Choice(episode, {"role": "assistant", "content": "", **texts}, reason, problem)

    def parser(self, finds_calls: bool) -> Any:
        """Make a streaming parser that tells reasoning from content, or return None if all text is content."""
        if not self._marks:
            return None
        calls = self._calls.call_start if self._calls and finds_calls else None
        return self.codec.tokenizer.get_response_parser(response_template(calls, self._marks), prefix="")

    def tidied(self, parsed: Mapping[str, Any], is_finished: bool = True) -> dict[str, str]:
        """Return a parser's reasoning and content without the white space and the headers around them."""
        assert self._marks
        reasoning, content = (str(parsed.get(field, "")).strip() for field in TEXT_FIELDS)
        for header in (self._marks.bridge.strip(), self._marks.answer_start.strip()):
            may_be_header = not is_finished and header.startswith(content)
            content = "" if may_be_header else content.removeprefix(header).strip()
        return {field: text for field, text in zip(TEXT_FIELDS, (reasoning, content), strict=True) if text}

    def _before_stop(self, text: str) -> str:
        return text[: min((text.index(stop) for stop in self._call.stop if stop in text), default=None)]

    def _with_calls(self, turn: Episode, key: int) -> dict[str, Any] | None:
        assert self._calls
        parsed = self._calls.read(self._prompt, turn.loss_tokens, self._call.inputs.tools)
        if not (found := parsed.get("tool_calls")):
            return None
        calls = []
        for place, call in enumerate(found if isinstance(found, list) else [found]):
            name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if not isinstance(name, str) or not isinstance(arguments, dict):
                raise ValueError("it needs a name, and its arguments as an object")
            own_id = f"{random_key(key, hash(turn.tokens), place) % 16**9:09x}"  # Mistral's have nine characters
            calls.append({"id": own_id, "type": "function", "function": {"name": name, "arguments": arguments}})
        reasoning = parsed.get("reasoning_content") or parsed.get("thinking") or ""
        texts = self.tidied({"reasoning_content": reasoning, "content": self._before_stop(parsed["content"])})
        calls = calls if self._call.body.parallel_tool_calls else calls[:1]
        return {"role": "assistant", "content": "", **texts, "tool_calls": calls}


class TextStream:
    """Follows an answer that is being written, and gives each piece of its text once no later token can change it.

    It holds back half a character, what may become a stop string, and all from the first tool call on.
    """

    def __init__(self, reader: AnswerReader) -> None:
        self._reader, self._parser = reader, reader.parser(finds_calls=True)
        self._tokens = list(reader.opening)
        self._context = self._decoded = 0  # a token's text depends on those before it, from `_context` on
        self._held, self._has_call = reader.lead_in, False
        self._texts = dict.fromkeys(TEXT_FIELDS, "")
        self._sent = dict.fromkeys(TEXT_FIELDS, 0)

    def feed(self, tokens: Sequence[int]) -> dict[str, str]:
        """Take the answer's next tokens, and return the text that can now be sent, by field."""
        if self._has_call:
            return {}
        text = self._held + self._decode(tokens)
        end = len(text) - max(_overlap(text, ending) for ending in self._reader.endings)
        text, self._held = text[:end], text[end:]
        if not self._parser:
            self._sent["content"] += len(text)
            return {"content": text} if text else {}
        for event in self._parser.feed(text):
            self._has_call |= event["field"] not in TEXT_FIELDS
            if event["type"] == "region_chunk" and not self._has_call:
                self._texts[event["field"]] += event["text"]
        return self.rest(self._reader.tidied(self._texts, is_finished=False))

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
