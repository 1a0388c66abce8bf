"""Hashes of a table's cells, by which its rows are found again in another file and under another template."""

import os
import unicodedata
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import xxhash
from numpy.typing import NDArray

from grouptune.core.episodes import is_missing
from grouptune.data.chat.messages import IMAGE_KEYS, ROLE_ALIASES
from grouptune.data.layouts.examples import IMAGE_COLUMNS
from grouptune.data.layouts.template import Template, as_text
from grouptune.data.sources.table import Table
from grouptune.recipe.settings import Recipe

QUESTION_COLUMNS = ("prompt", "messages", "conversations", "chosen", "ranked", "input_ids")  # without data.prompt
PICTURE_BYTES = 2**18  # a picture's file is known by its size and this much of its start. Stored runs rely on it
FILLED = "<data.prompt>"  # stands for a column with the user's text, as another file may hold it ready-made


@dataclass(frozen=True)
class RowHashes:
    columns: dict[str, NDArray[np.uint64]]  # each with a hash for every row
    inputs: list[str]  # the columns that make the question

    def found_in(self, other: "RowHashes") -> NDArray[np.bool_]:
        """For each row, whether `other` has one with the same question. Their answers may differ."""
        shared = self.columns.keys() & other.columns.keys()
        named = [inputs for inputs in (self.inputs, other.inputs) if shared >= set(inputs)]
        if named:
            pairs = [(named[0], named[0])]
        else:  # the files name their columns differently
            pairs = [(self.inputs, other.inputs), ([FILLED], other.inputs), (self.inputs, [FILLED])]
        found = np.zeros(len(self.columns[self.inputs[0]]), bool)
        for own, theirs in pairs:
            if len(own) == len(theirs) and self.columns.keys() >= set(own) and other.columns.keys() >= set(theirs):
                found |= np.isin(self._joined(own), other._joined(theirs))
        return found

    def _joined(self, columns: Sequence[str]) -> NDArray[np.uint64]:
        joined = self.columns[columns[0]]
        for column in columns[1:]:
            joined = joined * np.uint64(0x100000001B3) + self.columns[column]  # an odd factor, and it wraps around
        return joined


def hash_rows(table: Table, recipe: Recipe) -> RowHashes | None:
    """None for rows without columns, as an environment's are."""
    if not (columns := table.columns):
        return None
    prompt, pictures = recipe.data.prompt, _picture_columns(table, recipe)
    texts = [(m.role, m.content) for m in prompt] if isinstance(prompt, list) else [("user", prompt or "")]
    templates = [(role, Template(text, "data.prompt")) for role, text in texts]
    inputs = [column for _, template in templates for column in template.columns]
    if not prompt:
        inputs = [column for column in (*QUESTION_COLUMNS, recipe.data.text_column) if column in columns][:1]
    inputs = list(dict.fromkeys([*inputs, *pictures]))
    if not inputs or (recipe.environment and recipe.environment.use):  # which may make its task of any column
        inputs = columns
    asked = [template for role, template in templates if role == "user" and template.columns and not pictures]
    hashes = {column: array("Q") for column in (*columns, *[FILLED] * bool(asked))}
    for row in table:
        for column in columns:
            cell = row.get(column)
            text = " ".join(_pictures(cell, table.folder, column in pictures))
            hashes[column].append(_hash(text if column in pictures else f"{_question(cell)} {text}"))
        if asked:
            filled = {column: "-" if is_missing(row.get(column)) else row[column] for column in columns}
            hashes[FILLED].append(_hash(" ".join(template.fill(filled) for template in asked)))
    return RowHashes({str(name): np.array(values, np.uint64) for name, values in hashes.items()}, [*map(str, inputs)])


def pictures_digest(table: Table, recipe: Recipe) -> str:
    """A hash of the rows' pictures. That of the table knows only their paths."""
    digest, columns = xxhash.xxh3_64(), _picture_columns(table, recipe)
    for row in table:
        for column, cell in row.items():
            digest.update("".join(_pictures(cell, table.folder, column in columns)).encode())
    return digest.hexdigest()


def _picture_columns(table: Table, recipe: Recipe) -> list[str]:
    if (named := recipe.images.column) is not None:
        return [named] if named else []
    return [column for column in table.columns if str(column).lower() in IMAGE_COLUMNS]


def _pictures(value: Any, folder: Path, is_picture: bool) -> Iterator[str]:
    """The hashes of the pictures in a cell. Text is a path in a column of pictures, and in a chat's image part."""
    if isinstance(value, PIL.Image.Image | bytes):
        yield xxhash.xxh3_64_hexdigest(value if isinstance(value, bytes) else value.tobytes())
    elif isinstance(value, list):
        for item in value:
            yield from _pictures(item, folder, is_picture)
    elif isinstance(value, Mapping) and (is_picture or value.get("type") == "image"):
        yield from _pictures(next(filter(None, map(value.get, ("bytes", *IMAGE_KEYS))), None), folder, True)
    elif isinstance(value, Mapping):
        yield from _pictures(value.get("content"), folder, False)
    elif is_picture and isinstance(value, str | Path) and os.path.isfile(file := folder / os.path.expanduser(value)):
        with file.open("rb") as picture:
            yield xxhash.xxh3_64_hexdigest(picture.read(PICTURE_BYTES), seed=file.stat().st_size)


def _question(cell: Any) -> str:
    """A cell as text. Of a chat that is the user's turns, since stages differ in system messages and answers."""
    if is_missing(cell) or isinstance(cell, PIL.Image.Image | bytes):
        return ""
    messages = [item for item in cell if isinstance(item, Mapping)] if isinstance(cell, list) else []
    turns = [
        message.get("content", message.get("value"))
        for message in messages
        if ROLE_ALIASES.get(str(message.get("role", message.get("from"))).casefold()) == "user"
    ]
    parts = (part for turn in turns for part in (turn if isinstance(turn, list) else [turn]))
    texts = (part.get("text") or "" if isinstance(part, Mapping) else part for part in parts)
    return " ".join(map(str, texts)) if turns else as_text(cell)


def _hash(text: str) -> int:
    plain = " ".join(unicodedata.normalize("NFC", text).split())
    return xxhash.xxh3_64_intdigest(plain.encode(errors="surrogatepass"))
