"""Writes files and folders so that they appear whole or not at all."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

PARTIAL, REPLACED = ".partial", ".replaced"


def to_json(value: Any, indent: int | None = None, default: Callable[[Any], Any] = str) -> str:
    """Return `value` as standard JSON, in which NaN and infinities become null. `default` converts other objects."""
    return json.dumps(_finite(value), indent=indent, default=default, allow_nan=False)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def checksum(path: Path) -> str:
    """Return a fast hash of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def write_file(path: Path, content: str | bytes) -> None:
    """Write bytes or UTF-8 text to a file atomically, and make its folder if need be."""
    partial = path.with_name(path.name + PARTIAL)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial.write_bytes(content.encode() if isinstance(content, str) else content)
    _fsync_file(partial)
    partial.replace(path)


@contextmanager
def writing_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that atomically replaces `path` if the block ends without an error."""
    partial = path.with_name(path.name + PARTIAL)
    replaced = path.with_name(path.name + REPLACED)
    if replaced.exists() and not path.exists():  # the process was killed between the two renames below
        replaced.rename(path)
    for leftover in (partial, replaced):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for file in partial.rglob("*"):
            if file.is_file():
                _fsync_file(file)
                with suppress(OSError):  # safetensors writes files that only their owner can read
                    file.chmod(partial.stat().st_mode & 0o666)
        _fsync_folder(partial)
        if path.exists():
            path.rename(replaced)
        partial.rename(path)
        _fsync_folder(path.parent)  # before an older checkpoint is pruned
        shutil.rmtree(replaced, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Delete a folder. It is renamed first, so that a kill leaves no half-deleted folder under its name."""
    shutil.rmtree(partial := path.with_name(path.name + PARTIAL), ignore_errors=True)
    shutil.rmtree(path.rename(partial))


def _fsync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _fsync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
