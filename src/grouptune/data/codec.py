"""Text and chats <-> token ids."""

import json
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer, normalizers
from transformers import PreTrainedTokenizerBase

from grouptune.data.chats import images_in, without_images
from grouptune.data.images import ImageCodec
from grouptune.episodes import Chat, Image
from grouptune.errors import InputError, first_line

log = logging.getLogger(__name__)

# A Unicode noncharacter. Put inside the text of a control token, it stops the tokenizer from matching
# that token. It is removed before the text is split into ordinary tokens.
BREAK = "\ufdd0"


class Codec:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        stop_ids: frozenset[int],
        template_kwargs: Mapping[str, Any] | None = None,
        embedded: int | None = None,  # how many ids the model knows
        images: ImageCodec | str = "the model takes no images",  # or why there is none
    ) -> None:
        self.tokenizer = tokenizer
        self._images = images if isinstance(images, ImageCodec) else None
        self._why_no_images = images
        self.has_chat_template = bool(tokenizer.chat_template)
        self._needs_parts = False
        self._template_kwargs = dict(template_kwargs or {})
        self._embedded = embedded
        for name in self._template_kwargs:
            if not re.search(rf"\b{re.escape(name)}\b", str(tokenizer.chat_template)):
                log.warning(f"data.chat_template_kwargs has {name!r}, which the chat template does not use.")
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        special |= set(tokenizer.all_special_tokens) | ({self._images.mark} if self._images else set())

        exchange = self._sample_exchange()
        closing = self.closing = exchange.rpartition("Answer.")[2]  # of an assistant's turn
        self.stop_ids = stop_ids
        # A base model that was given a chat template does not declare the token that ends a turn.
        if turn_end := _any_token_pattern(special).search(closing):
            self.stop_ids |= {tokenizer.convert_tokens_to_ids(turn_end[0])}
        # Or it has no such token, and spells the end of a turn out in ordinary ones.
        self.turn_ends_in_token = bool(turn_end)
        self.stop_strings = [] if turn_end or not closing.strip() else [closing.strip()]

        self._hidden_ids = self.stop_ids | {tokenizer.pad_token_id}
        self._control = _any_token_pattern(special)
        # An answer may use special tokens as tags, as the sampler can; only those that frame turns are text.
        framing = {token for token in special if token in exchange and f"</{token.strip('</>')}>" not in special}
        framing |= {self._images.mark} if self._images else set()
        framing |= {token for token in special if tokenizer.convert_tokens_to_ids(token) in self._hidden_ids}
        self._control_in_answers = _any_token_pattern(framing | special & {tokenizer.bos_token})
        marked, bare = (tokenizer.encode("a", add_special_tokens=add) for add in (True, False))
        self._wants_bos = marked[:1] == [tokenizer.bos_token_id] != bare[:1]

    def require_images(self) -> ImageCodec:
        if self._images is None:
            raise InputError(f'there is an image, but {self._why_no_images}. images.column = "" leaves a column out.')
        return self._images

    def escape(self, text: str, in_answer: bool = False) -> str:
        """Escape the control tokens in `text`, so that they are tokenized as ordinary text."""
        control = self._control_in_answers if in_answer else self._control
        return control.sub(lambda match: match[0][0] + BREAK + match[0][1:], text)

    def render(
        self, chat: Chat, as_prompt: bool, may_continue: bool = True, tools: Sequence[Any] = (), strict: bool = True
    ) -> str:
        """Apply the chat template to `chat`, and return the text.

        With `as_prompt`, the text opens an assistant turn, or leaves open the one that the chat ends in. `tools` are
        JSON schemas. With `strict`, a template that leaves out tools or their calls is refused.
        """
        escaped = [self._escape_all(message, message["role"] == "assistant") for message in without_images(chat)]
        continued = as_prompt and may_continue and chat[-1]["role"] == "assistant"
        try:
            text = self._apply_template(
                escaped, as_prompt and not continued, continued, self._escape_all(list(tools), False)
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the chat template refuses these messages: {first_line(error)}") from None
        calls = [call for message in chat for call in message.get("tool_calls") or ()]
        for item in [*tools, *calls] if strict else ():
            if self.escape(str(item.get("function", item).get("name", ""))) not in text:
                raise InputError("the chat template leaves out tools or their calls; set model.chat_template")
        return self._images.expand(text, images_in(chat)) if self._images else text

    def encode(self, text: str, images: Sequence[Image] = ()) -> tuple[int, ...]:
        """Tokenize the start of a sequence, with exactly one BOS if the model wants one."""
        ids = self._images.tag(self._ids(text), images) if self._images else self._ids(text)
        if self._wants_bos and ids[:1] != (self.tokenizer.bos_token_id,):
            return (self.tokenizer.bos_token_id, *ids)
        return ids

    def encode_after(self, prompt: str, completion: str) -> tuple[int, ...]:
        """Tokenize `completion` so that its ids follow the prompt's own, even if a token would span the boundary."""
        # Encoded alone, a completion can gain the space that SentencePiece puts at the start of a text.
        for before in (prompt, "\n"):
            head, whole = self._ids(before), self._ids(before + completion)
            if whole[: len(head)] == head:
                return whole[len(head) :]
        return self._ids(completion)

    def decode(self, ids: Sequence[int]) -> str:
        """Decode `ids` without stop and pad tokens. Other special tokens stay, for rewards that look for them."""
        kept = [token for token in ids if token not in self._hidden_ids]
        return str(self.tokenizer.decode(kept, clean_up_tokenization_spaces=False))

    def show(self, tokens: Sequence[int]) -> str:
        """Decode `tokens` for display, with all special tokens, and an image as "[N image tokens]"."""
        runs = ((is_image, list(run)) for is_image, run in groupby(tokens, key=lambda token: token < 0))
        return "".join(
            f"[{len(run)} image tokens]" if is_image else self.tokenizer.decode(run) for is_image, run in runs
        )

    def _ids(self, text: str) -> tuple[int, ...]:
        if half := re.search("[\\ud800-\\udfff]", text):
            raise InputError(f"the text holds {half[0]!a}, which is half of a character, such as a cut emoji")
        if BREAK in text and self.tokenizer.is_fast:
            ids = self._break_remover.encode(text, add_special_tokens=False).ids
        else:
            ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if self._embedded and max(ids, default=0) >= self._embedded:
            raise InputError(f"the model has no embedding for the token {self.tokenizer.decode([max(ids)])!r}")
        return tuple(ids)

    @cached_property
    def _break_remover(self) -> Tokenizer:
        """A copy of the tokenizer that matches special tokens first, and then deletes the BREAK characters."""
        definition = json.loads(self.tokenizer.backend_tokenizer.to_str())
        for token in definition["added_tokens"]:
            token["normalized"] &= not token["special"]
        twin = Tokenizer.from_str(json.dumps(definition))
        remove = normalizers.Replace(BREAK, "")
        twin.normalizer = normalizers.Sequence([remove, twin.normalizer]) if twin.normalizer else remove
        return twin

    def _escape_all(self, value: Any, in_answer: bool) -> Any:
        if isinstance(value, Mapping):
            # Arrow fills in None for the keys that only other messages have.
            return {key: self._escape_all(item, in_answer) for key, item in value.items() if item is not None}
        if isinstance(value, list):
            return [self._escape_all(item, in_answer) for item in value]
        return self.escape(value, in_answer) if isinstance(value, str) else value

    def _apply_template(self, chat: Chat, open_turn: bool, continued: bool, tools: Sequence[Any] = ()) -> str:
        if self._needs_parts:
            chat = [
                {**m, "content": [{"type": "text", "text": m["content"]}]} if isinstance(m["content"], str) else m
                for m in chat
            ]
        return str(
            self.tokenizer.apply_chat_template(
                chat,
                tools=tools or None,
                tokenize=False,
                add_generation_prompt=open_turn,
                continue_final_message=continued,
                **self._template_kwargs,
            )
        )

    def _sample_exchange(self) -> str:
        if not self.has_chat_template:
            return ""
        chat = [{"role": "user", "content": "Question?"}, {"role": "assistant", "content": "Answer."}]
        with suppress(TemplateError, TypeError, ValueError):
            exchange = self._apply_template(chat, open_turn=False, continued=False)
            if "Question?" in exchange and "Answer." in exchange:
                return exchange
        # Some vision models' templates read only lists of parts, and silently drop plain text.
        self._needs_parts = "image" in str(self.tokenizer.chat_template)
        try:
            return self._apply_template(chat, open_turn=False, continued=False)
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the chat template fails on a simple exchange: {first_line(error)}") from None


def _any_token_pattern(tokens: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
