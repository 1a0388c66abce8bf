"""Checks before any work that an output folder can be made, and names the cause if it cannot."""

import os
import tempfile
from pathlib import Path

from grouptune.core.errors import InputError

LONGEST_INNER_PATH = 100  # bytes, of a file in the folder, such as "checkpoint-100.partial/optimizer-00001-of..."
USUAL_LIMITS = {"PC_NAME_MAX": 255, "PC_PATH_MAX": 32767}  # where the system cannot be asked, as on Windows


def require_possible_folder(path: Path, what: str, suffix: str = "") -> None:
    """Raise InputError unless `path` is, or could become, a folder that can be written in. Nothing is left on disk.

    `what` begins the message. While the folder is being written, its name may have `suffix` added.
    """
    if cause := _obstacle(path.absolute(), suffix):
        text = str(path)
        raise InputError(f"{what} {text if len(text) <= 160 else f'{text[:120]}...{text[-20:]}'}{cause}")


def _obstacle(path: Path, suffix: str) -> str | None:
    try:
        if b"\0" in (whole := os.fsencode(path)):
            return ": a name cannot hold the character NUL"
    except UnicodeEncodeError as error:
        return f": the file system cannot write the character {error.object[error.start]!a}"
    existing = next(place for place in (path, *path.parents) if os.path.lexists(place))
    if not os.path.isdir(existing):
        kind = "a file" if os.path.exists(existing) else "a link that leads nowhere"
        return f" is {kind}" if existing == path else f": {existing} is {kind}, so no folder can be made in it"
    limits = {key: os.pathconf(existing, key) for key in USUAL_LIMITS} if hasattr(os, "pathconf") else USUAL_LIMITS
    names = path.parts[len(existing.parts) - (existing == path) :]
    for place, name in enumerate(names, 1):
        limit = limits["PC_NAME_MAX"] - len(suffix) * (place == len(names))
        if 0 < limit < (size := len(os.fsencode(name))):
            return f": the name is too long. It has {size:,} bytes, and a folder's may have {limit}"
    if 0 < (limit := limits["PC_PATH_MAX"] - LONGEST_INNER_PATH) < len(whole):
        return f": the path is too long. It has {len(whole):,} bytes, and may have {limit:,}"
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        return f": nothing can be written in {existing} ({error.strerror})"
    return None
