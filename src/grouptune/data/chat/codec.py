"""Turn text and chats into token ids, and token ids back into text."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any

from tokenizers import Tokenizer, normalizers
from transformers import PreTrainedTokenizerBase

from grouptune.core.episodes import THINK_TAGS, Chat, Image, ReasoningMarks, map_images
from grouptune.core.errors import InputError
from grouptune.data.chat.chat_template import TAG, ChatTemplate
from grouptune.data.chat.messages import FALLBACK_ROLES, ROLES, images_in, with_reasoning_as_field, without_images
from grouptune.data.chat.template_marks import any_token_pattern, find_reasoning_marks, find_turn_ends, framing_tokens
from grouptune.data.images.placeholders import ImageCodec

log = logging.getLogger(__name__)

# A Unicode noncharacter. Put inside the text of a control token, it stops the tokenizer from matching
# that token. It is removed before the text is split into ordinary tokens.
BREAK = "\ufdd0"
MEDIA_OR_END = re.compile(r"(?:[be]o[sia]|pad|.*(?:image|video|audio).*)_token")  # as tokenizers name them
FIRST_TRY = 2**15  # characters to tokenize first, of a text that may be far over a limit
LARGEST_JUMP = 32  # the most that a try grows over the last, since a text's start may have unusually few tokens
SPARE_TOKENS = 1024  # to keep beyond the limit, because a cut can change the tokens of the word that it falls in


@dataclass(frozen=True)
class TemplateInputs:
    """The tools and variables that a chat template is given beside the messages."""

    tools: Sequence[Any] = ()  # JSON schemas
    kwargs: Mapping[str, Any] = field(default_factory=dict)  # a row's own, which override the recipe's


NO_INPUTS = TemplateInputs()


class Codec:
    """Tokenizes and decodes for one model, with its chat template, its stop tokens and its image placeholders.

    Text from data or from a model is escaped, so that it cannot end a turn or pose as an image.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        stop_ids: frozenset[int],
        template_kwargs: Mapping[str, Any] | None = None,
        embedded: int | None = None,  # how many ids the model knows
        images: ImageCodec | str = "the model takes no images",  # or why there is none
        context_length: int | None = None,
    ) -> None:
        self.tokenizer, self.context_length = tokenizer, context_length
        self._images = images if isinstance(images, ImageCodec) else None
        self._why_no_images = images
        self.has_chat_template = bool(tokenizer.chat_template)
        self._embedded = embedded
        self._ids = lru_cache(1)(self._tokenize)  # a prompt is tokenized again to find where its answer starts
        self.template = ChatTemplate(tokenizer, template_kwargs or {})
        for name in template_kwargs or ():
            if not self.template.mentions(name):
                log.warning(f"data.chat_template_kwargs has {name!r}, which the chat template does not use.")
        added = tokenizer.added_tokens_decoder
        self._special = {token.content for token in added.values() if token.special} | {*tokenizer.all_special_tokens}
        self._special |= {self._images.mark} if self._images else set()
        # Some tokenizers do not call their role and end tokens special.
        self._tags = self._special | {token.content for token in added.values() if TAG.fullmatch(token.content)}
        self._any_tag = any_token_pattern(self._tags)

        ends = self.turn_ends = find_turn_ends(self.template, self._tags)
        # A base model that was given a chat template does not declare the tokens that end a turn.
        self.stop_ids = stop_ids | {tokenizer.convert_tokens_to_ids(end) for end in (ends.answer, ends.call) if end}
        self._stop_tokens = {added[stop].content for stop in self.stop_ids if stop in added}
        self.stop_pattern = any_token_pattern(self._stop_tokens & self._tags)
        # Some templates have no stop token, and end a turn with ordinary text.
        self.stop_strings = [] if ends.answer or not ends.closing.strip() else [ends.closing.strip()]
        self._hidden_ids = self.stop_ids | {tokenizer.pad_token_id}
        marked, bare = (tokenizer.encode("a", add_special_tokens=add) for add in (True, False))
        self._wants_bos = marked[:1] == [tokenizer.bos_token_id] != bare[:1]

    def require_images(self, advice: str = "Use a vision-language model.") -> ImageCodec:
        """Return the codec for images, or raise InputError that says why this model has none."""
        if self._images is None:
            raise InputError(f"there is an image, but {self._why_no_images}. {advice}")
        return self._images

    def with_read_images(self, chat: Chat) -> Chat:
        """Return the chat with an `Image` in place of each PIL image, or file's bytes, that its image parts hold."""
        return map_images(chat, lambda picture: {"type": "image", "image": self.require_images().keep(picture)})

    @cached_property
    def reasoning_marks(self) -> ReasoningMarks | None:
        """Return the marks that the chat template puts around reasoning, if it has any."""
        return find_reasoning_marks(self.template) if self.has_chat_template else None

    def escape(self, text: str, frame: str = "") -> str:
        """Escape the tokens in `text` that delimit turns or stand for images, so that they are tokenized as text.

        `frame` is the user's prompt template that `text` goes into. Special tokens that occur in it are escaped too.
        """
        if not self._any_tag.search(text):
            return text

        def escaped(match: re.Match[str]) -> str:
            token = match[0]
            is_control = token in self.control_tokens or (token in frame and token in self._special)
            return token[0] + BREAK + token[1:] if is_control else token

        return self._any_tag.sub(escaped, text)

    def escape_all(self, value: Any) -> Any:
        """Return a copy of nested lists and objects in which every text is escaped."""
        if isinstance(value, str):
            return self.escape(value)
        if isinstance(value, list | tuple):
            return [self.escape_all(item) for item in value]
        if isinstance(value, dict | Mapping):
            return {self.escape_all(key): self.escape_all(item) for key, item in value.items()}
        return value

    def adapted(self, chat: Chat, is_prompt: bool = False) -> Chat:
        """Return the chat with its roles and its reasoning converted to the form that the chat template expects."""
        if not self.has_chat_template:
            raise InputError("these are chat messages, but the model has no chat template; set model.chat_template")
        template, chat = self.template, list(chat)
        for place, message in enumerate(chat):
            if (role := message["role"]).casefold() in FALLBACK_ROLES:
                role = role.casefold()
                chat[place] = {**message, "role": role if template.tests_for_role(role) else FALLBACK_ROLES[role]}
            elif role not in ROLES and not template.names_role(role):
                raise InputError(
                    f"message {place + 1} has the role {role!r:.60}, which the chat template does not know. "
                    f"The usual ones are {', '.join(ROLES)}"
                )
        if (marks := self.reasoning_marks) and THINK_TAGS.end not in marks.end:
            finished = len(chat) - is_prompt  # a prompt's last message is continued as it stands
            chat[:finished] = map(with_reasoning_as_field, chat[:finished])
        return chat

    def render(self, chat: Chat, as_prompt: bool, may_continue: bool = True, inputs: TemplateInputs = NO_INPUTS) -> str:
        """Apply the chat template to `chat`, and return the text.

        With `as_prompt`, the text opens an assistant turn, or leaves open the one that the chat ends in.
        """
        continued = as_prompt and may_continue and chat[-1]["role"] == "assistant"
        messages, tools, kwargs = self.escape_all([without_images(chat), inputs.tools, inputs.kwargs])
        text = self.template.apply(messages, as_prompt and not continued, continued, tools, kwargs)
        return self._images.expand(text, images_in(chat)) if self._images else text

    def shortened(self, text: str, limit: int | None, images: Sequence[Image] = (), from_end: bool = False) -> str:
        """Cut a text that is several times over `limit` tokens down to its start or end, and leave others whole.

        Tokenizing all of it would take seconds and gigabytes. The part that is kept is still over the limit, and has
        the same tokens up to there. Counting characters would not do: a token may have any length.
        """
        size, part = FIRST_TRY, text
        while limit and 4 * size < len(text):
            if (count := len(self._ids(trial := text[-size:] if from_end else text[:size]))) > limit + SPARE_TOKENS:
                part = trial
                break
            size = int(size * min(LARGEST_JUMP, 1.25 * (limit + SPARE_TOKENS) / max(1, count)))
        if len(part) < len(text) and any(part.count(image.text) < text.count(image.text) for image in images):
            raise InputError(f"the text has {len(text):,} characters, and keeping {limit} tokens would cut an image")
        return part

    def encode(self, text: str, images: Sequence[Image] = (), limit: int | None = None) -> tuple[int, ...]:
        """Tokenize the start of a sequence, with exactly one BOS if the model wants one.

        A text of more than `limit` tokens still gives more than `limit` ids, but only the first `limit` are reliable.
        """
        text = self.shortened(text, limit, images)
        ids = self._images.tag(self._ids(text), images) if self._images else self._ids(text)
        if self._wants_bos and ids[:1] != (self.tokenizer.bos_token_id,):
            return (self.tokenizer.bos_token_id, *ids)
        return ids

    def encode_after(self, prompt: str, completion: str, limit: int | None = None) -> tuple[int, ...]:
        """Tokenize `completion` so that its ids follow the prompt's own, even if a token would span the boundary."""
        prompt, completion = self.shortened(prompt, limit, from_end=True), self.shortened(completion, limit)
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

    def spelt_out(self, tokens: Sequence[int]) -> list[str]:
        """Return the special tokens that appear as ordinary text in `tokens`. On a screen the two look the same."""
        added = self.tokenizer.added_tokens_decoder
        runs = groupby(tokens, key=lambda token: token >= 0 and token not in added)
        texts = (self.tokenizer.decode(list(run)) for is_ordinary, run in runs if is_ordinary)
        return sorted({tag for text in texts for tag in self._any_tag.findall(text)})

    @cached_property
    def control_tokens(self) -> set[str]:
        """Return the tokens that are escaped in data: those that delimit turns or texts, or stand for images."""
        images = self._images.sample_text() if self._images else ""
        tokens = framing_tokens(self.template, self._any_tag, self._special, images)
        if marks := self.reasoning_marks:  # reasoning is either a message of its own, or a block inside a turn
            own = {*self._any_tag.findall(marks.start + marks.end)}
            tokens = tokens | own if marks.bridge else tokens - own
        named = {token for name, token in self.tokenizer.special_tokens_map.items() if MEDIA_OR_END.match(name)}
        return tokens | named | self._stop_tokens | ({self._images.mark} if self._images else set())

    def _tokenize(self, text: str) -> tuple[int, ...]:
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
        """Make a copy of the tokenizer that matches special tokens first, and then deletes the BREAK characters."""
        definition = json.loads(self.tokenizer.backend_tokenizer.to_str())
        for token in definition["added_tokens"]:
            token["normalized"] &= token["content"] not in self._tags
        twin = Tokenizer.from_str(json.dumps(definition))
        remove = normalizers.Replace(BREAK, "")
        twin.normalizer = normalizers.Sequence([remove, twin.normalizer]) if twin.normalizer else remove
        return twin
