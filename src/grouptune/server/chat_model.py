"""Gathers what the server needs to turn a call into token ids, and sampled ids into a message."""

import os
import re
from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache

from transformers.convert_slow_tokenizer import bytes_to_unicode

from grouptune.core.episodes import Episode
from grouptune.core.errors import InputError
from grouptune.data.chat.assistant_turns import TurnWriter
from grouptune.data.chat.call_reader import CallReader, Format
from grouptune.data.chat.chat_template import ASKING, CALL, CALLING
from grouptune.data.chat.codec import Codec, TemplateInputs
from grouptune.server import limits
from grouptune.server.calls import ChatCall
from grouptune.tree.prefix_tree import common_length

BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}  # in a byte-level vocabulary
ANY_ARGUMENTS: tuple[dict[str, str], ...] = ({}, {"a": "a"})


class ChatModel:
    """Owns the text side of a served model: its name, its codec, and the format in which it calls tools.

    `text_of` decodes a sampled turn. `response_template` names the format of tool calls, if it is not to be detected.
    """

    def __init__(
        self,
        codec: Codec,
        family: str,
        text_of: Callable[[Episode], str],
        response_template: Format | None = None,
        name: str = "",
    ) -> None:
        if not codec.has_chat_template:
            raise InputError("the model has no chat template, so it cannot answer messages; set model.chat_template")
        self.codec, self.text_of, self._family, self._format = codec, text_of, family, response_template
        self.name = name or os.path.basename(os.path.normpath(codec.tokenizer.name_or_path))
        self.context_length = codec.context_length or limits.CONTEXT
        self._openings, self.token_bytes = lru_cache(64)(self._find_opening), cache(self._find_bytes)

    @cached_property
    def call_reader(self) -> CallReader:
        """The parser of this model's tool calls. Reading it raises InputError if their format is not known."""
        return CallReader(self.codec, self._family, self._format)

    def prompt(self, call: ChatCall) -> tuple[int, ...]:
        """Render and tokenize a call's messages, and open an answer. What overflows the context may lack its end."""
        text = self.codec.render(call.messages, as_prompt=True, may_continue=False, inputs=call.inputs)
        return self.codec.encode(text, call.images, self.context_length)

    def call_opening(self, call: ChatCall) -> tuple[int, ...]:
        """Return the tokens with which an answer must begin, if `tool_choice` requires a tool call."""
        names = tuple(call.required_tools)
        return self._openings(names, tuple(call.inputs.kwargs.items())) if names else ()

    def stock_ids(self, tokens: Sequence[int]) -> list[int]:
        """Return token ids as the model's own processor gives them, with its placeholder for each token of an image."""
        if min(tokens) >= 0:
            return list(tokens)
        placeholder = self.codec.tokenizer.convert_tokens_to_ids(self.codec.require_images().mark)
        return [token if token >= 0 else placeholder for token in tokens]

    def _find_bytes(self, token: int) -> bytes:
        """Return the bytes that a token adds to a text, which may be only a part of a character."""
        tokenizer, before = self.codec.tokenizer, self.codec.encode_after("\n", "a")
        # After another token, since SentencePiece drops the space with which a text begins.
        head, text = (tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in (before, [*before, token]))
        if "\N{REPLACEMENT CHARACTER}" in text:
            name = tokenizer.convert_ids_to_tokens(token)
            if byte := re.fullmatch("<0x(..)>", name):
                return bytes.fromhex(byte[1])
            if all(character in BYTE_OF for character in name):
                return bytes(BYTE_OF[character] for character in name)
        return text[len(head) :].encode()

    def _find_opening(self, names: tuple[str, ...], kwargs: tuple[tuple[str, object], ...]) -> tuple[int, ...]:
        """Return the tokens that all calls of these tools begin with, as the chat template writes them."""
        writer, turns = TurnWriter(self.codec, TemplateInputs(kwargs=dict(kwargs))), []
        for name in names:
            for arguments, own_id in zip(ANY_ARGUMENTS, ("a" * 9, "b" * 9), strict=True):
                call = {**CALL, "id": own_id, "function": {"name": name, "arguments": arguments}}
                exchange = writer.exchange([ASKING], [{**CALLING, "tool_calls": [call]}])
                turns.append(self.codec.encode_after(exchange.prompt, exchange.written))
        return turns[0][: common_length(min(turns), max(turns))]
