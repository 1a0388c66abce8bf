"""Normalise a row's chat messages: the usual roles, parsed tool calls, and contents that are text or lists of parts."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from grouptune.core.episodes import Chat, Image, is_missing
from grouptune.core.errors import InputError

IMAGE_KEYS = ("image", "path", "url")  # under which transformers' chats hold an image
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
ROLES = ("system", "user", "assistant", "tool")
SHAREGPT_KEYS = {"from": "role", "value": "content"}
ROLE_ALIASES = {
    **{role: role for role in ROLES},
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function_response"], "tool"),
}
FALLBACK_ROLES = {"developer": "system", "function": "tool"}  # for a template that has no such role
THINK_BLOCK = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


def read_chat(messages: Any, column: str, images: Sequence[Image], read_image: Callable[[Any], Image]) -> Chat:
    """Validate and normalise the messages of `column`.

    The row's `images` fill the empty image parts or, if there are no image parts, start the first user message.
    """
    if not isinstance(messages, list) or not messages:
        raise InputError(f"{column!r} must be a list of messages, not {messages!r:.60}")
    names = [f"message {number} of {column!r}" for number in range(1, len(messages) + 1)]
    messages = list(map(_read_message, messages, names))
    contents = list(map(_parts, messages, names))
    places = [part for parts in contents for part in parts if part["type"] == "image"]
    slots = [part for part in places if part["image"] is None]
    for part in places:
        part["image"] = None if part["image"] is None else read_image(part["image"])
    if places and [part["image"] for part in places] == list(images):  # the column repeats the messages' own
        images = ()
    if images and not places:
        first = next((place for place, message in enumerate(messages) if message["role"] == "user"), None)
        if first is None:
            raise InputError(f"{column!r} has no user message to show the image in")
        slots = [{"type": "image", "image": None} for _ in images]
        contents[first][:0] = slots
    if len(slots) != len(images):
        raise InputError(f"{column!r} has empty places for {len(slots)} images, and the row has {len(images)}")

    for slot, image in zip(slots, images, strict=True):
        slot["image"] = image
    chat = []
    for message, parts in zip(messages, contents, strict=True):
        shown = any(part["type"] == "image" for part in parts)
        if shown and message["role"] == "assistant":
            raise InputError(f"an assistant message of {column!r} holds an image, which a model cannot write")
        chat.append({**message, "content": parts if shown else "".join(part["text"] for part in parts)})
    return chat


def _read_message(given: Any, name: str) -> dict[str, Any]:
    """The message with the usual keys and role, parsed tool calls, and no field that is null."""
    fields = {key: value for key, value in given.items() if value is not None} if isinstance(given, Mapping) else {}
    message = {key if SHAREGPT_KEYS.get(key) in fields else SHAREGPT_KEYS.get(key, key): fields[key] for key in fields}
    if not isinstance(role := message.get("role"), str):
        raise InputError(f"{name} needs a 'role' and a 'content', both text")
    message["role"] = ROLE_ALIASES.get(role.casefold(), role)
    if role.casefold() == "function_call" and not message.get("tool_calls"):  # its text is the calls, as JSON
        calls = _from_json(message.pop("content", None), role)
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]
    if calls := [_read_call(call) for call in read_objects(message, "tool_calls")]:
        message["tool_calls"] = calls
    else:  # templates take the key's presence for a call
        message.pop("tool_calls", None)
    if not all(isinstance(message.get(key, ""), str) for key in REASONING_FIELDS):
        raise InputError(f"the reasoning of {name} must be text")
    if len({message[key] for key in REASONING_FIELDS if message.get(key)}) > 1:
        raise InputError(f"{name} has different reasoning under two of {', '.join(REASONING_FIELDS)}")
    return {"content": "", **message} if calls or reasoning_of(message) else message


def reasoning_of(message: Mapping[str, Any]) -> str:
    """The reasoning in a field of the message, under any of its usual names."""
    return next((message[key] for key in REASONING_FIELDS if message.get(key)), "")


def with_reasoning_as_field(message: dict[str, Any]) -> dict[str, Any]:
    """The message with the <think> block that an assistant's text starts with moved into its reasoning."""
    if message["role"] != "assistant" or not (block := THINK_BLOCK.match(message["content"])):
        return message
    thoughts = dict.fromkeys(filter(None, (reasoning_of(message).strip(), block[1].strip())))
    bare = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
    reasoning = {REASONING_FIELDS[0]: "\n\n".join(thoughts)} if thoughts else {}
    return {**bare, "content": message["content"][block.end() :], **reasoning}


def read_template_kwargs(row: Mapping[str, Any]) -> dict[str, Any]:
    """The row's own variables for the chat template. One that is null is not set."""
    given = row.get("chat_template_kwargs")
    kwargs = {} if is_missing(given) else _from_json(given or {}, "chat_template_kwargs")
    if not isinstance(kwargs, Mapping):
        raise InputError(f"'chat_template_kwargs' must be an object, not {given!r:.60}")
    return {name: value for name, value in kwargs.items() if value is not None}


def read_objects(owner: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    """The list of tools or tool calls in `owner[key]`.

    JSON text is parsed: data sets often store these so, because Arrow wants one schema for all rows.
    """
    items = _from_json(owner.get(key) or [], key)
    items = [_from_json(item, key) for item in items] if isinstance(items, list) else [None]
    if not all(isinstance(item, Mapping) and isinstance(item.get("function", item), Mapping) for item in items):
        raise InputError(f"{key!r} must be a list of objects, not {owner[key]!r:.60}")
    return items


def _read_call(given: Mapping[str, Any]) -> dict[str, Any]:
    """The call in OpenAI's form, but with its arguments as an object: chat templates would put JSON text in quotes."""
    call = {key: value for key, value in given.items() if value is not None}
    if "function" not in call:
        call = {**{key: call.pop(key) for key in ("id", "type") if key in call}, "function": call}
    function = call["function"]
    if not isinstance(function.get("name"), str):
        raise InputError(f"a tool call needs a 'name', and this has none: {given!r:.60}")
    if "arguments" not in function and (other := sorted(function.keys() - {"name"})):
        raise InputError(f"a tool call has its arguments under 'arguments', and not under {other[0]!r}")
    arguments = _from_json(function.get("arguments") or {}, "arguments")
    return {"type": "function", **call, "function": {**function, "arguments": arguments}}


def _from_json(value: Any, key: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise InputError(f"{key!r} is text that is not valid JSON: {value!r:.60}") from None


def images_in(chat: str | Chat) -> tuple[Image, ...]:
    contents = [] if isinstance(chat, str) else [message["content"] for message in chat]
    return tuple(part["image"] for parts in contents if isinstance(parts, list) for part in parts if "image" in part)


def without_images(chat: Chat) -> Chat:
    """A copy of the chat in which each image part is an empty placeholder."""

    def bare(content: Any) -> Any:
        return content if isinstance(content, str) else [{"type": "image"} if "image" in p else p for p in content]

    return [{**message, "content": bare(message["content"])} for message in chat]


def with_text_appended(message: dict[str, Any], text: str) -> dict[str, Any]:
    content = message["content"]
    return {**message, "content": content + (text if isinstance(content, str) else [{"type": "text", "text": text}])}


def _parts(message: Mapping[str, Any], name: str) -> list[dict[str, Any]]:
    if not isinstance(content := message.get("content"), str | list):
        raise InputError(f"{name} needs a 'role' and a 'content', both text")
    parts: list[dict[str, Any]] = []
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind == "text" and isinstance(part.get("text"), str):
            parts.append({"type": "text", "text": part["text"]})
        elif kind == "image":
            source = next((part[key] for key in IMAGE_KEYS if part.get(key) is not None), None)
            parts.append({"type": "image", "image": source})
        else:
            raise InputError(f"{name} has a part that is neither text nor an image: {part!r:.60}")
    return parts
