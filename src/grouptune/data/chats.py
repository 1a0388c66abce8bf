"""Normalise a row's chat messages, so that each content is text or, with images, a list of parts."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from grouptune.episodes import Chat, Image
from grouptune.errors import InputError

IMAGE_KEYS = ("image", "path", "url")  # under which transformers' chats hold an image


def read_chat(messages: Any, column: str, images: Sequence[Image], read_image: Callable[[Any], Image]) -> Chat:
    """Validate and normalise the messages of `column`.

    The row's `images` fill the empty image parts or, if there are no image parts, start the first user message.
    """
    if not isinstance(messages, list) or not messages:
        raise InputError(f"{column!r} must be a list of messages, not {messages!r:.60}")
    contents = [_parts(message, f"message {number} of {column!r}") for number, message in enumerate(messages, 1)]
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
        if message.get("tool_calls"):
            chat[-1]["tool_calls"] = [_with_parsed_arguments(call) for call in read_objects(message, "tool_calls")]
    return chat


def read_objects(owner: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    """The list of tools or tool calls in `owner[key]`.

    JSON text is parsed: data sets often store these so, because Arrow wants one schema for all rows.
    """
    items = _from_json(owner.get(key) or [], key)
    items = [_from_json(item, key) for item in items] if isinstance(items, list) else [None]
    if not all(isinstance(item, Mapping) and isinstance(item.get("function", item), Mapping) for item in items):
        raise InputError(f"{key!r} must be a list of objects, not {owner[key]!r:.60}")
    return items


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """The tool call with its arguments as an object. Chat templates would put OpenAI's JSON text in quotes."""
    if "function" in call:
        return {**call, "function": _with_parsed_arguments(call["function"])}
    return {**call, "arguments": _from_json(call.get("arguments") or {}, "arguments")}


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


def _parts(message: Any, name: str) -> list[dict[str, Any]]:
    is_message = isinstance(message, Mapping) and isinstance(message.get("role"), str)
    content = message.get("content") if is_message else None
    if is_message and content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str | list):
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
