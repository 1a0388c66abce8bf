"""Tokenize what lies between one sampled turn and the next, as the chat template writes them."""

import re
from collections.abc import Mapping
from typing import Any

from grouptune.core.episodes import Chat, Episode, Image, Stop
from grouptune.core.errors import InputError
from grouptune.core.samples import content_text
from grouptune.data.chat.chat_template import shared_length
from grouptune.data.chat.codec import Codec, TemplateInputs
from grouptune.data.chat.messages import images_in

MARK = "qzxTurnEndsHere"


def next_prompt(
    codec: Codec, turn: Episode, messages: Chat, template_kwargs: Mapping[str, Any] | None = None
) -> tuple[tuple[int, ...], tuple[Image, ...]]:
    """Return the token ids and the images of the prompt that continues a sampled turn with more messages."""
    return turn.tokens + turn_separator_ids(codec, turn, messages, template_kwargs), turn.images + images_in(messages)


def turn_separator_ids(
    codec: Codec, turn: Episode, observation: Chat, template_kwargs: Mapping[str, Any] | None = None
) -> tuple[int, ...]:
    """Return the token ids that close a sampled turn, give the observation, and open the next assistant turn.

    The real history is not rendered: a template may rewrite it, as Qwen3's drops earlier reasoning. If the ids
    overflow the model's context, they may lack their end.
    """
    if not codec.has_chat_template and not images_in(observation):
        return codec.encode_after("\n", "\n" + plain_text(codec, observation), codec.context_length)
    stand_in: dict[str, Any] = {"role": "assistant", "content": MARK}
    if is_tool_result := observation[0]["role"] == "tool":  # templates may demand the call that it answers
        function = {"name": observation[0].get("name", "unknown"), "arguments": {"argument": MARK}}
        calls = [{"type": "function", "function": function}]
        if codec.template.needs_call_ids:
            ids = [f"call{number:05}" for number in range(len(observation))]  # Mistral's have nine characters
            calls = [{**calls[0], "id": own} for own in ids]
            observation = [{"tool_call_id": own, **message} for own, message in zip(ids, observation, strict=True)]
        stand_in |= {"content": "", "tool_calls": calls}
    chat = [{"role": "user", "content": "?"}, stand_in, *observation]
    inputs = TemplateInputs(kwargs=template_kwargs or {})
    rendered = codec.render(chat, as_prompt=True, may_continue=False, inputs=inputs)
    texts = [content_text(message["content"], image=" ") for message in observation]
    own = sum(text.count(MARK) for text in texts)
    before, after = MARK, MARK.join(rendered.split(MARK)[-1 - own :])
    # A template may escape or trim the text, so look for only one word of it.
    if (word := re.search("[a-zA-Z0-9]+", texts[-1])) and word[0] not in after:
        raise InputError(f"the chat template leaves out a message of the role {observation[-1]['role']!r}")

    ends = [*codec.stop_strings, *codec.tokenizer.convert_ids_to_tokens(sorted(codec.stop_ids))]
    end = min((end for end in ends if end and end in after), key=after.index, default="")
    spelt_out = turn.stop is Stop.STRING and any(s in codec.decode(turn.loss_tokens) for s in codec.stop_strings)
    # GLM stops at the token that opens the next message, and the policy may have chosen another role's.
    is_closed = end in codec.turn_ends.closing or codec.tokenizer.convert_ids_to_tokens(list(turn.tokens[-1:])) == [end]
    if end and ((turn.stop is Stop.TOKEN and is_closed) or spelt_out):
        before, after = end, after.partition(end)[2]
    elif is_tool_result and end:  # the rest of the stand-in's call
        after = after[after.index(end) :]
    elif is_tool_result:  # only the last turn of a chat ends in a stop token
        rest_of_call = codec.render(chat[:2], as_prompt=False, inputs=inputs).rpartition(MARK)[2]
        after = after[shared_length(rest_of_call, after) :]
    tokens, images = codec.encode_after(before, after, codec.context_length), images_in(observation)
    overflows = codec.context_length and len(tokens) > codec.context_length
    return codec.require_images().tag(tokens, images) if images and not overflows else tokens


def plain_text(codec: Codec, messages: Chat) -> str:
    """Join the texts of messages, a line for each, for a model without a chat template."""
    return "".join(codec.escape(message["content"]) + "\n" for message in messages)
