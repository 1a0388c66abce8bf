"""Hash a table's cells, so that its rows can be found again in another file and under another template."""

import os
import unicodedata
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import xxhash
from numpy.typing import NDArray

from grouptune.core.episodes import is_missing
from grouptune.core.errors import InputError
from grouptune.data.chat.messages import IMAGE_KEYS, parse_written_chat, role_of, without_images
from grouptune.data.layouts.columns import image_columns
from grouptune.data.layouts.layout import Content, Example, Layout
from grouptune.data.layouts.template import as_text
from grouptune.data.settings import DataRequest
from grouptune.data.sources.table import Table

Hashes = NDArray[np.uint64]

PICTURE_BYTES = 2**18  # a picture's file is known by its size and this much of its start
FILLED = "<data.prompt>"  # a pseudo-column for the filled user message, which another file may hold ready-made
PROMPT, ANSWERS = "<prompt>", "<answers>"  # pseudo-columns for the whole prompt and for all the answers
MIXER = np.uint64(0x100000001B3)  # an odd factor, and products wrap around


@dataclass(frozen=True)
class RowHashes:
    """A hash of every cell of a table, and the names of the columns that make up a row's question."""

    columns: dict[str, Hashes]
    inputs: list[str]

    def found_in(self, other: "RowHashes", by_answers: bool = False) -> NDArray[np.bool_]:
        """Return, for each row, whether `other` has a row with the same question.

        A question that `other` asks in several contexts, such as "Summarise it", must have the same context too.
        With `by_answers`, one that it answers in several ways, such as "Tell a joke", must have the same answer.
        """
        shared = self.columns.keys() & other.columns.keys()
        if named := [inputs for inputs in (self.inputs, other.inputs) if shared >= set(inputs)]:
            pairs = [(named[0], named[0])]
        else:  # the files name their columns differently
            pairs = [(self.inputs, other.inputs), ([FILLED], other.inputs), (self.inputs, [FILLED])]
        details = [name for name in (PROMPT, *[ANSWERS] * by_answers) if name in shared]
        found = np.zeros(len(self.columns[self.inputs[0]]), bool)
        for own, theirs in pairs:
            if len(own) == len(theirs) and self.columns.keys() >= set(own) and other.columns.keys() >= set(theirs):
                found |= self._matches(self._joined(own), other, other._joined(theirs), details)
        return found

    def _matches(self, own: Hashes, other: "RowHashes", theirs: Hashes, details: list[str]) -> NDArray[np.bool_]:
        found = np.isin(own, theirs)
        for detail in details:
            own_detailed, their_detailed = own * MIXER + self.columns[detail], theirs * MIXER + other.columns[detail]
            values, counts = np.unique(theirs[np.unique(their_detailed, return_index=True)[1]], return_counts=True)
            found &= ~np.isin(own, values[counts > 1]) | np.isin(own_detailed, their_detailed)
            own, theirs = own_detailed, their_detailed
        return found

    def _joined(self, columns: Sequence[str]) -> Hashes:
        joined = self.columns[columns[0]]
        for column in columns[1:]:
            joined = joined * MIXER + self.columns[column]
        return joined


def hash_rows(table: Table, request: DataRequest) -> RowHashes | None:
    """Hash every cell of a table. Return None if the rows have no columns, as an environment's may not."""
    if "hashes" not in table.notes:
        table.notes["hashes"] = _hash_rows(table, request) if table.columns else None
    return table.notes["hashes"]


def _hash_rows(table: Table, request: DataRequest) -> RowHashes:
    columns, layout = table.columns, Layout(table, request.data, request.kind)
    pictures = image_columns(columns, request.images)
    inputs = list(dict.fromkeys([*layout.question_columns, *pictures]))
    if not inputs or request.has_environment:  # which may make its task of any column
        inputs = columns
    asked = [template for role, template in layout.templates if role == "user" and template.columns and not pictures]
    details = [] if request.has_environment else [PROMPT, ANSWERS]
    hashes = {column: array("Q") for column in (*columns, *details, *[FILLED] * bool(asked))}
    for index in table.indices("hashing"):
        row, folder = table[index], table.folder_of(index)
        for column in columns:
            cell = row.get(column)
            found = " ".join(_pictures(cell, folder, column in pictures))
            hashes[column].append(_hash(found if column in pictures else f"{_question(cell)} {found}"))
        if asked:
            filled = {column: "-" if is_missing(row.get(column)) else row[column] for column in columns}
            hashes[FILLED].append(_hash(" ".join(template.fill(filled) for template in asked)))
        if details:
            example = Example()
            with suppress(InputError):  # a bad row is refused when it is tokenized
                example = layout.example(row)
            hashes[PROMPT].append(_hash(f"{_written(example.prompt)} {example.tools}"))
            hashes[ANSWERS].append(_hash(" ".join(map(_written, example.answers.values()))))
    return RowHashes({str(name): np.array(values, np.uint64) for name, values in hashes.items()}, [*map(str, inputs)])


def pictures_digest(table: Table, request: DataRequest) -> str:
    """Hash the contents of a table's pictures, because `Table.digest` covers only their paths."""
    digest, columns = xxhash.xxh3_64(), image_columns(table.columns, request.images)
    for index, row in enumerate(table):
        for column, cell in row.items():
            digest.update("".join(_pictures(cell, table.folder_of(index), column in columns)).encode())
    return digest.hexdigest()


def _written(content: Content | None) -> str:
    if not isinstance(content, list):
        return content or ""
    return " ".join(f"{message['content']} {message.get('tool_calls', '')}" for message in without_images(content))


def _pictures(value: Any, folder: Path, is_picture: bool) -> Iterator[str]:
    """Yield a hash of each picture in a cell. Text counts as a path in an image column and in a chat's image part."""
    if isinstance(value, str) and not is_picture:
        return
    if isinstance(value, PIL.Image.Image | bytes):
        yield xxhash.xxh3_64_hexdigest(value if isinstance(value, bytes) else value.tobytes())
    elif isinstance(value, list):
        yield from (found for item in value for found in _pictures(item, folder, is_picture))
    elif isinstance(value, Mapping) and (is_picture or value.get("type") == "image"):
        yield from _pictures(next(filter(None, map(value.get, ("bytes", *IMAGE_KEYS))), None), folder, True)
    elif isinstance(value, Mapping):
        yield from _pictures(value.get("content"), folder, False)
    elif is_picture and isinstance(value, str | Path) and os.path.isfile(file := folder / os.path.expanduser(value)):
        with file.open("rb") as picture:
            yield xxhash.xxh3_64_hexdigest(picture.read(PICTURE_BYTES), seed=file.stat().st_size)


def _question(cell: Any) -> str:
    """Return a cell as text for hashing. Of a chat, keep only the user's turns, as other stages may change the rest."""
    with suppress(InputError):
        cell = parse_written_chat(cell, "")
    if isinstance(cell, str):
        return cell
    if isinstance(cell, Mapping) and "messages" in cell:  # OpenAI's `input`
        cell = cell["messages"]
    if is_missing(cell) or isinstance(cell, PIL.Image.Image | bytes):
        return ""
    asked = [item for item in cell if role_of(item) == "user"] if isinstance(cell, list) else []
    turns = [message.get("content", message.get("value")) for message in asked]
    parts = (part for turn in turns for part in (turn if isinstance(turn, list) else [turn]))
    texts = (part.get("text") or "" if isinstance(part, Mapping) else part for part in parts)
    return " ".join(map(str, texts)) if turns else as_text(cell)


def _hash(text: str) -> int:
    plain = " ".join(unicodedata.normalize("NFC", text).split())
    return xxhash.xxh3_64_intdigest(plain.encode(errors="surrogatepass"))
