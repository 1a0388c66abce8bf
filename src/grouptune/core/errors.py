"""The errors that grouptune raises, and helpers that word their messages."""

import difflib
import errno
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from grouptune.core.redaction import redacted

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
RUST_ERROR = re.compile(r"\(os error (\d+)\)")


class InputError(ValueError):
    """The user must correct a recipe, data file, model or reward. The command line exits with status 2."""


class RowError(InputError):
    """A row of the data cannot be used. The weights are unharmed, so the run saves them before it stops."""


class TrainingError(RuntimeError):
    """A run has started, but cannot usefully go on. The command line exits with status 1."""


class Outage(TrainingError):
    """An environment or a reward has stopped working. The weights are unharmed, so the run saves them and stops."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return a sentence that names the known word nearest to a misspelt one, or else lists the known words."""
    by_folded = {name.casefold(): name for name in known}
    if nearest := difflib.get_close_matches(word.casefold(), by_folded, n=1, cutoff=0.7):
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    return f"Found: {', '.join(repr(name[:80]) for name in list(by_folded.values())[:20])}."


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, with secrets hidden, to quote in a message."""
    return redacted(str(error).strip().partition("\n")[0]) or type(error).__name__


def system_error(error: BaseException) -> OSError | None:
    """Find the operating system's error behind an exception, in it or in its causes, or return None."""
    for cause in causes(error):
        if isinstance(cause, OSError) and cause.errno:
            return cause
        if number := RUST_ERROR.search(str(cause)):  # safetensors and tokenizers give it as text only
            return OSError(int(number[1]), os.strerror(int(number[1])))
    return None


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error`, then the error that it was raised from, and so on."""
    while error:
        yield error
        error = error.__cause__


def system_fault(error: OSError) -> str:
    """Describe an operating system's error as the file's name and the reason."""
    reason = error.strerror or first_line(error)
    return f"{error.filename}: {reason}" if error.filename else reason


def cache_fault(error: BaseException, **caches: str | os.PathLike[str]) -> str | None:
    """Return advice if an error comes from an unusable cache folder, or else None.

    Each keyword argument gives a cache's folder, under the name of the environment variable that moves it.
    """
    if not (refusal := system_error(error)):
        return None
    file = Path(os.path.abspath(os.fsdecode(refusal.filename))) if isinstance(refusal.filename, str | bytes) else None
    for variable, name in caches.items():
        folder = Path(os.path.abspath(name))
        is_above = file is not None and folder.is_relative_to(file)  # so the folder itself could not be made
        is_inside = str(folder) in str(file or refusal) and refusal.errno != errno.ENOENT
        if is_above or is_inside or (refusal.errno in NO_ROOM and not file):
            return (
                f"the cache {folder} cannot be used: {os.strerror(refusal.errno or 0)}. "
                f"Set {variable}, or HF_HOME, to a folder that has room and that you may write to."
            )
    return None


def json_fault(error: json.JSONDecodeError) -> str:
    """Describe what is wrong with invalid JSON: a common slip such as a last comma, or else the parser's message."""
    if error.doc.startswith(("]", "}"), error.pos) and error.doc[: error.pos].rstrip().endswith(","):
        return "a comma after the last item"
    if error.doc.startswith(("//", "/*", "#", "```"), error.pos):
        return "a comment or a code fence"
    return error.msg.removesuffix(" at")
