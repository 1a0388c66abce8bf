"""Writes answers as the JSON objects of OpenAI's protocol, whole or as the chunks of a stream."""

import json
import secrets
import time
from collections.abc import Iterator, Mapping
from typing import Any

from grouptune.server.answers import TextStream
from grouptune.server.dispatcher import Exchange, LiveCompletion

IMPOSSIBLE = -9999.0  # the protocol's log-prob for a probability of 0, since JSON has no infinity
Json = dict[str, Any]


class Reply:
    """Writes the reply to one call: `whole` once it has ended, or `chunks` as often as there may be news."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self._body, self._model = exchange, exchange.call.body, exchange.session.model
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": self._model.name}
        self._streams: list[TextStream] = []
        self._sent: list[int] = []  # the number of tokens of each answer

    def whole(self) -> Json:
        """Return the finished call as a chat.completion."""
        choices = []
        for index, choice in enumerate(self._exchange.choices):
            message = {**choice.message, "refusal": None}
            if calls := _tool_calls(message):
                message |= {"content": message["content"] or None, "tool_calls": calls}
            completion = self._exchange.completions[index]
            tokens = self._tokens(completion, range(len(completion.answer)))
            choices.append({"index": index, "message": message, "finish_reason": choice.finish_reason, **tokens})
        return {**self._head, "object": "chat.completion", "choices": choices, "usage": self._usage(), **self._prompt()}

    def chunks(self, has_ended: bool) -> Iterator[Json]:
        """Yield the chat.completion.chunks for all that was written since the last time."""
        completions = self._exchange.completions
        if not self._streams:
            self._streams, self._sent = [TextStream(self._exchange.reader) for _ in completions], [0] * len(completions)
            for index in range(len(completions)):
                yield self._chunk(index, {"role": "assistant", "content": ""}) | (self._prompt() if not index else {})
        for index, (completion, stream) in enumerate(zip(completions, self._streams, strict=True)):
            new = range(self._sent[index], len(completion.answer) if has_ended else completion.readable)
            self._sent[index] = new.stop
            if has_ended:
                texts = stream.rest(self._exchange.choices[index].message)
            else:
                texts = stream.feed(completion.answer[new.start : new.stop]) if new else {}
            if texts or (new and (self._body.logprobs or self._body.return_token_ids)):
                yield self._chunk(index, texts, **self._tokens(completion, new))
        if has_ended:
            yield from self._last_chunks()

    def _last_chunks(self) -> Iterator[Json]:
        for index, choice in enumerate(self._exchange.choices):
            for place, call in enumerate(_tool_calls(choice.message)):
                yield self._chunk(index, {"tool_calls": [{"index": place, **call}]})
            yield self._chunk(index, {}, finish_reason=choice.finish_reason)
        if self._body.stream_options.include_usage:
            yield {**self._head, "object": "chat.completion.chunk", "choices": [], "usage": self._usage()}

    def _chunk(self, index: int, delta: Mapping[str, Any], **fields: Any) -> Json:
        choice = {"index": index, "delta": delta, "finish_reason": None, "logprobs": None, **fields}
        usage = {"usage": None} if self._body.stream_options.include_usage else {}
        return {**self._head, "object": "chat.completion.chunk", "choices": [choice], **usage}

    def _tokens(self, completion: LiveCompletion, places: range) -> Json:
        """Return the log-probs and the ids of some tokens of an answer, as far as the client asked for them."""
        fields: Json = {"logprobs": None}
        if self._body.logprobs:
            entries = [self._entry(completion.answer[place], completion.logprobs[place]) for place in places]
            for entry, place in zip(entries, places, strict=True):
                likeliest = completion.top_logprobs[place] if self._body.top_logprobs else []
                entry["top_logprobs"] = [self._entry(*pair) for pair in likeliest]
            fields["logprobs"] = {"content": entries, "refusal": None}
        if self._body.return_token_ids:
            fields["token_ids"] = completion.answer[places.start : places.stop]
        return fields

    def _entry(self, token: int, logprob: float) -> Json:
        content = self._model.token_bytes(token)
        return {"token": content.decode(errors="replace"), "logprob": max(logprob, IMPOSSIBLE), "bytes": list(content)}

    def _prompt(self) -> Json:
        if not self._body.return_token_ids:
            return {}
        return {"prompt_token_ids": self._model.stock_ids(self._exchange.completions[0].request.prompt)}

    def _usage(self) -> Json:
        completions = self._exchange.completions
        read, written = len(completions[0].request.prompt), sum(len(each.answer) for each in completions)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": min(each.cached_tokens for each in completions)},
        }


def _tool_calls(message: Mapping[str, Any]) -> list[Json]:
    """Return a message's tool calls with their arguments as JSON text."""
    return [
        {**call, "function": {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
        for call in message.get("tool_calls", ())
        for function in [call["function"]]
    ]
