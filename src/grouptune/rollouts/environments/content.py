"""Read the texts and pictures that an environment or a tool returns as the content of a chat message."""

from base64 import b64decode
from collections.abc import Mapping
from typing import Any

import PIL.Image

Content = str | list[dict[str, Any]]  # text or, if there are pictures, text parts and image parts
DATA_URL = "data:image/"


def read_content(value: Any) -> Content | None:
    """Convert text, a picture, or a list of parts to a message's content. Return None for anything else.

    In a list, a bare text or PIL image stands for its part. A list of bare texts alone is no content.
    """
    items = value if isinstance(value, list | tuple) else [value]
    parts = [part for part in map(_read_part, items) if part]
    if len(parts) < len(items) or (items is value and all(isinstance(item, str) for item in items)):
        return None
    return parts if any("image" in part for part in parts) else "".join(part["text"] for part in parts)


def result_content(result: Any) -> Content:
    """Convert whatever a tool returned to a message's content: the pictures that it holds, and the rest as text."""
    if (content := read_content(result)) is not None:
        return content
    values = result.values() if isinstance(result, Mapping) else result if isinstance(result, list | tuple) else ()
    if not (parts := [{"type": "image", "image": value} for value in values if _is_picture(value)]):
        return replace_surrogates(str(result))
    if isinstance(result, Mapping):
        rest: Any = {key: value for key, value in result.items() if not _is_picture(value)}
    else:
        rest = [value for value in result if not _is_picture(value)]
    return [*parts, {"type": "text", "text": replace_surrogates(str(rest))}] if rest else parts


def _is_picture(value: Any) -> bool:
    return isinstance(value, PIL.Image.Image)


def _read_part(item: Any) -> dict[str, Any] | None:
    """Return a text or a picture as a part in transformers' form. It may also be given in that form, or in OpenAI's."""
    match item:
        case {"type": "text", "text": str(text), **other} if not other:
            return _read_part(text)
        case str():
            return {"type": "text", "text": replace_surrogates(item)}
        case (PIL.Image.Image() as picture) | {"type": "image", "image": PIL.Image.Image() | bytes() as picture}:
            return {"type": "image", "image": picture}
        case {"type": "image_url", "image_url": {"url": str(url)}} if url.startswith(DATA_URL):
            return {"type": "image", "image": b64decode(url.partition(",")[2])}
    return None


def replace_surrogates(text: str) -> str:
    """Replace each lone surrogate with "?". Cut or wrongly decoded output has them, and they cannot be tokenized."""
    return text.encode(errors="replace").decode()
