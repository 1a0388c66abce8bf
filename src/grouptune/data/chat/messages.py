"""Bring chat messages into one form: the usual roles, parsed tool calls, and contents that are text or parts."""

import ast
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from grouptune.core.episodes import Chat, Image, is_missing, map_images
from grouptune.core.errors import InputError

IMAGE_KEYS = ("image", "path", "url")  # under which transformers' chats hold an image
IMAGE_MARK = "<image>"
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
ROLES = ("system", "user", "assistant", "tool")
SHAREGPT_KEYS = {"from": "role", "value": "content"}
ROLE_ALIASES = {
    **{role: role for role in ROLES},
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot", "ai", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function_response"], "tool"),
}
FALLBACK_ROLES = {"developer": "system", "function": "tool", "ipython": "tool"}  # if the template lacks the role
# The fields by which other trainers mark a message, each with the value that means "train on it".
LOSS_FLAGS = dict.fromkeys(["weight", "train", "training", "trainable", "loss", "loss_mask"], 1) | {"masked": 0}
THINK_BLOCK = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
TEXT_PARTS = ("text", "input_text", "output_text")
BLOCKS = ("thinking", "tool_use", "tool_result")  # which Anthropic's format has among the parts of a content
WRITTEN_CHAT = re.compile(r"""\s*(?:\[\s*){0,2}\{\s*["'](role|content|from|value)?""")
WRITTEN_ROLE = re.compile(rf"""["'](?:role|from)["']\s*:\s*["'](?:{"|".join(ROLE_ALIASES)})["']""", re.IGNORECASE)


def parse_written(cell: Any) -> Any:
    """Parse a list or an object that is written as JSON or Python text, as in a CSV file. Return other cells as is."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{", "(")):
        for parse in (json.loads, ast.literal_eval):  # pandas writes a list as Python does
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell.strip())
    return cell


def parse_written_chat(cell: Any, column: str) -> Any:
    """Parse a cell that holds messages as JSON or Python text. Return any other cell as is, other JSON included."""
    if not isinstance(cell, str) or not (start := WRITTEN_CHAT.match(cell)) or not WRITTEN_ROLE.search(cell):
        return cell
    if (parsed := parse_written(cell)) is cell and start[1]:
        raise InputError(f"{column!r} starts like a list of messages, but is not valid JSON: {cell!r:.60}")
    return parsed if holds_messages(parsed) else cell


def holds_messages(cell: Any) -> bool:
    """Return True if a cell is a message, or a list that starts with one."""
    if isinstance(cell, list):
        return bool(cell) and holds_messages(cell[0])
    return bool(role_of(cell) and cell.keys() & {"content", "value", "tool_calls"})


def role_of(message: Any) -> str:
    """Return a raw message's role under its standard name, or an empty string if the value is no message."""
    role = message.get("role") or message.get("from") if isinstance(message, Mapping) else None
    return ROLE_ALIASES.get(role.strip().casefold(), role) if isinstance(role, str) else ""


def read_messages(messages: Any, column: str) -> Chat:
    """Check a message or a list of them, and return them as a chat with the usual keys and roles."""
    messages = [messages] if isinstance(messages, Mapping) else messages
    if not isinstance(messages, list) or not messages:
        raise InputError(f"{column!r} must be a list of messages, not {messages!r:.60}")
    numbered = ((number, own) for number, given in enumerate(messages, 1) for own in _without_blocks(given))
    return [_read_message(given, f"message {number} of {column!r}") for number, given in numbered]


def _without_blocks(message: Any) -> list[Any]:
    """Convert a message in Anthropic's format: reasoning and tool calls become fields, and results become messages."""
    if not isinstance(message, Mapping) or not isinstance(parts := message.get("content"), list):
        return [message]
    thoughts, calls, results = ([p for p in parts if isinstance(p, Mapping) and p.get("type") == k] for k in BLOCKS)
    own = {**message, "content": [part for part in parts if part not in (*thoughts, *calls, *results)]}
    if thoughts:
        own["thinking"] = "\n\n".join(str(block.get("thinking") or "") for block in thoughts)
    if calls:
        own["tool_calls"] = [{"id": c.get("id"), "name": c.get("name"), "arguments": c.get("input")} for c in calls]
    tools = [{"role": "tool", "tool_call_id": r.get("tool_use_id"), "content": r.get("content", "")} for r in results]
    return tools if tools and not own["content"] else [*tools, own]


def _read_message(given: Any, name: str) -> dict[str, Any]:
    fields = {key: value for key, value in given.items() if value is not None} if isinstance(given, Mapping) else {}
    message = {key if SHAREGPT_KEYS.get(key) in fields else SHAREGPT_KEYS.get(key, key): fields[key] for key in fields}
    if not isinstance(role := message.get("role"), str):
        raise InputError(f"{name} needs a 'role' and a 'content', both text")
    message["role"] = ROLE_ALIASES.get(role.strip().casefold(), role)
    if role.casefold() == "function_call" and not message.get("tool_calls"):  # its text is the calls, as JSON
        calls = _from_json(message.pop("content", None), role)
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]
    elif message.get("function_call") and not message.get("tool_calls"):  # OpenAI's older form
        message["tool_calls"] = [message.pop("function_call")]
    if calls := [_read_call(call) for call in read_objects(message, "tool_calls")]:
        message["tool_calls"] = calls
    else:  # templates take the key's presence for a call
        message.pop("tool_calls", None)
    if not all(isinstance(message.get(key, ""), str) for key in REASONING_FIELDS):
        raise InputError(f"the reasoning of {name} must be text")
    if len({message[key] for key in REASONING_FIELDS if message.get(key)}) > 1:
        raise InputError(f"{name} has different reasoning under two of {', '.join(REASONING_FIELDS)}")
    if "content" not in message:
        message["content"] = "" if calls or reasoning_of(message) else message.pop("refusal", None)
    message["content"] = _read_content(message["content"], name)
    if message["role"] == "assistant" and isinstance(message["content"], list):
        raise InputError(f"{name} is the assistant's and holds an image, which a model cannot write")
    return message


def _read_content(content: Any, name: str) -> str | list[dict[str, Any]]:
    """Return a message's content as text or, if it has images, as a list of text and image parts."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InputError(f"{name} needs a 'role' and a 'content', both text")
    parts: list[dict[str, Any]] = []
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind and (flag := next((key for key, on in LOSS_FLAGS.items() if part.get(key) not in (None, on)), None)):
            raise InputError(f"{name} has {flag!r} in a part of its content, but only whole messages can be marked")
        if kind in TEXT_PARTS and isinstance(part.get("text"), str):
            parts.append({"type": "text", "text": part["text"]})
        elif kind == "image":
            source = next((part[key] for key in IMAGE_KEYS if part.get(key) is not None), None)
            parts.append({"type": "image", "image": source})
        else:
            raise InputError(f"{name} has a part that is neither text nor an image: {part!r:.60}")
    return parts if any("image" in part for part in parts) else "".join(part["text"] for part in parts)


def with_loss_flag(message: dict[str, Any], ignored: Collection[str]) -> dict[str, Any]:
    """Normalize the flags that say whether to train on a message: it gets "weight": 0 if excluded, or else no flag."""
    if message.keys().isdisjoint(LOSS_FLAGS):
        return message
    flags = {key: value for key, value in message.items() if key in LOSS_FLAGS and key not in ignored}
    for key, value in flags.items():
        if value not in (0, 1):
            raise InputError(
                f"a message has {key!r}: {value!r:.30}, but it can only be trained or not, with 1 or 0. "
                f"To train it in full, add {key!r} to data.ignore"
            )
    bare = {key: value for key, value in message.items() if key not in LOSS_FLAGS}
    return bare if all(value == LOSS_FLAGS[key] for key, value in flags.items()) else bare | {"weight": 0}


def has_loss(message: Mapping[str, Any]) -> bool:
    """Return False if the row marks this message as context that is not to be trained on."""
    return message.get("weight") != 0


def place_images(chat: Chat, images: Sequence[Image], read_image: Callable[[Any], Image], at_marks: bool) -> Chat:
    """Return a copy of the chat with the row's images in it, and with the images that its messages name loaded.

    The row's images fill the empty image parts. Without such parts they take the places of the <image> marks if
    `at_marks` is set, and without those they open the first user message. An `Image` in the chat stays as it is.
    """
    has_parts = any(isinstance(message["content"], list) for message in chat)
    contents = [as_parts(own["content"], at_marks and not has_parts and own["role"] != "assistant") for own in chat]
    places = [p for parts in contents for p in parts if "image" in p and not isinstance(p["image"], Image)]
    for part in places:
        part["image"] = None if part["image"] is None else read_image(part["image"])
    if places and [part["image"] for part in places] == list(images):  # the column repeats the messages' own
        images = ()
    if images and not places:
        if (first := next((place for place, message in enumerate(chat) if message["role"] == "user"), None)) is None:
            raise InputError("there is no user message to show the image in")
        contents[first][:0] = places = [{"type": "image", "image": None} for _ in images]
    if len(slots := [part for part in places if part["image"] is None]) != len(images):
        raise InputError(
            f"the messages have empty places for {len(slots)} images, and the row has {len(images)}. "
            f"A place is an image part or the mark {IMAGE_MARK}"
        )
    for slot, image in zip(slots, images, strict=True):
        slot["image"] = image
    return [
        {**message, "content": parts if any("image" in part for part in parts) else message["content"]}
        for message, parts in zip(chat, contents, strict=True)
    ]


def as_parts(content: str | list[dict[str, Any]], at_marks: bool = False) -> list[dict[str, Any]]:
    """Return a content as a new list of parts. With `at_marks`, each <image> in a text becomes an empty image part."""
    if isinstance(content, list):
        return [dict(part) for part in content]
    if not at_marks or IMAGE_MARK not in content:
        return [{"type": "text", "text": content}]
    pieces = filter(None, re.split(f"({IMAGE_MARK})", content))
    return [{"type": "image", "image": None} if p == IMAGE_MARK else {"type": "text", "text": p} for p in pieces]


def reasoning_of(message: Mapping[str, Any]) -> str:
    """Return the reasoning that a message has in a field of its own, under any of the usual names."""
    return next((message[key] for key in REASONING_FIELDS if message.get(key)), "")


def with_reasoning_as_field(message: dict[str, Any]) -> dict[str, Any]:
    """Move the <think> block that opens an assistant's text into the message's reasoning field."""
    if message["role"] != "assistant" or not (block := THINK_BLOCK.match(message["content"])):
        return message
    thoughts = dict.fromkeys(filter(None, (reasoning_of(message).strip(), block[1].strip())))
    bare = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
    reasoning = {REASONING_FIELDS[0]: "\n\n".join(thoughts)} if thoughts else {}
    return {**bare, "content": message["content"][block.end() :], **reasoning}


def read_template_kwargs(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return the variables that a row sets for the chat template, without those that are null."""
    given = row.get("chat_template_kwargs")
    kwargs = {} if is_missing(given) else _from_json(given or {}, "chat_template_kwargs")
    if not isinstance(kwargs, Mapping):
        raise InputError(f"'chat_template_kwargs' must be an object, not {given!r:.60}")
    return {name: value for name, value in kwargs.items() if value is not None}


def read_objects(owner: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    """Return the list of tools or tool calls that is stored under a key.

    JSON text is parsed: data sets often store these so, because Arrow wants one schema for all rows.
    """
    items = _from_json(owner.get(key) or [], key)
    items = [_from_json(item, key) for item in items] if isinstance(items, list) else [None]
    if not all(isinstance(item, Mapping) and isinstance(item.get("function", item), Mapping) for item in items):
        raise InputError(f"{key!r} must be a list of objects, not {owner[key]!r:.60}")
    return items


def _read_call(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a tool call in OpenAI's form, but with parsed arguments, because templates would quote JSON text."""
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
    """Return the images in a chat's messages, in order."""
    contents = [] if isinstance(chat, str) else [message["content"] for message in chat]
    return tuple(part["image"] for parts in contents if isinstance(parts, list) for part in parts if "image" in part)


def without_images(chat: Chat) -> Chat:
    """Return a copy of the chat in which each image part is an empty placeholder."""
    return map_images(chat, lambda _: {"type": "image"})


def with_text_appended(message: dict[str, Any], more: str | list[dict[str, Any]]) -> dict[str, Any]:
    """Return a copy of the message with more text, or more parts, at the end of its content."""
    content = message["content"]
    are_texts = isinstance(content, str) and isinstance(more, str)
    return {**message, "content": content + more if are_texts else as_parts(content) + as_parts(more)}
